"""Finds handlers in Python modules, for the systems whose wire names are import paths."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from jobctl.errors import RegistryError
from jobctl.model import CheckResult, Verdict
from jobctl.registry.app_handlers import NO_HANDLER, App, Handler
from jobctl.registry.importing import import_application, is_library, submodules

_JOB_MODULES = ("tasks", "jobs")


def decorator_pattern(names: str) -> re.Pattern[bytes]:
    """Return a pattern for source that applies or renames one of these decorators: "job|task"."""
    uses = rf"^\s*@[\w.]*({names})\b|\b({names}) as \w|= *(\w+\.)*({names})\("
    return re.compile(uses.encode(), re.MULTILINE)


class ModuleHandlers(App):
    """The handlers in a module or package. A system's subclass says which values are handlers."""

    # It matches the source of a module that may make handlers with the system's decorator.
    decorator = decorator_pattern("job|task")

    def __init__(self, root: ModuleType, caveats: Sequence[str], **rest: Any) -> None:
        super().__init__(modules=[root.__name__], caveats=caveats, **rest)
        self._root = root

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        """Return the handler for the value `found` under a name, or why a worker cannot run it.

        `found` is None if nothing has that name.
        """
        raise NotImplementedError

    @staticmethod
    def defining(value: Any) -> str | None:
        """Return the name of the module that defines `value`, if that is a handler to list."""
        raise NotImplementedError

    @staticmethod
    def is_marked(value: Any) -> bool:
        """Whether a decorator has made `value` a handler. This must not set up a lazy proxy."""
        return False

    @classmethod
    def in_module(cls, name: str, module: ModuleType, parts: list[str]) -> Handler | CheckResult:
        """Return the handler at a path of attributes in a module. By default it has one part."""
        return cls.resolved(name, getattr(module, parts[0], None) if len(parts) == 1 else None)

    @classmethod
    def marked_names(cls, module: ModuleType) -> Iterator[str]:
        """Yield the names of the decorated handlers that a module defines, private ones too."""
        for name, value in list(vars(module).items()):
            if cls.is_marked(value) and cls.defining(value) == module.__name__:
                yield f"{module.__name__}.{name}"

    @classmethod
    def resolved(cls, name: str, found: Any) -> Handler | CheckResult:
        """Return what `handler` does, with `defined_as` set on a handler."""
        if isinstance(answer := cls.handler(name, found), Handler):
            own_name = getattr(getattr(found, "func", found), "__name__", None)
            answer.defined_as = f"{cls.defining(found)}.{own_name}"
        return answer

    def find(self, name: str) -> Handler | CheckResult:
        """Look a name up as a worker would, importing only submodules of this package."""
        if "." not in name:
            return CheckResult(
                Verdict.UNCHECKED, "a bare name, such as a method's, is in no module"
            )
        if not self.covers(name):
            return CheckResult(Verdict.UNCHECKED, f"the name is outside {self._root.__name__}")
        module, parts = self._root, name.removeprefix(f"{self._root.__name__}.").split(".")
        while len(parts) > 1 and parts[0] in submodules(module):
            module = import_application(f"{module.__name__}.{parts.pop(0)}")
        return self.in_module(name, module, parts)

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        """Return the public or decorated handlers, and the `recorded` ones that remain."""
        modules = list(walk(self._root))
        defined = {
            f"{module.__name__}.{name}"
            for module in modules
            for name, value in list(vars(module).items())
            if not name.startswith("_") and self.defining(value) == module.__name__
        }
        defined.update(name for module in modules for name in self.marked_names(module))
        # A function that has moved still routes for as long as its old module imports it.
        found = (self.find(name) for name in sorted(defined.union(recorded)))
        return [each for each in found if isinstance(each, Handler)]


