"""Judges each message in the worker's main process, while it is still claimed.

Celery's own signals come too late: `task_unknown` fires after the message has been dropped.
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
from jobctl.guards.admission import CORRUPT, NO_HANDLER, Refusal, log, version_in
from jobctl.model import Call, State, Verdict
from jobctl.registry.failures import Undecodable
from jobctl.systems.celery.canvas import (
    SIGNATURE_MARK,
    Step,
    errbacks,
    linked_steps,
    mapping,
    passed_steps,
)
from jobctl.systems.celery.guard.broker import MOST_LOST_RUNS, Delivery
from jobctl.systems.celery.guard.guard import ARRIVED, STORED_CALL, Guard, StoredCall
from jobctl.systems.celery.guard.holdings import Holding, forget
from jobctl.systems.celery.guard.keeper import NEARLY_FULL, TRY_AGAIN_IN, Keeper
from jobctl.systems.celery.guard.requests import Admission
from jobctl.systems.celery.held import Held, Named
from jobctl.systems.celery.parked import ENQUEUED_AT, REQUEUED_AS, made_up_id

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


def _read(message: Any) -> _Contents:
    fields = dict(mapping(message.headers))
    try:
        payload = message.payload
        if isinstance(payload, dict):  # protocol 1
            fields = {**payload, **message.headers}
            payload = (payload.get("args", ()), payload.get("kwargs", {}), payload)
        args, kwargs, links = payload
    except Exception as error:
        return _Contents(fields, _NOT_ACCEPTED if isinstance(error, ContentDisallowed) else CORRUPT)
    is_call = isinstance(args, list | tuple) and isinstance(kwargs, dict)
    if is_call and fields.get("id") and isinstance(links or {}, dict):
        return _Contents(fields, Call(args, kwargs), links)
    return _Contents(fields, CORRUPT)


def _version(message: Any, contents: _Contents) -> int | None:
    stamp = mapping(message.headers).get(VERSION_HEADER)
    if isinstance(contents.call, Call):
        return version_in(contents.call, stamp)
    return version_of(None, header=stamp) if stamp else None


def _steps(message: Any, contents: _Contents) -> tuple[list[Step], list[Step]]:
    """Those that are linked to the job, and those among its arguments."""
    links, call = contents.links or {}, contents.call
    linked = list(linked_steps(links)) if any(links.values()) else []
    if isinstance(call, Call) and message.body.find(_SIGNATURE_MARK) >= 0:
        return linked, list(passed_steps([call.args, call.kwargs]))
    return linked, []


def _held(message: Any, contents: _Contents, list_key: str | None, job_id: object) -> Held:
    """Describe a job and the steps behind it, for the worker's record."""
    name = contents.name and valid_unicode(contents.name)
    job = Named(valid_unicode(job_id), name, _version(message, contents), list_key)
    linked, passed = _steps(message, contents)
    steps = [step.named(job.id, at) for at, step in enumerate([*linked, *passed], 1)]
    return Held(valid_unicode(message.delivery_tag), job, steps)


def _job_id(message: Any, contents: _Contents) -> object:
    return contents.fields.get("id") or message.properties.get("correlation_id")


def _holding(message: Any) -> Holding | None:
    return getattr(message, "jobctl_holding", None)


