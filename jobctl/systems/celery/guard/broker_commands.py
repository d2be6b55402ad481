"""The guard's own reads and writes on the Redis broker."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import redis

from jobctl.formats.guard_records import FailureRecord, storable
from jobctl.guards.redis_stats import NOW, GuardStats
from jobctl.model import State
from jobctl.systems.celery.dead_letters import (
    EXPIRES_AT,
    FOLLOWED_KEY,
    PARKED_KEY,
    RUNS_KEY,
    SWEEP_KEY,
    parked_record,
)
from jobctl.systems.celery.guard.retention import SWEEP, Retention

MOST_LOST_RUNS = 5
RUNS_LIFE = 30 * 86400  # seconds. It must outlast a visibility timeout and a long queue
_MILLISECOND = timedelta(milliseconds=1)
_MOST_STEPS = 250  # of the sweep, while a dead job waits for room

# KEYS are the claimed messages, their index and, in a move, where the message goes. ARGV[1] is its
# delivery tag. In a move the claim goes last, so that a script that fails has lost nothing.
_RELEASE = """
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('ZREM', KEYS[2], ARGV[1])
"""
# ARGV[2]: when it was claimed, or ''. ARGV[3]: the message. Once the visibility timeout has given
# it to another worker, it is no longer this one's to move.
_PUT_BACK = f"""
if ARGV[2] ~= '' and tonumber(redis.call('ZSCORE', KEYS[2], ARGV[1])) ~= tonumber(ARGV[2]) then
  return
end
redis.call('LPUSH', KEYS[3], ARGV[3])
{_RELEASE}"""
# A second delivery replaces the first. Another job with the same id is kept beside it.
_FIELD_OF = """
local function field_of(parked, id, digest)
  local earlier = redis.call('HGET', parked, id)
  return earlier and not earlier:find(digest, 1, true) and id .. '~' .. digest or id
end
"""
# KEYS[4]: the followed jobs, [5]: the sweep's hash. ARGV[2]: the record, [3]: the job's id,
# [4]: its delivery's digest, [5]: the id that it is followed by, [6]: the bytes that dead jobs may
# take, or '' if it is not one. Returns 0 if there is no room.
_PARK = f"""{NOW}{_FIELD_OF}
local id, room, sweep = field_of(KEYS[3], ARGV[3], ARGV[4]), tonumber(ARGV[6]), KEYS[5]
local is_new = redis.call('HEXISTS', KEYS[3], id) == 0
local taken = tonumber(redis.call('HGET', sweep, 'bytes')) or 0
if is_new and room and taken + #ARGV[2] > room then return 0 end
redis.call('HSET', KEYS[3], id, ARGV[2])
{_RELEASE}
redis.call('HDEL', KEYS[4], ARGV[5])
redis.call('HSETNX', sweep, 'swept_to', now)
if not is_new then
  redis.call('HDEL', sweep, 'next_at')
  return 1
end
redis.call('HINCRBY', sweep, 'jobs', 1)
if room then
  redis.call('HINCRBY', sweep, 'bytes', #ARGV[2])
  redis.call('HINCRBY', sweep, 'counted', #ARGV[2])
end
return 1
"""
# KEYS[1]: the followed jobs. It is not made again once it has expired.
_RETRYING = """
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], ARGV[1], 'retrying')
end
"""
_FINISHED = "redis.call('HDEL', KEYS[1], ARGV[1])"
# KEYS[1]: the count of runs.
_RUN_BEGAN = f"""
redis.call('INCR', KEYS[1])
redis.call('EXPIRE', KEYS[1], {RUNS_LIFE})
"""
# KEYS: the count of runs, and the parked jobs. ARGV: the job's id and its delivery's digest. Runs
# that outlast the visibility timeout look lost, so one that ends after all unparks the job.
_RUN_ENDED = f"""{_FIELD_OF}
if (tonumber(redis.call('GET', KEYS[1])) or 0) >= {MOST_LOST_RUNS} then
  redis.call('HDEL', KEYS[2], field_of(KEYS[2], ARGV[1], ARGV[2]))
