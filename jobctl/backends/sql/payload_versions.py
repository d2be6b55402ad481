"""A job's version in SQL, as `formats.payload.version_of` would read it.

A stamp is the text of the version: digits, or anything else where it cannot be read.
"""

import re
from functools import lru_cache

from jobctl.backends.sql.catalog import Column
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.layout import Layout
from jobctl.formats.payload import MAX_BYTES, MAX_DEPTH, VERSION_KEY, as_version

_TOO_DEEP = f"""'strict $.**{{{MAX_DEPTH}}} ? (@.type() == "object" || @.type() == "array")'"""


@lru_cache(maxsize=1024)
def read_stamp(stamp: str) -> int | None:
    """Return the version that a stamp gives, or None if it is not a version."""
    return as_version(int(stamp)) if re.fullmatch("[0-9]{1,10}", stamp) else None


def body_sql(db: Database, payload: Column) -> str:
    """Return SQL for the stored payload. A null one is a job with no arguments."""
    if not db.is_postgres:
        return f"CAST(coalesce({payload}, '{{}}') AS blob)"
    stored = payload if payload.type == "bytea" else f"CAST({payload} AS text)"
    return f"coalesce({stored}, '{{}}')"


def stamp_sql(db: Database, layout: Layout, *, parse: bool) -> str:
    """SQL for the stamp. It is null where the payload would have to be parsed, unless `parse`.

    Postgres cannot try a parse: with `parse`, text that is not JSON raises BadValue.
    """
    if layout.stamp:
        return layout.stamp
    payload = layout.payload
    if db.is_postgres and payload.type == "jsonb":
        # Already parsed, so its version can be read whatever its size or depth.
        inner = f"coalesce(({payload} -> '{VERSION_KEY}')::text, '1')"
    elif not parse:
        inner = "NULL"
    elif db.is_postgres:
        inner = _stamp_in_text_sql(payload)
    else:
        inner = f"jobctl_stamp({body_sql(db, payload)})"
    if (own := layout.version) is None:
        return inner
    text = f"CAST({own} AS text)"
    return f"CASE WHEN {own} IS NULL THEN {inner} WHEN {text} = '0' THEN '1' ELSE {text} END"


def _stamp_in_text_sql(payload: Column) -> str:
    """Return SQL for the stamp of a text or bytea payload, within the parser's limits."""
    is_bytes = payload.type == "bytea"
    text = f"convert_from({payload}, 'UTF8')" if is_bytes else f"{payload}::text"
    size = f"octet_length({payload if is_bytes else text})"
    brackets = f"{size} - octet_length(replace(replace({text}, '[', ''), '{{', ''))"
    return f"""CASE
        WHEN {size} > {2 * MAX_DEPTH} AND ({size} > {MAX_BYTES}
            OR {brackets} > {MAX_DEPTH} AND {text}::jsonb @? {_TOO_DEEP})
        THEN 'null' ELSE coalesce(({text}::json -> '{VERSION_KEY}')::text, '1') END"""
