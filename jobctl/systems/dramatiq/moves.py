"""Requeue, discard and restore. Each job changes in one script call, or not at all."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jobctl.backends.redis import Command, Word
from jobctl.backends.redis.records import (
    Rewrite,
    from_plain,
    restore_records,
    to_plain,
)
from jobctl.backends.store import Record
from jobctl.model import Job, Skip
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.parkings import parking_of
from jobctl.systems.dramatiq.reading import Place, Source

REQUEUE_COMMANDS = ("HSET", "HDEL", "ZREM", "RPUSH")

# A call is about one queue. ARGV: the dead letters' index and hash, the guard's records, the list
# and hash to requeue to, and then the Redis id and score of each job. Both scripts return for each
# job a Skip, or '' if done.
_STILL_PARKED = """
local index, dead, records, list, live = unpack(ARGV, 1, 5)
local ids, results, taken = {}, {}, {}
for at = 6, #ARGV, 2 do ids[#ids + 1] = ARGV[at] end
permit('ZMSCORE', index, '')
permit('ZREM', index, '')
permit('HDEL', dead, '')
permit('HDEL', records, '')
permit('TYPE', records)
local scores = redis.call('ZMSCORE', index, unpack(ids))

local function is_unchanged(n)
  return tonumber(scores[n] or '') == tonumber(ARGV[5 + 2 * n])
end
local function unpark()
  redis.call('ZREM', index, unpack(taken))
  redis.call('HDEL', dead, unpack(taken))
  if holds(records, 'hash') then redis.call('HDEL', records, unpack(taken)) end
end
"""

# The reverse of a nack in Dramatiq 2.2, which has no retry of its own. Workers poll.
_REQUEUE = (
    _STILL_PARKED
    + """
permit('HSET', live, '', '')
permit('HEXISTS', live, '')
permit('RPUSH', list, '')
local is_sound = holds(list, 'list') and holds(live, 'hash')
local bodies, writes = redis.call('HMGET', dead, unpack(ids)), {}
for n, id in ipairs(ids) do
  if not is_unchanged(n) then results[n] = 'changed'
  elseif not bodies[n] then results[n] = scores[n] and 'missing-body' or 'changed'
  elseif not is_sound then results[n] = 'corrupt'
  elseif redis.call('HEXISTS', live, id) == 1 then results[n] = 'already-present'
  else
    results[n], taken[#taken + 1] = '', id
    writes[2 * #taken - 1], writes[2 * #taken] = id, bodies[n]
  end
end
if #taken > 0 then
  redis.call('HSET', live, unpack(writes))
  redis.call('RPUSH', list, unpack(taken))
  unpark()
end
return results
"""
)

_DISCARD = (
    _STILL_PARKED
    + """
for n, id in ipairs(ids) do
  local is_held = redis.call('HEXISTS', dead, id) == 1
  results[n] = is_unchanged(n) and (scores[n] or is_held) and '' or 'changed'
  if results[n] == '' then taken[#taken + 1] = id end
end
if #taken > 0 then unpark() end
return results
"""
)


def requeue(source: Source, jobs: Sequence[Job]) -> dict[str, Skip]:
    return _run(source, _REQUEUE, jobs)


def discard(source: Source, jobs: Sequence[Job]) -> dict[str, Skip]:
    return _run(source, _DISCARD, jobs)


def _run(source: Source, script: str, jobs: Sequence[Job]) -> dict[str, Skip]:
    keys = source.keys
    groups: dict[tuple[bytes, bytes], dict[str, tuple[Word, Word]]] = defaultdict(dict)
    for job in jobs:
        place = Place.of(job)
        queue, _, field = place.raw
        groups[queue, DELAYED if place.is_delayed else READY][job.id] = field, place.score
    skips: dict[str, Skip] = {}
    for (queue, part), rows in groups.items():
        shared = (
            *(keys.index(queue, DEAD), keys.messages(queue, DEAD), keys.parkings(queue)),
            *(keys.index(queue, part), keys.messages(queue, part)),
        )
        skips |= source.server.change(script, keys.heartbeats, shared, rows)
    return skips


def dump(source: Source, jobs: Sequence[Job]) -> dict[str, Record]:
    keys, places = source.keys, [Place.of(job).raw for job in jobs]
    commands: list[Command] = []
    for queue, part, field in places:
        commands += [
            ("HGET", keys.messages(queue, part), field),
            ("ZSCORE", keys.index(queue, DEAD), field),
            ("HGET", keys.parkings(queue), field),
        ]
    replies = iter(source.server.pipeline(commands))
    return {
        job.id: {
            "queue": to_plain(queue),
            "part": part.decode(),
            "redis_id": to_plain(field),
            "message": to_plain(message),
            "score": score and to_plain(score),
            "parking": to_plain(record) if parking_of(score, record) else None,
        }
        for job, (queue, part, field), message, score, record in zip(
            jobs, places, replies, replies, replies, strict=True
        )
        if message is not None
    }


def restore(source: Source, records: Mapping[str, Record]) -> dict[str, Skip]:
    server, keys = source.server, source.keys
    swept_until = (server.now() - source.dead_message_ttl).timestamp() * 1000

    def rewrite(_: str, record: Record) -> Rewrite | Skip:
        queue, field = from_plain(record["queue"]), from_plain(record["redis_id"])
        score = None if record["score"] is None else float(record["score"])
        if record["part"] != DEAD.decode() or math.isnan(score or 0):
            return Skip.CORRUPT
        dead, live = keys.messages(queue, DEAD), keys.messages(queue, READY)
        commands: list[Command] = [("HSET", dead, field, from_plain(record["message"]))]
        if record["parking"] is not None:
            commands.append(("HSET", keys.parkings(queue), field, from_plain(record["parking"])))
        if score is not None:
            commands.append(("ZADD", keys.index(queue, DEAD), score, field))
        if (score or KEPT) <= swept_until:
            return Skip.EXPIRED
        return Rewrite([("HEXISTS", dead, field), ("HEXISTS", live, field)], commands)

    return restore_records(server, keys.heartbeats, records, rewrite)
