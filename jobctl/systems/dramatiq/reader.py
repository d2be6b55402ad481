"""Scans Dramatiq's jobs, from the hashes that hold the messages."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from hashlib import sha1
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, paging, pairs, text
from jobctl.common.batches import BATCH, BATCH_BYTES
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import FailureRecord, from_milliseconds, storable
from jobctl.model import (
    PARKED,
    Job,
    Selection,
    SkipReason,
    State,
    Unreadable,
    Verdict,
    Worker,
    WorkerState,
)
from jobctl.systems.dramatiq.dead_letters import failure_record_of
from jobctl.systems.dramatiq.failures import last_failure
from jobctl.systems.dramatiq.job_format import (
    NESTING_OPTIONS,
    Fields,
    JobLocation,
    is_in_group,
    location_of,
    make_job,
    make_unreadable_job,
    nested_jobs,
    parse_message,
    retries,
)
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.workers import WorkerSnapshot

_DUPLICATE_MARK = "~"
# For each part: its native state, its usual state, and every state that it can hold.
# The parts are in the order in which a job mostly moves.
_PARTS = {
    DELAYED: ("delayed", State.SCHEDULED, {State.SCHEDULED, State.RETRYING}),
    READY: ("queued", State.READY, {State.READY, State.RUNNING}),
    DEAD: ("dead-lettered", State.FAILED, PARKED),
}

# Messages by queue and Redis id. A dead letter's may be None.
Pages = Mapping[bytes, Mapping[bytes, Any]]
# A job, with its message's fields if that names other jobs.
_Found = tuple[Job, Fields | None]


class _DeadLetter(NamedTuple):
    """What is stored about a dead letter, besides its message."""

    score: bytes | None
    record: FailureRecord | None  # a guard's


class Scan:
    """One read of the selected jobs."""

    def __init__(self, space: Namespace, selection: Selection, *, details: bool) -> None:
        self._space, self._server, self._keys = space, space.server, space.keys
        self._selection, self._details = selection, details
        self._claims = cache(self._read_claims)
        # By queue and part: how many messages were read, and their bytes.
        self._counts: Counter[tuple[bytes, bytes]] = Counter()
        self._sizes: Counter[tuple[bytes, bytes]] = Counter()

    def jobs(self) -> Iterator[Job]:
        """Yield the jobs of every queue and part that the selection may match."""
        wanted = self._selection
        self._space.scan_keys()
        # Any message can name a job of any queue.
        reads_all = State.BLOCKED in wanted.states
        queues = sorted(
            queue
            for queue in self._space.queues
            if reads_all or not wanted.queues or text(queue) in wanted.queues
        )
        for part, (_, _, states) in _PARTS.items():
            if reads_all or states & wanted.states:
                yield from self.read_part(part, queues)
        if PARKED & wanted.states:
            yield from self._orphans(queues)

    def read_part(self, part: bytes, queues: list[bytes]) -> Iterator[Job]:
        """Yield the jobs in one part of these queues."""
        queue_of = {self._keys.messages(queue, part): queue for queue in queues}
        for pages in paging.hashes(self._server, queue_of):
            yield from self.read_pages(part, {queue_of[key]: page for key, page in pages.items()})

    def missed(self) -> Iterator[Job]:
        """Yield the jobs that `jobs` missed because a retry moved them between two hashes.

        The small hashes are read again in one transaction, so no job can move meanwhile.
        """
        small, count, size = [], 0, 0
        hashes = [(queue, part) for queue in sorted(self._space.queues) for part in _PARTS]
        for each in sorted(hashes, key=self._sizes.__getitem__):
            count, size = count + self._counts[each], size + self._sizes[each]
            if count <= BATCH and size <= BATCH_BYTES:
                small.append(each)
        replies = self._server.each_at_once("HGETALL", [self._keys.messages(*e) for e in small])
        found = dict(zip(small, replies, strict=True))
        for part in _PARTS:
            pages = {
                queue: pairs(flat) for (queue, at), flat in found.items() if at == part and flat
            }
            yield from self.read_pages(part, pages)

    def _orphans(self, queues: list[bytes]) -> Iterator[Job]:
        """Return a job for each dead letter that is in an index, but has no message."""
        keys = self._keys
        queue_of = {keys.index(queue, DEAD): queue for queue in queues}
        accounted = {index: self._counts[queue, DEAD] for index, queue in queue_of.items()}
        gone: dict[bytes, dict[bytes, None]] = {}
        for index, redis_id, _ in paging.orphans(
            self._server,
            accounted,
            lambda index, redis_id: ("HEXISTS", keys.messages(queue_of[index], DEAD), redis_id),
        ):
            gone.setdefault(queue_of[index], {})[redis_id] = None
        return self.read_pages(DEAD, gone)

    def read_pages(self, part: bytes, pages: Pages) -> Iterator[Job]:
        """Yield the jobs of messages that have been fetched from one part of some queues."""
        dead_letters = self._read_dead_letters(pages) if part == DEAD else {}
        claims = self._claims(part) if part != DEAD and pages else {}
        for queue, page in pages.items():
            self._counts[queue, part] += len(page)
            self._sizes[queue, part] += sum(map(len, filter(None, page.values())))
            found = self._parse_page(queue, part, page, claims, dead_letters.get(queue, {}))
            if self._details:
                found = self._deduplicate(list(found))
            for job, host_fields in found:
                yield job
                if host_fields:
                    yield from nested_jobs(job, host_fields)

    def _parse_page(
        self,
        queue: bytes,
        part: bytes,
        page: Mapping[bytes, bytes | None],
        claims: Mapping[bytes, str],
        dead_letters: Mapping[bytes, _DeadLetter],
    ) -> Iterator[_Found]:
        """Yield each message's job, unless it has another name and names no other job."""
        native_state, state, _ = _PARTS[part]
        names, details, queue_name = self._selection.names, self._details, text(queue)
        is_delayed, is_dead = part == DELAYED, part == DEAD
        for redis_id, raw in page.items():
            parsed, has_opaque = parse_message(raw)
            size = len(raw) if raw else 0
            if not isinstance(parsed, dict):
                fields = host_fields = None
                job = make_unreadable_job(parsed, redis_id, queue_name, state, native_state, size)
            else:
                fields = parsed
                host_fields = None if NESTING_OPTIONS.isdisjoint(fields["options"]) else fields
                if names and not host_fields and storable(fields["actor_name"]) not in names:
                    continue
                job = make_job(fields, redis_id, queue_name, state, native_state, size, has_opaque)
                if is_delayed and retries(fields):
                    job.state = State.RETRYING
            if is_dead:
                _add_failure(job, fields, dead_letters[redis_id].record)
            elif redis_id in claims:
                _add_holder(job, self._workers.holder(claims[redis_id]))
            if details:
                _add_details(job, raw, fields, JobLocation(queue, part, redis_id))
                if is_dead:
                    self._add_dead_letter_details(job, fields, dead_letters[redis_id])
            yield job, host_fields

    @property
    def has_met_jobs(self) -> bool:
        return bool(self._counts.total())

    @cached_property
    def _workers(self) -> WorkerSnapshot:
        return WorkerSnapshot(self._space)

    def _read_claims(self, part: bytes) -> dict[bytes, str]:
        """Return the holder of each claimed message, by Redis id.

        Workers hold all delayed messages, and a count needs only those that are stalled.
        """
        if self._details or part == READY:
            return self._space.claims(part, lambda _: True)
        return self._space.claims(part, lambda worker: self._workers.is_silent(worker))

    def _read_dead_letters(self, pages: Pages) -> dict[bytes, dict[bytes, _DeadLetter]]:
        """Return each dead letter's score and failure record, by queue and Redis id."""
        keys = self._keys
        commands: list[Command] = []
        for queue, page in pages.items():
            commands.append(("ZMSCORE", keys.index(queue, DEAD), *page))
            commands.append(("HMGET", keys.failure_records(queue), *page))
        replies, found = iter(self._server.pipeline(commands)), {}
        for queue, page in pages.items():
            both = [next(replies) or [None] * len(page) for _ in range(2)]
            found[queue] = {
                redis_id: _DeadLetter(score, failure_record_of(score, record))
                for redis_id, score, record in zip(page, *both, strict=True)
            }
        return found

    @cached_property
    def _seen(self) -> tuple[IdCounter, IdCounter]:
        """The Redis ids and the message ids that have been read."""
        return IdCounter(), IdCounter()

    def _deduplicate(self, found: list[_Found]) -> Iterator[_Found]:
        """Drop messages that were read before, and lengthen the id of one whose id is taken."""
        if not found:
            return
        seen_redis_ids, seen_job_ids = self._seen
        # A message keeps its Redis id when it is parked or requeued during the read.
        by_redis_id = {}
        for each in found:
            location = location_of(each[0])
            by_redis_id[(location.queue + b" " + location.redis_id).decode("latin-1")] = each
        fresh = [by_redis_id[each] for each in seen_redis_ids.fresh(list(by_redis_id))]
        unused_ids = set(seen_job_ids.fresh([job.id for job, _ in fresh]))
        for job, fields in fresh:
            longer = f"{job.id}{_DUPLICATE_MARK}{text(location_of(job).redis_id)}"
            if job.id not in unused_ids or longer in self._selection.ids:
                job.id = longer
            unused_ids.discard(job.id)
            yield job, fields

    def _add_dead_letter_details(
        self, job: Job, fields: Fields | None, dead_letter: _DeadLetter
    ) -> None:
        """Fill in a dead letter's obstacle, attempts, failure time and expiry."""
        score, record = dead_letter
        job.obstacle = job.obstacle or self._obstacle(job, fields)
        if job.state is State.FAILED or job.attempts is None:
            job.attempts = None
        elif not record or record.reason == "exhausted":
            job.attempts += 1  # the last run, which Dramatiq does not count as a retry
        if score:
            job.native = location_of(job)._replace(score=score)
            job.failed_at = from_milliseconds(float(score) % KEPT)
            if job.failed_at and float(score) < KEPT:
                job.expires_at = job.failed_at + self._space.dead_message_ttl

    def _obstacle(self, job: Job, fields: Fields | None) -> SkipReason | None:
        """Return why a dead letter cannot be requeued, if it cannot."""
        if fields is None:
            is_corrupt = isinstance(job.body, Unreadable) and job.body.verdict != Verdict.UNCHECKED
            return SkipReason.CORRUPT if is_corrupt else None
        # A worker acknowledges by the id and the queue that the message itself names.
        options, location = fields["options"], location_of(job)
        names_own_queue = fields["queue_name"] == job.queue or location.names_delay_queue
        if options.get("redis_message_id") != text(location.redis_id) or not names_own_queue:
            return SkipReason.CORRUPT
        limit = options.get("max_age")
        if limit and type(limit) in (int, float) and job.enqueued_at:
            age = (self._now - job.enqueued_at.timestamp()) * 1000
            return SkipReason.EXPIRED if age >= limit else None
        return None

    @cached_property
    def _now(self) -> float:
        return self._server.now().timestamp()