class DjangoHandlers(App):
    """Every handler of a Django project. A name from the store imports nothing from outside it."""

    def __init__(self, reader: type[ModuleHandlers], **rest: Any) -> None:
        from django.apps import apps
        from django.utils.module_loading import module_has_submodule

        self._reader = reader
        configs = list(apps.get_app_configs())
        own = [each for each in configs if not is_library(each.path)]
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
        self._packages |= _packages_beside_settings()

    def own_packages(self) -> set[str]:
        return self._packages

    def find(self, name: str) -> Handler | CheckResult:
        """Look a name up in the project's packages, or else in the modules that are loaded."""
        holders = [each for each in self._packages if name.startswith(f"{each}.")]
        if holders:
            return self._reader(import_application(min(holders, key=len)), ()).find(name)
        if "." not in name:
            return CheckResult(
                Verdict.UNCHECKED, "a bare name, such as a method's, is in no module"
            )
        module, _, attribute = name.rpartition(".")
        if module in sys.modules and isinstance(
            found := self._reader.handler(name, vars(sys.modules[module]).get(attribute)), Handler
        ):
            return found
        # Looking for a top-level name runs none of its code.
        top = name.partition(".")[0]
        if top in sys.modules or (top and find_spec(top)):
            detail = f"{top} is no package of the project, and is imported only as a --registry"
            return CheckResult(Verdict.UNCHECKED, detail)
        return NO_HANDLER

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        """Return the handlers in `tasks` and `jobs` modules, and decorated ones elsewhere.

        Views and helpers are functions too, so a plain function in another module is not listed.
        """
        modules = (self._reader(import_application(name), ()) for name in self.modules)
        names = {handler.name for each in modules for handler in each.listing()}
        found = map(self.find, sorted(names.union(recorded, self._decorated_names())))
        return [each for each in found if isinstance(each, Handler)]

    def _decorated_names(self) -> Iterator[str]:
        """Yield the decorated handlers of the project and of its installed apps.

        A module that a web process does not load is imported if its source has the decorator.
        """
        from django.conf import settings

        if urls := getattr(settings, "ROOT_URLCONF", None):
            import_application(urls)
        packages = {each for each in self._packages if not each.startswith("django.")}
        decorator = self._reader.decorator
        for name in sorted({n for each in packages for n in _modules_matching(each, decorator)}):
            # It may need an optional package. No worker could run its handlers either.
            with suppress(RegistryError):
                import_application(name)
        inside = tuple(f"{each}." for each in packages)
        for path, module in list(sys.modules.items()):
            if type(module) is ModuleType and f"{path}.".startswith(inside):
                yield from self._reader.marked_names(module)


def _modules_matching(package: str, pattern: re.Pattern[bytes]) -> Iterator[str]:
    """Yield the modules of a package whose source matches, but for tests. None is imported."""
    spec = None
    with suppress(ValueError, ImportError):
        spec = find_spec(package)
    if spec and spec.submodule_search_locations is None:
        yield package  # a module of jobs beside the settings
    for place in (spec and spec.submodule_search_locations) or ():
        for file in Path(place).rglob("*.py"):
            parts = file.relative_to(place).with_suffix("").parts
            if all(map(_may_hold_handlers, parts)):
                with suppress(OSError):
                    if pattern.search(file.read_bytes()):
                        yield ".".join((package, *parts)).removesuffix(".__init__")


def _may_hold_handlers(name: str) -> bool:
    return name.isidentifier() and name not in ("__main__", "migrations") and not _is_test(name)


def _is_test(name: str) -> bool:
    return name in ("tests", "conftest") or name.startswith("test_")


def _packages_beside_settings() -> set[str]:
    """Return the packages and job modules in the folder that holds Django's settings package."""
    from django.conf import settings

    top = (settings.SETTINGS_MODULE or "").partition(".")[0]
    if not top:
        return set()
    module = sys.modules[top]
    root = Path(next(iter(getattr(module, "__path__", [module.__file__])))).parent
    if is_library(root):
        return set()
    packages = {each.parent.name for each in root.glob("*/__init__.py")}
    # Any other file here may be a script, which runs as it is imported.
    modules = {name for name in _JOB_MODULES if (root / f"{name}.py").exists()}
    return {top, *packages, *modules}


def walk(module: ModuleType) -> Iterator[ModuleType]:
    """Import and yield a module and all its submodules, but for tests."""
    yield module
    for name in submodules(module):
        if not _is_test(name):
            yield from walk(import_application(f"{module.__name__}.{name}"))
