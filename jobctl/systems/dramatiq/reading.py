"""One read of Dramatiq's jobs, from the hashes that hold the messages."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import filterfalse
from typing import Any, NamedTuple

import orjson

from jobctl.backends.counting import merged, tally
from jobctl.backends.redis import RedisServer, pairs, text
from jobctl.backends.store import BATCH
from jobctl.batches import batched
from jobctl.formats.guard import Parking, from_milliseconds
from jobctl.formats.payload import has_long_number
from jobctl.model import (
    PARKED,
    Call,
    Count,
    Entry,
    Job,
    Selection,
    Skip,
    State,
    Unreadable,
    Verdict,
)
from jobctl.spill import IdTally
from jobctl.systems.dramatiq import messages
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY, Keys
from jobctl.systems.dramatiq.parkings import parking_of
from jobctl.systems.dramatiq.survey import Survey

# Dramatiq's default heartbeat_timeout.
_SILENCE_MS = 60_000
_TWIN_MARK = "~"
_STATES_IN = {
    READY: {State.READY, State.RUNNING},
    DELAYED: {State.SCHEDULED, State.RETRYING},
    DEAD: set(PARKED),
}
_FIRST_GUESS = {READY: State.READY, DELAYED: State.SCHEDULED, DEAD: State.FAILED}
# On a first try, and on a retry.
_PLAIN_STATES = {
    READY: (State.READY, State.READY),
    DELAYED: (State.SCHEDULED, State.RETRYING),
    DEAD: (State.FAILED, State.FAILED),  # a verdict need not know why
}
_NATIVE = {READY: "queued", DELAYED: "delayed", DEAD: "dead-lettered"}
_GONE = Unreadable(Verdict.UNDECODABLE, "the dead letter has no message")

# Queue, part, and messages by Redis id. A dead letter's may be None.
Page = tuple[bytes, bytes, dict[bytes, Any]]


class Place(NamedTuple):
    """Where a message is stored. As JSON it is a job's token."""

    queue: str
    part: str
    field: str  # the Redis id
    score: str = ""  # of a dead letter: it differs for each parking
    is_delayed: bool = False  # the message names the delay queue as its own

    @classmethod
    def of(cls, job: Job) -> "Place":
        return cls(*orjson.loads(job.token))

    @property
    def raw(self) -> tuple[bytes, bytes, bytes]:
        queue, part, field = (each.encode("latin-1") for each in self[:3])
        return queue, part, field


@dataclass
class Source:
    server: RedisServer
    keys: Keys
    survey: Survey
    dead_message_ttl: timedelta


