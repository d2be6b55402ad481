"""An application's own jobs table, on Postgres or SQLite.

Its namespace is the Postgres schema. On SQLite it is `main`, or the prefix in `PREFIX_jobs`.
"""

from jobctl.errors import UsageError
from jobctl.stores.backends.sql import Database, Table
from jobctl.stores.base import Options, Store
from jobctl.stores.table.settings import Settings, read_settings
from jobctl.stores.table.store import TableStore


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    settings = read_settings(options.table)
    tables = _candidates(db, namespace, settings)
    found = [space for space, table in tables.items() if not settings.missing_from(table)]
    if tables and not found and not settings.is_default:
        table = next(iter(tables.values()))
        raise UsageError(
            f"The table '{table.name}' has no column {', '.join(settings.missing_from(table))}. "
            f"Map jobctl's names under [table.columns] to these: {', '.join(table.columns)}."
        )
    return found


def attach(db: Database, namespace: str, options: Options) -> Store:
    settings = read_settings(options.table)
    return TableStore(db, namespace, _candidates(db, namespace, settings)[namespace], settings)


def _candidates(db: Database, namespace: str | None, settings: Settings) -> dict[str, Table]:
    name = settings.name
    if "." in name and not db.tables_named(name, None):
        schema, _, name = name.partition(".")
        namespace = schema if namespace is None else namespace
    if db.is_postgres:
        tables = db.tables_named(name, namespace) or db.tables_named(name.lower(), namespace)
        return {table.schema: table for table in tables}
    name = name.lower()
    by_prefix = {
        table.name[: -len(name)].removesuffix("_") or "main": table
        for table in db.tables
        if table.name.lower() == name or table.name.lower().endswith(f"_{name}")
    }
    # A table that the user has described is that very table, and not a look-alike.
    wanted = namespace or (None if settings.is_default else "main")
    return {
        prefix: table
        for prefix, table in by_prefix.items()
        if wanted is None or prefix.lower() == wanted.lower()
    }
