"""Installs a guard in an application whose code cannot be edited. The `*_auto` modules use it."""

import gc
import os
import runpy
import shutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jobctl.guards.configured_registry import configured_registry
from jobctl.registry.registry import Registry

# A guard makes sample instances, to check its library's private names.
_is_installing = ContextVar("jobctl_is_installing", default=False)


def guard_every(kind: Any, install: Callable[[Any, Registry | None], None]) -> None:
    """Install a guard on each instance of `kind`: those that exist, and those that are made later.

    One that already has a guard keeps it.
    """
    registry, original = configured_registry(), kind.__init__

    def guard(instance: Any) -> None:
        if _is_installing.get() or hasattr(instance, "jobctl_registry"):
            return
        token = _is_installing.set(True)
        try:
            install(instance, registry)
        finally:
            _is_installing.reset(token)

    @wraps(original)
    def initialize(instance: Any, *args: Any, **options: Any) -> None:
        original(instance, *args, **options)
        guard(instance)

    kind.__init__ = initialize
    # Not every library lists its instances. `isinstance` would make a lazy proxy load its target.
    for instance in [each for each in gc.get_objects() if issubclass(type(each), kind)]:
        guard(instance)


def run_program() -> None:
    """Run the Python program that the command line names, in this process.

    It is a script's path, a command on PATH, or a module.
    """
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit("Name the Python program to run under the guard, such as: manage.py runserver")
    del sys.argv[0]
    name = sys.argv[0]
    script = name if os.path.isfile(name) else shutil.which(name)
    if script:
        sys.argv[0] = script
        sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
