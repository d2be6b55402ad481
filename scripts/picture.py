"""Draws docs/demo.svg and docs/top.svg from what jobctl really shows of the demo."""

import asyncio
import os
import pty
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing, suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from jobctl.demo import make_demo
from jobctl.top.app import Top
from jobctl.top.launcher import Launcher

COMMANDS = ("status", "requeue send-email --dry-run")
WIDTH = 80
# Rich's own template loads a font from the web.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xml:space="preserve" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: Menlo, Consolas, monospace; font-size: {char_height}px; }}
text {{ white-space: pre; }}
.{unique_id}-title {{ font: bold 18px sans-serif; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">
{backgrounds}{matrix}
</g>
</svg>
"""


def on_a_terminal(words: str, folder: Path) -> str:
    screen, terminal = pty.openpty()
    environment = {"COLUMNS": str(WIDTH), "TERM": "xterm-256color"}
    command = [sys.executable, "-m", "jobctl", *words.split()]
    subprocess.run(command, cwd=folder, env=environment, stdout=terminal, check=False)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    return shown.decode().replace("\r", "")


def save(lines: list[Text], name: str, title: str) -> None:
    console = Console(record=True, width=WIDTH)
    for line in lines:
        console.print(line)
    picture = Path(__file__).resolve().parents[1] / "docs" / name
    console.save_svg(str(picture), title=title, code_format=TEMPLATE)


def commands_lines(folder: Path) -> list[Text]:
    lines = []
    for words in COMMANDS:
        lines.append(Text(f"$ jobctl {words}", "bold cyan"))
        lines.append(Text.from_ansi(on_a_terminal(words, folder).replace(f"{folder}/", "")))
    return lines


async def top_lines(folder: Path) -> list[Text]:
    """Return the screen of `jobctl top`, while a backlog is worked off so that it has a trend."""
    app = Top([Launcher("jobctl", {}, {}, None)], interval=1, is_read_only=False)
    with closing(sqlite3.connect(folder / "queue.db", isolation_level=None)) as db:
        copy = "wire_name, payload, state, enqueued_at, due_at"
        db.execute(
            f"""WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)
            INSERT INTO jobs ({copy}) SELECT {copy} FROM jobs, n WHERE id = 11"""
        )
        async with app.run_test(size=(WIDTH, 21)):
            end = time.monotonic() + 12
            while time.monotonic() < end:
                db.execute("DELETE FROM jobs WHERE id = (SELECT max(id) FROM jobs)")
                await asyncio.sleep(0.1)
            assert app.overview.page, app.overview.failure
            app.overview.page.store = app.overview.page.store.replace(f"{folder}/", "")
            return app.draw()


with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
    folder = Path(temporary).resolve()
    make_demo(folder)
    save(commands_lines(folder), "demo.svg", "jobctl")
    save(asyncio.run(top_lines(folder)), "top.svg", "jobctl top")
