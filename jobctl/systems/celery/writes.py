"""Plans the Redis writes that requeue, discard, edit or restore Celery jobs.

Celery has no retry command to model them on. A job is pushed as `Channel._put` of Kombu 5.7
does, which also wakes a worker. One that was in flight goes to the front of its list, as in
`QoS.restore_by_tag`.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

from jobctl.backends.redis import Command, Write, expect
from jobctl.backends.redis.key_dumps import from_plain
from jobctl.backends.redis.write_plan import WritePlan
from jobctl.model import PARKED, Action, Edit, Job, Skip, SkipReason, State
from jobctl.systems.celery.archive_records import read_unchanged_parked
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.dead_letters import (
    ENQUEUED_AT,
    EXPIRES_AT,
    REQUEUED_AS,
    expiry,
    fingerprint,
    parked_record,
    read_parked,
)
from jobctl.systems.celery.edits import envelope_in
from jobctl.systems.celery.inflight_records import MARK
from jobctl.systems.celery.job_withdrawal import InflightRemoval
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.reader import location_of
from jobctl.systems.celery.workers import WorkerSnapshot

REQUEUE_COMMANDS = ("HDEL", "LPUSH", "HSET", "EXPIRE")
_REMEMBERED_FOR = 86400  # seconds after the latest requeue or restore


def plan_changes(
    space: Namespace, workers: WorkerSnapshot, jobs: Sequence[Job], edit: Edit, *, is_preview: bool
) -> WritePlan:
    """Plan to requeue, discard or edit jobs that are in the store."""
    planner = _Planner(space, workers, jobs, edit)
    plan_job = {
        Action.QUEUE: planner.requeue,
        Action.DELETE: planner.discard,
        # A dry run is not given the new records, and only the removal can be refused.
        Action.REPLACE: planner.remove if is_preview else planner.replace,
    }[edit.to]
    return _plan_each(jobs, plan_job)


def plan_restores(space: Namespace, jobs: Sequence[Job]) -> WritePlan:
    """Plan to put archived jobs back in the store."""
    has_parked = any("parked" in (job.record or {}) for job in jobs)
    return _plan_each(jobs, partial(_restore, space, space.server.now() if has_parked else None))


def _plan_each(jobs: Sequence[Job], plan_job: Callable[[Job], Write | Skip]) -> WritePlan:
    plan = WritePlan()
    for job in jobs:
        plan.add(job, plan_job)
    return plan


def list_left_by(space: Namespace, job: Job, edit: Edit) -> bytes | None:
    """Return the key of the list that the change takes the job out of, if there is one."""
    if edit.to is Action.RESTORE or job.native_state != "queued":
        return None
    key = location_of(job).key
    stays = edit.to is Action.REPLACE and key == _recorded_list(space, job)
    return None if stays else key


def notes_for(job: Job, edit: Edit) -> Iterator[str]:
    """Yield the side effects of changing this job that the user should know of."""
    if edit.takes_back and job.silent_since:
        yield "A worker that is only paused will still run what it had handed to its pool."
    elif edit.takes_back:
        yield "No guard has recorded its worker, which will still run it if it is only paused."
    if edit.to is Action.DELETE and job.state not in PARKED:
        yield "No step or callback of a discarded job will run, and its result stays PENDING."
    requeues_chord_member = edit.to is Action.QUEUE and location_of(job).in_chord
    if requeues_chord_member and job.state is State.DEAD:
        yield "A dead member of a chord has already failed it, so the chord's body will not run."
    elif requeues_chord_member:
        yield "A chord's body runs only while its other results last (result_expires)."


class _Planner:
    """Reads what the store holds about a batch of jobs, and then plans each job's write."""

    def __init__(
        self, space: Namespace, workers: WorkerSnapshot, jobs: Sequence[Job], edit: Edit
    ) -> None:
        self._space, self._edit = space, edit
        self._parked: Mapping[str, bytes] = read_unchanged_parked(space, jobs)
        in_flight = [job for job in jobs if job.state not in PARKED]
        self._removal = InflightRemoval(space, workers, in_flight, edit)

    def requeue(self, job: Job) -> Write | Skip:
        """Push the job onto the list that it came from, and record that it is unfinished."""
        location, followed = location_of(job), self._space.followed
        follow = [("HSET", followed, job.id, "ready"), ("EXPIRE", followed, _REMEMBERED_FOR)]
        if isinstance(removal := self.remove(job), Skip):
            return removal
        if job.state in PARKED:
            if job.obstacle or location.key is None:
                return Skip(job.obstacle or SkipReason.CORRUPT)
            stored = self._parked[job.id].partition(b"\n")[2]
            push = ("LPUSH", location.key, _new_delivery(stored, job.id, self._edit))
            return removal._replace(commands=[push, *removal.commands, *follow])
        if not location.list_key or location.message is None:
            return Skip(SkipReason.CORRUPT, "nothing shows which queue it came from")
        push = ("RPUSH", location.list_key, _new_delivery(location.message, job.id, self._edit))
        return _followed_by(removal, push, *follow)

    def discard(self, job: Job) -> Write | Skip:
        """Delete the job, and the record that an earlier requeue of it is unfinished."""
        removal = self.remove(job)
        if followed_as := location_of(job).followed_as:
            return _followed_by(removal, ("HDEL", self._space.followed, followed_as))
        return removal

    def replace(self, job: Job) -> Write | Skip:
        """Store the job as its `record` has it. One that stays in its list keeps its position."""
        location, record = location_of(job), job.record or {}
        if job.state in PARKED:
            if isinstance(removal := self.remove(job), Skip):
                return removal
            commands = _park(self._space, location.field, from_plain(record["parked"]))
            return Write(removal.checks, commands)
        key = _recorded_list(self._space, job)
        message = _new_delivery(from_plain(record["message"]))
        if key == location.key:
            return self._removal.plan(job, replacement=message)
        return _followed_by(self.remove(job), ("RPUSH", key, message))

    def remove(self, job: Job) -> Write | Skip:
        """Plan to take the job out of where it is, provided that it has not changed."""
        if job.state not in PARKED:
            return self._removal.plan(job)
        if (record := self._parked.get(job.id)) is None:
            return Skip(SkipReason.CHANGED)
        # The guard sees that the number of parked jobs has changed, and measures them again.
        key, field = self._space.parked, location_of(job).field
        return Write([expect(record, "HGET", key, field)], [("HDEL", key, field)])


