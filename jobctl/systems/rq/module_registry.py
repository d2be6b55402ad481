"""A module or package of functions as a registry."""

import inspect
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from jobctl.common.supported_releases import RQ
from jobctl.model import CheckResult
from jobctl.registry import module_handlers
from jobctl.registry.app_handlers import NO_HANDLER, Handler
from jobctl.registry.django_project import is_installed
from jobctl.registry.signatures import Signature


def claims(module: ModuleType) -> bool:
    """Return whether a plain module is taken for RQ's handlers, as it is under django-rq."""
    return is_installed("django_rq")


class ModuleHandlers(module_handlers.ModuleHandlers):
    """Finds RQ's handlers in a module by their import paths."""

    depth = 2  # a function in the module, or a static method of a class there

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        if imported := sys.modules.get("rq.version"):
            RQ.require(imported.VERSION)

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        return Handler(name, partial(Signature.of, found)) if callable(found) else NO_HANDLER

    @staticmethod
    def is_marked(value: Any) -> bool:
        """Return whether the value is a function that is decorated with `@job`."""
        return type(value) is FunctionType and "delay" in vars(value)

    @staticmethod
    def defining(value: Any) -> str | None:
        """Return the name of the module that defines a function, or None for another value."""
        is_function = callable(value) and not inspect.isclass(value)
        return getattr(value, "__module__", None) if is_function else None

    def importable(self, recorded: Iterable[str]) -> Sequence[Handler]:
        """Return the listed handlers, and the functions that a module has only imported."""
        modules = module_handlers.walk(self._root)
        names = (f"{each.__name__}.{name}" for each in modules for name in vars(each))
        return self.listing([*recorded, *filter(self.would_list, names)])
