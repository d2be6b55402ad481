"""Requeue, discard and restore. Each job changes in one script call, or not at all."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from jobctl.backends.redis import Command, pairs
from jobctl.backends.redis.legacy import RedisServer, Rewrite, restore_records
from jobctl.backends.redis.records import dump_keys, from_plain, key_commands, to_plain
from jobctl.model import Job, Record, Skip
from jobctl.systems.rq.keys import PARKED_STATUSES, Keys, write_time
from jobctl.systems.rq.reading import host_id

REQUEUE_COMMANDS = ("HSET", "ZREM", "RPUSH", "PERSIST", "EXPIRE", "SADD", "ZADD", "LPUSH")

# A call is about one queue. ARGV: key prefix, queue, the time as text and in seconds, and then id
# and token for each job. `check` gives the reason to skip a job, or else nil and its fields.
# RQ's own requeue first removes the index entry, as its claim, and so the token covers that too.
_GUARD = """
local prefix, queue, stamp, now = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local failed, ids, results = prefix .. 'failed:' .. queue, {}, {}
for at = 5, #ARGV, 2 do ids[#ids + 1] = ARGV[at] end
permit('HMGET', prefix .. 'job:', 'status')
permit('ZMSCORE', failed, '')
permit('ZREM', failed, '')
permit('TYPE', failed)
local scores = redis.pcall('ZMSCORE', failed, unpack(ids))

local function check(n)
  local f = redis.pcall('HMGET', prefix .. 'job:' .. ids[n], 'status', 'origin', 'enqueued_at',
    'ended_at', 'ttl', 'rate_limit_key')
  if f.err or scores.err then return 'corrupt' end
  if not f[1] then return 'missing-body' end
  local parking = (f[3] or '') .. '|' .. (f[4] or '') .. (scores[n] and '|1' or '|0')
  if (f[1] ~= 'failed' and f[1] ~= 'stopped') or (f[2] or '') ~= queue
      or parking ~= ARGV[4 + 2 * n] then
    return 'changed'
  end
  return nil, f
end
local function related(id)
  return prefix .. 'job:' .. id .. ':dependents', prefix .. 'job::' .. id .. ':dependencies'
end
"""

# After FailedJobRegistry.requeue of RQ 3.1, but the failure's expiry does not stay on the job.
# Returns for each job a Skip, or '' if it moved.
_REQUEUE = (
    _GUARD
    + r"""
local no_error = '\120\156\3\0\0\0\0\1'  -- zlib of nothing
local list = prefix .. 'queue:' .. queue
permit('RPUSH', list, '')
permit('HSET', prefix .. 'job:', 'status', '')
permit('PERSIST', prefix .. 'job:')
permit('PERSIST', prefix .. 'results:')
local is_list = holds(list, 'list')

local function can_wait(limit)
  local key = prefix .. 'rl:' .. limit
  permit('SADD', prefix .. 'rl-keys', limit)
  permit('ZADD', key .. ':allowed', 0, '')
  permit('ZRANGE', key .. ':rate_limited', 0, 0)
  permit('ZCARD', key .. ':allowed')
  permit('LPUSH', list, '')
  return holds(key, 'hash') and holds(key .. ':allowed', 'zset')
    and holds(key .. ':rate_limited', 'zset') and holds(prefix .. 'rl-keys', 'set')
end

