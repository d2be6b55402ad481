"""Records in Redis which jobs this worker has in memory, and drops those that jobctl withdraws.

A job is recorded in the step that claims it, which replaces Kombu's. If a write fails, the job goes
on, and the worker publishes the failure until the record is correct again.

A job gets one round trip beyond Kombu's own. If it has had that one by its end, the writes about
its end wait for the next call: an acknowledgement, a claim, or the worker's two-second timer.
"""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import redis
from kombu.transport import virtual
from kombu.utils.json import dumps

from jobctl.common.batches import BATCH, batched
from jobctl.formats.guard_records import STATS_KEY, storable
from jobctl.formats.worker_records import BEAT
from jobctl.guards import recording_failures
from jobctl.guards.admission import log
from jobctl.guards.redis_heartbeat import RedisHeartbeatStore
from jobctl.guards.redis_stats import NOW
from jobctl.systems.celery.guard.broker_commands import (
    RUNS_LIFE,
    BrokerCommands,
    PoppedMessage,
    Script,
)
from jobctl.systems.celery.inflight_records import (
    HELD_KEY,
    MARK,
    STARTED,
    TRACKED_AT,
    VISIBILITY,
    WAITING,
    WITHDRAWN_KEY,
    ClaimMark,
    InflightRecord,
    identity,
    node_of,
)

# Seconds. A job that is due, and was claimed more recently, cannot have been withdrawn.
_RECENT_CLAIM = 0.5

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
# KEYS[3], if given: the count of its runs. ARGV: the identity and its record. Returns 0 if it has
# been withdrawn.
_START = f"""
if redis.call('SISMEMBER', KEYS[2], ARGV[1]) == 1 then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
if KEYS[3] then redis.call('SET', KEYS[3], 1, 'EX', {RUNS_LIFE}, 'NX') end
return 1
"""
_RELEASE = "redis.call('HDEL', KEYS[1], unpack(ARGV))"
# KEYS[3]: the guard's stats. ARGV: the visibility timeout.
# Returns the number of records, and the withdrawals.
_BEAT = f"""{NOW}
redis.call('HDEL', KEYS[3], '{TRACKED_AT}')
redis.call('HSET', KEYS[3], '{TRACKED_AT}', string.format('%d', now), '{VISIBILITY}', ARGV[1])
return {{redis.call('HLEN', KEYS[1]), redis.call('SRANDMEMBER', KEYS[2], {BATCH})}}
"""


@dataclass(eq=False, slots=True)
class InflightJob:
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
    has_had_round_trip: bool = False  # one that a worker without the guard would not have made
    undo_count: Script | None = None  # while a run has been counted that has not begun
    pool_calls: list[object] = field(default_factory=list)  # by its task's own Strategy

    @property
    def is_acknowledged(self) -> bool:
        return (message := self.message) is None or bool(message.acknowledged)

    def is_over(self, channel: Any) -> bool:
        """Return whether Celery has dropped the job: revoked, cancelled or lost with a channel."""
        if self.request and (self.request._already_revoked or self.request._already_cancelled):
            return True
        is_dropped = self.is_acknowledged or self.message.channel is not channel
        return is_dropped and not (self.is_running or self.pool_calls)


