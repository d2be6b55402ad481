"""What every command prints: its JSON envelope, its heading, and a command to paste."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from jobctl.backends.address import parse_address
from jobctl.cli import output
from jobctl.cli.options import SETTINGS_WITH_A_VALUE
from jobctl.common import redaction
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.model import Selection

_CARRIED_FILTERS = ("versions", "queues", "causes", "error", "since", "until", "where", "stalled")


@dataclass
class Printer:
    """Prints the parts of a command's output that depend on its flags and its store."""

    session: Session
    flags: Mapping[str, Any]
    command: str = ""
    # How each of `flags` is typed: its option's name, or None for an argument.
    spellings: Mapping[str, str | None] = field(default_factory=dict)
    program: str = "jobctl"
    _has_offered: bool = False  # a command to paste

    @property
    def wants_json(self) -> bool:
        return bool(self.flags.get("json"))

    @property
    def program_with_profile(self) -> str:
        """The start of a command inside a sentence, which must reach the same store."""
        typed = (_repeated(f"--{key}", self.flags.get(key)) for key in ("config", "profile"))
        return " ".join([self.program, *(shlex.join(words) for words in typed if words)])

    def json(self, document: Mapping[str, Any]) -> None:
        """Print a command's answer as JSON. `store` is null if the command opened none."""
        store = self.session.opened
        output.print_json({"store": store and store.source, "as_of": datetime.now(UTC), **document})

    def heading(self) -> None:
        """Print which store the command has read."""
        source = self.session.store.source
        place = f" ({source['namespace']})" if source["namespace"] else ""
        output.say(f"{source['system']}{place} at {source['url']}", "dim", wrap=False)

    def caveats(self) -> None:
        """Print what the registry and the application's settings could not show."""
        checker, store = self.session.code, self.session.opened
        unseen = [each.what for each in store.app_gaps] if store else []
        if caveats := [*(checker.caveats if checker else ()), *unseen]:
            output.say()
            for caveat in caveats:
                output.say(caveat, "dim")

    def next_step(
        self, *words: object, filters: Selection | None = None, label: str = "Next", indent: int = 0
    ) -> None:
        """Print a command to paste. It carries this run's settings, and its `filters`.

        With `indent` it goes right under the line before, and otherwise after an empty line.
        """
        arguments = list(takewhile(lambda word: not str(word).startswith("--"), words))
        last = [word for word in arguments if str(word).startswith("-")]
        words = (*(word for word in arguments if word not in last), *words[len(arguments) :])
        if filters and "names" in self.flags:
            last += sorted(name for name in filters.names if name.startswith("-"))
            words += (*sorted(filters.names - {*last}), *_repeated("--id", sorted(filters.ids)))
            words += self._typed(*_CARRIED_FILTERS)
        given = {name: self.flags.get(name[2:].replace("-", "_")) for name in SETTINGS_WITH_A_VALUE}
        given["--ask-workers"] = self.flags.get("ask_workers")
        margin = " " * indent
        if not indent:
            output.say()
        if url := given["--url"]:
            given["--url"], left_out = self._without_secrets(url)
            if left_out and not self._has_offered:
                output.say(
                    f"{margin}The {left_out} is left out below. JOBCTL_URL saves retyping it.",
                    "dim",
                )
        self._has_offered = True
        words += tuple(word for name, value in given.items() for word in _repeated(name, value))
        # An id or a name that starts with a dash would be read as an option, such as -y.
        words += ("--", *last) if last else ()
        command = f"{self.program} {shlex.join(map(str, words))}"
        output.say(f"{margin}{label}: {command}", "bold", wrap=False)

    def repair(self, words: Sequence[str], selection: Selection, indent: int = 0) -> None:
        """Print a repair command to paste, with this run's filters added."""
        keys = (key for key in (*_CARRIED_FILTERS, "states") if self.spellings[key] not in words)
        ids = _repeated("--id", sorted(selection.ids))
        self.next_step(*words, *ids, *self._typed(*keys), indent=indent)

    def again(
        self, *words: object, without: Collection[str], selection: Selection | None = None
    ) -> None:
        """Print this same command to paste, with `words` and `without` some of its flags."""
        left_out = {
            "ask_workers",
            *without,
            *((*_CARRIED_FILTERS, "names", "ids") if selection else ()),
        }
        own = self._typed(
            *(
                key
                for key, spelling in self.spellings.items()
                if key not in left_out and spelling not in SETTINGS_WITH_A_VALUE
            )
        )
        self.next_step(self.command, *own, *words, filters=selection)

    def _without_secrets(self, url: str) -> tuple[str, str | None]:
        """Return the typed `url` as it may be printed, and a word for what was left out of it."""
        try:
            address = parse_address(url)
        except UsageError:
            return "URL", "URL"
        is_proven = self.session.opened or self.session.settings.password_file
        if address.unproven_user and not is_proven:
            return address.before_login, "login"
        if address.has_secret or url != redaction.redact(url):
            return address.public, "password"
        return url, None

    def _typed(self, *keys: str) -> tuple[str, ...]:
        """Return the words with which these flags were typed."""
        return tuple(w for key in keys for w in _repeated(self.spellings[key], self.flags[key]))


def _repeated(name: str | None, value: object) -> list[str]:
    """Return the words that give a flag its value or values. With no name, it is an argument."""
    if isinstance(value, bool):
        return [str(name)] if value else []
    if value is None:
        return []
    values = value if isinstance(value, list | tuple) else [value]
    return [word for each in values for word in (name, str(each)) if word is not None]