def _restore(space: Namespace, now: datetime | None, job: Job) -> Write | Skip:
    """Plan to put one archived job back in its list, or among the parked jobs."""
    record = job.record or {}
    if "held" in record:  # its arguments were gone before it was discarded
        return Skip(SkipReason.MISSING)
    if "parked" in record:
        absent = expect(0, "HEXISTS", space.parked, job.id, otherwise=SkipReason.PRESENT)
        parked = _without_past_expiry(from_plain(record["parked"]), now)
        return Write([absent], _park(space, job.id.encode(), parked))
    # A list cannot be asked whether it has a job, so a hash stops two restores at once.
    message = from_plain(record["message"])
    digest = fingerprint(message)
    return Write(
        [expect(0, "HEXISTS", space.restored, digest, otherwise=SkipReason.PRESENT)],
        [
            ("RPUSH", _recorded_list(space, job), _new_delivery(message)),
            ("HSET", space.restored, digest, ""),
            ("EXPIRE", space.restored, _REMEMBERED_FOR),
        ],
    )


def _without_past_expiry(record: bytes, now: datetime | None) -> bytes:
    """Remove an expiry that has passed, so that the guard does not delete a restored job."""
    failure, message = read_parked(record)
    if not (now and failure and (expires_at := expiry(failure)) and expires_at <= now):
        return record
    native = {key: value for key, value in failure.native.items() if key != EXPIRES_AT}
    return parked_record(replace(failure, native=native), message)


def _followed_by(write: Write | Skip, *commands: Command) -> Write | Skip:
    """Return the write with more commands at its end. A skip stays a skip."""
    if isinstance(write, Skip):
        return write
    return write._replace(commands=[*write.commands, *commands])


def _recorded_list(space: Namespace, job: Job) -> bytes:
    """Return the key of the list that the job's `record` names."""
    return space.prefix + from_plain((job.record or {})["list"])


def _park(space: Namespace, field: bytes, record: bytes) -> list[Command]:
    """Return the commands that store a parked record and make the guard measure them all again."""
    return [("HSET", space.parked, field, record), ("HDEL", space.sweep, "next_at")]


def _new_delivery(stored: bytes, job_id: str = "", requeue: Edit | None = None) -> bytes:
    """Return the message with a new delivery tag, and with what a requeue changes in it.

    The new tag keeps a late acknowledgement of the old delivery from removing this one.
    """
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
