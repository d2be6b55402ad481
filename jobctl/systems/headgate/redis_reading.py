"""One read of Headgate's jobs on Redis.

It walks the job hashes and not the indexes. A hash keeps its key through every state, so no job
is missed or met twice as it moves, and the jobs of a deleted queue are found too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from os import fsencode
from typing import Any, NamedTuple

from jobctl.backends.counting import merged, tally
from jobctl.backends.redis import text
from jobctl.backends.redis.legacy import RedisServer, glob_escape
from jobctl.batches import BATCH, batched
from jobctl.formats.payload import as_version
from jobctl.model import PARKED, Count, Entry, Job, Selection, Skip, State, Unreadable, Verdict
from jobctl.systems.headgate import jobs as meaning
from jobctl.systems.headgate.jobs import NATIVE_PARKED, NATIVE_STATES, body_of, from_ms, integer

_DEFERRED = {native.encode() for native in meaning.DEFERRED}
_NO_PAYLOAD = Unreadable(Verdict.UNDECODABLE, "the job has no payload")
_GONE = Unreadable(Verdict.UNDECODABLE, "an index lists the job, but its hash is gone")

Batch = tuple[list[bytes], list[Any]]


class Keys:
    def __init__(self, namespace: str) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.job = self.prefix + b"job:"
        self.queues = self.prefix + b"queues"

    def of(self, *parts: bytes | str) -> bytes:
        return self.prefix + b":".join(p if isinstance(p, bytes) else p.encode() for p in parts)

    def jobs(self, ids: Iterable[str]) -> list[bytes]:
        return [self.job + each.encode(errors="replace") for each in ids]


class Row(NamedTuple):
    """The fields of a job's hash that are read, by their own names. Most reads need a few."""

    state: bytes | None
    queue: bytes | None
    kind: bytes | None
    schema_version: bytes | None
    scheduled_at_ms: bytes | None
    enqueued_at_ms: bytes | None
    lease_expires_at_ms: bytes | None
    payload: bytes | None = None
    errors: bytes | None = None
    finalized_at_ms: bytes | None = None
    fence: bytes | None = None
    fingerprint: bytes | None = None
    attempt: bytes | None = None
    crash_attempt: bytes | None = None
    retention_ms: bytes | None = None


_TO_COUNT = Row._fields[:5]
_TO_TIME = Row._fields[:7]
# A key that is no hash. It holds up a drain, and is never moved.
_NOT_A_HASH = b"corrupt"


@lru_cache(maxsize=4096)
def _describe(
    native: bytes | None, kind: bytes | None, stored_version: bytes | None, is_due: bool
) -> tuple[str | None, int | None, State]:
    version = integer(stored_version)
    return (
        text(kind) if kind else None,
        as_version(1 if version == 0 else version),
        meaning.state_of(text(native or b""), is_due),
    )


def members(server: RedisServer, key: bytes) -> list[bytes]:
    """A small set, such as that of the queues."""
    return [member for page in server.members(key) for member in page]


