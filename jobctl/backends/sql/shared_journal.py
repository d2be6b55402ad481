"""The shared journal on SQL: one table in the queue's schema, with a row for each part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from jobctl.backends.shared_journal import (
    LARGEST_PART,
    PART_OVERHEAD,
    Claim,
    Part,
    SharedJournalStorage,
    StoredRun,
)
from jobctl.backends.sql.catalog import POSTGRES_OID, Table, printable
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.doctor import missing_grants
from jobctl.common.batches import BATCH, batched

TABLE = "jobctl_journal"
_PRIVILEGES = "SELECT, INSERT, UPDATE, DELETE"
_SETTINGS = "queue = :queue AND run = '' AND kind = 'settings'"
_SUMMARY = f"queue = :queue AND run = :run AND kind = '{Part.SUMMARY}'"
_PAGE_BYTES = 4 * LARGEST_PART
_MOST_RUNS = 100_000


class SqlSharedJournal(SharedJournalStorage):
    """A run's entry is the row of its summary, which is also what a writer locks."""

    joins_transactions = True

    def __init__(self, db: Database, jobs: Table, system: str) -> None:
        """The queues of one schema share the table. Each row names its queue by its `jobs`."""
        self._db, self._queue = db, f"{system}:{jobs.name}"
        self._table = Table(db, jobs.schema, TABLE)
        self.place = f"the table {jobs.schema}.{TABLE}" if db.is_postgres else f"the table {TABLE}"
        self.claim: Claim | None = None  # set within `claiming`
        stored = "data" if db.is_postgres else "CAST(data AS blob)"
        self._data = f"CASE WHEN length({stored}) <= {LARGEST_PART} THEN {stored} END"
        self._now = db.unix(db.now_sql)

    @cached_property
    def _has_table(self) -> bool:
        return self._db.table(self._table.schema, TABLE) is not None

    def settings(self) -> bytes | None:
        if not self._has_table:
            return None
        query = f"SELECT {self._data} FROM {self._table} WHERE {_SETTINGS}"
        rows = self._db.rows(query, queue=self._queue)
        return bytes(rows[0][0] or b"") if rows else None

    def create(self, settings: bytes) -> None:
        db = self._db
        with db.writing(self._table.schema):
            # Postgres asks for the CREATE privilege even where the table exists.
            if not self._has_table:
                db.rows(
                    f"""CREATE TABLE IF NOT EXISTS {self._table} (
                        queue text NOT NULL,
                        run text NOT NULL,
                        kind text NOT NULL,
                        number integer NOT NULL,
                        written_at double precision NOT NULL,
                        data {"bytea" if db.is_postgres else "blob"} NOT NULL,
                        PRIMARY KEY (queue, run, kind, number))"""
                )
            db.rows(
                f"INSERT INTO {self._table} VALUES (:queue, '', 'settings', 0, {self._now}, :data)"
                " ON CONFLICT (queue, run, kind, number) DO UPDATE SET data = excluded.data",
                queue=self._queue,
                data=settings,
            )
        self._has_table = True

    def drop(self) -> None:
        db = self._db
        with db.writing(self._table.schema):
            if db.is_postgres:
                db.rows(f"LOCK TABLE {self._table}")  # against an init for another queue
            db.rows(f"DELETE FROM {self._table} WHERE queue = :queue", queue=self._queue)
            if self._is_owner() and not db.rows(f"SELECT 1 FROM {self._table} LIMIT 1"):
                db.rows(f"DROP TABLE {self._table}")
                self._has_table = False

    def _is_owner(self) -> bool:
        query = f"SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = {POSTGRES_OID}"
        db = self._db
        return not db.is_postgres or bool(db.value(query, schema=self._table.schema, name=TABLE))

    def runs(self) -> list[StoredRun]:
        rows = self._db.rows(
            f"""SELECT substr(run, 1, 100), min(CAST(written_at AS double precision)),
                       sum(length(data) + {PART_OVERHEAD})
                FROM {self._table} WHERE queue = :queue AND run <> ''
                GROUP BY run ORDER BY 2 DESC LIMIT {_MOST_RUNS}""",
            queue=self._queue,
        )
        return [StoredRun(str(run), at, int(size)) for run, at, size in rows]

    def write(self, run: str, parts: Sequence[tuple[Part, bytes]], *, is_new: bool = False) -> bool:
        db, table, named = self._db, self._table, {"queue": self._queue, "run": run}
        with db.writing(table.schema):
            if is_new:
                db.rows(
                    f"INSERT INTO {table} SELECT queue, :run, '{Part.SUMMARY}', 0, {self._now},"
                    f" :data FROM {table} WHERE {_SETTINGS} ON CONFLICT DO NOTHING",
                    **named,
                    data=b"",
                )
            lock = "FOR UPDATE" if db.is_postgres else ""
            if not db.rows(f"SELECT 1 FROM {table} WHERE {_SUMMARY} {lock}", **named):
                return False
            for kind, data in parts:
                if kind is Part.SUMMARY:
                    db.rows(f"UPDATE {table} SET data = :data WHERE {_SUMMARY}", **named, data=data)
                    continue
                db.rows(
                    f"INSERT INTO {table} SELECT :queue, :run, '{kind}',"
                    f" coalesce(max(number) + 1, 0), {self._now}, :data FROM {table}"
                    f" WHERE queue = :queue AND run = :run AND kind = '{kind}'",
                    **named,
                    data=data,
                )
        return True

    def read(self, runs: Sequence[str], kind: Part, start: int = 0) -> Iterator[tuple[str, bytes]]:
        for some in batched(runs, BATCH):
            after = ("", 0)
            while page := self._page(list(some), kind, start, after):
                yield from ((run, bytes(data or b"")) for run, _, data, _ in page)
                run, number, _, size = page[-1]
                if len(page) < BATCH and size < _PAGE_BYTES:
                    break
                after = (run, number)

    def _page(
        self, runs: list[str], kind: Part, start: int, after: tuple[str, int]
    ) -> list[tuple[str, int, bytes | None, int]]:
        """Return the next parts, each with the bytes of the page up to and including it."""
        return self._db.rows(
            f"""SELECT run, number, {self._data}, size FROM (
                    SELECT *, sum(length(data)) OVER (ORDER BY run, number) AS size FROM (
                        SELECT run, number, data FROM {self._table}
                        WHERE queue = :queue AND {self._db.among("run", "runs")}
                          AND kind = '{kind}' AND number >= :start
                          AND (run, number) > (:run, :number)
                        ORDER BY run, number LIMIT {BATCH}) AS next_parts) AS sized
                WHERE size - length(data) < {_PAGE_BYTES} ORDER BY run, number""",
            queue=self._queue,
            runs=runs,
            start=start,
            run=after[0],
            number=after[1],
        )

    def remove(self, runs: Sequence[str]) -> None:
        db = self._db
        for some in batched(runs, BATCH):
            where = f"queue = :queue AND {db.among('run', 'runs')}"
            named = {"queue": self._queue, "runs": list(some)}
            with db.writing(self._table.schema):
                # The entries go first. That waits for a writer, whose new parts then go too.
                for test in (f"kind = '{Part.SUMMARY}'", "true"):
                    db.rows(f"DELETE FROM {self._table} WHERE {where} AND {test}", **named)

    @contextmanager
    def claiming(self, claim: Claim) -> Iterator[None]:
        self.claim = claim
        try:
            yield
        finally:
            self.claim = None

    def grants(self) -> str:
        if not self._db.is_postgres:
            return ""
        return printable(f"GRANT {_PRIVILEGES} ON {self._table} TO the_role;")

    def missing_grants(self) -> str:
        db = self._db
        if not db.is_postgres:
            return ""
        if self._has_table:
            return " ".join(missing_grants(db, [(self._table, _PRIVILEGES)]))
        grant = db.value(
            "SELECT format('GRANT CREATE ON SCHEMA %I TO %I;', CAST(:schema AS text), current_user)"
            " WHERE NOT has_schema_privilege(CAST(:schema AS text), 'CREATE')",
            schema=self._table.schema,
        )
        return str(grant or "")
