"""Ends a wait that has gone on too long. Neither driver has a time limit for a silent server."""

import math
import threading
import time
from collections.abc import Callable

_LOOK_EVERY = 0.1  # seconds


class Watchdog:
    """One thread for all statements: starting one for each costs more than most statements."""

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt = interrupt
        self._deadline = math.inf
        self._dismissed: threading.Event | None = None

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def arm(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        if self._dismissed is None:
            self._dismissed = threading.Event()
            threading.Thread(target=self._watch, args=[self._dismissed], daemon=True).start()

    def disarm(self) -> None:
        self._deadline = math.inf

    def dismiss(self) -> None:
        if self._dismissed:
            self._dismissed.set()
        self._dismissed = None

    def _watch(self, dismissed: threading.Event) -> None:
        while not dismissed.wait(_LOOK_EVERY):
            if self.is_overdue:
                self._interrupt()
