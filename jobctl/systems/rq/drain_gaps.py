"""Reads RQ's jobs for a drain, and reports what that read could not see."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta

from jobctl.backends.counting import tally
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.redis import RedisServer, paging
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.common.formatting import format_duration
from jobctl.model import IN_FLIGHT, Count, Job, Selection, State
from jobctl.systems.rq.keys import Keys, location_of, read_time
from jobctl.systems.rq.method_evidence import may_concern_methods, method_evidence, wider_names
from jobctl.systems.rq.reader import Scan
from jobctl.systems.rq.workers import WorkerHash, WorkerSnapshot

_RESULT_TTL = 500  # seconds for which RQ keeps a finished job, unless it is told otherwise
_FOR_GOOD = 10**9  # seconds
_BETWEEN_JOBS = 0.25  # seconds in which a worker that has ended a job gets to say so
_OR_IGNORE = "or add --ignore unseen."
_NO_LIFE = Gap(
    Unseen.QUEUES,
    "Nothing here shows a live queue: no job, no worker and no guard.",
    f"Check the URL's database number, {_OR_IGNORE}",
)
_GONE = Gap(
    Unseen.RUNNING_JOBS,
    "A worker runs a job that has been deleted.",
    f"Let it finish, {_OR_IGNORE}",
)
_LAST_REPEAT = Gap(
    Unseen.FOLLOW_UP_JOBS, "The last run of a repeating job: its due time is that of its next run."
)
_STOPPED_CRON = Gap(Unseen.SCHEDULES, "An `rq cron` that is stopped, or older than RQ 2.6.")


class DrainScan:
    """Reads the store once, for a drain of these names."""

    def __init__(self, server: RedisServer, keys: Keys, names: frozenset[str]) -> None:
        self._server, self._keys, self._names = server, keys, names
        self._snapshot = WorkerSnapshot(server, keys)
        self._guard_records = RedisGuardRecords(server, keys.prefix)
        self._last_guard = self._guard_records.last_worker()
        self._finished_by: Counter[str | None] = Counter()  # by worker
        # By wire name, the fewest seconds for which a finished job is kept.
        self._result_ttls: dict[str | None, float] = {}

    def evidence(self) -> Evidence:
        """Return the counts of all jobs, with times for these names, and the gaps in them."""
        server, keys = self._server, self._keys
        # Before the jobs, so that each success that a worker has counted is among them. The hash
        # of one that has signed off is in no index, and lasts a minute.
        found = (
            key for key in server.keyspace.starting(keys.prefix) if key.startswith(keys.worker)
        )
        workers = self._snapshot.read(key.removeprefix(keys.worker) for key in found)
        everything = Selection(states=frozenset(State))
        reading = Scan(server, keys, everything, details=True, drained_names=self._names)
        counts = tally(self._note_finished(reading.jobs()))
        again = self._listed_again(counts)
        late, has_deleted = self._missed_jobs(counts)
        has_life = any(each.count > each.orphans for each in counts) or workers or self._last_guard
        has_life = has_life or server.call("EXISTS", keys.of(b"cron_schedulers"))
        gaps = [] if has_life else [_NO_LIFE]
        gaps += self._snapshot.unseen_jobs() + self._snapshot.guard_failures()
        if has_deleted:
            gaps.append(_GONE)
        if reading.saw_repeats:
            gaps.append(_LAST_REPEAT)
        gaps.append(_STOPPED_CRON)
        if not self._are_guarded(workers):
            gaps += self._lost_traces(workers)
        counts += again + late
        if any(map(may_concern_methods, self._names)):
            more, unclear = method_evidence(self._names, counts, self._guard_records.traffic())
            return Evidence(counts + more, gaps + unclear)
        return Evidence(counts, gaps)

    def _is_drained(self, wire_name: str | None) -> bool:
        """Return whether a job of this name counts against the drain."""
        return wire_name in self._names or not self._names.isdisjoint(wider_names(wire_name))

    def _note_finished(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Yield the jobs, and note who finished each and how long its result is kept."""
        for job in jobs:
            if job.native_state == "finished":
                self._finished_by[location_of(job).worker] += 1
            if (life := location_of(job).result_ttl) is not None:
                self._result_ttls[job.wire_name] = min(
                    life, self._result_ttls.get(job.wire_name, life)
                )
            yield job

    def _listed_again(self, counts: list[Count]) -> list[Count]:
        """Return the finished jobs that will run again.

        A run that RQ gave up on may still fail, and is then retried twice under one id. When the
        first retry has finished, only an index shows that the second is to come. And a job that
        has run though one of its parents failed runs again when that parent ends.
        """
        server, keys = self._server, self._keys
        own = [each for each in counts if self._is_drained(each.wire_name) and each.count]
        ended = {(each.wire_name, each.version) for each in own if each.state is State.FINISHED}
        ended -= {(each.wire_name, each.version) for each in own if each.state in IN_FLIGHT}
        if not ended:
            return []
        reading = Scan(server, keys, Selection(states=frozenset(State)), details=True)
        listed = (keys.job + each for each in reading.indexes.waiting(b"scheduled"))
        again = {State.RETRYING: listed, State.BLOCKED: self._dependents_of_unfinished()}
        return tally(
            replace(job, state=state)
            for state, job_keys in again.items()
            for job in reading.read(self._with_status(job_keys, {b"finished"}))
            if (job.wire_name, job.version) in ended
        )

    def _dependents_of_unfinished(self) -> Iterator[bytes]:
        """Yield the keys of the jobs that depend on a job that has not ended."""
        keys, suffix = self._keys, b":dependents"
        sets = (key for key in self._server.keyspace.starting(keys.job) if key.endswith(suffix))
        parents = {key.removesuffix(suffix) for key in sets}
        parents -= self._with_status(parents, {b"finished", b"canceled", None})
        for pages in paging.sets(self._server, (each + suffix for each in parents)):
            yield from (keys.job + each for page in pages.values() for each in page)

    def _with_status(self, job_keys: Iterable[bytes], wanted: set[bytes | None]) -> set[bytes]:
        """Return those of the keys whose job has one of these statuses."""
        return {
            key
            for some, statuses in self._server.stream("HGET", job_keys, "status")
            for key, status in zip(some, statuses, strict=True)
            if status in wanted
        }

    def _missed_jobs(self, counts: list[Count]) -> tuple[list[Count], bool]:
        """Return the jobs that the scan missed, and whether a worker runs a deleted job."""
        server, keys = self._server, self._keys
        if not self._snapshot.registered:
            return [], False
        # A job runs on when it is cancelled, or when a second worker has finished it.
        running = WorkerSnapshot(server, keys).running()
        again = Scan(server, keys, Selection(states=IN_FLIGHT), details=True, running=running)
        jobs = list(again.read(keys.job + each for each in running))
        has_deleted = self._runs_deleted_job(running - {job.id.encode() for job in jobs})
        known = {(each.wire_name, each.version) for each in counts if each.state in IN_FLIGHT}

        def missed(found: Iterable[Job]) -> list[Count]:
            own = (j for j in found if self._is_drained(j.wire_name) and j.state in IN_FLIGHT)
            return tally(job for job in own if (job.wire_name, job.version) not in known)

        # During a long scan a job may enqueue its successor and end. The scan then has neither,
        # but the indexes list the successor.
        listed = again.indexes.in_flight() if server.keyspace.age else ()
        others = again.read(keys.job + each for each in listed if each not in running)
        return missed(jobs) + missed(others), has_deleted

    def _runs_deleted_job(self, not_stored: set[bytes]) -> bool:
        """Return whether a worker still runs one of these jobs, or stays busy and names none."""
        server, keys = self._server, self._keys
        if not_stored and not_stored & WorkerSnapshot(server, keys).running():
            return True
        if not (unexplained := WorkerSnapshot(server, keys).busy_with_nothing()):
            return False
        time.sleep(_BETWEEN_JOBS)
        return bool(unexplained & WorkerSnapshot(server, keys).busy_with_nothing())

    def _are_guarded(self, workers: dict[str, WorkerHash]) -> bool:
        """Return whether a guard has counted the jobs that have run."""
        listed, last = self._snapshot.workers, self._last_guard
        return last is not None and all(
            (read_time(row.birth) or last) <= last
            if row.death
            else name in listed and listed[name].guarded
            for name, row in workers.items()
            if row.successes
        )

    def _lost_traces(self, workers: dict[str, WorkerHash]) -> Iterator[Gap]:
        """Yield a gap if finished jobs expire. With no guard, only they show a past enqueue."""
        if self._names <= self._result_ttls.keys():
            life = min((self._result_ttls[name] for name in self._names), default=_RESULT_TTL)
        elif self._has_lost_jobs(workers):
            life = 0
        else:
            life = min(self._result_ttls.values(), default=_RESULT_TTL)
        if life < _FOR_GOOD:
            span = timedelta(seconds=life)
            trace = f"a trace for only {format_duration(span)}" if life else "no trace"
            step = f"Give the workers jobctl's guard, {_OR_IGNORE}"
            yield Gap(
                Unseen.RECENT_ENQUEUES,
                f"Finished jobs leave {trace}.",
                step,
                until=self._server.now() - span,
            )

    def _has_lost_jobs(self, workers: dict[str, WorkerHash]) -> bool:
        """Return whether finished jobs have gone too soon, or nothing shows that any stay."""
        now = self._server.now()
        recent = now - timedelta(seconds=min([_RESULT_TTL, *self._result_ttls.values()]))
        return any(
            row.successes > self._finished_by[name]
            and ((read_time(row.birth) or now) > recent or not self._finished_by)
            for name, row in workers.items()
        )
