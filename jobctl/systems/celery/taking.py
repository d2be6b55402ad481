"""Takes a job in flight out of its place, and out of the memory of every worker that has it.

A guarded worker looks for a withdrawal, atomically, before it starts a job that has waited.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from jobctl.backends.redis import Command, Write, expect, list_removal
from jobctl.formats.guard_records import from_milliseconds
from jobctl.model import Action, Edit, Job, SkipReason, State, WorkerState
from jobctl.systems.celery.held import WAITING
from jobctl.systems.celery.namespace import Namespace
from jobctl.systems.celery.workers import WorkerSnapshot

_TO_FREE = "stop that worker, or give it the current guard, and run this again"


class Refusal(NamedTuple):
    skip: SkipReason
    detail: str | None = None


_UNGUARDED = Refusal(SkipReason.CLAIMED, f"a worker without the current guard holds it: {_TO_FREE}")
_UNSEEN_COPY = Refusal(
    SkipReason.CLAIMED,
    f"it was delivered before, and a worker without the current guard may have a copy: {_TO_FREE}",
)
_TAKEN = Refusal(SkipReason.CLAIMED, "a worker has taken it")
_AWAKE = Refusal(SkipReason.CLAIMED, "its worker is no longer silent")
_BODILESS = Refusal(
    SkipReason.MISSING,
    "Celery has acknowledged it, or given it to another worker, and its arguments are gone; "
    "`discard --stalled` with its --id clears it",
)
_IN_CHORD = Refusal(
    SkipReason.UNSUPPORTED, "it is a member of a chord, which would wait for it for ever"
)


class Taking:
    """What the store holds now about one batch of jobs."""

    def __init__(
        self, space: Namespace, census: WorkerSnapshot, jobs: Sequence[Job], edit: Edit
    ) -> None:
        self._space, self._census, self._edit, server = space, census, edit, space.server
        tags = [job.native.field for job in jobs if job.native_state == "unacked"]
        scores = tags and server.call("ZMSCORE", space.unacked_index, *tags)
        self._scores = dict(zip(tags, scores or (), strict=False))
        asked: dict[str, list[str]] = {}
        for job in jobs:
            for worker_id in self._possible_holders(job):
                asked.setdefault(worker_id, []).append(job.token)
        reads: list[Command] = [
            ("HMGET", space.held(worker_id), *own) for worker_id, own in asked.items()
        ]
        self._copies = {
            (worker_id, token): record
            for (worker_id, own), records in zip(asked.items(), server.pipeline(reads), strict=True)
            for token, record in zip(own, records or (), strict=False)
            if record
        }
        beats = asked and server.call("HMGET", space.workers, *asked)
        self._beats: dict[str, bytes | None] = dict(zip(asked, beats or (), strict=False))
        self._now = server.now() if asked else None

    def _possible_holders(self, job: Job) -> list[str]:
        if job.native.is_redelivered:
            return list(self._census.guarded)
        return [job.holder] if job.holder and job.holder in self._census.guarded else []

    def out(self, job: Job, *, replacement: bytes | None = None) -> Write | Refusal:
        """With a `replacement`, which is only for a job in a list, that takes its place."""
        place, checks, commands = job.native, list[Command](), list[Command]()
        if refusal := self._refusal(job):
            return refusal
        if job.silent_since and self._edit.takes_back:
            beat = self._beats.get(str(job.holder)) or b""
            if _seen_at(beat) != job.silent_since:
                return _AWAKE
            checks.append(
                expect(
                    beat, "HGET", self._space.workers, str(job.holder), otherwise=SkipReason.CLAIMED
                )
            )
        for worker_id in self._possible_holders(job):
            held, record = self._space.held(worker_id), self._copies.get((worker_id, job.token))
            if not (record or worker_id == job.holder):
                continue
            if not self._can_be_withdrawn(job, worker_id, record):
                return _TAKEN
            checks.append(
                expect(record or b"", "HGET", held, job.token, otherwise=SkipReason.CLAIMED)
            )
            commands += [
                ("HDEL", held, job.token),
                ("SADD", self._space.withdrawn(worker_id), job.token),
            ]
        if job.native_state == "queued":
            checks.append(
                list_removal.replaced_by(replacement) if replacement else list_removal.TAKE_OUT
            )
            return Write(checks, commands, (place.key, place.message), int(place.position))
        if job.native_state == "unacked":
            index, score = self._space.unacked_index, self._scores.get(place.field)
            if (score and float(score)) != place.position:
                return Refusal(SkipReason.CHANGED)
            checks[:0] = [
                expect(place.message, "HGET", place.key, place.field),
                expect(score or b"", "ZSCORE", index, place.field),
            ]
            commands += [("HDEL", place.key, place.field), ("ZREM", index, place.field)]
        elif (job.holder, job.token) not in self._copies:
            return Refusal(SkipReason.CHANGED)
        return Write(checks, commands)

    def _refusal(self, job: Job) -> Refusal | None:
        edit, place = self._edit, job.native
        if edit.takes_back:
            return _BODILESS if place.key is None and edit.to is Action.QUEUE else None
        if place.in_chord and edit.to is Action.DELETE:
            return _IN_CHORD
        if job.native_state != "queued" and job.holder not in self._census.guarded:
            return _UNGUARDED
        if place.is_redelivered:
            fleet = self._census.fleet
            if fleet.gap or not all(each.guarded for each in fleet.workers):
                return _UNSEEN_COPY
        return None

    def _can_be_withdrawn(self, job: Job, worker_id: str, record: bytes | None) -> bool:
        is_silent = self._census.guarded[worker_id].state is WorkerState.SILENT
        if self._edit.takes_back and (is_silent or worker_id == job.holder):
            return True
        if record and not record.startswith(WAITING):
            return False
        # A job that is due may start with no further look, or may have just ended.
        is_due = not (job.due_at and self._now and job.due_at > self._now)
        return not is_due or bool(record and (is_silent or job.state is not State.READY))


def _seen_at(beat: bytes) -> datetime | None:
    return from_milliseconds(beat.partition(b" ")[0])
