"""Scans Celery's lists, claims, workers and parked jobs, in the order that jobs move.

A message is claimed by a pop and then a write, and is in neither place between them. So a scan can
miss it, and only several in a row prove anything.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cache, cached_property, lru_cache
from itertools import chain, compress, zip_longest
from typing import Any, NamedTuple

from jobctl.backends.redis import Command, Recent, paging, pairs, text
from jobctl.backends.redis.list_paging import read_lists
from jobctl.common.batches import BATCH, BATCH_BYTES, next_batch_size
from jobctl.common.disk_collections import IdCounter
from jobctl.formats.guard_records import FailureRecord, from_milliseconds
from jobctl.formats.unicode import valid_unicode
from jobctl.model import (
    PARKED,
    Call,
    Job,
    Selection,
    SkipReason,
    State,
    Unreadable,
    Verdict,
    Worker,
    WorkerState,
)
from jobctl.systems.celery.canvas import SIGNATURE_MARK, CanvasStep, errbacks, mapping
from jobctl.systems.celery.dead_letters import (
    ENQUEUED_AT,
    REQUEUED_AS,
    expiry,
    fingerprint,
    read_parked,
)
from jobctl.systems.celery.inflight_records import ClaimMark, InflightRecord, TaskSummary
from jobctl.systems.celery.job_format import Message, read_message, read_time
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.remote_control import ABOUT_TASKS, Answers, ask
from jobctl.systems.celery.workers import WorkerSnapshot

_SAMPLE_ROUNDS, _SAMPLE_COMMANDS, _NEWEST = 10, 20_000, 100
_CACHED_QUEUES = 4096
_ANSWER_LAG = timedelta(seconds=2)  # a claim has its worker's time, and a question the store's
_HIDDEN_STEPS = Unreadable(Verdict.UNCHECKED, "a message that cannot be opened names other tasks")

# Jobs, each after its identity, which stays the same as it moves between keys.
FoundJobs = Iterator[tuple[str, Job]]


class JobLocation(NamedTuple):
    """Where a job's message is stored. It is the `native` of a Celery job."""

    key: bytes | None  # its list or hash of claims. For a parked job, the list that it came from.
    field: bytes  # in the hash of claims or of parked jobs
    message: bytes | None  # of a job in flight, which in a list has no other address
    in_chord: bool = False
    position: float | None = None  # its index in a list as it was read, or the time of its claim
    list_key: bytes | None = None  # where a job in flight waits, or did
    is_redelivered: bool = False  # so an earlier worker may still have a copy
    followed_as: str = ""  # its field in the hash of unfinished requeued jobs


class StepHost(NamedTuple):
    """The job whose message holds a step. It is the `native` of that step."""

    id: str
    wire_name: str | None
    state: State


_NOT_STORED = JobLocation(None, b"", None)


def location_of(job: Job) -> JobLocation:
    """Return where a scanned job is stored. It is empty for a job with no entry of its own."""
    return job.native if isinstance(job.native, JobLocation) else _NOT_STORED


