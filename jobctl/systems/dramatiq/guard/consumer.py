"""Dramatiq's own consumer, but for the way in which a message is given up."""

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
from redis import RedisError

from jobctl.formats.guard import Parking
from jobctl.guards.binding import did_not_bind
from jobctl.guards.gate import CORRUPT, NO_HANDLER, Refusal, log
from jobctl.guards.ledger import Ledger
from jobctl.model import Call, State, Verdict
from jobctl.systems.dramatiq.guard.actors import Actors
from jobctl.systems.dramatiq.guard.delivery import count_delivery
from jobctl.systems.dramatiq.guard.fence import Fence, is_taken
from jobctl.systems.dramatiq.guard.letters import REDIS_ID, Letters
from jobctl.systems.dramatiq.keys import DELAYED
from jobctl.systems.dramatiq.signatures import handler_of

_RETRY_EVERY, _SWEEP_EVERY = 1.0, 5.0  # seconds
_MISFIT = Refusal(Verdict.UNDECODABLE, "the arguments that reached the handler do not fit it")


class Consumer(dramatiq.Consumer):
    def __init__(
        self,
        broker: Any,
        actors: Actors,
        ledger: Ledger,
        fence: Fence,
        consume: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._broker, self._actors, self._ledger = broker, actors, ledger
        self._inner = consume(*args, **kwargs)
        self.ack, self.requeue = self._inner.ack, self._inner.requeue  # type: ignore[method-assign]
        self._letters = Letters(broker, self._inner.queue_name)
        # Quarantines that the store has refused so far, by Redis id. Their messages stay claimed.
        self._unparked: dict[Any, tuple[str | None, Parking]] = {}
        # Corrupt messages whose Redis id is still to be found. None is one that did decode.
        self._undecoded: list[object] = []
        self._fence, self._prefetch = fence, self._inner.prefetch
        self._fetched: deque[MessageProxy] = deque()
        self._next_try = self._next_sweep = self._next_count = 0.0
        fence.connecting()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __next__(self) -> MessageProxy | None:
        now = time.monotonic()
        if (self._unparked or self._undecoded) and now >= self._next_try:
            self._park_the_rest()
        if now >= self._next_sweep:
            self._sweep()
        if now >= self._next_count:
            self._make_room()
        if not self._fetched:
            # All of a fetch at once, so that the fence knows of every copy that it replaces.
            is_sound = self._take(now)
            while self._inner.message_cache:
                is_sound &= self._take(now)
            self._fence.polled()
            if not is_sound:
                self._park_the_rest()
        return self._fetched.popleft() if self._fetched else None

    def _take(self, now: float) -> bool:
        """False if the next message is corrupt."""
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
        if not _is_sound(message._message):
            self._inner.queued_message_ids.discard(message.message_id)
            self._undecoded.append(None)
            return False
        self._fence.fetched(message, self._letters, now)
        self._fetched.append(message)
        return True

    def _make_room(self) -> None:
        """Copies of delayed messages that were taken away must not fill the prefetch until due."""
        self._next_count = time.monotonic() + _RETRY_EVERY
        held, taken = len(self._inner.queued_message_ids), 0
        if held >= self._prefetch and self._inner.queue_name.endswith(DELAYED.decode()):
            with suppress(RedisError):
                taken = max(0, held - self._letters.count_claimed())
        self._inner.prefetch = self._prefetch + taken

    def _sweep(self) -> None:
        try:
            if self._letters.sweep():
                return  # there may be more
        except RedisError as error:
            log.warning("The records of dead letters were not swept: %r", error)
        self._next_sweep = time.monotonic() + _SWEEP_EVERY

    def nack(self, message: Any) -> None:
        actor, refusal = self._actors.find(message.actor_name), vars(message).get("jobctl_refusal")
        if actor is None and not refusal:
            refusal = NO_HANDLER
            count_delivery(self._ledger, message, Call(message.args, message.kwargs))
        if is_taken(message):
            is_over = False
        elif refusal and (delay := self._ledger.delay(str(message.message_id), refusal)):
            self._put_off(message, delay)
            is_over = False
        elif refusal:
            is_over = not self._quarantine(
                message.options[REDIS_ID], message.actor_name, refusal.parking()
            )
        else:
            self._bury(message, _failure(message._exception, actor))
            is_over = True
        self._inner.queued_message_ids.discard(message.message_id)
        # The Results middleware must not store a failure for a job that is not over.
        message.failed = is_over

    def _put_off(self, message: Any, delay: float) -> None:
        try:
            self._letters.put_off(message.options[REDIS_ID], int((time.time() + delay) * 1000))
        except Exception as error:
            log.error(
                "Job %s was not put off (%r), and goes back in line.", message.message_id, error
            )
            time.sleep(_RETRY_EVERY)
            self._inner.requeue([message])

    def _bury(self, message: Any, parking: Parking) -> None:
        """A job that has run must not go back in line, so Dramatiq takes over on any trouble."""
        try:
            self._park(message.options[REDIS_ID], message.actor_name, parking)
        except Exception as error:
            log.error("The cause of job %s was not recorded: %r", message.message_id, error)
            self._inner.nack(message)
            self._ledger.dropped(message.actor_name)

    def _quarantine(self, redis_id: Any, name: str | None, parking: Parking) -> bool:
        """Whether the job is kept, or will be."""
        try:
            return self._park(redis_id, name, parking)
        except Exception as error:
            log.error("Message %s stays claimed until it can be parked: %r", redis_id, error)
            self._unparked[redis_id] = name, parking
            self._next_try = time.monotonic() + _RETRY_EVERY
            return True

    def _park(self, redis_id: Any, name: str | None, parking: Parking) -> bool:
        if self._letters.park(redis_id, parking, is_plain=self._ledger.is_nearly_full()):
            log.warning("Message %s is %s: %s.", redis_id, parking.state, parking.reason)
            return True
        log.error("Message %s is a plain dead letter, as there is no room for its cause.", redis_id)
        self._ledger.dropped(name)
        return False

    def _find_corrupt(self) -> None:
        """A corrupt message does not say its Redis id, so look among this worker's claims."""
        for redis_id, raw in self._letters.claimed().items():
            if raw in self._undecoded or (None in self._undecoded and _decodes_unsound(raw)):
                self._unparked[redis_id] = None, CORRUPT.parking()
        self._undecoded.clear()

    def _park_the_rest(self) -> None:
        try:
            if self._undecoded:
                self._find_corrupt()
        except RedisError as error:
            log.error("A corrupt message stays claimed until it can be parked: %r", error)
            self._next_try = time.monotonic() + _RETRY_EVERY
        for redis_id in list(self._unparked):
            name, parking = self._unparked.pop(redis_id)
            self._quarantine(redis_id, name, replace(parking, at=time.time_ns() // 1_000_000))
            if redis_id in self._unparked:
                return

    def close(self) -> None:
        self._park_the_rest()
        try:
            self._inner.requeue(list(self._fetched))
            self._fetched.clear()
            while self._unparked:
                self._broker.do_requeue(self._inner.queue_name, self._unparked.popitem()[0])
        except Exception as error:
            log.error("Messages stay claimed until Dramatiq finds this worker gone: %r", error)
        self._inner.close()


def _failure(error: BaseException | None, actor: Any) -> Parking:
    if error is None:
        return Parking(State.DEAD, "rejected", "Middleware failed the message.")
    if isinstance(error, SkipMessage):
        return Parking.dead(error, "expired" if "age limit" in str(error) else "rejected")
    return _MISFIT.parking() if did_not_bind(handler_of(actor), error) else Parking.dead(error)


def _is_sound(message: Any) -> bool:
    """Whether a worker can route a decoded message, and acknowledge it."""
    return (
        isinstance(message.options, dict)
        and isinstance(message.kwargs, dict)
        and isinstance(message.message_id, Hashable)
        and isinstance(message.actor_name, str)
        and isinstance(message.queue_name, str)
        and isinstance(message.options.get(REDIS_ID, []), Hashable)
    )


def _decodes_unsound(raw: bytes) -> bool:
    """A decoder may fail for a moment, on a message that is running."""
    try:
        return not _is_sound(Message.decode(raw))
    except DecodeError:
        return False
