"""Runs the application's code without letting it end the process or write to standard output."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType

from jobctl.errors import RegistryError
from jobctl.redaction import redact


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Covers C extensions and child processes too, which write to the descriptor itself."""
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


@contextmanager
def loading(spec: str) -> Iterator[None]:
    try:
        with stdout_to_stderr():
            yield
    except (RegistryError, KeyboardInterrupt):
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{spec}.".startswith(f"{error.name}."):
            raise RegistryError(
                f"The registry '{spec}' is neither a file nor a module that can be imported. Check "
                "the spelling, and run jobctl in the application's folder and environment."
            ) from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}:{frame.lineno})"
        raise RegistryError(
            redact(f"The registry '{spec}' failed to load: {type(error).__name__}: {error}{place}.")
            + " Run jobctl with the packages and environment variables that a worker has, or give"
            " it a manifest, which needs no code."
        ) from error


def import_application(name: str) -> ModuleType:
    with loading(name):
        return importlib.import_module(name)
