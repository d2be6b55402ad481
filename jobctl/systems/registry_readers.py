"""Finds each system's readers of an application, by the names of their files.

app_registry.py         CLASSES and read(app): the library's own app or broker
module_registry.py      ModuleHandlers(module, caveats): a module whose import paths are wire names,
                        and claims(module): whether the application seems to run it on this system
name_list_registry.py   read_names(text, path): a file that lists wire names
django_discovery.py     discover(): how the Django project uses this system, if it does

An app is recognised by its class, so that its library is only ever imported by the application.
"""

from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import cast

from jobctl.registry.app_handlers import App
from jobctl.registry.django_project import Installation
from jobctl.registry.importing import loading_django
from jobctl.systems import SYSTEMS


def _offered(name: str, systems: Iterable[str] = SYSTEMS) -> list[ModuleType]:
    """Import and return the module of this name from each system that has one."""
    paths = (f"{__package__}.{system.replace('-', '_')}.{name}" for system in systems)
    return [import_module(path) for path in paths if find_spec(path)]


def system_of(candidate: object) -> str | None:
    """Return the system whose app or broker `candidate` is, or None."""
    # `__class__` sees through most proxies.
    return system_of_type(candidate.__class__)


def system_of_type(candidate: type) -> str | None:
    for kind in candidate.__mro__:
        library = str(kind.__module__).partition(".")[0]
        for reader in _offered("app_registry", SYSTEMS.keys() & {library}):
            if kind.__name__ in reader.CLASSES:
                return library
    return None


def read_app(candidate: object, system: str) -> App:
    """Read the handlers of a system's app or broker."""
    [reader] = _offered("app_registry", [system])
    return cast(App, reader.read(candidate))


def read_functions(module: ModuleType, caveats: Sequence[str], systems: Sequence[str]) -> App:
    """Read a module's functions as handlers, for whichever of `systems` claims it.

    If none does, the first system that reads modules is used.
    """
    fitting = _offered("module_registry", systems)
    claiming = [each for each in fitting if len(systems) == 1 or each.claims(module)]
    reader = (claiming or _offered("module_registry"))[0]
    return cast(App, reader.ModuleHandlers(module, caveats))


def read_names(text: str, path: Path) -> App:
    """Read a file that lists wire names."""
    [reader] = _offered("name_list_registry")
    return cast(App, reader.read_names(text, path))


def discover() -> list[Installation]:
    """Return the queues of the project that DJANGO_SETTINGS_MODULE names."""
    with loading_django():
        return [found for system in _offered("django_discovery") for found in system.discover()]
