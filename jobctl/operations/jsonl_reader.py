"""Reads files of JSON lines in bounded memory, whatever they hold."""

import codecs
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from jobctl.errors import JobctlError

_BLOCK = 1 << 16
_DEEPEST = 100  # jobctl's own lines have under ten levels, since a payload is text in them
# A crash damages one line, so a file with more than this in a row is something else.
_MOST_UNREADABLE = 10_000
# About the memory that reading a line takes, for each byte and for each list or object in it.
_BYTE_COST, _CONTAINER_COST = 20, 200


class LineReader:
    """Reads one open file."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._unreadable = 0

    def forwards(self, start: int = 0) -> Iterator[bytes]:
        """Yield each line from that offset on."""
        self._file.seek(start)
        longest = _memory_limit() // _BYTE_COST
        while text := self._file.readline(longest + 1):
            self._require_room(text)
            yield text

    def backwards(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset, last first."""
        start, rest = self._file.seek(0, os.SEEK_END), b""
        while start:
            # A long line is read in blocks that double, so that it is copied only a few times.
            end = start
            start = self._file.seek(max(0, end - max(_BLOCK, len(rest))))
            line_end = end + len(rest)
            rest, *whole = (self._file.read(end - start) + rest).split(b"\n")
            for text in reversed(whole):
                self._require_room(text)
                yield line_end - len(text), text
                line_end -= len(text) + 1
            self._require_room(rest)
        yield 0, rest

    def _require_room(self, text: bytes) -> None:
        """Refuse a line, or a part of one, whose values may not fit in memory."""
        if len(text) < _BLOCK:
            return
        if len(text) * _BYTE_COST + _containers(text) * _CONTAINER_COST > _memory_limit():
            raise JobctlError(
                f"{self._path} has a line of {len(text) >> 20:,} MB or more, which is too large "
                "for the memory that jobctl has here. Remove that line, or use a larger machine."
            )

    def parse(self, text: bytes) -> Any:
        """Return the JSON value of a line. Raises ValueError if the line is damaged."""
        try:
            value = orjson.loads(text.removeprefix(codecs.BOM_UTF8))
            if _containers(text) > _DEEPEST and _is_too_deep(value):
                raise ValueError("the line is nested too deeply")
        except ValueError:
            self._unreadable += 1
            if self._unreadable > _MOST_UNREADABLE:
                raise JobctlError(
                    f"{self._path} has over {_MOST_UNREADABLE:,} lines in a row that are not JSON, "
                    "so jobctl did not write it. Check the path."
                ) from None
            raise
        self._unreadable = 0
        return value


def _containers(text: bytes) -> int:
    """Return an upper bound on the number of lists and objects in JSON text."""
    return text.count(b"[") + text.count(b"{")


def _is_too_deep(value: Any) -> bool:
    level = [[value]]
    for _ in range(_DEEPEST):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in members for inner in each if type(inner) in (dict, list)]
        if not level:
            return False
    return True


@cache
def _memory_limit() -> int:
    """Return the bytes that the machine, the container and the process's own limits allow."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limit for limit in limits if limit > 0)
