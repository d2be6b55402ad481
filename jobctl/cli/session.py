"""One run of a command: its settings, and the registry and store once they are needed."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobctl import redaction
from jobctl.backends.address import Address, parse_address
from jobctl.backends.store import Options, Store
from jobctl.cli import output
from jobctl.cli.options import SETTINGS_WITH_A_VALUE
from jobctl.discovery import Discovered, attach_home, discover, is_at, narrowed, store_url
from jobctl.errors import UsageError
from jobctl.model import Home, Selection
from jobctl.settings import Settings, load_settings
from jobctl.systems import open_store

if TYPE_CHECKING:
    from jobctl.registry.judge import Judge

_CARRIED_FILTERS = ("versions", "queues", "causes", "since", "until")


class Session(ExitStack):
    def __init__(
        self,
        flags: Mapping[str, Any],
        command: str = "",
        spellings: Mapping[str, str | None] | None = None,
        program: str = "jobctl",
    ) -> None:
        """`spellings` says how each of `flags` is typed: its option's name, or None."""
        super().__init__()
        self.flags = flags
        self.command = command
        self.program = program
        self.spellings = spellings or {}
        self.wants_json = bool(flags.get("json"))
        # Set before `store` is first used, by a command that may send workers a message.
        self.ask_workers = False
        self._offered = False  # a command to paste has been printed
        self._given = {
            name: flags.get(name[2:].replace("-", "_")) for name in SETTINGS_WITH_A_VALUE
        }
        self._given["--registry"] = self._given["--registry"] or None

    @cached_property
    def settings(self) -> Settings:
        return load_settings({key[2:].replace("-", "_"): each for key, each in self._given.items()})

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
            found = [] if self._given["--registry"] else self.project.registries()
            return self.load_judge(found, folder) if found else None
        judge = self.load_judge(specs, folder)
        # JOBCTL_REGISTRY may be set for a guard, which leaves the handlers to the project.
        if not (judge.apps or self._given["--registry"]) and self.project.guards_with(specs):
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
    def source(self) -> dict[str, str]:
        """The store, as JSON documents, the journal and archives name it."""
        traits = self.store.traits
        return {"system": traits.system, "url": self.address.public, "namespace": traits.namespace}

    @property
    def states_named(self) -> bool:
        return bool(self.flags.get("states"))

    def print_json(self, document: Mapping[str, Any]) -> None:
        """Print a command's answer. `store` is null where the command opened none."""
        source = self.source if "store" in vars(self) else None
        output.print_json({"store": source, "as_of": datetime.now(UTC), **document})

    def print_heading(self) -> None:
        source = self.source
        place = f" ({source['namespace']})" if source["namespace"] else ""
        output.say(f"{source['system']}{place} at {source['url']}", "dim", wrap=False)

    def print_caveats(self) -> None:
        unseen = self.store.unseen_at_home if "store" in vars(self) else ()
        if caveats := [
            *(self.judge.caveats if self.judge else ()),
            *(each.what for each in unseen),
        ]:
            output.say()
            for caveat in caveats:
                output.say(caveat, "dim")

    def print_next(
        self, *words: object, filters: Selection | None = None, label: str = "Next"
    ) -> None:
        """End with a command to paste. It carries this run's settings, and its `filters`."""
        if filters and "names" in self.flags:
            words += (*sorted(filters.names), *_repeated("--id", sorted(filters.ids)))
            words += self._typed(*_CARRIED_FILTERS)
        given = dict(self._given)
        output.say()
        if (url := given["--url"]) and url != redaction.redact(url):
            given["--url"] = self.address.public
            if not self._offered:
                output.say("The password is left out below. JOBCTL_URL saves retyping it.", "dim")
        self._offered = True
        words += tuple(word for name, value in given.items() for word in _repeated(name, value))
        output.say(f"{label}: {self.program} {shlex.join(map(str, words))}", "bold", wrap=False)

    def print_again(
        self, *words: object, without: Collection[str], selection: Selection | None = None
    ) -> None:
        """End with this same command, `without` some of its flags."""
        left_out = {*without, *((*_CARRIED_FILTERS, "names", "ids") if selection else ())}
        own = self._typed(
            *(
                key
                for key, spelling in self.spellings.items()
                if key not in left_out and spelling not in self._given
            )
        )
        self.print_next(self.command, *own, *words, filters=selection)

    def _typed(self, *keys: str) -> tuple[str, ...]:
        return tuple(w for key in keys for w in _repeated(self.spellings[key], self.flags[key]))


def _repeated(name: str | None, value: object) -> list[str]:
    """A flag, or with no name an argument, as it is typed."""
    if isinstance(value, bool):
        return [str(name)] if value else []
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [word for each in values for word in (name, str(each)) if word is not None]
