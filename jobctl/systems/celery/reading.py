"""One pass over the lists, the claimed messages and the parked ones, in the order that jobs move.

A message is claimed by a pop and then a write, and is in neither place between them. So a pass
can miss it, and only several in a row prove anything.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jobctl.backends.redis import Recent, text
from jobctl.batches import BATCH, batched
from jobctl.formats.guard import from_milliseconds
from jobctl.formats.text import valid_unicode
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
from jobctl.systems.celery.canvas import SIGNATURE_MARK, mapping
from jobctl.systems.celery.glance import Glance, Kind, glance
from jobctl.systems.celery.layout import Layout
from jobctl.systems.celery.messages import BEFORE_TAG, Message, read_message, read_time
from jobctl.systems.celery.parked import ENQUEUED_AT, REQUEUED_AS, read_parked

IN_CHORD = "+chord"  # ends the token of a chord's member
_PAGE_BYTES = 1 << 19
_QUICK_LOOKS, _NEWEST = 10, 100
_HIDDEN_STEPS = Unreadable(Verdict.UNCHECKED, "a message that cannot be opened names other tasks")


class Page(NamedTuple):
    """Entries of one key."""

    key: bytes
    entries: list[bytes]
    # In a hash of claimed messages, the delivery tag of each.
    tags: Sequence[bytes] = ()


class Found(NamedTuple):
    identity: str
    job: Job
    stored: bytes | None = None  # of a job in flight, for an export


class Usual(NamedTuple):
    """Jobs that a glance has settled, in place of a Found for each."""

    seen: Glance
    positions: Sequence[int]
    kinds: Sequence[Kind]
    ids: Iterable[str]


class Reading:
    def __init__(self, layout: Layout, selection: Selection, asked: Callable[[], list[Any]]):
        """`asked` gives what workers say they are running, once the store has been read."""
        self._layout, self._server, self._selection = layout, layout.server, selection
        self._asked, self._now = asked, layout.server.now()
        self._recent: Recent[str] = Recent()
        self._parses = True
        self.saw_sealed = False  # a body that could hide other tasks' names

    def found(self) -> Iterator[Found]:
        seen = IdTally()
        found = (each for each in self._walk(in_bulk=False) if isinstance(each, Found))
        for batch in batched(found, BATCH):
            fresh = set(seen.fresh([each.identity for each in batch]))
            for each in batch:
                if each.identity in fresh:
                    fresh.remove(each.identity)
                    yield each

    def on_the_move(self) -> list[Job]:
        """Wanted jobs that a pass may have missed, from quick looks at where a move lands."""
        lists = sorted(self._layout.bound_lists)
        for _ in range(_QUICK_LOOKS):
            newest = self._server.each("LRANGE", lists, 0, _NEWEST - 1)
            pages = [Page(key, each) for key, each in zip(lists, newest, strict=True) if each]
            for key in self._layout.unacked:
                if claims := self._server.call("HRANDFIELD", key, _NEWEST, "WITHVALUES"):
                    pages.append(Page(key, claims[1::2], claims[::2]))
            found = (each for page in pages for each in self._read_page(page, in_bulk=False))
            jobs = [each.job for each in found if isinstance(each, Found) and each.job.wire_name]
            if jobs:
                return jobs
            time.sleep(0.002)
        return []

    def counts(self) -> list[Count]:
        kinds: Counter[Kind] = Counter()
        self._parses = False
        for each in self._walk(in_bulk=not self._selection.queues):
            if isinstance(each, Usual):
                kinds.update(each.kinds)
            else:
                kinds[each.job.wire_name, each.job.version, each.job.state] += 1
        return [Count(*kind, count) for kind, count in kinds.items()]

    def entries(self) -> Iterator[list[Entry]]:
        batch: list[Entry] = []
        for each in self._walk(in_bulk=not self._selection.queues):
            if isinstance(each, Usual):
                contents = map(each.seen.contents.__getitem__, each.positions)
                batch += [
                    (job_id, name, version, state, Call(args, kwargs))
                    for job_id, (name, version, state), (args, kwargs, _) in zip(
                        each.ids, each.kinds, contents, strict=True
                    )
                ]
            else:
                batch.append(each.job.entry())
            if len(batch) >= BATCH // 2:
                yield batch
                batch = []
        yield batch

    def _is_wanted(self, found: Found) -> bool:
        job, wanted = found.job, self._selection
        return (
            job.state in wanted.states
            and (job.wire_name is None or wanted.admits_payload(job.wire_name, job.version))
            and (not wanted.queues or job.queue in wanted.queues)
            and (not wanted.ids or job.id in wanted.ids)
        )

    def _walk(self, *, in_bulk: bool) -> Iterator[Found | Usual]:
        states = self._selection.states
        if states - PARKED:
            for page in self._pages():
                yield from self._read_page(page, in_bulk)
            yield from self._unseen(self._running())
        if states & {*PARKED, State.BLOCKED}:
            for records in self._parked_pages():
                items = list(records.items())
                if in_bulk:
                    usual = self._usual_parked(items)
                    yield usual
                    items = [items[at] for at in usual.seen.others]
                yield from self._unseen(row for item in items for row in self._parked(*item))

    def _pages(self) -> Iterator[Page]:
        for key in self._layout.lists():
            yield from self._list_pages(key)
        for key in self._layout.unacked:
            for claimed in self._server.items("HSCAN", key):
                yield Page(key, list(claimed.values()), list(claimed))

    def _list_pages(self, key: bytes) -> Iterator[Page]:
        """From the end that is pushed, so that a push repeats an entry and a pop skips none."""
        start, size = 0, 16
        reply = self._server.ask_each("LRANGE", [key], 0, size - 1)
        while len(entries := reply()[0] or []) == size:
            start += size
            size = max(1, min(BATCH, size * _PAGE_BYTES // (sum(map(len, entries)) + 1)))
            reply = self._server.ask_each("LRANGE", [key], start, start + size - 1)
            yield Page(key, entries)
        yield Page(key, entries)

    def _parked_pages(self) -> Iterator[dict[bytes, bytes]]:
        key, wanted = self._layout.parked, self._selection
        if not wanted.ids or State.BLOCKED in wanted.states:
            yield from self._server.items("HSCAN", key)
            return
        for ids in batched((valid_unicode(each).encode() for each in wanted.ids), BATCH):
            records = self._server.call("HMGET", key, *ids) or ()
            yield {field: record for field, record in zip(ids, records, strict=False) if record}

    def _unseen(self, rows: Iterable[Found]) -> list[Found]:
        by_identity = {each.identity: each for each in rows if self._is_wanted(each)}
        return [by_identity[each] for each in self._recent.fresh(list(by_identity))]

    def _read_page(self, page: Page, in_bulk: bool) -> Iterator[Found | Usual]:
        seen = glance(page.entries, self._now, is_claimed=bool(page.tags), parses=self._parses)
        fresh, wanted = self._recent.fresh(list(seen.positions)), self._selection
        if wanted.ids:
            fresh = [each for each in fresh if each.partition(BEFORE_TAG)[0] in wanted.ids]
        is_all = len(fresh) == len(page.entries)
        positions = range(len(fresh)) if is_all else [seen.positions[each] for each in fresh]
        if in_bulk:
            ids = (each.partition(BEFORE_TAG)[0] for each in fresh)
            yield Usual(
                seen, positions, seen.kinds if is_all else [seen.kinds[at] for at in positions], ids
            )
        chosen = [] if in_bulk else [at for at in positions if wanted.admits(*seen.kinds[at])]
        if not (chosen or seen.others):
            return
        claims = page.tags and self._server.call("ZMSCORE", self._layout.unacked_index, *page.tags)
        for at in chosen:
            yield from filter(self._is_wanted, self._live(page, at, claims))
        yield from self._unseen(row for at in seen.others for row in self._live(page, at, claims))

    def _live(self, page: Page, at: int, claims: Any) -> Iterator[Found]:
        raw = page.entries[at]
        message = read_message(raw, is_claimed=bool(page.tags))
        if page.tags:
            job = self._job(message, self._routed_queue(message), State.RUNNING, "unacked")
            since = from_milliseconds(1000 * float(claims[at])) if claims and claims[at] else None
            if since and job.state is State.RUNNING:
                waited = self._now - max(since, job.due_at or since)
                job.stalled = waited > self._layout.settings.visibility_timeout
        else:
            job = self._job(message, self._layout.queue_of(page.key), State.READY, "queued")
        yield Found(message.identity, job, raw)
        yield from self._steps(message, job)

    def _running(self) -> list[Found]:
        rows = []
        for task in self._asked():
            if isinstance(raw := task.get("envelope"), str):
                stored = raw.encode(errors="surrogatepass")
                message = read_message(stored)
                job = self._job(message, self._routed_queue(message), State.RUNNING, "active")
                rows += [Found(message.identity, job, stored), *self._steps(message, job)]
            elif task.get("acknowledged"):  # or else it is among the claimed messages
                job_id, name = valid_unicode(task.get("id")), valid_unicode(task.get("type"))
                rows.append(Found(job_id, Job(job_id, name, None, None, State.RUNNING, "active")))
        return rows

    def _usual_parked(self, items: list[tuple[bytes, bytes]]) -> Usual:
        parts = [read_parked(record) for _, record in items]
        seen = glance([raw for _, raw in parts], self._now, parses=self._parses)
        positions = [seen.positions[each] for each in self._recent.fresh(list(seen.positions))]
        parkings = (parts[at][0] for at in positions)
        kinds = [
            (*seen.kinds[at][:2], parking.state if parking else State.FAILED)
            for at, parking in zip(positions, parkings, strict=True)
        ]
        return Usual(seen, positions, kinds, (text(items[at][0]) for at in positions))

    def _parked(self, field: bytes, record: bytes) -> Iterator[Found]:
        parking, raw = read_parked(record)
        message = read_message(raw)
        source = parking.native.get("list") if parking else None
        layout = self._layout
        queue = layout.queue_of(layout.prefix + source.encode()) if type(source) is str else None
        job = self._job(message, queue, State.FAILED, "parked")
        job.id, job.state, job.token = text(field), State.FAILED, fingerprint(record)
        if parking:
            parking.explain(job)
        if message.links.get("chord"):
            job.token += IN_CHORD
        deadline = read_time(message.fields.get("expires"))
        if queue is None or not message.envelope:
            job.obstacle = Skip.CORRUPT
        elif deadline and deadline < self._now:
            job.obstacle = Skip.EXPIRED
        job.attempts = message.retries + (job.state is State.DEAD)
        yield Found(message.identity if job.id == message.id else job.id, job)
        yield from self._steps(message, job)

    def _routed_queue(self, message: Message) -> str | None:
        delivery = mapping(message.properties.get("delivery_info"))
        exchange = valid_unicode(delivery.get("exchange") or "")
        key = valid_unicode(delivery.get("routing_key"))
        if bound := self._layout.routes.get((exchange, key)):
            return text(bound)
        return key if delivery.get("routing_key") and not exchange else None

    def _job(self, message: Message, queue: str | None, state: State, native: str) -> Job:
        """`state` is that of a message that is due."""
        job = Job(message.id, message.name, message.version, queue, state, native, message.body)
        job.attempts, job.token = message.retries, message.identity
        if type(enqueued := message.properties.get(ENQUEUED_AT)) is float:
            job.enqueued_at = from_milliseconds(1000 * enqueued)
        if (eta := message.fields.get("eta")) and (due := read_time(eta)):
            if due > self._now:
                job.state = State.RETRYING if job.attempts else State.SCHEDULED
            if due > self._now or REQUEUED_AS not in message.properties:
                job.due_at = due
        return job

    def _steps(self, message: Message, host: Job) -> Iterator[Found]:
        body = message.body
        if isinstance(body, Unreadable) and body.verdict is Verdict.UNCHECKED:
            self.saw_sealed = True
            if SIGNATURE_MARK.encode() in (body.raw or b""):
                job = Job(f"{host.id}#", None, None, None, State.BLOCKED, "step", _HIDDEN_STEPS)
                job.host_state = host.state
                yield Found(job.id, job)
        if not (message.has_signatures or any(message.links.values())):
            return
        for number, step in enumerate(message.steps(), 1):
            # Each member of a chord carries its body, which runs once.
            job_id = valid_unicode(step.options.get("task_id") or f"{host.id}#{number}")
            queue, call = step.options.get("queue"), step.own_call
            call.has_opaque = isinstance(body, Call) and body.has_opaque
            job = Job(job_id, valid_unicode(step.name), step.version, None, State.BLOCKED, "step")
            job.queue = valid_unicode(queue) if isinstance(queue, str) else None
            job.body, job.host_state = None if step.gets == "unknown" else call, host.state
            yield Found(f"{job_id}{BEFORE_TAG}{job.wire_name}", job)


def fingerprint(record: bytes) -> str:
    """As Redis's `sha1hex` gives it."""
    return hashlib.sha1(record, usedforsecurity=False).hexdigest()
