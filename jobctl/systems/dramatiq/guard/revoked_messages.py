"""Keeps a worker from acting on its copy of a message that has been taken from it.

jobctl takes one to edit it, cancel it or put it back, and Dramatiq takes those of a silent worker.
A claim that is merely gone proves nothing: Redis may have lost it, and the copy is then the job.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import redis
from dramatiq.middleware import Interrupt, SkipMessage

from jobctl.guards import recording_failures
from jobctl.guards.admission import log
from jobctl.systems.dramatiq.guard.middleware_base import GuardMiddleware
from jobctl.systems.dramatiq.guard.private_names import REDIS_ID
from jobctl.systems.dramatiq.guard.queue_scripts import QueueScripts

# In place of a copy's Redis id, so that nothing that Dramatiq does with it reaches the store.
_TAKEN = "jobctl:taken"
_TRUSTED_FOR = 1.0  # seconds after a fetch, in which a worker cannot have been silent

# The message that this thread is processing.
_processing: ContextVar[Any] = ContextVar("jobctl_processing", default=None)
# The message whose claim the enqueue in progress depends on.
_source: ContextVar[Any] = ContextVar("jobctl_source", default=None)


class _Taken(Exception):
    """Ends an enqueue before its `after_enqueue` hooks."""


def is_taken(message: Any) -> bool:
    """Return whether the message is already known to have been taken from this worker."""
    return bool(message.options.get(REDIS_ID) == _TAKEN)


def _needs_check(message: Any) -> bool:
    """Return whether the message was fetched long enough ago to have been taken."""
    fetched_at = vars(message).get("jobctl_fetched_at")
    return fetched_at is not None and time.monotonic() - fetched_at > _TRUSTED_FOR


class RevocationCheck(GuardMiddleware):
    """Checks a message's claim before it runs, and in the same step as each message it leads to."""

    def __init__(self, broker: Any) -> None:
        super().__init__()
        self._broker, self._do_enqueue = broker, broker.do_enqueue
        self._copies: WeakValueDictionary[Any, Any] = WeakValueDictionary()  # by Redis id
        self._polled_at = self._resumed_at = time.monotonic()

    def note_reconnect(self) -> None:
        """Restart the clock, since a wait for Redis is no pause of this process."""
        self._polled_at = time.monotonic()

    def note_poll(self) -> None:
        """Note that a consumer has polled, and whether that ends a pause."""
        if self._is_poll_overdue():
            self._resumed_at = time.monotonic()
        self._polled_at = time.monotonic()

    def note_fetch(self, message: Any, scripts: QueueScripts, at: float) -> None:
        """Track a fetched message, and void any earlier copy of it."""
        redis_id = message._message.options[REDIS_ID]
        if (earlier := self._copies.get(redis_id)) is not None:
            earlier.options[REDIS_ID] = _TAKEN
        self._copies[redis_id] = message
        message.jobctl_scripts, message.jobctl_fetched_at = scripts, at

    def _is_poll_overdue(self) -> bool:
        return bool(time.monotonic() - self._polled_at > self._broker.heartbeat_timeout / 2000)

    def _was_paused(self, message: Any) -> bool:
        """Return whether a pause since the fetch may have let Dramatiq give the message away."""
        return self._resumed_at > message.jobctl_fetched_at or self._is_poll_overdue()

    def has_lost(self, message: Any) -> bool:
        """Return whether the message has been taken, asking Redis if it may have been."""
        if _needs_check(message) and not is_taken(message):
            redis_id = message.options[REDIS_ID]
            try:
                if message.jobctl_scripts.is_taken(redis_id, self._was_paused(message)):
                    message.options[REDIS_ID] = _TAKEN
            except Exception as error:
                log.warning("The claim of job %s was not checked: %r", message.message_id, error)
                # It may be a copy that the store no longer shows.
                recording_failures.report(
                    id(message), "whether a job is still its own", error, wait=False
                )
        return is_taken(message._message)

    def before_process_message(self, broker: Any, message: Any) -> None:
        _processing.set(message)
        if self.has_lost(message):
            message.fail()  # or the Results middleware would store None for it
            raise SkipMessage("The message has been taken from this worker.")

    def after_process_message(self, broker: Any, message: Any, **outcome: Any) -> None:
        """Leave the counting of a group's member to the run that has its claim."""
        message.jobctl_has_ended = True
        if "group_completion_uuid" in message.options:
            # The actor is done, so a time limit or a shutdown must not fail it during this wait.
            with suppress(Interrupt):
                if self.has_lost(message):
                    del message.options["group_completion_uuid"]

    def before_ack(self, broker: Any, message: Any) -> None:
        _processing.set(None)

    before_nack = before_ack

    def after_ack(self, broker: Any, message: Any) -> None:
        recording_failures.settle(id(message))

    after_nack = after_ack

    def enqueue(self, send: Callable[..., Any], message: Any, *args: Any, **options: Any) -> Any:
        """Call `send`, unless the message comes from one that has been taken from this worker."""
        source = None
        with recording_failures.on_failure("enqueue", "where a job came from"):
            source = self._source_of(message)
        if source is not None and is_taken(source):
            return message
        outer = _source.set(source)
        try:
            return send(message, *args, **options)
        except _Taken:
            return message
        finally:
            _source.reset(outer)

    def _source_of(self, message: Any) -> Any:
        """Return the ended job that a message follows, or the delayed message that it promotes."""
        if (current := _processing.get()) is not None:
            has_ended = "jobctl_has_ended" in vars(current)
            return current if has_ended and (_needs_check(current) or is_taken(current)) else None
        # Dramatiq promotes a delayed message by enqueueing a copy that has no `eta`.
        if REDIS_ID not in message.options or "eta" in message.options:
            return None
        if is_taken(message):
            return message
        delayed = self._copies.get(message.options[REDIS_ID])
        return delayed if delayed is not None and "eta" in delayed.options else None

    def do_enqueue(self, queue: str, redis_id: str, stored: bytes) -> None:
        """Store a message, in one step with the check of its source's claim if it has a source."""
        if (source := _source.get()) is None:
            self._do_enqueue(queue, redis_id, stored)
            return
        try:
            is_stored = source.jobctl_scripts.enqueue_unless_taken(
                source.options[REDIS_ID],
                (queue, redis_id, stored),
                was_paused=self._was_paused(source),
                acknowledge="jobctl_has_ended" not in vars(source),
            )
        except (redis.ConnectionError, redis.TimeoutError):
            raise  # it may have been stored, and Dramatiq's own call would have raised too
        except Exception as error:
            log.warning("The claim of job %s was not checked: %r", source.message_id, error)
            self._do_enqueue(queue, redis_id, stored)
            return
        if not is_stored:
            source.options[REDIS_ID] = _TAKEN
            raise _Taken
