"""The store and the registry that an application's own settings give, where the user gave none."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from jobctl.backends.address import Address, parse_address, place_of
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.store import Store
from jobctl.config.settings import Settings
from jobctl.errors import UsageError
from jobctl.model import AppStore
from jobctl.registry.django_project import Installation, is_set_up, within
from jobctl.registry.importing import DJANGO_SETTINGS, make_importable

_OTHER_STORE = Gap(
    Unseen.SCHEDULES,
    "The schedules in the application's database were not read: its broker is not this store.",
    "Use the settings of this store's workers, or check them and add --ignore schedules.",
)


@dataclass(frozen=True)
class Discovered:
    """A Django project's queues that the settings leave to choose from."""

    installations: Sequence[Installation] = ()
    every_home: Sequence[AppStore] = ()  # those that the settings rule out too

    @property
    def homes(self) -> list[AppStore]:
        return [each.home for each in self.installations]

    def registries(self) -> list[object]:
        if len({home.system for home in self.homes}) > 1:
            raise _choose(self.homes)
        found = {id(one): one for each in self.installations for one in each.registries}
        return list(found.values())

    def guards_with(self, specs: Collection[str]) -> bool:
        """Whether `specs` are just what the project's own guard is given."""
        named = {one for each in self.installations for one in each.registries if type(one) is str}
        return named == set(specs) and len({home.system for home in self.homes}) == 1


def discover(settings: Settings) -> Discovered:
    """A command that names its store sets Django up only for a registry that it names too."""
    if not (is_set_up() or (os.environ.get(DJANGO_SETTINGS) and not settings.url)):
        return Discovered()
    from jobctl.systems import registry_readers

    make_importable(settings.registry_folder)
    found = registry_readers.discover()
    homes = narrowed([each.home for each in found], settings)
    return Discovered([each for each in found if each.home in homes], [each.home for each in found])


def narrowed(homes: Sequence[AppStore], settings: Settings) -> list[AppStore]:
    """Those that the settings point to. A URL or namespace that fits none rules none out."""
    homes = [home for home in homes if settings.system in (None, home.system)]
    if settings.url:
        homes = [home for home in homes if is_at(home, parse_address(settings.url))] or homes
    if settings.namespace is not None:
        homes = [home for home in homes if home.namespace == settings.namespace] or homes
    return homes


def store_url(given: str | None, homes: Sequence[AppStore]) -> str:
    if given:
        # A URL that jobctl has printed lacks the password that the application has for it.
        return next((home.url for home in homes if home.url and _public(home) == given), given)
    if not homes:
        raise UsageError(
            "No store is named. Give --url, set JOBCTL_URL, or put url in a jobctl.toml. "
            "To try jobctl with no server, run: jobctl demo"
        )
    if len({(home.system, _public(home), home.namespace) for home in homes}) > 1:
        raise _choose(homes)
    if not homes[0].url:
        raise UsageError(homes[0].obstacle)
    return homes[0].url


def is_at(home: AppStore, address: Address) -> bool:
    return place_of(_public(home)) == place_of(address.public)


def attach_home(store: Store, address: Address, homes: Sequence[AppStore], timeout: float) -> None:
    """An application's own database is evidence only about the store that it uses."""
    homes = [home for home in homes if home.system == store.traits.system]
    for home in homes:
        if is_at(home, address) and home.namespace in (None, store.traits.namespace):
            store.home = replace(
                home,
                schedules=home.schedules and within(timeout, home.schedules),
                dropped=home.dropped and within(timeout, home.dropped),
            )
            return
    store.app_gaps = [_OTHER_STORE] if any(home.schedules for home in homes) else []


def other_stores(store: Store, every_home: Sequence[AppStore]) -> list[Gap]:
    """Where the application also keeps such jobs, besides this store of its own."""
    alike = (home for home in every_home if home.system == store.traits.system and home.url)
    if not (others := sorted({_public(home) for home in alike if not is_at(home, store.address)})):
        return []
    what = f"The application also keeps jobs at {', '.join(others)}."
    return [Gap(Unseen.OTHER_STORES, what, "Ask there too with --url, and add --ignore unseen.")]


def _public(home: AppStore) -> str:
    try:
        return parse_address(home.url or "").public
    except UsageError:
        return ""


def _choose(homes: Sequence[AppStore]) -> UsageError:
    choices: dict[str, list[str]] = {}
    for home in homes:
        words = ["--system", home.system]
        siblings = [other for other in homes if other.system == home.system]
        if len(set(map(_public, siblings))) > 1:
            words += ["--url", _public(home) or "URL"]
        if len({other.namespace for other in siblings}) > 1:
            words += ["--namespace", home.namespace or ""]
        choices.setdefault(shlex.join(words), []).extend([home.label] if words[2:] else [])
    lines = (f"{flags}  # {', '.join(of)}" if any(of) else flags for flags, of in choices.items())
    return UsageError("\n  ".join(["The application has several queues. Add one of:", *lines]))
