"""What else has a hold on jobs that are to be changed: workers, schedulers and other jobs."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from jobctl.backends.redis import Command, RedisServer, expect
from jobctl.backends.store import Preview
from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.model import PARKED, Action, Edit, Job, SkipReason, State
from jobctl.systems.rq.keys import Keys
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
_ENDS_REPEATS = "The discard of a repeating job ends its repeats."


class Ties:
    """Read for one batch. `checks` are what must still be true of it at the write."""

    def __init__(
        self, server: RedisServer, keys: Keys, jobs: Sequence[Job], edit: Edit, now: datetime
    ) -> None:
        self._server, self._keys, self._jobs, self._edit = server, keys, jobs, edit
        self._soon, self._roster = now.timestamp() + _ALMOST_DUE, WorkerSnapshot(server, keys)
        self.checks: dict[str, list[Command]] = {}
        self.refusals: dict[str, tuple[SkipReason, str]] = {}
        if edit.to is Action.RESTORE:
            return
        unparked = [
            job
            for job in jobs
            if job.state not in PARKED and job.obstacle is not SkipReason.MISSING
        ]
        self._add_silence([job for job in unparked if job.state is State.RUNNING])
        held = self._roster.holding(jobs).items()
        self.refusals |= {job_id: (SkipReason.CLAIMED, why) for job_id, why in held}
        self._add_schedulers(unparked)
        if edit.to is Action.DELETE:
            self._add_dependents(unparked)

    def preview(self) -> Preview:
        skips = {job_id: skip for job_id, (skip, _) in self.refusals.items()}
        details = {job_id: why for job_id, (_, why) in self.refusals.items()}
        # This is no refusal, since --force takes such a job.
        for job in self._jobs if self._edit.to is Action.QUEUE else ():
            if job.reason == "success-callback" and job.id not in skips:
                skips[job.id], details[job.id] = SkipReason.UNSAFE, _REPEATS_WORK
        return Preview(skips, list(self._notes()), details)

    def _notes(self) -> Iterator[str]:
        edit, jobs = self._edit, [job for job in self._jobs if job.id not in self.refusals]
        if edit.takes_back and jobs:
            yield _NO_FENCE
            yield from map(_CONNECTED.format, {j.holder for j in jobs} & {*self._roster.paused})
        if edit.to is Action.DELETE and any(job.native.repeats for job in jobs):
            yield _ENDS_REPEATS
        if edit.to is Action.QUEUE:
            is_unreported = any(job.native.unreported_run for job in jobs)
            if is_unreported and self._roster.subscribed is None:
                yield _MAY_STILL_RUN

    def _require(self, job: Job, check: Command) -> None:
        self.checks.setdefault(job.id, []).append(check)

    def _add_silence(self, jobs: Sequence[Job]) -> None:
        """The guard's record is read before the roster judges it, and must then stay as it is."""
        keys, key = self._keys, self._keys.prefix + WORKERS_KEY.encode()
        beats = self._server.pipeline([("HGET", key, job.holder or "") for job in jobs])
        for job, beat in zip(jobs, beats, strict=True):
            self._require(
                job,
                expect(beat or b"", "HGET", key, job.holder or "", otherwise=SkipReason.CLAIMED),
            )
            # RQ's own upkeep reads an abandoned job first, and moves it later.
            for lock in (b"clean_registries", b"clean_started_registry"):
                self._require(job, expect(0, "EXISTS", keys.of(lock, job.native.queue)))

    def _add_schedulers(self, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        server, keys = self._server, self._keys
        foreign = keys.of(b"scheduler", b"scheduled_jobs")
        scores = server.call("ZMSCORE", foreign, *(job.id for job in jobs)) or [None] * len(jobs)
        due: dict[bytes, list[Job]] = {}
        for job, score in zip(jobs, scores, strict=True):
            at = job.native
            if score or (at.status == b"scheduled" and not at.score):
                why = "it belongs to a scheduler other than RQ's own, such as rq-scheduler"
                self.refusals[job.id] = (SkipReason.UNSUPPORTED, why)
            elif at.status == b"ready_to_enqueue":
                self.refusals[job.id] = (SkipReason.CLAIMED, "a worker is putting it in its queue")
            elif job.native_state == "created" and self._edit.to is Action.REPLACE:
                self.refusals[job.id] = (
                    SkipReason.UNSUPPORTED,
                    "its producer has not enqueued it yet",
                )
            elif at.status == b"scheduled" and float(at.score) <= self._soon:
                due.setdefault(keys.of(b"scheduler-lock", at.queue), []).append(job)
        for lock, is_held in zip(due, server.each("EXISTS", list(due)), strict=True):
            for job in due[lock]:
                self._require(job, expect(0, "EXISTS", lock, otherwise=SkipReason.CLAIMED))
                if is_held:
                    why = "it is due, and a scheduler may be moving it; try again once it is ready"
                    self.refusals[job.id] = (SkipReason.CLAIMED, why)

    def _add_dependents(self, jobs: Sequence[Job]) -> None:
        """Without their parent they would wait for ever, or run once their other parents end."""
        server, keys = self._server, self._keys
        sets = [keys.relatives(job.id.encode())[0] for job in jobs]
        members = [some or [] for some in server.each("SRANDMEMBER", sets, _MOST_DEPENDENTS)]
        # RQ leaves the id of a deleted or cancelled job in the set.
        ids = list({each for some in members for each in some})
        statuses = server.each("HGET", [keys.job + each for each in ids], "status")
        waiting = {
            each for each, status in zip(ids, statuses, strict=True) if status == b"deferred"
        }
        for job, key, some in zip(jobs, sets, members, strict=True):
            self._require(job, expect(len(some), "SCARD", key))
            if len(some) == _MOST_DEPENDENTS or not waiting.isdisjoint(some):
                why = "other jobs wait for it; discard those first, with --state blocked"
                self.refusals[job.id] = (SkipReason.UNSUPPORTED, why)
