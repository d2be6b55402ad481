"""Starts jobctl again as the user started it, with the same settings."""

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jobctl.backends.address import parse_address
from jobctl.cli.options import SETTINGS_WITH_A_VALUE
from jobctl.common.redaction import redact
from jobctl.config.profiles import OF_ONE_PROFILE, profile_environment
from jobctl.config.settings import Settings, variable_for
from jobctl.registry.importing import DJANGO_SETTINGS
from jobctl.top.pages import Words


@dataclass(frozen=True, repr=False)
class Launcher:
    """Builds the command line and the environment of a reader or of a change."""

    program: str  # as it was typed: `jobctl`, or `python manage.py jobctl`
    flags: Mapping[str, Any]
    variables: Mapping[str, str]
    profile: str | None

    def shown(self, words: Words) -> str:
        """Return a command as a person would type it."""
        return f"{self.program} {shlex.join(self._with_settings(words))}"

    def arguments(self, words: Words) -> list[str]:
        """Return the arguments that run a command with this process's Python."""
        # -P keeps the working folder's modules from hiding jobctl's, as the `jobctl` script does.
        safe = ["-P"] if self.program == "jobctl" else []
        return [sys.executable, *safe, *after_python(self.program), *self._with_settings(words)]

    @property
    def environment(self) -> dict[str, str]:
        hidden = {variable_for(key): value for key, value in self._hidden.items()}
        return {**self.variables, **hidden}

    @property
    def remarks(self) -> list[str]:
        """Sentences on how the command's environment differs from the user's."""
        remarks = []
        if left_out := sorted(os.environ.keys() - self.variables.keys()):
            remarks.append(f"For this profile, it runs without {', '.join(left_out)}.")
        if self._hidden:
            names = " and ".join(map(variable_for, self._hidden))
            remarks.append(f"The URL has a login, so the command gets it in {names}.")
        return remarks

    @property
    def _hidden(self) -> dict[str, str]:
        """The flags that go in the environment, since anyone can read a command line."""
        if not (url := self.flags.get("url")):
            return {}
        address = parse_address(url)
        if not (address.has_secret or address.unproven_user or redact(url) != url):
            return {}
        # The flag --profile is refused beside JOBCTL_URL, so it goes the same way.
        return {key: self.flags[key] for key in ("url", "profile") if self.flags.get(key)}

    def _with_settings(self, words: Words) -> list[str]:
        """Return the words with the settings added, before any `--`."""
        settings = ["--ask-workers"] if self.flags.get("ask_workers") else []
        for name in SETTINGS_WITH_A_VALUE:
            key = name[2:].replace("-", "_")
            given = self.flags.get(key)
            if given is not None and key not in self._hidden:
                for value in [given] if isinstance(given, str) else given:
                    settings += [name, value]
        end = words.index("--") if "--" in words else len(words)
        return [*words[:end], *settings, *words[end:]]


def after_python(program: str) -> list[str]:
    """Return the words that follow `python` to start this program."""
    if program == "jobctl":
        return ["-m", "jobctl"]
    words = shlex.split(program)
    return words[1:] if words[0] in ("python", sys.orig_argv[0]) else words


def launchers(program: str, flags: Mapping[str, Any], settings: Settings) -> list[Launcher]:
    """Return a launcher for the settings as they were given, and one for each other profile."""
    found = []
    may_name_a_store = settings.has_url or settings.registry or settings.django_settings
    is_chosen = settings.profile or not settings.profiles
    if is_chosen or may_name_a_store or os.environ.get(DJANGO_SETTINGS):
        found.append(Launcher(program, flags, dict(os.environ), settings.profile))
    shared = {key: value for key, value in flags.items() if key not in OF_ONE_PROFILE}
    for name in settings.profiles:
        if found and name == found[0].profile:
            continue
        variables = profile_environment(flags, name)
        # manage.py would load this project beside the profile's own code.
        starter = program if DJANGO_SETTINGS in variables else "jobctl"
        found.append(Launcher(starter, {**shared, "profile": name}, variables, name))
    return found
