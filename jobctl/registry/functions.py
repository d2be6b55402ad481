"""Modules as a registry, for the systems whose wire names are import paths."""

import pkgutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from jobctl.model import Ruling, Verdict
from jobctl.registry.app import NO_HANDLER, App, Handler
from jobctl.registry.importing import import_application

_JOB_MODULES = ("tasks", "jobs")


class Functions(App):
    """A module or package. A system's subclass says which of its values are handlers."""

    depth = 1  # how many attributes deep a worker looks into a module

    def __init__(self, root: ModuleType, caveats: Sequence[str], **rest: Any) -> None:
        super().__init__(modules=[root.__name__], caveats=caveats, **rest)
        self._root = root

    @staticmethod
    def handler(name: str, found: Any) -> Handler | Ruling:
        """What a worker makes of the value that it finds under this name, which may be None."""
        raise NotImplementedError

    @staticmethod
    def defining(value: Any) -> str | None:
        """The module that defines `value`, if that is a handler to list."""
        raise NotImplementedError

    @staticmethod
    def is_marked(value: Any) -> bool:
        """Whether a decorator has made it a handler. It must not set up a lazy proxy."""
        return False

    @classmethod
    def resolved(cls, name: str, found: Any) -> Handler | Ruling:
        if isinstance(answer := cls.handler(name, found), Handler):
            own_name = getattr(getattr(found, "func", found), "__name__", None)
            answer.defined_as = f"{cls.defining(found)}.{own_name}"
        return answer

    def find(self, name: str) -> Handler | Ruling:
        if "." not in name:
            return Ruling(Verdict.UNCHECKED, "a bare name, such as a method's, is in no module")
        if not self.covers(name):
            return Ruling(Verdict.UNCHECKED, f"the name is outside {self._root.__name__}")
        module, parts = self._root, name.removeprefix(f"{self._root.__name__}.").split(".")
        while len(parts) > 1 and parts[0] in _submodules(module):
            module = import_application(f"{module.__name__}.{parts.pop(0)}")
        found: object = module if len(parts) <= self.depth else None
        for part in parts:
            found = getattr(found, part, None)
        return self.resolved(name, found)

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        defined = {
            f"{module.__name__}.{name}"
            for module in walk(self._root)
            for name, value in list(vars(module).items())
            if not name.startswith("_") and self.defining(value) == module.__name__
        }
        # A function that has moved still routes for as long as its old module imports it.
        found = (self.find(name) for name in sorted(defined.union(recorded)))
        return [each for each in found if isinstance(each, Handler)]


class Project(App):
    """Every handler of a Django project. A name from the store imports nothing from outside it."""

    def __init__(self, reader: type[Functions], **rest: Any) -> None:
        from django.apps import apps
        from django.conf import settings
        from django.utils.module_loading import module_has_submodule

        self._reader = reader
        configs = list(apps.get_app_configs())
        own = [each for each in configs if not _is_library(each.path)]
        super().__init__(
            modules=[
                f"{each.name}.{name}"
                for each in own
                for name in _JOB_MODULES
                if module_has_submodule(each.module, name)
            ],
            **rest,
        )
        self._packages = {each.name for each in configs}
        self._packages |= {each.name.partition(".")[0] for each in own}
        if top := (settings.SETTINGS_MODULE or "").partition(".")[0]:
            module = sys.modules[top]
            root = Path(next(iter(getattr(module, "__path__", [module.__file__])))).parent
            if not _is_library(root):
                self._packages |= {each.parent.name for each in root.glob("*/__init__.py")}
                # Any other file here may be a script, which runs as it is imported.
                self._packages |= {name for name in _JOB_MODULES if (root / f"{name}.py").exists()}
                self._packages.add(top)

    def find(self, name: str) -> Handler | Ruling:
        holders = [each for each in self._packages if name.startswith(f"{each}.")]
        if holders:
            return self._reader(import_application(min(holders, key=len)), ()).find(name)
        if "." not in name:
            return Ruling(Verdict.UNCHECKED, "a bare name, such as a method's, is in no module")
        module, _, attribute = name.rpartition(".")
        if module in sys.modules and isinstance(
            found := self._reader.handler(name, vars(sys.modules[module]).get(attribute)), Handler
        ):
            return found
        # Looking for a top-level name runs none of its code.
        top = name.partition(".")[0]
        if top in sys.modules or (top and find_spec(top)):
            detail = f"{top} is no package of the project, and is imported only as a --registry"
            return Ruling(Verdict.UNCHECKED, detail)
        return NO_HANDLER

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        """Views and helpers are functions too, so beyond the usual modules only marks count."""
        modules = (self._reader(import_application(name), ()) for name in self.modules)
        names = {handler.name for each in modules for handler in each.listing()}
        found = map(self.find, sorted(names.union(recorded, self._marked())))
        return [each for each in found if isinstance(each, Handler)]

    def _marked(self) -> Iterator[str]:
        """In the project's modules that a web process has loaded."""
        from django.conf import settings

        if urls := getattr(settings, "ROOT_URLCONF", None):
            import_application(urls)
        for path, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if file and path.partition(".")[0] in self._packages and not _is_library(file):
                for name, value in list(vars(module).items()):
                    if self._reader.is_marked(value) and self._reader.defining(value) == path:
                        yield f"{path}.{name}"


def _is_library(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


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


def walk(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in _submodules(module):
        if name not in ("tests", "conftest") and not name.startswith("test_"):
            yield from walk(import_application(f"{module.__name__}.{name}"))
