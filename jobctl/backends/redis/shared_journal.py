"""The shared journal on Redis: two hashes under the queue's prefix, beside the receipts.

`runs` has the settings, and each run's entry as JSON: `at`, `size`, and its number of parts of each
kind. `parts` has a field `RUN:KIND:NUMBER` for each part. They are written with HSET, which every
system's ACL for changes allows.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from jobctl.backends.redis import paging
from jobctl.backends.redis.connection import Denied, Word
from jobctl.backends.redis.doctor import denied_commands, memory_in_use
from jobctl.backends.redis.server import RedisServer, text
from jobctl.backends.shared_journal import (
    LARGEST_PART,
    PART_OVERHEAD,
    Part,
    SharedJournalStorage,
    StoredRun,
)
from jobctl.common.batches import batched
from jobctl.formats.guard_records import NEARLY_FULL

_RUNS, _PARTS = b"jobctl:journal:runs", b"jobctl:journal:parts"
_SETTINGS = b"settings"
_COMMANDS = ("EVAL", "HSET", "HDEL")
_PAGE_BYTES = 4 * LARGEST_PART
_FIELDS_PER_CALL = 500
_MOST_RUNS = 100_000
_MOST_PARTS = 1_000_000  # of one run and kind

# ARGV: both hashes, the run, the time if its entry may be made, and then each part's kind and data.
_WRITE = f"""
local runs, parts, run, now = unpack(ARGV, 1, 4)
local stored, settings = unpack(redis.call('HMGET', runs, run, 'settings'))
local has_entry = stored and stored ~= ''
if not settings or not (has_entry or now ~= '') then return 0 end
local entry = has_entry and cjson.decode(stored) or {{at = now, size = 0}}
for index = 5, #ARGV, 2 do
  local kind, data = ARGV[index], ARGV[index + 1]
  local number = kind == '{Part.SUMMARY}' and 0 or entry[kind] or 0
  local field = run .. ':' .. kind .. ':' .. number
  local replaced = redis.call('HSTRLEN', parts, field)
  local added = redis.call('HSET', parts, field, data)
  entry.size = entry.size + #data - replaced + added * {PART_OVERHEAD}
  entry[kind] = number + 1
end
redis.call('HSET', runs, run, cjson.encode(entry))
return 1
"""
# ARGV: a hash and some of its fields. A user who is denied HDEL empties them.
_REMOVE = """
if type(redis.pcall('HDEL', unpack(ARGV))) == 'table' then
  for index = 2, #ARGV do
    if redis.call('HSTRLEN', ARGV[1], ARGV[index]) > 0 then
      redis.call('HSET', ARGV[1], ARGV[index], '')
    end
  end
