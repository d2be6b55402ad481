"""rq URL: jobs by name, version and state, through the quickest calls of RQ's own API."""

import json
import sys
from collections import Counter

import redis
from rq import Queue
from rq.job import Job

client = redis.Redis.from_url(sys.argv[2])
counts = Counter()
for queue in Queue.all(client):
    places = [
        ("ready", queue.get_job_ids()),
        ("running", queue.started_job_registry.get_job_ids(cleanup=False)),
        ("waiting", queue.scheduled_job_registry.get_job_ids(cleanup=False)),
        ("waiting", queue.deferred_job_registry.get_job_ids(cleanup=False)),
        ("parked", queue.failed_job_registry.get_job_ids(cleanup=False)),
    ]
    for state, ids in places:
        for at in range(0, len(ids), 1000):
            for job in filter(None, Job.fetch_many(ids[at : at + 1000], client)):
                counts[job.func_name, job.meta.get("payload_version", 1), state] += 1
print(json.dumps([[*key, count] for key, count in counts.items()]))
