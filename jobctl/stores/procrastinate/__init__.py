"""Procrastinate, on Postgres. Its namespace is the schema that holds its tables."""

from jobctl.stores.backends.sql import Database
from jobctl.stores.base import Options, Store
from jobctl.stores.procrastinate.schema import JOBS, Schema
from jobctl.stores.procrastinate.store import ProcrastinateStore
from jobctl.values import known_keys


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return [table.schema for table in db.tables_named(JOBS, namespace)]


def attach(db: Database, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[procrastinate]")
    return ProcrastinateStore(db, Schema(db, namespace))