end
redis.call('DEL', KEYS[1])
"""


class Script(NamedTuple):
    """One call of a Lua script, which can wait to share a round trip with others."""

    source: str
    keys: Sequence[str]
    args: Sequence[Any] = ()

    def send(self, client: Any) -> Any:
        """Run it on a client, or add it to a pipeline."""
        return client.eval(self.source, len(self.keys), *self.keys, *self.args)


class PoppedMessage(NamedTuple):
    """A message that a worker has popped, with its list and its exact bytes."""

    list_key: bytes  # without the prefix
    raw: bytes
    job_id: str
    name: str | None = None
    tag: str = ""  # of Kombu's claim on it
    followed_as: str = ""  # where `jobctl requeue` put it there

    @property
    def digest(self) -> str:
        """Return a hash that stays the same on redelivery, and changes on a retry or a requeue."""
        return hashlib.sha256(storable(f"{self.job_id} {self.tag}").encode()).hexdigest()[:12]


class BrokerCommands:
    """Parks jobs, puts them back and counts their runs. Each call may raise redis.RedisError."""

    def __init__(self, app: Any, retention: Retention) -> None:
        # Kombu deals with TLS and Sentinel. GuardStats opens the one lasting connection.
        with app.connection_for_write() as connection:
            channel = connection.default_channel
            self._pool = channel.pool  # which a connection through Sentinel refers to weakly
        self.prefix = prefix = channel.global_keyprefix
        self.stats = GuardStats(redis.Redis(connection_pool=self._pool), prefix)
        self._client, self._retention = self.stats.client, retention
        self.claims = (prefix + channel.unacked_key, prefix + channel.unacked_index_key)
        self._parked, self._followed = prefix + PARKED_KEY, prefix + FOLLOWED_KEY
        self._sweep = prefix + SWEEP_KEY

    def put_back(self, delivery: PoppedMessage, claimed_at: float | None = None) -> None:
        """Move a claimed message to the back of its queue.

        With `claimed_at`, do nothing if another worker has claimed it since.
        """
        keys = (*self.claims, self.prefix.encode() + delivery.list_key)
        self._client.eval(_PUT_BACK, len(keys), *keys, delivery.tag, claimed_at or "", delivery.raw)

    def park(self, delivery: PoppedMessage, failure: FailureRecord) -> bool:
        """Park a job and give up its claim, in one step. False if dead jobs have no more room."""
        if failure.state is not State.DEAD:
            return self._park(delivery, failure, room="")
        expires_at = time.time_ns() // 1_000_000 + self._retention.span // _MILLISECOND
        failure, room = replace(failure, native={EXPIRES_AT: expires_at}), self._retention.max_bytes
        is_sweeping = self.sweep()
        if self._park(delivery, failure, room):
            return True
        if not is_sweeping:
            return False
        # Someone may have made room, which only the end of the sweep shows.
        for _ in range(_MOST_STEPS):
            if not self.sweep():
                break
        return self._park(delivery, failure, room)

    def _park(self, delivery: PoppedMessage, failure: FailureRecord, room: int | str) -> bool:
        native = {**failure.native, "list": delivery.list_key.decode(), "delivery": delivery.digest}
        record = parked_record(replace(failure, native=native), delivery.raw)
        keys = (*self.claims, self._parked, self._followed, self._sweep)
        words = (record, storable(delivery.job_id), delivery.digest, delivery.followed_as, room)
        return bool(self._client.eval(_PARK, len(keys), *keys, delivery.tag, *words))

    def sweep(self) -> bool:
        """Run one step of the retention sweep, if one is due. True while more steps remain."""
        return bool(self.sweep_script().send(self._client))

    def sweep_script(self) -> Script:
        pause = self._retention.between_sweeps // _MILLISECOND
        return Script(SWEEP, [self._parked, self._sweep], [pause])

    def ack_script(self, tag: str) -> Script:
        """Return the script that removes a claim, as Kombu's acknowledgement does."""
        return Script(_RELEASE, self.claims, [tag])

    def report(self, followed_as: str, *, is_retrying: bool) -> None:
        """Tell a waiting `jobctl requeue` how the run of a requeued job ended."""
        self.report_script(followed_as, is_retrying=is_retrying).send(self._client)

    def report_script(self, followed_as: str, *, is_retrying: bool) -> Script:
        """Return the script that `report` runs."""
        return Script(_RETRYING if is_retrying else _FINISHED, [self._followed], [followed_as])

    def run_began(self, delivery: PoppedMessage) -> None:
        """Add one to the message's count of unfinished runs."""
        Script(_RUN_BEGAN, [self.runs_key(delivery)]).send(self._client)

    def run_ended(self, delivery: PoppedMessage) -> None:
        """Clear the message's count of unfinished runs."""
        self.run_ended_script(delivery).send(self._client)

    def run_ended_script(self, delivery: PoppedMessage) -> Script:
        keys = [self.runs_key(delivery), self._parked]
        return Script(_RUN_ENDED, keys, [storable(delivery.job_id), delivery.digest])

    def lost_runs(self, delivery: PoppedMessage) -> int:
        """Return how many runs of the message began and never ended."""
        return int(self._client.get(self.runs_key(delivery)) or 0)

    def runs_key(self, delivery: PoppedMessage) -> str:
        return f"{self.prefix}{RUNS_KEY}{delivery.digest}"
