"""What each edit writes. A requeue is the reverse of a nack: Dramatiq has no retry of its own."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from jobctl.backends.redis import Command, Word, Write, expect
from jobctl.backends.redis.key_dumps import from_plain, to_plain
from jobctl.model import Action, Edit, Job, Record, SkipReason, State
from jobctl.systems.dramatiq import claims
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY, Keys
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.parkings import parking_of

REQUEUE_COMMANDS = ("HSET", "HDEL", "ZREM", "RPUSH")
_PARTS = (READY, DELAYED, DEAD)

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


def planner(
    space: Namespace, jobs: Sequence[Job], edit: Edit
) -> Callable[[Job], Write | SkipReason]:
    keys = space.keys
    if edit.to is Action.RESTORE:
        swept_until = (space.server.now() - space.dead_message_ttl).timestamp() * 1000
        return lambda job: _restore(keys, job.record or {}, swept_until)
    if edit.to is Action.REPLACE:
        return partial(_replace, keys)
    if edit.to is Action.DELETE:
        return partial(_remove, keys, takes_back=edit.takes_back)
    if edit.takes_back:
        return partial(_put_back, keys)
    reads = [("HGET", keys.messages(job.native.queue, DEAD), job.native.field) for job in jobs]
    stored = dict(zip((job.id for job in jobs), space.server.pipeline(reads), strict=True))
    return lambda job: _requeue(keys, job, stored[job.id])


def _unchanged(keys: Keys, job: Job) -> list[Command]:
    queue, part, field = job.native[:3]
    checks = [expect(job.token, "digest", keys.messages(queue, part), field)]
    if part == DEAD:
        checks.append(expect(job.native.score, "ZSCORE", keys.index(queue, DEAD), field))
    return checks


def _absent(keys: Keys, queue: bytes, part: bytes, field: bytes) -> Command:
    return expect(0, "HEXISTS", keys.messages(queue, part), field, otherwise=SkipReason.PRESENT)


def _remove(keys: Keys, job: Job, *, takes_back: bool = False) -> Write:
    queue, part, field = job.native[:3]
    checks, index = _unchanged(keys, job), keys.index(queue, part)
    commands: list[Command] = [("HDEL", keys.messages(queue, part), field)]
    if part == DEAD:
        commands += [("ZREM", index, field), ("HDEL", keys.parkings(queue), field)]
        return Write(checks, commands)
    if takes_back:
        return Write([*checks, claims.take_back(job)], commands)
    return Write([*checks, claims.free(job, stays=False)], commands, (index, field))


def _requeue(keys: Keys, job: Job, message: bytes | None) -> Write | SkipReason:
    if message is None:
        return SkipReason.CHANGED
    place = job.native
    queue, part, field = place.queue, DELAYED if place.names_delay_queue else READY, place.field
    checks, unpark, *_ = _remove(keys, job)
    # Workers poll, so they need no waking.
    enqueue = [
        ("HSET", keys.messages(queue, part), field, message),
        ("RPUSH", keys.index(queue, part), field),
    ]
    return Write([*checks, _absent(keys, queue, part, field)], [*enqueue, *unpark])


def _put_back(keys: Keys, job: Job) -> Write:
    """As Dramatiq's own maintenance does."""
    queue, part, field = job.native[:3]
    checks = [*_unchanged(keys, job), claims.take_back(job)]
    return Write(checks, [("RPUSH", keys.index(queue, part), field)])


def _replace(keys: Keys, job: Job) -> Write:
    record = job.record or {}
    queue, part, field = place = _place_in(record)
    if place != job.native[:3]:
        checks, removal, entry, _ = _remove(keys, job)
        commands = [*_storing(keys, record), *removal]
        return Write([_absent(keys, *place), *checks], commands, entry)
    checks = [*_unchanged(keys, job), *[claims.free(job, stays=True)] * (part != DEAD)]
    message = from_plain(record["message"])
    return Write(checks, [("HSET", keys.messages(queue, part), field, message)])


def _restore(keys: Keys, record: Record, swept_until: float) -> Write | SkipReason:
    (queue, part, field), commands = _place_in(record), _storing(keys, record)
    if part == DEAD and (float(record["score"] or 0) or KEPT) <= swept_until:
        return SkipReason.EXPIRED
    return Write([_absent(keys, queue, each, field) for each in _PARTS], commands)


def _storing(keys: Keys, record: Record) -> list[Command]:
    queue, part, field = _place_in(record)
    index, score = keys.index(queue, part), record["score"]
    if part not in _PARTS or math.isnan(float(score or 0)):
        raise ValueError(part)
    commands: list[Command] = [
        ("HSET", keys.messages(queue, part), field, from_plain(record["message"]))
    ]
    if part != DEAD:
        # A worker fetches only so many delayed messages, and this one may be due soon.
        return [*commands, ("LPUSH" if part == DELAYED else "RPUSH", index, field)]
    if record["parking"] is not None:
        commands.append(("HSET", keys.parkings(queue), field, from_plain(record["parking"])))
    return commands if score is None else [*commands, ("ZADD", index, float(score), field)]


def recount(space: Namespace, jobs: Sequence[Job]) -> None:
    """For jobs that were edited. The guard limits and sweeps only records whose sizes it has."""
    keys = space.keys
    words: list[Word] = []
    for job in (job for job in jobs if job.state is State.DEAD):
        places = [job.native[:3]] if job.native else []
        for queue, _, field in {*places, *([_place_in(job.record)] if job.record else ())}:
            words += (keys.parkings(queue), keys.record_sizes(queue))
            words += (keys.index(queue, DEAD), field)
    if words:
        space.server.script(_RECOUNT, keys.heartbeats, words)


def _place_in(record: Record) -> tuple[bytes, bytes, bytes]:
    return from_plain(record["queue"]), from_plain(record["part"]), from_plain(record["redis_id"])


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    keys = space.keys
    commands: list[Command] = []
    for queue, part, field in (job.native[:3] for job in jobs):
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