class Scan:
    """One pass over the store, for the jobs of one selection."""

    def __init__(
        self, space: Namespace, workers: WorkerSnapshot, selection: Selection, *, details: bool
    ) -> None:
        self._space, self._server, self._now = space, space.server, space.server.now()
        self._workers, self._selection, self._details = workers, selection, details
        self._serializers = space.app_config.serializers
        # The app's own serializers outrank what its workers have published about theirs.
        trusts_workers = workers.guarded and not self._serializers
        self._decode_obstacle = cache(workers.decode_obstacle) if trusts_workers else None
        # By key: how many messages were read, and their bytes.
        self._counts: Counter[bytes] = Counter()
        self._sizes: Counter[bytes] = Counter()
        # What workers without a record say that they have, less what is then found as a claim.
        self._reported: dict[str, tuple[str, str, dict[str, Any]]] = {}
        self._answers: Answers | None = None
        self._rate_limited: set[str] = set()
        # Many messages share these answers.
        self._queue_named = lru_cache(_CACHED_QUEUES)(self._queue_of_list)
        self._queue_routed_to = lru_cache(_CACHED_QUEUES)(self._find_route)
        # What the read has met, once it has ended.
        self.all_workers_accounted_for = True
        self.tasks_with_unknown_steps = (
            0  # tasks that are only in a worker, which does not report their later steps
        )
        self.saw_job = False
        self.saw_unopened_body = False  # a body that could hide other tasks' names

    def jobs(self) -> Iterator[Job]:
        """Return an iterator over the selected jobs."""
        states = self._selection.states
        in_flight = self._in_flight() if states - PARKED else ()
        parked = [self._parked()] if states & {*PARKED, State.BLOCKED} else ()
        return self._without_repeats(chain.from_iterable(chain(in_flight, parked)))

    def missed(self) -> list[Job]:
        """Return jobs that moved during `jobs`, by sampling the keys that a job moves to."""
        share = BATCH_BYTES // (len(self._counts) or 1)

        def depth(key: bytes) -> int:
            return min(_NEWEST, share * (self._counts[key] or 1) // (self._sizes[key] or 1))

        lists = [key for key in self._space.bound_lists if depth(key)]
        hashes = [key for key in self._space.unacked if depth(key)]
        holders = [key for key in self._holders if depth(key)]
        commands: list[Command] = [("LRANGE", key, 0, depth(key) - 1) for key in lists]
        commands += [("HRANDFIELD", key, depth(key), "WITHVALUES") for key in hashes]
        commands += [("HRANDFIELD", key, depth(key), "WITHVALUES") for key in holders]
        for _ in range(min(_SAMPLE_ROUNDS, 1 + _SAMPLE_COMMANDS // (len(commands) or 1))):
            replies = iter(self._server.pipeline(commands))
            found = chain(
                *[self._queued(key, next(replies)) for key in lists],
                *[self._claimed(key, pairs(next(replies))) for key in hashes],
                self._held({key: pairs(next(replies)) for key in holders}, is_thorough=True),
            )
            if jobs := [job for job in self._without_repeats(found) if job.wire_name]:
                return jobs
            time.sleep(0.002)
        return []

    def _without_repeats(self, found: FoundJobs) -> Iterator[Job]:
        """Drop repeats. A list shifts as it is read, and a job may be met again as a claim."""
        seen: IdCounter | Recent[str] = IdCounter() if self._details else Recent()
        return chain.from_iterable(
            map(batch.__getitem__, seen.fresh(list(batch))) for batch in self._wanted(found)
        )

    def _wanted(self, found: FoundJobs) -> Iterator[dict[str, Job]]:
        """Yield the selected jobs by identity, in batches that are bounded in jobs and bytes."""
        names, ids, states = self._selection.names, self._selection.ids, self._selection.states
        batch: dict[str, Job] = {}
        size = 0
        for identity, job in found:
            self.saw_job = True
            if names and job.wire_name and job.wire_name not in names:
                continue
            if job.state in states and (not ids or job.id in ids):
                batch[identity] = job
                size += job.size
                if size >= BATCH_BYTES or len(batch) == BATCH:
                    yield batch
                    batch, size = {}, 0
        yield batch

    def _in_flight(self) -> Iterator[FoundJobs]:
        """Yield the jobs of each page. One page must be used up before the next is asked for."""
        for key, entries in read_lists(self._server, self._space.lists()):
            yield self._queued(key, entries, self._counts[key])
            self._count_page(key, entries)
        if self._workers.asks:
            self._answers = answers = ask(self._space, ABOUT_TASKS)
            self._reported, self._rate_limited = answers.tasks(), answers.rate_limited()
            self.all_workers_accounted_for = self._workers.all_workers_accounted_for(answers)
        for hashes in paging.hashes(self._server, self._space.unacked):
            for key, claims in hashes.items():
                self._count_page(key, claims.values())
                yield self._claimed(key, claims)
        for hashes in paging.hashes(self._server, self._holders):
            for key, records in hashes.items():
                self._count_page(key, records.values())
            yield self._held(hashes)
        yield self._only_reported()

    def _count_page(self, key: bytes, entries: Collection[bytes]) -> None:
        """Add a page to the count and the size of what was read from its key."""
        self._counts[key] += len(entries)
        self._sizes[key] += sum(map(len, entries))

    @cached_property
    def _holders(self) -> dict[bytes, Worker]:
        """The guarded workers, by the key of the hash of their jobs."""
        return {self._space.held(each.id): each for each in self._workers.guarded.values()}

    def _is_irrelevant(self, message: Message, queue: str | None) -> bool:
        """Return whether other names are asked for, and the message can hold none of them."""
        names = self._selection.names
        if not names or not message.name or message.name in names:
            return False
        self.saw_job = True
        if self._decode_obstacle and self._decode_obstacle(queue, message.content_type):
            return False  # the workers may read other tasks' names in it
        return not _may_hold_steps(message)

    def _queued(self, key: bytes, entries: Sequence[bytes] | None, first: int = 0) -> FoundJobs:
        """Yield the jobs in a page of a list, which starts at the index `first`."""
        queue, has_names = self._space.queue_of(key), bool(self._selection.names)
        for index, raw in enumerate(entries or (), first):
            message = read_message(raw, self._serializers)
            if has_names and self._is_irrelevant(message, queue):
                continue
            job = self._job(message, queue, State.READY, "queued")
            if self._details:
                job.native = _location(message, key, b"", raw, index, key)
            yield message.identity, job
            if _may_hold_steps(message):
                yield from self._steps(message, job)

    def _claimed(self, key: bytes, claims: Mapping[bytes, bytes]) -> FoundJobs:
        """Yield the jobs in a page of Kombu's hash of unacknowledged messages."""
        scores = claims and self._server.call("ZMSCORE", self._space.unacked_index, *claims)
        for (tag, raw), score in zip_longest(claims.items(), scores or ()):
            message = read_message(raw, self._serializers, is_claimed=True)
            reported = self._reported.pop(message.id, None)
            claimed_at = float(score) if score else None
            mark = message.holder_at(claimed_at) if message.mark else None
            queue = self._queue_named(mark.list_key) if mark else None
            queue = queue or self._routed_queue(message)
            if self._is_irrelevant(message, queue):
                continue
            job = self._job(message, queue, State.RUNNING, "unacked")
            self._find_holder(job, mark, reported[0] if reported else None, claimed_at)
            if self._details:
                job.native = _location(
                    message, key, tag, raw, claimed_at, self._source(message, mark)
                )
            yield message.identity, job
            if _may_hold_steps(message):
                yield from self._steps(message, job)

    def _find_holder(
        self, job: Job, mark: ClaimMark | None, reported_by: str | None, claimed_at: float | None
    ) -> None:
        """Fill in who has a claimed job, and whether it is stalled."""
        job.holder = mark.worker if mark else reported_by
        if mark and mark.worker in self._workers.guarded:
            _held_by(job, self._workers.guarded[mark.worker])
        elif reported_by is None:
            job.stalled = self._is_abandoned(job, claimed_at)

    def _is_abandoned(self, job: Job, claimed_at: float | None) -> bool | None:
        """Return whether a claim that no known worker holds is stalled, or None if unsure."""
        if not (since := from_milliseconds(claimed_at and 1000 * claimed_at)):
            return None
        answers, all_replied = self._answers, self.all_workers_accounted_for
        if answers and all_replied and job.wire_name not in self._rate_limited:
            return since < answers.asked_at - _ANSWER_LAG
        waited = self._now - max(since, job.due_at or since)
        return waited > self._space.settings.visibility_timeout or None

    def _held(
        self, pages: Mapping[bytes, Mapping[bytes, bytes]], *, is_thorough: bool = False
    ) -> FoundJobs:
        """Yield the jobs that guarded workers have recorded as in their memory.

        Unless `is_thorough`, leave out those with a claim, which `_claimed` has yielded.
        """
        entries = [
            (self._holders[key], field, InflightRecord.load(stored))
            for key, page in pages.items()
            for field, stored in page.items()
        ]
        if entries and not is_thorough:
            tags = [held.tag if held else "" for *_, held in entries]
            claims = self._server.call("ZMSCORE", self._space.unacked_index, *tags)
            entries = [each for each, claim in zip_longest(entries, claims or ()) if not claim]
        taken_over = self._taken_over([(worker, field) for worker, field, _ in entries])
        for worker, field, held in entries:
            if (worker.id, field) in taken_over and self._workers.are_silent_gone:
                continue
            job_id, name, version, key = held.job if held else (text(field), None, None, None)
            queue = key and self._queue_named(key)
            job = Job(job_id, name, version, queue, State.RUNNING, "active", token=text(field))
            _held_by(job, worker)
            job.native = JobLocation(None, field, None)
            yield text(field), job
            if held:
                yield from (_step(each, job) for each in held.steps)

    def _taken_over(self, jobs: Sequence[tuple[Worker, bytes]]) -> set[tuple[str, bytes]]:
        """Return the worker id and field of each job that was withdrawn from a silent worker.

        Another worker has these now, but their silent holder may still be running them.
        """
        silent = [(each.id, field) for each, field in jobs if each.state is WorkerState.SILENT]
        reads = [("SISMEMBER", self._space.withdrawn(owner), field) for owner, field in silent]
        return set(compress(silent, self._server.pipeline(reads)))

    def _only_reported(self) -> FoundJobs:
        """Yield the tasks that unguarded workers reported and that have no claim."""
        for job_id, (node, question, task) in self._reported.items():
            # The guard of jobctl 0.1.0 adds the message of a running task.
            if isinstance(envelope := task.get("envelope"), str):
                raw = envelope.encode(errors="surrogatepass")
                message = read_message(raw, self._serializers)
                job = self._job(message, self._routed_queue(message), State.RUNNING, question)
                job.native, job.holder = JobLocation(None, b"", raw), node
                yield message.identity, job
                yield from self._steps(message, job)
            else:
                self.tasks_with_unknown_steps += 1
                name = valid_unicode(task.get("type"))
                yield job_id, Job(job_id, name, None, None, State.RUNNING, question, holder=node)

    def _parked(self) -> FoundJobs:
        """Yield the jobs that the guard has quarantined or dead-lettered."""
        for field, record in self._parked_records():
            failure, raw = read_parked(record)
            message = read_message(raw, self._serializers)
            source = failure.native.get("list") if failure else None
            key = self._space.prefix + source.encode() if type(source) is str else None
            queue = None if key is None else self._space.queue_of(key)
            if self._is_irrelevant(message, queue):
                continue
            job = self._job(message, queue, State.FAILED, "parked")
            job.id, job.state = text(field), failure.state if failure else State.FAILED
            if self._details:
                self._add_parked_details(job, message, failure, key)
                job.native = JobLocation(key, field, None, message.in_chord)
                job.token = fingerprint(record)
            # The guard parks a second job with the same id under a longer one.
            yield message.identity if job.id == message.id else job.id, job
            if _may_hold_steps(message):
                yield from self._steps(message, job)

    def _add_parked_details(
        self, job: Job, message: Message, failure: FailureRecord | None, key: bytes | None
    ) -> None:
        """Fill in why a job is parked, and what would stop its requeue to the list `key`."""
        job.attempts = message.retries + 1 if job.state is State.DEAD else message.retries
        if failure:
            failure.explain(job)
            job.expires_at = expiry(failure)
        deadline = message.fields.get("expires")
        if key is None or not message.is_envelope:
            job.obstacle = SkipReason.CORRUPT
        elif deadline and (read_time(deadline) or self._now) < self._now:
            job.obstacle = SkipReason.EXPIRED

    def _parked_records(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the id and record of each parked job, or only of the selected ids."""
        key, wanted = self._space.parked, self._selection
        if not wanted.ids or State.BLOCKED in wanted.states:
            for pages in paging.hashes(self._server, [key]):
                yield from pages[key].items()
            return
        unread, size = [valid_unicode(each).encode() for each in wanted.ids], 1
        while fields := unread[-size:]:
            del unread[-size:]
            records = self._server.call("HMGET", key, *fields) or ()
            found = [each for each in zip(fields, records, strict=False) if each[1] is not None]
            yield from found
            size = next_batch_size(len(fields), sum(len(record) for _, record in found), BATCH)

    def _source(self, message: Message, mark: ClaimMark | None) -> bytes | None:
        """Return the key of the list that a claimed message came from, if that is known."""
        if mark:
            return self._space.prefix + mark.list_key.encode()
        queue = self._routed_queue(message)
        return self._space.list_for(queue, message.properties.get("priority")) if queue else None

    def _queue_of_list(self, list_key: str) -> str:
        return self._space.queue_of(self._space.prefix + list_key.encode())

    def _routed_queue(self, message: Message) -> str | None:
        """Return the queue that the message's exchange and routing key lead to."""
        delivery = mapping(message.properties.get("delivery_info"))
        exchange, key = delivery.get("exchange") or "", delivery.get("routing_key") or ""
        return self._queue_routed_to(str(exchange), str(key))

    def _find_route(self, exchange: str, key: str) -> str | None:
        exchange, key = valid_unicode(exchange), valid_unicode(key)
        if bound := self._space.routes.get((exchange, key)):
            return bound
        return key if key and not exchange else None

    def _job(self, message: Message, queue: str | None, state: State, native: str) -> Job:
        """Build the Job for a message. It has `state` unless its ETA is still to come."""
        if self._decode_obstacle and (
            decode_obstacle := self._decode_obstacle(queue, message.content_type)
        ):
            message.body = decode_obstacle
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

    def _steps(self, message: Message, host: Job) -> FoundJobs:
        """Yield the tasks that a message names besides its own."""
        body = message.body
        if isinstance(body, Unreadable) and body.verdict is Verdict.UNCHECKED:
            self.saw_unopened_body = True
            if SIGNATURE_MARK.encode() in (body.raw or b""):
                job = Job(f"{host.id}#", None, None, None, State.BLOCKED, "step", _HIDDEN_STEPS)
                job.host_state = host.state
                yield job.id, job
        if not (message.has_signatures or any(message.links.values())):
            return
        for number, step in enumerate(message.steps(), 1):
            identity, job = _step(step.named(host.id, number), host)
            call = step.own_call
            call.has_opaque = isinstance(body, Call) and body.has_opaque
            job.body = None if step.gets == "unknown" else call
            job.size = host.size  # any of which may be its arguments
            if host.state in PARKED and step.gets != "unknown" and not _is_errback(step, message):
                job.stuck = f"It follows job {host.id}, which is {host.state}."
            yield identity, job


def _is_errback(step: CanvasStep, message: Message) -> bool:
    """Return whether a step runs only if the message's task fails."""
    return any(each.signature is step.signature for each in errbacks(message.links))


def _may_hold_steps(message: Message) -> bool:
    """Return False for the usual message, which is readable and names no other task."""
    return message.has_signatures or type(message.body) is not Call or any(message.links.values())


def _location(
    message: Message,
    key: bytes,
    field: bytes,
    raw: bytes,
    position: float | None,
    list_key: bytes | None,
) -> JobLocation:
    is_again = bool(mapping(message.properties.get("delivery_info")).get("redelivered"))
    followed_as = valid_unicode(message.properties.get(REQUEUED_AS, ""))
    return JobLocation(key, field, raw, message.in_chord, position, list_key, is_again, followed_as)


def _step(step: TaskSummary, host: Job) -> tuple[str, Job]:
    """Return the identity and the blocked Job of a step that waits for `host`."""
    job = Job(*step, State.BLOCKED, "step", host_state=host.state)
    job.native = StepHost(host.id, host.wire_name, host.state)
    return f"{step.id} {step.name}", job


def _held_by(job: Job, worker: Worker) -> None:
    """Set the job's holder, and mark the job stalled if that worker is silent."""
    job.holder, job.stalled = worker.id, worker.state is WorkerState.SILENT
    job.silent_since = worker.seen_at if job.stalled else None
