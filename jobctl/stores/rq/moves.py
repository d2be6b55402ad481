"""Requeue, discard and restore. Each job changes in one script call, or not at all."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jobctl.records import Job, Skip
from jobctl.stores.backends.redis import Command, RedisServer, Word
from jobctl.stores.backends.redis_records import (
    Rewrite,
    dump_keys,
    from_plain,
    key_commands,
    to_plain,
    write_unless_present,
)
from jobctl.stores.base import Record
from jobctl.stores.rq.keys import PARKED_STATUSES, Keys, write_time
from jobctl.stores.rq.reading import host_id

REQUEUE_COMMANDS = ("HSET", "ZREM", "RPUSH", "PERSIST", "EXPIRE", "SADD", "ZADD", "LPUSH")

# ARGV[1] is the key prefix. `check` gives the reason to skip a job, or else nil and its fields.
# RQ's own requeue first removes the index entry, as its claim, and so the token covers that too.
_GUARD = """
local prefix = ARGV[1]
local function check(id, queue, token)
  local f = redis.pcall('HMGET', prefix .. 'job:' .. id, 'status', 'origin', 'enqueued_at',
    'ended_at', 'ttl', 'rate_limit_key', 'rate_limit_concurrency', 'group_id')
  if f.err then return 'corrupt' end
  if not f[1] then return 'missing-body' end
  local score = redis.pcall('ZSCORE', prefix .. 'failed:' .. queue, id)
  if type(score) == 'table' then return 'corrupt' end
  local parking = (f[3] or '') .. '|' .. (f[4] or '') .. (score and '|1' or '|0')
  if (f[1] ~= 'failed' and f[1] ~= 'stopped') or (f[2] or '') ~= queue or parking ~= token then
    return 'changed'
  end
  return nil, f
end
permit('HMGET', prefix .. 'job:', 'status')
permit('ZSCORE', prefix .. 'failed:', '')
permit('ZREM', prefix .. 'failed:', '')
permit('TYPE', KEYS[1])
"""

# After FailedJobRegistry.requeue of RQ 3.1, but the failure's expiry does not stay on the job.
# ARGV: prefix, the time as text and in seconds, then id, queue and token for each job.
# Returns for each job a Skip, or '' if it moved.
_REQUEUE = (
    _GUARD
    + r"""
local stamp, now = ARGV[2], tonumber(ARGV[3])
local no_error = '\120\156\3\0\0\0\0\1'  -- zlib of nothing
local results, moves, pushes, limits = {}, {}, {}, {}

