"""Runs a row's command on the terminal, while the view is suspended."""

import signal
import subprocess
from contextlib import suppress

from jobctl.cli import output
from jobctl.top.launcher import Launcher
from jobctl.top.pages import Words


def run_command(launcher: Launcher, words: Words) -> None:
    """Print the command, run it, and wait for Enter. Ctrl-C ends the command and not the view."""
    # Not SIG_IGN, which the command would inherit.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        output.say()
        output.say(f"$ {launcher.shown(words)}", "bold cyan", wrap=False)
        for remark in launcher.remarks:
            output.say(remark, "dim")
        print(flush=True)
        done = subprocess.run(launcher.arguments(words), env=launcher.environment, check=False)
        with suppress(EOFError, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            input(f"\nExit code {done.returncode}. Press Enter to go back to top. ")
    finally:
        signal.signal(signal.SIGINT, before)
