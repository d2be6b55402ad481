# Requeues whatever can run now, each hour. The journal counts each job's tries, so it must
# outlive the pod. After `jobctl journal init` the store counts them, and an emptyDir will do.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jobctl-journal
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: jobctl-requeue
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          securityContext:
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: jobctl
              # The image that the workers run, so that verdicts are those of the deployed code.
              image: shop-worker:current
              command: [jobctl, requeue, --yes, --rate, 50/s]
              env:
                - name: JOBCTL_URL
                  valueFrom:
                    secretKeyRef: { name: shop-queue, key: url }
                - { name: JOBCTL_REGISTRY, value: "shop.jobs:registry" }
                - { name: JOBCTL_JOURNAL, value: /var/lib/jobctl/journal.jsonl }
              volumeMounts:
                - { name: journal, mountPath: /var/lib/jobctl }
          volumes:
            - name: journal
              persistentVolumeClaim: { claimName: jobctl-journal }
