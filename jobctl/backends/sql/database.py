"""One Postgres or SQLite database: short transactions, a time limit, and jobctl's errors."""

# SQLAlchemy 1.4 lacks names that the annotations use.
from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import sqlalchemy
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from jobctl.backends.address import Address
from jobctl.backends.sql import driver_errors
from jobctl.backends.sql.catalog import Table, list_tables
from jobctl.backends.sql.timeout_watchdog import Watchdog
from jobctl.errors import JobctlError

Row = tuple[Any, ...]

_OLDEST_SQLALCHEMY = (2, 0, 10)


def require_sqlalchemy(engine: str) -> None:
    """Refuse a SQLAlchemy that is too old. jobctl installs beside one, for the sake of Redis."""
    if tuple(map(int, re.findall(r"\d+", sqlalchemy.__version__)[:3])) >= _OLDEST_SQLALCHEMY:
        return
    oldest = ".".join(map(str, _OLDEST_SQLALCHEMY))
    name, driver = "SQLite", ""
    if engine == "postgres":
        name, driver = "Postgres", " --with 'psycopg[binary]'"
    raise JobctlError(
        f"A queue in {name} needs SQLAlchemy {oldest} or later, and this is "
        f"{sqlalchemy.__version__}. Add it for one command: "
        f"uv run --no-sync --with 'sqlalchemy>={oldest}'{driver} python -m jobctl ..."
    )


class Server(NamedTuple):
    """The server's version, and whether it takes writes."""

    version: str
    is_standby: bool = False
    is_read_only: bool = False


