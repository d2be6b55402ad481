"""Shows the plan of a change, and asks a person to confirm it."""

import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout

import typer

from jobctl.cli.printer import Printer
from jobctl.errors import UsageError


def require_terminal() -> None:
    """Raise UsageError unless a person can be asked."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(
            "There is no terminal to ask on. See the plan with --dry-run, then add --yes."
        )


def confirm(printer: Printer, print_plan: Callable[[], None], question: str, *, asks: bool) -> bool:
    """Print a plan, put the question if `asks`, and return whether to go on.

    With --json the plan is printed only for the question, and on standard error.
    """
    if asks:
        require_terminal()
        _discard_typed_keys()
    if asks or not printer.wants_json:
        with redirect_stdout(sys.stderr) if printer.wants_json else nullcontext():
            print_plan()
    sys.stdout.flush()
    return not asks or typer.confirm(f"\n{question}", err=True)


def _discard_typed_keys() -> None:
    """Drop the terminal's unread input, since a key typed before the plan is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
