"""Receipts on SQL: the journal names each transaction before its commit.

Postgres can later say whether that transaction committed. SQLite cannot, so there only a batch
that never reached its commit is known.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from jobctl.backends.receipts import IN_JOURNAL, BeforeCommit, Mark, Receipts, Transaction
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.failures import BadValue
from jobctl.model import Job

_FUNCTIONS = ("pg_control_system", "pg_logical_emit_message", "pg_lock_status", "txid_status")
_SAVEPOINTS = 3
_SHORT_ID_RANGE = 2**32  # pg_locks shows only the low bits of an id
_LONGEST_WAIT = 5.0  # seconds for the server to notice that a killed client has gone


class SqlReceipts(Receipts):
    def __init__(self, db: Database) -> None:
        self._db = db
        self._before_commit: BeforeCommit | None = None

    def open(self, name: str, mark: Mark) -> str:
        return IN_JOURNAL

    @contextmanager
    def recording(
        self, jobs: Sequence[Job], mark: Mark, before_commit: BeforeCommit
    ) -> Iterator[None]:
        self._before_commit = before_commit
        try:
            yield
        finally:
            self._before_commit = None

    def record(self, changed: Sequence[str]) -> None:
        """Journal the open transaction, if it is being recorded. Call it just before the commit."""
        if self._before_commit and changed:
            self._before_commit(changed, self._identify() if self._server_id else None)

    @cached_property
    def _server_id(self) -> str | None:
        """The id that a Postgres server shares with its replicas. None if it cannot be asked."""
        if not self._db.is_postgres:
            return None
        allowed = self._db.value(
            "SELECT count(DISTINCT proname) FROM pg_proc WHERE proname = ANY(:names)"
            " AND has_function_privilege(oid, 'EXECUTE')"
            " AND has_table_privilege('pg_locks', 'SELECT')",
            names=list(_FUNCTIONS),
        )
        if allowed != len(_FUNCTIONS):
            return None
        return str(self._db.value("SELECT system_identifier FROM pg_control_system()"))

    def _identify(self) -> Transaction:
        """Return the open transaction's id, and the ids of some savepoints that it rolled back.

        After a crash or a failover, Postgres can give the ids of a lost transaction to new ones,
        so "committed" may be about another transaction. The savepoints' ids tell the two apart:
        they are given out again too, and then no longer read as "aborted".
        """
        db = self._db
        savepoints = "".join(f"SAVEPOINT receipt_{number}; " for number in range(_SAVEPOINTS))
        # A savepoint gets an id only by a write. This one needs no table, and is rolled back.
        db.rows(f"{savepoints}SELECT pg_logical_emit_message(true, 'jobctl', '')")
        rows = db.rows(
            "SELECT txid_current(), CAST(CAST(transactionid AS text) AS bigint) FROM pg_locks"
            " WHERE locktype = 'transactionid' AND pid = pg_backend_pid()"
        )
        db.rows("ROLLBACK TO SAVEPOINT receipt_0")
        own, *rolled_back = sorted(full + (short - full) % _SHORT_ID_RANGE for full, short in rows)
        return {"server": self._server_id, "id": own, "rolled_back": rolled_back}

    def was_committed(self, transaction: Transaction) -> bool | None:
        if not transaction or transaction["server"] != self._server_id:
            return None
        try:
            statuses = self._statuses([transaction["id"], *transaction["rolled_back"]])
        except BadValue:
            # The server has not reached these ids: it lost them, or is a replica that lags.
            return None if self._db.server.is_standby else False
        own = statuses.pop(transaction["id"])
        if own is None or None in statuses.values():  # too old
            return None
        if own == "aborted" or any(status != "aborted" for status in statuses.values()):
            return False
        return True if own == "committed" else None

    def _statuses(self, ids: list[int]) -> dict[int, str | None]:
        """Return the status of each transaction, after a short wait for any that is open."""
        query = "SELECT id, txid_status(id) FROM unnest(CAST(:ids AS bigint[])) AS id"
        deadline = time.monotonic() + _LONGEST_WAIT
        while True:
            statuses: dict[int, str | None] = dict(self._db.rows(query, ids=ids))
            if "in progress" not in statuses.values() or time.monotonic() > deadline:
                return statuses
            time.sleep(0.05)
