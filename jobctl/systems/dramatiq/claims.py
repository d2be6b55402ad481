"""The Lua steps with which a write checks a worker's claim on a message, or ends that claim."""

from jobctl.backends.redis import Command, expect
from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.model import Job, SkipReason
from jobctl.systems.dramatiq.job_format import location_of
from jobctl.systems.dramatiq.keys import CLAIMS, DELAYED, HEARTBEATS, RECALLED

# KEYS[1] is the heartbeats, where Dramatiq keeps every worker that holds a message. `consumed` is
# a queue or its delay queue, and `id` a Redis id.
STEPS = f"""
local prefix = KEYS[1]:sub(1, -{len(HEARTBEATS) + 1})
local records, known = prefix .. '{WORKERS_KEY}', {{}}
local function claims(worker, consumed)
  return prefix .. '{CLAIMS.decode()}' .. worker .. '.' .. consumed
end
local function has(worker, consumed, id)
  return redis.call('SISMEMBER', claims(worker, consumed), id) == 1
end

-- Small sets of claims are read once for a call, and large ones are asked about each message.
local function holder_of(consumed, id)
  if not known[consumed] then
    local holders, large = {{}}, {{}}
    for _, worker in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
      local key = claims(worker, consumed)
      local size = redis.call('SCARD', key)
      if size > 100 then
        large[#large + 1] = worker
      elseif size > 0 then
        for _, each in ipairs(redis.call('SMEMBERS', key)) do holders[each] = worker end
      end
    end
    known[consumed] = {{holders = holders, large = large}}
  end
  for _, worker in ipairs(known[consumed].large) do
    if has(worker, consumed, id) then return worker end
  end
  return known[consumed].holders[id]
end

-- Takes the claim away, and says whether the worker has a guard that will notice.
local function recall(worker, consumed, id)
  local is_guarded = redis.call('HEXISTS', records, worker) == 1
  if is_guarded then also('SADD', prefix .. '{RECALLED.decode()}' .. worker, id) end
  also('SREM', claims(worker, consumed), id)
  return is_guarded
end

function steps.digest(messages, id)
  local stored = holds(messages, 'hash') and redis.call('HGET', messages, id)
  return stored and redis.sha1hex(stored)
end

function steps.free(consumed, id, likely, is_delayed, stays)
  local worker = likely ~= '' and has(likely, consumed, id) and likely or holder_of(consumed, id)
  if not worker then return stays == '1' and 1 or steps.take_out() end
  if is_delayed == '0' or not recall(worker, consumed, id) then return 0 end
  if stays == '1' then also('LPUSH', prefix .. consumed, id) end
  return 1
end

function steps.take_back(consumed, id, worker, since)
  local beat = tonumber(redis.call('ZSCORE', KEYS[1], worker)) or 0
  local posted = tonumber((redis.call('HGET', records, worker) or ''):match('^%d+')) or 0
  if math.max(beat, posted) > tonumber(since) or not has(worker, consumed, id) then return 0 end
  recall(worker, consumed, id)
  return 1
end
"""


def free(job: Job, *, stays: bool) -> Command:
    """Return the step that takes a message out of its list or, with `stays`, leaves it in it.

    The step fails if a worker holds the message. The exception is a guarded worker that is waiting
    for the message's due time, which loses its claim.
    """
    location = location_of(job)
    words = (location.redis_id, job.holder or "", int(location.part == DELAYED), int(stays))
    return expect(1, "free", location.queue + location.part, *words, otherwise=SkipReason.CLAIMED)


def take_back(job: Job) -> Command:
    """Return the step that ends a claim, if its holder has stayed silent since the plan."""
    location = location_of(job)
    since = job.silent_since.timestamp() * 1000 if job.silent_since else 0
    words = (location.queue + location.part, location.redis_id, job.holder or "", round(since))
    return expect(1, "take_back", *words, otherwise=SkipReason.CLAIMED)