class Receiver:
    """For one connection to the broker."""

    def __init__(
        self, guard: Guard, keeper: Keeper, consumer: Any, create_handler: Callable[[], Any]
    ) -> None:
        self._guard, self._keeper, self._consumer = guard, keeper, consumer
        self._broker, self._ledger = keeper.broker, keeper.broker.ledger
        self._holdings, self._pops, self._unread = keeper.holdings, 0, (-1, 0.0)
        # The list and the bytes of the entry that is being delivered. A broadcast has none, and
        # so is never parked: it could not be put back.
        self._popped: tuple[bytes, bytes] | None = None
        self._tasks = tasks = consumer.task_consumer
        self._channel, self._is_stopping = tasks.channel, False
        self._native_decode_error, tasks.on_decode_error = tasks.on_decode_error, self._on_corrupt
        consumer.on_invalid_task = self._on_invalid
        self._native = create_handler()
        self._watch_pops(tasks.channel)
        self._watch_claims(tasks.channel.qos)
        self._watch_acknowledgements(tasks.channel.qos)
        self._holdings.connected(tasks.channel)
        self._ledger.announce()

    def queues(self) -> list[str]:
        return [queue.name for queue in self._tasks.queues]

    def condition(self) -> dict[str, Any]:
        """For the worker's record, once a beat.

        `port` tells its connection from other workers'. `is_blocked` says that it has been sent a
        job and, busy with another, has not read it.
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
        """Give back what the last pop brings, which Kombu does only once every task has ended."""
        channel, self._is_stopping = self._channel, True
        with suppress(Exception):
            self._tasks.cancel()
            if channel._in_poll and channel.client.connection.can_read(_LONGEST_POP):
                channel._brpop_read()

    def _watch_claims(self, qos: Any) -> None:
        native = qos.append

        def append(message: Any, tag: Any) -> None:
            holding = None
            if self._popped and not self._is_stopping:
                try:
                    holding = message.jobctl_holding = self._claim(message, self._popped)
                except Exception as error:  # `on_message` then records it without the claim
                    log.warning("A job's holder was not recorded: %s.", type(error).__name__)
            if not (holding and holding.claimed_at):
                native(message, tag)

        qos.append = append

    def _watch_acknowledgements(self, qos: Any) -> None:
        native = qos.ack

        def ack(tag: Any) -> None:
            with suppress(Exception):  # Kombu then sends it, and reports an error of its own
                if self._holdings.acknowledge(qos, tag):
                    return
            native(tag)

        qos.ack = ack

    def _claim(self, message: Any, popped: tuple[bytes, bytes]) -> Holding:
        message.accept = self._tasks.accept  # which Kombu sets only afterwards
        contents, (list_key, raw) = _read(message), popped
        job_id = _job_id(message, contents) or made_up_id(raw)
        held = _held(message, contents, list_key.decode(), job_id)
        has_eta = bool(contents.fields.get("eta"))
        return self._holdings.claim(message, list_key, held, has_eta=has_eta)

    def _record(self, message: Any, contents: _Contents) -> None:
        """Record a job that the guard did not claim, such as a broadcast."""
        # Without a holding nothing shows when the job ends, so this doubt is never settled.
        with recording_failures.on_failure("unrecorded job", "a job that it took"):
            tag = valid_unicode(message.delivery_tag)
            job_id = _job_id(message, contents) or tag
            try:
                held = _held(message, contents, None, job_id)
            except Exception:
                held = Held(tag, Named(valid_unicode(job_id), None, None, None), [])  # any name
            message.jobctl_holding = self._holdings.record(message, held)

    def _let_go(self, message: Any) -> None:
        forget(message)
        if holding := _holding(message):
            self._holdings.release(holding)

    def _watch_pops(self, channel: Any) -> None:
        """Keep each entry's bytes and list, and catch one that Kombu cannot make a message of."""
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
                return self._park_entry(Delivery(list_key, raw, made_up_id(raw)))
            finally:
                self._popped = None

        channel.client.parse_response, channel.handlers["BRPOP"] = parse_response, read_entry

    def _park_entry(self, entry: Delivery) -> None:
        """Kombu has made no claim on this one, so it is nowhere but here."""
        if self._ledger.is_nearly_full():
            return self._keeper.count_as_lost(entry, NEARLY_FULL)
        try:
            self._keeper.park(entry, CORRUPT.parking())
        except redis.RedisError as error:
            log.error("A corrupt entry could not be parked, and stays in its queue: %r", error)
            self._broker.put_back(entry)
            time.sleep(0.1)  # or the worker would spin on it
        return None

    def _take(self, message: Any, name: str | None) -> Delivery | None:
        popped, self._popped = self._popped, None
        if popped is None:
            return None
        (list_key, raw), properties = popped, message.properties
        job_id = mapping(message.headers).get("id") or properties.get("correlation_id")
        tag, followed_as = str(message.delivery_tag), str(properties.get(REQUEUED_AS, ""))
        return Delivery(list_key, raw, str(job_id or made_up_id(raw)), name, tag, followed_as)

    def _on_corrupt(self, message: Any, error: Exception) -> None:
        delivery = self._take(message, _read(message).name)
        if not (delivery and self._set_aside(message, delivery, CORRUPT)):
            self._native_decode_error(message, error)

    def _on_invalid(self, body: Any, message: Any, error: Exception) -> None:
        delivery = hasattr(message, "jobctl_admission") and message.jobctl_admission.delivery
        if not (delivery and self._set_aside(message, delivery, _INVALID)):
            type(self._consumer).on_invalid_task(self._consumer, body, message, error)

    def on_message(self, message: Any) -> Any:
        contents = _read(message)
        delivery = self._take(message, contents.name)
        if not _holding(message):
            self._record(message, contents)
        version = _version(message, contents)
        self._count(message, contents, version)
        task = self._task(contents.name)
        if task is None:
            refusal = NO_HANDLER if contents.name else contents.call
            refusal = refusal if isinstance(refusal, Refusal) else CORRUPT
            is_aside = delivery and self._set_aside(message, delivery, refusal)
            return None if is_aside else self._native(message)
        has_steps = self._mark_steps(message, contents, task)
        admitted = self._admit(contents, version)
        if isinstance(admitted, Refusal):
            if delivery is None:
                return self._native(message)
            if not self._set_aside(message, delivery, admitted):
                self._fail(message, contents, task, admitted)
            return None
        if delivery and task.acks_late and self._stops_crash_loop(message, delivery):
            return None
        is_changed = admitted is not contents.call or task.name != contents.name
        if is_changed:
            _hand_over(message, contents, task.name, admitted, version)
        body = (admitted.args, admitted.kwargs, contents.links) if is_changed or has_steps else None
        self._attach_admission(message, task, delivery, version, body)
        return self._native(message)

    def _attach_admission(
        self, message: Any, task: Any, delivery: Delivery | None, version: int | None, body: Any
    ) -> None:
        holding = _holding(message)
        if holding and task.Strategy != Task.Strategy:
            self._holdings.with_own_strategy.add(holding)
        message.jobctl_admission = Admission(
            self._keeper, self._consumer, delivery, holding, version, body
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
            self._ledger.counters.dequeued(
                contents.name, version, None if is_retry else enqueued_at
            )

    def _task(self, name: str | None) -> Any:
        task = self._guard.task(name) if name else None
        # A task that is defined after the worker has started is unknown to it.
        return task if task is not None and task.name in self._consumer.strategies else None

    def _admit(self, contents: _Contents, version: int | None) -> Call | Refusal:
        if isinstance(contents.call, Refusal):
            return contents.call
        name = str(contents.name)
        return self._guard.gate.admit(name, contents.call, version, self._guard.signature(name))

    def _mark_steps(self, message: Any, contents: _Contents, task: Any) -> bool:
        """Have the steps that this job leads to sent as they were written. False if it has none."""
        links, gate, (steps, passed) = (
            contents.links or {},
            self._guard.gate,
            _steps(message, contents),
        )
        # An application's own arguments are left alone, unless a version is at stake.
        is_built_in = task.name.startswith("celery.")
        steps += [step for step in passed if is_built_in or gate.contract(step.name)]
        for step in steps:
            step.set_option(ARRIVED, True)
        # Celery calls most errbacks itself, and would not find one under an alias.
        for holder in (links, *(step.options for step in steps)) if steps else ():
            for errback in errbacks(holder):
                if (handler := self._guard.task(errback.name)) is not None:
                    errback.signature["task"] = handler.name
        return bool(steps)

    def _stops_crash_loop(self, message: Any, delivery: Delivery) -> bool:
        """One that cannot be kept runs again, as it would without the guard."""
        try:
            is_parked = bool(
                message.delivery_info.get("redelivered")
                and self._broker.lost_runs(delivery) >= MOST_LOST_RUNS
                and not self._ledger.is_nearly_full()
                and self._keeper.park(delivery, FailureRecord(State.DEAD, "crashed", _CRASH_LOOP))
            )
        except redis.RedisError as error:
            log.warning("Job %s runs again, however often it crashed: %r", delivery.job_id, error)
            return False
        if is_parked:
            self._let_go(message)
        return is_parked

    def _set_aside(self, message: Any, delivery: Delivery, refusal: Refusal) -> bool:
        """Quarantine the job or put it off. False if there is no room, and Celery is to drop it."""
        delay = self._ledger.delay(delivery.job_id, refusal)
        if delay is not None:
            self._put_off(message, delivery, delay)
            return True
        if self._ledger.is_nearly_full():
            self._keeper.count_as_lost(delivery, NEARLY_FULL)
            return False
        holding = _holding(message)
        try:
            if not holding or self._holdings.start(holding):
                self._keeper.park(delivery, refusal.parking())
        except redis.RedisError as error:
            log.error("Job %s could not be parked yet: %r", delivery.job_id, error)
            self._put_off(message, delivery, TRY_AGAIN_IN)
        else:
            self._let_go(message)
        return True

    def _fail(self, message: Any, contents: _Contents, task: Any, refusal: Refusal) -> None:
        """As Celery fails a task, but without running it: it may mean something else by now."""
        request = Context({**message.properties, **contents.fields, **(contents.links or {})})
        try:
            error, has_result = Undecodable(refusal.error), not task.ignore_result
            task.backend.mark_as_failure(
                request.id, error, request=request, store_result=has_result
            )
        except Exception as error:
            log.warning("The failure of job %s was not recorded: %r", request.id, error)
        message.reject_log_error(log, self._consumer.connection_errors)

    def _put_off(self, message: Any, delivery: Delivery, delay: float) -> None:
        """Hold the claim, as Celery does for an ETA, and then go to the back of the queue."""
        qos, timer, holding = self._consumer.qos, self._consumer.timer, _holding(message)
        claimed_at = holding.claimed_at if holding else None

        def put_back() -> None:
            if message.channel.closed:  # which has put it back
                return
            try:
                self._broker.put_back(delivery, claimed_at)
            except redis.RedisError as error:
                log.warning("A job that was put off is not back in its queue yet: %r", error)
                timer.call_after(TRY_AGAIN_IN, put_back)
            else:
                self._let_go(message)
                qos.decrement_eventually()

        qos.increment_eventually()
        timer.call_after(delay, put_back)


def _hand_over(
    message: Any, contents: _Contents, handler: str, given: Call, version: int | None
) -> None:
    """Address the message to its handler, with a note of what a retry must store again."""
    assert contents.name and isinstance(contents.call, Call)
    note = StoredCall(f"version {version}")
    note.name, note.stored, note.given = contents.name, contents.call, given
    message.headers = {**message.headers, STORED_CALL: note}
    (message.headers if "task" in message.headers else message.payload)["task"] = handler
