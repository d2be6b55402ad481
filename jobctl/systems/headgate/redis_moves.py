"""The changes to Headgate's keys, modelled on the admin script of Headgate 0.1.10."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from jobctl.backends.redis import Command, pairs, text
from jobctl.backends.redis.legacy import SCRIPT_BATCH, RedisServer, Rewrite, restore_records
from jobctl.backends.redis.records import dump_keys, from_plain, key_commands
from jobctl.batches import batched
from jobctl.formats.payload import load_json
from jobctl.model import Job, Record, Skip
from jobctl.systems.headgate.jobs import CRASHED, NATIVE_PARKED, integer
from jobctl.systems.headgate.redis_reading import Keys

REQUEUE_COMMANDS = ("SET", "HSET", "HDEL", "HINCRBY", "SADD", "SREM", "ZADD", "ZREM", "DEL", "TIME")

# ARGV[1] is the prefix. Each script returns, for each job, '' or the reason why it was skipped.
_SHARED = """
local P = ARGV[1]
local PARKED = {undecodable = true, archived = true, quarantined = true}

-- The job, if it is still parked as its token says.
local function parked(id, token)
  local f = redis.pcall('HMGET', P .. 'job:' .. id, 'state', 'finalized_at_ms', 'fence',
    'schema_version', 'fingerprint', 'queue', 'partition_key', 'sticky_worker', 'deadline_ms',
    'unique_key', 'unique_window_ms', 'tags')
  if not PARKED[f[1]] then return nil end
  for i = 2, 12 do f[i] = f[i] or '' end
  if table.concat(f, ' ', 1, 5) ~= token then return nil end
  local lives_by_key = f[10] ~= '' and (tonumber(f[11]) or 0) == 0
  return {id = id, state = f[1], fingerprint = f[5], queue = f[6], partition = f[7],
    worker = f[8], deadline = tonumber(f[9]) or 0, tags = f[12],
    lock = lives_by_key and P .. 'unique:' .. f[10]}
end
"""

# ARGV: the prefix, a fingerprint and how many crashed jobs it must have ('' and 0 for jobs that
# move alone), and then each job's id and token.
_REQUEUE = """
local bundle, bundle_size = ARGV[2], tonumber(ARGV[3])
local blocklist, retention = P .. 'quarantine', P .. 'ret'
for _, name in ipairs({'SET', 'HDEL', 'SADD', 'SREM', 'ZREM', 'DEL'}) do
  permit(name, KEYS[1], KEYS[1])
end
for _, name in ipairs({'HSET', 'HINCRBY', 'ZADD'}) do permit(name, KEYS[1], '1', '1') end
local clock = redis.call('TIME')
local now_ms = clock[1] * 1000 + math.floor(clock[2] / 1000)
local now = string.format('%.0f', now_ms)
local is_sound = holds(blocklist, 'set') and holds(retention, 'zset')
local any_blocked = is_sound and redis.call('SCARD', blocklist) > 0

-- HINCRBY fails on a leading zero or an overflow, and by then the jobs would be half moved.
local function can_grow(count)
  return count == '0' or #count < 19 and string.find(count, '^[1-9]%d*$')
end