class InflightTracker(RedisHeartbeatStore):
    """Tracks one worker's jobs. Any thread may call it.

    It also stores the worker's heartbeat, since a fresh heartbeat says that the job record is
    complete.
    """

    def __init__(self, broker: BrokerCommands, consumer: Any) -> None:
        super().__init__(broker.stats.client, broker.prefix, self._has_jobs)
        self.worker_id = f"{storable(consumer.hostname)}/{secrets.token_hex(3)}"
        self.has_withdrawals = False
        self._broker, self._keys = broker, self._keys_of(broker, self.worker_id)
        self._mailbox = consumer.app.control.mailbox
        self._copies: dict[str, list[InflightJob]] = {}
        self._lock, self._is_behind = threading.RLock(), False
        self._ended: deque[tuple[InflightJob, Sequence[Script]]] = deque()
        self._has_reported_failure = False
        self.with_own_strategy: set[InflightJob] = set()
        self._channel: Any = None

    @staticmethod
    def _keys_of(broker: BrokerCommands, worker_id: str) -> tuple[str, str]:
        """Return the keys of a worker's held jobs and of its withdrawn jobs."""
        return broker.prefix + HELD_KEY + worker_id, broker.prefix + WITHDRAWN_KEY + worker_id

    def connected(self, channel: Any) -> None:
        """Use a new channel, and rewrite the record at the next beat, as Redis may have lost it."""
        self._channel, self._is_behind = channel, True

    def claim(
        self, message: Any, list_key: bytes, held: InflightRecord, *, has_eta: bool
    ) -> InflightJob:
        """Record a job and claim it. If the result has no `claimed_at`, Kombu has yet to claim."""
        if not self._channel.ack_emulation:
            return self.record(message, held)
        inflight = InflightJob(identity(held.job.id, held.tag), held.dump(), message, has_eta)
        mark = ClaimMark(self.worker_id, time.time(), list_key.decode())
        route = (message.delivery_info["exchange"], message.delivery_info["routing_key"])
        entry = dumps([{**message._raw, MARK: mark}, *route])  # type: ignore[no-untyped-call]
        earlier = ClaimMark.load(message._raw.get(MARK))
        if self._add(inflight, [message.delivery_tag, mark.claimed_at, entry], earlier):
            inflight.claimed_at = mark.claimed_at
            virtual.QoS.append(self._channel.qos, message, message.delivery_tag)  # type: ignore[no-untyped-call]
        return inflight

    def record(self, message: Any, held: InflightRecord) -> InflightJob:
        """Record a job whose claim, if it has one, is Kombu's."""
        inflight = InflightJob(identity(held.job.id, held.tag), held.dump(), message, has_eta=False)
        inflight.has_had_round_trip = True
        self._add(inflight, [], None)
        return inflight

    def _add(self, inflight: InflightJob, claim: list[Any], earlier: ClaimMark | None) -> bool:
        """Track a job, and write its record. False if the write failed."""
        keys = [*self._keys, *self._broker.claims]
        # An earlier holder's copy is withdrawn, so that a change to this one is a change to all.
        if earlier and earlier.worker != self.worker_id:
            keys += self._keys_of(self._broker, earlier.worker)
        try:
            with self._lock:
                own = list(self._copies.get(inflight.identity, ()))
                self._copies[inflight.identity] = [*own, inflight]
                words = (inflight.identity, self._record(inflight.identity), *claim)
                was_withdrawn = self._send(Script(_CLAIM, keys, words))
                for copy in own:
                    if was_withdrawn or (earlier and earlier.claimed_at == copy.claimed_at):
                        self._withdraw(copy)
        except Exception as error:
            self._report_failure(error, wait=not self._record_through_kombu(inflight))
            return False
        return True

    def _record_through_kombu(self, inflight: InflightJob) -> bool:
        """Write a job's record on Kombu's connection, after the guard's own has failed."""
        with suppress(Exception), self._channel.conn_or_acquire() as client:
            client.hset(HELD_KEY + self.worker_id, inflight.identity, STARTED + inflight.record)
            return True
        return False

    def _report_failure(self, error: Exception | None, *, wait: bool = True) -> None:
        """Publish that the record lacks a job. Call it without the lock, which a beat needs."""
        self._is_behind = self._has_reported_failure = True
        recording_failures.report(self, "the jobs that it holds", error, wait=wait)

    def start(
        self, inflight: InflightJob, request: Any = None, count: PoppedMessage | None = None
    ) -> bool:
        """Mark a job as started. False if it has been withdrawn.

        If this takes a round trip, that also counts the first run of `count`. Raises
        redis.RedisError if the store cannot be asked.
        """
        with self._lock:
            may_have_changed = (
                inflight.has_eta or time.monotonic() - inflight.taken_at > _RECENT_CLAIM
            )
            if may_have_changed and inflight.claimed_at and not inflight.is_withdrawn:
                keys = [*self._keys, self._broker.runs_key(count)] if count else self._keys
                if not self._send(
                    Script(_START, keys, (inflight.identity, STARTED + inflight.record))
                ):
                    self._withdraw(inflight)
                elif count:
                    inflight.undo_count = self._broker.run_ended_script(count)
                inflight.has_had_round_trip = True
            if not inflight.is_withdrawn:
                inflight.request = request
            return not inflight.is_withdrawn

    def run(self, inflight: InflightJob, request: Any) -> None:
        """Keep a job on record until it is released, even once it has been acknowledged."""
        inflight.is_running, inflight.request = True, request
        if inflight.message and inflight.message.channel is self._channel:
            return
        with self._lock:
            copies = self._copies.setdefault(inflight.identity, [])
            if inflight in copies:
                return
            # It was taken for lost with a connection.
            inflight.message, inflight.request = request.message, request
            copies.append(inflight)
        self._report_failure(None)

    def keep_during_pool_call(self) -> Callable[[], None] | None:
        """Keep on record each job that a task's own Strategy may now be handing to the pool.

        Return what to call when that call has ended, or None if there is no such job.
        """
        call = object()
        kept = [each for each in self.with_own_strategy.copy() if not each.is_acknowledged]
        for inflight in kept:
            inflight.pool_calls.append(call)

        def end() -> None:
            for inflight in kept:
                if call in inflight.pool_calls:
                    inflight.pool_calls.remove(call)

        return end if kept else None

    def release(self, *tracker: InflightJob) -> None:
        """Remove jobs from the record."""
        for inflight in tracker:
            self.release_later(inflight)
        self.flush()

    def release_later(self, inflight: InflightJob, scripts: Sequence[Script] = ()) -> None:
        """Have the next round trip remove a job from the record, and run `scripts`."""
        self._ended.append((inflight, scripts))

    def flush(self) -> None:
        """Send the writes that wait. If another thread is writing, they wait for the next call."""
        if self._ended:
            with suppress(redis.RedisError):
                self._if_free(self._send)

    def send_if_free(self, script: Script) -> bool:
        """Run a script with the writes that wait. False if another thread is writing."""
        return self._if_free(lambda: self._send(script))

    def acknowledge(self, qos: Any, tag: str) -> bool:
        """Send Kombu's acknowledgement with the writes that wait. False if it is left to Kombu."""
        channel = self._channel
        if not (self._ended and channel.ack_emulation) or channel.closed or qos is not channel.qos:
            return False
        if not self.send_if_free(self._broker.ack_script(tag)):
            return False
        virtual.QoS.ack(qos, tag)  # type: ignore[no-untyped-call]
        return True

    def _if_free(self, work: Callable[[], object], timeout: float = 0) -> bool:
        """Do `work` under the lock. False if another thread has that.

        Celery's handler for a cold shutdown waits for the pool, and may have interrupted the
        lock's holder. So nothing that ends a job may wait for the lock.
        """
        try:
            if is_free := self._lock.acquire(timeout=timeout):
                work()
            return is_free
        finally:
            with suppress(RuntimeError):  # it was not acquired
                self._lock.release()

    def _send(self, script: Script | None = None) -> Any:
        """Run the writes that wait and then `script`, in one round trip, and return its reply."""
        try:
            if not (waiting := self._take_ended()):
                return script and script.send(self._client)
            pipeline = self._client.pipeline(transaction=False)
            for each in waiting:
                each.send(pipeline)
            if script:
                script.send(pipeline)
            replies = pipeline.execute(raise_on_error=False)
        except BaseException:
            self._is_behind = True
            raise
        reply = replies.pop() if script else None
        if errors := [each for each in [*replies, reply] if isinstance(each, Exception)]:
            self._is_behind = True
            if errors[-1] is reply:
                raise errors[-1]
            log.warning("The end of a job was not recorded: %r", errors[0])
        return reply

    def _take_ended(self) -> list[Script]:
        """Forget the jobs that have ended, and return the writes that say so."""
        gone, scripts = [], list[Script]()
        with suppress(IndexError):
            while True:
                inflight, more = self._ended.popleft()
                scripts += more
                if inflight.undo_count:
                    scripts.append(inflight.undo_count)
                if self._forget(inflight):
                    gone.append(inflight.identity)
        return [
            *(Script(_RELEASE, self._keys[:1], some) for some in batched(gone, BATCH)),
            *scripts,
        ]

    def close(self) -> None:
        """Release jobs as the worker exits. One that has begun and not ended stays on record."""
        with self._lock:
            unbegun = (h for h in self._all() if not (h.request and h.request.time_start))
            self.release(*unbegun, *(h for h in self._all() if h.is_over(self._channel)))
        if self._has_reported_failure:
            with suppress(redis.RedisError):
                self._catch_up()

    def post(self, worker_id: str, record: bytes, release: str | None) -> bool:
        """Bring the record of the jobs up to date, and then write the worker's own."""
        was_reported = self._has_reported_failure
        try:
            self._catch_up()
        except Exception as error:
            self._report_failure(error)
            if not was_reported:  # `record` does not mention the failure. The next one will.
                raise
        return super().post(worker_id, record, release)

    def _catch_up(self) -> None:
        """Release the jobs that Celery has dropped, apply withdrawals and repair the record."""
        if not self._if_free(self._release_dropped, BEAT):
            raise redis.TimeoutError("Another of the guard's calls has not ended.")
        while self._catch_up_step():
            time.sleep(0)  # for a job that waits for the lock

    def _release_dropped(self) -> None:
        for inflight in self._all():
            if inflight.is_over(self._channel):
                self.release_later(inflight)

    def _catch_up_step(self) -> bool:
        """Apply one batch of withdrawals, or else repair the record. True if more may remain."""
        with self._lock:
            keys = (*self._keys, self._broker.prefix + STATS_KEY)
            timeout = math.ceil(self._channel.visibility_timeout)
            stored, withdrawn = self._send(Script(_BEAT, keys, [timeout]))
            if withdrawn:
                copies = [c for each in withdrawn for c in self._copies.get(each.decode(), ())]
                self._withdraw(*copies)
                self._client.srem(self._keys[1], *withdrawn)
                return True
            if self._is_behind or stored != len(self._copies):
                self._rewrite()
            self._has_reported_failure = False
            recording_failures.settle(self)
            return False

    def _rewrite(self) -> None:
        """Make the stored record match the jobs in memory."""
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
        """Return whether a worker holds any job that has not been withdrawn from it."""
        held, withdrawn = self._keys_of(self._broker, worker_id)
        pages = batched((each for each, _ in self._client.hscan_iter(held, count=BATCH)), BATCH)
        return not all(all(self._client.smismember(withdrawn, page)) for page in pages)

    def _all(self) -> list[InflightJob]:
        return [each for copies in self._copies.values() for each in copies]

    def _record(self, job: str) -> bytes:
        """Return the value to store for the job with this identity."""
        copies = self._copies[job]
        return (STARTED if any(each.request for each in copies) else WAITING) + copies[-1].record

    def _withdraw(self, *copies: InflightJob) -> None:
        """Mark as withdrawn, and release, the copies that have not started."""
        waiting = [each for each in copies if not each.request]
        for each in waiting:
            each.is_withdrawn = self.has_withdrawals = True
        self.release(*waiting)

    def _forget(self, inflight: InflightJob) -> bool:
        """Stop tracking one copy of a job. True if it was the last copy."""
        copies = self._copies.get(inflight.identity, [])
        if inflight not in copies:
            return False
        copies.remove(inflight)
        self.with_own_strategy.discard(inflight)
        inflight.message = inflight.request = inflight.undo_count = None
        if not copies:
            del self._copies[inflight.identity]
        return not copies


def free_prefetch_slot(message: Any) -> None:
    """Free a message's prefetch slot without touching Redis.

    `message.ack()` could remove a claim that by now belongs to another worker.
    """
    qos = message.channel.qos
    try:
        if qos.get(message.delivery_tag) is message:
            virtual.QoS.ack(qos, message.delivery_tag)  # type: ignore[no-untyped-call]
    except KeyError:
        pass
