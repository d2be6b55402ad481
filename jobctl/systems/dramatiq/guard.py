"""The guard for Dramatiq on Redis: `install(broker, registry)`, in workers and producers."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import dramatiq
from dramatiq import Message, MessageProxy
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import dq_name, q_name
from dramatiq.errors import ActorNotFound, DecodeError
from dramatiq.middleware import Middleware, MiddlewareError, SkipMessage
from redis import RedisError

from jobctl.errors import RegistryError, UsageError
from jobctl.formats.guard import Parking
from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.gate import CORRUPT, NO_HANDLER, Gate, Refusal, log, require_hooks, version_in
from jobctl.guards.ledger import Ledger, NoLedger
from jobctl.model import Call, State
from jobctl.registry.registry import Registry, Undecodable
from jobctl.registry.signatures import Signature
from jobctl.systems.dramatiq.app import actor_signature
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, Keys

_REDIS_ID = "redis_message_id"
_RETRY_EVERY = 1.0  # seconds

# The stored message that a worker thread has in hand, and whether its actor is running. An async
# actor runs in another thread, with a copy of this.
_in_hand: ContextVar[tuple[Any, bool]] = ContextVar("jobctl_in_hand", default=(None, False))

# A nack and the record of its cause, in one step. The message leaves the queue last, so an error
# leaves it claimed. KEYS: the worker's claims, the queue's messages, the records, and the dead
# letters' index and messages. ARGV: Redis id, record, score.
_PARK = """
local id = ARGV[1]
local message = redis.call('SISMEMBER', KEYS[1], id) == 1 and redis.call('HGET', KEYS[2], id)
if message then
  redis.call('ZCARD', KEYS[4])
  redis.call('HSET', KEYS[3], id, ARGV[2])
  redis.call('HSET', KEYS[5], id, message)
  redis.call('ZADD', KEYS[4], ARGV[3], id)
  redis.call('HDEL', KEYS[2], id)
end
redis.call('SREM', KEYS[1], id)
"""

# KEYS: the worker's claims, the queue's messages, and the delay queue's messages and list.
# ARGV: Redis id, the delayed copy.
_PUT_OFF = """
if redis.call('SISMEMBER', KEYS[1], ARGV[1]) == 1 then
  redis.call('LLEN', KEYS[4])
  redis.call('HSET', KEYS[3], ARGV[1], ARGV[2])
  redis.call('RPUSH', KEYS[4], ARGV[1])
  redis.call('HDEL', KEYS[2], ARGV[1])
  redis.call('SREM', KEYS[1], ARGV[1])
