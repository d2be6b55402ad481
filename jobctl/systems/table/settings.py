"""The `[table]` settings, and the table that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from jobctl.backends.sql import Column, Table
from jobctl.common.option_values import duration, known_keys
from jobctl.errors import UsageError
from jobctl.model import State

REQUIRED = ("id", "wire_name", "payload", "state")
TIMES = ("enqueued_at", "due_at", "failed_at")
ROLES = (*REQUIRED, "version", "queue", "attempts", *TIMES, "error", "reason")
# How a worker claims a row. Applications mean many things by such names, so none is assumed.
CLAIMS = ("lock", "holder", "lease_until", "heartbeat_at", "started_at")

_STATE_KEYS = {"done" if state is State.FINISHED else state.value: state for state in State}


@dataclass(frozen=True)
class TableSettings:
    """What the user has said under `[table]`."""

    name: str
    is_default: bool  # the user has said nothing of a table
    columns: Mapping[str, str]  # only those that the user named
    states: Mapping[str, State]  # by stored value, as text, in the user's order
    declared: frozenset[State]  # the states that the user gave values for
    requeue: Mapping[str, Any]  # None is NULL
    silent_after: timedelta | None  # since a heartbeat

    def columns_of(self, table: Table) -> dict[str, Column]:
        """Return the columns that `table` has, by jobctl's names."""
        named = {role: find_column(table, name) for role, name in self.columns.items()}
        usual = {role: find_column(table, role) for role in ROLES if role not in named}
        free = {role: column for role, column in usual.items() if column not in named.values()}
        return {role: column for role, column in (named | free).items() if column}

    def missing_from(self, table: Table) -> list[str]:
        """Return the names of the required or mapped columns that `table` lacks."""
        found = self.columns_of(table)
        needed = dict.fromkeys((*REQUIRED, *self.columns))
        return [self.columns.get(role, role) for role in needed if role not in found]

    def missing_columns_error(self, table: Table) -> UsageError:
        """Return the error for a table that lacks columns, with the ways to supply them."""
        missing = self.missing_from(table)
        message = (
            f"The table '{table.name}' has no column {', '.join(missing)}. "
            f"Map jobctl's names under [table.columns] to these: {', '.join(table.columns)}."
        )
        if self.columns.get("state", "state") in missing:
            message += (
                " If no column holds the state, as in Graphile Worker, make a view that computes "
                'it. See "A table with no state column" in docs/systems/table.md.'
            )
        return UsageError(message)


def find_column(table: Table, name: str) -> Column | None:
    """Return the column of this name, in any letter case if none matches exactly."""
    alike = (column for column in table.columns.values() if column.name.lower() == name.lower())
    return table.columns.get(name) or next(alike, None)


def read_settings(table: Mapping[str, Any]) -> TableSettings:
    """Check and parse the `[table]` settings."""
    known_keys(table, ("name", "columns", "states", "requeue", "silent_after"), "[table]")
    columns = known_keys(table.get("columns", {}), (*ROLES, *CLAIMS), "[table.columns]")
    name = table.get("name", "jobs")
    for key, value in {"name": name, **columns}.items():
        if not isinstance(value, str) or not value:
            raise UsageError(f"'{key}' under [table] must be a name, in quotes.")
    if ("heartbeat_at" in columns) != ("silent_after" in table):
        raise UsageError(
            "heartbeat_at under [table.columns] and silent_after under [table] go together. "
            'Set both, as in silent_after = "2m".'
        )
    span = table.get("silent_after")
    states = _states(table.get("states", {}))
    return TableSettings(
        name,
        not table,
        columns,
        states,
        declared=frozenset(_STATE_KEYS[key] for key in table.get("states", {})),
        requeue=_constants(table.get("requeue", {})),
        silent_after=None if span is None else duration(span, "silent_after under [table]"),
    )


def _constants(table: object) -> dict[str, Any]:
    """Parse `[table.requeue]`: the values that a requeue gives to other columns."""
    if isinstance(table, Mapping):
        # TOML has no null.
        found = {name: None if value == {"null": True} else value for name, value in table.items()}
        if not any(isinstance(value, Mapping | list) for value in found.values()):
            return found
    raise UsageError(
        "[table.requeue] takes columns with plain values or NULL, such as "
        'locked_by = "" or locked_at = { null = true }.'
    )


def _states(table: object) -> dict[str, State]:
    """Parse `[table.states]` as the state of each stored value, and add the defaults."""
    given = known_keys(table, _STATE_KEYS, "[table.states]")
    states: dict[str, State] = {}
    for key, values in given.items():
        listed = values if isinstance(values, list) else [values]
        for value in listed:
            if not isinstance(value, str | int):
                raise UsageError(f"'{key}' in [table.states] takes a list of words or integers.")
            text = str(value).lower() if isinstance(value, bool) else str(value)
            if states.setdefault(text, _STATE_KEYS[key]) is not _STATE_KEYS[key]:
                raise UsageError(f"[table.states] gives '{text}' two meanings. Keep one.")
    for key, state in _STATE_KEYS.items():
        if key not in given:
            states.setdefault(key, state)
    return states
