"""BackWave's tables in each schema version, and what their rows mean."""

from datetime import UTC, datetime, timedelta
from functools import cached_property

from jobctl.backends.sql import Database, Layout, Table, state_case, waiting_case
from jobctl.errors import StoreError
from jobctl.model import State

# Each state code, with BackWave's word and jobctl's states.
CODES = {
    0: ("Scheduled", {State.READY, State.SCHEDULED, State.RETRYING}),
    1: ("AwaitingParent", {State.BLOCKED}),
    2: ("Leased", {State.RUNNING}),
    3: ("Succeeded", {State.FINISHED}),
    4: ("Cancelled", {State.FINISHED}),
    5: ("DeadLettered", {State.DEAD}),
    6: ("Quarantined", {State.QUARANTINED}),
}
NEWEST = 5

# What a requeue relies on or a version adds: table, column, and since when on Postgres and SQLite.
_REQUIRED_COLUMNS = (
    ("job_transitions", "position", 1, 1),
    ("operator_audit", "actor", 1, 1),
    ("queue_limits", "paused", 1, 1),
    ("schedules", "wire_name", 1, 1),
    ("workflow_edges", "child_id", 1, 1),
    ("transition_position", "position", None, 2),
    ("jobs", "retry_cause", 2, 3),
    ("operator_audit", "detail", 3, 4),
    ("pumps", "worker_id", 4, 5),
    ("observer_log_horizon", "horizon_pos", 5, None),
)
# SQLite times are .NET ticks: tenths of a microsecond since the year 1.
_YEAR_ONE = datetime(1, 1, 1, tzinfo=UTC)
_UNIX_EPOCH_TICKS = 621355968000000000


def find_table(db: Database, namespace: str, name: str) -> Table | None:
    """Return one of BackWave's tables, by schema on Postgres and by prefix on SQLite."""
    return db.table(namespace, name) if db.is_postgres else db.table("main", f"{namespace}_{name}")


def state_word(code: int) -> str:
    """Return BackWave's name for a state code."""
    return CODES[code][0] if code in CODES else str(code)