local moving, ttls, limit_of, limits, relatives = {}, {}, {}, {}, {}
for n, id in ipairs(ids) do
  local skip, f = check(n)
  if not skip and not is_list then skip = 'corrupt' end
  if not skip and f[5] then
    permit('EXPIRE', prefix .. 'job:' .. id, 1)
    ttls[id] = string.match(f[5], '^[1-9]%d*$')
    if #f[5] > 12 then skip = 'corrupt' end
  end
  if not skip and f[6] and f[6] ~= '' then
    local concurrency = redis.call('HMGET', prefix .. 'job:' .. id, 'rate_limit_concurrency')[1]
    if not can_wait(f[6]) then
      skip = 'corrupt'
    elseif (tonumber(concurrency) or 0) > 0 then
      limit_of[id], limits[f[6]] = f[6], concurrency
    end
  end
  results[n] = skip or ''
  if not skip then
    moving[#moving + 1] = id
    relatives[2 * #moving - 1], relatives[2 * #moving] = related(id)
  end
end
if #moving == 0 then return results end
local has_relatives = redis.call('EXISTS', unpack(relatives)) > 0

local pushes = {}
for place, id in ipairs(moving) do
  local job, limit, ttl = prefix .. 'job:' .. id, limit_of[id], ttls[id]
  if limit then
    redis.call('HSET', job, 'status', 'rate_limited', 'enqueue_at_front', '0',
      'started_at', '', 'ended_at', '', 'exc_info', no_error)
    -- A slot that the job still holds would keep it waiting for itself.
    redis.call('ZREM', prefix .. 'rl:' .. limit .. ':allowed', id)
    redis.call('ZADD', prefix .. 'rl:' .. limit .. ':rate_limited',
      string.format('%.6f', now + place / 1e6), id)
  else
    redis.call('HSET', job, 'status', 'queued', 'enqueued_at', stamp,
      'started_at', '', 'ended_at', '', 'exc_info', no_error)
    pushes[#pushes + 1] = id
  end
  if ttl then
    for _, key in ipairs({job, related(id)}) do redis.call('EXPIRE', key, ttl) end
  else
    redis.call('PERSIST', job)
    redis.call('PERSIST', prefix .. 'results:' .. id)
    if has_relatives then
      for _, key in ipairs({related(id)}) do redis.call('PERSIST', key) end
    end
  end
end
if #pushes > 0 then redis.call('RPUSH', list, unpack(pushes)) end
redis.call('ZREM', failed, unpack(moving))

-- The longest waiters take the free slots. RQ's own upkeep admits any that are left.
local admissions = 2 * #moving
for limit, concurrency in pairs(limits) do
  local key = prefix .. 'rl:' .. limit
  redis.call('SADD', prefix .. 'rl-keys', limit)
  redis.call('HSET', key, 'concurrency', concurrency)
  while admissions > 0 and redis.call('ZCARD', key .. ':allowed') < tonumber(concurrency) do
    local id = redis.call('ZRANGE', key .. ':rate_limited', 0, 0)[1]
    if not id then break end
    admissions = admissions - 1
    local job = prefix .. 'job:' .. id
    local f = redis.pcall('HMGET', job, 'status', 'origin', 'enqueue_at_front')
    if f[1] == 'rate_limited' and f[2] then
      local pushed = redis.pcall(f[3] == '1' and 'LPUSH' or 'RPUSH', prefix .. 'queue:' .. f[2], id)
      if type(pushed) == 'table' then break end
      redis.call('ZADD', key .. ':allowed', math.floor(now), id)
      redis.call('HSET', job, 'status', 'queued', 'enqueued_at', stamp)
    end
    redis.call('ZREM', key .. ':rate_limited', id)
  end
end
return results
"""
)

# After Job.delete of RQ 3.1. An index entry with no job has an empty token.
# Returns for each job a Skip, or '' if it was deleted.
_DISCARD = (
    _GUARD
    + """
permit('DEL', prefix .. 'job:', prefix .. 'results:')
permit('SREM', prefix .. 'group:', '')
for n, id in ipairs(ids) do
  local job, skip = prefix .. 'job:' .. id, check(n)
  if skip == 'missing-body' and ARGV[4 + 2 * n] == '' then
    skip = redis.call('ZREM', failed, id) == 0 and 'changed'
  elseif not skip then
    local group = redis.call('HMGET', job, 'group_id')[1]
    redis.call('DEL', job, prefix .. 'results:' .. id, related(id))
    redis.call('ZREM', failed, id)
    if group and group ~= '' then redis.pcall('SREM', prefix .. 'group:' .. group, id) end
  end
  results[n] = skip or ''
end
return results
"""
)


def requeue(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Skip]:
    return _run(server, keys, _REQUEUE, jobs)


def discard(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Skip]:
    return _run(server, keys, _DISCARD, jobs)


def _run(server: RedisServer, keys: Keys, script: str, jobs: Sequence[Job]) -> dict[str, Skip]:
    now = server.now()
    by_queue: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for job in jobs:
        by_queue[job.queue or ""][job.id] = job.id, job.token
    skips: dict[str, Skip] = {}
    for queue, rows in by_queue.items():
        shared = (keys.prefix, queue, write_time(now), now.timestamp())
        skips |= server.change(script, keys.queues, shared, rows)
    return skips


def dump(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Record]:
    owned = [keys.owned_by(host_id(job)) for job in jobs]
    found = dump_keys(server.server, [key for roles in owned for key in roles.values()])
    scores = server.pipeline(
        [("ZSCORE", keys.of(b"failed", (job.queue or "").encode()), job.id) for job in jobs]
    )
    return {
        job.id: {
            "keys": {role: found[key] for role, key in roles.items() if key in found},
            "failed_score": score and to_plain(score),
        }
        for job, roles, score in zip(jobs, owned, scores, strict=True)
        if roles["job"] in found
    }


def restore(server: RedisServer, keys: Keys, records: Mapping[str, Record]) -> dict[str, Skip]:
    now_ms = server.now().timestamp() * 1000
    return restore_records(server, keys.queues, records, partial(_rewrite, keys, now_ms))


def _rewrite(keys: Keys, now_ms: float, job_id: str, record: Record) -> Rewrite | Skip:
    owned, stored = keys.owned_by(job_id.encode()), record["keys"]["job"]
    fields = pairs([from_plain(each) for each in stored["value"]])
    if fields[b"status"] not in PARKED_STATUSES:
        return Skip.CORRUPT
    commands: list[Command] = []
    for role in record["keys"]:
        commands += key_commands(owned[role], record["keys"][role])
    if record["failed_score"] is not None:
        score = float(record["failed_score"])
        if math.isnan(score):
            return Skip.CORRUPT
        commands.append(("ZADD", keys.of(b"failed", fields[b"origin"]), score, job_id))
    if group := fields.get(b"group_id"):
        commands.append(("SADD", keys.of(b"group", group), job_id))
    if (stored["expires_ms"] or math.inf) <= now_ms:
        return Skip.EXPIRED
    return Rewrite([("EXISTS", owned["job"])], commands)
