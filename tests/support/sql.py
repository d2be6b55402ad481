"""What the harnesses on Postgres and SQLite share."""

import re
import sqlite3
import threading
import uuid
from contextlib import contextmanager

import psycopg

from tests.harnesses.base import Harness
from tests.support.manual import block_starting


def stamped(payload, version):
    return payload if version == 1 else {**payload, "_v": version}


def unstamped(payload):
    if not isinstance(payload, dict):
        return payload
    return {key: value for key, value in payload.items() if key != "_v"}


class Sql:
    """A connection to either engine, for statements with `?` parameters, from any thread."""

    def __init__(self, url, schema=None):
        self.url = url
        self.schema = schema
        self.is_postgres = not url.startswith("sqlite")
        self.turn = threading.RLock()
        self.connection = self.connect()

    def connect(self):
        if not self.is_postgres:
            path = self.url.removeprefix("sqlite:///")
            return sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        options = {"options": f"-c search_path={self.schema}"} if self.schema else {}
        return psycopg.connect(self.url, autocommit=True, **options)

    def __call__(self, statement, *parameters):
        with self.turn:
            cursor = self._cursor()
            cursor.execute(self._native(statement, parameters), *filter(None, [parameters]))
            return cursor.fetchall() if cursor.description else []

    def many(self, statement, rows):
        with self.transaction():
            self._cursor().executemany(self._native(statement, rows), rows)

    def _cursor(self):
        if self.is_postgres and self.connection.closed:
            self.connection = self.connect()
        return self.connection.cursor()

    def _native(self, statement, parameters):
        return statement.replace("?", "%s") if self.is_postgres and parameters else statement

    def column(self, statement, *parameters):
        return [row[0] for row in self(statement, *parameters)]

    @contextmanager
    def transaction(self):
        with self.turn:
            if self.is_postgres:
                with self._cursor().connection.transaction():
                    yield
            elif self.connection.in_transaction:
                yield
            else:
                self("BEGIN IMMEDIATE")
                with self.connection:
                    yield

    def everything(self):
        """Every row of every table."""
        if self.is_postgres:
            tables = self.column(
                "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables"
                " WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
            )
            return {t: sorted(self.column(f"SELECT row::text FROM {t} row")) for t in tables}
        tables = self.column("SELECT name FROM sqlite_master WHERE type = 'table'")
        return {t: sorted(map(repr, self(f'SELECT * FROM "{t}"'))) for t in tables}

    def close(self):
        self.connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class SqlHarness(Harness):
    def __init__(self, url, schema=None):
        super().__init__(url)
        self.sql = Sql(url, schema)
        if self.sql.is_postgres:
            self.sql(f"CREATE SCHEMA IF NOT EXISTS {schema}")

    def close(self):
        self.sql.close()

    def snapshot(self):
        return self.sql.everything()

    def numbers(self, count):
        """A FROM item with `count` rows."""
        if self.sql.is_postgres:
            return f"generate_series(1, {count}) n"
        return (
            f"(WITH RECURSIVE s(n) AS (SELECT 1 WHERE {count} > 0"
            f" UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s)"
        )


def new_role(sql, *grants):
    """The URL of the same database, for a new role with only these privileges."""
    role = f"role_{uuid.uuid4().hex[:12]}"
    sql(f"CREATE ROLE {role} LOGIN")
    for grant in grants:
        sql(f"GRANT {grant} TO {role}")
    return sql.url.replace("//postgres@", f"//{role}@")


def documented_grants(system):
    """What a system's page says that a role needs: to read, to requeue and to discard."""
    block = block_starting(f"systems/{system}.md", "sql", "-- To read")
    parts = [" ".join(part.split()) for part in block.split("-- ")[1:]]
    return [re.findall(r"GRANT (.*?) TO jobctl;", part) for part in parts]
