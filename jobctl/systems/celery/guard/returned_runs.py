"""Tells the worker's main process which handlers have returned."""

import itertools
import mmap
import struct

_SLOT, _SLOTS = struct.Struct("Q"), 1 << 16


class ReturnedRuns:
    """Remembers, for the latest runs, whether the handler returned. Make it before the pool forks.

    It is shared memory, since a process that is killed while it stores a result sends no reply.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT.size * _SLOTS)
        self._numbers = itertools.count(1)

    def next_run(self) -> int:
        """Return the number of a new run."""
        return next(self._numbers)

    def add(self, run: int) -> None:
        _SLOT.pack_into(self._memory, _offset(run), run)

    def discard(self, run: int) -> None:
        if run in self:
            _SLOT.pack_into(self._memory, _offset(run), 0)

    def __contains__(self, run: int) -> bool:
        return _SLOT.unpack_from(self._memory, _offset(run)) == (run,)


def _offset(run: int) -> int:
    return run % _SLOTS * _SLOT.size
