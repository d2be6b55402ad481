"""Reads, requeues and cancels BackWave's jobs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from jobctl.backends.gaps import Gap, Unseen, newer_schema
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import Database, SqlStore, doctor, pauses
from jobctl.backends.sql.layout import STATES, stored_ids
from jobctl.backends.sql.payload_versions import body_sql
from jobctl.backends.sql.pruning import pruning_gaps
from jobctl.backends.sql.times import from_unix
from jobctl.backends.sql.workers import workers_of_running_jobs
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.option_values import stated_retention
from jobctl.formats.payload import version_of
from jobctl.model import PARKED, Job, Queue, Record, Repair, Schedule, SkipReason, State
from jobctl.systems.backwave import writes
from jobctl.systems.backwave.schema import CODES, Schema, find_table, state_word

_SIGNATURE = {"wire_name", "terminal_cause", "parents_remaining"}
_VERSIONS = "schema_version"
_DEFAULT_RETENTION = timedelta(days=14)
_SUCCEEDED_KEPT = timedelta(hours=24)  # by default
_MOST_RELATIVES = 1000
_LOST_LEASE = re.compile(r"Lease (expired|relinquished) on attempt \d+ \(attempt ceiling reached")
_NAMED_CHILDREN = 10
_CANCELLED = (
    "c.state = 4 AND c.terminal_at IS NOT NULL AND c.terminal_cause LIKE 'parent-failure:%'"
)


class BackWaveStore(SqlStore):
    """One BackWave installation, on Postgres or SQLite."""

    def __init__(self, db: Database, schema: Schema, retention: timedelta | None) -> None:
        self._schema = schema
        self._schema_problem = schema.schema_problem()
        self._retention = _DEFAULT_RETENTION if retention is None else retention
        traits = Traits(
            "backwave",
            schema.name,
            how_to_unschedule="remove it through BackWave, in the application that defines it",
            runs_after_requeue="a fresh retry budget",
            can_reset_attempts=True,
            reclaims=True,
            can_pause=True,
            repairs=frozenset({Repair.CANCEL}),
            expiry_assumed=retention is None,
            refuses_writes=self._schema_problem or db.refuses_writes,
        )
        super().__init__(db, schema.layout(), traits)

    def state_filter(self, states: frozenset[State]) -> str:
        if State.BLOCKED in states:
            others = [str(code) for code, (_, means) in CODES.items() if not means & states]
            return f"j.state NOT IN ({', '.join(others)})" if others else "true"
        codes = [code for code, (_, means) in CODES.items() if means & states]
        # BackWave's index of ended jobs is partial, on this condition.
        indexed = " AND j.terminal_at IS NOT NULL" if codes and min(codes) >= 3 else ""
        return f"j.state IN ({', '.join(map(str, codes)) or 'NULL'}){indexed}"

    def recent_filter(self, since: datetime) -> str:
        # A job ends after it is enqueued, and BackWave has an index on when it ended.
        at = self.db.instant(since) if self.db.is_postgres else self._schema.stored_time(since)
        return f"j.terminal_at >= {at}"

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        cause = job.error or ""
        if job.state is State.DEAD:
            job.reason = "crashed" if _LOST_LEASE.match(cause) else "exhausted"
        elif job.state is State.QUARANTINED:
            if cause.startswith(f"no handler registered for wire name '{job.wire_name}'"):
                job.reason = "no-handler"
            elif cause.startswith(f"payload for wire name '{job.wire_name}' no longer decodes"):
                job.reason = "undecodable"
        if self._retention and extras[0] is not None:
            job.expires_at = from_unix(extras[0] + self._retention.total_seconds())

    def schedules(self) -> list[Schedule]:
        if not (table := self._schema.get("schedules")):
            return []
        rows = self.db.rows(
            "SELECT schedule_id, wire_name, queue, cron || coalesce(' ' || time_zone_id, ''),"
            f" {body_sql(self.db, table.columns['payload'])} FROM {table} j ORDER BY schedule_id"
        )
        return [
            Schedule(schedule_id, name, version_of(body), queue, spec, body=body)
            for schedule_id, name, queue, spec, body in rows
        ]

    def store_gaps(self) -> list[Gap]:
        gaps = super().store_gaps() + pauses.unread_pauses(self._schema.get("queue_limits"))
        if not self._schema.parent_links and (links := self._schema.get("job_parents")):
            grants = doctor.missing_grants(self.db, [(links, "SELECT")])
            what = "This role cannot see which jobs wait for others, or are stuck."
            gaps.append(Gap(Unseen.DEPENDENCIES, what, " ".join(grants)))
        return gaps

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        gaps = newer_schema(self._schema_problem)
        any_job = f"SELECT 1 FROM {self._schema.jobs} LIMIT 1"
        if self.db.rows(any_job) and not writes.has_history(self.db, self._schema):
            what = "Job history is off, so the store does not show when waiting jobs were enqueued."
            gaps.append(Gap(Unseen.RECENT_ENQUEUES, what))
        return gaps + pruning_gaps(self._oldest_success(), self.now(), _SUCCEEDED_KEPT)

    def _oldest_success(self) -> datetime | None:
        """Return when the oldest succeeded job ended. A workflow's members are kept for longer."""
        ended = self.db.unix(self._schema.instant("terminal_at"))
        return from_unix(
            self.db.value(
                f"""SELECT {ended} FROM {self._schema.jobs}
                    WHERE state = 3 AND terminal_at IS NOT NULL AND workflow_id IS NULL
                    ORDER BY terminal_at LIMIT 1"""
            )
        )

    def fleet(self) -> Fleet:
        what = "BackWave shows only the workers that hold a lease, and the queues of those jobs."
        return Fleet(workers_of_running_jobs(self), Gap(Unseen.WORKERS, what))

    def describe(self, job: Job) -> dict[str, Any]:
        db, schema = self.db, self._schema
        history = schema.transitions and db.rows(
            f"SELECT {db.unix(schema.instant('recorded_at'))}, state, attempt, failure_detail"
            f" FROM {schema.transitions} j WHERE {self.id_filter} ORDER BY ordinal",
            ids=self.ids([job]),
        )
        record = self.dump([job]).get(job.id, {})
        return {
            **{name: record.get("row", {}).get(name) for name in ("schedule_id", "workflow_id")},
            "parents": self._relatives(job, "child_id", "parent_id"),
            "children": self._relatives(job, "parent_id", "child_id"),
            "history": [
                {"at": from_unix(at), "event": state_word(state), "attempt": attempt}
                for at, state, attempt, _ in history or ()
            ],
            "traceback": next((detail for *_, detail in reversed(history or ()) if detail), None),
            "private": {"tags": [[tag["key"], tag["value"]] for tag in record.get("tags", ())]},
        }

    def _relatives(self, job: Job, own: str, other: str) -> list[dict[str, Any]]:
        """Return the jobs in the column `other` of the links that have this job in `own`."""
        db, schema, layout = self.db, self._schema, self.layout
        is_own = db.among(own, "ids")
        links = []
        if schema.parent_links:
            links.append(f"SELECT {other} FROM {schema.parent_links} WHERE {is_own}")
        if (edges := schema.get("workflow_edges")) and edges.is_readable:
            workflow = f"SELECT workflow_id FROM {schema.jobs} j WHERE {self.id_filter}"
            links.append(
                f"SELECT {other} FROM {edges} WHERE workflow_id = ({workflow}) AND {is_own}"
            )
        if not links:
            return []
        rows = db.rows(
            f"""SELECT {self.id_sql}, j.wire_name, {layout.state} FROM {schema.jobs} j
                WHERE j.job_id IN ({" UNION ".join(links)})
                ORDER BY j.sequence LIMIT {_MOST_RELATIVES}""",
            ids=self.ids([job]),
        )
        return [{"id": key, "wire_name": name, "state": STATES[state]} for key, name, state in rows]

    def examine(self) -> list[Finding]:
        db, schema = self.db, self._schema
        read = ("jobs", "schema_version", "job_transitions", "job_tags", "schedules")
        read_to_plan = ("queue_limits", "workflow_edges")
        needs = {"jobs": "UPDATE", "job_transitions": "INSERT, DELETE", "operator_audit": "INSERT"}
        system = f"BackWave under the name {schema.name}, schema version {schema.version}"
        return [
            doctor.server(db),
            doctor.system(system, self._schema_problem),
            *doctor.privileges(
                db,
                read=list(filter(None, map(schema.get, (*read, *read_to_plan)))),
                requeue=[(t, wanted) for name, wanted in needs.items() if (t := schema.get(name))],
            ),
            *doctor.missing_index(
                db, schema.jobs, schema.jobs.columns["wire_name"], "a drain check"
            ),
        ]

    def queues(self) -> list[Queue]:
        return pauses.read_queues(self.db, self._schema.get("queue_limits"))

    def set_paused(self, queue: str, is_paused: bool) -> bool:
        return writes.set_paused(self.db, self._schema, queue, is_paused)

    def plan_requeue(self, plan: WritePlan) -> None:
        super().plan_requeue(plan)
        if plan.is_dry_run and self._has_cancelled_children:
            plan.notes += self._cancelled_children_notes(plan.jobs)

    @cached_property
    def _has_cancelled_children(self) -> bool:
        """Whether any job in the store was cancelled because its parent failed."""
        return bool(self.db.rows(f"SELECT 1 FROM {self._schema.jobs} c WHERE {_CANCELLED} LIMIT 1"))

    def _cancelled_children_notes(self, jobs: Sequence[Job]) -> Iterator[str]:
        """Yield notes on the jobs that were cancelled when these failed, and stay so."""
        table, ids = self._schema.jobs, self.ids(jobs)
        edges = self._schema.get("workflow_edges")
        members = edges and self.db.rows(
            f"""WITH RECURSIVE family (job_id, workflow_id, wire_name) AS (
                    SELECT job_id, workflow_id, CAST(NULL AS text) FROM {table} j
                    WHERE {self.id_filter} AND workflow_id IS NOT NULL
                    UNION
                    SELECT c.job_id, c.workflow_id, c.wire_name FROM family f
                    JOIN {edges} e ON e.workflow_id = f.workflow_id AND e.parent_id = f.job_id
                    JOIN {table} c ON c.job_id = e.child_id AND {_CANCELLED}
                )
                SELECT CAST(job_id AS text), wire_name, count(*) OVER () FROM family
                WHERE wire_name IS NOT NULL ORDER BY 2, 1 LIMIT {_NAMED_CHILDREN}""",
            ids=ids,
        )
        if members:
            named = ", ".join(f"{job_id} ({name})" for job_id, name, _ in members)
            if more := members[0][2] - len(members):
                named += f" and {more:,} more"
            yield (
                "Later steps of their workflows were cancelled, and will not come back. Only "
                f"BackWave shows them now: {named}."
            )
        # Outside a workflow the link is deleted. A child ends at the instant that its parent does,
        # but so does every job of the worker's batch.
        if self.db.rows(
            f"""SELECT 1 FROM {table} c
                WHERE {_CANCELLED} AND workflow_id IS NULL AND terminal_at IN (
                    SELECT terminal_at FROM {table} j
                    WHERE {self.id_filter} AND workflow_id IS NULL)
                LIMIT 1""",
            ids=ids,
        ):
            yield (
                "If a job was waiting for one of these, it was cancelled and will not come back. "
                "BackWave does not record whose child it was."
            )

    def requeue(self, plan: WritePlan) -> None:
        writes.requeue(self.db, self._schema, self.ids(plan.remaining))

    def plan_delete(self, plan: WritePlan) -> None:
        """Also skip the jobs that are linked to others, since their cancel cannot be undone."""
        super().plan_delete(plan)
        jobs = plan.remaining
        blocked = [job.id for job in jobs if job.state is State.BLOCKED]
        plan.skip(blocked, SkipReason.PROTECTED, "it waits for other jobs", _CANCEL_THERE)
        if waiting := [job for job in jobs if job.state not in PARKED]:
            if self.db.is_postgres and not plan.is_dry_run:
                # This lock keeps a new child from attaching meanwhile.
                self._select("1", self.ids(waiting), tail="FOR UPDATE")
            edges = self._schema["job_parents"]
            is_parent = f"EXISTS (SELECT 1 FROM {edges} WHERE parent_id = j.job_id)"
            parents = self._select_ids(waiting, is_parent)
            plan.skip(parents, SkipReason.PROTECTED, "other jobs wait for it", _CANCEL_THERE)
        members = self._select_ids(jobs, "j.workflow_id IS NOT NULL")
        why = "BackWave keeps a workflow's jobs together"
        plan.skip(members, SkipReason.PROTECTED, why, _LEAVE_TO_RETENTION)

    def delete(self, plan: WritePlan) -> None:
        """Delete parked jobs, and cancel waiting ones so that BackWave's observers hear of it."""
        jobs = plan.remaining
        if parked := [job for job in jobs if job.state in PARKED]:
            self._delete_rows(plan, parked)
        if waiting := [job for job in jobs if job.state not in PARKED]:
            writes.cancel(self.db, self._schema, self.ids(waiting))  # retention deletes them later

    def _present_ids(self, jobs: Sequence[Job]) -> list[str]:
        """Return the ids that are in the table, except those of jobs that jobctl has cancelled."""
        waiting = [job for job in jobs if job.state not in PARKED]
        cancelled = set(self._select_ids(waiting, writes.CANCELLED_HERE))
        return super()._present_ids([job for job in jobs if job.id not in cancelled])

    def insert(self, records: Mapping[str, Record]) -> None:
        """Undo the cancel of the jobs that jobctl cancelled, and insert the others."""
        db, column = self.db, self.layout.id
        tail = f"AND {writes.CANCELLED_HERE}"
        if db.is_postgres:
            tail += " FOR UPDATE"
        cancelled = dict(self._select("1", stored_ids(db, column, records), tail=tail))
        if cancelled:
            writes.uncancel(db, self._schema, stored_ids(db, column, cancelled))
        super().insert({key: record for key, record in records.items() if key not in cancelled})


_CANCEL_THERE = "Cancel it with BackWave's own Cancel, which sees to the jobs that depend on it."
_LEAVE_TO_RETENTION = "Cancel or requeue it in BackWave, whose retention removes an ended workflow."


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    if db.is_postgres:
        names = [table.schema for table in db.tables_named(_VERSIONS, namespace)]
    else:
        suffix = f"_{_VERSIONS}"
        names = [t.name.removesuffix(suffix) for t in db.tables if t.name.endswith(suffix)]
        names = [name for name in names if not namespace or name.lower() == namespace.lower()]
    # Many tools keep a table called schema_version.
    jobs = {name: find_table(db, name, "jobs") for name in names}
    return [name for name, table in jobs.items() if table and table.columns.keys() >= _SIGNATURE]


def attach(db: Database, namespace: str, options: Options) -> Store:
    retention = stated_retention(options.table, "backwave")
    return BackWaveStore(db, Schema(db, namespace), retention)
