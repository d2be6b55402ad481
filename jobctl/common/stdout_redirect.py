"""Keeps what the application's code prints out of jobctl's standard output."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirect standard output to standard error, for C extensions and child processes too."""
    real = sys.__stdout__ or sys.stdout
    real.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        real.flush()
        os.dup2(saved, 1)
        os.close(saved)