class Schema:
    """One installation's tables. `schema[name]` is a table that has to exist."""

    def __init__(self, db: Database, name: str) -> None:
        self._db = db
        self.name = name
        self.jobs = self["jobs"]
        self.transitions = self.get("job_transitions")
        self.version: int = db.value(f"SELECT max(version) FROM {self['schema_version']}") or 0

    def get(self, table: str) -> Table | None:
        return find_table(self._db, self.name, table)

    def __getitem__(self, table: str) -> Table:
        if found := self.get(table):
            return found
        raise StoreError(f"BackWave's table {table} is missing. Run its migrations.")

    def schema_problem(self) -> str | None:
        """Return why jobctl must not write to this schema, or None if it knows it."""
        if not 1 <= self.version <= NEWEST:
            return (
                f"BackWave's schema is version {self.version}, and jobctl knows 1 to {NEWEST}, "
                "so it only reads. Upgrade jobctl."
            )
        for name, column, on_postgres, on_sqlite in _REQUIRED_COLUMNS:
            since = on_postgres if self._db.is_postgres else on_sqlite
            table = self.get(name)
            if since and since <= self.version and not (table and column in table.columns):
                return (
                    f"BackWave's schema says that it is version {self.version}, but lacks "
                    f"{name}.{column}, so jobctl only reads. Run its migrations."
                )
        return None

    def instant(self, time: str) -> str:
        """Return SQL that converts a stored time to an instant."""
        return time if self._db.is_postgres else f"({time} - {_UNIX_EPOCH_TICKS}) / 10 / 1e6"

    def stored_time(self, moment: datetime) -> datetime | int:
        """Return a time as BackWave stores it, which on SQLite is in .NET ticks."""
        return moment if self._db.is_postgres else (moment - _YEAR_ONE) // timedelta.resolution * 10

    def layout(self) -> Layout:
        db, columns = self._db, self.jobs.columns
        is_later = f"{self.instant('j.due_time')} > {db.now_sql}"
        words = " ".join(f"WHEN {code} THEN '{word}'" for code, (word, _) in CODES.items())
        parts = {"transitions": self.transitions, "tags": self.get("job_tags")}
        parked_at = "extract(epoch FROM j.terminal_at)" if db.is_postgres else "j.terminal_at"
        return Layout(
            table=self.jobs,
            id=columns["job_id"],
            key=columns["sequence"],
            payload=columns["payload"],
            wire_name="j.wire_name",
            queue="j.queue",
            state=state_case(
                ("j.state = 0", waiting_case(is_later, "j.attempt")),
                ("j.state IN (3, 4)", State.FINISHED),
                ("j.state = 2", State.RUNNING),
                ("j.state = 5", State.DEAD),
                ("j.state = 6", State.QUARANTINED),
                # A code from a newer version holds up a drain, and is never moved.
                ("true", State.BLOCKED),
            ),
            native_state=f"CASE j.state {words} ELSE CAST(j.state AS text) END",
            token=f"j.state || '/' || j.attempt || '/' || coalesce({parked_at}, 0)",
            attempts="j.attempt",
            error="j.terminal_cause",
            stalled=f"j.state = 2 AND {self.instant('j.lease_expiry')} < {db.now_sql}",
            holder="j.lease_owner",
            last_seen_at=self.instant("j.lease_expiry"),
            stuck=self._is_stuck(),
            why_stuck="It waits for a parent that has ended or is gone. Cancel it in BackWave.",
            started_at=self.instant(self._started_at()),
            due_at=self.instant("j.due_time"),
            failed_at=f"CASE WHEN j.state IN (5, 6) THEN {self.instant('j.terminal_at')} END",
            enqueued_at=self.instant(self._enqueued_at()),
            enqueued_in_order=True,
            extras=(db.unix(self.instant(self._retained_from())),),
            dependents={part: (table, "job_id") for part, table in parts.items() if table},
        )

    @cached_property
    def parent_links(self) -> Table | None:
        """The table of the parents that each job still waits for, if this role may read it."""
        table = self.get("job_parents")
        return table if table and table.is_readable else None

    def _is_stuck(self) -> str:
        """Return SQL for whether a job awaits more parents than can still end.

        BackWave never leaves a job so. It takes a parent that was changed or deleted by hand.
        """
        if not self.parent_links:
            return "false"
        unfinished = f"""SELECT count(*) FROM {self.parent_links} link
            JOIN {self.jobs} parent ON parent.job_id = link.parent_id
            WHERE link.child_id = j.job_id AND parent.terminal_at IS NULL"""
        return f"j.state = 1 AND (j.parents_remaining < 1 OR j.parents_remaining > ({unfinished}))"

    def _started_at(self) -> str:
        """Return SQL for when a running job was leased, from its last such transition."""
        if not self.transitions:
            return "NULL"
        leased = f"FROM {self.transitions} WHERE job_id = j.job_id AND state = 2"
        return f"CASE WHEN j.state = 2 THEN (SELECT max(recorded_at) {leased}) END"

    def _enqueued_at(self) -> str:
        """Return SQL for when a job was enqueued: its first transition, or else an upper bound."""
        # Without history, a job that has succeeded still shows that a producer was there by then.
        bound = "CASE WHEN j.state = 3 THEN j.due_time END"
        if not self.transitions:
            return bound
        first = (
            f"SELECT recorded_at FROM {self.transitions} WHERE job_id = j.job_id AND ordinal = 0"
        )
        return f"coalesce(({first}), {bound})"

    def _retained_from(self) -> str:
        """Return SQL for when a parked job's retention starts.

        A workflow's members are kept until all have ended, and their retention starts then.
        """
        return f"""CASE
            WHEN j.state NOT IN (5, 6) THEN NULL
            WHEN j.workflow_id IS NULL THEN j.terminal_at
            ELSE (SELECT CASE WHEN count(terminal_at) = count(*) THEN max(terminal_at) END
                  FROM {self.jobs} WHERE workflow_id = j.workflow_id) END"""
