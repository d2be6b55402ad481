"""Draws docs/demo.svg from the real output of commands, run on the demo in a terminal."""

import os
import pty
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.text import Text

from jobctl.demo import make_demo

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
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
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


console = Console(record=True, width=WIDTH)
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary).resolve()
    make_demo(folder)
    for words in COMMANDS:
        console.print(Text(f"$ jobctl {words}", "bold cyan"))
        console.print(Text.from_ansi(on_a_terminal(words, folder).replace(f"{folder}/", "")))
picture = Path(__file__).resolve().parents[1] / "docs/demo.svg"
console.save_svg(str(picture), title="jobctl", code_format=TEMPLATE)
