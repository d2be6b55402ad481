"""Runs the application's code without letting it end the process or write to standard output."""

import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

from jobctl.common.redaction import redact
from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.errors import JobctlError, RegistryError

DJANGO_SETTINGS = "DJANGO_SETTINGS_MODULE"


@contextmanager
def loading(spec: str) -> Iterator[None]:
    """Turn any failure of the application's code into a RegistryError that names `spec`."""
    try:
        with stdout_to_stderr():
            yield
    except (JobctlError, KeyboardInterrupt):
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{spec}.".startswith(f"{error.name}."):
            raise RegistryError(
                f"The registry '{spec}' is neither a file nor a module that can be imported. Check "
                "the spelling, and run jobctl in the application's folder and environment."
            ) from error
        raise RegistryError(
            f"The registry '{spec}' failed to load: {_describe_error(error)}. Run jobctl with the "
            "packages and environment variables that a worker has, or give it a manifest, which "
            "needs no code."
        ) from error


@contextmanager
def loading_django() -> Iterator[None]:
    """Set Django up, as a worker does first, and turn any failure into a RegistryError."""
    try:
        with stdout_to_stderr():
            import django
            from django.apps import apps

            # A second set-up would configure logging again.
            if not apps.ready:
                django.setup()
            yield
    except (JobctlError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise RegistryError(
            f"The Django project of {DJANGO_SETTINGS}={os.environ.get(DJANGO_SETTINGS, '')} failed "
            f"to load: {_describe_error(error)}. Run jobctl in the folder and environment where "
            "manage.py works, or unset that variable."
        ) from error


def _describe_error(error: BaseException) -> str:
    """Return an error's type, message and place, with secrets masked."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    has_place = not (isinstance(error, SyntaxError) or frame.filename.startswith("<frozen"))
    place = f" ({frame.filename}:{frame.lineno})" if has_place else ""
    return redact(f"{type(error).__name__}: {error}{place}")


def make_importable(folder: Path) -> None:
    """Put a folder first on `sys.path`."""
    if (place := str(folder.absolute())) not in sys.path[:1]:
        sys.path.insert(0, place)
    importlib.invalidate_caches()


def import_application(name: str) -> ModuleType:
    """Import one of the application's modules, after setting Django up if it is in use."""
    with loading_django() if os.environ.get(DJANGO_SETTINGS) else nullcontext(), loading(name):
        return importlib.import_module(name)


def submodules(module: ModuleType) -> list[str]:
    """Return the names of a package's modules and subpackages, without importing them."""
    places = vars(module).get("__path__", [])
    names = (each.name for each in pkgutil.iter_modules(places))
    folders = (
        entry.name
        for place in places
        for entry in Path(place).glob("*/")
        if entry.name.isidentifier() and any(entry.glob("*.py"))
    )
    # Importing __main__ would run the application.
    return sorted({*names, *folders} - {"__main__"})


def is_library(path: str | Path) -> bool:
    """Whether a path is inside an installed package."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
