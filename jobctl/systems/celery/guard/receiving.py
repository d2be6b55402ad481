"""Judges each message in the worker's main process, while it is still claimed.

Celery's own signals come too late: `task_unknown` fires after the message has been dropped.
"""

import time
from collections.abc import Callable
from typing import Any

import redis
from celery import bootsteps
from celery.signals import task_failure, worker_process_shutdown
from kombu.exceptions import ContentDisallowed
from kombu.transport import virtual

from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.guards.counters import flush_all
from jobctl.guards.gate import CORRUPT, NO_HANDLER, Refusal, log, require_hooks, version_in
from jobctl.model import Call, Verdict
from jobctl.registry.contract import _copy
from jobctl.systems.celery.canvas import SIGNATURE_MARK, linked_steps, passed_steps
from jobctl.systems.celery.guard.broker import Popped
from jobctl.systems.celery.guard.guard import (
    ARRIVED,
    HAS_RETRY,
    STORED_CALL,
    Guard,
    StoredCall,
    set_option,
)
from jobctl.systems.celery.guard.running import (
    TRY_AGAIN_IN,
    guard_requests,
    park,
    tell_running_tasks,
)
from jobctl.systems.celery.parked import ENQUEUED_AT, made_up_id

_NOT_ACCEPTED = Refusal(Verdict.UNDECODABLE, "accept_content does not allow the content type")
_INVALID = Refusal(Verdict.UNDECODABLE, "the message has an invalid ETA, expiry or body")
_SEQUENCES = (list, tuple)
_SIGNATURE_MARK = SIGNATURE_MARK.encode()


def consumer_step(guard: Guard) -> type:
    class JobctlGuard(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, consumer: Any, **options: Any) -> None:
            super().__init__(consumer, **options)
            guard.gate.check_registries()
            if guard.is_in_memory:
                return
            guard.require_redis()
            guard.take_over_argument_checks()
            tell_running_tasks()
            worker_process_shutdown.connect(_flush_counts)
            task_failure.connect(_tell_of_retry)
            create, update = consumer.create_task_handler, consumer.update_strategies

            def update_strategies() -> None:
                guard_requests(guard, consumer)
                update()

            consumer.update_strategies = update_strategies
            # It is called again for each new connection.
            consumer.create_task_handler = lambda: _Receiver(guard, consumer, create).on_message

    return JobctlGuard


def _flush_counts(**_: Any) -> None:
    flush_all()


def _tell_of_retry(sender: Any, einfo: Any = None, **_: Any) -> None:
    """After `retry(throw=False)` a task can still fail. `einfo` goes on to the main process."""
    if einfo is not None and getattr(sender.request, HAS_RETRY, False):
        setattr(einfo, HAS_RETRY, True)


