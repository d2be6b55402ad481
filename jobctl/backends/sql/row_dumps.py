"""Whole rows as plain JSON values, and back, with nothing rounded or re-encoded.

From Postgres a value is its text form, but for integers and booleans. From SQLite it is itself,
or `{type: base64}` where JSON has no way to say it.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from jobctl.backends.sql.catalog import Column, Table, printable, quote
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.driver_errors import damaged_record
from jobctl.errors import UsageError

Values = dict[str, Any]


def dump_rows(
    db: Database, table: Table, owner: str, where: str, **parameters: Any
) -> list[tuple[str, Values]]:
    """Return each row of `table` (as `j`) that meets `where`, after its value of `owner`."""
    columns = [column for column in table.columns.values() if not column.generated]
    selected = ", ".join(_lossless_sql(db, column) for column in columns)
    with db.reading():
        db.set_local(
            DateStyle="ISO", IntervalStyle="iso_8601", extra_float_digits="3", bytea_output="hex"
        )
        rows = db.rows(f"SELECT {owner}, {selected} FROM {table} j WHERE {where}", **parameters)
    names = [column.name for column in columns]
    return [
        (key, dict(zip(names, values if db.is_postgres else _from_sqlite(values), strict=True)))
        for key, *values in rows
    ]


def _lossless_sql(db: Database, column: Column) -> str:
    """Return SQL that reads a column exactly. On SQLite it gives the type, then the value."""
    if not db.is_postgres:
        kind = f"typeof({column})"
        return f"{kind}, iif({kind} = 'text', CAST({column} AS blob), {column})"
    return str(column) if column.is_integer or column.type == "bool" else f"{column}::text"


def _from_sqlite(pairs: Sequence[Any]) -> list[Any]:
    """Convert SQLite's alternating types and values to JSON values."""
    return [
        _as_json_value(kind, value) for kind, value in zip(pairs[::2], pairs[1::2], strict=True)
    ]


def _as_json_value(kind: str, value: Any) -> Any:
    if kind == "real" and math.isinf(value):
        value = b"9e999" if value > 0 else b"-9e999"
    if not isinstance(value, bytes):
        return value
    if kind == "text" and value.decode(errors="ignore").encode() == value:
        return value.decode()
    return {kind: base64.b64encode(value).decode()}


def insert_rows(db: Database, table: Table, rows: Sequence[Values]) -> None:
    """Insert dumped rows, in the open transaction."""
    computed = {name for name, column in table.columns.items() if not column.writable}
    rows = [{name: row[name] for name in row if name not in computed} for row in rows]
    for shape, alike in groupby(rows, _shape):
        if unknown := [name for name, _ in shape if name not in table.columns]:
            raise UsageError(
                f"The archive has the column '{unknown[0]}', which {printable(str(table))} lacks. "
                "Restore it to the store that it came from."
            )
        names = ", ".join(quote(name) for name, _ in shape)
        marks = ", ".join(_placeholders(shape))
        db.run_many(
            f"INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({marks})"
            if db.is_postgres
            # A table may ask that a conflict replace the other row.
            else f"INSERT OR ABORT INTO {table} ({names}) VALUES ({marks})",
            list(map(_parameters, alike)),
        )


def update_rows(db: Database, table: Table, key: Column, rows: Sequence[Values]) -> None:
    """Give dumped rows' values to the rows that have their `key`, in the open transaction."""
    for shape, alike in groupby(rows, _shape):
        marks = dict(zip((name for name, _ in shape), _placeholders(shape), strict=True))
        where = f"{quote(key.name)} = {marks.pop(key.name)}"
        changes = ", ".join(f"{quote(name)} = {mark}" for name, mark in marks.items())
        update = "UPDATE" if db.is_postgres else "UPDATE OR ABORT"
        db.run_many(f"{update} {table} SET {changes} WHERE {where}", list(map(_parameters, alike)))


def _placeholders(shape: Sequence[tuple[str, str | None]]) -> list[str]:
    return [f"CAST(:c{n} AS {kind})" if kind else f":c{n}" for n, (_, kind) in enumerate(shape)]


def _parameters(row: Values) -> Values:
    return {f"c{n}": _stored(value) for n, value in enumerate(row.values())}


def _shape(row: Values) -> list[tuple[str, str | None]]:
    """Return a row's column names, each with the type that its value must be cast to, if any."""
    return [
        (name, next((kind for kind in ("text", "real") if kind in value), None))
        if isinstance(value, Mapping)
        else (name, None)
        for name, value in row.items()
    ]


def _stored(value: Any) -> Any:
    """Convert a dumped value to the parameter that stores it."""
    if not isinstance(value, Mapping | list):
        return value
    try:
        [encoded] = dict(value).values()
        return base64.b64decode(encoded, validate=True)
    except (ValueError, TypeError):
        raise damaged_record() from None
