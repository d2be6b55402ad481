"""Admits, postpones or quarantines each message, in the worker's main process.

This happens while the message is still claimed. Celery's own signals come too late: `task_unknown`
fires after the message has been dropped.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from select import select
from socket import MSG_PEEK
from typing import Any, NamedTuple

import redis
from celery.app.task import Context, Task
from kombu.exceptions import ContentDisallowed

from jobctl.formats.guard_records import FailureRecord
from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.formats.unicode import valid_unicode
from jobctl.guards import recording_failures
from jobctl.guards.admission import CORRUPT, NO_HANDLER, Refusal, corrupt_because, log, version_in
from jobctl.model import Call, State, Verdict
from jobctl.registry.failures import Undecodable
from jobctl.systems.celery.canvas import (
    SIGNATURE_MARK,
    CanvasStep,
    errbacks,
    linked_steps,
    mapping,
    passed_steps,
)
from jobctl.systems.celery.dead_letters import ENQUEUED_AT, REQUEUED_AS, made_up_id
from jobctl.systems.celery.guard.app_guard import ARRIVED, STORED_CALL, AppGuard, StoredCall
from jobctl.systems.celery.guard.broker_commands import MOST_LOST_RUNS, PoppedMessage
from jobctl.systems.celery.guard.dead_letters import NEARLY_FULL, TRY_AGAIN_IN, DeadLetters
from jobctl.systems.celery.guard.inflight_tracker import InflightJob, free_prefetch_slot
from jobctl.systems.celery.guard.request_hooks import Admission
from jobctl.systems.celery.inflight_records import InflightRecord, TaskSummary

_NOT_ACCEPTED = Refusal(Verdict.UNDECODABLE, "accept_content does not allow the content type")
_INVALID = Refusal(Verdict.UNDECODABLE, "the message has an invalid ETA, expiry or body")
_CRASH_LOOP = f"WorkerLostError: the task lost its process on each of {MOST_LOST_RUNS} runs"
_LONGEST_POP = 2.0  # seconds. Kombu waits for one, unless it has a polling_interval
_NO_ENTRY = (b"*-1", b"_")  # the reply to a pop that has timed out, in RESP2 and RESP3
_SIGNATURE_MARK = SIGNATURE_MARK.encode()


class _Contents(NamedTuple):
    """A message in either protocol, as far as it can be read."""

    fields: dict[str, Any]  # its name, id and retries
    call: Call | Refusal
    links: Any = None

    @property
    def name(self) -> str | None:
        return name if isinstance(name := self.fields.get("task"), str) else None


def _parse_message(message: Any) -> _Contents:
    """Parse a message of either protocol. If it cannot be decoded, its `call` is a Refusal."""
    fields = dict(mapping(message.headers))
    try:
        payload = message.payload
        if isinstance(payload, dict):  # protocol 1
            fields = {**payload, **message.headers}
            payload = (payload.get("args", ()), payload.get("kwargs", {}), payload)
        args, kwargs, links = payload
    except ContentDisallowed:
        return _Contents(fields, _NOT_ACCEPTED)
    except Exception as error:
        return _Contents(fields, corrupt_because(error))
    is_call = isinstance(args, list | tuple) and isinstance(kwargs, dict)
    if is_call and fields.get("id") and isinstance(links or {}, dict):
        return _Contents(fields, Call(args, kwargs), links)
    return _Contents(fields, CORRUPT)


def _version(message: Any, contents: _Contents) -> int | None:
    """Return the message's payload version, or None if it cannot be read."""
    stamp = mapping(message.headers).get(VERSION_HEADER)
    if isinstance(contents.call, Call):
        return version_in(contents.call, stamp)
    return version_of(None, header=stamp) if stamp else None


def _steps(message: Any, contents: _Contents) -> tuple[list[CanvasStep], list[CanvasStep]]:
    """Return the canvas steps that are linked to the job, and those among its arguments."""
    links, call = contents.links or {}, contents.call
    linked = list(linked_steps(links)) if any(links.values()) else []
    if isinstance(call, Call) and message.body.find(_SIGNATURE_MARK) >= 0:
        return linked, list(passed_steps([call.args, call.kwargs]))
    return linked, []


