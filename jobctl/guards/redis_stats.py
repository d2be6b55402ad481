"""What a guard on Redis stores: that it is in use, its counts, and how long a job has waited."""

from collections.abc import Sequence
from typing import Any

import redis

from jobctl.formats.guard_records import (
    DROPPED_KEY,
    FORMAT,
    MEASURES,
    MOST_NAMES,
    NEARLY_FULL,
    OTHER_NAMES,
    STATS_KEY,
    storable,
)
from jobctl.guards import admission, time_limit
from jobctl.guards.admission import Refusal, log
from jobctl.guards.counters import Counters, Increment
from jobctl.guards.redis_client import GuardClient

NOW = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
"""

# ARGV: the format, 1 if a worker is writing, and then for each increment VERSION:NAME, its two
# numbers and its two ages in milliseconds ('' for none).
_ADD = (
    NOW
    + f"""
local function raise(field, value)
  if value > (tonumber(redis.call('HGET', KEYS[1], field)) or 0) then
    redis.call('HSET', KEYS[1], field, string.format('%d', value))
  end
end
raise('format', tonumber(ARGV[1]))
if ARGV[2] == '1' then raise('worker', now) end
for at = 3, #ARGV, 5 do
  local name = ARGV[at]
  if redis.call('HLEN', KEYS[1]) >= {MOST_NAMES * len(MEASURES)}
    and not redis.call('HGET', KEYS[1], 'enqueued:' .. name) then name = '0:{OTHER_NAMES}' end
  for offset, measure in ipairs({{'enqueued', 'dequeued'}}) do
    local age = tonumber(ARGV[at + offset + 2])
    redis.call('HINCRBY', KEYS[1], measure .. ':' .. name, ARGV[at + offset])
    if age then raise(measure .. '_at:' .. name, now - age) end
  end
end
"""
)

_DROPS_HOURS, _DROPS_FIELDS = 48, 1000

# ARGV: for each name, itself, its number and the age of the last in milliseconds. Jobs are dropped
# when Redis is full, and a script that has begun with a removal may still write then.
_DROP = (
    NOW
    + f"""
local hour = math.floor(now / 3600000)
redis.call('HDEL', KEYS[1], '')
for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  if (tonumber(field:match('^%d+')) or 0) < hour - {_DROPS_HOURS} then
    redis.call('HDEL', KEYS[1], field)
  end
end
for at = 1, #ARGV, 3 do
  local field = hour .. ':' .. ARGV[at]
  if redis.call('HLEN', KEYS[1]) >= {_DROPS_FIELDS} and not redis.call('HGET', KEYS[1], field) then
    field = hour .. ':{OTHER_NAMES}'
  end
  local number, last = (redis.call('HGET', KEYS[1], field) or ''):match('^(%d+):(%d+)$')
  last = math.max(tonumber(last) or 0, now - ARGV[at + 2])
  redis.call('HSET', KEYS[1], field, string.format('%d:%d', (number or 0) + ARGV[at + 1], last))
end
redis.call('EXPIRE', KEYS[1], {_DROPS_HOURS * 3600})
"""
)

# KEYS[1] holds when the job was first put off. ARGV: its life in seconds. Returns milliseconds.
_WAITED = (
    NOW
    + """
local since = tonumber(redis.call('GET', KEYS[1])) or now
redis.call('SET', KEYS[1], string.format('%d', since), 'EX', ARGV[1])
return now - since
"""
)
_MARK_LIFE = 86400  # seconds; it must outlast a long queue


class GuardStats:
    """Writes a guard's counts. `client` must add no prefix, and `prefix` ends as the queue's does.

    It opens one connection of its own, on first use, because the application's pool may have none
    to spare. So keep one instance for each server and prefix in a process. With `may_borrow` it
    uses the client's own pool instead.
    """

    def __init__(self, client: Any, prefix: str, *, may_borrow: bool = False) -> None:
        self.client = client if may_borrow else client and _with_one_connection(client)
        self._prefix = prefix
        self.counters, self._drops = Counters(self._add), Counters(self._add_drops)
        self._may_ask_info = True

    def announce(self) -> None:
        """Record that a guarded worker has started. It waits a limited time, and never raises."""
        if not time_limit.run_with_time_limit(self._write_announcement, time_limit.LONGEST_WAIT):
            log.warning("The guard has not yet recorded that it is in use: Redis is not answering.")

    def _write_announcement(self) -> None:
        try:
            self._add([])
        except Exception as error:
            log.warning("The guard could not record that it is in use: %r", error)

    def _add(self, increments: Sequence[Increment]) -> None:
        words: list[int | str] = [
            FORMAT,
            int(not increments or any(e.dequeued for e in increments)),
        ]
        for name, version, enqueued, dequeued, *ages in increments:
            words += [f"{version}:{name}", enqueued, dequeued]
            words += ["" if age is None else int(age * 1000) for age in ages]
        self.client.eval(_ADD, 1, self._prefix + STATS_KEY, *words)

    def is_nearly_full(self) -> bool:
        """Return whether Redis uses over 90% of its `maxmemory`. It never raises.

        A user who is denied INFO learns only whether Redis refuses writes already.
        """
        try:
            if self._may_ask_info:
                memory = self.client.info("memory")
                used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
                return bool(0 < memory.get("maxmemory", 0) * NEARLY_FULL < used)
            self.client.set(f"{self._prefix}jobctl:absent", "", xx=True)  # stores nothing
        except redis.ResponseError as error:
            if not self._may_ask_info:
                return "maxmemory" in str(error)
            if "info" in str(error).lower():  # denied or renamed, and not just busy
                self._may_ask_info = False
                return self.is_nearly_full()
        except Exception as error:
            log.warning("Redis did not say how full it is: %r", error)
        return False

    def dropped(self, name: str | None) -> None:
        """Count a job that the guard could not keep, for `jobctl check`. Never raises."""
        self._drops.dequeued(name or OTHER_NAMES, None)

    def _add_drops(self, increments: Sequence[Increment]) -> None:
        words: list[int | str] = []
        for each in increments:
            words += [each.name, each.dequeued, int((each.dequeued_ago or 0) * 1000)]
        self.client.eval(_DROP, 1, self._prefix + DROPPED_KEY, *words)

    def delay(self, job_id: str, refusal: Refusal) -> float | None:
        """Return the seconds to postpone a refused job, or None to quarantine it. Never raises.

        `job_id` must be the same at each delivery. A requeued job gets its whole hour again.
        """
        if not refusal.may_pass:
            return None
        key = f"{self._prefix}jobctl:put-off:{storable(job_id)}"
        try:
            waited = self.client.eval(_WAITED, 1, key, _MARK_LIFE) / 1000
            if waited >= admission.PATIENCE:
                self.client.delete(key)
        except Exception as error:
            log.warning("How long job %s has waited is not known: %r", job_id, error)
            waited = 0
        return refusal.delay(waited)


def _with_one_connection(client: Any) -> Any:
    if not (pool := getattr(client, "connection_pool", None)):
        return client  # a cluster's client has a pool for each node
    return GuardClient(pool)


class NoGuardStats(GuardStats):
    """Stats that store nothing, for the in-memory broker of an application's own tests."""

    def __init__(self) -> None:
        super().__init__(None, "")

    def _add(self, increments: Sequence[Increment]) -> None:
        pass

    _add_drops = _add

    def is_nearly_full(self) -> bool:
        return False
