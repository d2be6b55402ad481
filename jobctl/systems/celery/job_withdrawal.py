"""Plans the removal of a job in flight from its list or claim, and from workers' memory.

A guarded worker checks for a withdrawal, atomically, before it starts a job that has waited.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import partial

from jobctl.backends.redis import Command, Write, expect, list_removal
from jobctl.formats.guard_records import from_milliseconds
from jobctl.model import Action, Edit, Job, Skip, SkipReason, State, WorkerState
from jobctl.systems.celery.inflight_records import WAITING
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.reader import location_of
from jobctl.systems.celery.workers import WorkerSnapshot

_TO_FREE = "Stop that worker, or give it the current guard, and run this again."
_IF_ENDED = "free the job with `{jobctl} requeue --stalled --id ID --force`, and run this again."

_UNGUARDED = Skip(
    SkipReason.CLAIMED,
    "a worker without the current guard holds it",
    "If that worker still runs, stop it cleanly, and it gives the job back. If it has died, "
    + _IF_ENDED,
)
_OF_A_LOST_WORKER = Skip(
    SkipReason.CLAIMED,
    "the worker that took it has gone silent",
    "Make sure that it has ended, " + _IF_ENDED,
)
_UNSEEN_COPY = Skip(
    SkipReason.CLAIMED,
    "it was delivered before, and a worker without the current guard may have a copy",
    _TO_FREE,
)
_TAKEN = Skip(SkipReason.CLAIMED, "a worker has taken it")
_AWAKE = Skip(SkipReason.CLAIMED, "its worker is no longer silent")
_BODILESS = Skip(
    SkipReason.MISSING,
    "Celery has acknowledged it, or given it to another worker, and its arguments are gone",
    "Clear it with `{jobctl} discard --stalled --id ID`, and if need be enqueue it anew.",
)
_IN_CHORD = Skip(
    SkipReason.UNSUPPORTED,
    "it is a member of a chord, which would wait for it for ever",
    "Let it run, or revoke it with `celery control revoke ID`, which fails the chord.",
)


class InflightRemoval:
    """Reads the claims and workers' records of a batch of jobs, and plans each job's removal."""

    def __init__(
        self, space: Namespace, workers: WorkerSnapshot, jobs: Sequence[Job], edit: Edit
    ) -> None:
        self._space, self._workers, self._edit, server = space, workers, edit, space.server
        tags = [location_of(job).field for job in jobs if job.native_state == "unacked"]
        scores = tags and server.call("ZMSCORE", space.unacked_index, *tags)
        self._scores = dict(zip(tags, scores or (), strict=False))
        tokens: dict[str, list[str]] = {}  # by worker: the jobs that it may hold
        for job in jobs:
            for worker_id in self._possible_holders(job):
                tokens.setdefault(worker_id, []).append(job.token)
        self._copies = self._read_copies(tokens)
        beats = tokens and server.call("HMGET", space.workers, *tokens)
        self._heartbeats: dict[str, bytes | None] = dict(zip(tokens, beats or (), strict=False))
        self._now = server.now() if tokens else None

    def plan(self, job: Job, *, replacement: bytes | None = None) -> Write | Skip:
        """Plan the job's removal. For a job in a list, a `replacement` takes its position."""
        if skip := self._reason_to_skip(job):
            return skip
        if isinstance(withdrawal := self._withdraw_from_workers(job), Skip):
            return withdrawal
        location = location_of(job)
        key, message = location.key, location.message
        if key is None or message is None:  # it is only in a worker's memory
            is_still_held = (job.holder, job.token) in self._copies
            return withdrawal if is_still_held else Skip(SkipReason.CHANGED)
        if job.native_state == "queued":
            take = list_removal.replaced_by(replacement) if replacement else list_removal.TAKE_OUT
            position = int(location.position or 0)
            return Write([*withdrawal.checks, take], withdrawal.commands, (key, message), position)
        index, tag = self._space.unacked_index, location.field
        score = self._scores.get(tag)
        if (score and float(score)) != location.position:
            return Skip(SkipReason.CHANGED)
        same_claim = [expect(message, "HGET", key, tag), expect(score or b"", "ZSCORE", index, tag)]
        return Write(
            [*same_claim, *withdrawal.checks],
            [*withdrawal.commands, ("HDEL", key, tag), ("ZREM", index, tag)],
        )

    def _read_copies(self, tokens: dict[str, list[str]]) -> dict[tuple[str, str], bytes]:
        """Return the workers' records of these jobs, by worker id and job token."""
        reads: list[Command] = [
            ("HMGET", self._space.held(worker_id), *own) for worker_id, own in tokens.items()
        ]
        replies = self._space.server.pipeline(reads)
        return {
            (worker_id, token): record
            for (worker_id, own), records in zip(tokens.items(), replies, strict=True)
            for token, record in zip(own, records or (), strict=False)
            if record
        }

    def _possible_holders(self, job: Job) -> list[str]:
        """Return the ids of the guarded workers that may have a copy of the job."""
        if location_of(job).is_redelivered:
            return list(self._workers.guarded)
        return [job.holder] if job.holder and job.holder in self._workers.guarded else []

    def _withdraw_from_workers(self, job: Job) -> Write | Skip:
        """Plan to tell each guarded worker that has a copy of the job not to start it."""
        checks: list[Command] = []
        commands: list[Command] = []
        expect_or_claimed = partial(expect, otherwise=SkipReason.CLAIMED)
        if job.silent_since and self._edit.takes_back:
            heartbeat = self._heartbeats.get(str(job.holder)) or b""
            if _seen_at(heartbeat) != job.silent_since:
                return _AWAKE
            checks.append(
                expect_or_claimed(heartbeat, "HGET", self._space.workers, str(job.holder))
            )
        for worker_id in self._possible_holders(job):
            held, record = self._space.held(worker_id), self._copies.get((worker_id, job.token))
            if not (record or worker_id == job.holder):
                continue
            if not self._can_be_withdrawn(job, worker_id, record):
                return _TAKEN
            checks.append(expect_or_claimed(record or b"", "HGET", held, job.token))
            commands.append(("HDEL", held, job.token))
            commands.append(("SADD", self._space.withdrawn(worker_id), job.token))
        return Write(checks, commands)

    def _reason_to_skip(self, job: Job) -> Skip | None:
        """Return why the job must stay, whatever the guarded workers' records say."""
        edit, location = self._edit, location_of(job)
        if edit.takes_back:
            return _BODILESS if location.key is None and edit.to is Action.QUEUE else None
        if location.in_chord and edit.to is Action.DELETE:
            return _IN_CHORD
        if job.native_state != "queued" and job.holder not in self._workers.guarded:
            return _OF_A_LOST_WORKER if job.stalled else _UNGUARDED
        if location.is_redelivered:
            fleet = self._workers.fleet
            if not all(each.guarded for each in fleet.workers):
                return _UNSEEN_COPY
            if fleet.gap:  # no such worker is known, so there is none to stop
                return _UNSEEN_COPY._replace(next_step=f"{fleet.gap} Or let it run as it is.")
        return None

    def _can_be_withdrawn(self, job: Job, worker_id: str, record: bytes | None) -> bool:
        """Return whether a withdrawal is sure to stop the worker, or the job is stalled."""
        is_silent = self._workers.guarded[worker_id].state is WorkerState.SILENT
        if self._edit.takes_back and (is_silent or worker_id == job.holder):
            return True
        if record and not record.startswith(WAITING):
            return False
        # A job that is due may start with no further check, or may have just ended.
        is_due = not (job.due_at and self._now and job.due_at > self._now)
        return not is_due or bool(record and (is_silent or job.state is not State.READY))


def _seen_at(beat: bytes) -> datetime | None:
    """Return the time of a stored heartbeat."""
    return from_milliseconds(beat.partition(b" ")[0])
