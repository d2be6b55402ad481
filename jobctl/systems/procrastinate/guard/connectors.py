"""How each of Procrastinate's connectors lets the guard write without disturbing the application.

A write is never in the application's transaction. It borrows from a pool that makes callers wait
their turn. Elsewhere it has a connection of its own, for as long as it takes.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from jobctl.systems.procrastinate.connection_settings import libpq_settings

_CONNECT_TIMEOUT = {"connect_timeout": 5}
# After a failover, a connection that is kept must give up before its worker looks silent.
_PATIENCE = {**_CONNECT_TIMEOUT, "tcp_user_timeout": 10_000}


def is_a(connector: Any, name: str) -> bool:
    """Test a connector's class by name, since its module imports a driver that may be absent."""
    return any(kind.__name__ == name for kind in type(connector).__mro__)


def has_database(connector: Any) -> bool:
    """Return False for the connector that an application's own tests use."""
    return not is_a(connector, "InMemoryConnector")


def is_django(connector: Any) -> bool:
    return is_a(connector, "DjangoConnector")


def database_of(connector: Any) -> str | None:
    """Return the name of Django's database, which its test runner changes, or else None."""
    if not is_django(connector):
        return None
    from django.db import connections

    return str(connections.settings[connector.alias]["NAME"])


def is_in_transaction(connector: Any) -> bool:
    return is_django(connector) and connector.connection.in_atomic_block


def for_one_write(connector: Any) -> AbstractContextManager[Any]:
    """Return a synchronous connector that is outside the application's transaction."""
    connector = connector.get_sync_connector()
    if is_django(connector):
        return _outside_djangos_pool(connector)
    if is_a(connector, "Psycopg2Connector"):
        return _outside_psycopg2s_pool(connector)
    return nullcontext(connector)


@contextmanager
def _outside_djangos_pool(connector: Any) -> Iterator[Any]:
    """Give the connector a new connection, since a request may hold the pool's last one."""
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
    """Copy the connector onto a new connection, since its pool fails a defer when it is empty."""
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
    """Open a synchronous connection in autocommit, to the database of a worker's open connector."""
    if is_a(connector, "AiopgConnector"):
        import psycopg2  # type: ignore[import-untyped]

        pool = connector.pool
        options = {**_PATIENCE, **pool._conn_kwargs, "cursor_factory": None}  # rows as tuples
        connection = psycopg2.connect(pool._dsn, **options)
        connection.autocommit = True
        return connection
    import psycopg

    settings: dict[str, Any] = {**_PATIENCE, **libpq_settings(connector)}
    # A pooler may hand each statement to another server connection.
    return psycopg.connect(
        autocommit=True, prepare_threshold=None, cursor_factory=psycopg.ClientCursor, **settings
    )


def run_script(connection: Any, script: str, arguments: dict[str, Any]) -> list[Any]:
    """Run statements on such a connection in one round trip, and return the last one's rows."""
    with connection.cursor() as cursor:
        cursor.execute(script, arguments)
        # psycopg starts at the first result, and psycopg2 keeps only the last.
        while hasattr(cursor, "pgresult") and cursor.nextset():
            pass
        return list(cursor.fetchall()) if cursor.description else []


def sqlstate_of(error: BaseException | None) -> str:
    """Return Postgres's code for an error of psycopg or psycopg2, or an empty string."""
    return str(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "")


def release_djangos_connections() -> None:
    """Close the connections that the application's code opened in a thread of the guard's."""
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        db.close_old_connections()
