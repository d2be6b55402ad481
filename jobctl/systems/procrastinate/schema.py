"""Procrastinate's tables, and what their rows mean."""

from jobctl.backends.sql import Database, Layout, Table, state_case, waiting_case
from jobctl.errors import StoreError
from jobctl.model import PARKED, State
from jobctl.systems.procrastinate.guard_records import GuardTables
from jobctl.systems.procrastinate.release_differences import release_of
from jobctl.systems.procrastinate.workers import Workers

JOBS = "procrastinate_jobs"

STATUSES = {
    "todo": {State.READY, State.SCHEDULED, State.RETRYING, State.BLOCKED},
    "doing": {State.RUNNING},
    "aborting": {State.RUNNING},
    "failed": set(PARKED),
    "succeeded": {State.FINISHED},
    "cancelled": {State.FINISHED},
    "aborted": {State.FINISHED},
}

# What an edit changes, since most edits leave no event.
_EDITED = (
    "concat_ws('/', j.task_name, j.queue_name, date_part('epoch', j.scheduled_at), j.args::text)"
)


class Schema:
    """One installation's tables, its release, and the readers of its workers and guards."""

    def __init__(self, db: Database, name: str) -> None:
        def required(table: str) -> Table:
            if found := db.table(name, table):
                return found
            raise StoreError(f"The schema '{name}' lacks {table}. Run Procrastinate's migrations.")

        self.name = name
        self.jobs = required(JOBS)
        self.release = release_of(db, self.jobs)
        self.events = required("procrastinate_events")
        self.defers = required("procrastinate_periodic_defers")
        self.workers = Workers(db, self.jobs, self.release)
        self.guard = GuardTables(db, name, self.events)

    def has_status(self, states: set[State]) -> str:
        """Return SQL for the rows whose status can mean nothing but `states`."""
        words = [f"'{w}'" for w, means in STATUSES.items() if means <= states]
        return f"j.status IN ({', '.join(words)})" if words else "false"

    def layout(self) -> Layout:
        """Return the layout. It calls every due job with a lock `blocked`; `locks` refines it."""
        columns, guard = self.jobs.columns, self.guard
        due = state_case(("j.lock IS NULL", State.READY), ("true", State.BLOCKED))
        return Layout(
            table=self.jobs,
            id=columns["id"],
            key=columns["id"],
            payload=columns["args"],
            wire_name="j.task_name",
            queue="j.queue_name",
            state=state_case(
                ("j.status = 'todo'", waiting_case("j.scheduled_at > now()", "j.attempts", due)),
                (self.has_status({State.FINISHED}), State.FINISHED),
                (guard.parked_as(State.QUARANTINED), State.QUARANTINED),
                (guard.parked_as(State.DEAD), State.DEAD),
                (self.has_status(set(PARKED)), State.FAILED),
                (self.has_status({State.RUNNING}), State.RUNNING),
            ),
            native_state="j.status::text",
            # Not xmin: a worker that shuts down rewrites every job that it has run.
            token=f"concat_ws('/', j.attempts, e.latest, hashtextextended({_EDITED}, 0))",
            editable={
                "name": columns["task_name"],
                "queue": columns["queue_name"],
                "due": columns["scheduled_at"],
            },
            attempts="j.attempts",
            stalled=self.workers.stalled,
            holder=self.workers.holder,
            last_seen_at=self.workers.last_seen_at("e.started_at"),
            started_at=f"""CASE WHEN {self.has_status({State.RUNNING})} THEN (
                SELECT max(at) FROM {self.events} WHERE job_id = j.id AND type = 'started') END""",
            due_at="j.scheduled_at",
            failed_at="CASE WHEN j.status = 'failed' THEN e.failed_at END",
            enqueued_at="e.deferred_at",
            enqueued_in_order=True,
            # A job that is failed without having started gets the event `cancelled`. On 2.x, one
            # that fails while it is being aborted gets none.
            joins=f"""CROSS JOIN LATERAL (
                SELECT max(id) AS latest, min(at) FILTER (WHERE type = 'deferred') AS deferred_at,
                       max(at) FILTER (WHERE type = 'started') AS started_at,
                       max(at) FILTER (WHERE type IN ('failed', 'cancelled', 'abort_requested'))
                           AS failed_at
                FROM {self.events} WHERE job_id = j.id) e""",
            extras=(guard.record, "j.lock IS NOT NULL", "j.queueing_lock IS NOT NULL"),
            dependents={
                "events": (self.events, "job_id"),
                **({"guard": (guard.parked, "job_id")} if guard.parked else {}),
            },
        )
