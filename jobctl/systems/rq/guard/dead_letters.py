"""Quarantines a job that the guard has refused, or schedules it for later."""

import time
import traceback
from typing import Any

import rq
from rq.job import Job, JobStatus
from rq.results import Result
from rq.utils import now, utcformat
from rq.worker import BaseWorker

from jobctl.guards.admission import log
from jobctl.systems.rq import release_differences
from jobctl.systems.rq.guard.delivery import Refused
from jobctl.systems.rq.keys import FAILURE_FIELD

_FOREVER = -1
_RETRY_QUARANTINE_AFTER = 1.0  # seconds


def set_aside(worker: BaseWorker, job: Job, execution: Any, refused: Refused) -> None:
    """Quarantine a refused job or put it off. If the quarantine fails, put it off for a moment."""
    delay = refused.delay
    if delay is None:
        try:
            _quarantine(worker, job, execution, refused)
        except Exception as error:
            log.error("Job %s could not be parked, and is put off: %r", job.id, error)
            delay = _RETRY_QUARANTINE_AFTER
    if delay is not None:
        _put_off(worker, job, execution, delay)
    release_differences.release_rate_limit(job)


def _quarantine(worker: BaseWorker, job: Job, execution: Any, refused: Refused) -> None:
    """Move a job to the failed registry with no expiry, and record why it was refused.

    The job's own failure_ttl is left as it is, for when it has been requeued.
    """
    job.ended_at = now()
    # Every way back to a queue rewrites one of these, so they tie the record to this failure.
    times = [utcformat(each) if each else "" for each in (job.enqueued_at, job.ended_at)]
    error = "".join(traceback.format_exception(refused))
    with worker.connection.pipeline() as pipeline:
        pipeline.hset(job.key, FAILURE_FIELD, refused.refusal.failure_record(times=times).dump())
        job.set_status(JobStatus.FAILED, pipeline=pipeline)
        job.failed_job_registry.add(job, ttl=_FOREVER, exc_string=error, pipeline=pipeline)
        Result.create_failure(job, _FOREVER, exc_string=error, pipeline=pipeline)
        for key in (job.key, job.dependents_key, job.dependencies_key):
            pipeline.persist(key)  # the job's ttl was for its wait in the queue
        release_differences.end_execution(worker, job, execution, pipeline)
        pipeline.execute()
    log.warning("Job %s is quarantined: %s.", job.id, refused)


def _put_off(worker: BaseWorker, job: Job, execution: Any, delay: float) -> None:
    """Schedule a job to be delivered again in `delay` seconds."""
    scheduled = rq.Queue(job.origin, connection=worker.connection).scheduled_job_registry
    with worker.connection.pipeline() as pipeline:
        job.set_status(JobStatus.SCHEDULED, pipeline=pipeline)
        # `schedule_job` would start the job's ttl, and in some releases it is not one step.
        pipeline.zadd(scheduled.key, {job.id: int(time.time() + delay)})
        pipeline.persist(job.key)
        release_differences.end_execution(worker, job, execution, pipeline)
        pipeline.execute()
