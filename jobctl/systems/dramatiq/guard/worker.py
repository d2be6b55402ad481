"""Wraps Dramatiq's consumer, to park or put off a message where it would be dead-lettered."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dramatiq
from dramatiq import Message, MessageProxy
from dramatiq.errors import DecodeError
from dramatiq.middleware import SkipMessage

from jobctl.formats.guard_records import FailureRecord
from jobctl.guards import recording_failures
from jobctl.guards.admission import CORRUPT, NO_HANDLER, Refusal, log
from jobctl.guards.redis_stats import GuardStats
from jobctl.guards.signature_errors import did_not_bind
from jobctl.model import State, Verdict
from jobctl.systems.dramatiq.guard.actor_lookup import Actors
from jobctl.systems.dramatiq.guard.delivery import count_delivery
from jobctl.systems.dramatiq.guard.private_names import REDIS_ID
from jobctl.systems.dramatiq.guard.queue_scripts import Parked, QueueScripts
from jobctl.systems.dramatiq.guard.revoked_messages import RevocationCheck, is_taken
from jobctl.systems.dramatiq.keys import DELAYED
from jobctl.systems.dramatiq.signatures import handler_of

_RETRY_EVERY, _SWEEP_EVERY = 1.0, 5.0  # seconds
_MISMATCH = Refusal(Verdict.UNDECODABLE, "the arguments that reached the handler do not fit it")


class GuardedConsumer(dramatiq.Consumer):
    def __init__(
        self,
        broker: Any,
        actors: Actors,
        stats: GuardStats,
        revocations: RevocationCheck,
        consume: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._broker, self._actors, self._stats = broker, actors, stats
        self._inner = consume(*args, **kwargs)
        self.ack, self.requeue = self._inner.ack, self._inner.requeue  # type: ignore[method-assign]
        self._scripts = QueueScripts(broker, self._inner.queue_name)
        # Quarantines that the store has refused so far, by Redis id. Their messages stay claimed.
        self._unparked: dict[Any, tuple[str | None, FailureRecord]] = {}
        # Corrupt messages whose Redis id is still to be found. None is one that did decode.
        self._undecoded: list[object] = []
        self._revocations, self._prefetch = revocations, self._inner.prefetch
        self._fetched: deque[MessageProxy] = deque()
        self._next_try = self._next_sweep = self._next_count = 0.0
        revocations.note_reconnect()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __next__(self) -> MessageProxy | None:
        now = time.monotonic()
        if (self._unparked or self._undecoded) and now >= self._next_try:
            self._retry_parking()
        if now >= self._next_sweep:
            self._sweep()
        if now >= self._next_count:
            self._raise_prefetch()
        if not self._fetched:
            # A whole fetch at once, so that the revocation check knows of each copy it replaces.
            is_intact = self._fetch_one(now)
            while self._inner.message_cache:
                is_intact &= self._fetch_one(now)
            self._revocations.note_poll()
            if not is_intact:
                self._retry_parking()
        return self._fetched.popleft() if self._fetched else None

    def _fetch_one(self, now: float) -> bool:
        """Move the next message, if any, to `_fetched`. Return False if it is corrupt."""
        try:
            message: MessageProxy | None = next(self._inner)
        except DecodeError as error:
            self._undecoded.append(error.data)
            return False
        except TypeError as error:
            if "unhashable" not in str(error):  # as a message id that is a list is
                raise
            self._undecoded.append(None)
            return False
        if message is None:
            return True
        if not _is_routable(message._message):
            self._inner.queued_message_ids.discard(message.message_id)
            self._undecoded.append(None)
            return False
        self._fetched.append(message)
        with recording_failures.on_failure(id(message), "a job that it took"):
            self._revocations.note_fetch(message, self._scripts, now)
        return True

    def _raise_prefetch(self) -> None:
        """Raise the prefetch limit by the delayed messages in memory that have been taken away."""
        self._next_count = time.monotonic() + _RETRY_EVERY
        held, taken = len(self._inner.queued_message_ids), 0
        if held >= self._prefetch and self._inner.queue_name.endswith(DELAYED.decode()):
            with suppress(Exception):
                taken = max(0, held - self._scripts.count_claimed())
        self._inner.prefetch = self._prefetch + taken

    def _sweep(self) -> None:
        """Remove some of the records whose dead letters have gone."""
        try:
            if self._scripts.sweep():
                return  # there may be more
        except Exception as error:
            log.warning("The records of dead letters were not swept: %r", error)
        self._next_sweep = time.monotonic() + _SWEEP_EVERY

    def nack(self, message: Any) -> None:
        """Put off or quarantine a refused message, and dead-letter one that has failed."""
        actor, refusal = self._actors.find(message.actor_name), vars(message).get("jobctl_refusal")
        if actor is None and not refusal:
            refusal = NO_HANDLER
            count_delivery(self._stats, message)
        if is_taken(message):
            is_over = False
        elif not refusal:
            is_over = self._dead_letter(message, actor)
        elif delay := self._stats.delay(str(message.message_id), refusal):
            self._put_off(message, delay)
            is_over = False
        else:
            redis_id = message.options[REDIS_ID]
            is_over = not self._quarantine(redis_id, message.actor_name, refusal.failure_record())
        self._inner.queued_message_ids.discard(message.message_id)
        # The Results middleware must not store a failure for a job that is not over.
        message.failed = is_over

    def _put_off(self, message: Any, delay: float) -> None:
        """Deliver the message again after `delay` seconds, or sooner if that cannot be stored."""
        try:
            self._scripts.put_off(message.options[REDIS_ID], int((time.time() + delay) * 1000))
        except Exception as error:
            log.error(
                "Job %s was not put off (%r), and goes back in line.", message.message_id, error
            )
            time.sleep(_RETRY_EVERY)
            self._inner.requeue([message])

    def _dead_letter(self, message: Any, actor: Any) -> bool:
        """Dead-letter a message with its error, and return False if it was no longer ours.

        If that write fails, fall back to Dramatiq's nack: a job that has run must not go back.
        """
        try:
            record = _failure_record_for(message._exception, actor)
            parked = self._park(message.options[REDIS_ID], message.actor_name, record)
        except Exception as error:
            log.error("The cause of job %s was not recorded: %r", message.message_id, error)
            self._inner.nack(message)
            self._stats.dropped(message.actor_name)
            return True
        return not (parked is Parked.NOT_CLAIMED and self._revocations.has_lost(message))

    def _quarantine(self, redis_id: Any, name: str | None, record: FailureRecord) -> bool:
        """Quarantine a message now or later. Return False if it became a plain dead letter."""
        try:
            return self._park(redis_id, name, record) is not Parked.WITHOUT_RECORD
        except Exception as error:
            log.error("Message %s stays claimed until it can be parked: %r", redis_id, error)
            self._unparked[redis_id] = name, record
            self._next_try = time.monotonic() + _RETRY_EVERY
            return True

    def _park(self, redis_id: Any, name: str | None, record: FailureRecord) -> Parked:
        """Dead-letter a message with its record, or count it as dropped if there is no room."""
        parked = self._scripts.park(redis_id, record, is_plain=self._stats.is_nearly_full())
        if parked is Parked.WITH_RECORD:
            log.warning("Message %s is %s: %s.", redis_id, record.state, record.reason)
        elif parked is Parked.WITHOUT_RECORD:
            log.error("Message %s is a plain dead letter: its cause has no room.", redis_id)
            self._stats.dropped(name)
        return parked

    def _find_corrupt(self) -> None:
        """Find the Redis ids of corrupt messages, which do not say them, among our claims."""
        for redis_id, raw in self._scripts.claimed().items():
            if raw in self._undecoded or (None in self._undecoded and _is_stored_corrupt(raw)):
                self._unparked[redis_id] = None, CORRUPT.failure_record()
        self._undecoded.clear()

    def _retry_parking(self) -> None:
        """Park the corrupt messages, and those that Redis has refused so far."""
        try:
            if self._undecoded:
                self._find_corrupt()
        except Exception as error:
            log.error("A corrupt message stays claimed until it can be parked: %r", error)
            self._next_try = time.monotonic() + _RETRY_EVERY
        for redis_id in list(self._unparked):
            name, record = self._unparked.pop(redis_id)
            self._quarantine(redis_id, name, replace(record, at=time.time_ns() // 1_000_000))
            if redis_id in self._unparked:
                return

    def close(self) -> None:
        """Put what is still in memory back in its queue, unless it can be parked now."""
        self._retry_parking()
        try:
            self._inner.requeue(list(self._fetched))
            self._fetched.clear()
            while self._unparked:
                self._broker.do_requeue(self._inner.queue_name, self._unparked.popitem()[0])
        except Exception as error:
            log.error("Messages stay claimed until Dramatiq finds this worker gone: %r", error)
        self._inner.close()


def _failure_record_for(error: BaseException | None, actor: Any) -> FailureRecord:
    """Return the record of a message that has failed with this error, or with none."""
    if error is None:
        return FailureRecord(State.DEAD, "rejected", "Middleware failed the message.")
    if isinstance(error, SkipMessage):
        return FailureRecord.dead(error, "expired" if "age limit" in str(error) else "rejected")
    return (
        _MISMATCH.failure_record()
        if did_not_bind(handler_of(actor), error)
        else FailureRecord.dead(error)
    )


def _is_routable(message: Any) -> bool:
    """Return whether a worker can route a decoded message, and acknowledge it."""
    return (
        isinstance(message.options, dict)
        and isinstance(message.kwargs, dict)
        and isinstance(message.message_id, Hashable)
        and isinstance(message.actor_name, str)
        and isinstance(message.queue_name, str)
        and isinstance(message.options.get(REDIS_ID, []), Hashable)
    )


def _is_stored_corrupt(raw: bytes) -> bool:
    """Return whether these bytes decode to a message that cannot be routed."""
    try:
        return not _is_routable(Message.decode(raw))
    except DecodeError:
        return False  # a decoder may fail for a moment, on a message that is running
