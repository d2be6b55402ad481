"""Reads a module's job classes as handlers, for the names that a dispatcher calls."""

import inspect
from functools import partial
from typing import Any

from jobctl.model import CheckResult
from jobctl.registry.app_handlers import NO_HANDLER, Handler
from jobctl.registry.module_handlers import ModuleHandlers
from jobctl.registry.signatures import Signature


class JobClasses(ModuleHandlers):
    """Finds the classes with a `run` method. A dispatcher gives the payload to that method."""

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        if not _is_job_class(found):
            return NO_HANDLER
        is_unbound = inspect.isfunction(inspect.getattr_static(found, "run", None))
        return Handler(name, partial(Signature.of, found.run, supplied=int(is_unbound)))

    @staticmethod
    def defining(value: Any) -> str | None:
        return value.__module__ if _is_job_class(value) else None


def _is_job_class(value: Any) -> bool:
    # By type alone: looking into a lazy proxy would set it up.
    return issubclass(type(value), type) and callable(getattr(value, "run", None))