class Database:
    """A connection that runs SQL text with `:name` parameters.

    Outside a transaction, each statement gets its own.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        require_sqlalchemy(address.engine)
        self.address = address
        self.timeout = timeout
        self.is_postgres = address.engine == "postgres"
        # The present as an instant (see `times`), the same throughout a statement.
        self.now_sql = "now()" if self.is_postgres else "jobctl_now()"
        self._driver = import_module(f"{__package__}.{address.engine}")
        self._lock = threading.RLock()
        self._connections: dict[bool, sqlalchemy.Connection] = {}
        self._open: sqlalchemy.Connection | None = None
        self._native: Any = None
        self._has_logged_in = False
        self._watchdog = Watchdog(self._interrupt)

    def close(self) -> None:
        with self._lock:
            self._watchdog.stop()
            while self._connections:
                with suppress(SQLAlchemyError, self._driver.Error):
                    self._connections.popitem()[1].invalidate()

    @cached_property
    def tables(self) -> list[Table]:
        return list_tables(self)

    def table(self, schema: str, name: str) -> Table | None:
        return next((t for t in self.tables if t.name == name and t.schema == schema), None)

    def tables_named(self, name: str, schema: str | None) -> list[Table]:
        """Return the tables of this name in any schema, or in the given one.

        The schema is matched as typed, or else in lower case, as Postgres folds it.
        """
        tables = [table for table in self.tables if table.name == name]
        if schema is None:
            return tables
        exact = [table for table in tables if table.schema == schema]
        return exact or [table for table in tables if table.schema == schema.lower()]

    @cached_property
    def server(self) -> Server:
        if not self.is_postgres:
            return Server(self.value("SELECT sqlite_version()"))
        [row] = self.rows(
            "SELECT split_part(current_setting('server_version'), ' ', 1), pg_is_in_recovery(),"
            " current_setting('default_transaction_read_only') = 'on'"
        )
        return Server(*row)

    @property
    def refuses_writes(self) -> str | None:
        """Why this server or role cannot change jobs, or None if it can."""
        if self.server.is_standby:
            return "This server is a read-only replica. To change jobs, connect to the primary."
        if self.server.is_read_only:
            return "This role or database is read-only. To change jobs, use a role that may write."
        return None

    def now(self) -> datetime:
        seconds = self.value(f"SELECT {self.unix('now()')}") if self.is_postgres else time.time()
        return datetime.fromtimestamp(seconds, UTC)

    def unix(self, instant: str) -> str:
        """Return SQL for an instant in Unix seconds, which `times.from_unix` reads."""
        return (
            f"date_part('epoch', CAST({instant} AS timestamptz))" if self.is_postgres else instant
        )

    def instant(self, at: datetime) -> str:
        """Return a time as a SQL instant."""
        return f"to_timestamp({at.timestamp()})" if self.is_postgres else str(at.timestamp())

    def literal(self, text: str) -> str:
        """Return `text` as a SQL string literal, with its colons escaped for SQLAlchemy."""
        escaped = text.replace("'", "''")
        if self.is_postgres and "\\" in text:
            escaped = escaped.replace("\\", "\\\\")
            return f"E'{escaped}'".replace(":", r"\:")
        return f"'{escaped}'".replace(":", r"\:")

    def matches(self, text: str, pattern: str) -> str:
        """Return SQL that searches `text` for a regular expression that both dialects read."""
        if self.is_postgres:
            return f"{text} ~ {self.literal(pattern)}"
        return f"jobctl_matches({self.literal(pattern)}, CAST({text} AS blob))"

    def among(self, expression: str, parameter: str) -> str:
        """Return SQL that tests whether `expression` is in the list that a parameter holds."""
        if self.is_postgres:
            return f"{expression} = ANY(:{parameter})"
        return f"{expression} IN :{parameter}"

    def rows(self, sql: str, /, **parameters: Any) -> list[Row]:
        """Run a statement, and return all its rows."""
        statement = sqlalchemy.text(sql)
        if not self.is_postgres:
            lists = (name for name, value in parameters.items() if isinstance(value, list))
            statement = statement.bindparams(
                *(sqlalchemy.bindparam(name, expanding=True) for name in lists)
            )
        with (
            self.reading() as link,
            self._time_limited(),
            link.execute(statement, parameters) as result,
        ):
            # The driver's own tuples: wrapping each costs more than fetching it.
            return list(result.cursor.fetchall()) if result.returns_rows else []

    def value(self, sql: str, /, **parameters: Any) -> Any:
        """Run a statement, and return the first column of its first row, or None."""
        rows = self.rows(sql, **parameters)
        return rows[0][0] if rows else None

    def distinct(self, table: Table, expression: str) -> list[Any]:
        """Return the values of an indexed column of `j`, with one look-up in its index for each.

        DISTINCT would read every row.
        """
        first = f"SELECT min({expression}) FROM {table} j"
        rows = self.rows(
            f"""WITH RECURSIVE found (value) AS (
                    {first} UNION ALL
                    SELECT ({first} WHERE {expression} > found.value) FROM found
                    WHERE value IS NOT NULL)
                SELECT value FROM found WHERE value IS NOT NULL"""
        )
        return [value for (value,) in rows]

    def run_many(self, sql: str, parameters: Sequence[Mapping[str, Any]]) -> None:
        """Run a statement once for each set of parameters."""
        with self.reading() as connection, self._time_limited():
            connection.execute(sqlalchemy.text(sql), parameters).close()

    def set_local(self, **settings: str) -> None:
        """Change Postgres settings until the open transaction ends."""
        if self.is_postgres:
            calls = (f"set_config('{name}', :{name}, true)" for name in settings)
            self.rows(f"SELECT {', '.join(calls)}", **settings)

    def group_by_hashing(self) -> None:
        """Keep Postgres from sorting rows to group them, until the open transaction ends.

        Its planner expects as many versions as payloads. It would sort the whole table, or read it
        in the order of an index on names, which is ten times as slow as a scan.
        """
        if self.is_postgres:
            # Through pg_settings, since the second is new in Postgres 13.
            self.rows(
                "SELECT set_config(name, 'off', true) FROM pg_settings"
                " WHERE name IN ('enable_sort', 'enable_incremental_sort')"
            )

    def reading(self) -> AbstractContextManager[sqlalchemy.Connection]:
        """Open a read-only snapshot, or join the transaction that is already open."""
        return self._transaction(write=False)

    @contextmanager
    def writing(self, schema: str) -> Iterator[None]:
        """Open a transaction with `schema` first in the search path, as triggers often expect."""
        with self._transaction(write=True):
            if self.is_postgres:
                path = "concat_ws(', ', quote_ident(:schema), current_setting('search_path'))"
                self.rows(f"SELECT set_config('search_path', {path}, true)", schema=schema)
            yield

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[sqlalchemy.Connection]:
        """Begin a transaction unless one is open, and commit it if the block succeeds."""
        with self._lock:
            if self._open is not None:
                yield self._open
                return
            try:
                with self._time_limited():
                    self._open = connection = self._connection(write)
                    connection.exec_driver_sql(self._driver.begin(self.timeout, write=write))
                yield connection
                with self._time_limited():
                    connection.exec_driver_sql("COMMIT")
            except (driver_errors.Violation, driver_errors.BadValue):
                with self._time_limited():
                    self._native.rollback()
                raise
            except BaseException:
                # Whatever state the connection is in, the next transaction starts on a new one.
                self.close()
                raise
            finally:
                self._open = None

    def _connection(self, write: bool) -> sqlalchemy.Connection:
        """Return the connection for reading or for writing, and open it on first use."""
        # A SQLite file is opened for writing only once there is something to write.
        write = write and not self.is_postgres
        if write not in self._connections:

            def connect() -> Any:
                self._native = self._driver.connect(self.address, self.timeout, write=write)
                self._has_logged_in = True
                return self._native

            self._native = None
            self._connections[write] = sqlalchemy.create_engine(
                self._driver.URL,
                creator=connect,
                poolclass=sqlalchemy.NullPool,
                isolation_level="AUTOCOMMIT",
                hide_parameters=True,
                **self._driver.ENGINE_OPTIONS,
            ).connect()
        self._native = self._connections[write].connection.driver_connection
        return self._connections[write]

    @contextmanager
    def _time_limited(self) -> Iterator[None]:
        """Give up on the server after the time limit, and translate the driver's errors."""
        self._watchdog.arm(self.timeout)
        try:
            yield
        except (DBAPIError, self._driver.Error) as error:
            store = self.address.public if self._has_logged_in else self.address.before_login
            if self._watchdog.is_overdue:
                raise driver_errors.too_slow(store, self.timeout) from None
            cause: Any = getattr(error, "orig", error)
            failure = driver_errors.translate(cause, store, self.timeout)
            if not self._has_logged_in:
                failure = driver_errors.without_user(failure, self.address.unproven_user)
            raise failure from None
        finally:
            self._watchdog.disarm()

    def _interrupt(self) -> None:
        """End the wait for the current statement. The watchdog's thread calls this."""
        if (connection := self._native) is not None:
            self._driver.interrupt(connection)
