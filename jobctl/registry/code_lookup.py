"""Looks up the names in a payload among loaded modules and the application's own packages.

A payload is data, so no name in it causes any other import.
"""

import sys
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto
from importlib.util import find_spec
from types import ModuleType

from jobctl.errors import RegistryError
from jobctl.formats.pickled_objects import PickledName
from jobctl.registry.importing import import_application, submodules


class NotFound(Enum):
    """Why a look-up gave no value."""

    MISSING = auto()  # a worker would not find it either
    NOT_IMPORTED = auto()  # it is in a module that jobctl does not import, or cannot


class CodeLookup:
    """Finds values by import path. `packages` are the application's own, and may be imported."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages = packages

    def pickled(self, name: PickledName) -> object:
        """Return the class or function that a pickle names, or a NotFound."""
        if name.is_django_model:
            return _django_model(name.module, name.attribute)
        return self._attribute(self._module(name.module), name.attribute.split("."))

    def dotted(self, path: str) -> object:
        """Return the value at a path in which the module may end at any dot, or a NotFound."""
        parts = path.replace(":", ".").split(".")
        for length in range(len(parts) - 1, 0, -1):
            module = self._module(".".join(parts[:length]))
            if module is not NotFound.MISSING:
                return self._attribute(module, parts[length:])
        return NotFound.MISSING

    def _is_own(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{each}.") for each in self._packages)

    def _module(self, name: str) -> ModuleType | NotFound:
        """Return a module that is loaded, or import it if it is the application's own."""
        parent_name, _, last = name.rpartition(".")
        if not last or last == "__main__":  # a worker's is not this process's
            return NotFound.NOT_IMPORTED
        if loaded := sys.modules.get(name):
            return loaded
        if not parent_name:
            exists = find_spec(name) is not None  # which runs none of a top-level module's code
        elif isinstance(parent := self._module(parent_name), NotFound):
            return parent
        else:
            exists = last in submodules(parent)
        if not exists:
            return NotFound.MISSING
        if self._is_own(name):
            # One job's module must not stop the verdicts on the others.
            with suppress(RegistryError):
                return import_application(name)
        return NotFound.NOT_IMPORTED

    def _attribute(self, module: ModuleType | NotFound, parts: list[str]) -> object:
        """Return the value at a path of attributes in a module, or a NotFound."""
        if isinstance(module, NotFound):
            return module
        # A library's module may import something to answer for a name that it lacks.
        is_lazy = parts[0] not in vars(module) and "__getattr__" in vars(module)
        if is_lazy and not self._is_own(module.__name__):
            return NotFound.NOT_IMPORTED
        found: object = module
        for part in parts:
            found = getattr(found, part, NotFound.MISSING)
            if found is NotFound.MISSING:
                break
        return found


def _django_model(label: str, name: str) -> object:
    """Return the model of an installed app, or a NotFound."""
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    if not (apps and apps.ready):
        return NotFound.NOT_IMPORTED
    try:
        return apps.get_model(label, name)
    except LookupError:
        return NotFound.MISSING
