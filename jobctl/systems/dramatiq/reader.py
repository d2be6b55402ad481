"""One read of Dramatiq's jobs, from the hashes that hold the messages."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from hashlib import sha1
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, paging, pairs, text
from jobctl.common.batches import BATCH, BATCH_BYTES
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import FailureRecord, from_milliseconds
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
from jobctl.systems.dramatiq import messages
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.messages import Fields
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.parkings import parking_of
from jobctl.systems.dramatiq.workers import WorkerSnapshot

_TWIN_MARK = "~"
# In the order in which a job mostly moves: the native state, and the states that it can mean.
_PARTS = {
    DELAYED: ("delayed", State.SCHEDULED, {State.SCHEDULED, State.RETRYING}),
    READY: ("queued", State.READY, {State.READY, State.RUNNING}),
    DEAD: ("dead-lettered", State.FAILED, PARKED),
}

# Messages by queue and Redis id. A dead letter's may be None.
Pages = Mapping[bytes, Mapping[bytes, Any]]
Mark = tuple[
    bytes | None, FailureRecord | None
]  # a dead letter's score, and a guard's record of it


class Place(NamedTuple):
    """Where a message is stored."""

    queue: bytes
    part: bytes
    field: bytes  # the Redis id
    names_delay_queue: bool = False  # as its own, so that a worker would acknowledge it there
    score: bytes = b""  # of a dead letter. It differs for each parking
    is_in_group: bool = False


class Scan:
    def __init__(self, space: Namespace, selection: Selection, *, details: bool) -> None:
        self._space, self._server, self._keys = space, space.server, space.keys
        self._selection, self._details = selection, details
        self._claims = cache(self._read_claims)
        # By queue and part: how many messages were read, and their bytes.
        self._counts: Counter[tuple[bytes, bytes]] = Counter()
        self._weights: Counter[tuple[bytes, bytes]] = Counter()

    def jobs(self) -> Iterator[Job]:
        wanted = self._selection
        self._space.survey()
        # Any message can name a job of any queue.
        reads_all = State.BLOCKED in wanted.states
        queues = sorted(
            queue
            for queue in self._space.queues
            if reads_all or not wanted.queues or text(queue) in wanted.queues
        )
        for part, (_, _, states) in _PARTS.items():
            if reads_all or states & wanted.states:
                yield from self.part(part, queues)
        if PARKED & wanted.states:
            yield from self._orphans(queues)

    def part(self, part: bytes, queues: list[bytes]) -> Iterator[Job]:
        queue_of = {self._keys.messages(queue, part): queue for queue in queues}
        for pages in paging.hashes(self._server, queue_of):
            yield from self.read(part, {queue_of[key]: page for key, page in pages.items()})

    def missed(self) -> Iterator[Job]:
        """After `jobs`. A retry moves a job between two hashes, so a walk can miss it in both.

        The small hashes are therefore read again in one transaction, which cannot.
        """
        small, count, weight = [], 0, 0
        hashes = [(queue, part) for queue in sorted(self._space.queues) for part in _PARTS]
        for each in sorted(hashes, key=self._weights.__getitem__):
            count, weight = count + self._counts[each], weight + self._weights[each]
            if count <= BATCH and weight <= BATCH_BYTES:
                small.append(each)
        replies = self._server.each_at_once("HGETALL", [self._keys.messages(*e) for e in small])
        found = dict(zip(small, replies, strict=True))
        for part in _PARTS:
            pages = {
                queue: pairs(flat) for (queue, at), flat in found.items() if at == part and flat
            }
            yield from self.read(part, pages)

    def _orphans(self, queues: list[bytes]) -> Iterator[Job]:
        keys = self._keys
        queue_of = {keys.index(queue, DEAD): queue for queue in queues}
        accounted = {index: self._counts[queue, DEAD] for index, queue in queue_of.items()}
        gone: dict[bytes, dict[bytes, None]] = {}
        for index, field, _ in paging.orphans(
            self._server,
            accounted,
            lambda index, field: ("HEXISTS", keys.messages(queue_of[index], DEAD), field),
        ):
            gone.setdefault(queue_of[index], {})[field] = None
        return self.read(DEAD, gone)

    def read(self, part: bytes, pages: Pages) -> Iterator[Job]:
        native, first_guess, _ = _PARTS[part]
        marks = self._marks(pages) if part == DEAD else {}
        claims = self._claims(part) if part != DEAD and pages else {}
        names, details, is_delayed = self._selection.names, self._details, part == DELAYED
        for queue, page in pages.items():
            self._counts[queue, part] += len(page)
            self._weights[queue, part] += sum(map(len, filter(None, page.values())))
            queue_name, found = text(queue), []
            for field, raw in page.items():
                job, fields = messages.read_job(raw, field, queue_name, first_guess, native)
                is_host = fields and not messages.NESTING_OPTIONS.isdisjoint(fields["options"])
                if names and fields and not (is_host or job.wire_name in names):
                    continue
                if marks:
                    _explain(job, fields, marks[queue][field][1])
                elif is_delayed and fields and messages.retries(fields):
                    job.state = State.RETRYING
                if field in claims:
                    self._hold(job, self._census.holder(claims[field]))
                if details:
                    mark = marks[queue][field] if marks else (None, None)
                    job.token = sha1(raw, usedforsecurity=False).hexdigest() if raw else ""
                    self._add_details(job, fields, Place(queue, part, field), mark)
                    found.append((job, fields if is_host else None))
                    continue
                yield job
                if fields and is_host:
                    yield from messages.nested_jobs(job, fields)
            for job, fields in self._once_each(found):
                yield job
                yield from messages.nested_jobs(job, fields) if fields else ()

    @property
    def has_met_jobs(self) -> bool:
        return bool(self._counts.total())

    @cached_property
    def _census(self) -> WorkerSnapshot:
        return WorkerSnapshot(self._space)

    def _read_claims(self, part: bytes) -> dict[bytes, str]:
        """Workers hold all delayed messages, and a count needs only those that are stalled."""
        if self._details or part == READY:
            return self._space.claims(part, lambda _: True)
        return self._space.claims(part, lambda worker: self._census.is_silent(worker))

    def _hold(self, job: Job, worker: Worker) -> None:
        if job.state is State.READY:
            job.state, job.native_state = State.RUNNING, "claimed"
        job.holder, job.stalled = worker.id, worker.state is WorkerState.SILENT
        job.silent_since = worker.seen_at if job.stalled else None

    def _marks(self, pages: Pages) -> dict[bytes, dict[bytes, Mark]]:
        keys = self._keys
        commands: list[Command] = []
        for queue, page in pages.items():
            commands.append(("ZMSCORE", keys.index(queue, DEAD), *page))
            commands.append(("HMGET", keys.parkings(queue), *page))
        replies, marks = iter(self._server.pipeline(commands)), {}
        for queue, page in pages.items():
            both = [next(replies) or [None] * len(page) for _ in range(2)]
            marks[queue] = {
                field: (score, parking_of(score, record))
                for field, score, record in zip(page, *both, strict=True)
            }
        return marks

    @cached_property
    def _seen(self) -> tuple[IdCounter, IdCounter]:
        """The Redis ids and the message ids that have been met."""
        return IdCounter(), IdCounter()

    def _once_each(
        self, found: list[tuple[Job, Fields | None]]
    ) -> Iterator[tuple[Job, Fields | None]]:
        """Of two messages with one id, the later gets a longer id."""
        if not found:
            return
        # A message keeps its Redis id when it is parked or requeued in the midst of the read.
        places = {(b"%b %b" % each[0].native[:3:2]).decode("latin-1"): each for each in found}
        fresh = [places[each] for each in self._seen[0].fresh(list(places))]
        first = set(self._seen[1].fresh([job.id for job, _ in fresh]))
        for job, fields in fresh:
            longer = f"{job.id}{_TWIN_MARK}{text(job.native.field)}"
            if job.id not in first or longer in self._selection.ids:
                job.id = longer
            first.discard(job.id)
            yield job, fields

    def _add_details(self, job: Job, fields: Fields | None, place: Place, mark: Mark) -> None:
        job.native, (score, parking) = place, mark
        if fields:
            job.enqueued_at = from_milliseconds(fields.get("message_timestamp"))
            job.attempts = messages.retries(fields)
            if fields["queue_name"] == text(place.queue + DELAYED):
                job.native = place._replace(names_delay_queue=True)
            if not messages.NESTING_OPTIONS.isdisjoint(fields["options"]):
                job.native = job.native._replace(is_in_group=messages.is_in_group(fields))
            if place.part == DELAYED:
                job.due_at = from_milliseconds(fields["options"].get("eta"))
        if place.part != DEAD:
            return
        job.obstacle = job.obstacle or self._obstacle(job, fields, place)
        if job.state is State.FAILED or job.attempts is None:
            job.attempts = None
        else:
            job.attempts += not parking or parking.reason == "exhausted"
        if score:
            job.native = job.native._replace(score=score)
            job.failed_at = from_milliseconds(float(score) % KEPT)
            if job.failed_at and float(score) < KEPT:
                job.expires_at = job.failed_at + self._space.dead_message_ttl

    def _obstacle(self, job: Job, fields: Fields | None, place: Place) -> SkipReason | None:
        if fields is None:
            is_corrupt = isinstance(job.body, Unreadable) and job.body.verdict != Verdict.UNCHECKED
            return SkipReason.CORRUPT if is_corrupt else None
        # A worker acknowledges by the id and the queue that the message itself names.
        options = fields["options"]
        if options.get("redis_message_id") != text(place.field) or not (
            fields["queue_name"] == job.queue or job.native.names_delay_queue
        ):
            return SkipReason.CORRUPT
        limit = options.get("max_age")
        if limit and type(limit) in (int, float) and job.enqueued_at:
            age = (self._now - job.enqueued_at.timestamp()) * 1000
            return SkipReason.EXPIRED if age >= limit else None
        return None

    @cached_property
    def _now(self) -> float:
        return self._server.now().timestamp()


def _explain(job: Job, fields: Fields | None, parking: FailureRecord | None) -> None:
    if parking:
        job.state, job.reason, job.error = parking.state, parking.reason, parking.error
    elif fields:
        job.state, job.reason, job.error = messages.last_failure(fields)
