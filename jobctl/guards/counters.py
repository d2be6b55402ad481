"""Enqueues and dequeues per wire name and version, buffered without hiding a recent one.

The first event after a pause is written before the caller goes on, and the rest follow within a
second, from a thread. So however a process ends, the stored time of its last enqueue is at most
two seconds early. Only the numbers of its last second need it to exit in order.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import NamedTuple

from jobctl.formats.guard_records import MOST_NAMES, OTHER_NAMES, storable
from jobctl.guards import recording_failures, time_limit
from jobctl.guards.signal_safe_locks import TimedLock

_FLUSH_EVERY = 1.0
# Seconds without a write, after which an event is written at once. A dequeue can wait longer, since
# it matters only where the producer has no guard.
_ENQUEUE_PAUSE, _DEQUEUE_PAUSE = 2.0, 30.0
_NEVER = float("-inf")
LONGEST_NAME = 1000


class Increment(NamedTuple):
    """What to add to the counts of one name and version.

    Times are seconds before now, so that the store can use its own clock.
    """

    name: str
    version: int  # 0 where it cannot be read
    enqueued: int
    dequeued: int
    enqueued_ago: float | None
    dequeued_ago: float | None


@dataclass(slots=True)
class _Tally:
    """The unwritten counts of one name and version."""

    enqueued: int = 0
    dequeued: int = 0
    enqueued_at: float = _NEVER
    dequeued_at: float = _NEVER
    # The latest times that a write was started for.
    sent_enqueued_at: float = _NEVER
    sent_dequeued_at: float = _NEVER


class Counters:
    """Buffers counts, and passes them to `write`, which may raise and is called from any thread."""

    def __init__(self, write: Callable[[Sequence[Increment]], None]) -> None:
        self._write = write
        self._reset()
        _live.add(self)

    def _reset(self) -> None:
        self._tallies: dict[tuple[str, int | None], _Tally] = {}
        # Re-entrant for a signal handler that enqueues, and for gevent where it patches late.
        self._lock, self._writing = threading.RLock(), TimedLock(_FLUSH_EVERY)
        # Until when a thread is due to flush. A time, so that an interrupted start is made again.
        self._scheduled_until = _NEVER

    def enqueued(self, name: str, version: int | None) -> None:
        """Count an enqueue, and write it at once if it is the first after a pause."""
        if self.note_enqueue(name, version):
            self._flush_in_thread()

    def dequeued(self, name: str, version: int | None, enqueued_at: float | None = None) -> None:
        """Count a dequeue. `enqueued_at` is the job's Unix enqueue time, if it states one."""
        if self.note_dequeue(name, version, enqueued_at):
            self._flush_in_thread()

    def note_enqueue(self, name: str, version: int | None) -> bool:
        """Count an enqueue without writing. True if the caller must now `flush`."""
        now = time.time()
        with self._lock:
            tally = self._tallies.get((name, version)) or self._add_tally(name, version)
            tally.enqueued += 1
            tally.enqueued_at = now
            return (
                not 0 <= now - tally.sent_enqueued_at < _ENQUEUE_PAUSE or not self._schedule_flush()
            )

    def note_dequeue(
        self, name: str, version: int | None, enqueued_at: float | None = None
    ) -> bool:
        """Count a dequeue without writing. True if the caller must now `flush`."""
        now = time.time()
        with self._lock:
            tally = self._tallies.get((name, version)) or self._add_tally(name, version)
            tally.dequeued += 1
            tally.dequeued_at = now
            if enqueued_at and enqueued_at > tally.enqueued_at:
                tally.enqueued_at = enqueued_at if enqueued_at < now else now
            if not 0 <= now - tally.sent_dequeued_at < _DEQUEUE_PAUSE:
                return True
            return not (self._is_flush_scheduled() or self._schedule_flush())

    def _add_tally(self, name: str, version: int | None) -> _Tally:
        if len(self._tallies) >= MOST_NAMES or len(name) > LONGEST_NAME:
            name, version = OTHER_NAMES, None
        return self._tallies.setdefault((name, version), _Tally())

    def _flush_in_thread(self, seconds: float = _ENQUEUE_PAUSE) -> None:
        """Flush in another thread, and wait up to `seconds` for it.

        A job's time limit is raised in the caller's thread, and must not pass for a failed write.
        """
        _exit.register()
        if not time_limit.run_with_time_limit(self.flush, seconds):
            self._flush_later()

    def _has_pending(self) -> bool:
        return any(tally.enqueued or tally.dequeued for tally in list(self._tallies.values()))

    def flush(self) -> None:
        """Write what is buffered. After a failure it is kept, reported as a doubt and retried."""
        # A write that hangs holds up one thread, and not every one that has a job.
        self._writing.run(self._flush, self._flush_later)

    def _flush_later(self, error: Exception | None = None) -> None:
        """Schedule another flush, and report unwritten counts as a recording failure."""
        with self._lock:
            is_pending = bool(self._collect_pending())
            self._schedule_flush()
        if is_pending:
            recording_failures.report(self, "its counts of jobs", error)

    def _collect_pending(self) -> list[tuple[_Tally, Increment]]:
        """Return the unwritten counts, and note that a write of them has been started."""
        now, pending = time.time(), []
        for (name, version), tally in list(self._tallies.items()):
            if tally.enqueued:
                tally.sent_enqueued_at = tally.enqueued_at
            if tally.dequeued:
                tally.sent_dequeued_at = tally.dequeued_at
            if tally.enqueued or tally.dequeued:
                ages = (
                    None if at == _NEVER else max(0, now - at)
                    for at in (tally.enqueued_at, tally.dequeued_at)
                )
                numbers = (version or 0, tally.enqueued, tally.dequeued)
                pending.append((tally, Increment(storable(name), *numbers, *ages)))
        return pending

    def _flush(self) -> None:
        with self._lock:
            pending = self._collect_pending()
        try:
            if pending:
                self._write([increment for _, increment in pending])
        except Exception as error:
            self._flush_later(error)
            return
        except BaseException:
            self._schedule_flush()
            raise
        with self._lock:
            for tally, written in pending:
                # A signal handler may have flushed the same numbers meanwhile.
                tally.enqueued = max(0, tally.enqueued - written.enqueued)
                tally.dequeued = max(0, tally.dequeued - written.dequeued)
        recording_failures.settle(self)

    def _is_flush_scheduled(self) -> bool:
        return time.monotonic() < self._scheduled_until

    def _schedule_flush(self) -> bool:
        """Have a thread flush soon. False if there can be none, as when Python is exiting."""
        if not self._is_flush_scheduled():
            # First, since starting a greenlet lets others run.
            self._scheduled_until = time.monotonic() + 2 * _FLUSH_EVERY
            if not _start_thread(self._flush_soon):
                self._scheduled_until = _NEVER
        return self._is_flush_scheduled() and not _exit.has_begun

    def _flush_soon(self) -> None:
        time.sleep(_FLUSH_EVERY)
        with self._lock:
            self._scheduled_until = _NEVER
        self.flush()


def _start_thread(work: Callable[[], None]) -> bool:
    if _exit.has_begun:
        return False
    _exit.register()
    thread = threading.Thread(target=work, name="jobctl", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


class _ExitHook:
    """Flushes when the process exits."""

    has_begun = False
    _registered_in = 0

    def register(self) -> None:
        if self._registered_in != os.getpid():
            self._registered_in = os.getpid()
            # This runs at exit, and also in a child of multiprocessing, which skips atexit.
            Finalize(None, self._begin, exitpriority=0)

    def _begin(self) -> None:
        self.has_begun = True
        flush_all()


_exit = _ExitHook()
_live: "weakref.WeakSet[Counters]" = weakref.WeakSet()


def flush_all() -> None:
    """Write all buffered counts, within a time limit. Call it before leaving by `os._exit`."""
    for counters in list(_live):
        if counters._has_pending():
            counters._flush_in_thread(time_limit.LONGEST_WAIT)


def _forget_the_parent() -> None:
    for counters in _live:
        counters._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parent)
