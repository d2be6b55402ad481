"""A module or package of functions as a registry. A wire name is an import path, as in RQ."""

import inspect
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

from jobctl.model import Ruling, Verdict
from jobctl.registry.app import NO_HANDLER, App, Handler
from jobctl.registry.importing import import_application
from jobctl.registry.signatures import Signature


class Functions(App):
    def __init__(self, root: ModuleType, caveats: Sequence[str]) -> None:
        super().__init__(modules=[root.__name__], caveats=caveats)
        self._root = root

    def find(self, name: str) -> Handler | Ruling:
        if "." not in name:
            return Ruling(Verdict.UNCHECKED, "a bare name, such as a method's, is in no module")
        if not self.covers(name):
            return Ruling(Verdict.UNCHECKED, f"the name is outside {self._root.__name__}")
        module, parts = self._root, name.removeprefix(f"{self._root.__name__}.").split(".")
        while len(parts) > 1 and parts[0] in _submodules(module):
            module = import_application(f"{module.__name__}.{parts.pop(0)}")
        # A worker looks for a function in the module, or for a static method of a class there.
        found: object = module if len(parts) <= 2 else None
        for part in parts:
            found = getattr(found, part, None)
        return Handler(name, partial(Signature.of, found)) if callable(found) else NO_HANDLER

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        defined = {
            f"{module.__name__}.{name}"
            for module in _walk(self._root)
            for name, value in list(vars(module).items())
            if callable(value) and not inspect.isclass(value) and not name.startswith("_")
            if getattr(value, "__module__", None) == module.__name__
        }
        # A function that has moved still routes for as long as its old module imports it.
        found = (self.find(name) for name in sorted(defined.union(recorded)))
        return [each for each in found if isinstance(each, Handler)]

    def importable(self, recorded: Iterable[str]) -> Sequence[Handler]:
        """The listing, and the functions that a module has only imported, which run as well."""
        names = (f"{each.__name__}.{name}" for each in _walk(self._root) for name in vars(each))
        return self.listing([*recorded, *filter(self.would_list, names)])


def _submodules(module: ModuleType) -> list[str]:
    names = (each.name for each in pkgutil.iter_modules(getattr(module, "__path__", [])))
    folders = (
        entry.name
        for place in getattr(module, "__path__", [])
        for entry in Path(place).glob("*/")
        if entry.name.isidentifier() and any(entry.glob("*.py"))
    )
    # Importing __main__ would run the application.
    return sorted({*names, *folders} - {"__main__"})


def _walk(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in _submodules(module):
        if name not in ("tests", "conftest") and not name.startswith("test_"):
            yield from _walk(import_application(f"{module.__name__}.{name}"))
