"""What a run's settings lead to: its registry and its store, each opened once it is needed."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobctl.backends.address import Address, parse_address
from jobctl.backends.store import Options, Store
from jobctl.discovery import Discovered, attach_home, discover, is_at, narrowed, store_url
from jobctl.errors import UsageError
from jobctl.model import Home
from jobctl.settings import Settings, load_settings
from jobctl.systems import open_store

if TYPE_CHECKING:
    from jobctl.registry.judge import Judge


class Session(ExitStack):
    def __init__(self, flags: Mapping[str, Any]) -> None:
        super().__init__()
        self._flags = flags
        # Set before `store` is first used, by a command that may send workers a message.
        self.ask_workers = False

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self._flags)

    @cached_property
    def project(self) -> Discovered:
        return discover(self.settings)

    @cached_property
    def homes(self) -> list[Home]:
        """Where the application keeps its jobs: by the registry's apps, or else by Django's."""
        apps = self.judge.apps if self.settings.registry and self.judge else ()
        return narrowed([app.home for app in apps if app.home], self.settings) or self.project.homes

    @cached_property
    def address(self) -> Address:
        settings = self.settings
        url = store_url(settings.url, self.homes)
        return parse_address(url, folder=settings.url_folder, password=settings.password)

    @cached_property
    def judge(self) -> "Judge | None":
        specs, folder = self.settings.registry, self.settings.registry_folder
        if not specs:
            # --registry "" asks for none.
            found = [] if self._flags.get("registry") else self.project.registries()
            return self.load_judge(found, folder) if found else None
        judge = self.load_judge(specs, folder)
        # JOBCTL_REGISTRY may be set for a guard, which leaves the handlers to the project.
        if not (judge.apps or self._flags.get("registry")) and self.project.guards_with(specs):
            return self.load_judge(self.project.registries(), folder)
        return judge

    def load_judge(self, sources: Iterable[object], folder: Path) -> "Judge":
        from jobctl.sources import load_judge

        judge = load_judge(list(sources), folder=folder, timeout=self.settings.timeout)
        return self.enter_context(closing(judge))

    def required_judge(self, otherwise: str = "") -> "Judge":
        if not self.judge:
            raise UsageError(
                "This needs your code's registry: --registry app.jobs:registry (a jobctl.Registry "
                f"or a queue's app), a module of handlers, or a manifest. {otherwise}".strip()
            )
        return self.judge

    @cached_property
    def store(self) -> Store:
        settings, address, judge = self.settings, self.address, self.judge

        def options_for(system: str) -> Options:
            from_app = judge.store_options(system) if judge else {}
            return Options({**from_app, **settings.tables[system]}, self.ask_workers)

        homes = [home for home in self.homes if is_at(home, address)]
        system, namespace = settings.system, settings.namespace
        if len({(home.system, home.namespace) for home in homes}) == 1:
            system = homes[0].system
            namespace = homes[0].namespace if namespace is None else namespace
        store = self.enter_context(
            open_store(
                address,
                system=system,
                namespace=namespace,
                timeout=settings.timeout,
                options_for=options_for,
            )
        )
        attach_home(store, address, self.homes, settings.timeout)
        return store

    @property
    def opened(self) -> Store | None:
        return vars(self).get("store")
