"""Limits how long a worker or a producer waits for one of the guard's writes."""

import signal
import threading
from collections.abc import Callable

LONGEST_WAIT = 5.0  # seconds that a start or an exit waits for a write


class _Expired(BaseException):
    """Interrupts the work. It is no Exception, so that a client does not catch it and retry."""


def run_with_time_limit(work: Callable[[], None], seconds: float) -> bool:
    """Run `work` in a thread, and return whether it ended in time. It must not raise.

    Work that is late goes on in the background, and does not keep the process from exiting.
    """
    thread = threading.Thread(target=work, name="jobctl", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some releases of Python start no thread while they exit
        return _run_with_alarm(work, seconds)
    thread.join(seconds)
    return not thread.is_alive()


def _run_with_alarm(work: Callable[[], None], seconds: float) -> bool:
    """Run `work` in this thread, and interrupt it with SIGALRM if that signal is free."""
    if not _is_alarm_free():
        work()
        return True

    def expire(*_: object) -> None:
        raise _Expired

    previous = signal.signal(signal.SIGALRM, expire)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Expired:
        return False
    finally:
        signal.signal(signal.SIGALRM, previous)
    return True


def _is_alarm_free() -> bool:
    return (
        hasattr(signal, "setitimer")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGALRM) is not None  # None: set outside Python
        and not signal.getitimer(signal.ITIMER_REAL)[0]
    )
