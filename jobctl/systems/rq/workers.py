"""RQ's workers, from its own records, the guards' and the channels on which they take commands."""

import re
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jobctl.backends.evidence import Fleet, Gap
from jobctl.backends.redis import RedisServer, text, walks
from jobctl.backends.redis.ledger import GuardLedger
from jobctl.backends.redis.link import Denied
from jobctl.errors import StoreDown, StoreError
from jobctl.formats import workers as records
from jobctl.model import Job, Worker, WorkerState
from jobctl.systems.rq.keys import Keys, leased_id, read_time

_DENIED = Gap("This user may not read RQ's workers.", "Let it read all of the queue's keys.")


class WorkerHash(NamedTuple):
    """The fields that are read, by their own names. The hash expires when its worker is silent."""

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


class Roster:
    """The workers at one moment. Each part is read when it is first needed."""

    def __init__(self, server: RedisServer, keys: Keys) -> None:
        self._server, self._keys = server, keys

    def read(self, names: Iterable[bytes]) -> dict[str, WorkerHash]:
        asked = {self._keys.worker + name: text(name) for name in names}
        rows = self._server.each("HMGET", list(asked), *WorkerHash._fields)
        return {n: WorkerHash(*row) for n, row in zip(asked.values(), rows, strict=True) if row}

    @cached_property
    def registered(self) -> dict[str, WorkerHash]:
        members = walks.members(self._server, self._keys.of(b"workers"))
        return self.read(key.removeprefix(self._keys.worker) for key in members)

    @cached_property
    def subscribed(self) -> set[str] | None:
        """Those that are connected, in any database. None where the server does not say."""
        start = self._keys.of(b"pubsub", b"")
        channels = self._ask(
            "PUBSUB", "CHANNELS", re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", start) + b"*"
        )
        if channels is None:
            return None
        return {text(each.removeprefix(start)) for some in channels for each in some}

    def _ask(self, *command: str | bytes) -> list[Any] | None:
        """Each node's reply to a command that is not among @read."""
        try:
            links = self._server.nodes.links
            return None if self._server.is_replica else [link.call(*command) for link in links]
        except StoreDown:
            raise
        except StoreError:
            return None

    @cached_property
    def _hashes(self) -> dict[str, WorkerHash]:
        """RQ unlists a worker that was silent, and does not list it again when it goes on."""
        others = (self.subscribed or set()) - self.registered.keys()
        found = self.read(name.encode() for name in others)
        if not all(map(any, found.values())):
            # A worker names one of its connections after itself.
            clients = text(b"".join(self._ask("CLIENT", "LIST") or ()))
            database = self._server.nodes.first.endpoint.database
            here = set(re.findall(rf" name=(\S+) .*? db={database or 0} ", clients))
            found = {name: row for name, row in found.items() if any(row) or name in here}
        return self.registered | found

    @cached_property
    def workers(self) -> dict[str, Worker]:
        guarded = {each.id: each for each in GuardLedger(self._server, self._keys.prefix).workers()}
        now = self._server.now()
        for name, row in self._hashes.items():
            own, record = _worker(name, row), guarded.get(name)
            birth = record and (record.native or {}).get("birth")
            # A name can be given again, to a worker with no guard.
            if record and birth and (not row.birth or text(row.birth) == birth):
                _merge(record, own, now)
            elif not row.death:
                guarded[name] = own
        return guarded

    @property
    def paused(self) -> list[str]:
        """Silent, and yet connected. So is a SimpleWorker with no guard, during a long job."""
        silent = (each.id for each in self.workers.values() if each.state is WorkerState.SILENT)
        return sorted(set(silent) & (self.subscribed or set()))

    def fleet(self) -> Fleet:
        try:
            workers = list(self.workers.values())
        except Denied:
            return Fleet([], _DENIED)
        if unknown := [name for name in self.paused if not self.workers[name].guarded]:
            what = f"The worker {unknown[0]} is silent but connected, and may take jobs again."
            return Fleet(workers, Gap(what, "Let it finish its job, or end it."))
        return Fleet(workers)

    def guard_of(self, name: str, started_at: datetime | None) -> Worker | None:
        """The guarded worker that started a job then, and not a later one of the same name."""
        worker = self.workers.get(name)
        if worker and worker.guarded and worker.started_at and started_at:
            return worker if worker.started_at <= started_at else None
        return None

    def holding(self, jobs: Iterable[Job]) -> dict[str, str]:
        """Why not to touch a job, by id. RQ gives one up even while a SimpleWorker runs it."""
        return {
            job.id: f"the worker {at.worker} may still be running it; wait, or end its processes"
            for job in jobs
            if (at := job.native) and at.worker and at.unreported_run
            if self._is_still_there(at.worker, at.unreported_run)
        }

    def _is_still_there(self, name: str, started_at: datetime) -> bool:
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
        return set().union(*self._busy.values())

    def busy_with_nothing(self) -> set[tuple[str, int]]:
        """Workers, with their successes so far. Since RQ 3.0, deleting a job removes its runs."""
        names = [name for name, jobs in self._busy.items() if not jobs]
        connected = self.subscribed if names else None
        return {
            (name, self.registered[name].successes)
            for name in names
            if connected is None or name in connected
        }


def _worker(name: str, row: WorkerHash) -> Worker:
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


def _merge(record: Worker, own: Worker, now: datetime) -> None:
    # The guard's record may be refused while RQ's own is written.
    if record.state is WorkerState.SILENT and own.seen_at and record.seen_at:
        if own.seen_at > record.seen_at + records.SILENCE and now - own.seen_at < records.SILENCE:
            record.state, record.seen_at = own.state, own.seen_at
    elif record.state is WorkerState.LIVE and own.state is WorkerState.STOPPING:
        record.state = own.state


def _number(stored: bytes | None) -> int | None:
    return int(stored) if stored and stored.isdigit() and len(stored) < 19 else None
