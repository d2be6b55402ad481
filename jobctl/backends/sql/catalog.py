"""The tables and columns of a database, looked up once for every adapter's detection."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

_POSTGRES_TABLES = """
    SELECT n.nspname, c.relname, c.relkind IN ('v', 'f')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'f') AND NOT c.relispartition AND c.relpersistence <> 't'
      AND n.nspname NOT IN ('pg_catalog', 'information_schema')
    ORDER BY 1, 2"""
_SQLITE_TABLES = """
    SELECT 'main', name, type = 'view' FROM sqlite_master WHERE type IN ('table', 'view')
    ORDER BY name"""

# By name, since a cast to regclass fails for a role that may not use the schema.
POSTGRES_OID = """(
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = :schema AND c.relname = :name)"""
# Postgres calls a view's column updatable although it shows a generated one, which takes no value.
_SHOWS_GENERATED = """EXISTS (
    SELECT 1 FROM pg_rewrite r
    JOIN pg_depend used ON (used.classid, used.objid) = ('pg_rewrite'::regclass, r.oid)
    JOIN pg_attribute source ON (source.attrelid, source.attnum) = (used.refobjid, used.refobjsubid)
    WHERE r.ev_class = a.attrelid AND r.ev_type = '1'
      AND source.attname = a.attname AND source.attgenerated <> '')"""
_POSTGRES_COLUMNS = f"""
    SELECT a.attname, base.typname, a.attnotnull, pg_get_expr(d.adbin, d.adrelid),
           a.attgenerated <> '',
           a.attgenerated = '' AND pg_column_is_updatable(a.attrelid, a.attnum, true)
               AND NOT {_SHOWS_GENERATED},
           ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = base.oid)
    FROM pg_attribute a
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_type base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
    WHERE a.attrelid = {POSTGRES_OID} AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum"""
_SQLITE_COLUMNS = """
    SELECT name, lower(type), "notnull", dflt_value, hidden > 0, hidden = 0, NULL
    FROM pragma_table_xinfo(:name, :schema)"""

_POSTGRES_REFERRERS = f"""
    SELECT n.nspname, c.relname, theirs.attname, ours.attname
    FROM pg_constraint k
    JOIN pg_class c ON c.oid = k.conrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (k.conrelid, k.conkey[1])
    JOIN pg_attribute ours ON (ours.attrelid, ours.attnum) = (k.confrelid, k.confkey[1])
    WHERE k.confrelid = {POSTGRES_OID}"""
_SQLITE_REFERRERS = """
    SELECT :schema, t.name, k."from",
           coalesce(k."to", (SELECT name FROM pragma_table_info(:name) WHERE pk = 1))
    FROM sqlite_master t, pragma_foreign_key_list(t.name) k
    WHERE t.type = 'table' AND k."table" = :name COLLATE NOCASE AND k.seq = 0"""


class QueryRunner(Protocol):
    """The part of a `Database` that the catalog reads through."""

    is_postgres: bool

    def rows(self, sql: str, /, **parameters: Any) -> list[tuple[Any, ...]]: ...

    def value(self, sql: str, /, **parameters: Any) -> Any: ...


def quote(name: str) -> str:
    """Return a quoted identifier, with its colons escaped so that they start no parameter."""
    return '"' + name.replace('"', '""').replace(":", r"\:") + '"'


def printable(sql: str) -> str:
    """Return part of a statement as the user would type it, without the escapes."""
    return sql.replace(r"\:", ":")


@dataclass(frozen=True)
class Column:
    """One column of a table, as the catalog describes it."""

    name: str
    type: str  # Postgres's own name (int8, timestamptz), or what a SQLite table declares
    required: bool
    default: str | None
    generated: bool
    writable: bool  # neither generated, nor computed by a view
    labels: tuple[str, ...]  # of an enum

    def __str__(self) -> str:
        """Return the column as SQL, for a statement that calls its table `j`."""
        return f"j.{quote(self.name)}"

    @property
    def is_integer(self) -> bool:
        return self.type in ("int2", "int4", "int8")


class Referrer(NamedTuple):
    """A foreign key: its table and column, and the column that it points at."""

    table: "Table"
    column: str
    refers_to: str


class Table:
    """A table or view. Its columns, privileges and foreign keys are read on first use."""

    def __init__(self, db: QueryRunner, schema: str, name: str, is_view: bool = False) -> None:
        self._db = db
        self.schema = schema
        self.name = name
        self.is_view = is_view

    def __str__(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"

    @cached_property
    def columns(self) -> dict[str, Column]:
        query = _POSTGRES_COLUMNS if self._db.is_postgres else _SQLITE_COLUMNS
        rows = self._db.rows(query, schema=self.schema, name=self.name)
        return {
            name: Column(name, kind, bool(needed), default, bool(made), bool(free), tuple(of or ()))
            for name, kind, needed, default, made, free, of in rows
        }

    @cached_property
    def is_readable(self) -> bool:
        query = f"SELECT has_table_privilege({POSTGRES_OID}, 'SELECT')"
        db = self._db
        return not db.is_postgres or bool(db.value(query, schema=self.schema, name=self.name))

    @cached_property
    def referrers(self) -> list[Referrer]:
        """The foreign keys that point at this table, each by its first column."""
        query = _POSTGRES_REFERRERS if self._db.is_postgres else _SQLITE_REFERRERS
        rows = self._db.rows(query, schema=self.schema, name=self.name)
        return [Referrer(Table(self._db, schema, name), *link) for schema, name, *link in rows]


def list_tables(db: QueryRunner) -> list[Table]:
    """Return every table and view of the database, apart from the system's own."""
    rows = db.rows(_POSTGRES_TABLES if db.is_postgres else _SQLITE_TABLES)
    return [Table(db, schema, name, bool(is_view)) for schema, name, is_view in rows]
