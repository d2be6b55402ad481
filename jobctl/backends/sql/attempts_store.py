"""A Store for Postgres tables in which a job's row keeps the error of each attempt.

Such a system retries every failure alike, a missing handler too, and then calls the job
`discarded`. Only its last error tells a quarantined job from a dead one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson

from jobctl.backends.gaps import Gap, Unseen, newer_schema
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import doctor
from jobctl.backends.sql.catalog import Table
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.layout import Layout, state_case, waiting_case
from jobctl.backends.sql.pruning import pruning_gaps
from jobctl.backends.sql.store import SqlStore
from jobctl.backends.sql.times import from_unix, unix_seconds
from jobctl.backends.sql.workers import workers_of_running_jobs
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Finding, Traits
from jobctl.errors import NotEditable
from jobctl.model import Edit, Job, Payload, Record, Repair, Schedule, State, Worker

_COLUMNS = {"id", "state", "queue", "args", "errors", "attempt", "max_attempts", "scheduled_at"}
_STATES = {
    "available": {State.READY, State.SCHEDULED, State.RETRYING},
    "scheduled": {State.SCHEDULED},
    "retryable": {State.RETRYING},
    "discarded": {State.QUARANTINED, State.DEAD},
    "completed": {State.FINISHED},
    "cancelled": {State.FINISHED},
}
_RESCUED = Gap(
    Unseen.RUNNING_JOBS, "A job that was rescued for its age while its first worker still runs it."
)
_UNSEEN_SCHEDULES = Gap(
    Unseen.SCHEDULES,
    "Periodic jobs are defined in code, and a rare one leaves no trace.",
    "If the code has none of this name, add --ignore schedules.",
)
_UNIQUE_INSERTS = Gap(
    Unseen.RECENT_ENQUEUES, "An insert of a unique job that was skipped because it has a twin."
)
_NO_ATTEMPT_LEFT = "It has no attempt left, so no worker will take it. A requeue gives it one."


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One system's words for the same things. SQL calls the jobs table `j`."""

    title: str  # the system's name, as messages spell it
    release: str  # of its schema, for `doctor`
    is_newer: bool
    schema_problem: str | None = None  # why its version is unknown
    retention: timedelta  # of discarded jobs, by default
    # States.
    running: str
    blocked: str
    waits_while_available: bool  # for its due time
    needs_attempt_left: bool  # a worker never takes a job that has used up its attempts
    # Columns.
    name: str
    meta: str
    created: str
    completed: str
    cancelled: str
    discarded: str
    # Keys of `meta`.
    periodic: str
    rescues: str | None
    # SQL.
    holder: str
    stalled: str | None = None
    last_seen_at: str = "NULL"
    retry_assignments: str  # what its own retry assigns, beyond the state, due time and attempts
    # Tests of a failure. The first of `dead_reasons` that holds is the reason why the job is dead.
    dead_reasons: Mapping[str, str]
    no_handler: str
    names_the_job: str  # a `no_handler` error is about the name that the job has now
    undecodable: str  # the error is one of decoding, which a handler might also have raised
    is_before_handler: str  # such an error cannot have come from the handler
    # The table of the leader's lease, and its column of worker ids.
    leader: tuple[Table | None, str]
    live_workers: Table | None  # the table that best shows which workers live
    more_tables: Sequence[Table | None]
    # As in `Traits`.
    can_pause: bool
    how_to_pause: str
    how_to_unschedule: str


def schemas_with(db: Database, table: str, namespace: str | None, *columns: str) -> list[str]:
    """Return the schemas that have a jobs table of this name, with these extra columns."""
    return [
        each.schema
        for each in db.tables_named(table, namespace)
        if each.columns.keys() >= {*_COLUMNS, *columns} and each.columns["state"].labels
    ]


def last_error(jobs: Table) -> str:
    """Return SQL for the error of the latest attempt. It is null if that recorded none."""
    is_array = jobs.columns["errors"].type == "_jsonb"
    last = "j.errors[cardinality(j.errors)]" if is_array else "j.errors -> -1"
    return f"(CASE WHEN {last} ->> 'attempt' = j.attempt::text THEN {last} ->> 'error' END)"


