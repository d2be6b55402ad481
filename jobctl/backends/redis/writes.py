"""Changes jobs atomically with one Lua script, which first checks that each is as it was read."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

import orjson

from jobctl.backends.redis import list_removal
from jobctl.backends.redis.connection import Command, Word
from jobctl.backends.redis.server import RedisServer, text
from jobctl.errors import StoreDown, StoreError, WriteRefused
from jobctl.model import SkipReason

# Redis serves nobody else during a script call, and this much takes a few milliseconds.
_CALL_BYTES = 1 << 20
_CALL_WORDS = 8000
_CALL_JOBS = 200  # a step does much for a few words
_PART_JOBS = 100  # of a bundle, that are written in one atomic step
_CALL_DEPTH = 3 << 30  # about the bytes of lists that Redis skips to reach the entries of one call
_NODE = 8192  # it skips this many bytes, or one larger entry, at a step

Checks = Mapping[str, Sequence[Command]]  # by job id
_EXTRA_CHECKS: ContextVar[Checks | None] = ContextVar("extra_checks", default=None)

# Redis does not undo a script that fails, so a script calls these before its first write.
PRELUDE = """
local function permit(...)
  if redis.acl_check_cmd and not redis.acl_check_cmd(...) then
    local name = string.lower((...))
    error({err = "NOPERM no permission to run the '" .. name .. "' command on the queue's keys"})
  end
end
local function holds(key, kind)
  local found = redis.call('TYPE', key).ok
  return found == kind or found == 'none'
