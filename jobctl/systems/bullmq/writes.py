"""What each edit writes, after BullMQ's Job.retry, remove, promote, changeDelay and stall check."""

from datetime import datetime

from jobctl.backends.redis import Command, Word, Write, expect
from jobctl.backends.redis.key_dumps import key_commands
from jobctl.backends.redis.list_removal import TAKE_OUT
from jobctl.model import Edit, Job, Record, SkipReason, Verdict
from jobctl.systems.bullmq.keys import (
    ACTIVE,
    DELAYED,
    EVENT_LIMIT,
    FAILED,
    LISTS,
    PRIORITIZED,
    TICKS_PER_MS,
    Entry,
)
from jobctl.systems.bullmq.reader import TOKEN, UNROUTED
from jobctl.systems.bullmq.records import SUFFIXES, fields_of

REQUEUE_COMMANDS = ("ZREM", "ZADD", "HDEL", "LPUSH", "RPUSH", "XADD", "INCR", "SADD", "SET")
_FRONT, _BACK = "RPUSH", "LPUSH"
_USUAL_EVENT_LIMIT = 10_000

# The parts of a write that rest on the queue's state at that moment. Each gives 1 if it can.
STEPS = f"""
local function setting(base, name) return redis.call('HGET', base .. 'meta', name) end
local function has(key) return redis.call('EXISTS', key) == 1 end
local function release(base) return string.match(setting(base, 'version') or '', ':(%d+)') end

function steps.digest(key)
  local values = holds(key, 'hash') and redis.call('HMGET', key, '{"', '".join(TOKEN)}') or {{}}
  for at = 1, {len(TOKEN)} do values[at] = values[at] or '' end
  return redis.sha1hex(table.concat(values, '|'))
end

function steps.scored(index, id, score)
  return holds(index, 'zset') and tonumber(redis.call('ZSCORE', index, id)) == tonumber(score) and 1
end

function steps.announce(base, ...)
  local limit = string.match(setting(base, '{EVENT_LIMIT}') or '', '^%d%d?%d?%d?%d?%d?%d?%d?%d?$')
  also('XADD', base .. 'events', 'MAXLEN', '~', limit or {_USUAL_EVENT_LIMIT}, '*', 'event', ...)
  return holds(base .. 'events', 'stream') and 1
end

function steps.wake(base)
  if not setting(base, 'paused') then also('ZADD', base .. 'marker', 0, '0') end
  return holds(base .. 'marker', 'zset') and 1
end

function steps.wake_at(base, score)
  if not (holds(base .. 'delayed', 'zset') and holds(base .. 'marker', 'zset')) then return end
  local first = redis.call('ZRANGE', base .. 'delayed', 0, 0, 'WITHSCORES')[2] or score
  also('ZADD', base .. 'marker', math.min(first, score) / {TICKS_PER_MS}, '1')
  return 1
end

-- Release 5 resumes by renaming `paused` over `wait`, so the job must be where the others are.
-- Release 6 pauses `wait` where it is, and takes in `paused` too.
function steps.line_up(base, id, push)
  local is_set_aside = setting(base, 'paused')
    and (has(base .. 'paused') or not (has(base .. 'wait') or release(base) == '6'))
  local line = base .. (is_set_aside and 'paused' or 'wait')
  also(push, line, id)
  return holds(line, 'list') and steps.wake(base)
end

function steps.rank(base, id, push, but_in_release)
  local priority = tonumber(string.match(redis.call('HGET', base .. id, 'priority') or '', '^%d+$'))
  if (priority or 0) == 0 or release(base) == but_in_release then
    return steps.line_up(base, id, push)
  end
  local turn = holds(base .. 'pc', 'string') and tonumber(redis.call('GET', base .. 'pc') or 0)
  if not (turn and holds(base .. 'prioritized', 'zset')) then return end
  also('INCR', base .. 'pc')
  also('ZADD', base .. 'prioritized', priority * 2^32 + (turn + 1) % 2^32, id)
  return steps.wake(base)
end

function steps.count_stall(key)
  also('HSET', key, 'stc', (tonumber(redis.call('HGET', key, 'stc')) or 0) + 1)
  return 1
end

-- A queue that was obliterated counts from 1 again, and would overwrite a restored job.
function steps.reserve(base, id)
  local issued = tonumber(redis.call('GET', base .. 'id')) or 0
  if string.match(id, '^%d+$') and tonumber(id) > issued then also('SET', base .. 'id', id) end
  if not setting(base, '{EVENT_LIMIT}') then
    also('HSET', base .. 'meta', '{EVENT_LIMIT}', {_USUAL_EVENT_LIMIT})
  end
  return 1
end
"""


