"""The writes of BackWave's operator requeue, cancel and pause.

A write to jobs is made in the open transaction, once they are locked and their state is checked.
"""

from typing import Any

from jobctl.backends.sql import Database, pauses
from jobctl.backends.sql.layout import Ids
from jobctl.errors import StoreError
from jobctl.systems.backwave.schema import Schema

_KEPT_TRANSITIONS = 64
_CANCEL_ACTION, _REQUEUE_ACTION, _PAUSE_ACTION, _RESUME_ACTION = 0, 1, 3, 4
_ACTOR = "jobctl"
CANCELLED_HERE = f"j.state = 4 AND j.terminal_cause = '{_ACTOR}'"
_WAITING_AGAIN = "state = 0, terminal_at = NULL, terminal_cause = NULL"


def requeue(db: Database, schema: Schema, ids: Ids) -> None:
    """Make parked jobs due now, with no attempts used, and wake the workers."""
    no_retry_cause = ", retry_cause = NULL" if "retry_cause" in schema.jobs.columns else ""
    changes = f"""{_WAITING_AGAIN}, attempt = 0, due_time = :now, cancel_requested = false,
        lease_owner = NULL, lease_expiry = NULL {no_retry_cause}"""
    _wake(db, schema, _update_with_audit(db, schema, ids, changes, _REQUEUE_ACTION))


def cancel(db: Database, schema: Schema, ids: Ids) -> None:
    """Cancel Scheduled jobs that have no children."""
    changes = f"state = 4, terminal_at = :now, terminal_cause = '{_ACTOR}'"
    _update_with_audit(db, schema, ids, changes, _CANCEL_ACTION)


def uncancel(db: Database, schema: Schema, ids: Ids) -> None:
    """Undo `cancel`, which keeps the attempt and due time. It is audited as a requeue."""
    _wake(db, schema, _update_with_audit(db, schema, ids, _WAITING_AGAIN, _REQUEUE_ACTION))


def set_paused(db: Database, schema: Schema, queue: str, is_paused: bool) -> bool:
    """Pause or resume a queue in a transaction of its own, and return whether that changed it."""
    limits, audit = schema["queue_limits"], schema["operator_audit"]
    with pauses.pausing(db, [(limits, "SELECT, INSERT, UPDATE"), (audit, "INSERT")]):
        if db.is_postgres:
            # BackWave's own pause takes this lock on the queue.
            db.rows("SELECT pg_advisory_xact_lock(hashtext(:queue))", queue=queue)
        if not pauses.set_paused_column(db, limits, queue, is_paused):
            return False
        db.rows(
            f"""INSERT INTO {audit} (actor, action, target, recorded_at)
                VALUES ('{_ACTOR}', :action, :queue, :now)""",
            action=_PAUSE_ACTION if is_paused else _RESUME_ACTION,
            queue=queue,
            now=schema.stored_time(db.now()),
        )
    return True


def _update_with_audit(
    db: Database, schema: Schema, ids: Ids, changes: str, action: int
) -> list[str]:
    """Update the jobs, add a transition and an audit row for each, and return their queues."""
    chosen = db.among("j.job_id", "ids")
    values = {"ids": ids, "now": schema.stored_time(db.now())}
    update = f"UPDATE {schema.jobs} AS j SET {changes} WHERE {chosen} RETURNING queue"
    queues = db.rows(update, **values)
    if has_history(db, schema):
        _record_transitions(db, schema, chosen, len(queues), values)
    db.rows(
        f"""INSERT INTO {schema["operator_audit"]} (actor, action, target, recorded_at)
            SELECT '{_ACTOR}', {action}, CAST(job_id AS text), :now
            FROM {schema.jobs} j WHERE {chosen} ORDER BY j.sequence""",
        **values,
    )
    return sorted({queue for (queue,) in queues})


def _wake(db: Database, schema: Schema, queues: list[str]) -> None:
    """Notify the workers of these queues, on Postgres."""
    channel = f"{schema.name}_hints"
    if db.is_postgres and len(channel.encode()) < 64:
        # The hint that an enqueue sends. Without it a worker waits for its next poll.
        db.rows(
            "SELECT pg_notify(:channel, queue) FROM unnest(CAST(:queues AS text[])) queue",
            channel=channel,
            queues=queues,
        )


def has_history(db: Database, schema: Schema) -> bool:
    """Return whether job history is on. If it is, even an enqueue leaves a transition."""
    return bool(schema.transitions and db.rows(f"SELECT 1 FROM {schema.transitions} LIMIT 1"))


def _record_transitions(
    db: Database, schema: Schema, chosen: str, count: int, values: dict[str, Any]
) -> None:
    """Add each job's present state to its history, and trim that as BackWave does."""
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
            SELECT job_id, (SELECT coalesce(max(ordinal) + 1, 0) {of_job}),
                   :now, j.state, j.attempt{position}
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
    """Reserve `count` positions in SQLite's history, and return the one before them."""
    if counter := schema.get("transition_position"):
        update = f"UPDATE {counter} SET position = position + {count} RETURNING position - {count}"
        if (last := db.value(update)) is None:
            raise StoreError(f"{counter.name} has lost its row. Run BackWave's migrations.")
        return int(last)
    return int(db.value(f"SELECT coalesce(max(position), 0) FROM {schema.transitions}"))
