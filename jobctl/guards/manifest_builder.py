"""Builds the manifest that a worker publishes, in a child process.

The worker does not wait for it, and keeps only its text. A thread would not do: its memory has no
limit, and an import in it could hold a lock while the worker forks.
"""

import mmap
import os
import signal
import stat
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from jobctl.compat import manifest
from jobctl.guards.admission import log
from jobctl.registry.app_handlers import App
from jobctl.registry.build_checker import build_checker
from jobctl.registry.registry import Registry

LARGEST_TEXT = 4 << 20  # bytes
MOST_MEMORY = 256 << 20  # bytes that the child may add to the application's own
LONGEST_BUILD = 60  # seconds

_LENGTH = struct.Struct("q")  # of the text, which follows it in the shared memory


class PendingManifest:
    """A manifest that a child process is building. No method raises."""

    def __init__(self, build: Callable[[], str]) -> None:
        self.text: str | None = None  # it stays None if the child fails or passes a limit
        self._child = 0
        try:
            self._shared = mmap.mmap(-1, _LENGTH.size + LARGEST_TEXT)
            self._child = os.fork()
        except (OSError, AttributeError, RuntimeError) as error:  # Windows cannot fork
            log.info("This worker publishes no manifest: %s.", type(error).__name__)
            return
        if not self._child:
            _run_child(build, self._shared)

    @property
    def is_building(self) -> bool:
        return bool(self._child)

    def poll(self) -> bool:
        """Return whether the child has ended, and take its text if so."""
        if not self._child:
            return True
        with suppress(OSError):  # the application may have reaped it
            if not os.waitpid(self._child, os.WNOHANG)[0]:
                return False
        self._child = 0
        with self._shared as shared:
            [length] = _LENGTH.unpack_from(shared)
            self.text = shared[_LENGTH.size : _LENGTH.size + length].decode() or None
        if not self.text:
            log.info("This worker publishes no manifest. `jobctl manifest write` can show why.")
        return True

    def cancel(self) -> None:
        """End the child, if it is still running."""
        if not self.poll():
            child, self._child = self._child, 0
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def manifest_of(
    read_app: Callable[[], App | None], registries: Sequence[Registry | None]
) -> PendingManifest:
    """Start building the worker's manifest. `read_app` runs in the child, and may import.

    Call it before the worker starts its threads, since a fork copies the locks that they hold.
    """

    def build() -> str:
        app, given = read_app(), [each for each in registries if each is not None]
        _limit_memory()
        return manifest.describe(build_checker([app] if app else [], of_guards=given)).text()

    return PendingManifest(build)


def _run_child(build: Callable[[], str], shared: mmap.mmap) -> NoReturn:
    """Build the manifest, write it to the shared memory and exit."""
    try:
        _detach_from_worker()
        signal.alarm(LONGEST_BUILD)
        text = build().encode()
        if len(text) <= LARGEST_TEXT:
            shared[_LENGTH.size : _LENGTH.size + len(text)] = text
            _LENGTH.pack_into(shared, 0, len(text))  # last, so that half a text is never read
    finally:
        os._exit(0)


def _detach_from_worker() -> None:
    """Drop the worker's signal handlers, output, pipes and sockets, so that none is used twice."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number == signal.SIGALRM or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own is closed by now
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(nowhere, descriptor)


def _limit_memory() -> None:
    """End this process once it has grown by MOST_MEMORY."""
    limit = _peak_memory() + MOST_MEMORY

    def check(*_: object) -> None:
        if _peak_memory() > limit:
            os._exit(0)

    signal.signal(signal.SIGPROF, check)
    signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)


def _peak_memory() -> int:
    import resource  # which Windows lacks

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
