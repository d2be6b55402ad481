"""The one guarded write: what must still be true of a job, and the commands that change it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import orjson

from jobctl.backends.redis.link import Command, Word
from jobctl.backends.redis.server import RedisServer, text
from jobctl.errors import StoreDown, StoreError, WriteRefused
from jobctl.model import Skip

# Redis serves nobody else during a script call, and this much takes a few milliseconds.
_CALL_BYTES = 1 << 20
_CALL_WORDS = 8000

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
# ARGV, for each job: its shape, which is JSON for the lengths of its checks and of its commands,
# and then their words. A check starts with the skip that it gives and the reply that it wants.
# Returns for each job a Skip, or '' if it was written. An error after a write says HALFWAY.
_WRITE = """
local kinds = {HSET = 'hash', HDEL = 'hash', RPUSH = 'list', LPUSH = 'list', SADD = 'set',
  SREM = 'set', ZADD = 'zset', ZREM = 'zset'}
local shapes, sound, results = {}, {}, {}

local function as_text(reply)
  if type(reply) ~= 'table' then return reply and tostring(reply) or '' end
  for i = 1, #reply do reply[i] = reply[i] or '' end
  return table.concat(reply, '|')
end

local function check(at, last)
  local reply = redis.pcall(unpack(ARGV, at + 2, last))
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

local has_written = false
local is_done, failure = pcall(function()
  local at = 1
  while at <= #ARGV do
    shapes[ARGV[at]] = shapes[ARGV[at]] or cjson.decode(ARGV[at])
    local checks, commands, skip = shapes[ARGV[at]][1], shapes[ARGV[at]][2], false
    at = at + 1
    for _, length in ipairs(checks) do
      skip = skip or check(at, at + length - 1)
      at = at + length
    end
    skip = skip or not can_run(at, commands) and 'corrupt'
    for _, length in ipairs(commands) do
      if not skip then
        redis.call(unpack(ARGV, at, at + length - 1))
        has_written = true
      end
      at = at + length
    end
    results[#results + 1] = skip or ''
  end
end)
if is_done then return results end
local reason = type(failure) == 'table' and failure.err or tostring(failure)
return {err = has_written and 'HALFWAY ' .. reason or reason}
"""


class Write(NamedTuple):
    """One job's change. Checks are made in order, and the first that fails gives the skip.

    A key of the wrong type, among the checks or the commands, makes the job `corrupt`.
    """

    checks: Sequence[Command]  # from `expect`
    commands: Sequence[Command]


def expect(reply: Word, *command: Word, otherwise: Skip = Skip.CHANGED) -> Command:
    """A read and the reply that it must give: '' for none, and a list joined by `|`."""
    return (otherwise.value, reply, *command)


def write(server: RedisServer, key: bytes, writes: Mapping[str, Write]) -> dict[str, Skip]:
    """Apply each job's Write atomically, on the node of `key`, and return the skips by id."""
    results = []
    for words in _calls(writes):
        try:
            results += server.script(PRELUDE + _WRITE, key, words)
        except StoreError as error:
            if results or isinstance(error, StoreDown) or "HALFWAY" in str(error):
                raise
            raise WriteRefused(str(error)) from None
    return {job_id: Skip(text(why)) for job_id, why in zip(writes, results, strict=True) if why}


def _calls(writes: Mapping[str, Write]) -> Iterator[list[Word]]:
    words: list[Word] = []
    weight = 0
    for checks, commands in writes.values():
        own = [*chain.from_iterable(checks), *chain.from_iterable(commands)]
        words += (_shape(tuple(map(len, checks)), tuple(map(len, commands))), *own)
        weight += sum([len(word) for word in own if type(word) is bytes])
        if len(words) >= _CALL_WORDS or weight >= _CALL_BYTES:
            yield words
            words, weight = [], 0
    if words:
        yield words


@lru_cache(256)
def _shape(*lengths: tuple[int, ...]) -> bytes:
    return orjson.dumps(lengths)