end
"""


def is_journal_key(key: bytes) -> bool:
    """Return whether a key belongs to the shared journal of any queue."""
    return key.endswith((_RUNS, _PARTS))


class RedisSharedJournal(SharedJournalStorage):
    def __init__(self, server: RedisServer, prefix: bytes, queue_key: bytes) -> None:
        """The hashes go under the queue's `prefix`, and so in the Cluster slot of `queue_key`."""
        self._server, self._queue_key = server, queue_key
        self._runs, self._parts = prefix + _RUNS, prefix + _PARTS
        self._pattern = f"{text(prefix)}jobctl:journal:*"
        self.place = f"the keys {self._pattern}"

    def settings(self) -> bytes | None:
        try:
            settings: bytes | None = self._server.call("HGET", self._runs, _SETTINGS)
        except Denied:
            # SCAN also lists the keys that this user may not read.
            if self._runs in self._server.keyspace.starting(self._runs):
                raise
            return None
        return settings

    def create(self, settings: bytes) -> None:
        if self.settings() is None:
            self._empty(self._parts)  # what an eviction, or a drop that was cut off, has left
        self._server.call("HSET", self._runs, _SETTINGS, settings)

    def drop(self) -> None:
        self._server.call("HDEL", self._runs, _SETTINGS)  # which stops every writer
        self._empty(self._runs)
        self._empty(self._parts)

    def _empty(self, key: bytes) -> None:
        """Delete a hash a few fields at a time, so that no call takes long."""
        while fields := self._server.call("HRANDFIELD", key, _FIELDS_PER_CALL):
            self._server.call("HDEL", key, *fields)

    def runs(self) -> list[StoredRun]:
        found: list[StoredRun] = []
        for pages in paging.hashes(self._server, [self._runs]):
            for run, stored in pages.get(self._runs, {}).items():
                if stored and run != _SETTINGS:
                    entry = _entry(stored)
                    at, size = _number(entry, "at"), int(_number(entry, "size"))
                    found.append(StoredRun(text(run), at, size))
            if len(found) > _MOST_RUNS:
                break
        return found

    def write(self, run: str, parts: Sequence[tuple[Part, bytes]], *, is_new: bool = False) -> bool:
        now: Word = self._server.now().timestamp() if is_new else ""
        words: list[Word] = [self._runs, self._parts, run, now]
        for part in parts:
            words += part
        return bool(self._server.script(_WRITE, self._queue_key, words))

    def read(self, runs: Sequence[str], kind: Part, start: int = 0) -> Iterator[tuple[str, bytes]]:
        for some in batched(self._fields(runs, [kind], start), _FIELDS_PER_CALL):
            sizes = self._server.pipeline([("HSTRLEN", self._parts, field) for _, field in some])
            if not any(sizes):
                return  # the hash is gone, or the entries count parts that it never had
            for page in _pages(zip(some, sizes, strict=True)):
                wanted = [field for _, field, is_wanted in page if is_wanted]
                values = self._server.call("HMGET", self._parts, *wanted) if wanted else None
                found = dict(zip(wanted, values or (), strict=False))
                yield from ((run, found.get(field) or b"") for run, field, _ in page)

    def _fields(
        self, runs: Sequence[str], kinds: Sequence[Part], start: int = 0
    ) -> Iterator[tuple[str, str]]:
        """Yield each run with the field of each of its parts of these kinds."""
        for some in batched(runs, _FIELDS_PER_CALL):
            entries = self._server.call("HMGET", self._runs, *some) or ()
            for run, entry in zip(some, map(_entry, entries), strict=False):
                for kind in kinds:
                    count = min(int(_number(entry, kind)), _MOST_PARTS)
                    yield from ((run, f"{run}:{kind}:{n}") for n in range(start, count))

    def remove(self, runs: Sequence[str]) -> None:
        # An entry goes after its parts, so that a removal that is cut off is finished later.
        self._remove_fields(self._parts, (field for _, field in self._fields(runs, list(Part))))
        self._remove_fields(self._runs, runs)

    def _remove_fields(self, key: bytes, fields: Iterable[str]) -> None:
        for some in batched(fields, _FIELDS_PER_CALL):
            self._server.script(_REMOVE, self._queue_key, (key, *some))

    def has_room(self, size: int) -> bool:
        return memory_in_use(self._server, self._queue_key, adding=size) <= NEARLY_FULL

    def grants(self) -> str:
        return self._rule(_COMMANDS)

    def missing_grants(self) -> str:
        denied = denied_commands(self._server, self._runs, _COMMANDS)
        return self._rule(denied) if denied else ""

    def _rule(self, commands: Sequence[str]) -> str:
        rule = " ".join(f"+{name.lower()}" for name in commands)
        return f"ACL SETUSER the_user ~{self._pattern} {rule}"


def _entry(stored: bytes | None) -> dict[str, Any]:
    """Parse a run's entry. A damaged one is empty, and so counts as too old to keep."""
    try:
        entry = orjson.loads(stored or b"{}")
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}


def _number(entry: dict[str, Any], name: str) -> float:
    """Return a number of an entry, or 0 if it is missing or makes no sense."""
    try:
        number = float(entry[name])
    except (KeyError, TypeError, ValueError):
        return 0
    return number if 0 <= number < 2**53 else 0


def _pages(
    parts: Iterable[tuple[tuple[str, str], int | None]],
) -> Iterator[list[tuple[str, str, bool]]]:
    """Group parts into reads of bounded size, and say of each whether it is worth reading."""
    page: list[tuple[str, str, bool]] = []
    weight = 0
    for (run, field), size in parts:
        is_wanted = bool(size and size <= LARGEST_PART)
        page.append((run, field, is_wanted))
        weight += size if size and is_wanted else 0
        if weight >= _PAGE_BYTES:
            yield page
            page, weight = [], 0
    if page:
        yield page
