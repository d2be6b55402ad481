"""Keeps the store's record of the jobs in this worker's memory, and obeys a withdrawal of one.

A job is recorded in the step that claims it, and that step takes the place of Kombu's. Where a
write fails, the job goes on and the record is put right at the next beat.
"""

import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import redis
from kombu.transport import virtual
from kombu.utils.json import dumps

from jobctl.batches import BATCH, batched
from jobctl.formats.guard import LEDGER_KEY, storable
from jobctl.guards.board import RedisBoard
from jobctl.guards.ledger import NOW
from jobctl.systems.celery.guard.broker import Broker
from jobctl.systems.celery.held import (
    HELD_KEY,
    MARK,
    STARTED,
    VISIBILITY,
    WAITING,
    WATCHED,
    WITHDRAWN_KEY,
    Held,
    Mark,
    identity,
    node_of,
)

# Seconds. A job that is due, and was claimed more recently, cannot have been withdrawn.
_FRESH = 0.5

# In each script, KEYS begin with this worker's held and withdrawn jobs. Each removes something
# first, since only then does a full Redis let it write.

# KEYS go on with the claims, their index, and the previous holder's held and withdrawn jobs. ARGV:
# the identity, its record, the tag, the time and the claim. Returns 1 if a copy was withdrawn here.
_CLAIM = """
local was_withdrawn = redis.call('SREM', KEYS[2], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
if #ARGV == 2 then return was_withdrawn end
redis.call('ZADD', KEYS[4], ARGV[4], ARGV[3])
redis.call('HSET', KEYS[3], ARGV[3], ARGV[5])
if KEYS[5] and redis.call('HEXISTS', KEYS[5], ARGV[1]) == 1 then
  redis.call('SADD', KEYS[6], ARGV[1])
end
return was_withdrawn
"""
# ARGV: the identity and its record. Returns 0 if it has been withdrawn.
_START = """
if redis.call('SISMEMBER', KEYS[2], ARGV[1]) == 1 then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
return 1
"""
_RELEASE = "redis.call('HDEL', KEYS[1], unpack(ARGV))"
# KEYS[3]: the ledger. ARGV: the visibility timeout. Returns the number of records, and withdrawals.
_BEAT = f"""{NOW}
redis.call('HDEL', KEYS[3], '{WATCHED}')
redis.call('HSET', KEYS[3], '{WATCHED}', string.format('%d', now), '{VISIBILITY}', ARGV[1])
return {{redis.call('HLEN', KEYS[1]), redis.call('SRANDMEMBER', KEYS[2], {BATCH})}}
"""


@dataclass(eq=False, slots=True)
class Holding:
    """One copy of a job. Celery may deliver a job again to a worker that still has it."""

    identity: str
    record: bytes
    message: Any
    has_eta: bool
    claimed_at: float | None = None  # None unless the store has named this worker as its holder
    taken_at: float = field(default_factory=time.monotonic)
    request: Any = None  # once it has started
    is_running: bool = False  # nothing can keep the pool from running it
    is_withdrawn: bool = False

    def is_over(self, channel: Any) -> bool:
        """For the many ways in which Celery gives a job up without running it to its end."""
        if self.request and (self.request._already_revoked or self.request._already_cancelled):
            return True
        is_dropped = self.message.acknowledged or self.message.channel is not channel
        return is_dropped and not self.is_running