class _Receiver:
    def __init__(self, guard: Guard, consumer: Any, create_handler: Callable[[], Any]) -> None:
        self._guard, self._consumer, self._broker = guard, consumer, guard.broker
        self._dequeued = self._broker.ledger.counters.dequeued
        self._popped: Popped | None = None
        tasks = consumer.task_consumer
        self._native_decode_error, tasks.on_decode_error = tasks.on_decode_error, self._on_corrupt
        consumer.on_invalid_task = self._on_invalid
        self._native = create_handler()
        self._watch_pops(tasks.channel)
        self._broker.ledger.announce()

    def _watch_pops(self, channel: Any) -> None:
        """Keep each entry's bytes and list, and catch one that Kombu cannot make a message of."""
        require_hooks("Kombu", channel, "handlers")
        parse, read = channel.client.parse_response, channel.handlers["BRPOP"]

        def parse_response(connection: Any, command: str, **options: Any) -> Any:
            reply = parse(connection, command, **options)
            if reply and command == "BRPOP":
                self._popped = Popped(*reply)
            return reply

        def read_entry() -> Any:
            try:
                return read()
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                if self._popped is None:
                    raise
                return self._park_entry(self._popped)
            finally:
                self._popped = None

        channel.client.parse_response, channel.handlers["BRPOP"] = parse_response, read_entry

    def _park_entry(self, popped: Popped) -> None:
        """Kombu has made no claim on this one, so it is nowhere but here."""
        try:
            self._broker.park(popped, CORRUPT.parking(), made_up_id(popped.raw))
        except redis.RedisError as error:
            log.error("A corrupt entry could not be parked, and stays in its queue: %r", error)
            self._broker.put_back(popped)
            time.sleep(0.1)  # or the worker would spin on it
        else:
            log.error("Quarantined an entry of '%s' that is not a message.", popped.key.decode())

    def _take(self, message: Any) -> bool:
        """False for a broadcast, which came from no list and cannot be put back in one."""
        message.jobctl_popped, self._popped = self._popped, None
        return message.jobctl_popped is not None

    def _on_corrupt(self, message: Any, error: Exception) -> None:
        if self._take(message):
            self._refuse(message, CORRUPT)
        else:
            self._native_decode_error(message, error)

    def _on_invalid(self, body: Any, message: Any, error: Exception) -> None:
        if message.jobctl_popped:
            self._refuse(message, _INVALID)
        else:
            type(self._consumer).on_invalid_task(self._consumer, body, message, error)

    def on_message(self, message: Any) -> Any:
        self._take(message)
        if (refusal := self._judge(message)) and message.jobctl_popped:
            return self._refuse(message, refusal)
        return self._native(message)

    def _judge(self, message: Any) -> Refusal | None:
        headers = fields = message.headers
        name = call = None
        try:
            name, payload = headers.get("task"), None
            payload = message.payload
            if isinstance(payload, dict):  # protocol 1
                fields = {**payload, **headers}
                payload = (payload.get("args", ()), payload.get("kwargs", {}), payload)
            name, (args, kwargs, links) = fields["task"], payload
            if isinstance(args, _SEQUENCES) and isinstance(kwargs, dict) and fields["id"]:
                call, has_links = Call(args, kwargs), links and any(links.values())
            problem = CORRUPT
        except Exception as error:
            call, problem = None, _NOT_ACCEPTED if isinstance(error, ContentDisallowed) else CORRUPT
        if not isinstance(name, str):
            return problem
        stamp = headers.get(VERSION_HEADER)
        version = version_in(call, stamp) if call else stamp and version_of(None, header=stamp)
        # A producer with no guard leaves no time. The delivery then shows that it may be at work.
        is_counted = ENQUEUED_AT in message.properties or fields.get("retries")
        self._dequeued(name, version or None, None if is_counted else time.time())
        if name not in self._consumer.strategies:
            return NO_HANDLER
        if call is None:
            return problem
        admitted = self._admit(name, call, version)
        if isinstance(admitted, Refusal):
            return admitted
        if has_links or message.body.find(_SIGNATURE_MARK) >= 0:
            passed = passed_steps([admitted.args, admitted.kwargs])
            for step in [*linked_steps(links or {}), *passed]:
                set_option(step, ARRIVED, True)
        if admitted is not call:
            note = StoredCall(f"version {version}")
            note.stored, note.given = call, Call(_copy(list(admitted.args)), _copy(admitted.kwargs))
            message.headers = {**headers, STORED_CALL: note}
        message.jobctl_body = (admitted.args, admitted.kwargs, links)
        return None

    def _admit(self, name: str, call: Call, version: int | None) -> Call | Refusal:
        return self._guard.gate.admit(name, call, version, self._guard.signature(name))

    def _refuse(self, message: Any, refusal: Refusal) -> None:
        job_id = _id_of(message)
        delay = self._broker.ledger.delay(job_id, refusal)
        if delay is None and park(self._broker, message, job_id, refusal.parking()):
            _forget(message)
        else:
            self._put_off(message, delay or TRY_AGAIN_IN)

    def _put_off(self, message: Any, delay: float) -> None:
        """Hold the claim, as Celery does for an ETA, and then go to the back of the queue."""
        tag, qos, timer = str(message.delivery_tag), self._consumer.qos, self._consumer.timer
        claimed_at = self._broker.claimed_at(tag)

        def put_back() -> None:
            if message.channel.closed:  # which has put it back
                return
            try:
                self._broker.put_back(message.jobctl_popped, tag, claimed_at)
            except redis.RedisError as error:
                log.warning("A job that was put off is not back in its queue yet: %r", error)
                timer.call_after(TRY_AGAIN_IN, put_back)
            else:
                _forget(message)
                qos.decrement_eventually()

        qos.increment_eventually()
        timer.call_after(delay, put_back)


def _id_of(message: Any) -> str:
    headers = message.headers if isinstance(message.headers, dict) else {}
    found = headers.get("id") or message.properties.get("correlation_id")
    return str(found or made_up_id(message.jobctl_popped.raw))


def _forget(message: Any) -> None:
    """Free its prefetch slot. `message.ack()` could remove a claim that is by now another's."""
    qos = message.channel.qos
    try:
        if qos.get(message.delivery_tag) is message:
            virtual.QoS.ack(qos, message.delivery_tag)  # type: ignore[no-untyped-call]
    except KeyError:
        pass
