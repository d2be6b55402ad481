"""Opens the registry and the store of one command, each when it is first needed."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobctl.backends.address import Address, parse_address
from jobctl.backends.dispatch_store import with_name_rules
from jobctl.backends.store import Options, Store
from jobctl.config.settings import Settings, load_settings
from jobctl.config.store_discovery import (
    Discovered,
    attach_app_store,
    choose_django_settings,
    discover,
    is_at,
    narrowed,
    no_store_error,
    other_stores,
    store_url,
)
from jobctl.errors import UsageError
from jobctl.model import AppStore
from jobctl.operations.verdicts import NEEDS_A_REGISTRY
from jobctl.systems import SYSTEMS, open_store, systems_on

if TYPE_CHECKING:
    from jobctl.operations.worker_verdicts import WorkersChecker
    from jobctl.registry.checker import Checker

WORKERS = "@workers"


class Session(ExitStack):
    """The settings, registry and store of one command. It closes them on exit."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        super().__init__()
        self._flags = flags

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self._flags)

    @cached_property
    def project(self) -> Discovered:
        choose_django_settings(self.settings)
        return discover(self.settings)

    @cached_property
    def app_stores(self) -> list[AppStore]:
        """Where the application keeps its jobs: by the registry's apps, or else by Django's."""
        apps = self.code.apps if self._specs and self.code else ()
        return (
            narrowed([app.app_store for app in apps if app.app_store], self.settings)
            or self.project.app_stores
        )

    @cached_property
    def address(self) -> Address:
        settings = self.settings
        if not (settings.has_url or self.app_stores):
            raise no_store_error(settings)
        url = store_url(settings.url, self.app_stores)
        return parse_address(url, folder=settings.url_folder, password=settings.password)

    @cached_property
    def _specs(self) -> list[str]:
        return [each for each in self.settings.registry if each.strip().lower() != WORKERS]

    @property
    def checks_by_workers(self) -> bool:
        return any(each.strip().lower() == WORKERS for each in self.settings.registry)

    @cached_property
    def checker(self) -> "Checker | None":
        """The checker for all the registries that are set."""
        return self._deployed() if self.checks_by_workers else self.code

    def checker_or_workers(self) -> "Checker | None":
        """Return the checker. With no registry set, use the manifests of guarded workers."""
        if (
            not (self.checker or self._flags.get("registry"))
            and (deployed := self._deployed()).manifests
        ):
            self.checker = deployed
        return self.checker

    def _deployed(self) -> "WorkersChecker":
        """Return a checker that judges by what the running workers have published."""
        from jobctl.operations.worker_verdicts import WorkersChecker  # which loads pydantic

        return WorkersChecker(self.store, self.code)

    def leave_out_registry(self, file: Path) -> None:
        """Drop a manifest from the registries, so that it is not compared with itself."""
        folder, itself = self.settings.registry_folder, os.path.realpath(file)
        others = [each for each in self._specs if os.path.realpath(folder / each) != itself]
        if self._specs and not others:
            raise UsageError(
                f"The registry is {file} itself. Give the code to compare it with, "
                "such as --registry app.jobs:registry."
            )
        self._specs = others

    @cached_property
    def code(self) -> "Checker | None":
        """The checker for all registries but `@workers`, or else for the Django project's."""
        specs, folder = self._specs, self.settings.registry_folder
        if not specs:
            # --registry "" asks for none.
            is_set = self._flags.get("registry") or self.checks_by_workers
            found = [] if is_set else self.project.registries()
            return self.load_checker(found, folder) if found else None
        checker = self.load_checker(specs, folder)
        # JOBCTL_REGISTRY may be set for a guard, which leaves the handlers to the project.
        if not (checker.apps or self._flags.get("registry")) and self.project.is_guarded_with(
            specs
        ):
            return self.load_checker(self.project.registries(), folder)
        return checker

    def load_checker(self, sources: Iterable[object], folder: Path) -> "Checker":
        from jobctl.config.registry_loader import load_checker

        settings = self.settings
        if not folder.is_dir():
            raise UsageError(f"The folder {folder} does not exist. Correct it in {settings.file}.")
        choose_django_settings(settings)
        systems = [settings.system] if settings.system else list(SYSTEMS)
        if settings.has_url and not settings.system:
            with suppress(UsageError):  # a command that opens the store reports that
                systems = systems_on(parse_address(settings.url or "").engine)
        checker = load_checker(
            list(sources),
            folder=folder,
            timeout=settings.timeout,
            systems=systems,
            has_dispatchers=bool(settings.names.names_with("dispatch")),
        )
        return self.enter_context(closing(checker))

    def required_checker(self) -> "Checker":
        if not self.checker:
            raise UsageError(f"{self.project.skipped or ''} {NEEDS_A_REGISTRY}".strip())
        return self.checker

    @cached_property
    def store(self) -> Store:
        settings, address, checker = self.settings, self.address, self.code

        def options_for(system: str) -> Options:
            from_app = checker.store_options(system) if checker else {}
            table = {**from_app, **settings.tables[system]}
            return Options(table, settings.ask_workers, checker and checker.native(system))

        if self.project.skipped and not self._flags.get("quiet"):
            print(self.project.skipped, file=sys.stderr)
        app_stores = [app_store for app_store in self.app_stores if is_at(app_store, address)]
        system, namespace = settings.system, settings.namespace
        if len({(app_store.system, app_store.namespace) for app_store in app_stores}) == 1:
            system = app_stores[0].system
            namespace = app_stores[0].namespace if namespace is None else namespace
        store = self.enter_context(
            open_store(
                address,
                system=system,
                namespace=namespace,
                timeout=settings.timeout,
                options_for=options_for,
            )
        )
        attach_app_store(store, address, self.app_stores, settings.timeout)
        others = other_stores(store, self.project.all_app_stores) if store.app_store else []
        store.app_gaps = [*store.app_gaps, *others]
        return with_name_rules(store, settings.names)

    @property
    def opened(self) -> Store | None:
        """The store, if it has been opened."""
        return vars(self).get("store")