end
"""


def install(broker: dramatiq.Broker, registry: Registry | None = None) -> None:
    """Guard a RedisBroker, or the StubBroker of a test. Call it once, before it is used."""
    if not isinstance(broker, RedisBroker | StubBroker):
        raise UsageError(f"jobctl's guard needs a RedisBroker, not a {type(broker).__name__}.")
    if any(isinstance(each, _Guard) for each in broker.middleware):
        raise UsageError("jobctl's guard is already installed on this broker. Install it once.")
    if is_redis := isinstance(broker, RedisBroker):
        require_hooks("Dramatiq", broker, "broker_id", "namespace", "client", "consumer_class")
        require_hooks("Dramatiq", broker.consume("default"), "queued_message_ids", "queue_name")
    require_hooks("Dramatiq", MessageProxy(Message("", "", (), {}, {})), "_message", "_exception")
    guard = _Guard(broker, Gate(registry))
    broker.add_middleware(guard)
    patched: Any = broker
    patched.jobctl_registry = registry
    # Middleware can neither refuse a job with an error of its own nor see a corrupt message.
    patched.enqueue = partial(guard.enqueue, broker.enqueue)
    if is_redis:
        patched.consume = partial(_Consumer, guard, broker.consume)


class _Guard(Middleware):
    def __init__(self, broker: Any, gate: Gate) -> None:
        self.broker, self.gate = broker, gate
        is_redis = isinstance(broker, RedisBroker)
        self.ledger = Ledger(broker.client, f"{broker.namespace}:") if is_redis else NoLedger()
        self._signature_of = cache(actor_signature)

    def _signature(self, name: str) -> Signature | None:
        actor = self.broker.actors.get(name)
        return self._signature_of(actor) if actor else None

    def enqueue(self, send: Callable[..., Any], message: Any, **options: Any) -> Any:
        current, is_running = _in_hand.get()
        if current and _comes_from(message, current, is_running):
            if isinstance(message, MessageProxy) or _call_of(message) == _call_of(current):
                return send(message, **options)  # a retry
            # An actor sends a changed copy of its own message, in the shape that it knows.
            kept = {key: each for key, each in message.options.items() if key != VERSION_HEADER}
            message = replace(message, options=kept)
        elif _REDIS_ID in message.options:
            return send(message, **options)  # it has been stored before
        name, call = message.actor_name, Call(message.args, message.kwargs)
        if not _is_passed_on(message.message_id):
            try:
                stamps = self._stamps(name, call, message.options)
            except Undecodable:
                if is_running or not current or not (contract := self.gate.contract(name)):
                    raise
                # Middleware sends it, and an error would only be logged. It is parked on arrival.
                stamps = {VERSION_HEADER: contract.version}
            message = message.copy(options=stamps)
        sent = send(message, **options)
        self.ledger.counters.enqueued(name, version_in(call, message.options.get(VERSION_HEADER)))
        return sent

    def _stamps(self, name: str, call: Call, options: dict[str, Any]) -> dict[str, Any]:
        """The options that stamp a message and those nested in it."""
        stamps: dict[str, Any] = {}
        if self.gate.contract(name):
            header = options.get(VERSION_HEADER)
            stamps[VERSION_HEADER] = self.gate.stamp(name, call, self._signature(name), header)
        if step := options.get("pipe_target"):
            actor = self.broker.actors.get(name)
            ignores = any(
                each.get("pipe_ignore") for each in (step["options"], getattr(actor, "options", {}))
            )
            stamps["pipe_target"] = self._stamped(step, None if ignores else -1)
        if group := options.get("group_completion_callbacks"):
            stamps["group_completion_callbacks"] = [self._stamped(each, None) for each in group]
        return stamps

    def _stamped(self, fields: dict[str, Any], result_at: int | None) -> dict[str, Any]:
        if _is_passed_on(fields.get("message_id")):
            return fields
        call, options = Call(fields["args"], fields["kwargs"], result_at), fields["options"]
        return {**fields, "options": options | self._stamps(fields["actor_name"], call, options)}

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        # Last before the actor, to see arguments that other middleware adds. That also makes it
        # first after the actor, to put the stored arguments back before a retry is sent.
        broker.middleware = [*(each for each in broker.middleware if each is not self), self]
        try:
            self.gate.check_registries()
        except RegistryError as error:
            raise MiddlewareError(str(error)) from error  # any other is only logged
        self.ledger.announce()

    def before_process_message(self, broker: Any, message: Any) -> None:
        # Going through the proxy is slow. Other middleware may have put arguments on it.
        stored, own = message._message, vars(message)
        _in_hand.set((stored, True))
        name = stored.actor_name
        call = Call(own.get("args", stored.args), own.get("kwargs", stored.kwargs))
        version = self.count(stored, call)
        if message.failed:
            return
        admitted = self.gate.admit(name, call, version, self._signature(name))
        if admitted is call:
            return
        if isinstance(admitted, Refusal):
            message.jobctl_refusal = admitted
            message.fail()
            raise SkipMessage(admitted.error)
        # These shadow the stored message's own, which is what a retry copies.
        message.args, message.kwargs = tuple(admitted.args), admitted.kwargs

    def after_process_message(self, broker: Any, message: Any, **outcome: Any) -> None:
        _in_hand.set((message._message, False))

    def count(self, stored: Any, call: Call) -> int | None:
        version = version_in(call, stored.options.get(VERSION_HEADER))
        self.ledger.counters.dequeued(stored.actor_name, version, stored.message_timestamp / 1000)
        return version


def _call_of(message: Any) -> tuple[Any, ...]:
    return message.actor_name, tuple(message.args), message.kwargs


def _comes_from(message: Any, current: Any, is_running: bool) -> bool:
    """Whether it has the options of the message in hand. A StubBroker sets no id among them."""
    if redis_id := message.options.get(_REDIS_ID):
        return bool(redis_id == current.options.get(_REDIS_ID))
    return isinstance(message, MessageProxy) or (
        is_running and message.message_id == current.message_id
    )


def _is_passed_on(message_id: object) -> bool:
    """A step of the message in hand was made by another release, and may be an old payload."""
    current, _ = _in_hand.get()
    options = current.options if current else {}
    steps = [options.get("pipe_target"), *(options.get("group_completion_callbacks") or ())]
    return any(step and step.get("message_id") == message_id for step in steps)


class _Consumer(dramatiq.Consumer):
    """Dramatiq's own consumer, but for the way in which a message is given up."""

    def __init__(
        self, guard: _Guard, consume: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> None:
        self._guard, self._broker = guard, guard.broker
        self._inner = consume(*args, **kwargs)
        self.ack, self.requeue = self._inner.ack, self._inner.requeue  # type: ignore[method-assign]
        encode, consumed = self._broker.client.get_encoder().encode, self._inner.queue_name
        keys, queue = Keys(encode(self._broker.namespace)), encode(q_name(consumed))
        part = encode(consumed).removeprefix(queue)
        self._claims = keys.claims(encode(self._broker.broker_id), queue, part)
        self._messages = keys.messages(queue, part)
        self._dead = (keys.parkings(queue), keys.index(queue, DEAD), keys.messages(queue, DEAD))
        self._delayed = (keys.messages(queue, DELAYED), keys.index(queue, DELAYED))
        # Parkings that the store has refused so far, by Redis id. Their messages stay claimed.
        self._unparked: dict[Any, Parking] = {}
        self._undecoded: list[object] = []  # corrupt messages whose Redis id is still to be found
        self._next_try = 0.0

    def __next__(self) -> MessageProxy | None:
        if (self._unparked or self._undecoded) and time.monotonic() >= self._next_try:
            self._park_the_rest()
        try:
            message: MessageProxy | None = next(self._inner)
        except DecodeError as error:
            self._undecoded.append(error.data)
        except TypeError as error:
            if "unhashable" not in str(error):  # as a message id that is a list is
                raise
            self._undecoded.append(None)
        else:
            if message is None or _is_sound(message._message):
                return message
            self._inner.queued_message_ids.discard(message.message_id)
            self._undecoded.append(None)
        self._park_the_rest()
        return None

    def _find_corrupt(self) -> None:
        """A corrupt message does not say its Redis id, so look among this worker's claims."""
        client = self._broker.client
        claimed = list(client.smembers(self._claims))
        stored = client.hmget(self._messages, claimed) if claimed else []
        for redis_id, raw in zip(claimed, stored, strict=True):
            if raw is not None and (raw in self._undecoded or not _decodes(raw)):
                self._unparked[redis_id] = CORRUPT.parking()
        self._undecoded.clear()

    def nack(self, message: Any) -> None:
        error, refusal = message._exception, vars(message).get("jobctl_refusal")
        is_unknown = message.actor_name not in self._broker.actors
        if is_unknown and isinstance(error, ActorNotFound):
            refusal = NO_HANDLER
            self._guard.count(message, Call(message.args, message.kwargs))
        if refusal and (delay := self._guard.ledger.delay(message.message_id, refusal)):
            self._put_off(message, delay)
        else:
            self._park(message.options[_REDIS_ID], refusal.parking() if refusal else _dead(error))
        self._inner.queued_message_ids.discard(message.message_id)
        # The job is not over, so the Results middleware must not store a failure for it.
        message.failed = not refusal

    def _put_off(self, message: Any, delay: float) -> None:
        """As a delayed copy, in one step with the acknowledgement, so that it never runs twice."""
        broker, stored = self._broker, message._message
        redis_id, delayed = stored.options[_REDIS_ID], dq_name(stored.queue_name)
        eta = int((time.time() + delay) * 1000)
        try:
            # Middleware may have changed the arguments in memory.
            if (raw := broker.client.hget(self._messages, redis_id)) is not None:
                copy = Message.decode(raw).copy(queue_name=delayed, options={"eta": eta})
                keys = (self._claims, self._messages, *self._delayed)
                broker.client.eval(_PUT_OFF, len(keys), *keys, redis_id, copy.encode())
        except Exception as error:
            log.error(
                "Job %s was not put off (%r), and goes back in line.", stored.message_id, error
            )
            time.sleep(_RETRY_EVERY)
            self._inner.requeue([message])

    def _park(self, redis_id: Any, parking: Parking) -> None:
        keys, score = (self._claims, self._messages, *self._dead), parking.at + KEPT
        try:
            self._broker.client.eval(_PARK, len(keys), *keys, redis_id, parking.dump(), score)
        except Exception as error:
            log.error("Message %s stays claimed until it can be parked: %r", redis_id, error)
            self._unparked[redis_id] = parking
            self._next_try = time.monotonic() + _RETRY_EVERY
        else:
            log.warning("Message %s is %s: %s.", redis_id, parking.state, parking.reason)

    def _park_the_rest(self) -> None:
        try:
            if self._undecoded:
                self._find_corrupt()
        except RedisError as error:
            log.error("A corrupt message stays claimed until it can be parked: %r", error)
            self._next_try = time.monotonic() + _RETRY_EVERY
        for redis_id in list(self._unparked):
            now = time.time_ns() // 1_000_000
            self._park(redis_id, replace(self._unparked.pop(redis_id), at=now))
            if redis_id in self._unparked:
                return

    def close(self) -> None:
        self._park_the_rest()
        try:
            while self._unparked:
                self._broker.do_requeue(self._inner.queue_name, self._unparked.popitem()[0])
        except Exception as error:
            log.error("Messages stay claimed until Dramatiq finds this worker gone: %r", error)
        self._inner.close()


def _dead(error: BaseException | None) -> Parking:
    if error is None:
        return Parking(State.DEAD, "rejected", "Middleware failed the message.")
    if isinstance(error, SkipMessage):
        return Parking.dead(error, "expired" if "age limit" in str(error) else "rejected")
    return Parking.dead(error)


def _is_sound(message: Any) -> bool:
    """Whether a worker can route a decoded message, and acknowledge it."""
    return (
        isinstance(message.options, dict)
        and isinstance(message.kwargs, dict)
        and type(message.actor_name) is type(message.queue_name) is type(message.message_id) is str
        and type(message.message_timestamp) in (int, float)
        and _REDIS_ID in message.options
    )


def _decodes(raw: bytes) -> bool:
    try:
        return _is_sound(Message.decode(raw))
    except DecodeError:
        return False
