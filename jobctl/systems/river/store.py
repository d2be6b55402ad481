"""Reads and changes River's jobs."""

from collections.abc import Sequence
from datetime import timedelta

import orjson

from jobctl.backends.gaps import Gap
from jobctl.backends.sql import Database, Table, pauses
from jobctl.backends.sql.attempts_store import AttemptsStore, Dialect, last_error, schemas_with
from jobctl.backends.sql.catalog import quote
from jobctl.backends.sql.unique_keys import PlannedKeys
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Options, Store
from jobctl.common.option_values import stated_retention
from jobctl.model import Job, Queue, Record, SkipReason, State

_JOBS = "river_job"
_NEWEST = 8
_UNREAD_VERSION = (
    "The version of River's schema is unknown, so jobctl only reads. "
    "Grant SELECT on river_migration."
)
_CANCEL_KEY = "cancel_attempted_at"  # in `metadata`
_WAS_CANCELLED = "it was cancelled while it ran"
_TO_END_CANCELLED = "Let River's rescuer end it as cancelled, or enqueue it anew if it is wanted."
# How the errors of encoding/json begin, and those of the times and bytes that it decodes.
_DECODING_ERROR = (
    "^(json: (cannot unmarshal|invalid use of ,string|invalid number literal)"
    "|parsing time |Time[.]UnmarshalJSON: |illegal base64 data )"
)
_GO_FIELD = r"^json: cannot unmarshal .* into Go struct field "
_GO_TYPE = _GO_FIELD + r"(\w*)[.]"
_JSON_KEY = _GO_FIELD + r"\w*[.]([^. ]+)"


class RiverStore(AttemptsStore):
    """The `river_job` table of one schema."""

    def __init__(self, db: Database, jobs: Table, retention: timedelta | None) -> None:
        super().__init__(db, jobs, _dialect(db, jobs), retention)
        self._planned_keys = PlannedKeys()
        self._queue_table = db.table(jobs.schema, "river_queue")

    def queues(self) -> list[Queue]:
        return pauses.read_queues(self.db, self._queue_table, "name", "paused_at IS NOT NULL")

    def store_gaps(self) -> list[Gap]:
        return [*super().store_gaps(), *pauses.unread_pauses(self._queue_table)]

    def set_paused(self, queue: str, is_paused: bool) -> bool:
        """Make the write and the notification of QueuePause or QueueResume (0.51).

        A queue that no client has started lately has no row. It gets one, which a client heeds.
        """
        db, table = self.db, self._queue_table
        assert table  # by `can_pause`
        was_paused = "paused_at IS NOT NULL"
        needs = "SELECT, UPDATE"
        statement = f"""UPDATE {table}
            SET paused_at = CASE WHEN :is_paused THEN now() END, updated_at = now()
            WHERE name = :queue AND ({was_paused}) <> :is_paused"""
        if is_paused and table.is_readable and all(q.name != queue for q in self.queues()):
            needs = "SELECT, INSERT, UPDATE"
            statement = f"""INSERT INTO {table} AS known (name, paused_at, updated_at)
                VALUES (:queue, now(), now()) ON CONFLICT (name) DO UPDATE
                SET paused_at = now(), updated_at = now() WHERE NOT known.{was_paused}"""
        event = {"action": "pause" if is_paused else "resume", "queue": queue}
        with pauses.pausing(db, [(table, needs)]):
            changed = db.rows(f"{statement} RETURNING 1", queue=queue, is_paused=is_paused)
            db.rows(
                "SELECT pg_notify(:channel, :event)",
                channel=f"{table.schema}.river_control",
                event=orjson.dumps(event).decode(),
            )
        return bool(changed)

    def other_names_filter(self, names: set[str]) -> tuple[str, list[str]]:
        # By naming the others, so that River's index of kinds passes over the busy ones.
        kinds = self.db.distinct(self.layout.table, "j.kind")
        return self.db.among("j.kind", "names"), [kind for kind in kinds if kind not in names]

    def plan_requeue(self, plan: WritePlan) -> None:
        """Also skip unique conflicts, and running jobs that River's rescuer would not run again."""
        super().plan_requeue(plan)
        running = [job for job in plan.remaining if job.state is State.RUNNING]
        if plan.is_dry_run:
            plan.skip(self._unique_conflicts(plan.jobs), SkipReason.CONFLICT)
        cancelled = self._select_ids(running, f"j.metadata ? '{_CANCEL_KEY}'")
        plan.skip(cancelled, SkipReason.PROTECTED, _WAS_CANCELLED, _TO_END_CANCELLED)

    def plan_restore(self, plan: WritePlan) -> None:
        """Also skip the jobs that were archived while running, with a cancel pending."""
        super().plan_restore(plan)
        for job in plan.remaining:
            metadata = str(self._row(job.record or {}).get("metadata"))
            if job.state is State.RUNNING and f'"{_CANCEL_KEY}"' in metadata:
                plan.skip([job.id], SkipReason.PROTECTED, _WAS_CANCELLED, _TO_END_CANCELLED)

    def _unique_conflicts(self, jobs: Sequence[Job]) -> list[str]:
        """Return the jobs whose unique key is held by a live job or an earlier one in the plan."""
        table = self.layout.table
        if "unique_states" not in table.columns:  # until then a key was held in every state
            return []
        holds = f"{quote(table.schema)}.river_job_state_in_bitmask"
        is_held = f"""EXISTS (
            SELECT FROM {table} other WHERE other.unique_key = j.unique_key AND other.id <> j.id
            AND other.unique_states IS NOT NULL AND {holds}(other.unique_states, other.state))"""
        tail = (
            f"AND j.unique_key IS NOT NULL AND {holds}(j.unique_states, 'available') ORDER BY j.id"
        )
        wanted = self._select(f"j.unique_key::text, {is_held}", self.ids(jobs), tail=tail)
        return self._planned_keys.conflicts(wanted)

    def has_unique_key(self, row: Record) -> bool:
        return row.get("unique_key") is not None