class Reading:
    def __init__(self, source: Source, selection: Selection) -> None:
        self._source, self._selection = source, selection
        self._server, self._keys = source.server, source.keys
        self._now_ms = source.server.now().timestamp() * 1000
        self._with_nested = State.BLOCKED in selection.states

    def jobs(self, pages: Iterable[Page] | None = None) -> Iterator[Job]:
        """Each stored message once. Of two with one message id, the later gets a longer id."""
        fields, ids = self._seen
        for queue, part, stored in self._narrowed(self._pages() if pages is None else pages):
            # A message keeps its Redis id when it is parked or requeued in the midst of the read.
            spelled = {(queue + b" " + field).decode("latin-1"): field for field in stored}
            fresh = {spelled[each]: stored[spelled[each]] for each in fields.fresh(list(spelled))}
            read = list(self.read(queue, part, fresh))
            first = set(ids.fresh([job.id for job, _, _ in read]))
            for (job, message, has_opaque), field in zip(read, fresh, strict=True):
                longer = f"{job.id}{_TWIN_MARK}{text(field)}"
                if job.id not in first or longer in self._selection.ids:
                    job.id = longer
                first.discard(job.id)
                yield job
                if message and not messages.NESTING_OPTIONS.isdisjoint(message["options"]):
                    yield from messages.nested_jobs(job, message, has_opaque)

    @cached_property
    def _seen(self) -> tuple[IdTally, IdTally]:
        """The Redis ids and the message ids that `jobs` has met."""
        return IdTally(), IdTally()

    def entries(self) -> Iterator[list[Entry]]:
        """The usual messages are judged without making a Job."""
        queues = self._selection.queues
        for queue, part, stored in self._pages():
            raws = stored.values()
            if self._is_asked(queue) and None not in raws and not has_long_number(b" ".join(raws)):
                claimed = self._take_claimed(stored)
                kept: list[messages.Fields] = []
                found, others = messages.skim(stored, kept)
                fields = filterfalse(others.__contains__, stored)
                yield [
                    (
                        _job_id(message, field),
                        name,
                        version,
                        _PLAIN_STATES[part][is_retry],
                        Call(message["args"], message["kwargs"]),
                    )
                    for field, message, (name, version, is_retry) in zip(
                        fields, kept, found, strict=True
                    )
                ]
                stored = claimed | others
            if stored:
                jobs = self.jobs([(queue, part, stored)])
                yield [job.entry() for job in jobs if not queues or job.queue in queues]

    def counts(self, *, timed: bool) -> list[Count]:
        plain: Counter[tuple[str, int, State]] = Counter()
        pages = self._pages_for_a_drain() if timed else self._count_plain(plain)
        queues = self._selection.queues
        counts = tally(job for job in self.jobs(pages) if not queues or job.queue in queues)
        return merged([*counts, *(Count(*key, number) for key, number in plain.items())])

    def _count_plain(self, plain: Counter[tuple[str, int, State]]) -> Iterator[Page]:
        """Count the usual messages without making a Job, and yield the others."""
        for queue, part, stored in self._pages():
            if not self._is_asked(queue):
                yield queue, part, stored
            elif part == DEAD:
                yield queue, part, self._count_dead(plain, queue, stored)
            else:
                claimed = self._take_claimed(stored)
                found, others = messages.skim(stored)
                for (name, version, is_retry), number in Counter(found).items():
                    plain[name, version, _PLAIN_STATES[part][is_retry]] += number
                yield queue, part, claimed | others

    def _count_dead(
        self, plain: Counter[tuple[str, int, State]], queue: bytes, stored: dict[bytes, Any]
    ) -> dict[bytes, Any]:
        """Count the usual dead letters by why they are parked, and return the others."""
        kept: list[messages.Fields] = []
        found, others = messages.skim(stored, kept)
        parkings = self._parkings(queue, list(filterfalse(others.__contains__, stored)))
        for (name, version, _), message, (_, parking) in zip(found, kept, parkings, strict=True):
            failure = parking or messages.last_failure(message["options"])
            plain[name, version, failure.state] += 1
        return others

    def _take_claimed(self, stored: dict[bytes, Any]) -> dict[bytes, Any]:
        return {field: stored.pop(field) for field in stored.keys() & self.claims.keys()}

    def _narrowed(self, pages: Iterable[Page]) -> Iterator[Page]:
        """Without the usual messages of names that were not asked for."""
        names = self._selection.names
        for queue, part, stored in pages:
            if names:
                found, others = messages.skim(stored)
                usual = zip(filterfalse(others.__contains__, stored), found, strict=True)
                stored = others | {field: stored[field] for field, of in usual if of[0] in names}
            if stored:
                yield queue, part, stored

    def _is_asked(self, queue: bytes) -> bool:
        return not self._selection.queues or text(queue) in self._selection.queues

    def _hashes(self) -> list[tuple[bytes, bytes]]:
        """In the order in which a job mostly moves. Any message can name a job of any queue."""
        self._source.survey.renew(self._server, self._keys)
        return [
            (queue, part)
            for queue in sorted(self._source.survey.queues)
            for part in (DELAYED, READY, DEAD)
            if self._with_nested
            or (self._is_asked(queue) and _STATES_IN[part] & self._selection.states)
        ]

    def _pages(self, hashes: Iterable[tuple[bytes, bytes]] | None = None) -> Iterator[Page]:
        for queue, part in self._hashes() if hashes is None else hashes:
            for stored in self._server.items("HSCAN", self._keys.messages(queue, part)):
                yield queue, part, stored
            if part == DEAD:
                yield from self._orphans(queue)

    def _orphans(self, queue: bytes) -> Iterator[Page]:
        index, stored = self._keys.index(queue, DEAD), self._keys.messages(queue, DEAD)
        indexed, held = self._server.pipeline([("ZCARD", index), ("HLEN", stored)])
        for page in self._server.items("ZSCAN", index) if indexed and indexed != held else ():
            found = self._server.pipeline([("HEXISTS", stored, field) for field in page])
            absent = [field for field, is_held in zip(page, found, strict=True) if not is_held]
            # One that has just been requeued has left the index too.
            scores = self._server.call("ZMSCORE", index, *absent) if absent else []
            yield queue, DEAD, {f: None for f, score in zip(absent, scores, strict=True) if score}

    def _pages_for_a_drain(self) -> Iterator[Page]:
        """A retry moves a job between two hashes, under a new key, so a scan can miss it.

        Small hashes are therefore read in one transaction, which cannot. Where one is large, the
        delayed and the ready are both read again after it, unless they are the large one.
        """
        hashes = self._hashes()
        keys = [self._keys.messages(*each) for each in hashes]
        room = BATCH
        small: list[tuple[bytes, bytes]] = []
        large: list[tuple[bytes, bytes]] = []
        sizes = (size for some in batched(keys, BATCH) for size in self._server.each("HLEN", some))
        for size, each in sorted(zip((size or 0 for size in sizes), hashes, strict=True)):
            room -= size + 1
            (small if room >= 0 else large).append(each)
        yield from self._snapshot(small)
        if large:
            yield from self._pages(large)
            yield from self._snapshot(small)
        for queue in (queue for queue, part in small if part == DEAD):
            yield from self._orphans(queue)

    def _snapshot(self, hashes: list[tuple[bytes, bytes]]) -> Iterator[Page]:
        keys = [self._keys.messages(*each) for each in hashes]
        replies = self._server.each_at_once("HGETALL", keys)
        for (queue, part), reply in zip(hashes, replies, strict=True):
            yield queue, part, pairs(reply if isinstance(reply, list) else None)

    @cached_property
    def claims(self) -> dict[bytes, bool]:
        """The ids that workers hold, apart from delayed ones, and whether the holder is silent."""
        return {
            field: is_silent
            for key, consumed, is_silent in self.holders()
            if not consumed.endswith(DELAYED)
            for page in self._server.members(key)
            for field in page
        }

    def holders(self) -> Iterator[tuple[bytes, bytes, bool]]:
        """Each set of claims: its key, the queue consumed, and whether its worker is silent."""
        for some in batched(self._source.survey.claims, BATCH):
            workers = [worker for _, worker, _ in some]
            beats = self._server.call("ZMSCORE", self._keys.heartbeats, *workers)
            for (key, _, consumed), beat in zip(some, beats or [0] * len(some), strict=True):
                yield key, consumed, float(beat or 0) < self._now_ms - _SILENCE_MS

    def read(
        self, queue: bytes, part: bytes, stored: dict[bytes, Any]
    ) -> Iterator[tuple[Job, messages.Fields | None, bool]]:
        """Each job, with its message's fields and whether they hold an Opaque."""
        parkings = self._parkings(queue, stored) if part == DEAD else [(None, None)] * len(stored)
        name, native, state = text(queue), _NATIVE[part], _FIRST_GUESS[part]
        where = queue.decode("latin-1"), part.decode()
        for (field, raw), (score, parking) in zip(stored.items(), parkings, strict=True):
            fields, has_opaque = (_GONE, False) if raw is None else messages.read_fields(raw)
            message = None if isinstance(fields, Unreadable) else fields
            if isinstance(fields, Unreadable):
                job = Job(text(field), None, None, None, state, native, fields)
            else:
                call = Call(fields["args"], fields["kwargs"], None, has_opaque)
                job = messages.as_job(fields, _job_id(fields, field), state, native, call)
                job.attempts = messages.retries(fields["options"])
            job.queue = name
            if part == DEAD:
                self._explain(job, message, field, score, parking)
            elif part == DELAYED and message:
                job.due_at = from_milliseconds(message["options"].get("eta"))
                job.state = State.RETRYING if job.attempts else state
            elif part == READY and field in self.claims:
                job.state, job.native_state = State.RUNNING, "claimed"
                job.stalled = self.claims[field]
            is_delayed = message is not None and message["queue_name"] == name + text(DELAYED)
            place = (*where, field.decode("latin-1"), text(score or b""), is_delayed)
            job.token = orjson.dumps(place).decode()
            yield job, message, has_opaque

    def _parkings(
        self, queue: bytes, fields: Collection[bytes]
    ) -> list[tuple[bytes | None, Parking | None]]:
        """Each dead letter's score, and what a guard recorded of it."""
        if not fields:
            return []
        found = self._server.pipeline(
            [
                ("ZMSCORE", self._keys.index(queue, DEAD), *fields),
                ("HMGET", self._keys.parkings(queue), *fields),
            ]
        )
        marks = zip(*(each or [None] * len(fields) for each in found), strict=True)
        return [(score, parking_of(score, record)) for score, record in marks]

    def _explain(
        self,
        job: Job,
        message: messages.Fields | None,
        field: bytes,
        score: bytes | None,
        parking: Parking | None,
    ) -> None:
        job.attempts = None
        parked_ms = float(score) if score else None
        if parking:
            parking.explain(job)
            if message:
                has_run = parking.state is State.DEAD and parking.reason == "exhausted"
                job.attempts = messages.retries(message["options"]) + has_run
        elif message:
            job.state, job.reason, job.error = messages.last_failure(message["options"])
            if job.state is not State.FAILED:
                job.attempts = messages.retries(message["options"]) + 1
        if parked_ms and parked_ms >= KEPT:
            job.failed_at = from_milliseconds(parked_ms - KEPT)
        elif parked_ms:
            job.failed_at = from_milliseconds(parked_ms)
            job.expires_at = job.failed_at and job.failed_at + self._source.dead_message_ttl
        job.obstacle = self._obstacle(job, message, field)

    def _obstacle(self, job: Job, message: messages.Fields | None, field: bytes) -> Skip | None:
        if message is None:
            is_corrupt = isinstance(job.body, Unreadable) and job.body.verdict != Verdict.UNCHECKED
            return Skip.MISSING if job.body is _GONE else Skip.CORRUPT if is_corrupt else None
        # A worker acknowledges by the id and the queue that the message itself names.
        options = message["options"]
        own_queues = (job.queue, f"{job.queue}{text(DELAYED)}")
        if (
            options.get("redis_message_id") != text(field)
            or message["queue_name"] not in own_queues
        ):
            return Skip.CORRUPT
        limit = options.get("max_age")
        if limit and type(limit) in (int, float) and job.enqueued_at:
            return (
                Skip.EXPIRED if self._now_ms - job.enqueued_at.timestamp() * 1000 >= limit else None
            )
        return None


def _job_id(message: messages.Fields, field: bytes) -> str:
    known = message.get("message_id")
    return messages.plain(known) if known and type(known) is str else text(field)
