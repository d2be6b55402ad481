"""Lists the keys of a database. A command scans a large keyspace only once."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import AnyStr, Generic

from jobctl.backends.redis.connection import Command, Connection
from jobctl.backends.redis.topology import Nodes
from jobctl.common.disk_collections import Spool

_STEP = 10_000  # keys for each call, which takes Redis some 10 ms
_REMEMBERED = 20_000


class Recent(Generic[AnyStr]):
    """Drops the items that a scan repeats, in constant memory and far faster than an IdCounter.

    A scan repeats itself only when the table shrinks under it: the cursor's bucket merges with
    those just before it. So a repeat is among the latest keys, unless the table has shrunk by a
    factor of more than `_REMEMBERED`.
    """

    def __init__(self) -> None:
        self._newer: set[AnyStr] = set()
        self._older: set[AnyStr] = set()

    def fresh(self, page: list[AnyStr]) -> list[AnyStr]:
        """Remember the items of `page`, and return those that were not seen before."""
        if len(self._newer) > _REMEMBERED:
            self._older, self._newer = self._newer, set()
        unseen = set(page) - self._newer - self._older
        self._newer |= unseen
        return page if len(unseen) == len(page) else list(unseen)


@dataclass
class _FullScan:
    """The keys that one full SCAN found under a prefix."""

    prefix: bytes
    names: Spool[list[bytes]] = field(default_factory=Spool)
    lists: Spool[list[bytes]] = field(default_factory=Spool)  # only where there is no prefix
    steps: int = 0
    began: float = field(default_factory=time.monotonic)


class Keyspace:
    """The keys of one database. The result of a long scan is cached until `forget`."""

    def __init__(self, nodes: Callable[[], Nodes]) -> None:
        self._nodes = nodes
        self._cached: _FullScan | None = None

    @property
    def age(self) -> timedelta | None:
        """The time since the cached scan began, or None if there is none."""
        return timedelta(seconds=time.monotonic() - self._cached.began) if self._cached else None

    def forget(self) -> None:
        self._cached = None

    def starting(self, prefix: bytes) -> Iterator[bytes]:
        """Yield each key with this prefix, once."""
        return _once_each(self._scan(prefix).names, prefix)

    def lists(self) -> Iterator[bytes]:
        """Yield each key that holds a list, once."""
        return _once_each(self._scan(b"").lists, b"")

    def search(self, pattern: bytes) -> list[bytes]:
        """Return the keys that match a regular expression. It should match only a few."""
        find = re.compile(pattern, re.MULTILINE).search
        pages = (page for page in self._scan(b"").names if find(b"\n".join(page)))
        return sorted({key for page in pages for key in filter(find, page)})

    def _scan(self, prefix: bytes) -> _FullScan:
        """Return the cached scan if it covers `prefix`, and otherwise scan every node."""
        if self._cached and prefix.startswith(self._cached.prefix):
            return self._cached
        # A cursor means nothing to another server, so a scan never reconnects.
        scan, nodes = _FullScan(prefix), self._nodes()
        glob = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", prefix) + b"*"
        scans: dict[Spool[list[bytes]], Command] = {scan.names: ("MATCH", glob)}
        if not prefix:
            scans[scan.lists] = ("TYPE", "list")
        for link in nodes.links:
            scan.steps += _follow(link, scans)
        nodes.confirm_layout()
        # A scan of one step costs no more than any other call, so it is always made anew.
        self._cached = scan if scan.steps > 1 else None
        return scan


def _follow(link: Connection, scans: dict[Spool[list[bytes]], Command]) -> int:
    """Follow each SCAN to its end, side by side, and count the round trips."""
    cursors, steps = dict.fromkeys(scans, b"0"), 0
    while cursors:
        calls = [("SCAN", at, *scans[found], "COUNT", _STEP) for found, at in cursors.items()]
        replies = link.send(list(map(link.pack, calls)), "SCAN").result()
        for found, (cursor, page) in zip(list(cursors), replies, strict=True):
            found.append(page)
            cursors[found] = cursor
        cursors, steps = {found: at for found, at in cursors.items() if at != b"0"}, steps + 1
    return steps


def _once_each(pages: Spool[list[bytes]], prefix: bytes) -> Iterator[bytes]:
    seen: Recent[bytes] = Recent()
    for page in pages:
        yield from seen.fresh([key for key in page if key.startswith(prefix)])
