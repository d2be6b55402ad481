"""The store and the registry that a Django project's settings give, where the user gave none."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from jobctl.backends.address import parse_address, place_of
from jobctl.errors import UsageError
from jobctl.model import Home
from jobctl.registry.importing import DJANGO_SETTINGS, make_importable
from jobctl.registry.project import Installation, is_set_up
from jobctl.settings import Settings
from jobctl.systems import apps


@dataclass(frozen=True)
class Discovered:
    """The project's queues that the settings leave to choose from. Only a need makes a choice."""

    installations: Sequence[Installation] = ()

    @property
    def homes(self) -> list[Home]:
        return [each.home for each in self.installations]

    def home(self) -> Home | None:
        if len({(each.system, each.url, each.namespace) for each in self.homes}) > 1:
            raise self._choose()
        return next(iter(self.homes), None)

    def registries(self) -> list[object]:
        if len({each.system for each in self.homes}) > 1:
            raise self._choose()
        found = {id(one): one for each in self.installations for one in each.registries}
        return list(found.values())

    def _choose(self) -> UsageError:
        labels: dict[str, list[str]] = {}
        for each in self.installations:
            home, words = each.home, ["--system", each.home.system]
            siblings = [other for other in self.homes if other.system == home.system]
            if len({other.url for other in siblings}) > 1 and home.url:
                words += ["--url", parse_address(home.url).public]
            if len({other.namespace for other in siblings}) > 1:
                words += ["--namespace", home.namespace or ""]
            labels.setdefault(shlex.join(words), []).extend([each.label] * (len(words) > 2))
        choices = "".join(
            f"\n  {flags}{f'  # {label}' if (label := ', '.join(some)) else ''}"
            for flags, some in labels.items()
        )
        return UsageError(f"This Django project has several queues. Add one of:{choices}")


def discover(settings: Settings) -> Discovered:
    """A command that names its store sets Django up only for a registry that it names too."""
    if not (is_set_up() or (os.environ.get(DJANGO_SETTINGS) and not settings.url)):
        return Discovered()
    make_importable(settings.registry_folder)
    found = [each for each in apps.discover() if settings.system in (None, each.home.system)]
    if settings.url:
        place = _place(settings.url)
        found = [each for each in found if _place(each.home.url) == place] or found
    if settings.namespace is not None:
        found = [each for each in found if each.home.namespace == settings.namespace] or found
    return Discovered(found)


def _place(url: str | None) -> str | None:
    return url and place_of(parse_address(url).public)
