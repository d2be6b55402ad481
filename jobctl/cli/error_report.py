"""Turns an exception into an error that is safe to print, and prints it."""

import os
import sys
import traceback

from jobctl.cli.output import plain
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError


def report_failure(error: JobctlError) -> int:
    """Print an error without its secrets, and return its exit code."""
    lines = redact(str(error)).splitlines()
    print("jobctl: " + "\n".join(map(plain, lines)), file=sys.stderr)
    return error.exit_code


def as_jobctl_error(error: Exception) -> JobctlError:
    """Turn any exception into an error that is safe to print."""
    if isinstance(error, JobctlError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return JobctlError(f"{error.strerror}{f': {error.filename}' if error.filename else ''}.")
    # A crash's own message can quote a payload, so it is shown only when asked for.
    if os.environ.get("JOBCTL_DEBUG"):
        return JobctlError("".join(traceback.format_exception(error)))
    place = traceback.extract_tb(error.__traceback__)[-1]
    return JobctlError(
        f"Unexpected {type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}. "
        "This is a bug. JOBCTL_DEBUG=1 shows the traceback, which may hold payload values."
    )
