"""`jobctl top`."""

import shlex
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

from jobctl.cli.error_report import report_failure
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.common.option_values import duration
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, UsageError
from jobctl.top import reader
from jobctl.top.launcher import after_python, launchers
from jobctl.top.pages import Failure

_OLDEST_TEXTUAL = (8, 2)


def top(
    session: Session,
    printer: Printer,
    read_only: Annotated[
        bool, flag("--read-only", None, "Leave out the keys that start a change.")
    ] = False,
    interval: Annotated[str, flag("--interval", "SPAN", "Least time between reads (2s).")] = "2s",
) -> int:
    """Opens on what is wrong. Tabs show causes, queues, workers and history, and ? lists the keys.
    It never writes: a key runs requeue, discard, pause or restore, which plans and asks as usual.
    It needs Textual, which the extra `top` installs.

    \b
    Example: jobctl top --read-only
    """
    if view := reader.connection():
        reader.serve(view, session, printer)
        return 0
    if not (rest := duration(interval, "--interval").total_seconds()):
        raise UsageError("--interval: give more than 0, such as 2s.")
    # Textual draws on standard error.
    streams = (sys.stdin, sys.stdout, sys.stderr)
    if printer.wants_json or not all(each and each.isatty() for each in streams):
        raise UsageError(
            f"top needs a terminal, and prints no JSON. Use {printer.program} status --watch, "
            f"or {printer.program} check."
        )
    if not has_textual():
        raise JobctlError(
            "top needs Textual, from the extra `top`. Add it for one command: "
            f"{command_with_textual(printer.program)}"
        )
    from jobctl.top import app

    app.run(launchers(printer.program, printer.flags, session.settings), rest, read_only)
    return 0


def _on_failure(error: JobctlError, printer: Printer) -> int:
    """Report an error. A reader process sends it to the view."""
    if view := reader.connection():
        reader.send(view, Failure(redact(str(error)), error.exit_code))
    return report_failure(error)


top.on_failure = _on_failure  # type: ignore[attr-defined]


def has_textual() -> bool:
    """Return whether a recent enough Textual is installed, without importing it."""
    try:
        return tuple(map(int, version("textual").split(".")[:2])) >= _OLDEST_TEXTUAL
    except PackageNotFoundError:
        return False


def command_with_textual(program: str) -> str:
    """Return the command that runs `top` with Textual, and leaves the environment as it is."""
    oldest = ".".join(map(str, _OLDEST_TEXTUAL))
    words = shlex.join(after_python(program))
    return f"uv run --no-sync --with 'textual>={oldest}' python {words} top"
