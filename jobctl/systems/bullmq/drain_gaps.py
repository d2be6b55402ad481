"""Reads BullMQ's event streams for a drain: jobs that came and went, and what stays unseen."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from jobctl.backends import liveness
from jobctl.backends.counting import latest
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.redis import paging, pairs, server_info, text
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import from_milliseconds
from jobctl.model import Count, State
from jobctl.systems.bullmq.keys import Namespace
from jobctl.systems.bullmq.workers import fleet, is_listed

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
_ENDS_A_RUN = (b"completed", b"failed", b"delayed", b"removed")


class Stall(NamedTuple):
    """A job was taken from a worker that had stopped renewing its lock."""

    at: datetime
    started_at: datetime  # when that worker took the job, which shows that it was connected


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
    space: Namespace, names: frozenset[str], stored: list[Count], seen_ids: IdCounter
) -> Evidence:
    """Return each name's last enqueue among the jobs that are gone, and what events do not show."""
    events = _Events(space, names, seen_ids)
    queues = events.queues_with_names | {each.queue for each in stored}
    stalls = {queue: stall for queue, stall in events.last_stalls.items() if queue in queues}
    trimmed, newest, last = events.trimmed(), events.newest, events.last_enqueued
    is_in_use = (newest and space.server.now() - newest < _IN_USE_FOR) or fleet(space).workers
    # An event has no version, so it counts against every version.
    counts = [Count(name, None, State.FINISHED, last_enqueued_at=at) for name, at in last.items()]
    gaps = [] if is_in_use else [_STALE]
    gaps += _lost_job_gaps(space, stalls)
    if trimmed:
        gaps.append(_TRIMMED._replace(until=latest(*trimmed) if all(trimmed) else None))
    return Evidence(counts, gaps)


def _lost_job_gaps(space: Namespace, stalls: dict[str, Stall]) -> list[Gap]:
    """Return a gap if a worker may go on with a job that it lost. BullMQ does not stop it."""
    if not stalls:
        return []
    found = fleet(space)
    for worker in found.workers:
        for queue in stalls.keys() & (worker.queues or ()):
            if worker.seen_at and worker.seen_at - _ROUNDING <= stalls[queue].at:
                return [_FROZEN]
    now, node = space.server.now(), server_info.NodeStatus(space.server, space.prefix)
    # No connection of a frozen worker is open, so each stall stands for a silent worker.
    for stall in stalls.values():
        if not liveness.may_still_be_paused(stall.at, now):
            continue
        reason = liveness.other_cause_of_disconnect(node.facts(), stall.started_at + _ROUNDING)
        if not is_listed(found):
            reason = liveness.connection_hidden(server_info.CLIENT_LIST_ACCESS)
        if reason:
            return [liveness.may_be_paused("A worker that lost a stalled job", reason)]
    return [_COPY]


def _time(stamp: bytes) -> datetime | None:
    """Return the time in a stream entry's id."""
    return from_milliseconds(stamp.partition(b"-")[0])
