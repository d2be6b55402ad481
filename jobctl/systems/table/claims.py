"""How an application's workers mark the rows that they hold, as SQL."""

import re
from collections.abc import Mapping

from jobctl.backends.sql import Column, Database, Table
from jobctl.model import State
from jobctl.systems.table.settings import TableSettings, find_column
from jobctl.systems.table.time_columns import TimeColumns

_LIKE_A_LOCK = re.compile(
    r"(is_?)?(lock|locked|claim|claimed|lease|leased|reserved|picked)"
    r"_?(at|by|on|until|id|token|owner|expiry|expires_?at)?|worker(_?id)?",
    re.IGNORECASE,
)


class Claims:
    """SQL for whether a row is claimed and whether its claim has lapsed, and to release it."""

    def __init__(
        self,
        db: Database,
        table: Table,
        settings: TableSettings,
        columns: Mapping[str, Column],
        times: TimeColumns,
    ) -> None:
        self._db, self._columns, self._times = db, columns, times
        self.started_at = times.instant_of(self._start_column(table), "started_at")
        self.is_locked = is_set(columns["lock"]) if "lock" in columns else "false"
        # The instant that a claim rests on, and whether it has passed. Both are null without one.
        self.last_seen_at, self.has_lapsed = times.instant("lease_until"), "false"
        self.can_lapse = "lease_until" in columns or "heartbeat_at" in columns
        if "lease_until" in columns:
            self.has_lapsed = f"{self.last_seen_at} < {db.now_sql}"
        elif settings.silent_after is not None:
            span = settings.silent_after.total_seconds()
            ago = f"make_interval(secs => {span})" if db.is_postgres else span
            self.last_seen_at = times.instant("heartbeat_at")
            self.has_lapsed = f"{self.last_seen_at} < {db.now_sql} - {ago}"
        # Until the user says how a row is claimed, any of these may be what marks it.
        is_known = "lock" in columns or State.RUNNING in settings.declared
        alike = (each for each in table.columns.values() if _LIKE_A_LOCK.fullmatch(each.name))
        named = (columns[role] for role in ("holder", "lease_until") if role in columns)
        self.possible_locks = [] if is_known else list(dict.fromkeys((*alike, *named)))

    def _start_column(self, table: Table) -> Column | None:
        """Return the column that has when a running job began: the mapped one, or a likely one."""
        if "started_at" in self._columns:
            return self._columns["started_at"]
        likely = filter(None, (find_column(table, "started_at"), self._columns.get("lock")))
        times = (each for each in likely if each.name.lower().endswith("_at"))
        return next((each for each in times if self._times.can_read(each)), None)

    def release(self) -> dict[Column, str]:
        """Return the assignments that leave a row unclaimed, as a new one is."""
        roles = [role for role in ("lock", "holder", "lease_until") if role in self._columns]
        # An old heartbeat would make the next worker look silent until its first.
        if (heartbeat := self._columns.get("heartbeat_at")) and not heartbeat.required:
            roles.append("heartbeat_at")
        return {column: self._unset(column) for column in map(self._columns.__getitem__, roles)}

    def _unset(self, column: Column) -> str:
        """Return SQL for a column's value in a row that nobody has claimed."""
        if column.default is not None:
            return "DEFAULT" if self._db.is_postgres else column.default.replace(":", r"\:")
        return "false" if column.type.startswith("bool") else "NULL"


def is_set(column: Column) -> str:
    """Return SQL for whether a column holds anything but null, empty, zero or false."""
    return f"coalesce(CAST({column} AS text), '') NOT IN ('', '0', '0.0', 'false')"