def _version(db: Database, migrations: Table | None) -> int | None:
    """Return River's schema version, or None if its migrations table is absent or denied.

    An application that runs River's SQL with a tool of its own may keep no such table.
    """
    if not (migrations and migrations.is_readable):
        return None
    main = "WHERE line = 'main'" if "line" in migrations.columns else ""
    return int(db.value(f"SELECT coalesce(max(version), 0) FROM {migrations} {main}"))


def _is_about_own_args(db: Database, error: str) -> str:
    """Return SQL for whether a decoding error names the job's own type, and a key of its `args`.

    River stores the error of decoding `args` as it stores a handler's, with no trace or prefix. So
    only this tells it from that of a handler which decodes, say, a response after doing its work.
    """

    def letters(name: str) -> str:
        """SQL that makes `send_email` and `SendEmailArgs` the same."""
        return f"regexp_replace(lower({name}), '[^a-z0-9]|(job)?(args)?$', '', 'g')"

    go_type, key = (f"substring({error}, {db.literal(each)})" for each in (_GO_TYPE, _JSON_KEY))
    own_name = letters("substring(j.kind, '[^./]*$')")
    return f"{letters(go_type)} IN ({letters('j.kind')}, {own_name}) AND j.args ? {key}"


def _dialect(db: Database, jobs: Table) -> Dialect:
    """Return River's column names, states and error texts."""
    migrations, queues, leader = (
        db.table(jobs.schema, f"river_{name}") for name in ("migration", "queue", "leader")
    )
    version, error = _version(db, migrations), last_error(jobs)
    return Dialect(
        title="River",
        release=f"schema version {version or 'not recorded'}",
        is_newer=(version or 0) > _NEWEST,
        schema_problem=_UNREAD_VERSION if migrations and not migrations.is_readable else None,
        retention=timedelta(days=7),
        running="running",
        blocked="pending",
        waits_while_available=True,
        needs_attempt_left=False,
        name="kind",
        meta="metadata",
        created="created_at",
        completed="finalized_at",
        cancelled="finalized_at",
        discarded="finalized_at",
        periodic="periodic",
        rescues="river:rescue_count",
        holder="j.attempted_by[cardinality(j.attempted_by)]",
        # As JobRetry (0.51).
        retry_assignments=f"finalized_at = NULL, metadata = metadata - '{_CANCEL_KEY}'",
        dead_reasons={
            "crashed": f"{error} = 'Stuck job rescued by JobRescuer'",
            "duplicate": "j.attempt < j.max_attempts AND j.metadata ? 'unique_key_conflict'",
        },
        no_handler=f"{error} LIKE 'job kind is not registered %'",
        names_the_job=f"right({error}, length(j.kind) + 2) = ': ' || j.kind",
        undecodable=f"{error} ~ {db.literal(_DECODING_ERROR)}",
        is_before_handler=_is_about_own_args(db, error),
        leader=(leader, "leader_id"),
        live_workers=leader,
        more_tables=(migrations, queues, leader),
        can_pause=queues is not None,
        how_to_unschedule="take it out of the client's PeriodicJobs, and deploy",
        how_to_pause="first run River's migrations, which add river_queue in version 4",
    )


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return schemas_with(db, _JOBS, namespace, "kind", "metadata", "finalized_at")


def attach(db: Database, namespace: str, options: Options) -> Store:
    [jobs] = db.tables_named(_JOBS, namespace)
    return RiverStore(db, jobs, stated_retention(options.table, "river"))
