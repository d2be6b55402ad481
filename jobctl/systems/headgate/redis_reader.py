"""One read of Headgate's jobs on Redis.

It scans the job hashes and not the indexes. A hash keeps its key through every state, so no job
is missed or met twice as it moves, and the jobs of a deleted queue are found too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.formats.payload import as_version
from jobctl.model import PARKED, Job, Selection, SkipReason, State, Unreadable, Verdict
from jobctl.systems.headgate import job_format
from jobctl.systems.headgate.job_format import (
    NATIVE_PARKED,
    NATIVE_STATES,
    body_of,
    from_ms,
    integer,
)
from jobctl.systems.headgate.redis_keys import Keys

# A token is these fields. A payload that changes under the same fingerprint shows in `native`.
TOKEN = (
    *("state", "queue", "finalized_at_ms", "scheduled_at_ms"),
    *("fence", "schema_version", "fingerprint"),
)
_TO_SELECT = ("state", "queue", "kind")
_LIGHT = (*_TO_SELECT, "schema_version", "scheduled_at_ms", "lease_expires_at_ms", "payload")
_DETAILED = (
    *_LIGHT,
    *("enqueued_at_ms", "claimed_by", "claimed_at_ms", "finalized_at_ms", "retention_ms"),
    *("attempt", "crash_attempt", "errors", "fence", "fingerprint"),
)

_DEFERRED = {native.encode() for native in job_format.DEFERRED}
_NOT_A_HASH = b"corrupt"  # as a state, it holds up a drain and is never moved
_NO_PAYLOAD = Unreadable(Verdict.UNDECODABLE, "the job has no payload")
_GONE = Unreadable(Verdict.UNDECODABLE, "an index lists the job, but its hash is gone")


class PayloadHash(NamedTuple):
    """`Job.native`: it lets an edit see that the payload has changed since the job was read."""

    value: int


def payload_hash_of(job: Job) -> PayloadHash | None:
    """Return the hash of a job's payload as it was read, if it was read with its details."""
    return job.native if isinstance(job.native, PayloadHash) else None


