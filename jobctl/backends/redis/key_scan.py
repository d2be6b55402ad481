"""The names of a database's keys. A command walks a large keyspace once, whoever asks."""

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
    """Drops what a scan repeats, in flat memory and far faster than an IdTally.

    A scan repeats itself only when the table shrinks under it: the cursor's bucket merges with
    those just before it. So a repeat is among the latest keys, unless the table has shrunk by a
    factor of more than `_REMEMBERED`.
    """

    def __init__(self) -> None:
        self._newer: set[AnyStr] = set()
        self._older: set[AnyStr] = set()

    def fresh(self, page: list[AnyStr]) -> list[AnyStr]:
        if len(self._newer) > _REMEMBERED:
            self._older, self._newer = self._newer, set()
        unseen = set(page) - self._newer - self._older
        self._newer |= unseen
        return page if len(unseen) == len(page) else list(unseen)


@dataclass
class _Walk:
    prefix: bytes
    names: Spool[list[bytes]] = field(default_factory=Spool)
    lists: Spool[list[bytes]] = field(default_factory=Spool)  # only where there is no prefix
    steps: int = 0
    began: float = field(default_factory=time.monotonic)


class Keyspace:
    def __init__(self, nodes: Callable[[], Nodes]) -> None:
        self._nodes = nodes
        self._kept: _Walk | None = None

    @property
    def age(self) -> timedelta | None:
        """Since the walk that answers began. None where a walk is one step, and so one moment."""
        return timedelta(seconds=time.monotonic() - self._kept.began) if self._kept else None

    def forget(self) -> None:
        self._kept = None

    def starting(self, prefix: bytes) -> Iterator[bytes]:
        """Each key with this prefix, once."""
        return _once_each(self._walk(prefix).names, prefix)

    def lists(self) -> Iterator[bytes]:
        """Each key that holds a list, once."""
        return _once_each(self._walk(b"").lists, b"")

    def search(self, pattern: bytes) -> list[bytes]:
        """The few keys in which a regular expression is found, such as give a system away."""
        find = re.compile(pattern, re.MULTILINE).search
        pages = (page for page in self._walk(b"").names if find(b"\n".join(page)))
        return sorted({key for page in pages for key in filter(find, page)})

    def _walk(self, prefix: bytes) -> _Walk:
        if self._kept and prefix.startswith(self._kept.prefix):
            return self._kept
        # A cursor means nothing to another server, so a walk never reconnects.
        walk, nodes = _Walk(prefix), self._nodes()
        glob = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", prefix) + b"*"
        scans: dict[Spool[list[bytes]], Command] = {walk.names: ("MATCH", glob)}
        if not prefix:
            scans[walk.lists] = ("TYPE", "list")
        for link in nodes.links:
            walk.steps += _follow(link, scans)
        nodes.confirm_layout()
        # A walk of one step costs no more than any other call, so it is always made anew.
        self._kept = walk if walk.steps > 1 else None
        return walk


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
