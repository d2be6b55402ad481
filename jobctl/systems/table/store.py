"""Reads and moves the rows of an application's own table."""

import base64
import re
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import (
    Column,
    Database,
    Layout,
    SqlStore,
    Table,
    doctor,
    state_case,
    waiting_case,
)
from jobctl.backends.sql.catalog import quote
from jobctl.backends.sql.driver_errors import Violation
from jobctl.backends.sql.layout import STATES
from jobctl.backends.sql.pruning import pruning_gaps
from jobctl.backends.sql.times import from_unix
from jobctl.backends.sql.workers import workers_of_running_jobs
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.batches import batched
from jobctl.errors import JobctlError, UsageError
from jobctl.model import PARKED, Edit, Job, Payload, Record, Repair, SkipReason, State
from jobctl.systems.table.claims import Claims, is_set
from jobctl.systems.table.settings import TableSettings, find_column, read_settings
from jobctl.systems.table.time_columns import TimeColumns

_REASON = re.compile(
    r"\s*(no[-_ ]?handler|undecodable|future[-_ ]?version|exhausted|crashed|expired)\b", re.I
)
_REASONS = {
    State.QUARANTINED: ("no-handler", "undecodable", "future-version"),
    State.DEAD: ("exhausted", "crashed", "expired"),
}
_is_digits = re.compile("-?[0-9]{1,18}").fullmatch
_WAITING = frozenset({State.READY, State.SCHEDULED, State.RETRYING})
_EDITABLE = {
    "name": "wire_name",
    "due": "due_at",
    **{role: role for role in ("queue", "version", "state")},
}
_WRITTEN_BY = {
    Repair.NAME: "wire_name",
    Repair.QUEUE: "queue",
    Repair.DUE: "due_at",
    Repair.PAYLOAD: "payload",
}
_PAUSED_WORKER_GOES_ON = (
    "jobctl cannot shut out a worker of your table. If it is only paused, it will go on."
)