class Scan:
    """Reads jobs from their hashes."""

    def __init__(self, server: RedisServer, keys: Keys, *, details: bool) -> None:
        self._server, self._keys, self._details = server, keys, details
        self._now_ms = int(server.now().timestamp() * 1000)

    def jobs(self, selection: Selection) -> Iterator[Job]:
        """Yield the jobs that may match the selection, then the index entries whose job is gone."""
        met: Counter[tuple[str | None, str]] = Counter()  # by queue and native state
        if selection.ids:
            for job in self.named(sorted(selection.ids)):
                met[job.queue, job.native_state] += 1
                yield job
            if met.total() == len(selection.ids):
                return
        else:
            keys = self._server.keyspace.starting(self._keys.jobs)
            # Details weigh enough to be worth a first read to see which jobs are wanted.
            fields = _TO_SELECT if self._details else _LIGHT
            rows = _selected(self._rows(keys, fields), selection, met)
            if self._details:
                rows = self._rows((key for key, _ in rows), _DETAILED)
            yield from self._jobs(rows)
        yield from self._orphans(selection, met)

    def named(self, ids: Iterable[str]) -> Iterator[Job]:
        """Return the jobs that have these ids."""
        fields = _DETAILED if self._details else _LIGHT
        return self._jobs(self._rows(map(self._keys.job, ids), fields))

    def _rows(self, keys: Iterable[bytes], fields: Sequence[str]) -> Iterator[tuple[bytes, Any]]:
        """Yield each key that still exists, with the values of `fields`."""
        corrupt = [_NOT_A_HASH, *[None] * (len(fields) - 1)]
        for asked, rows in self._server.stream("HMGET", keys, *fields):
            for key, row in zip(asked, rows, strict=True):
                if row is None or any(row):
                    yield key, row or corrupt

    def _jobs(self, rows: Iterable[tuple[bytes, Any]]) -> Iterator[Job]:
        id_starts = len(self._keys.jobs)
        for key, row in rows:
            native, queue, kind, version, due_ms, lease_ms, payload = row[: len(_LIGHT)]
            is_due = native in _DEFERRED and (integer(due_ms) or 0) <= self._now_ms
            job = Job(
                text(key[id_starts:]),
                *_identity(native, queue, kind, version, is_due),
                _NO_PAYLOAD if payload is None else body_of(payload),
                len(payload or b""),
            )
            if job.state is State.RUNNING:
                job.stalled = (integer(lease_ms) or 0) < self._now_ms
            if self._details:
                self._add_details(job, dict(zip(_DETAILED, row, strict=True)))
            yield job

    def _add_details(self, job: Job, fields: dict[str, Any]) -> None:
        """Set a job's times, attempts, error and token."""
        job.size += len(fields["errors"] or b"")
        job.enqueued_at = from_ms(integer(fields["enqueued_at_ms"]))
        job.due_at = from_ms(integer(fields["scheduled_at_ms"]))
        job.attempts = (integer(fields["attempt"]) or 0) + (integer(fields["crash_attempt"]) or 0)
        last = (job_format.history(fields["errors"]) or [{}])[-1]
        job.error = job_format.error_of(last)
        if job.state is State.RUNNING:
            job.holder = text(fields["claimed_by"] or b"") or None
            job.started_at = from_ms(integer(fields["claimed_at_ms"]))
        if job.stalled:
            job.silent_since = from_ms(integer(fields["lease_expires_at_ms"]))
        job.token = text(b"|".join([fields[name] or b"" for name in TOKEN]))
        job.native = PayloadHash(hash(fields["payload"]))
        if job.state not in PARKED:
            return
        parked_ms = integer(fields["finalized_at_ms"])
        job.failed_at = from_ms(parked_ms)
        job_format.add_parked_details(
            job,
            last.get("outcome"),
            last.get("at_ms"),
            parked_ms or 0,
            integer(fields["retention_ms"]) or 0,
            text(fields["fingerprint"] or b""),
        )
        if not (job.queue and job.wire_name) or job.body is _NO_PAYLOAD:
            job.obstacle = SkipReason.CORRUPT

    def _orphans(self, selection: Selection, met: Counter[tuple[str | None, str]]) -> Iterator[Job]:
        """Yield a Job for each entry of a parked index whose hash is gone."""
        server, keys = self._server, self._keys
        queues = {*map(text, paging.members(server, keys.queues)), *(q for q, _ in met if q)}
        indexes = {
            keys.of("idx", queue, native): (queue, native)
            for queue in sorted(queues & selection.queues if selection.queues else queues)
            for native in NATIVE_PARKED
            if NATIVE_STATES[native] in selection.states
        }
        accounted = {index: met[place] for index, place in indexes.items()}
        for index, job_id, score in paging.orphans(
            server, accounted, lambda _, job_id: ("EXISTS", keys.jobs + job_id)
        ):
            queue, native = indexes[index]
            job = Job(text(job_id), None, None, queue, NATIVE_STATES[native], native, _GONE)
            job.obstacle, job.token = SkipReason.MISSING, text(score)
            job.failed_at = from_ms(integer(float(score)))
            yield job


def _selected(
    rows: Iterable[tuple[bytes, Any]], selection: Selection, met: Counter[tuple[str | None, str]]
) -> Iterator[tuple[bytes, Any]]:
    """Yield the rows that may match the selection, and count every row in `met`."""

    @lru_cache(maxsize=1 << 14)
    def classify(*stored: bytes | None) -> tuple[tuple[str | None, str], bool]:
        name, _, queue, _, native = _identity(*stored, None, False)
        return (queue, native), (
            job_format.may_be(native, selection.states)
            and (not selection.queues or queue in selection.queues)
            and (not selection.names or name is None or name in selection.names)
        )

    for key, row in rows:
        place, is_wanted = classify(row[0], row[1], row[2])
        met[place] += 1
        if is_wanted:
            yield key, row


@lru_cache(maxsize=1 << 14)
def _identity(
    state: bytes | None, queue: bytes | None, kind: bytes | None, stamp: bytes | None, is_due: bool
) -> tuple[str | None, int | None, str | None, State, str]:
    """Return the wire name, version, queue, state and native state, which many jobs share."""
    native, version = text(state or b""), integer(stamp)
    return (
        text(kind) if kind else None,
        as_version(1 if version == 0 else version),
        None if queue is None else text(queue),
        job_format.state_of(native, is_due),
        native,
    )