end
"""
# A check may name a function of `steps` in place of a command. That may ask for commands with
# `also`, which run first if the job is written, or give LATER to leave the rest to another call.
_STEPS = """
local steps, asked, LATER = {}, {}, {}
local function also(...)
  permit(...)
  asked[#asked + 1] = {...}
end

-- A discard frees memory, but may begin with a command that a full Redis refuses, such as LSET.
-- Redis allows any command once a script has tried a deletion, so this deletes nothing.
local is_allowed = false
function steps.allow_when_full(unused_key)
  if not is_allowed then redis.pcall('HDEL', unused_key, '') end
  is_allowed = true
  return 1
end

-- Has the job marked in its receipt after its own commands, unless it is marked as restored.
-- A receipt that was evicted is not made again, since it would lack the earlier marks.
local marking
function steps.receipt(key, field, offset, mark)
  if redis.call('HEXISTS', key, 'format') == 0 then return 1 end
  local at, marks = offset + 1, redis.call('HGET', key, field) or ''
  marks = marks .. string.rep('.', at - #marks)
  if marks:sub(at, at) == 'R' then return 0 end
  marking = {'HSET', key, field, marks:sub(1, at - 1) .. mark .. marks:sub(at + 1)}
  permit(unpack(marking))
  return 1
end
"""
# ARGV, for each job: its shape, which is JSON for the lengths of its checks and of its commands
# and for its `together`, and then their words. A check starts with the skip that it gives and the
# reply that it wants.
# Returns for each job a Skip, or '' if it was written. An error after a write says HALFWAY.
_WRITE = (
    f"local HELD_BACK = '{SkipReason.HELD_BACK}'"
    + """
local kinds = {HSET = 'hash', HDEL = 'hash', RPUSH = 'list', LPUSH = 'list', SADD = 'set',
  SREM = 'set', ZADD = 'zset', ZREM = 'zset'}
local shapes, sound, results = {}, {}, {}

local function as_text(reply)
  if type(reply) ~= 'table' then return reply and tostring(reply) or '' end
  for i = 1, #reply do reply[i] = reply[i] or '' end
  return table.concat(reply, '|')
end

local function check(at, last)
  local step = steps[ARGV[at + 2]]
  local reply = step and step(unpack(ARGV, at + 3, last))
  if reply == LATER then return LATER end
  if not step then reply = redis.pcall(unpack(ARGV, at + 2, last)) end
  if type(reply) == 'table' and reply.err then
    permit(unpack(ARGV, at + 2, last))
    if not string.find(reply.err, 'WRONGTYPE', 1, true) then error(reply) end
    return 'corrupt'
  end
  return as_text(reply) ~= ARGV[at + 1] and ARGV[at]
end

local function can_run(at, lengths)
  local replaced
  for _, length in ipairs(lengths) do
    local name, key = ARGV[at], ARGV[at + 1]
    if name == 'DEL' then replaced = key end
    if sound[key] ~= name then
      permit(unpack(ARGV, at, at + length - 1))
      if kinds[name] and key ~= replaced and not holds(key, kinds[name]) then return false end
      sound[key] = name
    end
    at = at + length
  end
  return true
end

local function shape_at(at)
  shapes[ARGV[at]] = shapes[ARGV[at]] or cjson.decode(ARGV[at])
  return unpack(shapes[ARGV[at]])
end

-- Checks the job at `at`, unless it has a skip. Returns its skip, and where its commands are.
local function check_job(at, skip)
  local checks, commands = shape_at(at)
  at = at + 1
  if asked[1] then asked = {} end
  marking = nil
  for _, length in ipairs(checks) do
    skip = skip or check(at, at + length - 1)
    at = at + length
  end
  return skip or not can_run(at, commands) and 'corrupt', at, commands
end

-- Checks `count` jobs without writing. Returns the place and the skip of the first that fails.
local function first_skip(at, count)
  local marked_before, place, skip, commands = marked, 0, false, nil
  marked = {}
  while place < count and not skip do
    has_searched = false
    skip, at, commands = check_job(at, false)
    for _, length in ipairs(commands) do at = at + length end
    place = place + 1
  end
  marked = marked_before
  return place, skip
end

local has_written = false
local is_done, failure = pcall(function()
  local at, left, skipped_at, part_skip = 1, 0, 0, false
  while at <= #ARGV do
    local _, _, together = shape_at(at)
    if together > 0 then
      if has_searched then return end
      left, skipped_at, part_skip = together, first_skip(at, together)
    end
    local skip, commands = false, nil
    if left > 0 then
      -- Jobs that go together cannot be left for another call.
      left, skipped_at, has_searched = left - 1, skipped_at - 1, false
      skip = part_skip and (skipped_at == 0 and part_skip or HELD_BACK)
    end
    skip, at, commands = check_job(at, skip)
    if skip == LATER then return end
    part_skip = left > 0 and (part_skip or skip)
    for index = 1, skip and 0 or #asked do
      redis.call(unpack(asked[index]))
      has_written = true
    end
    for _, length in ipairs(commands) do
      if not skip then
        redis.call(unpack(ARGV, at, at + length - 1))
        has_written = true
      end
      at = at + length
    end
    if marking and not skip then redis.call(unpack(marking)) end
    results[#results + 1] = skip or ''
  end
end)
remove_marks()
if is_done then return results end
local reason = type(failure) == 'table' and failure.err or tostring(failure)
return {err = has_written and 'HALFWAY ' .. reason or reason}
"""
)


class Write(NamedTuple):
    """One job's change. Checks are made in order, and the first that fails gives the skip.

    A key of the wrong type, among the checks or the commands, makes the job `corrupt`.
    """

    checks: Sequence[Command]  # from `expect`
    commands: Sequence[Command]
    entry: list_removal.Entry | None = None  # for the check TAKE_OUT
    position: int | None = None  # about where a read met the entry, if that is too large to seek
    # Neighbours with the same bundle are written in their order, and none after one is skipped.
    # That is atomic for a small bundle, and for the last _PART_JOBS writes of a large one.
    bundle: str | None = None
    together: int = 0  # set by `write`: how many writes, from this one on, are one atomic step


def expect(reply: Word, *command: Word, otherwise: SkipReason = SkipReason.CHANGED) -> Command:
    """Return a check that `command` gives `reply`: '' for none, and a list joined by `|`."""
    return (otherwise.value, reply, *command)


@contextmanager
def extra_checks(checks: Checks) -> Iterator[None]:
    """Within this context, `write` starts each job's Write with the checks under its id."""
    token = _EXTRA_CHECKS.set(checks)
    try:
        yield
    finally:
        _EXTRA_CHECKS.reset(token)


def _with_extra_checks(writes: Mapping[str, Write]) -> Mapping[str, Write]:
    if not (extra := _EXTRA_CHECKS.get()):
        return writes
    return {
        job_id: each._replace(checks=[*extra.get(job_id, ()), *each.checks])
        for job_id, each in writes.items()
    }


def write(
    server: RedisServer, key: bytes, writes: Mapping[str, Write], steps: str = ""
) -> dict[str, SkipReason]:
    """Apply each job's Write atomically, on the node of `key`, and return the skips by id.

    `steps` is Lua that defines the functions which the checks name.
    """
    script = PRELUDE + _STEPS + list_removal.STEPS + steps + _WRITE
    writes = _located(server, _with_extra_checks(writes))
    planned, results = _in_parts(writes.values()), list[bytes]()
    # The sorted positions of the entries that have left each list. What lay behind has moved up.
    taken_out: defaultdict[bytes, list[int]] = defaultdict(list)
    stopped: set[str] = set()  # the bundles in which a write was skipped
    while len(results) < len(planned):
        if planned[len(results)].bundle in stopped:
            results.append(SkipReason.HELD_BACK.encode())
            continue
        rest = planned[len(results) : len(results) + _CALL_JOBS + _PART_JOBS]
        try:
            replies = server.script(script, key, _next_call(rest, taken_out))
        except StoreError as error:
            if results or isinstance(error, StoreDown) or "HALFWAY" in str(error):
                raise
            raise WriteRefused(str(error)) from None
        results += replies
        for each, why in zip(rest, replies, strict=False):
            if why and each.bundle:
                stopped.add(each.bundle)
            elif not why and each.entry and list_removal.TAKE_OUT in each.checks:
                insort(taken_out[each.entry[0]], each.position or 0)
    return {
        job_id: SkipReason(text(why)) for job_id, why in zip(writes, results, strict=True) if why
    }


def _in_parts(writes: Iterable[Write]) -> list[Write]:
    """Return the writes, with `together` set on the first of each atomic part of a bundle."""
    planned: list[Write] = []
    for bundle, neighbours in groupby(writes, attrgetter("bundle")):
        own = list(neighbours)
        if bundle:
            for end in range(len(own), 0, -_PART_JOBS):
                start = max(0, end - _PART_JOBS)
                own[start] = own[start]._replace(together=end - start)
        planned += own
    return planned


def _located(server: RedisServer, writes: Mapping[str, Write]) -> Mapping[str, Write]:
    """Return the writes with their entries' positions, and in that order but for a bundle's."""
    if not (entries := {job_id: each.entry for job_id, each in writes.items() if each.entry}):
        return writes
    found = {w.entry: w.position for w in writes.values() if w.entry and w.position is not None}
    found |= list_removal.locate(server, set(entries.values()) - found.keys())
    # An id that is here already keeps its place when it is given its position.
    located = {job_id: each for job_id, each in writes.items() if each.bundle or not each.entry}
    for job_id, entry in sorted(entries.items(), key=lambda e: (e[1][0], found.get(e[1], 0))):
        located[job_id] = writes[job_id]._replace(position=found.get(entry, 0))
    return located


def _next_call(writes: Sequence[Write], taken_out: Mapping[bytes, Sequence[int]]) -> list[Word]:
    """Return the script's arguments for as many of `writes` as fit in one call."""
    words: list[Word] = []
    weight = depth = 0
    part_end, last_bundle = 0, None
    for number, (checks, commands, entry, position, bundle, together) in enumerate(writes):
        if number >= part_end:
            is_full = len(words) >= _CALL_WORDS or weight >= _CALL_BYTES or depth >= _CALL_DEPTH
            # A bundle's next part waits for the outcome of the last.
            if is_full or number >= _CALL_JOBS or (bundle and bundle == last_bundle):
                break
            part_end, last_bundle = number + together, bundle
        if entry:
            at = (position or 0) - bisect_left(taken_out.get(entry[0], ()), position or 0)
            at = max(0, at)
            checks = [expect(1, "entry", *entry, at), *checks]
            depth += at * min(len(entry[1]), _NODE)
        own = [*chain.from_iterable(checks), *chain.from_iterable(commands)]
        words += (_shape(tuple(map(len, checks)), tuple(map(len, commands)), together), *own)
        weight += sum([len(word) for word in own if type(word) is bytes])
    return words


@lru_cache(256)
def _shape(checks: tuple[int, ...], commands: tuple[int, ...], together: int) -> bytes:
    """Return as JSON how many words each of a job's checks and commands has, and `together`."""
    return orjson.dumps((checks, commands, together))