class Reading:
    def __init__(self, server: RedisServer, keys: Keys, selection: Selection) -> None:
        self._server, self._keys, self._selection = server, keys, selection
        self._now_ms = int(server.now().timestamp() * 1000)
        self._queues = {queue.encode(errors="replace") for queue in selection.queues}
        self._names = {name.encode(errors="replace") for name in selection.names}
        self._seen: Counter[tuple[bytes | None, bytes | None]] = Counter()  # by state and queue

    def jobs(self) -> Iterator[Job]:
        if self._selection.ids:
            yield from self.named(sorted(self._selection.ids))
            yield from self._named_orphans()
            return
        # Payloads and errors are fetched only for the jobs that are wanted.
        wanted = (keys for keys, _ in self._wanted(Row._fields[:3]))
        yield from self._whole(wanted)
        yield from self._orphans()

    def named(self, ids: Sequence[str]) -> Iterator[Job]:
        return self._whole(batched(self._keys.jobs(ids), BATCH))

    def states(self, ids: Sequence[str]) -> dict[str, State]:
        rows = self._server.each("HMGET", self._keys.jobs(ids), "state", "scheduled_at_ms")
        return {
            job_id: _describe(row[0], None, None, self._is_due(*row))[2]
            for job_id, row in zip(ids, rows, strict=True)
            if row and row[0]
        }

    def counts(self) -> list[Count]:
        stored: Counter[tuple[Any, ...]] = Counter()
        is_due = self._is_due
        for _, rows in self._wanted(_TO_COUNT):
            stored.update(
                (native, kind, version, native in _DEFERRED and is_due(native, due_ms))
                for native, _, kind, version, due_ms in rows
            )
        counts = (Count(*_describe(*fields), number) for fields, number in stored.items())
        return merged([*tally(self._orphans()), *counts])

    def timed_jobs(self) -> Iterator[Job]:
        """With only what a timed count needs."""
        for keys, rows in self._wanted(_TO_TIME):
            for key, row in zip(keys, rows, strict=True):
                yield self._job(key, Row(*row))
        yield from self._orphans()

    def entries(self) -> Iterator[list[Entry]]:
        start, is_due = len(self._keys.job), self._is_due
        for keys, rows in self._wanted((*_TO_COUNT, "payload")):
            yield [
                (
                    text(key[start:]),
                    *_describe(native, kind, version, is_due(native, due_ms)),
                    _NO_PAYLOAD if payload is None else body_of(payload),
                )
                for key, (native, _, kind, version, due_ms, payload) in zip(keys, rows, strict=True)
            ]
        yield from batched((job.entry() for job in self._orphans()), BATCH)

    def _is_due(self, native: bytes | None, due_ms: bytes | None) -> bool:
        return native in _DEFERRED and (integer(due_ms) or 0) <= self._now_ms

    def _rows(self, pages: Iterable[list[bytes]], fields: Sequence[str]) -> Iterator[Batch]:
        corrupt = [_NOT_A_HASH, *[None] * (len(fields) - 1)]
        for keys, rows in self._server.stream("HMGET", pages, *fields):
            yield keys, [row or corrupt for row in rows] if None in rows else rows

    def _wanted(self, fields: Sequence[str]) -> Iterator[Batch]:
        """The selected jobs' keys and `fields`, which start with the state, queue and kind."""
        pages = self._server.scan(glob_escape(self._keys.job) + b"*")
        for keys, rows in self._rows(pages, fields):
            heads = [(row[0], row[1], row[2]) for row in rows]
            unwanted = set()
            for head, number in Counter(heads).items():
                self._seen[head[:2]] += number
                if not self._wants(*head):
                    unwanted.add(head)
            if unwanted:
                kept = [at for at, head in enumerate(heads) if head not in unwanted]
                keys, rows = [keys[at] for at in kept], [rows[at] for at in kept]
            if keys:
                yield keys, rows

    def _wants(self, native: bytes | None, queue: bytes | None, kind: bytes | None) -> bool:
        return (
            bool(native or queue or kind)  # or else it was deleted since the scan
            and meaning.may_be(text(native or b""), self._selection.states)
            and (not self._queues or queue in self._queues)
            and (not self._names or not kind or kind in self._names)
        )

    def _whole(self, pages: Iterable[list[bytes]]) -> Iterator[Job]:
        for keys, rows in self._rows(pages, Row._fields):
            for key, row in zip(keys, map(Row._make, rows), strict=True):
                if row.state or row.queue or row.kind:
                    yield self._complete(self._job(key, row), row)

    def _job(self, key: bytes, row: Row) -> Job:
        is_due = self._is_due(row.state, row.scheduled_at_ms)
        name, version, state = _describe(row.state, row.kind, row.schema_version, is_due)
        return Job(
            text(key[len(self._keys.job) :]),
            name,
            version,
            None if row.queue is None else text(row.queue),
            state,
            text(row.state or b""),
            enqueued_at=from_ms(integer(row.enqueued_at_ms)),
            due_at=from_ms(integer(row.scheduled_at_ms)),
            stalled=state is State.RUNNING
            and (integer(row.lease_expires_at_ms) or 0) < self._now_ms,
        )

    def _complete(self, job: Job, row: Row) -> Job:
        job.body = _NO_PAYLOAD if row.payload is None else body_of(row.payload)
        job.attempts = (integer(row.attempt) or 0) + (integer(row.crash_attempt) or 0)
        last = (meaning.history(row.errors) or [{}])[-1]
        job.error = meaning.error_of(last)
        if job.state not in PARKED:
            return job
        parked_ms = integer(row.finalized_at_ms)
        job.failed_at = from_ms(parked_ms)
        # As redis_moves builds it. Headgate can edit a parked payload, which changes the last two.
        marks = (row.state, row.finalized_at_ms, row.fence, row.schema_version, row.fingerprint)
        job.token = text(b" ".join([mark or b"" for mark in marks]))
        meaning.complete_parked(
            job,
            last.get("outcome"),
            last.get("at_ms"),
            parked_ms or 0,
            integer(row.retention_ms) or 0,
            text(row.fingerprint or b""),
        )
        if not (row.queue and row.kind) or row.payload is None:
            job.obstacle = Skip.CORRUPT
        return job

    def _parked_indexes(self) -> Iterator[tuple[bytes, str]]:
        listed = members(self._server, self._keys.queues)
        for queue in sorted({*listed, *(queue for _, queue in self._seen if queue)}):
            for native in NATIVE_PARKED:
                wanted = NATIVE_STATES[native] in self._selection.states
                if wanted and (not self._queues or queue in self._queues):
                    yield queue, native

    def _orphans(self) -> Iterator[Job]:
        """After a scan: what the indexes of parked jobs hold beyond the hashes that it met."""
        indexes = list(self._parked_indexes())
        for batch in batched(indexes, BATCH):
            sizes = self._server.each("ZCARD", [self._keys.of("idx", *each) for each in batch])
            for (queue, native), size in zip(batch, sizes, strict=True):
                if (size or 0) != self._seen[native.encode(), queue]:
                    for page in self._server.items("ZSCAN", self._keys.of("idx", queue, native)):
                        yield from self._listed(queue, native, self._absent(page))

    def _named_orphans(self) -> Iterator[Job]:
        ids = sorted(each.encode(errors="replace") for each in self._selection.ids)
        for batch in batched(ids, BATCH):
            if absent := self._absent(batch):
                for queue, native in self._parked_indexes():
                    yield from self._listed(queue, native, absent)

    def _absent(self, ids: Iterable[bytes]) -> list[bytes]:
        job = self._keys.job
        return [key[len(job) :] for key in self._server.absent([job + each for each in ids])]

    def _listed(self, queue: bytes, native: str, absent: list[bytes]) -> Iterator[Job]:
        """Asked after the hashes, since a deleted job loses its hash and its entry at once."""
        if not absent:
            return
        scores = self._server.call("ZMSCORE", self._keys.of("idx", queue, native), *absent)
        for job_id, score in zip(absent, scores or (), strict=False):
            if score is not None:
                job = Job(text(job_id), None, None, text(queue), NATIVE_STATES[native], native)
                job.body, job.obstacle = _GONE, Skip.MISSING
                job.failed_at = from_ms(integer(float(score)))
                yield job
