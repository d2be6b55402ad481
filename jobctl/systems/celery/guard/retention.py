"""Limits the age and the total size of dead jobs, with a sweep that removes expired ones.

There is no index, since jobctl and older guards change the parked jobs without knowing of one.
The sweep scans them instead, a step at a time, removes those that have expired and adds up the
rest. It starts again every hour, and as soon as their number is not what the guard expects.
"""

from datetime import timedelta
from typing import NamedTuple

from jobctl.errors import UsageError
from jobctl.guards.redis_stats import NOW
from jobctl.systems.celery.dead_letters import EXPIRES_AT

KEEP_DEAD_FOR = timedelta(days=30)
MAX_DEAD_BYTES = 64 << 20

_LONGEST = timedelta(days=36_500)
_RECORDS_PER_STEP, _BYTES_PER_STEP = 200, 1 << 20

# KEYS: the parked jobs and the sweep's hash. ARGV[1]: milliseconds between passes. Returns 1 while
# the count is not settled. The fields of the hash:
#
#   bytes     what the dead jobs take            jobs      how many records there should be
#   swept_to  when the last whole pass began     next_at   when the next one is due
#   cursor, began_at, counted                    the pass that is under way
SWEEP = f"""{NOW}
local parked, sweep = KEYS[1], KEYS[2]
local function field(name) return tonumber(redis.call('HGET', sweep, name)) end
local function is_as_expected() return redis.call('HLEN', parked) == field('jobs') end

if redis.call('HLEN', parked) == 0 then
  redis.call('DEL', sweep)
  return 0
end
local cursor = redis.call('HGET', sweep, 'cursor')
if not cursor and is_as_expected() and now < (field('next_at') or 0) then return 0 end
-- A full Redis lets a script go on writing if it begins with a removal.
redis.call('HDEL', sweep, 'cursor')
if not cursor then
  redis.call('HSET', sweep, 'began_at', now, 'counted', 0, 'jobs', redis.call('HLEN', parked))
  redis.call('HSETNX', sweep, 'swept_to', now)
end

local swept_to, records, bytes = field('swept_to'), 0, 0
repeat
  local page = redis.call('HSCAN', parked, cursor or '0', 'COUNT', 1)
  cursor = page[1]
  for at = 1, #page[2], 2 do
    local record = page[2][at + 1]
    local head = record:sub(1, record:find('\\n', 1, true))
    local expires_at = tonumber(head:match('"{EXPIRES_AT}":(%d+)'))
    -- One that an earlier pass would have removed has been restored since, and is wanted.
    if expires_at and swept_to < expires_at and expires_at <= now then
      redis.call('HDEL', parked, page[2][at])
      redis.call('HINCRBY', sweep, 'jobs', -1)
    elseif expires_at then
      redis.call('HINCRBY', sweep, 'counted', #record)
    end
    bytes = bytes + #record
  end
  records = records + math.max(1, #page[2] / 2)
until cursor == '0' or records >= {_RECORDS_PER_STEP} or bytes >= {_BYTES_PER_STEP}

if cursor ~= '0' then
  redis.call('HSET', sweep, 'cursor', cursor)
  return 1
end
redis.call('HSET', sweep, 'bytes', field('counted'), 'swept_to', field('began_at'),
  'next_at', now + ARGV[1])
return is_as_expected() and 0 or 1
"""


class Retention(NamedTuple):
    """How long dead jobs are kept, and how many bytes they may take."""

    span: timedelta = KEEP_DEAD_FOR
    max_bytes: int = MAX_DEAD_BYTES

    @classmethod
    def of(cls, span: object, max_bytes: object) -> "Retention":
        """Validate the keywords of `install`, and return them as a Retention."""
        seconds = span.total_seconds() if isinstance(span, timedelta) else span
        if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 1):
            raise UsageError(
                f"keep_dead_for must be a timedelta or a number of seconds, at least one second, "
                f"not {span!r}."
            )
        if type(max_bytes) is not int or max_bytes < 0:
            raise UsageError(f"max_dead_bytes must be a whole number of bytes, not {max_bytes!r}.")
        return cls(timedelta(seconds=min(seconds, _LONGEST.total_seconds())), max_bytes)

    @property
    def between_sweeps(self) -> timedelta:
        return min(self.span / 10, timedelta(hours=1))