def _describe_job(
    message: Any, contents: _Contents, list_key: str | None, job_id: object
) -> InflightRecord:
    """Describe a job and the steps behind it, for the worker's record."""
    name = contents.name and valid_unicode(contents.name)
    job = TaskSummary(valid_unicode(job_id), name, _version(message, contents), list_key)
    linked, passed = _steps(message, contents)
    steps = [step.named(job.id, at) for at, step in enumerate([*linked, *passed], 1)]
    return InflightRecord(valid_unicode(message.delivery_tag), job, steps)


def _job_id(message: Any, contents: _Contents) -> object:
    return contents.fields.get("id") or message.properties.get("correlation_id")


def _inflight_job(message: Any) -> InflightJob | None:
    return getattr(message, "jobctl_inflight", None)


class Receiver:
    """Handles the messages of one connection to the broker, before Celery does."""

    def __init__(
        self,
        guard: AppGuard,
        dead_letters: DeadLetters,
        consumer: Any,
        create_handler: Callable[[], Any],
    ) -> None:
        self._guard, self._dead_letters, self._consumer = guard, dead_letters, consumer
        self._broker, self._stats = dead_letters.broker, dead_letters.broker.stats
        self._tracker, self._pops = dead_letters.tracker, 0
        self._unread = (-1, 0.0)  # the number of the pending pop, and when it was first seen
        # The list and the bytes of the entry that is being delivered. A broadcast has none, and
        # so is never parked: it could not be put back.
        self._popped: tuple[bytes, bytes] | None = None
        self._tasks = tasks = consumer.task_consumer
        self._channel, self._is_stopping = tasks.channel, False
        self._patch_error_handlers()
        self._celery_handler = create_handler()
        self._patch_pops(tasks.channel)
        self._patch_claims(tasks.channel.qos)
        self._patch_acknowledgements(tasks.channel.qos)
        self._tracker.connected(tasks.channel)
        self._stats.announce()

    def queues(self) -> list[str]:
        return [queue.name for queue in self._tasks.queues]

    def connection_state(self) -> dict[str, Any]:
        """Return the connection's `port` and `is_blocked`, for the worker's heartbeat.

        `port` tells this connection from other workers'. `is_blocked` says that the worker has been
        sent a job and, busy with another, has not read it.
        """
        channel, now, port, is_blocked = self._channel, time.monotonic(), None, False
        if not channel._in_poll or self._unread[0] != self._pops:
            self._unread = (self._pops if channel._in_poll else -1, now)
        with suppress(AttributeError, OSError, IndexError, ValueError):
            socket = channel.client.connection._sock
            port = socket.getsockname()[1]
            is_blocked = now - self._unread[1] > _LONGEST_POP and bool(
                select([socket], [], [], 0)[0]
            )
            is_blocked = is_blocked and not socket.recv(3, MSG_PEEK).startswith(_NO_ENTRY)
        return {"port": port, "is_blocked": is_blocked}

    def stop(self) -> None:
        """Stop consuming, and give back what the last pop brings.

        Kombu does that only once every task has ended.
        """
        channel, self._is_stopping = self._channel, True
        with suppress(Exception):
            self._tasks.cancel()
            if channel._in_poll and channel.client.connection.can_read(_LONGEST_POP):
                channel._brpop_read()

    def _patch_error_handlers(self) -> None:
        """Patch `on_decode_error` and `on_invalid_task`, to quarantine what Celery would drop."""
        self._original_decode_error = self._tasks.on_decode_error
        self._tasks.on_decode_error = self._on_corrupt
        self._consumer.on_invalid_task = self._on_invalid

    def _patch_claims(self, qos: Any) -> None:
        """Patch `qos.append`, so that the write that claims a message also records its holder."""
        original = qos.append

        def append(message: Any, tag: Any) -> None:
            inflight = None
            if self._popped and not self._is_stopping:
                try:
                    inflight = message.jobctl_inflight = self._claim(message, self._popped)
                except Exception as error:  # `on_message` then records it without the claim
                    log.warning("A job's holder was not recorded: %s.", type(error).__name__)
            if not (inflight and inflight.claimed_at):
                original(message, tag)

        qos.append = append

    def _patch_acknowledgements(self, qos: Any) -> None:
        """Patch `qos.ack`, so that pending writes share the acknowledgement's round trip."""
        original = qos.ack

        def ack(tag: Any) -> None:
            with suppress(Exception):  # Kombu then sends it, and reports an error of its own
                if self._tracker.acknowledge(qos, tag):
                    return
            original(tag)

        qos.ack = ack

    def _claim(self, message: Any, popped: tuple[bytes, bytes]) -> InflightJob:
        """Claim a popped message, and record it as held by this worker."""
        message.accept = self._tasks.accept  # which Kombu sets only afterwards
        contents, (list_key, raw) = _parse_message(message), popped
        job_id = _job_id(message, contents) or made_up_id(raw)
        held = _describe_job(message, contents, list_key.decode(), job_id)
        has_eta = bool(contents.fields.get("eta"))
        return self._tracker.claim(message, list_key, held, has_eta=has_eta)

    def _record(self, message: Any, contents: _Contents) -> None:
        """Record a job that the guard did not claim, such as a broadcast."""
        # Nothing shows when an untracked job ends, so this failure is never settled.
        with recording_failures.on_failure("unrecorded job", "a job that it took"):
            tag = valid_unicode(message.delivery_tag)
            job_id = _job_id(message, contents) or tag
            try:
                held = _describe_job(message, contents, None, job_id)
            except Exception:
                held = InflightRecord(
                    tag, TaskSummary(valid_unicode(job_id), None, None, None), []
                )  # any name
            message.jobctl_inflight = self._tracker.record(message, held)

    def _release(self, message: Any) -> None:
        """Free a message's prefetch slot, and remove it from the worker's record."""
        free_prefetch_slot(message)
        if inflight := _inflight_job(message):
            self._tracker.release(inflight)

    def _patch_pops(self, channel: Any) -> None:
        """Patch the reading of BRPOP, to keep each entry's bytes and park one that is corrupt."""
        parse, read = channel.client.parse_response, channel.handlers["BRPOP"]

        def parse_response(connection: Any, command: str, **options: Any) -> Any:
            reply = parse(connection, command, **options)
            if command == "BRPOP":
                self._popped, self._pops = reply or None, self._pops + 1
            return reply

        def read_entry() -> Any:
            try:
                return read()
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                if self._popped is None:
                    raise
                list_key, raw = self._popped
                return self._park_entry(PoppedMessage(list_key, raw, made_up_id(raw)))
            finally:
                self._popped = None

        channel.client.parse_response, channel.handlers["BRPOP"] = parse_response, read_entry

    def _park_entry(self, entry: PoppedMessage) -> None:
        """Quarantine an entry that Kombu cannot parse. Unclaimed, it exists only here."""
        if self._stats.is_nearly_full():
            return self._dead_letters.count_as_lost(entry, NEARLY_FULL)
        try:
            self._dead_letters.park(entry, CORRUPT.failure_record())
        except redis.RedisError as error:
            log.error("A corrupt entry could not be parked, and stays in its queue: %r", error)
            self._broker.put_back(entry)
            time.sleep(0.1)  # or the worker would spin on it
        return None

    def _take_popped(self, message: Any, name: str | None) -> PoppedMessage | None:
        """Return the entry that this message came from, once. A broadcast has none."""
        popped, self._popped = self._popped, None
        if popped is None:
            return None
        (list_key, raw), properties = popped, message.properties
        job_id = mapping(message.headers).get("id") or properties.get("correlation_id")
        tag, followed_as = str(message.delivery_tag), str(properties.get(REQUEUED_AS, ""))
        return PoppedMessage(list_key, raw, str(job_id or made_up_id(raw)), name, tag, followed_as)

    def _on_corrupt(self, message: Any, error: Exception) -> None:
        """Quarantine a message whose body cannot be decoded, or else leave it to Celery."""
        delivery = self._take_popped(message, _parse_message(message).name)
        refusal = corrupt_because(error)
        if not (delivery and self._quarantine_or_postpone(message, delivery, refusal)):
            self._original_decode_error(message, error)

    def _on_invalid(self, body: Any, message: Any, error: Exception) -> None:
        """Quarantine a message that Celery finds invalid, or else leave it to Celery."""
        delivery = hasattr(message, "jobctl_admission") and message.jobctl_admission.delivery
        if not (delivery and self._quarantine_or_postpone(message, delivery, _INVALID)):
            type(self._consumer).on_invalid_task(self._consumer, body, message, error)

    def on_message(self, message: Any) -> Any:
        """Count and check a message, and pass it to Celery only if its handler can take it."""
        contents = _parse_message(message)
        delivery = self._take_popped(message, contents.name)
        if not _inflight_job(message):
            self._record(message, contents)
        version = _version(message, contents)
        self._count(message, contents, version)
        task = self._task(contents.name)
        if task is None:
            refusal = NO_HANDLER if contents.name else contents.call
            refusal = refusal if isinstance(refusal, Refusal) else CORRUPT
            is_handled = delivery and self._quarantine_or_postpone(message, delivery, refusal)
            return None if is_handled else self._celery_handler(message)
        has_steps = self._mark_steps(message, contents, task)
        admitted = self._admit(contents, version)
        if isinstance(admitted, Refusal):
            if delivery is None:
                return self._celery_handler(message)
            if not self._quarantine_or_postpone(message, delivery, admitted):
                self._fail(message, contents, task, admitted)
            return None
        if delivery and task.acks_late and self._park_if_crash_looping(message, delivery):
            return None
        is_changed = admitted is not contents.call or task.name != contents.name
        if is_changed:
            _readdress(message, contents, task.name, admitted, version)
        body = (admitted.args, admitted.kwargs, contents.links) if is_changed or has_steps else None
        self._attach_admission(message, task, delivery, version, body)
        return self._celery_handler(message)

    def _attach_admission(
        self,
        message: Any,
        task: Any,
        delivery: PoppedMessage | None,
        version: int | None,
        body: Any,
    ) -> None:
        """Attach to the message what GuardedRequest needs to follow the job."""
        inflight = _inflight_job(message)
        if inflight and task.Strategy != Task.Strategy:
            self._tracker.with_own_strategy.add(inflight)
        message.jobctl_admission = Admission(
            self._dead_letters, self._consumer, delivery, inflight, version, body
        )

    def _count(self, message: Any, contents: _Contents, version: int | None) -> None:
        """Count the delivery, with its enqueue time, which its producer may not have written."""
        if not contents.name:
            return
        stated = message.properties.get(ENQUEUED_AT)
        # A producer with no guard leaves no time. The delivery then shows that it may be at work.
        enqueued_at = stated if isinstance(stated, float) else time.time()
        with recording_failures.on_failure("uncounted job", "a delivery"):
            is_retry = contents.fields.get("retries")
            self._stats.counters.dequeued(contents.name, version, None if is_retry else enqueued_at)

    def _task(self, name: str | None) -> Any:
        """Return the task that this worker runs for a name, or None."""
        task = self._guard.task(name) if name else None
        # A task that is defined after the worker has started is unknown to it.
        return task if task is not None and task.name in self._consumer.strategies else None

    def _admit(self, contents: _Contents, version: int | None) -> Call | Refusal:
        """Return the arguments for the handler, or why the job is refused."""
        if isinstance(contents.call, Refusal):
            return contents.call
        name = str(contents.name)
        return self._guard.gate.admit(name, contents.call, version, self._guard.signature(name))

    def _mark_steps(self, message: Any, contents: _Contents, task: Any) -> bool:
        """Mark the job's later steps to be sent as they were written. False if it has none."""
        links, gate = contents.links or {}, self._guard.gate
        steps, passed = _steps(message, contents)
        # An application's own arguments are left alone, unless a version is at stake.
        is_built_in = task.name.startswith("celery.")
        steps += [step for step in passed if is_built_in or gate.contract(step.name)]
        if not steps:
            return False
        for step in steps:
            step.set_option(ARRIVED, True)
        # Celery calls most errbacks itself, and would not find one under an alias.
        for holder in (links, *(step.options for step in steps)):
            for errback in errbacks(holder):
                if (handler := self._guard.task(errback.name)) is not None:
                    errback.signature["task"] = handler.name
        return True

    def _park_if_crash_looping(self, message: Any, delivery: PoppedMessage) -> bool:
        """Park a job that has lost its process too many times, and return whether it was parked.

        One that cannot be parked runs again, as it would without the guard.
        """
        try:
            is_parked = bool(
                message.delivery_info.get("redelivered")
                and self._broker.lost_runs(delivery) >= MOST_LOST_RUNS
                and not self._stats.is_nearly_full()
                and self._dead_letters.park(
                    delivery, FailureRecord(State.DEAD, "crashed", _CRASH_LOOP)
                )
            )
        except redis.RedisError as error:
            log.warning("Job %s runs again, however often it crashed: %r", delivery.job_id, error)
            return False
        if is_parked:
            self._release(message)
        return is_parked

    def _quarantine_or_postpone(
        self, message: Any, delivery: PoppedMessage, refusal: Refusal
    ) -> bool:
        """Quarantine the job or put it off. False if there is no room, and Celery is to drop it."""
        delay = self._stats.delay(delivery.job_id, refusal)
        if delay is not None:
            self._postpone(message, delivery, delay)
            return True
        if self._stats.is_nearly_full():
            self._dead_letters.count_as_lost(delivery, NEARLY_FULL)
            return False
        inflight = _inflight_job(message)
        try:
            if not inflight or self._tracker.start(inflight):
                self._dead_letters.park(delivery, refusal.failure_record())
        except redis.RedisError as error:
            log.error("Job %s could not be parked yet: %r", delivery.job_id, error)
            self._postpone(message, delivery, TRY_AGAIN_IN)
        else:
            self._release(message)
        return True

    def _fail(self, message: Any, contents: _Contents, task: Any, refusal: Refusal) -> None:
        """Store a failure for the job and reject it, without running its handler."""
        request = Context({**message.properties, **contents.fields, **(contents.links or {})})
        try:
            error, has_result = Undecodable(refusal.error), not task.ignore_result
            task.backend.mark_as_failure(
                request.id, error, request=request, store_result=has_result
            )
        except Exception as error:
            log.warning("The failure of job %s was not recorded: %r", request.id, error)
        message.reject_log_error(log, self._consumer.connection_errors)

    def _postpone(self, message: Any, delivery: PoppedMessage, delay: float) -> None:
        """Keep the claim for `delay` seconds, and then move the job to the back of its queue."""
        qos, timer, inflight = self._consumer.qos, self._consumer.timer, _inflight_job(message)
        claimed_at = inflight.claimed_at if inflight else None

        def put_back() -> None:
            if message.channel.closed:  # which has put it back
                return
            try:
                self._broker.put_back(delivery, claimed_at)
            except redis.RedisError as error:
                log.warning("A job that was put off is not back in its queue yet: %r", error)
                timer.call_after(TRY_AGAIN_IN, put_back)
            else:
                self._release(message)
                qos.decrement_eventually()

        qos.increment_eventually()
        timer.call_after(delay, put_back)


def _readdress(
    message: Any, contents: _Contents, handler: str, given: Call, version: int | None
) -> None:
    """Address the message to its handler, with a note of what a retry must store again."""
    assert contents.name and isinstance(contents.call, Call)
    note = StoredCall(f"version {version}")
    note.name, note.stored, note.given = contents.name, contents.call, given
    message.headers = {**message.headers, STORED_CALL: note}
    (message.headers if "task" in message.headers else message.payload)["task"] = handler
