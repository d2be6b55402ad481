"""Moves jobs that wait for a rate limit to their queues, after a write has freed a slot."""

from collections.abc import Sequence
from datetime import datetime

from jobctl.backends.redis import RedisServer
from jobctl.backends.redis.writes import PRELUDE
from jobctl.common.batches import batched
from jobctl.systems.rq.keys import Keys, write_time

_ADMISSIONS_PER_CALL = 200

# ARGV: the key prefix, the time as text and in seconds, and then rate limits. Each time that a
# limit is named, its longest waiter takes a free slot. RQ's own upkeep admits any that are left.
_ADMIT = """
local prefix, stamp, now = ARGV[1], ARGV[2], ARGV[3]
permit('LPUSH', prefix .. 'queue:', '')
permit('RPUSH', prefix .. 'queue:', '')

local function admit(limit)
  local allowed, waiting = limit .. ':allowed', limit .. ':rate_limited'
  local slots = tonumber(redis.call('HGET', limit, 'concurrency')) or 0
  for _ = 1, 5 do  -- past a few waiters that have since been deleted or cancelled
    local id = redis.call('ZRANGE', waiting, 0, 0)[1]
    if not id or redis.call('ZCARD', allowed) >= slots then return end
    local job = prefix .. 'job:' .. id
    local status, queue, at_front =
      unpack(redis.pcall('HMGET', job, 'status', 'origin', 'enqueue_at_front'))
    if status == 'rate_limited' and queue then
      if not holds(prefix .. 'queue:' .. queue, 'list') then return end
      redis.call(at_front == '1' and 'LPUSH' or 'RPUSH', prefix .. 'queue:' .. queue, id)
      redis.call('ZADD', allowed, now, id)
      redis.call('HSET', job, 'status', 'queued', 'enqueued_at', stamp)
      return redis.call('ZREM', waiting, id)
    end
    redis.call('ZREM', waiting, id)
  end
end
for at = 4, #ARGV do admit(prefix .. 'rl:' .. ARGV[at]) end
"""


class RateLimits:
    """The rate limits that one batch of writes touches, named once for each job."""

    def __init__(
        self, server: RedisServer, keys: Keys, names: Sequence[bytes], now: datetime
    ) -> None:
        self._server, self._keys, self._names, self._now = server, keys, names, now

    def require_access(self) -> None:
        """Raise if this user may not fill the slots, so that it is refused before any move."""
        if self._names:
            self._admit([])

    def fill_free_slots(self) -> None:
        for some in batched(self._names, _ADMISSIONS_PER_CALL):
            self._admit(some)

    def _admit(self, names: Sequence[bytes]) -> None:
        shared = (self._keys.prefix, write_time(self._now).encode(), int(self._now.timestamp()))
        self._server.script(PRELUDE + _ADMIT, self._keys.queues, (*shared, *names))
