"""Keeps one page fresh: asks a reader process for it, rests, and asks again."""

import asyncio
import pickle
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from jobctl.common.program import program
from jobctl.errors import JobctlError
from jobctl.top import reader
from jobctl.top.launcher import Launcher
from jobctl.top.pages import Failure, Page, Request

_LATE = 3.0  # seconds by which a read may overrun before the page counts as old
_ABANDONED_READ_WAIT = 2.0  # seconds that a read which is no longer wanted gets to end
_SLOWER_AFTER_FAILURE = 3


class ReaderProcess:
    """The view's end of one reader."""

    def __init__(self, launcher: Launcher) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                launcher.arguments(("top",)),
                env=launcher.environment | {reader.SOCKET_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                # The application may print, and the terminal's signals are not for it.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def read(self, request: Request) -> Page | Failure:
        # A reader that fails as it starts has sent its reason, and takes no request.
        with suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self._socket, reader.framed(request))
        try:
            length = int.from_bytes(await self._receive(reader.LENGTH_BYTES))
            answer: Page | Failure = pickle.loads(await self._receive(length))
        except (EOFError, OSError):
            text = f"The process that reads the store has ended. `{program()} check` may show why."
            return Failure(text, JobctlError.exit_code)
        return answer

    async def _receive(self, size: int) -> bytearray:
        data, loop = bytearray(), asyncio.get_running_loop()
        while len(data) < size:
            if not (chunk := await loop.sock_recv(self._socket, size - len(data))):
                raise EOFError
            data += chunk
        return data

    def close(self) -> None:
        reader.kill(self._process.pid)
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)


class Feed:
    """The latest page for one request, and how far it can be trusted.

    Times are by the wall clock, since the monotonic one stands still while a laptop sleeps.
    """

    def __init__(self, launcher: Launcher, interval: float, on_change: Callable[[], None]) -> None:
        self._launcher, self._interval, self._on_change = launcher, interval, on_change
        self._reader: ReaderProcess | None = None
        self._wanted = asyncio.Event()  # set when there is a new request, or the store has changed
        self._request: Request | None = None
        self.page: Page | None = None
        self.failure: Failure | None = None
        self.read_at = 0.0  # when the read of `page` began
        self.reading_since: float | None = None
        self._fresh_until = 0.0

    @property
    def is_old(self) -> bool:
        """Whether the page should have been replaced by now."""
        return self.page is not None and time.time() > self._fresh_until

    def follow(self, request: Request | None) -> None:
        """Read this page from now on, or none."""
        if request != self._request:
            self._request, self.page, self.failure = request, None, None
            self._wanted.set()

    def expire(self) -> None:
        """Mark the page as old, and read it again now."""
        self._fresh_until = 0.0
        self._wanted.set()

    async def run(self) -> None:
        """Read until cancelled."""
        try:
            while True:
                self._wanted.clear()
                rest = await self._read(self._request) if self._request else None
                self._on_change()
                with suppress(TimeoutError):
                    async with asyncio.timeout(rest):
                        await self._wanted.wait()
        finally:
            self._close_reader()

    async def _read(self, request: Request) -> float:
        """Read the page once, and return how long to rest."""
        began, start = time.time(), time.monotonic()
        self.reading_since = began
        answer = await self._answer(request)
        self.reading_since = None
        took = time.monotonic() - start
        rest = max(self._interval, took)
        if not isinstance(answer, Page):
            self._close_reader()
        if self._wanted.is_set():
            return 0.0
        if isinstance(answer, Page):
            self.page, self.failure, self.read_at = answer, None, began
            self._fresh_until = began + took + rest + took * 1.5 + _LATE
            return rest
        self.failure, self._fresh_until = answer, 0.0
        return max(rest, self._interval * _SLOWER_AFTER_FAILURE)

    async def _answer(self, request: Request) -> Page | Failure | None:
        """Return the reader's answer, or None if it is slow and is no longer wanted."""
        process = self._reader = self._reader or ReaderProcess(self._launcher)
        reading = asyncio.ensure_future(process.read(request))
        unwanted = asyncio.ensure_future(self._wanted.wait())
        try:
            await asyncio.wait([reading, unwanted], return_when=asyncio.FIRST_COMPLETED)
            # A new reader has to import the application again, so the old one gets a moment.
            await asyncio.wait([reading], timeout=_ABANDONED_READ_WAIT)
            return reading.result() if reading.done() else None
        finally:
            reading.cancel()
            unwanted.cancel()
            # The event loop must let go of the socket before that is closed.
            await asyncio.wait([reading, unwanted])

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None
