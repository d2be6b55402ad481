"""Reads a module's job classes as handlers, for the names that a dispatcher calls."""

from typing import Any

from jobctl.model import CheckResult
from jobctl.registry.app_handlers import NO_HANDLER, Handler
from jobctl.registry.dispatch_targets import class_handler
from jobctl.registry.module_handlers import ModuleHandlers


class JobClasses(ModuleHandlers):
    """Finds the classes with a `run` method. A dispatcher gives the payload to that method."""

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        return class_handler(name, found) if _is_job_class(found) else NO_HANDLER

    @staticmethod
    def defining(value: Any) -> str | None:
        return value.__module__ if _is_job_class(value) else None


def _is_job_class(value: Any) -> bool:
    # By type alone: looking into a lazy proxy would set it up.
    return issubclass(type(value), type) and callable(getattr(value, "run", None))
