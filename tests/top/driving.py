"""Drives `jobctl top`: with Textual's pilot, or as the real command on a terminal."""

import asyncio
import os
import pty
import re
import select
import subprocess
import termios
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import wraps
from pathlib import Path

from jobctl.config.settings import load_settings
from jobctl.top.app import Top
from jobctl.top.launcher import launchers

PATIENCE = 60  # seconds


def piloted(test):
    """Run an async test in an event loop of its own."""

    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class View:
    """A running view, as its user sees it."""

    def __init__(self, app, pilot):
        self.app, self.press = app, pilot.press

    @property
    def lines(self):
        return [strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def cursor(self):
        """The words of the row that has the cursor."""
        return next(line for line in self.lines if line.startswith(">"))[1:].split()

    @property
    def commands(self):
        """The commands that the cursor's row offers."""
        return self.app._commands

    async def shows(self, pattern):
        """Wait until the screen, with its spaces collapsed, matches the pattern."""
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, " ".join(self.text.split())):
            assert not self.app.error
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.05)

    async def filter(self, text):
        await self.press("/", *text, "enter")


@asynccontextmanager
async def top(*, size=(80, 24), read_only=False, interval=0.3, **flags):
    app = Top(launchers("jobctl", flags, load_settings(flags)), interval, read_only)
    async with app.run_test(size=size) as pilot:
        yield View(app, pilot)
    if app.error:
        raise app.error


class Terminal:
    """A program on a terminal of 80 by 24."""

    def __init__(self, process, screen):
        self.process, self._screen = process, screen
        self.raw, self._seen = b"", 0

    def type(self, text):
        os.write(self._screen, text.encode())

    def shows(self, text):
        """Wait until the program has written the text, after what was last waited for."""
        deadline = time.monotonic() + PATIENCE
        while text not in (written := self._written())[self._seen :]:
            assert time.monotonic() < deadline, written[-3000:]
            if select.select([self._screen], [], [], 0.1)[0]:
                self.raw += os.read(self._screen, 65536)
        self._seen = written.index(text, self._seen) + len(text)

    def exit_code(self):
        with suppress(OSError):
            while chunk := os.read(self._screen, 65536):
                self.raw += chunk
        return self.process.wait()

    def _written(self):
        return re.sub(r"\x1b\[[0-?]*[ -/]*(?:[@-~]|$)", "", self.raw.decode(errors="ignore"))


@contextmanager
def terminal(*words, **variables):
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "80", **variables}
    process = subprocess.Popen(
        list(map(str, words)), env=environment, preexec_fn=lambda: os.login_tty(device)
    )
    os.close(device)
    try:
        yield Terminal(process, screen)
    finally:
        process.kill()
        process.wait()
        os.close(screen)


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for file in files for word in file.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