class TableStore(SqlStore):
    """An application's own jobs table, as its `[table]` settings describe it."""

    def __init__(self, db: Database, namespace: str, table: Table, settings: TableSettings) -> None:
        self.db = db
        self._columns = columns = settings.columns_of(table)
        self._times = times = TimeColumns(db, table, columns)
        self._claims = claims = Claims(db, table, settings, columns, times)
        self._declared = settings.declared
        writable = {role: column for role, column in columns.items() if column.writable}
        lacking = {repair for repair, role in _WRITTEN_BY.items() if role not in writable}
        if "due_at" in writable and writable["due_at"].type == "date":
            lacking.add(Repair.DUE)  # it would drop the time of day, and the job run early
        labels = columns["state"].labels
        # Postgres refuses to compare an enum with a word that it lacks.
        self._states = {v: s for v, s in settings.states.items() if not labels or v in labels}
        self._constants = {
            self._settable(table, name): value for name, value in settings.requeue.items()
        }
        is_running = f"({self._state_in({State.RUNNING})} OR {self._is_locked()})"
        layout = Layout(
            table=table,
            id=columns["id"],
            key=columns["id"],
            payload=columns["payload"],
            wire_name=self._text("wire_name"),
            queue=self._text("queue"),
            state=self._state_sql(),
            native_state=self._text("state"),
            token=_token(db, table),
            version=str(columns["version"]) if "version" in columns else None,
            attempts=self._attempts(),
            reason=self._text("reason"),
            error=self._text("error"),
            unrouted=self._last_failure_is("no_handler", "nohandler"),
            undecodable=self._last_failure_is("undecodable"),
            stalled=f"{is_running} AND {claims.has_lapsed}" if claims.can_lapse else "false",
            holder=f"CASE WHEN {is_running} THEN nullif({self._text('holder')}, '') END",
            last_seen_at=claims.last_seen_at,
            started_at=f"CASE WHEN {is_running} THEN {claims.started_at} END",
            extras=(f"{claims.last_seen_at} IS NULL",),
            due_at=times.instant("due_at"),
            failed_at=times.instant("failed_at"),
            enqueued_at=times.instant("enqueued_at"),
            editable={role: writable[name] for role, name in _EDITABLE.items() if name in writable},
        )
        no_ready = "No stored value means `ready`. Set one under [table.states]."
        traits = Traits(
            "table",
            namespace,
            runs_after_requeue="a fresh retry budget"
            if "attempts" in columns
            else "as many runs as the application gives it",
            can_reset_attempts="attempts" in columns,
            retries_unrouted=True,
            sees_stalls=claims.can_lapse,
            repairs=frozenset(Repair) - lacking,
            refuses_writes=db.refuses_writes
            or (None if self._stored_values({State.READY}) else no_ready),
        )
        super().__init__(db, layout, traits)

    def _settable(self, table: Table, name: str) -> Column:
        """Return the column that `[table.requeue]` names, if a requeue may set it."""
        column = find_column(table, name) or self._columns.get(name)
        if column is None:
            raise UsageError(f"[table.requeue] sets '{name}', but {table.name} has no such column.")
        if column in (self._columns[role] for role in ("id", "payload", "state")):
            raise UsageError(f"[table.requeue] may not set '{name}'. Remove it.")
        return column

    def _text(self, role: str) -> str:
        """Return SQL for a column as text. It is null if the table has no such column."""
        return f"CAST({self._columns.get(role, 'NULL')} AS text)"

    def _last_failure_is(self, *starts: str) -> str:
        """Return SQL for whether a job has been tried, and its reason or error starts so."""
        said = [self._text(role) for role in ("reason", "error") if role in self._columns]
        tests = [f"lower({each}) LIKE '{start}%'" for each in said for start in starts]
        return f"({self._attempts()} > 0 AND ({' OR '.join(tests)}))" if tests else "false"

    def _attempts(self) -> str:
        """Return SQL for a job's attempts as an integer."""
        column = self._columns.get("attempts")
        if column is None:
            return "CAST(NULL AS integer)"
        return str(column) if column.is_integer else f"CAST({column} AS bigint)"

    def _stored_values(self, states: Collection[State]) -> list[str]:
        """Return the values of the state column that mean one of `states`."""
        return [value for value, state in self._states.items() if state in states]

    def _state_in(self, states: Collection[State]) -> str:
        """Return SQL for whether the state column means one of `states`."""
        column = self._columns["state"]
        stored = column if column.labels else self._text("state")
        values = ", ".join(map(self.db.literal, self._stored_values(states)))
        return f"{stored} IN ({values})" if values else "false"

    def _is_locked(self) -> str:
        """Return SQL for whether a worker has locked a row whose state says that it waits."""
        return f"({self._claims.is_locked} AND {self._state_in(_WAITING)})"

    def _state_sql(self) -> str:
        is_later = f"{self._times.instant('due_at')} > {self.db.now_sql}"
        return state_case(
            (self._is_locked(), State.RUNNING),
            (self._state_in({State.READY}), waiting_case(is_later, self._attempts())),
            *(
                (self._state_in({state}), state)
                for state in reversed(State)
                if state is not State.READY
            ),
        )

    def state_filter(self, states: frozenset[State]) -> str:
        wanted = states | {State.READY} if states & _WAITING else states
        condition = f"({self._state_in(set(State) - wanted)}) IS NOT TRUE"
        if State.RUNNING in states and "lock" in self._columns:
            condition += f" OR {self._is_locked()}"
        return condition

    def unknown_state(self, native_states: Sequence[str]) -> JobctlError:
        return UsageError(
            f"The table '{self.layout.table.name}' has jobs in a state that is not mapped: "
            f"{', '.join(native_states)}. Add each under [table.states] in jobctl.toml, "
            'as in ready = ["new"] or done = ["ok"].'
        )

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        if job.state is State.RUNNING and extras[0]:
            job.stalled = None
        if job.reason and not re.fullmatch(r"[A-Za-z_-]{1,40}", job.reason):
            # Prose can quote values, so it is masked as an error is.
            job.reason, job.error = None, ": ".join(filter(None, (job.reason, job.error)))
        if job.state not in PARKED:
            job.reason = None
        elif not job.reason and (start := _REASON.match(job.error or "")):
            job.reason = _reason(job.state, start[1])

    def _requeue_changes(self, edit: Edit) -> tuple[dict[Column, str], dict[str, Any]]:
        """Return the SQL that a requeue assigns to each column, and its parameters."""
        columns, db = self._columns, self.db
        parameters: dict[str, Any] = {"ready": self._stored_state(State.READY)}
        changes = {columns["state"]: ":ready"}
        if "attempts" in columns and (edit.reset_attempts or not edit.takes_back):
            changes[columns["attempts"]] = "0"
        if "due_at" in columns:
            changes[columns["due_at"]], parameters["now"] = (
                ":now",
                self._times.stored_time(db.now()),
            )
        if "failed_at" in columns and not columns["failed_at"].required:
            changes[columns["failed_at"]] = "NULL"
        changes |= self._claims.release()
        for number, (column, value) in enumerate(self._constants.items()):
            changes[column] = f":c{number}"
            is_native = value is None or (not db.is_postgres and isinstance(value, int | float))
            parameters[f"c{number}"] = value if is_native else str(value)
        return changes, parameters

    def requeue(self, plan: WritePlan) -> None:
        db, jobs = self.db, plan.remaining
        changes, parameters = self._requeue_changes(plan.edit)
        # Where a view computes the state, the other columns are what bring a job back.
        changes = {column: sql for column, sql in changes.items() if column.writable} or changes
        assignments = ", ".join(f"{quote(column.name)} = {sql}" for column, sql in changes.items())
        # A SQLite table may ask that a conflict delete the other row.
        update = "UPDATE" if db.is_postgres else "UPDATE OR ABORT"
        db.rows(
            f"{update} {self.layout.table} SET {assignments} WHERE {self.id_filter_for_writes}",
            ids=self.ids(jobs),
            **parameters,
        )
        # A trigger can decline an update without an error, and a lock may have stayed set.
        waiting = ", ".join(str(STATES.index(state)) for state in _WAITING)
        if self._select_ids(jobs, f"coalesce({self.layout.state}, -1) NOT IN ({waiting})"):
            raise Violation("The row is not ready after its requeue.", SkipReason.PROTECTED)

    def _stored_state(self, state: State) -> str | int:
        """Return the value to write to the state column for `state`."""
        value = self._stored_values({state})[0]
        # A SQLite column with no type would keep digits as text.
        is_number = not self._columns["state"].type and _is_digits(value)
        return int(value) if is_number else value

    def plan_requeue(self, plan: WritePlan) -> None:
        super().plan_requeue(plan)
        self._check_claims(plan)

    def plan_replace(self, plan: WritePlan) -> None:
        super().plan_replace(plan)
        self._check_claims(plan)

    def plan_delete(self, plan: WritePlan) -> None:
        """Also skip the jobs that a foreign key refers to."""
        super().plan_delete(plan)
        jobs = plan.remaining
        for table, column, refers_to in self.layout.table.referrers:
            link = f"r.{quote(column)} = j.{quote(refers_to)}"
            referred = self._select_ids(jobs, f"EXISTS (SELECT 1 FROM {table} r WHERE {link})")
            step = f"Delete or change the rows of {table.name} that do, and run this again."
            plan.skip(referred, SkipReason.PROTECTED, f"{table.name}.{column} refers to it", step)
        self._check_claims(plan)

    def _check_claims(self, plan: WritePlan) -> None:
        """Skip waiting jobs that a column may mark as claimed, and warn of taking a job back."""
        if not plan.is_dry_run:
            return  # a later claim changes the token
        if plan.edit.takes_back:
            plan.notes.append(_PAUSED_WORKER_GOES_ON)
        waiting = [job for job in plan.jobs if job.state in _WAITING]
        for column in reversed(self._claims.possible_locks):
            step = (
                "If that marks a claim, name it as lock under [table.columns]; if the state does, "
                "set running under [table.states]."
            )
            held = self._select_ids(waiting, is_set(column))
            plan.skip(held, SkipReason.CLAIMED, f"its {column.name} is set", step)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        was, row = record["row"], super().revised(job, record, edit, payload)["row"]
        state = State.READY if edit.is_due_now else State.SCHEDULED
        # With a state of its own for later jobs, a table may run any ready one at once.
        has_state = state is State.READY or (state in self._declared and job.state is State.READY)
        if (
            edit.due
            and has_state
            and self._stored_values({state})
            and "state" in self.layout.editable
        ):
            row[self._columns["state"].name] = self._stored_state(state)
        for role, text in (("wire_name", edit.name), ("queue", edit.queue)):
            if text and not self.db.is_postgres:
                name = self._columns[role].name
                row[name] = _typed_like(was[name], text)
        return {"row": row}

    def stored_due_time(self, at: datetime) -> object:
        return self._times.stored_time(at)

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        schedules = Gap(Unseen.SCHEDULES, "Whatever your application enqueues on a schedule.")
        return [schedules, *self._recent_enqueue_gaps()]

    def _recent_enqueue_gaps(self) -> list[Gap]:
        """Return a gap if the table may not show a job that was enqueued recently."""
        if "enqueued_at" not in self._columns:
            what = "The table does not show when jobs were enqueued."
            return [
                Gap(
                    Unseen.RECENT_ENQUEUES,
                    what,
                    "Set enqueued_at under [table.columns], or add --ignore unseen.",
                )
            ]
        finished = f"FROM {self.layout.table} j WHERE {self._state_in({State.FINISHED})}"
        first = self.db.unix(f"min({self.layout.enqueued_at})")
        if oldest := from_unix(self.db.value(f"SELECT {first} {finished}")):
            return pruning_gaps(oldest, self.now())
        what = "The table holds no finished job, so one that has just run may have left no trace."
        step = "Keep finished rows for the quiet period, or add --ignore unseen."
        return [Gap(Unseen.RECENT_ENQUEUES, what, step)]

    def fleet(self) -> Fleet:
        if "holder" not in self._columns:
            what = "The table does not show its workers."
            return Fleet(
                [],
                Gap(
                    Unseen.WORKERS,
                    what,
                    "If a column names them, set holder under [table.columns].",
                ),
            )
        what = "Your table shows only the workers that hold a job, and the queues of those jobs."
        return Fleet(workers_of_running_jobs(self), Gap(Unseen.WORKERS, what))

    def store_gaps(self) -> list[Gap]:
        gaps = super().store_gaps()
        if self._stored_values({State.FAILED}):
            what = "A `failed` row does not say whether the job reached its handler."
            remedy = "Have the worker store quarantined or dead, and map them in [table.states]."
            gaps.append(Gap(Unseen.FAILURE_CAUSES, what, remedy))
        return gaps

    def examine(self) -> list[Finding]:
        db, table, columns = self.db, self.layout.table, self._columns
        mapped = ", ".join(
            role if role == column.name else f"{role} = {column.name}"
            for role, column in columns.items()
        )
        return [
            doctor.server(db),
            Finding("system", "ok", f"The table {table.name}, with the columns {mapped}"),
            *doctor.privileges(db, read=[table], requeue=[(table, "UPDATE")]),
            *doctor.missing_index(db, table, columns["id"], "each page of jobs"),
            *doctor.missing_index(db, table, columns["wire_name"], "a drain check"),
        ]


