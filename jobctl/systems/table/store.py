"""Reads and moves the rows of an application's own table."""

import base64
import re
from collections.abc import Collection, Mapping, Sequence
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
from jobctl.backends.sql.workers import holders
from jobctl.backends.store import Finding, Options, Preview, Store, Traits
from jobctl.common.batches import batched
from jobctl.errors import JobctlError, UsageError
from jobctl.model import PARKED, Action, Edit, Job, Payload, Record, Repair, SkipReason, State
from jobctl.systems.table.claims import Claims, is_set
from jobctl.systems.table.clock import Clock
from jobctl.systems.table.settings import Settings, find_column, read_settings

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
_UNFENCED = "jobctl cannot shut out a worker of your table. If it is only paused, it will go on."


class TableStore(SqlStore):
    def __init__(self, db: Database, namespace: str, table: Table, settings: Settings) -> None:
        self.db = db
        self._columns = columns = settings.columns_of(table)
        self._clock = clock = Clock(db, table, columns)
        self._claims = claims = Claims(db, table, settings, columns, clock)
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
        is_running = f"({self._is({State.RUNNING})} OR {self._is_locked()})"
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
            unrouted=self._unrouted(),
            stalled=f"{is_running} AND {claims.has_lapsed}" if claims.can_lapse else "false",
            holder=f"CASE WHEN {is_running} THEN nullif({self._text('holder')}, '') END",
            heard_at=claims.heard_at,
            extras=(f"{claims.heard_at} IS NULL",),
            due_at=clock.instant("due_at"),
            failed_at=clock.instant("failed_at"),
            enqueued_at=clock.instant("enqueued_at"),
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
            refuses_writes=db.refuses_writes or (None if self._values({State.READY}) else no_ready),
        )
        super().__init__(db, layout, traits)

    def _settable(self, table: Table, name: str) -> Column:
        column = find_column(table, name) or self._columns.get(name)
        if column is None:
            raise UsageError(f"[table.requeue] sets '{name}', but {table.name} has no such column.")
        if column in (self._columns[role] for role in ("id", "payload", "state")):
            raise UsageError(f"[table.requeue] may not set '{name}'. Remove it.")
        return column

    def _text(self, role: str) -> str:
        return f"CAST({self._columns.get(role, 'NULL')} AS text)"

    def _unrouted(self) -> str:
        said = [self._text(role) for role in ("reason", "error") if role in self._columns]
        tests = [
            f"lower({each}) LIKE '{start}%'"
            for each in said
            for start in ("no_handler", "nohandler")
        ]
        return f"({self._attempts()} > 0 AND ({' OR '.join(tests)}))" if tests else "false"

    def _attempts(self) -> str:
        column = self._columns.get("attempts")
        if column is None:
            return "CAST(NULL AS integer)"
        return str(column) if column.is_integer else f"CAST({column} AS bigint)"

    def _values(self, states: Collection[State]) -> list[str]:
        return [value for value, state in self._states.items() if state in states]

    def _is(self, states: Collection[State]) -> str:
        column = self._columns["state"]
        stored = column if column.labels else self._text("state")
        values = ", ".join(map(self.db.literal, self._values(states)))
        return f"{stored} IN ({values})" if values else "false"

    def _is_locked(self) -> str:
        return f"({self._claims.is_locked} AND {self._is(_WAITING)})"

    def _state_sql(self) -> str:
        is_later = f"{self._clock.instant('due_at')} > {self.db.now_sql}"
        return state_case(
            (self._is_locked(), State.RUNNING),
            (self._is({State.READY}), waiting_case(is_later, self._attempts())),
            *((self._is({state}), state) for state in reversed(State) if state is not State.READY),
        )

    def holding(self, states: frozenset[State]) -> str:
        wanted = states | {State.READY} if states & _WAITING else states
        locked = f" OR {self._is_locked()}" * (State.RUNNING in states and "lock" in self._columns)
        return f"({self._is(set(State) - wanted)}) IS NOT TRUE{locked}"

    def unknown_state(self, native_states: Sequence[str]) -> JobctlError:
        return UsageError(
            f"The table '{self.layout.table.name}' has jobs in a state that is not mapped: "
            f"{', '.join(native_states)}. Add each under [table.states] in jobctl.toml, "
            'as in ready = ["new"] or done = ["ok"].'
        )

    def complete(self, job: Job, extras: Sequence[Any]) -> None:
        if job.state is State.RUNNING and extras[0]:
            job.stalled = None
        if job.reason and not re.fullmatch(r"[A-Za-z_-]{1,40}", job.reason):
            # Prose can quote values, so it is masked as an error is.
            job.reason, job.error = None, ": ".join(filter(None, (job.reason, job.error)))
        if job.state not in PARKED:
            job.reason = None
        elif not job.reason and (start := _REASON.match(job.error or "")):
            job.reason = _reason(job.state, start[1])

    def move(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        columns, db = self._columns, self.db
        parameters: dict[str, Any] = {"ready": self._stored(State.READY)}
        changes = {columns["state"]: ":ready"}
        if "attempts" in columns and (edit.reset_attempts or not edit.takes_back):
            changes[columns["attempts"]] = "0"
        if "due_at" in columns:
            changes[columns["due_at"]], parameters["now"] = ":now", self._clock.written(db.now())
        if "failed_at" in columns and not columns["failed_at"].required:
            changes[columns["failed_at"]] = "NULL"
        changes |= self._claims.release()
        for number, (column, value) in enumerate(self._constants.items()):
            changes[column] = f":c{number}"
            is_native = value is None or (not db.is_postgres and isinstance(value, int | float))
            parameters[f"c{number}"] = value if is_native else str(value)
        # Where a view computes the state, the other columns are what bring a job back.
        changes = {column: sql for column, sql in changes.items() if column.writable} or changes
        assignments = ", ".join(f"{quote(column.name)} = {sql}" for column, sql in changes.items())
        # A SQLite table may ask that a conflict delete the other row.
        update = "UPDATE" if db.is_postgres else "UPDATE OR ABORT"
        db.rows(
            f"{update} {self.layout.table} SET {assignments} WHERE {self.written}",
            ids=self.ids(jobs),
            **parameters,
        )
        # A trigger can decline an update without an error, and a lock may have stayed set.
        waiting = ", ".join(str(STATES.index(state)) for state in _WAITING)
        is_left = f"AND coalesce({self.layout.state}, -1) NOT IN ({waiting})"
        if self._select("1", self.ids(jobs), tail=is_left):
            raise Violation("The row is not ready after its requeue.", SkipReason.PROTECTED)
        return {}

    def _stored(self, state: State) -> str | int:
        value = self._values({state})[0]
        # A SQLite column with no type would keep digits as text.
        is_number = not self._columns["state"].type and _is_digits(value)
        return int(value) if is_number else value

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        skips, notes, details = super().preview(jobs, edit)
        held = self._perhaps_held(jobs, edit)
        return Preview(
            {**skips, **dict.fromkeys(held, SkipReason.CLAIMED)},
            [*notes, *[_UNFENCED] * edit.takes_back],
            {**details, **held},
        )

    def _perhaps_held(self, jobs: Sequence[Job], edit: Edit) -> dict[str, str]:
        """Waiting jobs that a column may mark as claimed. A later claim changes the token."""
        waiting = [job for job in jobs if job.state in _WAITING]
        if not waiting or edit.to is Action.RESTORE:
            return {}
        return {
            job_id: f"its {column.name} is set. If that marks a claim, name it as lock under "
            "[table.columns]; if the state does, set running under [table.states]"
            for column in reversed(self._claims.suspects)
            for job_id, _ in self._select("1", self.ids(waiting), tail=f"AND {is_set(column)}")
        }

    def protections(self) -> Mapping[str, str]:
        return {
            f"{table.name}.{column} refers to it": (
                f"EXISTS (SELECT 1 FROM {table} r WHERE r.{quote(column)} = j.{quote(refers_to)})"
            )
            for table, column, refers_to in self.layout.table.referrers
        }

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        was, row = record["row"], super().revised(job, record, edit, payload)["row"]
        state = State.READY if edit.is_due_now else State.SCHEDULED
        # With a state of its own for later jobs, a table may run any ready one at once.
        has_state = state is State.READY or (state in self._declared and job.state is State.READY)
        if edit.due and has_state and self._values({state}) and "state" in self.layout.editable:
            row[self._columns["state"].name] = self._stored(state)
        for role, text in (("wire_name", edit.name), ("queue", edit.queue)):
            if text and not self.db.is_postgres:
                name = self._columns[role].name
                row[name] = _typed_like(was[name], text)
        return {"row": row}

    def written_due(self, at: datetime) -> object:
        return self._clock.written(at)

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        schedules = Gap(Unseen.SCHEDULES, "Whatever your application enqueues on a schedule.")
        return [schedules, *self._untraced()]

    def _untraced(self) -> list[Gap]:
        if "enqueued_at" not in self._columns:
            what = "The table does not show when jobs were enqueued."
            return [
                Gap(
                    Unseen.RECENT_ENQUEUES,
                    what,
                    "Set enqueued_at under [table.columns], or add --ignore unseen.",
                )
            ]
        finished = f"SELECT 1 FROM {self.layout.table} j WHERE {self._is({State.FINISHED})} LIMIT 1"
        what = "The table holds no finished job, so one that has just run may have left no trace."
        step = "Keep finished rows for the quiet period, or add --ignore unseen."
        return [] if self.db.rows(finished) else [Gap(Unseen.RECENT_ENQUEUES, what, step)]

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
        return Fleet(holders(self), Gap(Unseen.WORKERS, what))

    def standing_gaps(self) -> list[Gap]:
        gaps = super().standing_gaps()
        if self._values({State.FAILED}):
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
    """SQLite finds a value only by its own type, which a column need not convert it to."""
    if isinstance(stored, dict) and "blob" in stored:
        return {"blob": base64.b64encode(text.encode()).decode()}
    return int(text) if isinstance(stored, int) and _is_digits(text) else text


def _reason(state: State, spelling: str) -> str | None:
    letters = re.sub("[-_ ]", "", spelling.lower())
    return next((w for w in _REASONS.get(state, ()) if w.replace("-", "") == letters), None)


def _token(db: Database, table: Table) -> str:
    """Any write to the row changes it, whichever columns the table has."""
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
        table = next(iter(tables.values()))
        raise UsageError(
            f"The table '{table.name}' has no column {', '.join(settings.missing_from(table))}. "
            f"Map jobctl's names under [table.columns] to these: {', '.join(table.columns)}."
        )
    return found


def attach(db: Database, namespace: str, options: Options) -> Store:
    settings = read_settings(options.table)
    return TableStore(db, namespace, _candidates(db, namespace, settings)[namespace], settings)


def _candidates(db: Database, namespace: str | None, settings: Settings) -> dict[str, Table]:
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
