"""How each of Procrastinate's connectors lets the guard write, unfelt by the application.

A write is never in the application's transaction. It borrows from a pool that makes callers wait
their turn. Elsewhere it has a connection of its own, for as long as it takes.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from jobctl.systems.procrastinate.home import libpq_settings

_CONNECT_TIMEOUT = {"connect_timeout": 5}
# After a failover, a connection that is kept must give up before its worker looks silent.
_PATIENCE = {**_CONNECT_TIMEOUT, "tcp_user_timeout": 10_000}


def _is_a(connector: Any, name: str) -> bool:
    # By name, since each connector's module imports a driver that may be absent.
    return any(kind.__name__ == name for kind in type(connector).__mro__)


def has_database(connector: Any) -> bool:
    """False for the connector that an application's own tests use."""
    return not _is_a(connector, "InMemoryConnector")


def is_django(connector: Any) -> bool:
    return _is_a(connector, "DjangoConnector")


def database_of(connector: Any) -> str | None:
    """Django's test runner points one connector at a test database, and then back."""
    if not is_django(connector):
        return None
    from django.db import connections

    return str(connections.settings[connector.alias]["NAME"])


def is_in_transaction(connector: Any) -> bool:
    return is_django(connector) and connector.connection.in_atomic_block


def set_apart(connector: Any) -> AbstractContextManager[Any]:
    """A synchronous connector for one write."""
    connector = connector.get_sync_connector()
    if is_django(connector):
        return _outside_djangos_pool(connector)
    if _is_a(connector, "Psycopg2Connector"):
        return _outside_psycopg2s_pool(connector)
    return nullcontext(connector)


@contextmanager
def _outside_djangos_pool(connector: Any) -> Iterator[Any]:
    """A request keeps its connection to the end, so it may hold the last one of the pool."""
    from django.db import connections

    usual = connections[connector.alias]
    options = {**_CONNECT_TIMEOUT, **usual.settings_dict["OPTIONS"]}
    options.pop("pool", None)
    own = type(usual)({**usual.settings_dict, "OPTIONS": options}, connector.alias)
    # For this thread alone. Handlers of `connection_created` then find it too.
    connections[connector.alias] = own
    try:
        yield connector
    finally:
        connections[connector.alias] = usual
        own.close()


@contextmanager
def _outside_psycopg2s_pool(connector: Any) -> Iterator[Any]:
    """That pool raises when it is empty, so a borrowed connection could fail a defer."""
    from psycopg2.pool import SimpleConnectionPool  # type: ignore[import-untyped]

    usual = connector.pool
    pool = SimpleConnectionPool(1, 1, *usual._args, **{**_CONNECT_TIMEOUT, **usual._kwargs})
    try:
        own = copy.copy(connector)
        own.open(pool)
        yield own
    finally:
        pool.closeall()


def connect_beside(connector: Any) -> Any:
    """A synchronous connection in autocommit, to the database of a worker's open connector."""
    if _is_a(connector, "AiopgConnector"):
        import psycopg2  # type: ignore[import-untyped]

        pool = connector.pool
        options = {**_PATIENCE, **pool._conn_kwargs, "cursor_factory": None}  # rows as tuples
        connection = psycopg2.connect(pool._dsn, **options)
        connection.autocommit = True
        return connection
    import psycopg

    settings: dict[str, Any] = {**_PATIENCE, **libpq_settings(connector)}
    # A pooler may hand each statement to another server connection.
    return psycopg.connect(autocommit=True, prepare_threshold=None, **settings)


def release_djangos_connections() -> None:
    """After the application's code has run in a thread that Django does not look after."""
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        db.close_old_connections()
