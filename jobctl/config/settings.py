"""Settings from flags, the environment and the settings file, in that order of rank."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jobctl.common.name_rules import NameRules, Rules
from jobctl.common.option_values import choice, duration, expand_path, known_keys, registry_specs
from jobctl.config.name_settings import parse_names
from jobctl.config.url_variables import expand_variables
from jobctl.errors import UsageError
from jobctl.formats.text_files import read_text
from jobctl.systems import SYSTEMS

_VALUES = (
    *("url", "system", "namespace", "registry", "journal", "timeout", "password_file"),
    *("ignore", "ask_workers"),
)
# These describe the application, and have no flag or variable that every command takes.
_FILE_ONLY = ("folder", "manifest", "fixtures", "django_settings")
_LISTS = ("registry", "ignore")
_SWITCH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_TABLES = ("check", "window", *SYSTEMS)
DEFAULT_TIMEOUT = "30s"


@dataclass(frozen=True, repr=False)
class SettingsFile:
    """The settings file as it is written. With no file, it is empty."""

    path: Path | None
    top_level: Mapping[str, Any]
    profiles: Mapping[str, Mapping[str, Any]]

    def values(self, profile: str | None) -> dict[str, Any]:
        """Return the top level's values, with the profile's applied over them."""
        if profile is None:
            return dict(self.top_level)
        if profile not in self.profiles:
            names = ", ".join(self.profiles) or "none"
            known = f"{self.path} has: {names}" if self.path else "No jobctl.toml is here"
            raise UsageError(f"There is no profile '{profile}'. {known}.")
        return _merged(self.top_level, self.profiles[profile])


@dataclass(frozen=True, repr=False)
class Settings:
    """The settings of one command. A relative path is taken from the matching `_folder`."""

    given_url: str | None  # by a flag or the environment
    saved_url: str | None  # as the file has it, with its variables
    url_folder: Path
    password_file: Path | None
    system: str | None
    namespace: str | None
    registry: tuple[str, ...]
    has_registry: bool  # one is set, even if only as --registry ""
    registry_folder: Path
    named_journal: Path | None
    timeout: float
    ignore: tuple[str, ...]
    ask_workers: bool
    tables: Mapping[str, Mapping[str, Any]]
    names: NameRules
    file: Path | None
    profile: str | None
    profiles: tuple[str, ...]  # all that the file has
    app_folder: Path | None
    manifest: Path | None
    fixtures: Path | None
    django_settings: str | None

    @property
    def has_url(self) -> bool:
        return bool(self.given_url or self.saved_url)

    @cached_property
    def url(self) -> str | None:
        """The store's URL. Only a command that asks for it needs its variables to be set."""
        if self.given_url or not self.saved_url:
            return self.given_url
        where = f"the profile {self.profile}" if self.profile else str(self.file)
        return expand_variables(self.saved_url, os.environ, where)

    def in_app_folder(self, name: str) -> Path:
        """Return the usual place of a file such as the manifest: in `folder`, or else here."""
        return (self.app_folder or Path()) / name

    def rules_for(self, name: str | None) -> Rules:
        """Return what the `[names]` tables say about a wire name."""
        return self.names.rules_for(name)

    @property
    def journal(self) -> Path:
        from platformdirs import user_state_path

        if self.named_journal:
            return self.named_journal
        # With no home folder, platformdirs raises an error or leaves a ~ in the path.
        with suppress(RuntimeError):
            if (folder := user_state_path("jobctl")).is_absolute():
                return folder / "journal.jsonl"
        raise UsageError(
            "This user has no home folder to keep the journal in. "
            "Name a file that lasts with --journal or JOBCTL_JOURNAL."
        )

    @property
    def password(self) -> str | None:
        return read_text(self.password_file).strip("\r\n") if self.password_file else None