def requeue(job: Job, edit: Edit) -> Write:
    entry, ties = job.native
    base, member, key = entry.base, entry.member, entry.key
    # A worker with `maxStartedAttempts` fails a job unrun if it has been started too often.
    counters = ["ats"]
    if edit.reset_attempts:
        # A job that last ran on release 4 has `attemptsMade`, which outranks `atm`.
        counters += ["atm", "attemptsMade"]
    if edit.takes_back:
        steps = [
            _step("count_stall", key),
            _step("line_up", base, member, _FRONT),
            _event(entry, "waiting", "prev", ACTIVE),
            _event(entry, "stalled"),
        ]
        return _leaving(job, steps, [("HDEL", key, *counters)])
    steps = [
        # The retry of release 5 ignores a priority.
        _step("rank", base, member, _FRONT if ties.is_lifo else _BACK, "5"),
        _event(entry, "waiting", "prev", FAILED),
    ]
    forget = ("HDEL", key, "finishedOn", "processedOn", "failedReason", *counters)
    return _leaving(job, steps, [forget])


def discard(job: Job) -> Write:
    entry = job.native[0]
    keys = [entry.key + suffix.encode() for suffix in SUFFIXES]
    return _leaving(job, [_event(entry, "removed", "prev", entry.place)], [("DEL", *keys)])


def restore(entry: Entry, record: Record) -> Write | SkipReason:
    base, member, place = entry.base, entry.member, entry.place
    if "" not in record["keys"] or place not in (*LISTS, PRIORITIZED, DELAYED, FAILED):
        return SkipReason.CORRUPT
    checks = [
        expect(0, "EXISTS", entry.key, otherwise=SkipReason.PRESENT),
        _step("reserve", base, member),
    ]
    commands: list[Command] = []
    for suffix in filter(record["keys"].__contains__, SUFFIXES):
        commands += key_commands(entry.key + suffix.encode(), record["keys"][suffix])
    if place in LISTS:
        # A list is read from its back, so this keeps the order of the jobs that return.
        checks += [_step("line_up", base, member, _FRONT), _event(entry, "waiting")]
    elif entry.score is None:
        return SkipReason.CORRUPT
    else:
        commands.append(("ZADD", base + place, entry.score, member))
    if place == DELAYED:
        checks += _delaying(entry)
    elif place == PRIORITIZED:
        checks += [_step("wake", base), _event(entry, "waiting")]
    return Write(checks, commands)


def replace(job: Job, wanted: Entry, record: Record, now: datetime) -> Write:
    entry, fields = job.native[0], fields_of(record)
    words = [word for name in ("name", "data", "opts") for word in (name, fields[name])]
    if entry.place == FAILED and job.reason == Verdict.NO_HANDLER:
        words += ("failedReason", UNROUTED + fields["name"])  # which keeps it quarantined
    rewrite: Command = ("HSET", entry.key, *words)
    redate: Command = (*rewrite, "delay", fields.get("delay", 0))
    if wanted.place == DELAYED:
        due = _ticks(wanted)
        is_there = entry.place == DELAYED and _ticks(entry) == due
        has_come_due = entry.place != DELAYED and due <= now.timestamp() * 1000 * TICKS_PER_MS
        if not (is_there or has_come_due):
            add = ("ZADD", entry.base + DELAYED, due, entry.member)
            return _leaving(job, _delaying(wanted), [redate, add])
    elif entry.place == DELAYED:
        rank = _step("rank", entry.base, entry.member, _BACK, "")
        return _leaving(job, [rank, _event(entry, "waiting", "prev", DELAYED)], [redate])
    return Write(_as_planned(job), [rewrite])


def _as_planned(job: Job) -> list[Command]:
    entry = job.native[0]
    checks = [expect(job.token, "digest", entry.key)]
    if entry.place not in LISTS:
        return [*checks, expect(1, "scored", entry.base + entry.place, entry.member, entry.score)]
    # The hash was read after the list, and a worker may have come between the two.
    unlocked = expect(0, "EXISTS", entry.key + b":lock", otherwise=SkipReason.CLAIMED)
    return [*checks, unlocked, expect(0, "HEXISTS", entry.key, "finishedOn")]


def _leaving(job: Job, steps: list[Command], commands: list[Command]) -> Write:
    """A write that also takes the job out of its index."""
    entry, checks = job.native[0], _as_planned(job) + steps
    index = entry.base + entry.place
    if entry.place in LISTS:
        return Write([*checks, TAKE_OUT], commands, (index, entry.member))
    return Write(checks, [("ZREM", index, entry.member), *commands])


def _delaying(entry: Entry) -> list[Command]:
    due = _ticks(entry)
    return [
        _step("wake_at", entry.base, due),
        _event(entry, "delayed", "delay", due // TICKS_PER_MS),
    ]


def _ticks(entry: Entry) -> int:
    return int(float(entry.score or b""))


def _event(entry: Entry, name: str, *more: Word) -> Command:
    return _step("announce", entry.base, name, "jobId", entry.member, *more)


def _step(*words: Word) -> Command:
    return expect(1, *words, otherwise=SkipReason.CORRUPT)