for at = 4, #ARGV, 3 do
  local id, queue = ARGV[at], ARGV[at + 1]
  local skip, f = check(id, queue, ARGV[at + 2])
  if not skip and pushes[queue] == nil then
    permit('RPUSH', prefix .. 'queue:' .. queue, id)
    permit('ZREM', prefix .. 'failed:' .. queue, id)
    pushes[queue] = holds(prefix .. 'queue:' .. queue, 'list') and {}
  end
  if not skip and not pushes[queue] then skip = 'corrupt' end
  local ttl = not skip and f[5] and string.match(f[5], '^[1-9]%d*$')
  if ttl then
    permit('EXPIRE', prefix .. 'job:' .. id, ttl)
    if #ttl > 12 then skip = 'corrupt' end
  end
  local limit = not skip and f[6] and f[6] ~= '' and (tonumber(f[7]) or 0) > 0 and f[6]
  if limit then
    local key = prefix .. 'rl:' .. limit
    permit('SADD', prefix .. 'rl-keys', limit)
    permit('ZADD', key .. ':allowed', 0, id)
    permit('ZRANGE', key .. ':rate_limited', 0, 0)
    permit('ZCARD', key .. ':allowed')
    permit('LPUSH', prefix .. 'queue:' .. queue, id)
    if holds(key, 'hash') and holds(key .. ':allowed', 'zset')
        and holds(key .. ':rate_limited', 'zset') and holds(prefix .. 'rl-keys', 'set') then
      limits[limit] = f[7]
    else
      skip = 'corrupt'
    end
  end
  results[#results + 1] = skip or ''
  if not skip then moves[#moves + 1] = {id, queue, ttl, limit} end
end
permit('HSET', prefix .. 'job:', 'status', '')
permit('PERSIST', prefix .. 'job:')
permit('PERSIST', prefix .. 'results:')

for place, move in ipairs(moves) do
  local id, queue, ttl, limit = move[1], move[2], move[3], move[4]
  local job = prefix .. 'job:' .. id
  local dependents, dependencies = job .. ':dependents', prefix .. 'job::' .. id .. ':dependencies'
  if limit then
    redis.call('HSET', job, 'status', 'rate_limited', 'enqueue_at_front', '0',
      'started_at', '', 'ended_at', '', 'exc_info', no_error)
    -- A slot that the job still holds would keep it waiting for itself.
    redis.call('ZREM', prefix .. 'rl:' .. limit .. ':allowed', id)
    redis.call('ZADD', prefix .. 'rl:' .. limit .. ':rate_limited',
      string.format('%.6f', now + place / 1e6), id)
    redis.call('ZREM', prefix .. 'failed:' .. queue, id)
  else
    redis.call('HSET', job, 'status', 'queued', 'enqueued_at', stamp,
      'started_at', '', 'ended_at', '', 'exc_info', no_error)
    table.insert(pushes[queue], id)
  end
  if ttl then
    for _, key in ipairs({job, dependents, dependencies}) do redis.call('EXPIRE', key, ttl) end
  else
    redis.call('PERSIST', job)
    redis.call('PERSIST', dependents)
    redis.call('PERSIST', dependencies)
    redis.call('PERSIST', prefix .. 'results:' .. id)
  end
end
for queue, ids in pairs(pushes) do
  if ids and #ids > 0 then
    redis.call('RPUSH', prefix .. 'queue:' .. queue, unpack(ids))
    redis.call('ZREM', prefix .. 'failed:' .. queue, unpack(ids))
  end
end

-- The longest waiters take the free slots. RQ's own upkeep admits any that are left.
local admissions = 2 * #moves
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

# After Job.delete of RQ 3.1. ARGV: prefix, then id, queue and token for each job. An index entry
# with no job has an empty token. Returns for each job a Skip, or '' if it was deleted.
_DISCARD = (
    _GUARD
    + """
permit('DEL', prefix .. 'job:', prefix .. 'results:')
permit('SREM', prefix .. 'group:', '')
local results = {}
for at = 2, #ARGV, 3 do
  local id, failed = ARGV[at], prefix .. 'failed:' .. ARGV[at + 1]
  local skip, f = check(id, ARGV[at + 1], ARGV[at + 2])
  if skip == 'missing-body' and ARGV[at + 2] == '' then
    skip = redis.pcall('ZREM', failed, id) ~= 1 and 'changed'
  elseif not skip then
    local job = prefix .. 'job:' .. id
    permit('ZREM', failed, id)
    redis.call('DEL', job, job .. ':dependents', prefix .. 'job::' .. id .. ':dependencies',
      prefix .. 'results:' .. id)
    redis.call('ZREM', failed, id)
    if f[8] and f[8] ~= '' then redis.pcall('SREM', prefix .. 'group:' .. f[8], id) end
  end
  results[#results + 1] = skip or ''
end
return results
"""
)


def requeue(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Skip]:
    now = server.now()
    return _run(server, keys, _REQUEUE, jobs, write_time(now), now.timestamp())


def discard(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Skip]:
    return _run(server, keys, _DISCARD, jobs)


def _run(
    server: RedisServer, keys: Keys, script: str, jobs: Sequence[Job], *shared: Word
) -> dict[str, Skip]:
    rows = [(job.id, job.queue or "", job.token) for job in jobs]
    results = server.run(script, keys.queues, (keys.prefix, *shared), rows)
    return {job.id: Skip(why.decode()) for job, why in zip(jobs, results, strict=True) if why}


def dump(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Record]:
    owned = [keys.owned_by(host_id(job)) for job in jobs]
    found = dump_keys(server, [key for roles in owned for key in roles.values()])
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
    skips, rewrites = {}, {}
    for job_id, record in records.items():
        try:
            rewrite = _rewrite(keys, job_id.encode(), record)
            is_expired = (record["keys"]["job"]["expires_ms"] or math.inf) <= now_ms
        except (ValueError, TypeError, KeyError):
            skips[job_id] = Skip.CORRUPT
            continue
        if is_expired:
            skips[job_id] = Skip.EXPIRED
        else:
            rewrites[job_id] = rewrite
    return skips | write_unless_present(server, keys.queues, rewrites)


def _rewrite(keys: Keys, job_id: bytes, record: Record) -> Rewrite:
    owned = keys.owned_by(job_id)
    flat: list[Any] = [from_plain(each) for each in record["keys"]["job"]["value"]]
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    if fields[b"status"] not in PARKED_STATUSES:
        raise ValueError("not parked")
    commands: list[Command] = []
    for role in record["keys"]:
        commands += key_commands(owned[role], record["keys"][role])
    if record["failed_score"] is not None:
        score = float(record["failed_score"])
        if math.isnan(score):
            raise ValueError("not a score")
        commands.append(("ZADD", keys.of(b"failed", fields[b"origin"]), score, job_id))
    if group := fields.get(b"group_id"):
        commands.append(("SADD", keys.of(b"group", group), job_id))
    return Rewrite(("EXISTS", owned["job"]), commands)
