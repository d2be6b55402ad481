"""What each edit writes. Celery has no retry command to model them on.

A job is pushed as `Channel._put` of Kombu 5.7 does, which also wakes a worker. One that was in
flight goes to the front of its list, as in `QoS.restore_by_tag`.
"""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from jobctl.backends.redis import Command, Write, expect
from jobctl.backends.redis.key_dumps import from_plain, to_plain
from jobctl.errors import NotEditable
from jobctl.model import PARKED, Action, Call, Edit, Job, Payload, Record, SkipReason
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.held import MARK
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
from jobctl.systems.celery.revising import Draft, envelope_in
from jobctl.systems.celery.taking import Refusal, Taking
from jobctl.systems.celery.workers import WorkerSnapshot

REQUEUE_COMMANDS = ("HDEL", "LPUSH", "HSET", "EXPIRE")
_REMEMBERED_FOR = 86400  # seconds after the latest requeue or restore

Planner = Callable[[Job], Write | Refusal]

# A Record is {"parked": a parked record}, or {"message": a list's entry or a claim, "list": the
# key of its list without the prefix}. That of a job which is only in a worker is {"held": its id}.


def planner(space: Namespace, census: WorkerSnapshot, jobs: Sequence[Job], edit: Edit) -> Planner:
    if edit.to is Action.RESTORE:
        now = space.server.now()
        return lambda job: _restore(space, job, now)
    records = _still_parked(space, [job for job in jobs if job.state in PARKED])
    taking = Taking(space, census, [job for job in jobs if job.state not in PARKED], edit)

    def plan(job: Job) -> Write | Refusal:
        if job.state not in PARKED:
            return _change_in_flight(space, taking, job, edit)
        if (record := records.get(job.id)) is None:
            return Refusal(SkipReason.CHANGED)
        return _change_parked(space, job, record, edit)

    return plan


def _change_parked(space: Namespace, job: Job, record: bytes, edit: Edit) -> Write | Refusal:
    checks = [expect(record, "HGET", space.parked, job.native.field)]
    if edit.to is Action.REPLACE:
        return Write(checks, _park(space, job.native.field, from_plain(_of(job)["parked"])))
    # The guard sees that their number has changed, and weighs the dead jobs again.
    unpark = ("HDEL", space.parked, job.native.field)
    if edit.to is Action.DELETE:
        return Write(checks, [unpark])
    if job.obstacle:
        return Refusal(job.obstacle)
    push = ("LPUSH", job.native.key, _delivery(record.partition(b"\n")[2], job.id, edit))
    return Write(checks, [push, unpark, *_follow(space, job)])


def _change_in_flight(space: Namespace, taking: Taking, job: Job, edit: Edit) -> Write | Refusal:
    place = job.native
    if edit.to is Action.REPLACE:
        key, message = _as_recorded(space, _of(job))
        if key == place.key:
            return taking.out(job, replacement=message)
    if not isinstance(write := taking.out(job), Write):
        return write
    more: list[Command] = []
    if edit.to is Action.REPLACE:
        more = [("RPUSH", key, message)]
    elif edit.to is Action.QUEUE:
        if not place.list_key:
            return Refusal(SkipReason.CORRUPT, "nothing shows which queue it came from")
        more = [
            ("RPUSH", place.list_key, _delivery(place.message, job.id, edit)),
            *_follow(space, job),
        ]
    elif place.followed_as:
        more = [("HDEL", space.followed, place.followed_as)]
    return write._replace(commands=[*write.commands, *more])


