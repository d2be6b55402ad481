"""One read of the lists, the claimed messages and the parked ones, in the order that jobs move.

A message is claimed by a pop and then a write, and is in neither place between them. So a read
can miss it, and only several in a row prove anything.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, Recent, pairs, text, walks
from jobctl.batches import BATCH, BATCH_BYTES, fitting
from jobctl.formats.guard import from_milliseconds
from jobctl.formats.text import valid_unicode
from jobctl.model import PARKED, Call, Job, Selection, Skip, State, Unreadable, Verdict
from jobctl.spill import IdTally
from jobctl.systems.celery.canvas import SIGNATURE_MARK, mapping
from jobctl.systems.celery.messages import Message, read_message, read_time
from jobctl.systems.celery.namespace import Namespace
from jobctl.systems.celery.parked import ENQUEUED_AT, REQUEUED_AS, expiry, fingerprint, read_parked
from jobctl.systems.celery.workers import Answers, ask_workers

_QUICK_LOOKS, _QUICK_COMMANDS, _NEWEST = 10, 20_000, 100
_HIDDEN_STEPS = Unreadable(Verdict.UNCHECKED, "a message that cannot be opened names other tasks")

# Jobs, each after its identity, which stays the same as it moves between keys.
Found = Iterator[tuple[str, Job]]


class Place(NamedTuple):
    """Where a message is. A step inside another message has no place."""

    key: bytes | None  # its list or hash of claims. For a parked job, the list that it came from.
    field: bytes | None  # in the hash of claims or of parked jobs
    message: bytes | None  # of a job in flight, which in a list has no other address
    in_chord: bool = False


class Reading:
    def __init__(
        self, space: Namespace, selection: Selection, *, details: bool, asks_workers: bool
    ) -> None:
        self._space, self._server, self._now = space, space.server, space.server.now()
        self._selection, self._details, self._asks_workers = selection, details, asks_workers
        # By key: how many messages were read, and their bytes.
        self._counts: Counter[bytes] = Counter()
        self._weights: Counter[bytes] = Counter()
        # What the read has met, once it has ended.
        self.answers = Answers()
        self.saw_sealed = False  # a body that could hide other tasks' names

    def jobs(self) -> Iterator[Job]:
        states = self._selection.states
        in_flight = self._in_flight() if states - PARKED else ()
        parked = self._parked() if states & {*PARKED, State.BLOCKED} else ()
        return self._once_each(chain(in_flight, parked))

    def missed(self) -> list[Job]:
        """After `jobs`: those that were on the move, from quick looks at where a move lands."""
        share = BATCH_BYTES // (len(self._counts) or 1)

        def depth(key: bytes) -> int:
            return min(_NEWEST, share * (self._counts[key] or 1) // (self._weights[key] or 1))

        lists = [key for key in self._space.bound_lists if depth(key)]
        hashes = [key for key in self._space.unacked if depth(key)]
        commands: list[Command] = [("LRANGE", key, 0, depth(key) - 1) for key in lists]
        commands += [("HRANDFIELD", key, depth(key), "WITHVALUES") for key in hashes]
        for _ in range(min(_QUICK_LOOKS, 1 + _QUICK_COMMANDS // (len(commands) or 1))):
            replies = self._server.pipeline(commands)
            found = chain(
                *map(self._queued, lists, replies),
                *map(self._claimed, hashes, map(pairs, replies[len(lists) :])),
            )
            if jobs := [job for job in self._once_each(found) if job.wire_name]:
                return jobs
            time.sleep(0.002)
        return []

    def _once_each(self, found: Found) -> Iterator[Job]:
        """The wanted jobs. A list shifts as it is read, and a job may be met again as a claim."""
        names, ids = self._selection.names, self._selection.ids
        seen: IdTally | Recent[str] = IdTally() if self._details else Recent()
        batch: dict[str, Job] = {}
        weight = 0
        for identity, job in found:
            if (names and job.wire_name and job.wire_name not in names) or (
                ids and job.id not in ids
            ):
                continue
            if job.state in self._selection.states:
                batch[identity] = job
                weight += job.size
            if len(batch) == BATCH or weight >= BATCH_BYTES:
                yield from map(batch.__getitem__, seen.fresh(list(batch)))
                batch, weight = {}, 0
        yield from map(batch.__getitem__, seen.fresh(list(batch)))

    def _in_flight(self) -> Found:
        for lists in walks.lists(self._server, self._space.lists(), popped_left=False):
            for key, entries in lists.items():
                self._counts[key] += len(entries)
                self._weights[key] += sum(map(len, entries))
                yield from self._queued(key, entries)
        for hashes in walks.hashes(self._server, self._space.unacked):
            for key, claims in hashes.items():
                self._counts[key] += len(claims)
                self._weights[key] += sum(map(len, claims.values()))
                yield from self._claimed(key, claims)
        if self._asks_workers:
            self.answers = ask_workers(self._space)
            yield from self._running(self.answers.running)

    def _queued(self, key: bytes, entries: Sequence[bytes] | None) -> Found:
        queue = self._space.queue_of(key)
        for raw in entries or ():
            message = read_message(raw)
            job = self._job(message, queue, State.READY, "queued")
            if self._details:
                job.native = Place(key, None, raw)
            yield from self._with_steps(message, job)

    def _claimed(self, key: bytes, claims: Mapping[bytes, bytes]) -> Found:
        times = {}
        if self._details and claims:
            scores = self._server.call("ZMSCORE", self._space.unacked_index, *claims)
            times = dict(zip(claims, scores or (), strict=False))
        for tag, raw in claims.items():
            message = read_message(raw, is_claimed=True)
            job = self._job(message, self._routed_queue(message), State.RUNNING, "unacked")
            if self._details:
                job.native = Place(key, tag, raw)
                since = from_milliseconds(1000 * float(times[tag])) if times.get(tag) else None
                if since and job.state is State.RUNNING:
                    waited = self._now - max(since, job.due_at or since)
                    job.stalled = waited > self._space.settings.visibility_timeout
            yield from self._with_steps(message, job)

    def _running(self, tasks: list[dict[str, Any]]) -> Found:
        for task in tasks:
            if isinstance(envelope := task.get("envelope"), str):
                message = read_message(raw := envelope.encode(errors="surrogatepass"))
                job = self._job(message, self._routed_queue(message), State.RUNNING, "active")
                job.native = Place(None, None, raw)
                yield from self._with_steps(message, job)
            elif task.get("acknowledged"):  # or else it is among the claimed messages
                job_id, name = valid_unicode(task.get("id")), valid_unicode(task.get("type"))
                yield job_id, Job(job_id, name, None, None, State.RUNNING, "active")

    def _parked(self) -> Found:
        for field, record in self._parked_records():
            parking, raw = read_parked(record)
            message = read_message(raw)
            source = parking.native.get("list") if parking else None
            key = self._space.prefix + source.encode() if type(source) is str else None
            queue = None if key is None else self._space.queue_of(key)
            job = self._job(message, queue, State.FAILED, "parked")
            job.id, job.state = text(field), parking.state if parking else State.FAILED
            if self._details:
                job.native = Place(key, field, None, bool(message.links.get("chord")))
                job.token = fingerprint(record)
                job.attempts = message.retries + (job.state is State.DEAD)
                if parking:
                    parking.explain(job)
                    job.expires_at = expiry(parking)
                deadline = message.fields.get("expires")
                if key is None or not message.is_envelope:
                    job.obstacle = Skip.CORRUPT
                elif deadline and (read_time(deadline) or self._now) < self._now:
                    job.obstacle = Skip.EXPIRED
            yield from self._with_steps(message, job)

    def _parked_records(self) -> Iterator[tuple[bytes, bytes]]:
        key, wanted = self._space.parked, self._selection
        if not wanted.ids or State.BLOCKED in wanted.states:
            for pages in walks.hashes(self._server, [key]):
                yield from pages[key].items()
            return
        unread, size = [valid_unicode(each).encode() for each in wanted.ids], 1
        while fields := unread[-size:]:
            del unread[-size:]
            records = self._server.call("HMGET", key, *fields) or ()
            found = [each for each in zip(fields, records, strict=False) if each[1] is not None]
            yield from found
            size = fitting(len(fields), sum(len(record) for _, record in found), BATCH)

    def _routed_queue(self, message: Message) -> str | None:
        delivery = mapping(message.properties.get("delivery_info"))
        exchange = valid_unicode(delivery.get("exchange") or "")
        key = valid_unicode(delivery.get("routing_key"))
        if bound := self._space.routes.get((exchange, key)):
            return bound
        return key if delivery.get("routing_key") and not exchange else None

    def _job(self, message: Message, queue: str | None, state: State, native: str) -> Job:
        """`state` is that of a message that is due."""
        job = Job(
            message.id,
            message.name,
            message.version,
            queue,
            state,
            native,
            message.body,
            message.size,
        )
        if (eta := message.fields.get("eta")) and (due := read_time(eta)):
            if due > self._now:
                job.state = State.RETRYING if message.retries else State.SCHEDULED
            if due > self._now or REQUEUED_AS not in message.properties:
                job.due_at = due
        if self._details:
            job.attempts, job.token = message.retries, message.identity
            if type(enqueued := message.properties.get(ENQUEUED_AT)) is float:
                job.enqueued_at = from_milliseconds(1000 * enqueued)
        return job

    def _with_steps(self, message: Message, host: Job) -> Found:
        # The guard parks a second job with the same id under a longer one.
        yield message.identity if host.id == message.id else host.id, host
        body = message.body
        if isinstance(body, Unreadable) and body.verdict is Verdict.UNCHECKED:
            self.saw_sealed = True
            if SIGNATURE_MARK.encode() in (body.raw or b""):
                job = Job(f"{host.id}#", None, None, None, State.BLOCKED, "step", _HIDDEN_STEPS)
                job.host_state = host.state
                yield job.id, job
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
            job.size = host.size  # any of which may be its arguments
            yield f"{job_id} {job.wire_name}", job
