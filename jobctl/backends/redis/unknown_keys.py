"""Searches and lists the keys under a system's prefix that its adapter does not know."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from jobctl.backends.gaps import KeySearch
from jobctl.backends.redis import paging
from jobctl.backends.redis.server import RedisServer, text
from jobctl.backends.store import Finding
from jobctl.common.formatting import pluralize
from jobctl.formats.payload import inflate

MOST_KEYS = 100_000
MOST_VALUES = 500_000
MOST_BYTES = 64 << 20
_LONGEST_STRING = 1 << 20
_MOST_LISTED = 5
_ZLIB_HEADER = b"\x78"
_WORD = re.compile(r"[A-Za-z_{}.-]{1,40}")


def search_keys(server: RedisServer, keys: Iterable[bytes], names: Iterable[str]) -> KeySearch:
    """Search the keys for each of the names as a whole word, up to the limits of one search."""
    patterns = {name: _whole_word(name) for name in names}
    some = list(islice(keys, MOST_KEYS + 1))
    is_whole = len(some) <= MOST_KEYS
    hits: dict[str, str] = {}
    size = 0
    for number, (key, value) in enumerate(_contents(server, some[:MOST_KEYS])):
        if value is None:
            is_whole = False
            continue
        if value.startswith(_ZLIB_HEADER) and isinstance(inflated := inflate(value), bytes):
            value = inflated
        for name, pattern in patterns.items():
            if name not in hits and pattern.search(value):
                hits[name] = key_pattern(key)
        size += len(value)
        if size > MOST_BYTES or number >= MOST_VALUES:
            return KeySearch(hits, is_whole=False)
    return KeySearch(hits, is_whole)


def key_pattern(key: bytes) -> str:
    """Return a key's name as a pattern that is safe to print, such as `rq:lock:*`.

    Applications build key names from payload values, so only the prefix and the kind are kept.
    """
    parts = text(key).split(":", 2)
    shown = [part if _WORD.fullmatch(part) else "*" for part in parts[:2]]
    return ":".join([*shown, "*"] if len(parts) > 2 else shown)


def _whole_word(name: str) -> re.Pattern[bytes]:
    """Return a pattern for the name in text, JSON or a pickle. It skips the keys of JSON."""
    raw = name.encode(errors="surrogatepass")
    spellings = b"|".join(map(re.escape, {raw, json.dumps(name)[1:-1].encode()}))
    in_text = rb'(?<![\w.-])(?:%b)(?![\w.-]|\\?"\s*:)' % spellings
    # A pickle puts the length first, and a letter may come before or after the string.
    lengths = [b"X" + len(raw).to_bytes(4, "little"), b"\x8c" + bytes([len(raw) % 256])]
    return re.compile(b"|".join([in_text, *(re.escape(each + raw) for each in lengths)]))


def _contents(server: RedisServer, keys: list[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
    """Yield each key with each value that it holds, and with None if some of it is left unread."""
    by_type: dict[bytes, list[bytes]] = defaultdict(list)
    for batch, types in server.stream("TYPE", keys):
        for key, kind in zip(batch, types, strict=True):
            by_type[kind].append(key)
    for batch, values in server.stream("GETRANGE", by_type[b"string"], 0, _LONGEST_STRING):
        for key, value in zip(batch, values, strict=True):
            yield key, value or b""
            if value and len(value) > _LONGEST_STRING:
                yield key, None
    readers: dict[bytes, Iterator[Mapping[bytes, Any]]] = {
        b"list": paging.lists(server, by_type[b"list"], popped_left=False),
        b"set": paging.sets(server, by_type[b"set"]),
        b"zset": paging.sorted_sets(server, by_type[b"zset"]),
        b"hash": paging.hashes(server, by_type[b"hash"]),
        b"stream": paging.streams(server, by_type[b"stream"]),
    }
    for kind, rounds in readers.items():
        # A collection may be named after the jobs that it holds.
        yield from ((key, key) for key in by_type[kind])
        for pages in rounds:
            for key, page in pages.items():
                yield from ((key, value) for value in _values(kind, page))


def _values(kind: bytes, page: Any) -> list[bytes]:
    """Return the values in a page of a key of that type, without field names and scores."""
    if kind == b"hash":
        return list(page.values())
    if kind == b"stream":
        return [value for _, fields in page for value in fields[1::2]]
    return list(page)


def list_keys(keys: Iterable[bytes]) -> list[Finding]:
    """Return `doctor`'s note on the keys, if there are any. Those of one pattern are one."""
    shapes = Counter(key_pattern(key) for key in keys)
    if not shapes:
        return []
    listed = [f"{shape} ({number:,})" for shape, number in shapes.most_common(_MOST_LISTED)]
    if len(shapes) > _MOST_LISTED:
        listed.append("and others")
    what = (
        f"jobctl reads no jobs from {pluralize(shapes.total(), 'key')} of an unknown kind: "
        f"{', '.join(listed)}. A drain searches such keys for its name."
    )
    return [Finding("unknown keys", "note", what, "Check whether they hold jobs.")]
