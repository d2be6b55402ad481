"""Receipts on SQL: the journal names each transaction before its commit.

Postgres can later say whether that transaction committed. SQLite cannot, so there only a batch
that never reached its commit is known.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jobctl.backends.receipts import IN_JOURNAL, BeforeCommit, Mark, Receipts, Transaction
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.driver_errors import BadValue
from jobctl.errors import StoreDown, StoreError
from jobctl.model import Job

_SERVER_ID = "SELECT CAST(system_identifier AS text) FROM pg_control_system()"
_SAVEPOINTS = 3
_SHORT_ID_RANGE = 2**32  # pg_locks shows only the low bits of an id
_LONGEST_WAIT = 5.0  # seconds for the server to notice that a killed client has gone


class SqlReceipts(Receipts):
    """Journals each transaction, and later asks the server whether it committed."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._can_identify = db.is_postgres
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
            self._before_commit(changed, self._identify() if self._can_identify else None)

    def _identify(self) -> Transaction:
        """Return the open transaction's id, and the ids of some savepoints that it rolled back.

        After a crash or a failover, Postgres can give the ids of a lost transaction to new ones,
        so "committed" may be about another transaction. The savepoints' ids tell the two apart:
        they are given out again too, and then no longer read as "aborted".
        """
        db = self._db
        db.rows("; ".join(f"SAVEPOINT receipt_{number}" for number in range(_SAVEPOINTS)))
        try:
            # A savepoint gets an id only by a write. This one needs no table, and is rolled back.
            db.rows("SELECT pg_logical_emit_message(true, 'jobctl', '')")
            rows = db.rows(
                f"SELECT ({_SERVER_ID}), txid_current(), CAST(transactionid AS text) FROM pg_locks"
                " WHERE locktype = 'transactionid' AND pid = pg_backend_pid()"
            )
        except StoreDown:
            raise
        except StoreError:  # the role may not call these functions
            rows = []
        db.rows("ROLLBACK TO SAVEPOINT receipt_0")
        if len(rows) <= _SAVEPOINTS:
            self._can_identify = False
            return None
        server, own, _ = rows[0]
        ids = {own + (int(short) - own) % _SHORT_ID_RANGE for _, _, short in rows}
        return {"server": server, "id": own, "rolled_back": sorted(ids - {own})}

    def was_committed(self, transaction: Transaction) -> bool | None:
        if not (transaction and self._db.is_postgres):
            return None
        try:
            # A server shares this id only with its replicas and its physical backups.
            if transaction["server"] != self._db.value(_SERVER_ID):
                return None
            statuses = self._statuses([transaction["id"], *transaction["rolled_back"]])
        except BadValue:
            # The server has not reached these ids: it lost them, or is a replica that lags.
            return None if self._db.server.is_standby else False
        except StoreDown:
            raise
        except StoreError:  # the role may not ask
            return None
        return _was_committed(statuses.pop(transaction["id"]), set(statuses.values()))

    def _statuses(self, ids: list[int]) -> dict[int, str | None]:
        """Return the status of each transaction, after a short wait for any that is open."""
        query = "SELECT id, txid_status(id) FROM unnest(CAST(:ids AS bigint[])) AS id"
        deadline = time.monotonic() + _LONGEST_WAIT
        while True:
            statuses: dict[int, str | None] = dict(self._db.rows(query, ids=ids))
            if "in progress" not in statuses.values() or time.monotonic() > deadline:
                return statuses
            time.sleep(0.05)


def _was_committed(own: str | None, of_savepoints: set[str | None]) -> bool | None:
    """Decide by the statuses of a transaction and its savepoints. None is for one too old."""
    if own is None or None in of_savepoints:
        return None
    if own == "aborted" or of_savepoints != {"aborted"}:
        return False
    return True if own == "committed" else None