def _typed_like(stored: object, text: str) -> object:
    """Return `text` in the SQLite type of `stored`, since SQLite compares by type too."""
    if isinstance(stored, dict) and "blob" in stored:
        return {"blob": base64.b64encode(text.encode()).decode()}
    return int(text) if isinstance(stored, int) and _is_digits(text) else text


def _reason(state: State, spelling: str) -> str | None:
    """Return jobctl's reason for an application's spelling, if it suits the state."""
    letters = re.sub("[-_ ]", "", spelling.lower())
    return next((w for w in _REASONS.get(state, ()) if w.replace("-", "") == letters), None)


def _token(db: Database, table: Table) -> str:
    """Return SQL for a token that any write to the row changes, whatever its columns."""
    if db.is_postgres:
        return "md5(CAST(ROW(j.*) AS text))" if table.is_view else "j.xmin::text"
    values = [f"CAST({column} AS blob)" for column in table.columns.values()]
    digests = (f"jobctl_digest({', '.join(some)})" for some in batched(values, 100))
    return " || ".join(digests)


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    settings = read_settings(options.table)
    tables = _candidates(db, namespace, settings)
    found = [space for space, table in tables.items() if not settings.missing_from(table)]
    if tables and not found and not settings.is_default:
        raise settings.missing_columns_error(next(iter(tables.values())))
    return found


def attach(db: Database, namespace: str, options: Options) -> Store:
    settings = read_settings(options.table)
    return TableStore(db, namespace, _candidates(db, namespace, settings)[namespace], settings)


def _candidates(db: Database, namespace: str | None, settings: TableSettings) -> dict[str, Table]:
    """Return the tables that have the configured name, by namespace."""
    name = settings.name
    if "." in name and not db.tables_named(name, None):
        schema, _, name = name.partition(".")
        namespace = schema if namespace is None else namespace
    if db.is_postgres:
        tables = db.tables_named(name, namespace) or db.tables_named(name.lower(), namespace)
        return {table.schema: table for table in tables}
    name = name.lower()
    by_prefix = {
        table.name[: -len(name)].removesuffix("_") or "main": table
        for table in db.tables
        if table.name.lower() == name or table.name.lower().endswith(f"_{name}")
    }
    # A table that the user has described is that very table, and not a look-alike.
    wanted = namespace or (None if settings.is_default else "main")
    return {
        prefix: table
        for prefix, table in by_prefix.items()
        if wanted is None or prefix.lower() == wanted.lower()
    }
