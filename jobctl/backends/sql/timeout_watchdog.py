"""Ends a wait that has gone on too long. Neither driver has a time limit for a silent server."""

import math
import threading
import time
from collections.abc import Callable

_CHECK_EVERY = 0.1  # seconds


class Watchdog:
    """Calls `interrupt` once a deadline has passed.

    One thread serves all statements, since starting one for each costs more than most statements.
    """

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._deadline = math.inf
        self._stopped: threading.Event | None = None

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def arm(self, seconds: float) -> None:
        """Set the deadline, and start the thread if it is not running."""
        self._deadline = time.monotonic() + seconds
        if self._stopped is None:
            self._stopped = threading.Event()
            threading.Thread(target=self._watch, args=[self._stopped], daemon=True).start()

    def disarm(self) -> None:
        """Clear the deadline."""
        self._deadline = math.inf

    def stop(self) -> None:
        """End the thread. The next `arm` starts a new one."""
        if self._stopped:
            self._stopped.set()
        self._stopped = None

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(_CHECK_EVERY):
            if self.is_overdue:
                self._interrupt()
