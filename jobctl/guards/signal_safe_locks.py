"""Locks that a signal handler cannot deadlock on, or leave held by raising an exception."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class TimedLock:
    """Makes threads take turns. A signal handler that interrupts the holder does not wait.

    After such a handler, another thread may enter before the holder has left. So use it to limit
    how much runs at once, and not to protect data.
    """

    def __init__(self, timeout: float) -> None:
        self._lock, self._timeout = threading.RLock(), timeout

    def run(self, work: Callable[[], T], on_timeout: Callable[[], T]) -> T:
        """Return the result of `work` under the lock, or of `on_timeout` if the wait is too long.

        This is no context manager, since an exception can strike inside `__enter__` or `__exit__`.
        """
        try:
            try:
                return work() if self._lock.acquire(timeout=self._timeout) else on_timeout()
            finally:
                self._release()
        except BaseException:
            self._release()  # the exception may have interrupted the first release
            raise

    def _release(self) -> None:
        try:  # noqa: SIM105
            self._lock.release()
        except RuntimeError:
            pass  # this thread does not hold it


class Wakeup:
    """Wakes one waiting thread. Unlike `threading.Event`, it is safe in a signal handler."""

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # it is set already
            self._asleep.release()

    def wait(self, timeout: float) -> bool:
        """Return whether it was set in time, and unset it."""
        return self._asleep.acquire(timeout=max(0, timeout))
