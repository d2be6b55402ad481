"""What each edit writes, after `FailedJobRegistry.requeue` and `Job.delete` of RQ 3.1."""

import math
import zlib
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import count

from jobctl.backends.redis import Command, RedisServer, Write, expect, pairs, walks
from jobctl.backends.redis.records import dump_keys, from_plain, key_commands, to_plain
from jobctl.backends.redis.writes import PRELUDE
from jobctl.batches import batched
from jobctl.model import Destination, Edit, Job, Record, Skip
from jobctl.systems.rq.keys import PARKED_STATUSES, Keys, Standing, host_id, write_time

REQUEUE_COMMANDS = ("HSET", "ZREM", "RPUSH", "PERSIST", "EXPIRE", "SADD", "ZADD", "LPUSH")
_NOT_RUN = (b"started_at", b"", b"ended_at", b"", b"exc_info", zlib.compress(b""))
_LONGEST_TTL = 12  # digits; Redis would refuse more halfway through the write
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


def planner(
    server: RedisServer, keys: Keys, jobs: Sequence[Job], edit: Edit, now: datetime
) -> Callable[[Job], Write | Skip]:
    if edit.to is Destination.AS_RECORDED:
        return lambda job: _restore(keys, job.id.encode(), job.record or {}, now)
    if edit.to is Destination.NOWHERE:
        return lambda job: _discard(keys, job)
    # Few jobs have these sets, and one that is made from now on has no expiry to clear.
    sets = [key for job in jobs for key in keys.relatives(job.id.encode())]
    absent, stamp = walks.absent(server, sets), write_time(now).encode()
    turns = count(now.timestamp(), 1e-6)  # jobs wait for a rate limit in the order of these

    def requeue(job: Job) -> Write | Skip:
        job_id, at = job.id.encode(), job.native
        key, enqueue = keys.job + job_id, []
        if at.limit:
            enqueue = _wait_for_slot(keys, job_id, at, next(turns))
        else:
            enqueue.append(("HSET", key, b"status", b"queued", b"enqueued_at", stamp, *_NOT_RUN))
            enqueue.append(("RPUSH", keys.queue + at.queue, job_id))
        # RQ leaves the failure's expiry on a job, which can then vanish while it waits.
        expiring = [key, *(each for each in keys.relatives(job_id) if each not in absent)]
        if at.ttl and len(at.ttl) > _LONGEST_TTL:
            return Skip.CORRUPT
        if at.ttl and at.ttl.isdigit() and int(at.ttl):
            enqueue += [("EXPIRE", each, int(at.ttl)) for each in expiring]
        else:
            enqueue += [("PERSIST", each) for each in (*expiring, keys.results + job_id)]
        return _unpark(keys, job, enqueue)

    return requeue


def _discard(keys: Keys, job: Job) -> Write | Skip:
    job_id, at = job.id.encode(), job.native
    if at.status is None and job.native_state == "failed":  # only its index entry is left
        failed = keys.failed + at.queue
        checks = [
            expect(0, "EXISTS", keys.job + job_id),
            expect(at.score, "ZSCORE", failed, job_id),
        ]
        return Write(checks, [("ZREM", failed, job_id)])
    ungroup = [("SREM", keys.of(b"group", at.group), job_id)] if at.group else []
    return _unpark(keys, job, [("DEL", *keys.owned_by(job_id).values()), *ungroup])


def _unpark(keys: Keys, job: Job, commands: Sequence[Command]) -> Write | Skip:
    """Run `commands` if the job is still parked as it was read."""
    job_id, at = job.id.encode(), job.native
    if at.status not in PARKED_STATUSES:
        return job.obstacle or Skip.CHANGED
    failed, seen = (
        keys.failed + at.queue,
        b"|".join((at.status, at.queue, job.token.encode("latin-1"))),
    )
    checks = [
        expect(seen, "HMGET", keys.job + job_id, b"status", b"origin", b"enqueued_at", b"ended_at"),
        # RQ's own requeue first removes the index entry, as its claim on the job.
        expect(at.score or b"", "ZSCORE", failed, job_id),
    ]
    return Write(checks, [*commands, ("ZREM", failed, job_id)])


def _wait_for_slot(keys: Keys, job_id: bytes, at: Standing, turn: float) -> list[Command]:
    assert at.limit
    name, slots = at.limit
    return [
        ("HSET", keys.job + job_id, "status", "rate_limited", "enqueue_at_front", 0, *_NOT_RUN),
        ("SADD", keys.of(b"rl-keys"), name),
        ("HSET", keys.of(b"rl", name), "concurrency", slots),
        # A slot that the job still holds would keep it waiting for itself.
        ("ZREM", keys.of(b"rl", name, b"allowed"), job_id),
        ("ZADD", keys.of(b"rl", name, b"rate_limited"), turn, job_id),
    ]


def admit(server: RedisServer, keys: Keys, limits: Sequence[bytes], now: datetime) -> None:
    """Fill a free slot for each of `limits`. With none, it only finds out if this user may."""
    shared = (keys.prefix, write_time(now), int(now.timestamp()))
    for some in list(batched(limits, _ADMISSIONS_PER_CALL)) or [[]]:
        server.script(PRELUDE + _ADMIT, keys.queues, (*shared, *some))


def _restore(keys: Keys, job_id: bytes, record: Record, now: datetime) -> Write | Skip:
    owned, stored = keys.owned_by(job_id), record["keys"]["job"]
    fields = pairs([from_plain(each) for each in stored["value"]])
    score = None if record["failed_score"] is None else float(record["failed_score"])
    if fields[b"status"] not in PARKED_STATUSES or math.isnan(score or 0):
        return Skip.CORRUPT
    commands: list[Command] = []
    for role in record["keys"]:
        commands += key_commands(owned[role], record["keys"][role])
    if score is not None:
        commands.append(("ZADD", keys.failed + fields[b"origin"], score, job_id))
    if group := fields.get(b"group_id"):
        commands.append(("SADD", keys.of(b"group", group), job_id))
    if (stored["expires_ms"] or math.inf) <= now.timestamp() * 1000:
        return Skip.EXPIRED
    return Write([expect(0, "EXISTS", owned["job"], otherwise=Skip.PRESENT)], commands)


def dump(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Record]:
    owned = [keys.owned_by(host_id(job)) for job in jobs]
    found = dump_keys(server, [key for roles in owned for key in roles.values()])
    scores = server.pipeline([("ZSCORE", keys.failed + j.native.queue, j.id) for j in jobs])
    return {
        job.id: {
            "keys": {role: found[key] for role, key in roles.items() if key in found},
            "failed_score": score and to_plain(score),
        }
        for job, roles, score in zip(jobs, owned, scores, strict=True)
        if roles["job"] in found
    }