def _add_details(job: Job, raw: bytes | None, fields: Fields | None, location: JobLocation) -> None:
    """Fill in the job's token, location, times and attempts."""
    job.token = sha1(raw, usedforsecurity=False).hexdigest() if raw else ""
    if fields:
        job.enqueued_at = from_milliseconds(fields.get("message_timestamp"))
        job.attempts = retries(fields)
        if fields["queue_name"] == text(location.queue + DELAYED):
            location = location._replace(names_delay_queue=True)
        if not NESTING_OPTIONS.isdisjoint(fields["options"]):
            location = location._replace(is_in_group=is_in_group(fields))
        if location.part == DELAYED:
            job.due_at = from_milliseconds(fields["options"].get("eta"))
    job.native = location


def _add_holder(job: Job, worker: Worker) -> None:
    """Mark the job as claimed by the worker, and as stalled if that is silent."""
    if job.state is State.READY:
        job.state, job.native_state = State.RUNNING, "claimed"
    job.holder, job.stalled = worker.id, worker.state is WorkerState.SILENT
    job.silent_since = worker.seen_at if job.stalled else None


def _add_failure(job: Job, fields: Fields | None, record: FailureRecord | None) -> None:
    """Fill in why a job is parked, from the guard's record or else from its traceback."""
    if record:
        job.state, job.reason, job.error = record.state, record.reason, record.error
    elif fields:
        job.state, job.reason, job.error = last_failure(fields)
