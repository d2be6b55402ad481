# For `jobctl check --prometheus FILE`, run every five minutes, with or without --all-profiles.
groups:
  - name: jobctl
    rules:
      - alert: JobsQuarantined
        expr: sum by (check, profile, wire_name) (jobctl_jobs{state="quarantined"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs never reached their handler"
          next: jobctl quarantine list
      - alert: JobsWillFail
        expr: jobctl_will_fail_jobs > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} waiting {{ $labels.wire_name }} jobs will not decode"
          next: jobctl decode
      - alert: JobsWillLoseData
        expr: jobctl_lossy_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} waiting {{ $labels.wire_name }} jobs will lose a field"
          next: jobctl decode
      - alert: JobsFailed
        expr: jobctl_recently_failed_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs failed in the last day"
          next: jobctl list --state failed --since 1d
      - alert: JobsAboutToBePurged
        expr: jobctl_expiring_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} parked {{ $labels.wire_name }} jobs will be purged within 48 hours"
          next: jobctl list --state quarantined,dead,failed
      - alert: JobsNotMoving
        expr: jobctl_oldest_ready_age_seconds > 3600 or jobctl_stalled_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wire_name }} jobs are stalled, or have waited for an hour"
          next: jobctl workers
      - alert: JobsDropped
        expr: jobctl_dropped_jobs > 0
        labels: { severity: critical }
        annotations:
          summary: "The queue threw away {{ $value }} {{ $labels.wire_name }} jobs in the last day"
          next: jobctl doctor
      - alert: JobsStranded
        expr: jobctl_stranded_jobs > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs failed lately, and will not decode"
          next: jobctl decode --state dead,failed --since 1d
      - alert: JobsStuck
        expr: jobctl_stuck_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs cannot run until someone acts"
          next: jobctl list --state ready,scheduled,retrying,blocked
      - alert: JobsRunningTooLong
        expr: jobctl_oldest_running_age_seconds > 86400
        labels: { severity: warning }
        annotations:
          summary: "A {{ $labels.wire_name }} job has run for a day, and its worker may be gone"
          next: jobctl list --state running
      - alert: JobsUnserved
        expr: jobctl_unserved_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs are in a queue that is paused, or that nobody reads"
          next: jobctl queues
      - alert: JobsOverdue
        expr: jobctl_overdue_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs are over 5 minutes past their time"
          next: jobctl workers
      - alert: JobsWillRepeat
        expr: jobctl_will_repeat_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs are due beyond the visibility timeout"
          next: jobctl list --state scheduled,retrying
      - alert: JobsCrashed
        expr: jobctl_recently_crashed_jobs > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} {{ $labels.wire_name }} jobs lost their process in the last day"
          next: jobctl dead list --since 1d
      - alert: JobsEvictable
        expr: jobctl_evictable > 0
        labels: { severity: warning }
        annotations:
          summary: "Redis may evict jobs when its memory is full"
          next: jobctl doctor
      - alert: JobCheckFailing
        expr: jobctl_check_success == 0 or jobctl_check_status == 3
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: jobctl cannot read the queue, or cannot see stranded jobs in it
          next: jobctl doctor
      - alert: JobCheckNotRunning
        expr: time() - jobctl_check_timestamp_seconds > 900 or absent(jobctl_check_timestamp_seconds)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: jobctl check has not run for 15 minutes