def if_readable_unlogged(db: Database, table: Table | None) -> Table | None:
    """Return an unlogged table if it can be read here. A replica has no copy of it."""
    return table if table and not db.server.is_standby and table.is_readable else None


def _missing_grant(table: Table | None) -> str | None:
    """Return the grant that this role needs to read a table, or None if it needs none."""
    return f"SELECT on {table.name}" if table and not table.is_readable else None


class AttemptsStore(SqlStore):
    """A Store for one such table, whose column names and states a `Dialect` gives."""

    unseen_schedules = _UNSEEN_SCHEDULES  # the gap of schedules that are defined in code

    def __init__(
        self, db: Database, jobs: Table, dialect: Dialect, retention: timedelta | None
    ) -> None:
        self.dialect = dialect
        self._recurring_names: list[str] | None = None
        self.retention = dialect.retention if retention is None else retention
        known = {**_STATES, dialect.running: {State.RUNNING}, dialect.blocked: {State.BLOCKED}}
        labels = jobs.columns["state"].labels
        # A state from a newer release holds up a drain.
        self._states = {label: known.get(label, {State.BLOCKED}) for label in labels}
        self._schema_problem = dialect.schema_problem
        if dialect.is_newer or not known.keys() >= set(labels):
            self._schema_problem = (
                f"{dialect.title}'s schema is newer than jobctl knows, so it only reads. "
                "Upgrade jobctl."
            )
        traits = Traits(
            dialect.title.lower(),
            jobs.schema,
            runs_after_requeue="one more run, plus any attempts that it has not used up",
            expiry_assumed=retention is None,
            sees_stalls=dialect.stalled is not None,
            grant_for_workers=_missing_grant(dialect.live_workers),
            retries_unrouted=True,
            frees_stuck=dialect.needs_attempt_left,
            repairs=frozenset(Repair),
            can_pause=dialect.can_pause,
            how_to_pause=dialect.how_to_pause,
            how_to_unschedule=dialect.how_to_unschedule,
            refuses_writes=self._schema_problem or db.refuses_writes,
        )
        super().__init__(db, _layout(db, jobs, dialect), traits)

    def state_filter(self, states: frozenset[State]) -> str:
        labels = (self.db.literal(each) for each, means in self._states.items() if means & states)
        return f"j.state IN ({', '.join(labels) or 'NULL'})"

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        if job.failed_at and self.retention:
            job.expires_at = from_unix(job.failed_at.timestamp() + self.retention.total_seconds())
        job.error = job.error and self.message_of(job.error)

    def message_of(self, error: str) -> str:
        """Return a stored error without its stack trace."""
        return error

    def recent_filter(self, since: datetime) -> str:
        # A job ends after it is enqueued, and the pruner needs an index on when it ended.
        dialect, at = self.dialect, _instant(self.layout.table, self.db.instant(since))
        return f"""j.{dialect.created} >= {at} AND (
            j.state = 'completed' AND j.{dialect.completed} >= {at}
            OR j.state = 'cancelled' AND j.{dialect.cancelled} >= {at})"""

    def schedules(self) -> list[Schedule]:
        if self._recurring_names is None:
            self._recurring_names = self._read_recurring_names()
        return [Schedule(name, name, None, inferred=True) for name in self._recurring_names]

    def _read_recurring_names(self) -> list[str]:
        """Return the names of the periodic jobs. With no index on `meta`, this scans the table."""
        marked = self.db.literal(f'{{"{self.dialect.periodic}": true}}')
        rows = self.db.rows(
            f"SELECT DISTINCT {self.layout.wire_name} FROM {self.layout.table} j"
            f" WHERE j.{self.dialect.meta} @> {marked} ORDER BY 1"
        )
        return [name for (name,) in rows]

    def renew(self) -> None:
        super().renew()
        self._recurring_names = None

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        standing = (_RESCUED, self.unseen_schedules, _UNIQUE_INSERTS)
        return [*newer_schema(self._schema_problem), *standing, *self.pruning_gaps()]

    def pruning_gaps(self) -> list[Gap]:
        """Return the gaps that the deletion of completed jobs leaves in recent enqueues."""
        jobs = self.layout.table
        oldest = f"(SELECT min({self.dialect.completed}) FROM {jobs} WHERE state = 'completed')"
        seconds = self.db.value(f"SELECT {self.db.unix(_instant(jobs, oldest))}")
        return pruning_gaps(from_unix(seconds), self.now())

    def fleet(self) -> Fleet:
        # With no heartbeat, a running job does not show that its queue is still read.
        workers = {each.id: replace(each, queues=None) for each in workers_of_running_jobs(self)}
        table, column = self.dialect.leader
        if if_readable_unlogged(self.db, table):
            is_current = f"{_instant(self.layout.table, 'expires_at')} > now()"
            for (leader,) in self.db.rows(f"SELECT {column} FROM {table} WHERE {is_current}"):
                workers[leader] = Worker(leader, guarded=False)  # its lease shows that it lives
        what = (
            f"{self.dialect.title} shows only its leader here, and the workers that have taken "
            "the running jobs, which may have gone since."
        )
        return Fleet(list(workers.values()), Gap(Unseen.WORKERS, what))

    def describe(self, job: Job) -> dict[str, Any]:
        values = f"to_jsonb(j.errors), j.max_attempts, j.priority, j.tags, j.{self.dialect.meta}"
        ended = f"coalesce(j.{self.dialect.completed}, j.{self.dialect.cancelled})"
        values += f", {self.db.unix(_instant(self.layout.table, ended))}"
        found = self._select(f"jsonb_build_array({values})::text", self.ids([job]))
        if not found:
            return {}
        errors, max_attempts, priority, tags, meta, ended_at = orjson.loads(found[0][1])
        errors = [e for e in errors if isinstance(e, dict)] if isinstance(errors, list) else []
        history = [
            {
                "at": from_unix(unix_seconds(each.get("at"))),
                "event": "failed",
                "attempt": each.get("attempt"),
                "error": self.message_of(str(each.get("error"))),
            }
            for each in errors
        ]
        last = str(errors[-1].get("trace") or errors[-1].get("error")) if errors else None
        return {
            **({"finished_at": from_unix(ended_at)} if job.state is State.FINISHED else {}),
            "max_attempts": max_attempts,
            "priority": priority,
            "history": history,
            "traceback": last if history and last != history[-1]["error"] else None,
            "private": {"tags": tags, self.dialect.meta: meta},
        }

    def examine(self) -> list[Finding]:
        db, jobs, dialect = self.db, self.layout.table, self.dialect
        system = f"{dialect.title} in the schema {jobs.schema}: {dialect.release}"
        read = [jobs, *filter(None, dialect.more_tables)]
        return [
            doctor.server(db),
            doctor.system(system, self._schema_problem),
            *doctor.privileges(db, read=read, requeue=[(jobs, "UPDATE")]),
            *doctor.missing_index(db, jobs, jobs.columns[dialect.name], "a drain check"),
        ]

    def plan_requeue(self, plan: WritePlan) -> None:
        super().plan_requeue(plan)
        if plan.is_dry_run and any(job.state is State.RUNNING for job in plan.jobs):
            plan.notes.append(f"{self.dialect.title} cannot stop a worker that was only paused.")

    def requeue(self, plan: WritePlan) -> None:
        """Make the writes of the system's own retry, or of its rescuer for a stalled job."""
        db, table, dialect = self.db, self.layout.table, self.dialect
        now, changes = _instant(table, "now()"), dialect.retry_assignments
        if plan.edit.takes_back and dialect.rescues:
            meta, key = dialect.meta, db.literal(dialect.rescues)
            so_far = f"CASE jsonb_typeof({meta} -> {key}) WHEN 'number' THEN {meta} ->> {key} END"
            count = f"jsonb_build_object({key}, coalesce(({so_far})::numeric, 0) + 1)"
            changes = f"{meta} = {meta} || {count}"
        db.rows(
            f"""UPDATE {table} j SET state = 'available', scheduled_at = {now},
                    max_attempts = greatest(max_attempts, attempt + 1), {changes}
                WHERE {self.id_filter}""",
            ids=self.ids(plan.remaining),
        )

    def has_unique_key(self, row: Record) -> bool:
        """Return whether the row has a hash of its name, and perhaps its queue and payload."""
        raise NotImplementedError

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        revised = super().revised(job, record, edit, payload)
        row, was = revised["row"], record["row"]
        is_other = payload or any(row[each] != was[each] for each in (self.dialect.name, "queue"))
        if is_other and self.has_unique_key(row):
            raise NotEditable("its unique key would no longer match it")
        if edit.due:
            row["state"] = "available" if edit.is_due_now else "scheduled"
        return revised

    def stored_due_time(self, at: datetime) -> object:
        # A column with no zone drops the offset unread.
        return at.astimezone(UTC).isoformat()


