"""Removes entries from the middle of a long list, without a search of the list for each.

Their positions are found first, in short calls. The write then checks each position, puts a mark
there, and removes all its marks in one pass before it ends. The other entries never move.
"""

from collections.abc import Collection

from jobctl.backends.redis.connection import Command
from jobctl.backends.redis.server import RedisServer
from jobctl.model import SkipReason

Entry = tuple[bytes, bytes]  # a list's key, and a member of it

# The last check of a Write whose `entry` is to leave its list, and must still be in it.
TAKE_OUT = (SkipReason.CHANGED.value, 1, "take_out")
STILL_LISTED = (SkipReason.CHANGED.value, 1, "still_listed")  # the same, where it is to stay

# Workers shift all positions alike, so one search mostly corrects them. A call makes no second one.
STEPS = """
local entry, shifts, marked, has_searched = {}, {}, {}, false
local MARK = 'jobctl:taken-out'

function steps.entry(key, member, position)
  entry = {key, member, tonumber(position)}
  return 1
end

function steps.still_listed()
  local key, member, position = unpack(entry)
  if not holds(key, 'list') then return 0 end
  local at = position - (shifts[key] or 0)
  if at < 0 or redis.call('LINDEX', key, at) ~= member then
    if has_searched then return LATER end
    has_searched, at = true, redis.call('LPOS', key, member)
    if not at then return 0 end
    shifts[key] = position - at
  end
  return 1, at
end

function steps.take_out()
  local key = entry[1]
  permit('LREM', key, 0, MARK)
  local found, at = steps.still_listed()
  if found ~= 1 then return found end
  also('LSET', key, at, MARK)
  marked[key] = (marked[key] or 0) + 1
  return 1
end

function steps.replace(member)
  local found, at = steps.still_listed()
  if found == 1 then also('LSET', entry[1], at, member) end
  return found
end

local function remove_marks()
  for key, count in pairs(marked) do redis.call('LREM', key, count, MARK) end
end
"""

# ARGV: where to start, how many entries to read, and the members. Returns how many it has read,
# and then each member that it met with its position.
_LOCATE = """
local start, wanted = tonumber(ARGV[1]), {}
for at = 3, #ARGV do wanted[ARGV[at]] = true end
local page = redis.pcall('LRANGE', KEYS[1], start, start + ARGV[2] - 1)
local found = {#page}
for at = 1, #page do
  if wanted[page[at]] then
    found[#found + 1] = page[at]
    found[#found + 1] = start + at - 1
  end
end
return found
"""
_PAGE = 10_000


def replaced_by(member: bytes) -> Command:
    """Return the check to use instead of TAKE_OUT, to put `member` in the entry's position."""
    return (SkipReason.CHANGED.value, 1, "replace", member)


def locate(server: RedisServer, entries: Collection[Entry]) -> dict[Entry, int]:
    """Return the position that each entry had a moment ago. One that was not found is left out."""
    positions: dict[Entry, int] = {}
    for key in {key for key, _ in entries}:
        members = {member for own, member in entries if own == key}
        start, link = 0, server.nodes.owner(key)
        while members:
            size, *found = link.call("EVAL", _LOCATE, 1, key, start, _PAGE, *members)
            positions |= {(key, m): at for m, at in zip(found[::2], found[1::2], strict=True)}
            members.difference_update(found[::2])
            if size < _PAGE:
                break
            start += size
    return positions
