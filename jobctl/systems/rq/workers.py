"""RQ's workers, from its own records, the guards' and the channels on which they take commands."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from jobctl.backends import liveness
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import RedisServer, paging, server_info, text
from jobctl.backends.redis.connection import Denied
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.formats import worker_records as records
from jobctl.model import Job, Worker, WorkerState
from jobctl.systems.rq.keys import Keys, leased_id, location_of, read_time

_DENIED = Gap(
    Unseen.WORKERS, "This user may not read RQ's workers.", "Let it read all of the queue's keys."
)


@dataclass(frozen=True, slots=True)
class WorkerDetails:
    """What RQ's guard records in `Worker.native`."""

    birth: str | None  # as in RQ's own hash of the worker
    serializer: str | None  # None for one of the application's own

    @classmethod
    def of(cls, worker: Worker) -> "WorkerDetails":
        birth, serializer = worker.native.get("birth"), worker.native.get("serializer")
        return cls(
            birth if isinstance(birth, str) else None,
            serializer if isinstance(serializer, str) else None,
        )


class WorkerHash(NamedTuple):
    """Fields of RQ's own hash of a worker. All are None once the hash has expired."""

    birth: bytes | None
    last_heartbeat: bytes | None
    death: bytes | None
    shutdown_requested_date: bytes | None
    state: bytes | None
    queues: bytes | None
    hostname: bytes | None
    pid: bytes | None
    version: bytes | None
    successful_job_count: bytes | None
    current_job: bytes | None  # until RQ 3.0

    @property
    def successes(self) -> int:
        return _number(self.successful_job_count) or 0


