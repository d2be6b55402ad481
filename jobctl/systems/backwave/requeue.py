"""The writes of BackWave's operator requeue (RequeueAsync), for many jobs at once."""

from typing import Any

from jobctl.backends.sql import Database
from jobctl.backends.sql.layout import Ids
from jobctl.errors import StoreError
from jobctl.systems.backwave.schema import Schema

_KEPT_TRANSITIONS = 64
_REQUEUE_ACTION = 1
_ACTOR = "jobctl"


def requeue(db: Database, schema: Schema, ids: Ids) -> None:
    """In the open transaction, for jobs that are locked and known to be parked."""
    chosen = db.among("j.job_id", "ids")
    values = {"ids": ids, "now": schema.stored_time(db.now())}
    no_retry_cause = ", retry_cause = NULL" if "retry_cause" in schema.jobs.columns else ""
    queues = db.rows(
        f"""UPDATE {schema.jobs} AS j
            SET state = 0, attempt = 0, due_time = :now, cancel_requested = false,
                lease_owner = NULL, lease_expiry = NULL, terminal_at = NULL, terminal_cause = NULL
                {no_retry_cause}
            WHERE {chosen} RETURNING queue""",
        **values,
    )
    if has_history(db, schema):
        _record_transitions(db, schema, chosen, len(queues), values)
    db.rows(
        f"""INSERT INTO {schema["operator_audit"]} (actor, action, target, recorded_at)
            SELECT '{_ACTOR}', {_REQUEUE_ACTION}, CAST(job_id AS text), :now
            FROM {schema.jobs} j WHERE {chosen} ORDER BY j.sequence""",
        **values,
    )
    channel = f"{schema.name}_hints"
    if db.is_postgres and len(channel.encode()) < 64:
        # The hint that an enqueue sends. Without it a worker waits for its next poll.
        db.rows(
            "SELECT pg_notify(:channel, queue) FROM unnest(CAST(:queues AS text[])) queue",
            channel=channel,
            queues=sorted({queue for (queue,) in queues}),
        )


def has_history(db: Database, schema: Schema) -> bool:
    """The policy is not stored, but with history on even an enqueue leaves a transition."""
    return bool(schema.transitions and db.rows(f"SELECT 1 FROM {schema.transitions} LIMIT 1"))


def _record_transitions(
    db: Database, schema: Schema, chosen: str, count: int, values: dict[str, Any]
) -> None:
    log = schema["job_transitions"]
    of_job = f"FROM {log} t WHERE t.job_id = j.job_id"
    # On Postgres a position must come from the column's default, for the observers' sake.
    column = position = ""
    if not db.is_postgres:
        column = ", position"
        position = (
            f", {_reserve_positions(db, schema, count)} + row_number() OVER (ORDER BY sequence)"
        )
    ordinals = db.rows(
        f"""INSERT INTO {log} (job_id, ordinal, recorded_at, state, attempt{column})
            SELECT job_id, (SELECT coalesce(max(ordinal) + 1, 0) {of_job}), :now, 0, 0{position}
            FROM {schema.jobs} j WHERE {chosen} ORDER BY j.sequence RETURNING ordinal""",
        **values,
    )
    if max(ordinals, default=(0,))[0] < _KEPT_TRANSITIONS:
        return
    # A longer history shows that the application has raised its cap, and is left for it to trim.
    db.rows(
        f"""DELETE FROM {log} WHERE (job_id, ordinal) IN (
                SELECT job_id, min(ordinal) FROM {log} j WHERE {chosen}
                GROUP BY job_id HAVING count(*) = {_KEPT_TRANSITIONS + 1})""",
        ids=values["ids"],
    )


def _reserve_positions(db: Database, schema: Schema, count: int) -> int:
    """The position after which `count` are free. SQLite has one writer, so they stay free."""
    if counter := schema.get("transition_position"):
        update = f"UPDATE {counter} SET position = position + {count} RETURNING position - {count}"
        if (last := db.value(update)) is None:
            raise StoreError(f"{counter.name} has lost its row. Run BackWave's migrations.")
        return int(last)
    return int(db.value(f"SELECT coalesce(max(position), 0) FROM {schema.transitions}"))