def _instant(jobs: Table, time: str) -> str:
    """Return SQL that turns a stored time into an instant, or back. With no zone it is UTC."""
    has_zone = jobs.columns["scheduled_at"].type == "timestamptz"
    return time if has_zone else f"({time} AT TIME ZONE 'UTC')"


def _layout(db: Database, jobs: Table, dialect: Dialect) -> Layout:
    """Return the layout of a jobs table in this dialect."""
    columns, due_at = jobs.columns, _instant(jobs, "j.scheduled_at")
    is_running, is_discarded = f"j.state = '{dialect.running}'", "j.state = 'discarded'"
    never_decoded = f"{dialect.undecodable} AND {dialect.is_before_handler}"
    failures = [
        *((test, reason, State.DEAD) for reason, test in dialect.dead_reasons.items()),
        (dialect.no_handler, "no-handler", State.QUARANTINED),
        (never_decoded, "undecodable", State.QUARANTINED),
        (dialect.undecodable, "undecodable", State.DEAD),
        ("true", "exhausted", State.DEAD),
    ]
    reasons = " ".join(f"WHEN {test} THEN '{reason}'" for test, reason, _ in failures)
    available = waiting_case(f"{due_at} > now()", "j.attempt")
    has_failed = "j.attempt > 0 AND j.state IN ('retryable', 'available')"
    is_spent = "j.attempt >= j.max_attempts AND j.state IN ('available', 'scheduled', 'retryable')"
    roles = {"name": dialect.name, "queue": "queue", "due": "scheduled_at", "state": "state"}
    return Layout(
        table=jobs,
        id=columns["id"],
        key=columns["id"],
        payload=columns["args"],
        wire_name=f"j.{dialect.name}",
        queue="j.queue",
        state=state_case(
            ("j.state = 'available'", available if dialect.waits_while_available else State.READY),
            ("j.state = 'scheduled'", State.SCHEDULED),
            ("j.state IN ('completed', 'cancelled')", State.FINISHED),
            ("j.state = 'retryable'", State.RETRYING),
            (is_running, State.RUNNING),
            (is_discarded, state_case(*((test, state) for test, _, state in failures))),
            ("true", State.BLOCKED),
        ),
        native_state="j.state::text",
        token="j.xmin::text",
        attempts="j.attempt",
        reason=f"CASE WHEN {is_discarded} THEN CASE {reasons} END END",
        error=last_error(jobs),
        unrouted=f"{has_failed} AND {dialect.no_handler} AND {dialect.names_the_job}",
        undecodable=f"{has_failed} AND {dialect.undecodable}",
        stuck=is_spent if dialect.needs_attempt_left else "false",
        why_stuck=_NO_ATTEMPT_LEFT,
        stalled=f"{is_running} AND {dialect.stalled}" if dialect.stalled else "false",
        holder=f"CASE WHEN {is_running} THEN {dialect.holder} END",
        last_seen_at=f"CASE WHEN {is_running} THEN CAST({dialect.last_seen_at} AS timestamptz) END",
        started_at=f"CASE WHEN {is_running} THEN {_instant(jobs, 'j.attempted_at')} END",
        due_at=due_at,
        failed_at=f"CASE WHEN {is_discarded} THEN {_instant(jobs, f'j.{dialect.discarded}')} END",
        enqueued_at=_instant(jobs, f"j.{dialect.created}"),
        editable={role: columns[name] for role, name in roles.items()},
    )
