"""What each edit writes to the guard's parked jobs. Celery has no retry command to model them on.

A requeue pushes the message as `Channel._put` of Kombu 5.7 does, which also wakes a worker.
"""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from jobctl.backends.redis import Write, expect
from jobctl.backends.redis.records import from_plain, to_plain
from jobctl.formats.payload import load_json
from jobctl.model import PARKED, Destination, Edit, Job, Record, Skip
from jobctl.systems.celery.namespace import Namespace
from jobctl.systems.celery.parked import (
    ENQUEUED_AT,
    EXPIRES_AT,
    REQUEUED_AS,
    expiry,
    fingerprint,
    parked_record,
    read_parked,
)

REQUEUE_COMMANDS = ("HDEL", "LPUSH", "HSET", "EXPIRE")
_FOLLOWED_FOR = 86400  # seconds after the latest requeue


def planner(space: Namespace, jobs: Sequence[Job], edit: Edit) -> Callable[[Job], Write | Skip]:
    if edit.to is Destination.AS_RECORDED:
        now = space.server.now()
        return lambda job: _restore(space, job, now)
    records = _still_parked(space, jobs)

    def plan(job: Job) -> Write | Skip:
        if (record := records.get(job.id)) is None:
            return Skip.CHANGED
        checks = [expect(record, "HGET", space.parked, job.native.field)]
        # The guard sees that their number has changed, and weighs the dead jobs again.
        unpark = ("HDEL", space.parked, job.native.field)
        if edit.to is Destination.NOWHERE:
            return Write(checks, [unpark])
        if job.obstacle:
            return job.obstacle
        push = ("LPUSH", job.native.key, _requeued(record, job.id, edit))
        follow = ("HSET", space.followed, job.id, "ready")
        return Write(checks, [push, unpark, follow, ("EXPIRE", space.followed, _FOLLOWED_FOR)])

    return plan


def _still_parked(space: Namespace, jobs: Sequence[Job]) -> dict[str, bytes]:
    """The records of those that are as they were seen."""
    if not jobs:
        return {}
    stored = space.server.call("HMGET", space.parked, *(job.native.field for job in jobs))
    return {
        job.id: record
        for job, record in zip(jobs, stored or (), strict=False)
        if record is not None and fingerprint(record) == job.token
    }


def _requeued(record: bytes, job_id: str, edit: Edit) -> bytes:
    envelope = load_json(record.partition(b"\n")[2])
    # A new tag, so that a late acknowledgement of the old delivery cannot remove this one.
    marks = {"delivery_tag": str(uuid.uuid4()), ENQUEUED_AT: time.time(), REQUEUED_AS: job_id}
    envelope["properties"] |= marks
    if edit.reset_attempts:
        # Protocol 1 counts retries in the body, but a worker lets this header overrule it.
        headers = envelope.get("headers")
        envelope["headers"] = {**(headers if type(headers) is dict else {}), "retries": 0}
    return json.dumps(envelope, default=str).encode()


def _restore(space: Namespace, job: Job, now: datetime) -> Write:
    record = from_plain((job.record or {})["parked"])
    parking, message = read_parked(record)
    # Whoever restores a job that is past its time wants it, so no sweep may take it.
    if parking and (expires_at := expiry(parking)) and expires_at <= now:
        native = {key: value for key, value in parking.native.items() if key != EXPIRES_AT}
        record = parked_record(replace(parking, native=native), message)
    # After a discard their number may be the same again, so the guard is told to weigh them.
    commands = [("HSET", space.parked, job.id, record), ("HDEL", space.sweep, "next_at")]
    return Write([expect(0, "HEXISTS", space.parked, job.id, otherwise=Skip.PRESENT)], commands)


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    parked = _still_parked(space, [job for job in jobs if job.state in PARKED])
    in_flight = (job for job in jobs if job.native and job.native.message is not None)
    return {
        **{job.id: {"message": to_plain(job.native.message)} for job in in_flight},
        **{job_id: {"parked": to_plain(record)} for job_id, record in parked.items()},
    }
