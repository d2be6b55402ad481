"""A module or package of functions as a registry."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from jobctl.common.supported_releases import RQ
from jobctl.model import CheckResult
from jobctl.registry import module_handlers
from jobctl.registry.app_handlers import NO_HANDLER, Handler
from jobctl.registry.dispatch_targets import class_handler, takes_self
from jobctl.registry.django_project import is_installed
from jobctl.registry.signatures import Signature


def claims(module: ModuleType) -> bool:
    """Return whether a plain module is taken for RQ's handlers, as it is under django-rq."""
    return is_installed("django_rq")


class ModuleHandlers(module_handlers.ModuleHandlers):
    """Finds RQ's handlers in a module by their import paths."""

    decorator = module_handlers.decorator_pattern("job")

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        if imported := sys.modules.get("rq.version"):
            RQ.require(imported.VERSION)

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        if not callable(found):
            return NO_HANDLER
        handler = Handler(name, partial(Signature.of, found))
        if isinstance(found, type):
            return replace(class_handler(name, found), by_path=handler)
        return handler

    @classmethod
    def in_module(cls, name: str, module: ModuleType, parts: list[str]) -> Handler | CheckResult:
        """Return the handler for a function or a method. RQ imports none from a nested class."""
        owner: Any = module
        for part in parts[:-1]:
            owner = getattr(owner, part, None)
        is_method = isinstance(owner, type)
        if owner is None or (len(parts) > 2 and not is_method):
            return NO_HANDLER
        found: Any = getattr(owner, parts[-1], None)
        if is_method and parts[-1] == "__call__" and not any(map(_defines_call, owner.__mro__)):
            return NO_HANDLER  # what was found is the metaclass's, which makes an instance
        handler = cls.resolved(name, found)
        if is_method and isinstance(handler, Handler):
            supplied = int(takes_self(owner, parts[-1]))
            handler.on_instance = Handler(name, partial(Signature.of, found, supplied=supplied))
            handler.defined_as = f"{owner.__module__}.{owner.__qualname__}.{parts[-1]}"
            if len(parts) > 2:
                handler.by_path = NO_HANDLER
        return handler

    @classmethod
    def marked_names(cls, module: ModuleType) -> Iterator[str]:
        """Yield the functions and static methods that a module decorates with `@job`."""
        yield from super().marked_names(module)
        for path, owner in _classes(module):
            for method, value in vars(owner).items():
                if cls.is_marked(value.__func__ if type(value) is staticmethod else value):
                    yield f"{path}.{method}"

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
        """Return the listed handlers, class methods, and what a module has only imported."""
        modules = list(module_handlers.walk(self._root))
        methods = (name for each in modules for name in _class_methods(each))
        names = (f"{each.__name__}.{name}" for each in modules for name in vars(each))
        return self.listing([*recorded, *methods, *filter(self.would_list, names)])


def _classes(module: ModuleType) -> Iterator[tuple[str, type]]:
    """Yield each class that a module defines, with its import path."""
    for name, value in list(vars(module).items()):
        # By type alone: looking into a lazy proxy would set it up.
        if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
            yield f"{module.__name__}.{name}", value


def _class_methods(module: ModuleType) -> Iterator[str]:
    """Yield the public class methods of a module's classes, but for those of another package."""
    package = module.__name__.partition(".")[0]
    for path, owner in _classes(module):
        own = (base for base in owner.__mro__ if base.__module__.partition(".")[0] == package)
        for name, value in (each for base in own for each in vars(base).items()):
            if type(value) is classmethod and not name.startswith("_"):
                yield f"{path}.{name}"


def _defines_call(kind: type) -> bool:
    return "__call__" in vars(kind)
