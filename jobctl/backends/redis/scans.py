"""Walking the keyspace or one large key with a cursor."""

import re
from collections.abc import Iterator
from typing import Any, AnyStr, Generic

from jobctl.backends.redis.link import Command, Link, pack
from jobctl.backends.store import BATCH

_REMEMBERED = 20_000

landmarks: set[re.Pattern[bytes]] = set()


def landmark(pattern: bytes) -> re.Pattern[bytes]:
    """Declare, at import, a regular expression for the few keys that give a system away.

    One pass over the keyspace then serves the `search` of every system.
    """
    landmarks.add(compiled := re.compile(pattern, re.MULTILINE))
    return compiled


def glob_escape(prefix: bytes) -> bytes:
    return re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", prefix)


def follow_cursor(link: Link, before: Command, after: Command = ()) -> Iterator[list[bytes]]:
    def ask(cursor: bytes) -> Any:
        return link.send(pack((*before, cursor, *after, "COUNT", BATCH)), 1, str(before[0]))

    asked = ask(b"0")
    while asked:
        cursor, page = asked.result()[0] or (b"0", [])
        asked = cursor != b"0" and ask(cursor)
        yield page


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
