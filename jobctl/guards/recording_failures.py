"""Tracks what the guard has failed to record in this process.

The worker's record shows such a failure as its `doubt`, and no drain says yes while one is open. A
forked child, such as a process of a pool, has no record of its own. It marks its failures in memory
that it shares with the worker.
"""

import mmap
import os
import struct
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from jobctl.formats.worker_records import DOUBT_LASTS
from jobctl.guards.admission import log

_MOST_KEYS = 10_000
_TOO_MANY = "too many"  # the key of all further doubts, which nothing settles

_open: dict[Hashable, str] = {}
# Each writes a worker's record now. Its argument says whether to wait until that is done.
publishers: set[Callable[[bool], None]] = set()

# A slot holds a child's pid, and when it last reported. The pid is 0 while it has no doubt.
_SLOT, _SLOTS = struct.Struct("qd"), 1024
_children = mmap.mmap(-1, _SLOT.size * _SLOTS)
_first_pid = os.getpid()


def report(
    key: Hashable, what: str, error: BaseException | None = None, *, wait: bool = True
) -> None:
    """Publish that the guard failed to record `what`, until `settle(key)`. It never raises.

    The first open doubt waits briefly for the worker's record to be written, unless `wait` is off.
    """
    is_first = not _open
    _open[key if len(_open) < _MOST_KEYS or key in _open else _TOO_MANY] = what
    _mark_child(os.getpid())
    if is_first:
        for publish in list(publishers):
            publish(wait)
        log.warning("The guard failed to record %s%s.", what, f": {error!r}" if error else "")


def settle(key: Hashable) -> None:
    """Close a reported failure, because its job has ended or has been recorded after all."""
    if _open.pop(key, None) and not _open:
        _mark_child(0)
        for publish in list(publishers):
            publish(False)


@contextmanager
def on_failure(key: Hashable, what: str, *, wait: bool = True) -> Iterator[None]:
    """Report an exception of the block as a recording failure, and go on after the block."""
    try:
        yield
    except Exception as error:
        report(key, what, error, wait=wait)


def current() -> str | None:
    """Return the oldest thing that this process, or a child of it, has failed to record."""
    if own := list(_open.values()):
        return own[0]
    since = time.time() - DOUBT_LASTS.total_seconds()
    for pid, reported_at in _SLOT.iter_unpack(_children[:]):
        if pid and (reported_at > since or _is_running(pid)):
            return "a job or a count in one of its processes"
    return None


def _mark_child(pid: int) -> None:
    """Write `pid` to this process's slot, if it is a forked child."""
    if (own := os.getpid()) == _first_pid:
        return
    pids = [each for each, _ in _SLOT.iter_unpack(_children[:])]
    # From a place of its own, so that two children do not race for the first free slot.
    order = [(own + step) % _SLOTS for step in range(_SLOTS)]
    free = next((slot for slot in order if not pids[slot]), order[0])
    slot = pids.index(own) if own in pids else free
    if pid or pids[slot] == own:
        _SLOT.pack_into(_children, slot * _SLOT.size, pid, time.time())


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _forget_the_parent() -> None:
    _open.clear()
    publishers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parent)
