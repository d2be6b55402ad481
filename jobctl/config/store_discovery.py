"""Finds the store and the registry in an application's settings, where the user gave none."""

import os
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from jobctl.backends.address import Address, parse_address, place_of
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.store import Store
from jobctl.common.django_database import within
from jobctl.common.program import program
from jobctl.config.settings import Settings
from jobctl.errors import RegistryError, UsageError
from jobctl.model import AppStore
from jobctl.registry.django_project import Installation, is_set_up
from jobctl.registry.importing import DJANGO_SETTINGS, make_importable

_OTHER_STORE = Gap(
    Unseen.SCHEDULES,
    "The schedules in the application's database were not read: its broker is not this store.",
    "Use the settings of this store's workers, or check them and add --ignore schedules.",
)


@dataclass(frozen=True)
class Discovered:
    """The queues of a Django project that jobctl's settings leave to choose from."""

    installations: Sequence[Installation] = ()
    all_app_stores: Sequence[AppStore] = ()  # those that the settings rule out too
    skipped: str | None = None  # why the project that the environment names is not used

    @property
    def app_stores(self) -> list[AppStore]:
        return [each.app_store for each in self.installations]

    def registries(self) -> list[object]:
        """Return the project's registries. Raises UsageError if they are of several systems."""
        if len({app_store.system for app_store in self.app_stores}) > 1:
            raise _choose(self.app_stores)
        found = {id(one): one for each in self.installations for one in each.registries}
        return list(found.values())

    def is_guarded_with(self, specs: Collection[str]) -> bool:
        """Return whether the project has one system, whose guard has exactly these registries."""
        named = {one for each in self.installations for one in each.registries if type(one) is str}
        return named == set(specs) and len({app_store.system for app_store in self.app_stores}) == 1


def choose_django_settings(settings: Settings) -> None:
    """Put the file's `django_settings` in the environment, where Django looks for it.

    The variable outranks the file, unless a profile is chosen. An empty value means no Django.
    """
    wanted, current = settings.django_settings, os.environ.get(DJANGO_SETTINGS, "")
    if wanted is None or wanted == current or (current and not settings.profile):
        return
    if is_set_up():
        raise UsageError(
            f"{settings.file} asks for other Django settings than {current or 'those'}, which are "
            "loaded already. Run jobctl itself, without manage.py."
        )
    if wanted:
        os.environ[DJANGO_SETTINGS] = wanted
    else:
        del os.environ[DJANGO_SETTINGS]


def discover(settings: Settings) -> Discovered:
    """Return the queues of the Django project, if there is one.

    A command that names both its store and its registry does not set Django up for this.
    """
    module = os.environ.get(DJANGO_SETTINGS)
    if is_set_up() or (module and not settings.has_url):
        return _read_project(settings)
    if not module or settings.has_registry:
        return Discovered()
    if not (url := _known_url(settings)):
        return _read_project(settings)
    skipped = f"The Django project {module} was not used as the registry"
    try:
        project = _read_project(settings)
    except RegistryError:
        return Discovered(skipped=f"{skipped}: it failed to load. Run without the URL to see why.")
    address = parse_address(url)
    if any(is_at(app_store, address) for app_store in project.app_stores):
        return project
    return Discovered(
        skipped=f"{skipped}: its settings do not name this store. Give its code as --registry."
    )


def _read_project(settings: Settings) -> Discovered:
    """Set Django up, and return the queues of its project."""
    from jobctl.systems import registry_readers

    make_importable(settings.registry_folder)
    found = registry_readers.discover()
    app_stores = narrowed([each.app_store for each in found], settings)
    return Discovered(
        [each for each in found if each.app_store in app_stores], [each.app_store for each in found]
    )


def narrowed(app_stores: Sequence[AppStore], settings: Settings) -> list[AppStore]:
    """Return the stores that match the settings.

    A URL or namespace that matches none is ignored.
    """
    app_stores = [
        app_store for app_store in app_stores if settings.system in (None, app_store.system)
    ]
    if url := _known_url(settings):
        app_stores = [
            app_store for app_store in app_stores if is_at(app_store, parse_address(url))
        ] or app_stores
    if settings.namespace is not None:
        app_stores = [
            app_store for app_store in app_stores if app_store.namespace == settings.namespace
        ] or app_stores
    return app_stores


