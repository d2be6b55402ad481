"""Pauses and resumes a queue, as `Queue.pause` and `Queue.resume` do in BullMQ and Bull."""

from jobctl.backends.redis import RedisServer
from jobctl.backends.redis.writes import PRELUDE
from jobctl.errors import StoreDown, StoreError, WriteRefused
from jobctl.systems.bullmq.keys import EVENT_LIMIT, TICKS_PER_MS, USUAL_EVENT_LIMIT

_DONE, _AGAIN = 1, 2
_MOVED_AT_ONCE = 5000

# ARGV: the queue's base, `paused` or `resumed`, and whether the queue is Bull's.
# Returns 0 if the queue already was so, _DONE, or _AGAIN while there are more jobs to move.
_SET_PAUSED = f"""
local base, event, is_bull = ARGV[1], ARGV[2], ARGV[3] == '1'
local meta, wait, aside = base .. 'meta', base .. 'wait', base .. 'paused'
local marker, bull_flag = base .. 'marker', base .. 'meta-paused'
local pauses, commands = event == 'paused', {{}}
local function has(key) return redis.call('EXISTS', key) == 1 end
local function add(...) commands[#commands + 1] = {{...}} end
local function run()
  for _, command in ipairs(commands) do permit(unpack(command)) end
  for _, command in ipairs(commands) do redis.call(unpack(command)) end
end

local is_paused = redis.call('HEXISTS', meta, 'paused') == 1
if is_bull then is_paused = has(bull_flag) end
if is_paused == pauses then return 0 end

-- Release 6 pauses `wait` where it is, and resumes either way. The others rename one list over
-- the other, so a queue of an unknown release is paused as they do it.
local is_in_place = string.match(redis.call('HGET', meta, 'version') or '', ':(%d+)') == '6'
local has_wait, has_aside = has(wait), has(aside)
if not (pauses and is_in_place) then
  if has_wait and has_aside then
    -- Clients of two releases have filled both lists, and a rename would lose one of them.
    local ids = redis.call('LRANGE', aside, 0, {_MOVED_AT_ONCE - 1})
    add('RPUSH', wait, unpack(ids))
    add('LTRIM', aside, #ids, -1)
    if redis.call('LLEN', aside) > #ids then
      run()
      return {_AGAIN}
    end
  elseif has_aside and not pauses then
    add('RENAME', aside, wait)
  end
  if has_wait and pauses then add('RENAME', wait, aside) end
end

if pauses then add('HSET', meta, 'paused', 1) else add('HDEL', meta, 'paused') end
if is_bull then
  if pauses then add('SET', bull_flag, 1) else add('DEL', bull_flag) end
  add('PUBLISH', base .. event, event)
else
  -- An idle worker sleeps on `marker`, until the time that it holds.
  local next_due = redis.call('ZRANGE', base .. 'delayed', 0, 0, 'WITHSCORES')[2]
  if pauses then
    add('DEL', marker)
  elseif has_wait or has_aside or has(base .. 'prioritized') then
    add('ZADD', marker, 0, '0')
  elseif next_due then
    add('ZADD', marker, next_due / {TICKS_PER_MS}, '1')
  end
  -- BullMQ's own client sets this as it opens a queue, and jobctl knows a queue by it.
  if not has(meta) then add('HSET', meta, '{EVENT_LIMIT}', {USUAL_EVENT_LIMIT}) end
  add('XADD', base .. 'events', '*', 'event', event)
end
run()
return {_DONE}
"""


def set_paused(server: RedisServer, base: bytes, is_paused: bool, *, is_bull: bool) -> bool:
    """Pause or resume the queue with this base, and return False if it already was so."""
    words = (base, "paused" if is_paused else "resumed", int(is_bull))
    reply = _AGAIN
    try:
        while reply == _AGAIN:
            reply = server.script(PRELUDE + _SET_PAUSED, base + b"meta", words)
    except StoreDown:
        raise
    except StoreError as error:
        raise WriteRefused(str(error)) from None
    return bool(reply == _DONE)
