"""BackWave. Its namespace is the schema on Postgres, and the table prefix on SQLite."""

from jobctl.stores.backends.sql import Database
from jobctl.stores.backwave.schema import Schema, find_table
from jobctl.stores.backwave.store import BackWaveStore
from jobctl.stores.base import Options, Store
from jobctl.values import duration, known_keys

_SIGNATURE = {"wire_name", "terminal_cause", "parents_remaining"}
_VERSIONS = "schema_version"


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    if db.is_postgres:
        names = [table.schema for table in db.tables_named(_VERSIONS, namespace)]
    else:
        suffix = f"_{_VERSIONS}"
        names = [t.name.removesuffix(suffix) for t in db.tables if t.name.endswith(suffix)]
        names = [name for name in names if not namespace or name.lower() == namespace.lower()]
    # Many tools keep a table called schema_version.
    jobs = {name: find_table(db, name, "jobs") for name in names}
    return [name for name, table in jobs.items() if table and table.columns.keys() >= _SIGNATURE]


def attach(db: Database, namespace: str, options: Options) -> Store:
    given = known_keys(options.table, ("retention",), "[backwave]").get("retention")
    retention = None if given is None else duration(given, "retention under [backwave]")
    return BackWaveStore(db, Schema(db, namespace), retention)