-- Jobs that go from one index to the same waiting line share most of their writes.
local routes, route_of = {}, {}
local function route_for(job)
  local q, part = job.queue, job.queue .. ':' .. job.partition
  local name = table.concat({job.state, q, job.partition, job.worker}, '\\0')
  if not route_of[name] then
    local r = {job = job, ids = {}, scored = {}, counter = P .. 'enqueue:' .. q,
      from = P .. 'idx:' .. q .. ':' .. job.state, to = P .. 'idx:' .. q .. ':available',
      line = P .. 'pending:' .. part .. (job.worker ~= '' and ':worker:' .. job.worker or ''),
      available = P .. 'avail:' .. part, lines = P .. 'pending-routes:' .. part,
      partitions = P .. 'parts:' .. q, activity = P .. 'metricparts:' .. q}
    r.is_sound = is_sound and q ~= '' and holds(r.counter, 'hash') and holds(r.lines, 'set')
      and holds(r.partitions, 'set')
      and can_grow(redis.call('HGET', r.counter, 'entered') or '0')
    for _, key in ipairs({r.from, r.to, r.line, r.available, r.activity}) do
      r.is_sound = r.is_sound and holds(key, 'zset')
    end
    route_of[name], routes[#routes + 1] = r, r
  end
  return route_of[name]
end

local claimed = {}
local function hindrance(job)
  if not job then return 'changed' end
  job.route = route_for(job)
  job.live = job.fingerprint ~= '' and P .. 'fpi:' .. job.fingerprint
  if not job.route.is_sound or job.live and not holds(job.live, 'set') then return 'corrupt' end
  if job.deadline > 0 and job.deadline <= now_ms then return 'expired' end
  if any_blocked and job.state ~= 'quarantined'
      and redis.call('SISMEMBER', blocklist, job.fingerprint) == 1 then
    return 'protected'
  end
  if job.lock then
    local holder = claimed[job.lock] or redis.pcall('GET', job.lock)
    if holder and holder ~= job.id then return 'unique-conflict' end
    claimed[job.lock] = job.id
  end
  return ''
end

local results, moving = {}, {}
for at = 4, #ARGV, 2 do
  local job = parked(ARGV[at], ARGV[at + 1])
  results[#results + 1] = hindrance(job)
  if results[#results] == '' then moving[#moving + 1] = job end
end

local crashed = P .. 'qjobs:' .. bundle
if bundle ~= '' then
  local size, strays = redis.call('SCARD', crashed), {}
  if size > bundle_size then
    for _, id in ipairs(redis.call('SMEMBERS', crashed)) do
      if redis.pcall('HGET', P .. 'job:' .. id, 'state') ~= 'quarantined' then
        strays[#strays + 1] = id
      end
    end
  end
  if #moving < #results or size - #strays ~= bundle_size then
    for i, result in ipairs(results) do results[i] = result == '' and 'changed' or result end
    return results
  end
  for _, id in ipairs(strays) do redis.call('SREM', crashed, id) end
  redis.call('DEL', P .. 'qmeta:' .. bundle)
end

for _, job in ipairs(moving) do
  local key, r = P .. 'job:' .. job.id, job.route
  redis.call('HSET', key, 'state', 'available', 'scheduled_at_ms', now)
  redis.call('HDEL', key, 'finalized_at_ms')
  if job.live then redis.call('SADD', job.live, job.id) end
  if job.lock then redis.call('SET', job.lock, job.id) end
  if job.state == 'quarantined' then
    redis.call('SREM', blocklist, job.fingerprint)
    redis.call('SREM', crashed, job.id)
  end
  local n = #r.ids + 1
  r.ids[n], r.scored[2 * n - 1], r.scored[2 * n] = job.id, now, job.id
end
for _, r in ipairs(routes) do
  if #r.ids > 0 then
    redis.call('HINCRBY', r.counter, 'entered', #r.ids)
    for _, key in ipairs({r.from, retention}) do redis.call('ZREM', key, unpack(r.ids)) end
    for _, key in ipairs({r.to, r.line, r.available}) do
      redis.call('ZADD', key, unpack(r.scored))
    end
    redis.call('SADD', r.lines, r.job.worker ~= '' and r.job.worker or '*')
    redis.call('SADD', r.partitions, r.job.partition)
    redis.call('ZADD', r.activity, now, r.job.partition)
    -- Workers also poll, so a user who may not publish can still requeue.
    redis.pcall('PUBLISH', P .. 'wake', r.job.queue)
  end
end
return results
"""

# ARGV: the prefix, and then each job's id, token ('' for an entry with no hash) and index.
_DISCARD = """
for _, name in ipairs({'SREM', 'ZREM', 'DEL'}) do permit(name, KEYS[1], KEYS[1]) end
local results = {}
for at = 2, #ARGV, 3 do
  local id, token, index = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local job = parked(id, token)
  local is_orphan = token == '' and redis.call('EXISTS', P .. 'job:' .. id) == 0
    and redis.pcall('ZREM', index, id) == 1
  -- A key of another type lists no job, so a removal that fails has nothing to remove.
  if job or is_orphan then redis.pcall('ZREM', P .. 'ret', id) end
  if job then
    redis.pcall('ZREM', index, id)
    redis.pcall('SREM', P .. 'fpi:' .. job.fingerprint, id)
    redis.pcall('SREM', P .. 'qjobs:' .. job.fingerprint, id)
    local is_json, tags = pcall(cjson.decode, job.tags)
    for _, tag in ipairs(is_json and type(tags) == 'table' and tags or {}) do
      redis.pcall('SREM', P .. 'tag:' .. tostring(tag), id)
    end
    if job.lock and redis.pcall('GET', job.lock) == id then redis.call('DEL', job.lock) end
    redis.call('DEL', P .. 'job:' .. id)
  end
  results[#results + 1] = (job or is_orphan) and '' or 'changed'
end
return results
"""


def requeue(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Skip]:
    def move(part: Sequence[Job], fingerprint: str, left: int) -> dict[str, Skip]:
        rows = {job.id: (job.id, job.token) for job in part}
        shared = (keys.prefix, fingerprint, left)
        return server.change(_SHARED + _REQUEUE, keys.queues, shared, rows)

    bundles: dict[str | None, list[Job]] = defaultdict(list)
    for job in jobs:
        bundles[job.bundle].append(job)
    skipped = move(bundles.pop(None, []), "", 0)
    for fingerprint, bundle in bundles.items():
        # One call for a huge bundle would stall Redis. Each checks that the rest is as planned.
        left = len(bundle)
        for part in batched(bundle, SCRIPT_BATCH):
            if refused := move(part, fingerprint or "", left):
                skipped |= {job.id: Skip.CHANGED for job in bundle[-left:]} | refused
                break
            left -= len(part)
    return skipped


def discard(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Skip]:
    rows = {j.id: (j.id, j.token, keys.of("idx", j.queue or "", j.native_state)) for j in jobs}
    return server.change(_SHARED + _DISCARD, keys.queues, (keys.prefix,), rows)


def dump(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Record]:
    job_keys = keys.jobs(job.id for job in jobs)
    found = dump_keys(server.server, job_keys)
    return {job.id: found[key] for job, key in zip(jobs, job_keys, strict=True) if key in found}


def restore(server: RedisServer, keys: Keys, records: Mapping[str, Record]) -> dict[str, Skip]:
    return restore_records(server, keys.queues, records, partial(_rewrite, keys))


def _rewrite(keys: Keys, job_id: str, record: Record) -> Rewrite | Skip:
    """A job's hash says which indexes list it."""
    fields = pairs([from_plain(each) for each in record["value"]])
    native = text(fields[b"state"])
    if record["type"] != "hash" or native not in NATIVE_PARKED:
        return Skip.CORRUPT
    parked_ms = integer(fields.get(b"finalized_at_ms")) or 0
    retention_ms = integer(fields.get(b"retention_ms")) or 0
    key = keys.of("job", job_id)
    commands: list[Command] = key_commands(key, record)
    commands.append(("ZADD", keys.of("idx", fields.get(b"queue", b""), native), parked_ms, job_id))
    if native == CRASHED and fields.get(b"fingerprint"):
        commands.append(("SADD", keys.of("qjobs", fields[b"fingerprint"]), job_id))
    elif native != CRASHED and retention_ms > 0:
        commands.append(("ZADD", keys.of("ret"), parked_ms + retention_ms, job_id))
    tags = load_json(fields.get(b"tags", b"[]"))
    for tag in tags if isinstance(tags, list) else ():
        commands.append(("SADD", keys.of("tag", str(tag)), job_id))
    return Rewrite([("EXISTS", key)], commands)
