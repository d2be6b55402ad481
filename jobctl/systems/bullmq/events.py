"""Reads BullMQ's event streams, which show the jobs that came and went."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from jobctl.backends.redis import paging, pairs
from jobctl.formats.guard_records import from_milliseconds
from jobctl.systems.bullmq.failures import quarantine_reason, unrouted_name
from jobctl.systems.bullmq.job_format import read_number
from jobctl.systems.bullmq.keys import EVENTS, ID_COUNTER, Namespace

# A producer added a job, and none was stored because another had its id or its deduplication id.
_DUPLICATES = (b"duplicated", b"deduplicated", b"debounced")
_ENDS_A_RUN = (b"completed", b"failed", b"delayed", b"removed")
_UNDOES_A_FAILURE = (b"waiting", b"active", b"removed")  # someone has retried or removed the job


class Stall(NamedTuple):
    """A job was taken from a worker that had stopped renewing its lock."""

    at: datetime
    started_at: datetime  # when that worker took the job, which shows that it was connected


class Event(NamedTuple):
    """When something happened to a job, and the job's name if the stream shows it."""

    name: bytes | None
    stamp: bytes  # the id of the stream's entry

    @property
    def at(self) -> datetime | None:
        return time_of(self.stamp)


class QueueEvents:
    """What one queue's stream shows. The mappings go by BullMQ's id of a job."""

    def __init__(self, issued: int) -> None:
        self.issued = issued  # how many jobs have ever been added to the queue
        self.oldest: datetime | None = None
        self.newest: datetime | None = None
        self.added: dict[bytes, Event] = {}
        self.duplicated: dict[bytes, Event] = {}  # by the id of the job that was there first
        self.rejected: dict[bytes, Event] = {}  # it last failed to route or decode
        self.failed: dict[bytes, Event] = {}  # it last failed with any other error
        # Of jobs that are gone, since a later job has taken their id.
        self.added_earlier: list[Event] = []
        self.rejected_earlier: list[Event] = []
        self.last_stall: Stall | None = None
        self._enqueues = 0
        self._deduplicated: set[bytes] = set()
        self._started: dict[bytes, bytes] = {}

    @property
    def is_trimmed(self) -> bool:
        """Whether the stream has lost its start. A whole one accounts for every issued id."""
        return self.issued > self._enqueues + len(self._deduplicated - self.added.keys())

    def read(self, page: Sequence[tuple[bytes, list[bytes]]]) -> None:
        """Take in the next entries of the stream."""
        self.oldest, self.newest = self.oldest or time_of(page[0][0]), time_of(page[-1][0])
        for stamp, flat in page:
            if len(flat) < 4:
                continue
            kind, member = flat[1], flat[3]
            if kind == b"added":
                self._note_added(member, Event(pairs(flat).get(b"name"), stamp))
            elif kind in _DUPLICATES:
                self._note_duplicate(kind, member, stamp, pairs(flat))
            else:
                self._note_run(kind, member, stamp)
            if kind == b"failed":
                self._note_failure(member, stamp, pairs(flat).get(b"failedReason", b""))

    def _name_of(self, member: bytes) -> bytes | None:
        return self.added[member].name if member in self.added else None

    def _note_added(self, member: bytes, event: Event) -> None:
        self._enqueues += 1
        if (earlier := self.added.get(member)) and earlier.name != event.name:
            self.added_earlier.append(earlier)
        if member in self.rejected:
            self.rejected_earlier.append(self.rejected.pop(member))
        self.added[member] = event

    def _note_duplicate(
        self, kind: bytes, member: bytes, stamp: bytes, fields: dict[bytes, bytes]
    ) -> None:
        if kind == b"duplicated" and member.startswith(b"repeat:"):
            return  # a scheduler has met its own next run
        self.duplicated[member] = Event(self._name_of(member), stamp)
        if kind == b"duplicated":
            self._enqueues += 1
        elif other := fields.get(b"deduplicatedJobId"):
            self._deduplicated.add(other)

    def _note_run(self, kind: bytes, member: bytes, stamp: bytes) -> None:
        """Note that a job's run began, ended or stalled."""
        if kind in _UNDOES_A_FAILURE:
            self.rejected.pop(member, None)
            self.failed.pop(member, None)
        if kind == b"active":
            self._started[member] = stamp
        elif kind in _ENDS_A_RUN:
            self._started.pop(member, None)
        elif kind == b"stalled" and (at := time_of(stamp)):
            self.last_stall = Stall(at, time_of(self._started.pop(member, stamp)) or at)

    def _note_failure(self, member: bytes, stamp: bytes, error: bytes) -> None:
        name = self._name_of(member) or unrouted_name(error)
        if quarantine_reason(error, name or b""):
            self.rejected[member] = Event(name, stamp)
        elif name:
            self.failed[member] = Event(name, stamp)


def read_events(space: Namespace, since: datetime | None = None) -> dict[bytes, QueueEvents]:
    """Return the events of each BullMQ queue by its base, or of those that have had any since then.

    A stream is read from its start, since only the event that adds a job has its name.
    """
    server = space.server
    bases = [base for base, queue in space.queues.items() if not queue.is_bull]
    if since:
        last = server.each("XREVRANGE", [base + EVENTS for base in bases], "+", "-", "COUNT", 1)
        bases = [
            base
            for base, entries in zip(bases, last, strict=True)
            if not entries or (time_of(entries[0][0]) or since) >= since
        ]
    # Read first, so that a job that is added meanwhile does not make a stream look trimmed.
    counters = server.each("GET", [base + ID_COUNTER for base in bases])
    found = {b: QueueEvents(int(read_number(n))) for b, n in zip(bases, counters, strict=True)}
    for pages in paging.streams(server, [base + EVENTS for base in bases]):
        for key, page in pages.items():
            found[key.removesuffix(EVENTS)].read(page)
    _name_duplicates(space, found)
    return found


def _name_duplicates(space: Namespace, found: dict[bytes, QueueEvents]) -> None:
    """Give each duplicate that has no name yet the name of the job that was there first."""
    unnamed = [
        (base, member)
        for base, events in found.items()
        for member, event in events.duplicated.items()
        if not event.name
    ]
    names = space.server.each("HGET", [base + member for base, member in unnamed], "name")
    for (base, member), name in zip(unnamed, names, strict=True):
        events = found[base]
        if not name and member in events.added:
            name = events.added[member].name
        events.duplicated[member] = events.duplicated[member]._replace(name=name)


def time_of(stamp: bytes) -> datetime | None:
    """Return the time in a stream entry's id."""
    return from_milliseconds(stamp.partition(b"-")[0])
