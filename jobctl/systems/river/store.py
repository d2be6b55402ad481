"""Reads and changes River's jobs."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cached_property

from jobctl.backends.sql import Database, Table
from jobctl.backends.sql.attempts_store import AttemptsStore, Dialect, last_error, schemas_with
from jobctl.backends.sql.catalog import quote
from jobctl.backends.sql.unique_keys import PlannedKeys
from jobctl.backends.store import Options, Preview, Store
from jobctl.common.option_values import stated_retention
from jobctl.model import Action, Edit, Job, Record, SkipReason, State

_JOBS = "river_job"
_NEWEST = 8
_UNREAD_VERSION = (
    "The version of River's schema is unknown, so jobctl only reads. "
    "Grant SELECT on river_migration."
)
_CANCEL_ASKED = "'cancel_attempted_at'"
_WAS_CANCELLED = "it was cancelled while it ran"


class RiverStore(AttemptsStore):
    def __init__(self, db: Database, jobs: Table, retention: timedelta | None) -> None:
        super().__init__(db, jobs, _dialect(db, jobs), retention)
        self._planned_keys = PlannedKeys()

    @cached_property
    def paused_queues(self) -> Sequence[str]:
        queues = self.db.table(self.traits.namespace, "river_queue")
        if not (queues and queues.is_readable):
            return ()
        rows = self.db.rows(f"SELECT name FROM {queues} WHERE paused_at IS NOT NULL ORDER BY 1")
        return [name for (name,) in rows]

    def foresee(self, jobs: Sequence[Job]) -> Preview:
        cancelled = self._cancelled(jobs)
        details = dict.fromkeys(cancelled, _WAS_CANCELLED)
        return Preview(self._twinned(jobs) | cancelled, super().foresee(jobs).notes, details)

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        skips, notes, details = super().preview(jobs, edit)
        held = (j for j in jobs if edit.to is Action.RESTORE and j.state is State.RUNNING)
        asked = _CANCEL_ASKED.replace("'", '"')
        cancelled = [j.id for j in held if asked in str(self._row(j.record or {}).get("metadata"))]
        return Preview(
            {**dict.fromkeys(cancelled, SkipReason.PROTECTED), **skips},
            notes,
            {**dict.fromkeys(cancelled, _WAS_CANCELLED), **details},
        )

    def move(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        skips = self._cancelled(jobs)
        super().move([job for job in jobs if job.id not in skips], edit)
        return skips

    def _cancelled(self, jobs: Sequence[Job]) -> dict[str, SkipReason]:
        """Running jobs that River's rescuer would not run again."""
        if not (running := [job for job in jobs if job.state is State.RUNNING]):
            return {}
        rows = self._select("1", self.ids(running), tail=f"AND j.metadata ? {_CANCEL_ASKED}")
        return {job_id: SkipReason.PROTECTED for job_id, _ in rows}

    def _twinned(self, jobs: Sequence[Job]) -> dict[str, SkipReason]:
        table = self.layout.table
        if "unique_states" not in table.columns:  # until then a key was held in every state
            return {}
        holds = f"{quote(table.schema)}.river_job_state_in_bitmask"
        is_held = f"""EXISTS (
            SELECT FROM {table} twin WHERE twin.unique_key = j.unique_key AND twin.id <> j.id
            AND twin.unique_states IS NOT NULL AND {holds}(twin.unique_states, twin.state))"""
        tail = (
            f"AND j.unique_key IS NOT NULL AND {holds}(j.unique_states, 'available') ORDER BY j.id"
        )
        wanted = self._select(f"j.unique_key::text, {is_held}", self.ids(jobs), tail=tail)
        return self._planned_keys.conflicts(wanted)

    def has_unique_key(self, row: Record) -> bool:
        return row.get("unique_key") is not None


def _version(db: Database, migrations: Table | None) -> int | None:
    """An application that runs River's SQL with a tool of its own may keep no such table."""
    if not (migrations and migrations.is_readable):
        return None
    main = "WHERE line = 'main'" if "line" in migrations.columns else ""
    return int(db.value(f"SELECT coalesce(max(version), 0) FROM {migrations} {main}"))


def _dialect(db: Database, jobs: Table) -> Dialect:
    migrations, queues, leader = (
        db.table(jobs.schema, f"river_{name}") for name in ("migration", "queue", "leader")
    )
    version, error = _version(db, migrations), last_error(jobs)
    return Dialect(
        title="River",
        release=f"schema version {version or 'not recorded'}",
        is_newer=(version or 0) > _NEWEST,
        doubt=_UNREAD_VERSION if migrations and not migrations.is_readable else None,
        retention=timedelta(days=7),
        running="running",
        held="pending",
        waits_while_available=True,
        name="kind",
        meta="metadata",
        created="created_at",
        completed="finalized_at",
        discarded="finalized_at",
        periodic="periodic",
        rescues="river:rescue_count",
        holder="j.attempted_by[cardinality(j.attempted_by)]",
        # As JobRetry (0.51).
        retried=f"finalized_at = NULL, metadata = metadata - {_CANCEL_ASKED}",
        deaths={
            "crashed": f"{error} = 'Stuck job rescued by JobRescuer'",
            "duplicate": "j.attempt < j.max_attempts AND j.metadata ? 'unique_key_conflict'",
        },
        no_handler=f"{error} LIKE 'job kind is not registered %'",
        names_the_job=f"right({error}, length(j.kind) + 2) = ': ' || j.kind",
        undecodable=f"{error} LIKE 'json: cannot unmarshal %'",
        leader=(leader, "leader_id"),
        more_tables=(migrations, queues, leader),
    )


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return schemas_with(db, _JOBS, namespace, "kind", "metadata", "finalized_at")


def attach(db: Database, namespace: str, options: Options) -> Store:
    [jobs] = db.tables_named(_JOBS, namespace)
    return RiverStore(db, jobs, stated_retention(options.table, "river"))
