"""The queues of a Django project that uses django-rq, and the functions that they can run."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import module_has_submodule

from jobctl.model import Ruling, Verdict
from jobctl.registry.app import NO_HANDLER, App, Handler
from jobctl.registry.homes import locate, redis_client_url
from jobctl.registry.importing import import_application
from jobctl.registry.project import Installation
from jobctl.registry.signatures import Signature
from jobctl.systems.rq.functions import Functions
from jobctl.systems.rq.releases import encoding_of
from jobctl.values import registry_specs

_JOB_MODULES = ("tasks", "jobs")


def discover() -> list[Installation]:
    if not (queues := getattr(settings, "RQ_QUEUES", None)):
        return []
    from django_rq import get_connection

    def url(queue: str) -> str:
        return redis_client_url(get_connection(queue))

    # As the guard reads it.
    guards = os.environ.get("JOBCTL_REGISTRY") or getattr(settings, "JOBCTL_REGISTRY", None) or ""
    specs, decoder = registry_specs(guards if isinstance(guards, str) else ",".join(guards))
    registries = [Project(), *filter(None, [*specs, decoder])]
    homes = (locate("rq", partial(url, name), namespace="rq", label=name) for name in queues)
    return [Installation(home, registries) for home in homes]


class Project(App):
    """Every function of the project. A name from the store imports nothing from outside it."""

    def __init__(self) -> None:
        configs = list(apps.get_app_configs())
        own = [each for each in configs if not _is_library(each.path)]
        super().__init__(
            modules=[
                f"{each.name}.{name}"
                for each in own
                for name in _JOB_MODULES
                if module_has_submodule(each.module, name)
            ],
            native={"rq": {name: _encoding(each) for name, each in settings.RQ_QUEUES.items()}},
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
            return Functions(import_application(min(holders, key=len)), ()).find(name)
        if "." not in name:
            return Ruling(Verdict.UNCHECKED, "a bare name, such as a method's, is in no module")
        module, _, attribute = name.rpartition(".")
        if module in sys.modules and callable(found := vars(sys.modules[module]).get(attribute)):
            return Handler(name, partial(Signature.of, found))
        # Looking for a top-level name runs none of its code.
        top = name.partition(".")[0]
        if top in sys.modules or (top and find_spec(top)):
            detail = f"{top} is no package of the project, and is imported only as a --registry"
            return Ruling(Verdict.UNCHECKED, detail)
        return NO_HANDLER

    def listing(self, recorded: Iterable[str] = ()) -> Sequence[Handler]:
        """Views and helpers are functions too, so only the usual modules of jobs are listed."""
        modules = (Functions(import_application(name), ()) for name in self.modules)
        names = {handler.name for each in modules for handler in each.listing()}
        found = map(self.find, sorted(names.union(recorded)))
        return [each for each in found if isinstance(each, Handler)]


def _encoding(queue: Mapping[str, Any]) -> str | None:
    with suppress(Exception):  # django-rq meets that only when the queue is used
        return encoding_of(queue.get("SERIALIZER"))
    return None


def _is_library(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
