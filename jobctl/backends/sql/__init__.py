"""What the adapters on Postgres and SQLite share.

`Database` runs statements. `SqlStore` is a whole Store for jobs kept one to a row: an adapter
describes its table in a `Layout`, and writes the statements of its own requeue.
"""

from jobctl.backends.sql.catalog import Column, Table
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.layout import Layout, state_case, waiting_case
from jobctl.backends.sql.store import SqlStore
from jobctl.backends.sql.write_plan import WritePlan

__all__ = [
    "Column",
    "Database",
    "Layout",
    "SqlStore",
    "Table",
    "WritePlan",
    "state_case",
    "waiting_case",
]
