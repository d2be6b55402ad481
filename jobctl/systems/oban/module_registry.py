"""A module or package of the Python port's workers as a registry."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from jobctl.model import Call, CheckResult, Schedule
from jobctl.registry import module_handlers
from jobctl.registry.app_handlers import NO_HANDLER, Handler
from jobctl.registry.signatures import Signature


def claims(module: ModuleType) -> bool:
    """Return whether importing the module, or any module inside it, loads Oban."""
    return bool(find_spec("oban")) and any(
        "oban" in sys.modules for _ in module_handlers.walk(module)
    )


class ModuleHandlers(module_handlers.ModuleHandlers):
    """Finds the Oban workers and cron entries of a module or package."""

    def __init__(self, root: ModuleType, caveats: Sequence[str]) -> None:
        super().__init__(root, caveats, takes_guard=False)
        # A worker and its cron entry are registered as its module is imported.
        list(module_handlers.walk(root))
        scheduler = sys.modules.get("oban._scheduler")
        schedules = map(_schedule, scheduler.scheduled_entries() if scheduler else ())
        self.schedules = [each for each in schedules if self.covers(each.wire_name)]

    def has_schedules_of(self, name: str) -> bool:
        return self.covers(name)

    def find(self, name: str) -> Handler | CheckResult:
        # Oban looks here first, and so also finds a class that is nested in another.
        registered = getattr(sys.modules.get("oban.worker"), "_registry", {})
        if name in registered and self.covers(name):
            return self.handler(name, registered[name])
        return super().find(name)

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        if not (isinstance(found, type) and hasattr(found, "process")):
            return NO_HANDLER
        # `@job` makes a class, whose `new` wraps the function.
        if function := getattr(getattr(found, "new", None), "__wrapped__", None):
            return Handler(name, partial(_signature, function), is_bare=True)
        return Handler(name, hidden="a class reads its own arguments, so it needs a contract")

    @staticmethod
    def defining(value: Any) -> str | None:
        is_worker = isinstance(value, type) and hasattr(value, "_oban_name")
        return value.__module__ if is_worker else None


def _signature(function: Any) -> Signature | None:
    """Return the function's signature for a call by keywords, which is all that Oban stores."""
    if not (found := Signature.of(function)):
        return None
    return replace(
        found, positional=found.positional[: found.positional_only], more_positional=False
    )


def _schedule(entry: Any) -> Schedule:
    """Convert one of Oban's cron entries to a `Schedule`."""
    worker, spec = entry.worker_cls, entry.expression.input
    name = f"{worker.__module__}.{worker.__qualname__}"
    queue = worker._opts.get("queue", "default")
    return Schedule(f"{name}:{spec}", name, queue=queue, spec=spec, body=Call((), {}))