def _known_url(settings: Settings) -> str | None:
    """Return the URL, or None if a variable in it is unset. Opening the store reports that."""
    try:
        return settings.url
    except UsageError:
        return None


def store_url(given: str | None, app_stores: Sequence[AppStore]) -> str:
    """Return the URL to connect to: the given one, or else that of the application's one store."""
    if given:
        # A URL that jobctl has printed lacks the password, or the whole login, that it needs.
        for form in (_public, _printable):
            for app_store in app_stores:
                if app_store.url and form(app_store) == given:
                    return app_store.url
        return given
    if (
        len(
            {
                (app_store.system, _public(app_store), app_store.namespace)
                for app_store in app_stores
            }
        )
        > 1
    ):
        raise _choose(app_stores)
    if not app_stores[0].url:
        raise UsageError(app_stores[0].obstacle)
    return app_stores[0].url


def no_store_error(settings: Settings) -> UsageError:
    """Return the error for settings that name no store, with the profiles to choose from."""
    if settings.profile:
        return UsageError(
            f"The profile {settings.profile} names no store. Give it a url in {settings.file}."
        )
    if settings.profiles:
        choices = (f"--profile {shlex.quote(name)}" for name in settings.profiles)
        opening = f"No store is named, but {settings.file} has profiles. Add one of:"
        everything = "--all-profiles  # with status or check"
        return UsageError("\n  ".join([opening, *choices, everything]))
    return UsageError(
        "No store is named. Give --url, set JOBCTL_URL, or put url in a jobctl.toml. "
        f"To try jobctl with no server, run: {program()} demo"
    )


def is_at(app_store: AppStore, address: Address) -> bool:
    """Return whether the application's store is the one at `address`, whoever logs in."""
    return place_of(_public(app_store)) == place_of(address.public)


def attach_app_store(
    store: Store, address: Address, app_stores: Sequence[AppStore], timeout: float
) -> None:
    """Give `store` the application's own record of it, or a gap if the application uses another.

    An application's own database is evidence only about the store that it uses.
    """
    app_stores = [app_store for app_store in app_stores if app_store.system == store.traits.system]
    for app_store in app_stores:
        if is_at(app_store, address) and app_store.namespace in (None, store.traits.namespace):
            store.app_store = replace(
                app_store,
                schedules=app_store.schedules and within(timeout, app_store.schedules),
                dropped=app_store.dropped and within(timeout, app_store.dropped),
            )
            return
    store.app_gaps = [_OTHER_STORE] if any(app_store.schedules for app_store in app_stores) else []


def other_stores(store: Store, all_app_stores: Sequence[AppStore]) -> list[Gap]:
    """Return a gap if the application also keeps this system's jobs in another store."""
    alike = (
        app_store
        for app_store in all_app_stores
        if app_store.system == store.traits.system and app_store.url
    )
    elsewhere = (app_store for app_store in alike if not is_at(app_store, store.address))
    if not (others := sorted(set(map(_printable, elsewhere)))):
        return []
    what = f"The application also keeps jobs at {', '.join(others)}."
    return [Gap(Unseen.OTHER_STORES, what, "Ask there too with --url, and add --ignore unseen.")]


def _public(app_store: AppStore) -> str:
    """Return the store's URL without its password, to compare it. It is not safe to print."""
    try:
        return parse_address(app_store.url or "").public
    except UsageError:
        return ""


def _printable(app_store: AppStore) -> str:
    """Return the store's URL without its login, since the user may be a misplaced password."""
    try:
        return parse_address(app_store.url or "").before_login
    except UsageError:
        return ""


def _choose(app_stores: Sequence[AppStore]) -> UsageError:
    """Return the error that lists the flags which select each of several stores."""
    choices: dict[str, list[str]] = {}
    for app_store in app_stores:
        words = ["--system", app_store.system]
        siblings = [other for other in app_stores if other.system == app_store.system]
        if len(set(map(_public, siblings))) > 1:
            words += ["--url", _printable(app_store) or "URL"]
        if len({other.namespace for other in siblings}) > 1:
            words += ["--namespace", app_store.namespace or ""]
        labels = choices.setdefault(shlex.join(words), [])
        if len(words) > 2:  # the system alone does not tell which store it is
            labels.append(app_store.label)
    lines = (f"{flags}  # {', '.join(of)}" if any(of) else flags for flags, of in choices.items())
    return UsageError("\n  ".join(["The application has several queues. Add one of:", *lines]))
