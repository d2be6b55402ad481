"""The processes of an application. Each is forked, so that it is spared the imports."""

import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.workers import forking

_GRACE = 6  # seconds that a supervisor gives a process to stop in


class Process:
    """It is paused and killed with its children, as in a container. They share its session."""

    def __init__(self, system, scheduled, function, *arguments):
        self.scheduled = scheduled
        self.is_paused = self.is_ending = False
        self._stop_by = math.inf
        self._process = forking.Process(target=self._run, args=(system, function, arguments))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, system, function, arguments):
        os.setsid()
        with system.record.path.with_name("processes.log").open("a") as log:
            for stream in (sys.__stdout__, sys.__stderr__):
                os.dup2(log.fileno(), stream.fileno())
        system.load(self.scheduled)
        function(*arguments)

    @property
    def has_exited(self):
        return self._process.exitcode is not None

    @property
    def has_left_cleanly(self):
        return self._process.exitcode == 0

    @property
    def is_overdue(self):
        return time.monotonic() > self._stop_by and not self.is_paused

    def _signal_all(self, number):
        if not self.has_exited:
            os.kill(self.pid, number)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)
        # RQ's work horse leaves the process group.
        for pid in (int(each.name) for each in Path("/proc").glob("[0-9]*")):
            with suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == self.pid:
                    os.kill(pid, number)

    def pause(self):
        self.is_paused = True
        self._signal_all(signal.SIGSTOP)

    def resume(self):
        self.is_paused = False
        self._signal_all(signal.SIGCONT)

    def stop(self):
        self.is_ending, self._stop_by = True, time.monotonic() + _GRACE
        self._process.terminate()

    def kill(self):
        self.is_ending = True
        self._signal_all(signal.SIGKILL)
        self._process.join()
