"""What Redis shows of BullMQ's workers, and of jobs that have come and gone."""

from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from jobctl.backends import liveness
from jobctl.backends.counting import latest
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import paging, pairs, server_info, text
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import from_milliseconds
from jobctl.model import Count, State, Worker
from jobctl.systems.bullmq.keys import Namespace

_IN_USE_FOR = timedelta(days=1)
_ROUNDING = timedelta(seconds=1)  # of the times in CLIENT LIST
_STALE = Gap(
    Unseen.QUEUES,
    "Nothing here shows a queue in use: no worker, and no event in the last day.",
    "Check --url and --namespace, or add --ignore unseen.",
)
_TRIMMED = Gap(
    Unseen.RECENT_ENQUEUES,
    "A queue's events do not reach back over the quiet period.",
    "Shorten --quiet-for, raise the queue's streams.events.maxLen, or add --ignore unseen.",
)
_COPY = Gap(Unseen.RUNNING_JOBS, "Whether a worker that lost a stalled job is still running it.")
_FROZEN = Gap(
    Unseen.RUNNING_JOBS,
    "A job was taken from a stalled worker, and one that is still connected has been idle since.",
    "Resume or stop it (see `jobctl workers`), or add --ignore unseen.",
)
_ON_A_REPLICA = Gap(
    Unseen.WORKERS, "Workers show only as connections to the primary.", "Point --url at it."
)
_NO_CLIENT_LIST = Gap(
    Unseen.WORKERS,
    "Workers show only in CLIENT LIST.",
    "Grant this user +client|list, if the server has it.",
)
_UNNAMED = Gap(
    Unseen.WORKERS, "A worker has lately checked for stalled jobs, and no connection has its name."
)
_ENDS_A_RUN = (b"completed", b"failed", b"delayed", b"removed")


class Stall(NamedTuple):
    """A job was taken from a worker that had stopped renewing its lock."""

    at: datetime
    started_at: datetime  # when that worker took the job, which shows that it was connected


def fleet(space: Namespace) -> Fleet:
    """Return the connected workers. BullMQ keeps no record of them, but names their connections."""
    server = space.server
    if server.is_replica:
        return Fleet([], _ON_A_REPLICA)
    if (connections := server_info.list_clients(server)) is None:
        return Fleet([], _NO_CLIENT_LIST)
    workers = _workers_among(space, connections)
    served = {queue for worker in workers for queue in worker.queues or ()}
    idle = [base for base, queue in space.queues.items() if queue.name not in served]
    is_any_unnamed = any(server.each("EXISTS", [base + b"stalled-check" for base in idle]))
    return Fleet(workers, _UNNAMED if is_any_unnamed else None)


def _workers_among(space: Namespace, connections: Sequence[server_info.Client]) -> list[Worker]:
    """Return a worker for each connection that is named after one of the queues."""
    # A Node worker spells its queue's name in base64, and a Python worker as it is.
    readers = {}
    for base, queue in space.queues.items():
        readers[text(space.prefix + b64encode(base[len(space.prefix) : -1]))] = (queue.name, True)
        readers[text(base[:-1])] = (queue.name, False)
    now, here = space.server.now(), server_info.own_database(space.server)
    workers: dict[tuple[str, str], Worker] = {}
    for client in connections:
        reader, _, name = client.name.partition(":w:")
        if reader not in readers or client.database != here:
            continue
        read, is_node = readers[reader]
        # A Python worker names every connection of its pools, so those cannot be told apart.
        worker_id = f"{name or read}@{client.address if is_node else client.host}"
        worker = Worker(worker_id, client.host, None, (read,), guarded=False)
        worker.started_at = now - client.age
        worker = workers.setdefault((worker_id, read), worker)
        worker.seen_at = latest(worker.seen_at, now - client.idle)
    return list(workers.values())


