"""The time columns of an application's table, which come in every form."""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache

from jobctl.backends.sql import Column, Database, Table
from jobctl.backends.sql.times import SECONDS_BELOW, unix_seconds, written_like
from jobctl.errors import UsageError
from jobctl.systems.table.settings import TIMES

_NUMBERS = ("int4", "int8", "numeric", "float4", "float8")
_TEXTS = ("text", "varchar", "bpchar")
_LOCAL_NOW = re.compile(r"(now|\w+_timestamp)\(\)|(CURRENT_|LOCAL)TIMESTAMP(\(\d\))?")
# Postgres cannot try a conversion, so this admits only what it will take.
_DAY = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)|20([02468][048]|[13579][26])-02-29"
)
_ISO = f"^({_DAY})([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{{1,9}})?)?)?"
_DIGITS = "^[0-9]{1,20}([.][0-9]{1,20})?$"
_ZONE = " ?(Z|UTC|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?)"


class TimeColumns:
    """Reads and writes a table's times, whether they are timestamps, numbers or text."""

    def __init__(self, db: Database, table: Table, columns: Mapping[str, Column]) -> None:
        self._db = db
        self._table = table
        self._columns = columns
        # A time with no zone is UTC, unless the table shows that the server fills it in.
        is_local = any(
            column.type == "timestamp" and _LOCAL_NOW.fullmatch(column.default or "")
            for column in table.columns.values()
        )
        self._zone = "current_setting('TimeZone')" if is_local else "'UTC'"
        self._sample: object = None
        self.stored_time = lru_cache(1)(self._stored_time)

    def instant(self, role: str) -> str:
        """Return SQL for a column as an instant. It is null where the value is not a time."""
        return self.instant_of(self._columns.get(role), role)

    def can_read(self, column: Column) -> bool:
        """Return whether a column's type is one that may hold a time."""
        types = ("timestamptz", "timestamp", "date", *_NUMBERS, *_TEXTS)
        return not self._db.is_postgres or column.type in types

    def instant_of(self, column: Column | None, role: str) -> str:
        """Return SQL for any column as an instant. `role` is the setting that an error names."""
        if not self._db.is_postgres:
            return f"jobctl_instant({_safe_for_python(column)})" if column else "NULL"
        if column is None:
            return "CAST(NULL AS timestamptz)"
        if column.type == "timestamptz":
            return str(column)
        if column.type in ("timestamp", "date"):
            return f"({column}::timestamp AT TIME ZONE {self._zone})"
        if column.type in _NUMBERS:
            return _from_number(str(column))
        if column.type in _TEXTS:
            matches = f"WHEN {column} ~ "
            literal = self._db.literal
            return f"""CASE
                {matches}{literal(_ISO + "$")} THEN {column}::timestamp AT TIME ZONE 'UTC'
                {matches}{literal(_ISO + _ZONE + "$")} THEN {column}::timestamptz
                {matches}'{_DIGITS}' THEN {_from_number(f"{column}::numeric")} END"""
        raise UsageError(
            f"The column '{column.name}' is a {column.type}, which is not a time. "
            f"Set {role} under [table.columns] to a column that holds one."
        )

    def _stored_time(self, at: datetime) -> object:
        """Return a time as the `due_at` column stores it."""
        column, db = self._columns["due_at"], self._db
        if db.is_postgres and column.type == "timestamptz":
            return at.isoformat()
        if db.is_postgres and column.type not in (*_NUMBERS, *_TEXTS):
            local = f"CAST(:at AS timestamptz) AT TIME ZONE {self._zone}"
            return db.value(f"SELECT to_json({local}) #>> '{{}}'", at=at.isoformat())
        if self._sample is None:
            self._sample = self._find_sample(column)
        stored = written_like(self._sample, at)
        return str(stored) if db.is_postgres else stored

    def _find_sample(self, due: Column) -> object:
        """Return a stored time to imitate, from this column or another of the same type."""
        times = (self._columns[role] for role in TIMES if role in self._columns)
        for column in (due, *(each for each in times if each.type == due.type)):
            value = f"{column}::text" if self._db.is_postgres else column
            filled = f"CAST({column} AS text) NOT IN ('', '0', '0.0')"
            query = f"SELECT {value} FROM {self._table} j WHERE {filled} LIMIT 20"
            for (sample,) in self._db.rows(query):
                if unix_seconds(sample):
                    return sample
        return 1 if re.search("int|real|float|double|numeric", due.type) else ""


def _from_number(number: str) -> str:
    """Return SQL that converts Unix time in any unit to an instant."""
    units = " ".join(
        f"WHEN {number} < {SECONDS_BELOW * unit} THEN {number} / {unit}.0"
        for unit in (1, 10**3, 10**6, 10**9)
    )
    return f"to_timestamp(CASE WHEN {number} < 0 THEN 0 {units} END)"


def _safe_for_python(column: Column) -> str:
    """Return SQL that passes a SQLite column to a Python function, with text as bytes."""
    # sqlite3 fails a whole statement if it cannot decode a function's argument.
    return f"iif(typeof({column}) = 'text', CAST({column} AS blob), {column})"
