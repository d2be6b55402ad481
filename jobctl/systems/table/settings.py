"""The `[table]` settings, and the table that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jobctl.backends.sql import Column, Table
from jobctl.errors import UsageError
from jobctl.model import State
from jobctl.values import known_keys

REQUIRED = ("id", "wire_name", "payload", "state")
TIMES = ("enqueued_at", "due_at", "failed_at")
ROLES = (*REQUIRED, "version", "queue", "attempts", *TIMES, "error", "reason")

_STATE_KEYS = {"done" if state is State.FINISHED else state.value: state for state in State}


@dataclass(frozen=True)
class Settings:
    name: str
    is_default: bool  # the user has said nothing of a table
    columns: Mapping[str, str]  # only those that the user named
    states: Mapping[str, State]  # by stored value, as text, in the user's order
    requeue: Mapping[str, Any]

    def columns_of(self, table: Table) -> dict[str, Column]:
        """The columns that `table` has, by jobctl's names."""
        named = {role: find_column(table, name) for role, name in self.columns.items()}
        usual = {role: find_column(table, role) for role in ROLES if role not in named}
        free = {role: column for role, column in usual.items() if column not in named.values()}
        return {role: column for role, column in (named | free).items() if column}

    def missing_from(self, table: Table) -> list[str]:
        found = self.columns_of(table)
        needed = dict.fromkeys((*REQUIRED, *self.columns))
        return [self.columns.get(role, role) for role in needed if role not in found]


def find_column(table: Table, name: str) -> Column | None:
    alike = (column for column in table.columns.values() if column.name.lower() == name.lower())
    return table.columns.get(name) or next(alike, None)


def read_settings(table: Mapping[str, Any]) -> Settings:
    known_keys(table, ("name", "columns", "states", "requeue"), "[table]")
    columns = known_keys(table.get("columns", {}), ROLES, "[table.columns]")
    name = table.get("name", "jobs")
    for key, value in {"name": name, **columns}.items():
        if not isinstance(value, str) or not value:
            raise UsageError(f"'{key}' under [table] must be a name, in quotes.")
    constants = table.get("requeue", {})
    if not isinstance(constants, Mapping) or any(
        isinstance(value, Mapping | list) for value in constants.values()
    ):
        raise UsageError('[table.requeue] takes columns with plain values, such as locked_by = "".')
    return Settings(name, not table, columns, _states(table.get("states", {})), constants)


def _states(table: object) -> dict[str, State]:
    given = known_keys(table, _STATE_KEYS, "[table.states]")
    states: dict[str, State] = {}
    for key, values in given.items():
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, str | int):
                raise UsageError(f"'{key}' in [table.states] takes a list of words or integers.")
            text = str(value).lower() if isinstance(value, bool) else str(value)
            if states.setdefault(text, _STATE_KEYS[key]) is not _STATE_KEYS[key]:
                raise UsageError(f"[table.states] gives '{text}' two meanings. Keep one.")
    for key, state in _STATE_KEYS.items():
        if key not in given:
            states.setdefault(key, state)
    return states