def _restore(space: Namespace, job: Job, now: datetime) -> Write | Refusal:
    if "held" in _of(job):
        return Refusal(SkipReason.MISSING, "its arguments were gone before it was discarded")
    if "parked" not in _of(job):
        # A list cannot be asked whether it has a job, so two restores at once meet here.
        once = (space.restored, fingerprint(from_plain(_of(job)["message"])))
        note = [("HSET", *once, ""), ("EXPIRE", space.restored, _REMEMBERED_FOR)]
        push = ("RPUSH", *_as_recorded(space, _of(job)))
        return Write([expect(0, "HEXISTS", *once, otherwise=SkipReason.PRESENT)], [push, *note])
    record = from_plain(_of(job)["parked"])
    parking, message = read_parked(record)
    # Whoever restores a job that is past its time wants it, so no sweep may take it.
    if parking and (expires_at := expiry(parking)) and expires_at <= now:
        native = {key: value for key, value in parking.native.items() if key != EXPIRES_AT}
        record = parked_record(replace(parking, native=native), message)
    absent = expect(0, "HEXISTS", space.parked, job.id, otherwise=SkipReason.PRESENT)
    return Write([absent], _park(space, job.id.encode(), record))


def _of(job: Job) -> Record:
    return job.record or {}


def _as_recorded(space: Namespace, record: Record) -> tuple[bytes, bytes]:
    return space.prefix + from_plain(record["list"]), _delivery(from_plain(record["message"]))


def _park(space: Namespace, field: bytes, record: bytes) -> list[Command]:
    # Their number may be what the guard expects, so it is told to weigh them.
    return [("HSET", space.parked, field, record), ("HDEL", space.sweep, "next_at")]


def _follow(space: Namespace, job: Job) -> list[Command]:
    return [("HSET", space.followed, job.id, "ready"), ("EXPIRE", space.followed, _REMEMBERED_FOR)]


def _delivery(stored: bytes, job_id: str = "", requeue: Edit | None = None) -> bytes:
    """With a new tag, so that a late acknowledgement of the old delivery cannot remove this one."""
    if not (envelope := envelope_in(stored)):
        return stored
    envelope.pop(MARK, None)
    properties = envelope["properties"]
    properties["delivery_tag"] = str(uuid.uuid4())
    if requeue:
        properties |= {ENQUEUED_AT: time.time(), REQUEUED_AS: job_id}
    if requeue and requeue.takes_back:
        properties["delivery_info"] = {
            **mapping(properties.get("delivery_info")),
            "redelivered": True,
        }
    if requeue and requeue.reset_attempts:
        # Protocol 1 counts retries in the body, but a worker lets this header overrule it.
        envelope["headers"] = {**mapping(envelope.get("headers")), "retries": 0}
    return json.dumps(envelope, default=str).encode()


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


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    parked = _still_parked(space, [job for job in jobs if job.state in PARKED])
    records: dict[str, Record] = {key: {"parked": to_plain(each)} for key, each in parked.items()}
    for job in jobs:
        if job.native and job.native.message is not None:
            key = job.native.list_key and to_plain(job.native.list_key.removeprefix(space.prefix))
            records[job.id] = {"message": to_plain(job.native.message), "list": key}
        elif job.stalled:
            records[job.id] = {"held": job.id}
    return records


def payload_of(space: Namespace, record: Record) -> Call:
    return _draft(space, record).call()


def revised(space: Namespace, record: Record, edit: Edit, payload: Payload | None) -> Record:
    draft = _draft(space, record)
    draft.revise(edit, payload)
    message = json.dumps(draft.envelope, default=str).encode()
    parking = read_parked(from_plain(record["parked"]))[0] if "parked" in record else None
    if not isinstance(key := parking.native.get("list") if parking else record.get("list"), str):
        raise NotEditable("nothing shows which queue it came from")
    key = space.in_queue(key, edit.queue) if edit.queue else key
    if not parking:
        return {"message": to_plain(message), "list": key}
    parking = replace(parking, native={**parking.native, "list": key})
    return {"parked": to_plain(parked_record(parking, message))}


def _draft(space: Namespace, record: Record) -> Draft:
    if "parked" in record:
        return Draft(from_plain(record["parked"]).partition(b"\n")[2], space.habits)
    return Draft(from_plain(record.get("message", "")), space.habits)
