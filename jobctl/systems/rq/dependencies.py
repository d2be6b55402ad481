"""Finds the workers, schedulers and other jobs that stand in the way of changing some jobs."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from jobctl.backends.redis import Command, RedisServer, expect
from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.model import PARKED, Action, Edit, Job, Skip, SkipReason, State, needs_cascade
from jobctl.systems.rq.keys import Keys, location_of
from jobctl.systems.rq.workers import WorkerSnapshot

# A scheduler reads the jobs that are due by its own clock, and then stores its copies of them.
_ALMOST_DUE = 10  # seconds
_MOST_DEPENDENTS = 100  # that are looked at

_REPEATS_WORK = "it has done its work and would repeat it, since only its success callback failed"
_MAY_STILL_RUN = (
    "A job that RQ gave up on may still be running in a worker with no guard. "
    "To see that, this user needs +pubsub."
)
_NO_FENCE = (
    "RQ cannot shut a worker out. One that is only paused will finish its job, and store that "
    "outcome over this change."
)
_CONNECTED = "The silent worker {} is still connected: it is paused, or has left a process behind."
_HAS_DEPENDENTS = needs_cascade("other jobs wait for it")._replace(reason=SkipReason.UNSUPPORTED)
_HAS_NEW_DEPENDENT = Skip(SkipReason.CHANGED, "a job that is not in its bundle waits for it")
_OF_ANOTHER_SCHEDULER = Skip(
    SkipReason.UNSUPPORTED,
    "it belongs to a scheduler other than RQ's own, such as rq-scheduler",
    "Change it there, as with rq-scheduler's cancel() or change_execution_time().",
)
_NOT_ENQUEUED = Skip(
    SkipReason.UNSUPPORTED,
    "its producer has not enqueued it yet",
    "Run this again once it has, or discard it.",
)
_MAY_BE_MOVING = Skip(
    SkipReason.CLAIMED,
    "it is due, and a scheduler may be moving it",
    "Run this again once it is ready.",
)
_ENDS_REPEATS = "The discard of a repeating job ends its repeats."


class Dependencies:
    """What else is using one batch of jobs.

    `skips` are the jobs that must be left alone. `checks` must still hold at each job's write.
    """

    def __init__(
        self, server: RedisServer, keys: Keys, jobs: Sequence[Job], edit: Edit, now: datetime
    ) -> None:
        self._server, self._keys, self._jobs, self._edit = server, keys, jobs, edit
        self._soon, self._snapshot = now.timestamp() + _ALMOST_DUE, WorkerSnapshot(server, keys)
        self.checks: dict[str, list[Command]] = {}
        self.skips: dict[str, Skip] = {}
        if edit.to is Action.RESTORE:
            return
        unparked = [
            job
            for job in jobs
            if job.state not in PARKED and job.obstacle is not SkipReason.MISSING
        ]
        self._require_silence([job for job in unparked if job.state is State.RUNNING])
        held = self._snapshot.holding(jobs).items()
        self.skips |= {job_id: Skip(SkipReason.CLAIMED, why) for job_id, why in held}
        self._add_schedulers(unparked)
        if edit.to is Action.DELETE:
            self._add_dependents(unparked)

    def unsafe_skips(self) -> dict[str, Skip]:
        """Return, by id, the jobs that a plan takes only with --force."""
        if self._edit.to is not Action.QUEUE:
            return {}
        skip = Skip(SkipReason.UNSAFE, _REPEATS_WORK)
        return {job.id: skip for job in self._jobs if job.reason == "success-callback"}

    def notes(self) -> Iterator[str]:
        """Yield the warnings that the plan should show."""
        edit, jobs = self._edit, [job for job in self._jobs if job.id not in self.skips]
        if edit.takes_back and jobs:
            yield _NO_FENCE
            yield from map(_CONNECTED.format, {j.holder for j in jobs} & {*self._snapshot.paused})
        if edit.to is Action.DELETE and any(location_of(job).repeats for job in jobs):
            yield _ENDS_REPEATS
        if edit.to is Action.QUEUE:
            is_unreported = any(location_of(job).unreported_run for job in jobs)
            if is_unreported and self._snapshot.subscribed is None:
                yield _MAY_STILL_RUN

    def _require(self, job: Job, check: Command) -> None:
        self.checks.setdefault(job.id, []).append(check)

    def _require_silence(self, jobs: Sequence[Job]) -> None:
        """Require that the worker of each stalled job is still silent at the write.

        The guard's record is read before the snapshot judges it, and must then stay as it is.
        """
        keys, key = self._keys, self._keys.prefix + WORKERS_KEY.encode()
        beats = self._server.pipeline([("HGET", key, job.holder or "") for job in jobs])
        for job, beat in zip(jobs, beats, strict=True):
            self._require(
                job,
                expect(beat or b"", "HGET", key, job.holder or "", otherwise=SkipReason.CLAIMED),
            )
            # RQ's own upkeep reads an abandoned job first, and moves it later.
            for lock in (b"clean_registries", b"clean_started_registry"):
                self._require(job, expect(0, "EXISTS", keys.of(lock, location_of(job).queue)))

    def _add_schedulers(self, jobs: Sequence[Job]) -> None:
        """Skip the jobs that a scheduler or a producer owns, or may be moving now."""
        if not jobs:
            return
        server, keys = self._server, self._keys
        foreign = keys.of(b"scheduler", b"scheduled_jobs")
        scores = server.call("ZMSCORE", foreign, *(job.id for job in jobs)) or [None] * len(jobs)
        due: dict[bytes, list[Job]] = {}
        for job, score in zip(jobs, scores, strict=True):
            at = location_of(job)
            if score or (at.status == b"scheduled" and not at.score):
                self.skips[job.id] = _OF_ANOTHER_SCHEDULER
            elif at.status == b"ready_to_enqueue":
                self.skips[job.id] = Skip(SkipReason.CLAIMED, "a worker is putting it in its queue")
            elif job.native_state == "created" and self._edit.to is Action.REPLACE:
                self.skips[job.id] = _NOT_ENQUEUED
            elif at.status == b"scheduled" and float(at.score or 0) <= self._soon:
                due.setdefault(keys.of(b"scheduler-lock", at.queue), []).append(job)
        for lock, is_held in zip(due, server.each("EXISTS", list(due)), strict=True):
            for job in due[lock]:
                self._require(job, expect(0, "EXISTS", lock, otherwise=SkipReason.CLAIMED))
                if is_held:
                    self.skips[job.id] = _MAY_BE_MOVING

    def _add_dependents(self, jobs: Sequence[Job]) -> None:
        """Skip the jobs that other jobs wait for.

        Without their parent those would wait for ever, or run once their other parents end.
        """
        server, keys = self._server, self._keys
        bundled = {job.id.encode() for job in self._jobs if job.bundle}
        sets = [keys.relatives(job.id.encode())[0] for job in jobs]
        reads: list[Command] = [
            ("SMEMBERS", key) if job.bundle else ("SRANDMEMBER", key, _MOST_DEPENDENTS)
            for job, key in zip(jobs, sets, strict=True)
        ]
        members = [some or [] for some in server.pipeline(reads)]
        # RQ leaves the id of a deleted or cancelled job in the set.
        ids = list({each for some in members for each in some} - bundled)
        statuses = server.each("HGET", [keys.job + each for each in ids], "status")
        waiting = {
            each for each, status in zip(ids, statuses, strict=True) if status == b"deferred"
        }
        for job, key, some in zip(jobs, sets, members, strict=True):
            self._require(job, expect(len(some), "SCARD", key))
            is_sample = not job.bundle and len(some) == _MOST_DEPENDENTS
            if is_sample or not waiting.isdisjoint(some):
                self.skips[job.id] = _HAS_NEW_DEPENDENT if job.bundle else _HAS_DEPENDENTS
