"""What the rest of jobctl asks of a registry, whatever its source."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jobctl.model import Entry, Ruling, Schedule


class Judge(Protocol):
    # What its verdicts do not cover, as sentences for the user: "Handlers were not checked."
    caveats: Sequence[str]

    def rule(self, entries: Sequence[Entry]) -> list[Ruling]:
        """One ruling per entry, in order. A plain `ok` is `records.OK` itself.

        A bad payload is a ruling, never an error. RegistryError means that the judge broke.
        """

    def names_of(self, wire_name: str) -> Sequence[str]:
        """A main name with its aliases. An alias, or an unknown name, alone."""

    def schedules(self) -> Sequence[Schedule] | None:
        """The schedules that the code defines, or None where this registry cannot say."""

    def store_options(self, system: str) -> Mapping[str, Any]:
        """What the application's own settings say, as keys of that system's settings table."""

    def close(self) -> None: ...