class Holdings(RedisBoard):
    """Any thread may call it. It is the board too, since a fresh record vouches for it."""

    def __init__(self, broker: Broker, consumer: Any) -> None:
        super().__init__(broker.ledger.client, broker.prefix, self._has_jobs)
        self.worker_id = f"{storable(consumer.hostname)}/{secrets.token_hex(3)}"
        self.has_withdrawals = False
        self._broker, self._keys = broker, self._keys_of(broker, self.worker_id)
        self._mailbox = consumer.app.control.mailbox
        self._copies: dict[str, list[Holding]] = {}
        self._lock, self._is_behind = threading.RLock(), False
        self._channel: Any = None

    @staticmethod
    def _keys_of(broker: Broker, worker_id: str) -> tuple[str, str]:
        return broker.prefix + HELD_KEY + worker_id, broker.prefix + WITHDRAWN_KEY + worker_id

    def connected(self, channel: Any) -> None:
        """Redis may have restarted meanwhile, with an older record or none."""
        self._channel, self._is_behind = channel, True

    def claim(self, message: Any, list_key: bytes, held: Held, *, has_eta: bool) -> Holding:
        """Where the result has no `claimed_at`, Kombu has yet to make its own claim."""
        holding = Holding(identity(held.job.id, held.tag), held.dump(), message, has_eta)
        mark = Mark(self.worker_id, time.time(), list_key.decode())
        keys, claim = [*self._keys, *self._broker.claims], []
        if self._channel.ack_emulation:
            route = (message.delivery_info["exchange"], message.delivery_info["routing_key"])
            entry = dumps([{**message._raw, MARK: mark}, *route])  # type: ignore[no-untyped-call]
            claim = [message.delivery_tag, mark.claimed_at, entry]
        # An earlier holder's copy is withdrawn, so that a change to this one is a change to all.
        earlier = Mark.load(message._raw.get(MARK))
        if earlier and earlier.worker != self.worker_id:
            keys += self._keys_of(self._broker, earlier.worker)
        with self._lock:
            own = list(self._copies.get(holding.identity, ()))
            self._copies[holding.identity] = [*own, holding]
            words = (holding.identity, self._record(holding.identity), *claim)
            try:
                was_withdrawn = self._client.eval(_CLAIM, len(keys), *keys, *words)
            except redis.RedisError:
                self._is_behind = True
                return holding
            for copy in own:
                if was_withdrawn or (earlier and earlier.claimed_at == copy.claimed_at):
                    self._withdraw(copy)
        if claim:
            holding.claimed_at = mark.claimed_at
            virtual.QoS.append(self._channel.qos, message, message.delivery_tag)  # type: ignore[no-untyped-call]
        return holding

    def start(self, holding: Holding, request: Any = None) -> bool:
        """False if it has been withdrawn. Raises redis.RedisError where that cannot be told."""
        with self._lock:
            may_have_changed = holding.has_eta or time.monotonic() - holding.taken_at > _FRESH
            if may_have_changed and holding.claimed_at and not holding.is_withdrawn:
                words = (holding.identity, STARTED + holding.record)
                if not self._client.eval(_START, 2, *self._keys, *words):
                    self._withdraw(holding)
            if not holding.is_withdrawn:
                holding.request = request
            return not holding.is_withdrawn

    def run(self, holding: Holding, request: Any) -> None:
        with self._lock:
            holding.is_running, holding.request = True, request
            copies = self._copies.setdefault(holding.identity, [])
            if holding not in copies:  # it was taken for lost with a connection
                holding.message, self._is_behind = request.message, True
                copies.append(holding)

    def release(self, *holdings: Holding) -> None:
        with self._lock:
            gone = [each.identity for each in holdings if self._forget(each)]
            try:
                for some in batched(gone, BATCH):
                    self._client.eval(_RELEASE, 1, self._keys[0], *some)
            except redis.RedisError:
                self._is_behind = True

    def close(self) -> None:
        """The worker is leaving. A task that it has begun and not ended stays on record."""
        with self._lock:
            unbegun = (h for h in self._all() if not (h.request and h.request.time_start))
            self.release(*unbegun, *(h for h in self._all() if h.is_over(self._channel)))

    def post(self, worker_id: str, record: bytes, release: str | None) -> bool:
        with self._lock:
            self.release(*(each for each in self._all() if each.is_over(self._channel)))
        while self._catch_up():
            time.sleep(0)  # for a job that waits for the lock
        return super().post(worker_id, record, release)

    def _catch_up(self) -> bool:
        """True while there may be more to do."""
        with self._lock:
            keys = (*self._keys, self._broker.prefix + LEDGER_KEY)
            timeout = math.ceil(self._channel.visibility_timeout)
            stored, withdrawn = self._client.eval(_BEAT, 3, *keys, timeout)
            if withdrawn:
                copies = [c for each in withdrawn for c in self._copies.get(each.decode(), ())]
                self._withdraw(*copies)
                self._client.srem(self._keys[1], *withdrawn)
            elif self._is_behind or stored != len(self._copies):
                self._rewrite()
            return bool(withdrawn)

    def _rewrite(self) -> None:
        key = self._keys[0]
        stored = {k.decode(): v for k, v in self._client.hscan_iter(key, count=BATCH)}
        lacking = (each for each in self._copies if stored.get(each) != self._record(each))
        for some in batched(stored.keys() - self._copies.keys(), BATCH):
            self._client.hdel(key, *some)
        for some in batched(lacking, BATCH):
            self._client.hset(key, mapping={each: self._record(each) for each in some})
        self._is_behind = False

    def withdraw(self, worker_id: str) -> None:
        """Remove all trace of this worker at its exit, or of another that has long been silent."""
        if worker_id == self.worker_id:
            with self._lock:
                self._rewrite()
        if self._has_jobs(worker_id):
            return
        # A mailbox that outlived the record would pass for a worker without the guard.
        channel, mailbox = self._channel, self._mailbox.get_queue(node_of(worker_id))
        bindings = self._broker.prefix + channel.keyprefix_queue % mailbox.exchange.name
        self._client.srem(bindings, channel.sep.join(["", "", mailbox.name]))
        self._client.unlink(*self._keys_of(self._broker, worker_id))
        super().withdraw(worker_id)

    def _has_jobs(self, worker_id: str) -> bool:
        """Beyond copies of those that another worker has taken over."""
        held, withdrawn = self._keys_of(self._broker, worker_id)
        pages = batched((each for each, _ in self._client.hscan_iter(held, count=BATCH)), BATCH)
        return not all(all(self._client.smismember(withdrawn, page)) for page in pages)

    def _all(self) -> list[Holding]:
        return [each for copies in self._copies.values() for each in copies]

    def _record(self, of: str) -> bytes:
        copies = self._copies[of]
        return (STARTED if any(each.request for each in copies) else WAITING) + copies[-1].record

    def _withdraw(self, *copies: Holding) -> None:
        waiting = [each for each in copies if not each.request]
        for each in waiting:
            each.is_withdrawn = self.has_withdrawals = True
        self.release(*waiting)

    def _forget(self, holding: Holding) -> bool:
        """True if it was the last copy."""
        copies = self._copies.get(holding.identity, [])
        if holding not in copies:
            return False
        copies.remove(holding)
        holding.message = holding.request = None
        if not copies:
            del self._copies[holding.identity]
        return not copies


def forget(message: Any) -> None:
    """Free its prefetch slot. `message.ack()` could remove a claim that is by now another's."""
    qos = message.channel.qos
    try:
        if qos.get(message.delivery_tag) is message:
            virtual.QoS.ack(qos, message.delivery_tag)  # type: ignore[no-untyped-call]
    except KeyError:
        pass
