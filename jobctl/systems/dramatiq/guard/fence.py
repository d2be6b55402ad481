"""Keeps a worker from acting on its copy of a message that has been taken from it.

jobctl takes one to edit it, cancel it or put it back, and Dramatiq takes those of a silent worker.
A claim that is merely gone proves nothing: Redis may have lost it, and the copy is then the job.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from dramatiq.middleware import Middleware, SkipMessage
from redis import RedisError

from jobctl.guards.gate import log
from jobctl.systems.dramatiq.guard.letters import REDIS_ID, Letters

# In place of a copy's Redis id, so that nothing that Dramatiq does with it reaches the store.
_TAKEN = "jobctl:taken"
_TRUSTED_FOR = 1.0  # seconds after a fetch, in which a worker cannot have been silent

_processing: ContextVar[Any] = ContextVar("jobctl_processing", default=None)
_promoting: ContextVar[Any] = ContextVar("jobctl_promoting", default=None)


class _Taken(Exception):
    """Ends an enqueue before its `after_enqueue` hooks."""


def is_taken(message: Any) -> bool:
    return bool(message.options[REDIS_ID] == _TAKEN)


class Fence(Middleware):
    def __init__(self, broker: Any) -> None:
        self._broker, self._do_enqueue = broker, broker.do_enqueue
        self._copies: WeakValueDictionary[Any, Any] = WeakValueDictionary()  # by Redis id
        self._polled_at = self._resumed_at = time.monotonic()

    def connecting(self) -> None:
        """A wait for Redis is no pause of this process."""
        self._polled_at = time.monotonic()

    def polled(self) -> None:
        if self._is_overdue():
            self._resumed_at = time.monotonic()
        self._polled_at = time.monotonic()

    def _is_overdue(self) -> bool:
        return bool(time.monotonic() - self._polled_at > self._broker.heartbeat_timeout / 2000)

    def fetched(self, message: Any, letters: Letters, at: float) -> None:
        redis_id = message._message.options[REDIS_ID]
        if (earlier := self._copies.get(redis_id)) is not None:
            earlier.options[REDIS_ID] = _TAKEN
        self._copies[redis_id] = message
        message.jobctl_letters, message.jobctl_fetched_at = letters, at

    def _was_paused(self, message: Any) -> bool:
        """For so long that Dramatiq may have given the message to another worker."""
        return self._resumed_at > message.jobctl_fetched_at or self._is_overdue()

    def _has_lost(self, message: Any) -> bool:
        age = time.monotonic() - vars(message).get("jobctl_fetched_at", float("inf"))
        if age > _TRUSTED_FOR and not is_taken(message):
            redis_id = message.options[REDIS_ID]
            try:
                if message.jobctl_letters.is_taken(redis_id, self._was_paused(message)):
                    message.options[REDIS_ID] = _TAKEN
            except RedisError as error:
                log.warning("The claim of job %s was not checked: %r", message.message_id, error)
        return bool(message._message.options.get(REDIS_ID) == _TAKEN)

    def before_process_message(self, broker: Any, message: Any) -> None:
        _processing.set(message)
        if self._has_lost(message):
            message.fail()  # or the Results middleware would store None for it
            raise SkipMessage("The message has been taken from this worker.")

    def after_process_message(self, broker: Any, message: Any, **outcome: Any) -> None:
        """What follows a job is left to the run that has its claim."""
        if self._has_lost(message):
            message.jobctl_sends_nothing = True
            message.options.pop("group_completion_uuid", None)

    def before_ack(self, broker: Any, message: Any) -> None:
        _processing.set(None)

    before_nack = before_ack

    def enqueue(self, send: Callable[..., Any], message: Any, *args: Any, **options: Any) -> Any:
        """Dramatiq promotes a delayed message by enqueueing a copy that has no `eta`."""
        current, held = _processing.get(), None
        if current is not None and "jobctl_sends_nothing" in vars(current):
            return message
        if current is None and REDIS_ID in message.options and "eta" not in message.options:
            if is_taken(message):
                return message
            held = self._copies.get(message.options[REDIS_ID])
        outer = _promoting.set(held if held is not None and "eta" in held.options else None)
        try:
            return send(message, *args, **options)
        except _Taken:
            return message
        finally:
            _promoting.reset(outer)

    def do_enqueue(self, queue: str, redis_id: str, stored: bytes) -> None:
        if (held := _promoting.get()) is None:
            self._do_enqueue(queue, redis_id, stored)
        elif not held.jobctl_letters.promote(
            held.options[REDIS_ID], self._was_paused(held), queue, redis_id, stored
        ):
            raise _Taken
