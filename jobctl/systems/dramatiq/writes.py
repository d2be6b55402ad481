"""What each edit writes. A requeue is the reverse of a nack: Dramatiq has no retry of its own."""

import math
from collections.abc import Callable, Sequence

from jobctl.backends.redis import Command, Word, Write, expect
from jobctl.backends.redis.records import from_plain, to_plain
from jobctl.model import Destination, Edit, Job, Record, Skip, State
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.parkings import parking_of

REQUEUE_COMMANDS = ("HSET", "HDEL", "ZREM", "RPUSH")

# Brings the guard's sizes in line with its records. A record counts while its letter can expire.
# It writes with HSET and HDEL alone, as a requeue does, and removes first, as a full Redis needs.
# ARGV, for each letter: its queue's records, sizes and index of dead letters, and its Redis id.
_RECOUNT = f"""
for at = 1, #ARGV, 4 do
  local records, sizes, index, id = unpack(ARGV, at, at + 3)
  local can_expire = (tonumber(redis.call('ZSCORE', index, id)) or {KEPT}) < {KEPT}
  local size = can_expire and redis.call('HSTRLEN', records, id) or 0
  local counted = tonumber(redis.call('HGET', sizes, id)) or 0
  if size ~= counted then
    local total = (tonumber(redis.call('HGET', sizes, 'total')) or 0) + size - counted
    redis.call('HDEL', sizes, id, 'total')
    if size > 0 then redis.call('HSET', sizes, id, size) end
    if total > 0 then redis.call('HSET', sizes, 'total', string.format('%d', total)) end
  end
end
"""


def planner(space: Namespace, jobs: Sequence[Job], edit: Edit) -> Callable[[Job], Write | Skip]:
    keys = space.keys
    if edit.to is Destination.AS_RECORDED:
        swept_until = (space.server.now() - space.dead_message_ttl).timestamp() * 1000
        return lambda job: _restore(space, job.record or {}, swept_until)
    reads = [("HGET", keys.messages(job.native.queue, DEAD), job.native.field) for job in jobs]
    stored = dict(zip((job.id for job in jobs), space.server.pipeline(reads), strict=True))

    def plan(job: Job) -> Write | Skip:
        queue, _, field, names_delay_queue = job.native
        index, dead, message = keys.index(queue, DEAD), keys.messages(queue, DEAD), stored[job.id]
        # The score differs for each parking.
        checks = [
            expect(job.token, "ZSCORE", index, field),
            expect(int(job.obstacle is not Skip.MISSING), "HEXISTS", dead, field),
        ]
        unpark = [
            ("ZREM", index, field),
            ("HDEL", dead, field),
            ("HDEL", keys.parkings(queue), field),
        ]
        if edit.to is Destination.NOWHERE:
            return Write(checks, unpark)
        if message is None:
            return Skip.CHANGED
        part = DELAYED if names_delay_queue else READY
        live = keys.messages(queue, part)
        checks.append(expect(0, "HEXISTS", live, field, otherwise=Skip.PRESENT))
        # Workers poll, so they need no waking.
        enqueue = [("HSET", live, field, message), ("RPUSH", keys.index(queue, part), field)]
        return Write(checks, [*enqueue, *unpark])

    return plan


def _restore(space: Namespace, record: Record, swept_until: float) -> Write | Skip:
    keys, (queue, field) = space.keys, _place_in(record)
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
    absent = [expect(0, "HEXISTS", key, field, otherwise=Skip.PRESENT) for key in (dead, live)]
    return Write(absent, commands)


def recount(space: Namespace, jobs: Sequence[Job]) -> None:
    """For jobs that were edited. The guard limits and sweeps only records whose sizes it has."""
    keys = space.keys
    words: list[Word] = []
    for job in jobs:
        if job.state is State.DEAD:
            queue, field = (
                _place_in(job.record) if job.record else (job.native.queue, job.native.field)
            )
            words += (
                keys.parkings(queue),
                keys.record_sizes(queue),
                keys.index(queue, DEAD),
                field,
            )
    if words:
        space.server.script(_RECOUNT, keys.heartbeats, words)


def _place_in(record: Record) -> tuple[bytes, bytes]:
    return from_plain(record["queue"]), from_plain(record["redis_id"])


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    keys = space.keys
    commands: list[Command] = []
    for queue, part, field, _ in (job.native for job in jobs):
        commands += [
            ("HGET", keys.messages(queue, part), field),
            ("ZSCORE", keys.index(queue, DEAD), field),
            ("HGET", keys.parkings(queue), field),
        ]
    replies = iter(space.server.pipeline(commands))
    return {
        job.id: {
            "queue": to_plain(job.native.queue),
            "part": job.native.part.decode(),
            "redis_id": to_plain(job.native.field),
            "message": to_plain(message),
            "score": score and to_plain(score),
            "parking": to_plain(record) if parking_of(score, record) else None,
        }
        for job, message, score, record in zip(jobs, replies, replies, replies, strict=True)
        if message is not None
    }