class _Events:
    """What the queues' event streams show about some wire names."""

    def __init__(self, space: Namespace, names: frozenset[str], stored_ids: IdCounter) -> None:
        self._space, self._names, self._stored_ids = space, names, stored_ids
        self.newest: datetime | None = None
        self.last_enqueued: dict[str, datetime | None] = {}  # by name, of jobs that are gone
        self.queues_with_names: set[str] = set()
        self.last_stalls: dict[str, Stall] = {}  # by queue
        # These three go by a queue's key prefix.
        self._oldest: dict[bytes, datetime | None] = {}
        self._enqueues: Counter[bytes] = Counter()
        self._started: dict[tuple[bytes, bytes | None], bytes] = {}  # with the id of a running job

        bases = {base + b"events": base for base in space.queues}
        # Read first, so that a job that is added meanwhile does not make a stream look trimmed.
        self._issued = space.server.each("GET", [base + b"id" for base in space.queues])
        for pages in paging.streams(space.server, bases):
            self._note_gone(
                [job for key, page in pages.items() for job in self._read_page(bases[key], page)]
            )

    def _read_page(self, base: bytes, page: Sequence[Any]) -> list[tuple[str, str, bytes]]:
        """Note one page of events. Return the id, name and stamp of each job of the names."""
        self._oldest.setdefault(base, _time(page[0][0]))
        self.newest = latest(self.newest, _time(page[-1][0]))
        added = []
        for stamp, flat in page:
            if flat[1] != b"added":
                self._note_run(base, stamp, flat)
                continue
            self._enqueues[base] += 1
            event = pairs(flat)
            if (name := text(event.get(b"name", b""))) in self._names:
                added.append((self._space.job_id(base + event.get(b"jobId", b"")), name, stamp))
                self.queues_with_names.add(self._space.queues[base].name)
        return added

    def _note_run(self, base: bytes, stamp: bytes, flat: Sequence[bytes]) -> None:
        """Note that a job's run began, ended or stalled."""
        kind, job = flat[1], (base, flat[3] if len(flat) > 3 else None)
        if kind == b"active":
            self._started[job] = stamp
        elif kind in _ENDS_A_RUN:
            self._started.pop(job, None)
        elif kind == b"stalled" and (at := _time(stamp)):
            started_at = _time(self._started.pop(job, stamp)) or at
            self.last_stalls[self._space.queues[base].name] = Stall(at, started_at)

    def _note_gone(self, added: Sequence[tuple[str, str, bytes]]) -> None:
        """Note when those of these jobs that are no longer stored were enqueued."""
        kept = self._stored_ids.counts([job_id for job_id, _, _ in added])
        for job_id, name, stamp in added:
            if job_id not in kept:
                self.last_enqueued[name] = latest(self.last_enqueued.get(name), _time(stamp))

    def trimmed(self) -> list[datetime | None]:
        """Return the time of the oldest event of each stream that has lost its start."""
        # Every job counts in the key `id`, so a whole stream has as many enqueues.
        return [
            self._oldest.get(base)
            for base, number in zip(self._space.queues, self._issued, strict=True)
            if number and number.isdigit() and int(number) > self._enqueues[base]
        ]


def read_events(
    space: Namespace, names: frozenset[str], stored: list[Count], met: IdCounter
) -> Evidence:
    """Return each name's last enqueue among the jobs that are gone, and what events do not show."""
    events = _Events(space, names, met)
    homes = events.queues_with_names | {each.queue for each in stored}
    stalls = {queue: stall for queue, stall in events.last_stalls.items() if queue in homes}
    cut, newest, last = events.trimmed(), events.newest, events.last_enqueued
    is_in_use = (newest and space.server.now() - newest < _IN_USE_FOR) or fleet(space).workers
    # An event has no version, so it counts against every version.
    counts = [Count(name, None, State.FINISHED, last_enqueued_at=at) for name, at in last.items()]
    gaps = [] if is_in_use else [_STALE]
    gaps += _copies(space, stalls)
    if cut:
        gaps.append(_TRIMMED._replace(until=latest(*cut) if all(cut) else None))
    return Evidence(counts, gaps)


def _copies(space: Namespace, stalls: dict[str, Stall]) -> list[Gap]:
    """Return a gap if a worker may go on with a job that it lost. BullMQ does not stop it."""
    if not stalls:
        return []
    found = fleet(space)
    for worker in found.workers:
        for queue in stalls.keys() & (worker.queues or ()):
            if worker.seen_at and worker.seen_at - _ROUNDING <= stalls[queue].at:
                return [_FROZEN]
    is_listed = found.gap not in (_ON_A_REPLICA, _NO_CLIENT_LIST)
    now, node = space.server.now(), server_info.NodeStatus(space.server, space.prefix)
    # No connection of a frozen worker is open, so each stall stands for a silent worker.
    for stall in stalls.values():
        if not liveness.may_still_be_paused(stall.at, now):
            continue
        reason = liveness.other_cause_of_disconnect(node.facts(), stall.started_at + _ROUNDING)
        if not is_listed:
            reason = liveness.connection_hidden(server_info.CLIENT_LIST_ACCESS)
        if reason:
            return [liveness.may_be_paused("A worker that lost a stalled job", reason)]
    return [_COPY]


def _time(stamp: bytes) -> datetime | None:
    return from_milliseconds(stamp.partition(b"-")[0])