class WorkerSnapshot:
    """The workers at one moment. Each part is read when it is first needed."""

    def __init__(self, server: RedisServer, keys: Keys) -> None:
        self._server, self._keys = server, keys

    def read(self, names: Iterable[bytes]) -> dict[str, WorkerHash]:
        """Return RQ's hash of each of these workers, by name."""
        asked = {self._keys.worker + name: text(name) for name in names}
        rows = self._server.each("HMGET", list(asked), *WorkerHash._fields)
        return {n: WorkerHash(*row) for n, row in zip(asked.values(), rows, strict=True) if row}

    @cached_property
    def registered(self) -> dict[str, WorkerHash]:
        """The workers in RQ's own list, by name."""
        members = paging.members(self._server, self._keys.of(b"workers"))
        return self.read(key.removeprefix(self._keys.worker) for key in members)

    @cached_property
    def subscribed(self) -> set[str] | None:
        """The workers that listen for commands, in any database. None if Redis does not say."""
        start = self._keys.of(b"pubsub", b"")
        pattern = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", start) + b"*"
        replies = server_info.ask_primaries(self._server, "PUBSUB", "CHANNELS", pattern)
        if replies is None:
            return None
        return {text(each.removeprefix(start)) for channels in replies for each in channels}

    @cached_property
    def _unlisted(self) -> dict[str, WorkerHash]:
        """The subscribed workers that are not in RQ's list, which may use another database.

        RQ unlists a worker that was silent, and does not list it again when it goes on.
        """
        names = (self.subscribed or set()) - self.registered.keys()
        return self.read(name.encode() for name in names)

    @cached_property
    def _clients(self) -> list[server_info.Client] | None:
        return server_info.list_clients(self._server)

    def _uses_this_database(self, name: str) -> bool | None:
        """Return whether an unlisted worker belongs here, or None if nothing shows it."""
        if any(self._unlisted[name]):
            return True
        # A worker names one of its connections after itself, until that one is closed.
        databases = {each.database for each in self._clients or () if each.name == name}
        return server_info.own_database(self._server) in databases if databases else None

    @cached_property
    def _hashes(self) -> dict[str, WorkerHash]:
        own = {name: row for name, row in self._unlisted.items() if self._uses_this_database(name)}
        return self.registered | own

    @cached_property
    def _records(self) -> list[Worker]:
        """The guarded workers, as their guards wrote them."""
        return RedisGuardRecords(self._server, self._keys.prefix).workers()

    @cached_property
    def _now(self) -> datetime:
        return self._server.now()

    @cached_property
    def workers(self) -> dict[str, Worker]:
        """Every worker by name, from the guards' records and RQ's own together."""
        found = {each.id: each for each in self._records}
        for name, row in self._hashes.items():
            own, record = _worker_from_hash(name, row), found.get(name)
            if record and _is_same_worker(record, row):
                found[name] = _merged(record, own, self._now)
            elif not row.death:
                found[name] = own
        return found

    @property
    def paused(self) -> list[str]:
        """The silent workers that are still connected.

        A SimpleWorker with no guard is among them during a long job.
        """
        silent = {each.id for each in liveness.silent(self.workers.values())}
        return sorted(silent & (self.subscribed or set()))

    def fleet(self) -> Fleet:
        try:
            workers = list(self.workers.values())
        except Denied:
            return Fleet([], _DENIED)
        if unknown := [name for name in self.paused if not self.workers[name].guarded]:
            what = f"The worker {unknown[0]} is silent but connected, and may take jobs again."
            return Fleet(workers, Gap(Unseen.WORKERS, what, "Let it finish its job, or end it."))
        return Fleet(workers)

    def unseen_jobs(self) -> list[Gap]:
        """Return why a worker may be running a job that the store no longer shows."""
        workers, subscribed = self.workers.values(), self.subscribed
        node = server_info.NodeStatus(self._server, self._keys.of(b"workers"))
        paused = liveness.paused_worker_gaps(
            workers,
            self._now,
            is_connected=lambda worker: None if subscribed is None else worker.id in subscribed,
            read_server=lambda: node.facts(of_subscribers=True),
            needs="+pubsub on the primary",
        )
        if not paused and subscribed is None and liveness.silent(workers):
            paused = [Gap(Unseen.RUNNING_JOBS, "A silent worker may only be paused in a job.")]
        return [*liveness.resumed_worker_gaps(workers), *paused, *self._unplaced_worker_gaps()]

    def guard_failures(self) -> list[Gap]:
        """Return a gap if a guard may have missed a job or a count."""
        running = {each.id for each in liveness.active(self.workers.values()) if each.guarded}
        return liveness.guard_failure_gaps(self._records, self._now, running)

    def _unplaced_worker_gaps(self) -> list[Gap]:
        """Return a gap if a connected worker with no record at all may use this database."""
        unplaced = [
            name
            for name in sorted(self._unlisted.keys() - self.workers.keys())
            if self._uses_this_database(name) is None
        ]
        if not unplaced:
            return []
        step = "End its processes, or add --ignore unseen."
        if self._clients is None:
            step = f"Grant this user {server_info.CLIENT_LIST_ACCESS}, or add --ignore unseen."
        elif not self._has_unknown_subscriber():
            return []
        what = f"The worker {unplaced[0]} is connected, and may run a job of this database."
        return [Gap(Unseen.RUNNING_JOBS, what, step)]

    def _has_unknown_subscriber(self) -> bool:
        """Return whether this database has more subscribers than its known workers explain."""
        here = server_info.own_database(self._server)
        found = [each for each in self._clients or () if each.is_subscriber]
        known = self.workers.keys() & (self.subscribed or set())
        return sum(each.database == here for each in found) > len(known)

    def guard_of(self, name: str, started_at: datetime | None) -> Worker | None:
        """Return the guarded worker that started a job then, and not a later one of that name."""
        worker = self.workers.get(name)
        if worker and worker.guarded and worker.started_at and started_at:
            return worker if worker.started_at <= started_at else None
        return None

    def holding(self, jobs: Iterable[Job]) -> dict[str, str]:
        """Return, by job id, why a job that RQ has given up on may still be running."""
        return {
            job.id: f"the worker {at.worker} may still be running it; wait, or end its processes"
            for job in jobs
            if job.native and (at := location_of(job)).worker and at.unreported_run
            if self._may_still_run(at.worker, at.unreported_run)
        }

    def _may_still_run(self, name: str, started_at: datetime) -> bool:
        """Return whether this worker may still be in the run that it began at that time."""
        row = self._hashes.get(name)
        if row and (row.death or row.state == b"idle"):
            return False
        if guard := self.guard_of(name, started_at):
            return guard.state is not WorkerState.SILENT
        birth = row and read_time(row.birth)
        is_another = birth and birth > started_at
        return not is_another and name in (self.subscribed or ())

    @cached_property
    def _busy(self) -> dict[str, set[bytes]]:
        """By worker, the ids of the jobs that it says it is running."""
        busy = {name: row for name, row in self.registered.items() if row.state == b"busy"}
        sets = [self._keys.worker + name.encode() + b":executions" for name in busy]
        return {
            name: {*map(leased_id, runs or ()), *filter(None, [busy[name].current_job])}
            for name, runs in zip(busy, self._server.each("SMEMBERS", sets), strict=True)
        }

    def running(self) -> set[bytes]:
        """Return the ids of the jobs that the workers say they are running."""
        return set().union(*self._busy.values())

    def busy_with_nothing(self) -> set[tuple[str, int]]:
        """Return the busy workers that name no job, each with its number of successes so far.

        Since RQ 3.0, deleting a job also removes the record of its runs.
        """
        names = [name for name, jobs in self._busy.items() if not jobs]
        connected = self.subscribed if names else None
        return {
            (name, self.registered[name].successes)
            for name in names
            if connected is None or name in connected
        }


def _worker_from_hash(name: str, row: WorkerHash) -> Worker:
    is_stopping = row.shutdown_requested_date or row.death
    state = WorkerState.STOPPING if is_stopping else WorkerState.LIVE
    return Worker(
        name,
        host=text(row.hostname) if row.hostname else None,
        pid=_number(row.pid),
        queues=tuple(sorted(text(row.queues).split(","))) if row.queues else None,
        state=state if any(row) else WorkerState.SILENT,
        started_at=read_time(row.birth),
        seen_at=read_time(row.last_heartbeat),
    )


def _is_same_worker(record: Worker, row: WorkerHash) -> bool:
    """Return False if the guarded worker's name has since been given to one with no guard."""
    birth = WorkerDetails.of(record).birth
    return bool(birth) and (not row.birth or text(row.birth) == birth)


def _merged(record: Worker, own: Worker, now: datetime) -> Worker:
    """Return the guard's record of a worker, with RQ's state for it where that is newer."""
    # The guard's record may be refused while RQ's own is written.
    if record.state is WorkerState.SILENT and own.seen_at and record.seen_at:
        if own.seen_at > record.seen_at + records.SILENCE and now - own.seen_at < records.SILENCE:
            return replace(record, state=own.state, seen_at=own.seen_at)
    elif record.state is WorkerState.LIVE and own.state is WorkerState.STOPPING:
        return replace(record, state=own.state)
    return record


def _number(stored: bytes | None) -> int | None:
    return int(stored) if stored and stored.isdigit() and len(stored) < 19 else None
