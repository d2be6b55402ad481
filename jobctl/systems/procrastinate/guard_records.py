"""The tables that jobctl's guard keeps beside Procrastinate's, where it has run."""

from collections.abc import Sequence
from datetime import datetime

from jobctl.backends.sql import Database, Table
from jobctl.backends.sql.times import from_unix
from jobctl.formats.guard_records import require_known
from jobctl.model import State, Traffic
from jobctl.systems.procrastinate.guard_schema import (
    GUARD_TABLE,
    PARKED_TABLE,
    RELEASES_TABLE,
    TRAFFIC_TABLE,
    failure_record_sql,
)


class GuardTables:
    """Reads what guards have written: failure records, traffic counts and manifests."""

    def __init__(self, db: Database, schema: str, events: Table) -> None:
        self._db, self._events = db, events
        self._mark = db.table(schema, GUARD_TABLE)
        self._traffic = db.table(schema, TRAFFIC_TABLE)
        self._releases = db.table(schema, RELEASES_TABLE)
        self.parked = db.table(schema, PARKED_TABLE)
        self.tables = [each for each in (self._mark, self._traffic, self.parked) if each]

    def _recorded(self, column: str) -> str:
        return failure_record_sql(column, self.parked, self._events)

    def parked_as(self, state: State) -> str:
        """Return SQL for whether the guard parked job `j` in this state."""
        if not self.parked:
            return "false"
        return f"CASE WHEN j.status = 'failed' THEN {self._recorded('state')} = '{state}' END"

    @property
    def record(self) -> str:
        """SQL for the text of job `j`'s failure record."""
        if not self.parked:
            return "NULL"
        return f"CASE WHEN j.status = 'failed' THEN {self._recorded('record')} END"

    def last_worker(self) -> datetime | None:
        """Return when a guarded worker was last recorded. Raise StoreError for a newer format."""
        if not self._mark:
            return None
        unix = self._db.unix("max(worker_at)")
        [(found, at)] = self._db.rows(f"SELECT max(format), {unix} FROM {self._mark}")
        require_known(found or 0)
        return from_unix(at)

    def traffic(self) -> list[Traffic]:
        if not self._traffic:
            return []
        self.last_worker()
        times = ", ".join(map(self._db.unix, ("enqueued_at", "dequeued_at")))
        rows = self._db.rows(
            f"SELECT wire_name, version, enqueued, dequeued, {times} FROM {self._traffic}"
            " ORDER BY 1, 2"
        )
        return [
            Traffic(name, version or None, enqueued, dequeued, from_unix(came), from_unix(went))
            for name, version, enqueued, dequeued, came, went in rows
        ]

    def manifests(self, releases: Sequence[str]) -> dict[str, str]:
        """Return the published manifest of each of these releases that has one."""
        if not (self._releases and self._releases.is_readable):
            return {}
        query = f"SELECT release, manifest FROM {self._releases} WHERE release = ANY(:releases)"
        return dict(self._db.rows(query, releases=list(releases)))