def load_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str] = os.environ
) -> Settings:
    """Merge the flags, the environment and the settings file. A flag that was not given is None."""
    given = _given_values(flags, environment)
    settings_file = find_settings_file(given)
    file, saved = settings_file.path, settings_file.values(given["profile"])
    if given["url"] and "url" in saved and not _is_same_url(saved["url"], given["url"]):
        if flags.get("profile") and not flags.get("url"):
            raise UsageError(
                f"--profile {given['profile']} and JOBCTL_URL name different stores. "
                "Unset JOBCTL_URL, or choose with --url."
            )
        # That password is for the file's own server.
        saved.pop("password_file", None)

    def value(key: str) -> Any:
        return saved.get(key) if given.get(key) is None else given[key]

    def folder(key: str) -> Path:
        return file.parent if file and given.get(key) is None else Path.cwd()

    def path(key: str) -> Path | None:
        return folder(key) / expand_path(value(key)) if value(key) else None

    def texts(key: str) -> tuple[str, ...]:
        return tuple(
            filter(None, [value(key)] if isinstance(value(key), str) else value(key) or ())
        )

    timeout = duration(DEFAULT_TIMEOUT if value("timeout") is None else value("timeout"), "timeout")
    if not timeout:
        raise UsageError("timeout: give more than 0, such as 30s.")
    app_folder = path("folder")
    return Settings(
        given_url=given["url"],
        saved_url=saved.get("url"),
        url_folder=folder("url"),
        password_file=path("password_file"),
        system=choice(value("system"), SYSTEMS, "system") if value("system") else None,
        namespace=value("namespace"),
        registry=texts("registry"),
        has_registry=value("registry") is not None,
        registry_folder=app_folder if app_folder and not given["registry"] else folder("registry"),
        named_journal=path("journal"),
        timeout=timeout.total_seconds(),
        ignore=texts("ignore"),
        ask_workers=_SWITCH[choice(value("ask_workers") or False, _SWITCH, "ask_workers")],
        tables={name: saved.get(name, {}) for name in _TABLES},
        names=parse_names(saved.get("names", {})),
        file=file,
        profile=given["profile"],
        profiles=tuple(settings_file.profiles),
        app_folder=app_folder,
        manifest=path("manifest"),
        fixtures=path("fixtures"),
        django_settings=saved.get("django_settings"),
    )


def variable_for(key: str) -> str:
    """Return the name of a setting's environment variable."""
    return f"JOBCTL_{key.upper()}"


def _given_values(flags: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """Return each setting's flag, or else its environment variable, or else None."""
    given = {key: _from_environment(key, environment) for key in (*_VALUES, "config", "profile")}
    given |= {key: flags[key] for key in given if flags.get(key) not in (None, [], (), False)}
    for key in ("url", "config", "profile", "journal", "password_file"):
        # Another store, or another journal, must not silently take this one's place.
        if given[key] == "":
            raise UsageError(f"--{key.replace('_', '-')} is empty. Is a shell variable unset?")
    return given


def _from_environment(key: str, environment: Mapping[str, str]) -> Any:
    text = environment.get(variable_for(key), "").strip()
    if text and key == "registry":
        sources, decoder = registry_specs(text)
        return [*sources, decoder]
    return text or None


def _is_same_url(saved: str, given: str) -> bool:
    try:
        return expand_variables(saved, os.environ, "the settings file") == given
    except UsageError:
        return False


def find_settings_file(flags: Mapping[str, Any]) -> SettingsFile:
    """Read the file that --config or JOBCTL_CONFIG names, or else the nearest one."""
    file, table = _find_file(_given_values({"config": flags.get("config")}, os.environ)["config"])
    top_level = _checked(table, ("profiles",), str(file))
    profiles = {
        name: _checked(each, (), f"[profiles.{name}] of {file}")
        for name, each in top_level.pop("profiles", {}).items()
    }
    return SettingsFile(file, top_level, profiles)


def _find_file(named: str | None) -> tuple[Path | None, object]:
    """Return the named settings file, or else the nearest one, and its table."""
    if named:
        file = expand_path(named).absolute()
        if (table := _own_table(file)) is None:
            raise UsageError(f"{file} has no [tool.jobctl] table.")
        return file, table
    for folder in (Path.cwd(), *Path.cwd().parents):
        for file in (folder / "jobctl.toml", folder / "pyproject.toml"):
            if os.path.isfile(file) and (table := _own_table(file)) is not None:
                return file, table
    return None, {}


def _own_table(file: Path) -> object:
    """Return jobctl's table of a TOML file, or None if it has none."""
    try:
        document = tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from None
    if file.name == "pyproject.toml" or "tool" in document:
        tools = document.get("tool")
        return tools.get("jobctl") if isinstance(tools, dict) else None
    return document


def _checked(table: object, more_tables: tuple[str, ...], where: str) -> dict[str, Any]:
    """Return a settings table, or raise UsageError for an unknown key or a wrong type."""
    values = (*_VALUES, *_FILE_ONLY)
    settings = dict(known_keys(table, (*values, *_TABLES, "names", *more_tables), where))
    for key, value in settings.items():
        if key not in values:
            if not isinstance(value, dict):
                raise UsageError(f"'{key}' in {where} must be a table, written [{key}].")
        elif key not in ("timeout", "ask_workers"):
            texts = value if key in _LISTS and isinstance(value, list) else [value]
            if not all(isinstance(text, str) for text in texts):
                raise UsageError(f"'{key}' in {where} must be text in quotes.")
    return settings


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged
