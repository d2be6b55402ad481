"""Reads and changes Procrastinate's jobs."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jobctl.backends.counting import merged
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.shared_messages import guard_finding
from jobctl.backends.sql import Database, SqlStore, doctor
from jobctl.backends.sql.driver_errors import Violation
from jobctl.backends.sql.layout import Ids, stored_ids
from jobctl.backends.sql.times import from_unix
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.batches import job_batches
from jobctl.common.option_values import known_keys
from jobctl.errors import NotEditable
from jobctl.formats.guard_records import FailureRecord
from jobctl.model import (
    PARKED,
    Count,
    Edit,
    Job,
    Payload,
    Record,
    Repair,
    Schedule,
    Selection,
    SkipReason,
    State,
)
from jobctl.systems.procrastinate import edits
from jobctl.systems.procrastinate.drain_gaps import drain_gaps
from jobctl.systems.procrastinate.locks import (
    LockWaiters,
    QueueingLockConflicts,
    count_locked,
    lock_holder_and_waiters,
    locked_by_newer_job,
    mask_lock,
)
from jobctl.systems.procrastinate.recent import first_id_since
from jobctl.systems.procrastinate.release_differences import CHANNELS
from jobctl.systems.procrastinate.schema import JOBS, Schema

_INSTALL = (
    "Call jobctl.guards.procrastinate.install(app) in workers and producers, or put "
    "`python -m jobctl.guards.procrastinate_auto` before their commands."
)
_NO_RECORDS = Finding(
    "workers",
    "note",
    "The guard has no table for its workers, so their queues and releases are unknown",
    "Upgrade the guard, and run one worker as a role that may create tables.",
)
_STANDING_GAPS = (
    Gap(
        Unseen.FAILURE_CAUSES,
        "Procrastinate does not record why a job failed.",
        f"{_INSTALL} Or give --registry for a verdict.",
    ),
)
_PAUSED_WORKER_IS_STOPPED = (
    "A guarded worker that was only paused may go on with its job, but can no longer end it."
)
_PAUSED_WORKER_GOES_ON = (
    "A worker with no guard looks silent while it shuts down, is paused or is blocked. If it goes "
    "on, nothing stops it from finishing or failing its job."
)
_ABORTED = "someone has asked to abort it"
_TO_END_ABORTED = "Remove it with `{jobctl} discard --stalled --id ID`."
_STAYS_STALLED = "A job that someone has asked to abort comes back stalled, and will not run."
_LOCKS_STAY = "Each job keeps its lock and its queueing lock."
_HOLDS_UP = "A job that waits for its due time holds up those behind it with the same lock."
_SAME_TICK = "the periodic task of the new name has made its own job for that time"


class JobLocation(NamedTuple):
    """A job's `native`. Most jobs have neither lock, and their requeue asks about none."""

    has_lock: bool
    has_queueing_lock: bool


def _location(job: Job) -> JobLocation:
    """Return which locks a job has. One from an archive may have either."""
    return job.native if isinstance(job.native, JobLocation) else JobLocation(True, True)


class ProcrastinateStore(SqlStore):
    """Procrastinate's tables in one Postgres schema."""

    def __init__(self, db: Database, schema: Schema, defined: Sequence[Schedule]) -> None:
        traits = Traits(
            "procrastinate",
            schema.name,
            how_to_unschedule="take away its @app.periodic decorator, and deploy",
            runs_after_requeue="one more run, plus any retries that it has not used up",
            can_reset_attempts=True,
            sees_stalls=schema.release.has_heartbeats,
            repairs=frozenset(Repair),
            internal_names=("builtin:procrastinate.", "procrastinate.builtin_tasks."),
            refuses_writes=db.refuses_writes,
        )
        super().__init__(db, schema.layout(), traits)
        self.schema, self._defined = schema, defined
        self._queueing_locks = QueueingLockConflicts(db, schema)
        self.guard_records = schema.guard

    def state_filter(self, states: frozenset[State]) -> str:
        return f"NOT {self.schema.has_status(set(State) - states)}"

    def recent_filter(self, since: datetime) -> str:
        return f"j.id >= {first_id_since(self.db, self.schema, since)}"

    def count(self, where: str, parameters: Mapping[str, Any], *, timed: bool) -> list[Count]:
        """Count the jobs, then split the due ones that have a lock into ready and blocked."""
        with self.db.reading():
            counts = super().count(where, parameters, timed=timed)
            settled = [count for count in counts if count.state is not State.BLOCKED]
            if len(settled) < len(counts):
                settled += count_locked(
                    self.db, self.schema, self.layout, where, parameters, timed=timed
                )
        return merged(settled)

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        waiting = LockWaiters(self.db, self.schema)
        for jobs in job_batches(super().jobs(selection, details=details)):
            free = waiting.first_in_line([job.id for job in jobs if job.state is State.BLOCKED])
            if free:
                for job in jobs:
                    if job.id in free:
                        job.state = State.READY
            yield from jobs

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        record, *locks = extras
        job.native = JobLocation(*locks)
        if record and (failure := FailureRecord.load(record)):
            job.reason, job.error = failure.reason, failure.error

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        # Either way the job is waiting, which is all that is asked, and asked for every batch.
        states = super().states(jobs).items()
        return {job_id: State.READY if s is State.BLOCKED else s for job_id, s in states}

    def schedules(self) -> list[Schedule]:
        deployed = self.schema.workers.schedules()
        rows = self.db.rows(f"SELECT DISTINCT task_name, periodic_id FROM {self.schema.defers}")
        fired = {f"{name}:{part}" if part else name: name for name, part in sorted(rows)}
        for each in deployed:
            fired.pop(each.id, None)
        # The registry's own definitions stand for these, and have their arguments too.
        defined = {(each.id, each.version) for each in self._defined}
        return [
            *(each for each in deployed if (each.id, each.version) not in defined),
            *(Schedule(key, name, None, inferred=True) for key, name in fired.items()),
        ]

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        return drain_gaps(self.db, self.schema, names)

    def fleet(self) -> Fleet:
        return self.schema.workers.fleet()

    def store_gaps(self) -> list[Gap]:
        return [*super().store_gaps(), *_STANDING_GAPS]

    def describe(self, job: Job) -> dict[str, Any]:
        events = self.db.rows(
            f"SELECT type::text, {self.db.unix('at')} FROM {self.schema.events}"
            " WHERE job_id = :id ORDER BY id",
            id=job.id,
        )
        record = self.dump([job]).get(job.id, {})
        row, [guarded] = record.get("row", {}), record.get("guard") or [{}]
        failure = FailureRecord.load(guarded.get("record")) if job.state is State.DEAD else None
        return {
            **({"traceback": failure.traceback} if failure else {}),
            "priority": row.get("priority"),
            **self._describe_lock(job, record),
            "runs": sum(event == "started" for event, _ in events),
            "history": [{"at": from_unix(at), "event": event} for event, at in events],
            # Applications build their locks from a job's arguments.
            "private": {name: row.get(name) for name in ("lock", "queueing_lock")},
        }

    def _describe_lock(self, job: Job, record: Record) -> dict[str, Any]:
        """Return a job's masked lock for `show`, with its holder or how many it blocks."""
        if not (lock := record.get("row", {}).get("lock")):
            return {}
        try:
            shown = mask_lock(lock, self.payload_of(record).kwargs)
        except NotEditable:
            shown = "..."
        first, waiting = lock_holder_and_waiters(self.db, self.schema, job.id)
        if first in (None, job.id):
            return {"lock": shown, "blocks": waiting or None}
        for holder in self.jobs(Selection(ids=frozenset([str(first)])), details=True):
            state = "stalled" if holder.stalled else holder.state
            held = {"job": holder.id, "state": state, "worker": holder.holder}
            return {"lock": shown, "lock_holder": held}
        return {"lock": shown}

    def examine(self) -> list[Finding]:
        db, schema = self.db, self.schema
        read = [schema.jobs, schema.events, schema.defers, *filter(None, [schema.workers.table])]
        release = schema.release.name
        findings = [
            doctor.server(db),
            Finding("system", "ok", f"Procrastinate in the schema {schema.name}: {release}"),
            *doctor.privileges(
                db,
                read=[*read, *schema.guard.tables, *schema.workers.guard_tables],
                requeue=[(schema.jobs, "UPDATE"), (schema.events, "INSERT")],
            ),
            *doctor.missing_index(
                db, schema.jobs, schema.jobs.columns["task_name"], "a drain check"
            ),
        ]
        if not doctor.can_read(findings):
            return findings
        findings.append(guard_finding(schema.guard.last_worker(), db.now(), _INSTALL))
        if schema.guard.tables and not schema.workers.guard_tables:
            findings.append(_NO_RECORDS)
        return findings

    def plan_requeue(self, plan: WritePlan) -> None:
        """Also skip the jobs that are being aborted, or whose locks keep them from waiting."""
        super().plan_requeue(plan)
        if locked := [job for job in plan.remaining if _location(job).has_lock]:
            ids = locked_by_newer_job(
                self.db, self.schema, self.ids(locked), hold=not plan.is_dry_run
            )
            plan.skip(ids, SkipReason.CONFLICT)
        if not plan.is_dry_run:
            return
        plan.skip(self._being_aborted(plan.jobs), SkipReason.PROTECTED, _ABORTED, _TO_END_ABORTED)
        if unique := [job for job in plan.remaining if _location(job).has_queueing_lock]:
            plan.skip(self._queueing_locks.of_stored(self.ids(unique)), SkipReason.CONFLICT)
        self._note_take_back(plan)

    def plan_delete(self, plan: WritePlan) -> None:
        super().plan_delete(plan)
        self._note_take_back(plan)

    def plan_restore(self, plan: WritePlan) -> None:
        """In a dry run, also skip the waiting jobs whose queueing lock another job has taken.

        In a write, the table's unique index refuses them.
        """
        super().plan_restore(plan)
        if plan.is_dry_run:
            unparked = (job for job in plan.remaining if job.state not in PARKED)
            rows = {job.id: self._row(job.record or {}) for job in unparked}
            waiting = {key: row for key, row in rows.items() if not _has_abort_request(row)}
            plan.skip(self._queueing_locks.of_archived(waiting), SkipReason.CONFLICT)
            if len(waiting) < len(rows):
                plan.notes.append(_STAYS_STALLED)

    def _requeue_restored(self, jobs: Sequence[Job]) -> None:
        """Leave stalled the jobs that are being aborted, since a ready job cannot be."""
        if others := [job for job in jobs if not _has_abort_request(self._row(job.record or {}))]:
            super()._requeue_restored(others)

    def _note_take_back(self, plan: WritePlan) -> None:
        """Say what a worker that was only paused can still do to a job that is taken from it."""
        if plan.is_dry_run and plan.edit.takes_back:
            notes = {
                _PAUSED_WORKER_IS_STOPPED if job.holder in self._guarded else _PAUSED_WORKER_GOES_ON
                for job in plan.jobs
            }
            plan.notes += sorted(notes)

    @cached_property
    def _guarded(self) -> set[str]:
        """The ids of the guarded workers."""
        return {each.id for each in self.fleet().workers if each.guarded}

    def _being_aborted(self, jobs: Sequence[Job]) -> list[str]:
        """Return the running jobs that are being aborted, which Procrastinate would not retry."""
        test = "j.abort_requested" if self.schema.release.has_abort_flag else "status = 'aborting'"
        return self._select_ids([job for job in jobs if job.state is State.RUNNING], test)

    def plan_replace(self, plan: WritePlan) -> None:
        """Also skip a periodic job if the task of its new name has a job for the same time."""
        super().plan_replace(plan)
        if not plan.is_dry_run:
            return
        jobs, edit = plan.jobs, plan.edit
        if any(any(_location(job)) for job in jobs):
            plan.notes.append(_LOCKS_STAY)
        if edit.due and not edit.is_due_now and any(_location(job).has_lock for job in jobs):
            plan.notes.append(_HOLDS_UP)
        if not edit.name:
            return
        rows = self.db.rows(
            f"""SELECT own.job_id::text FROM {self.schema.defers} own
                JOIN {self.schema.defers} other USING (periodic_id, defer_timestamp)
                WHERE {self.db.among("own.job_id", "ids")}
                AND other.task_name = :name AND other.id <> own.id""",
            ids=self.ids(jobs),
            name=edit.name,
        )
        plan.skip((job_id for (job_id,) in rows), SkipReason.CONFLICT, _SAME_TICK)

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        edits.require_valid_names(row := record["row"], edit)
        payload = payload and edits.as_stored(payload)
        if payload and any(_location(job)):
            edits.require_same_locks(row, self.payload_of(record), payload.call)
        return super().revised(job, record, edit, payload)

    def replace(self, plan: WritePlan) -> None:
        jobs = plan.remaining
        super().replace(plan)
        due = "j.status = 'todo' AND (j.scheduled_at > now()) IS NOT TRUE"
        source = f"SELECT id, queue_name FROM {self.schema.jobs} j WHERE {self.id_filter} AND {due}"
        self._run_and_notify(source, self.ids(jobs))

    def requeue(self, plan: WritePlan) -> None:
        """Do as procrastinate_retry_job_v2 (3.10) does, and wake the workers.

        Triggers add the events.
        """
        edit = plan.edit
        changes = "status = 'todo', scheduled_at = now(), attempts = "
        # A job that never reached its handler has no attempt to pay for.
        spent = f"({self.schema.guard.parked_as(State.QUARANTINED)} IS NOT TRUE)::int"
        changes += "0" if edit.reset_attempts else f"attempts + {spent}"
        if self.schema.release.has_abort_flag:
            # A job that failed while being aborted keeps this flag, which `todo` does not allow.
            changes += ", abort_requested = false"
        if edit.takes_back and "worker_id" in self.schema.jobs.columns:
            changes += ", worker_id = NULL"  # by which a guard knows that the job is not its own
        update = f"UPDATE {self.schema.jobs} j SET {changes} WHERE {self.id_filter}"
        self._run_and_notify(f"{update} RETURNING id, queue_name", self.ids(plan.remaining))

    def _run_and_notify(self, statement: str, ids: Ids) -> None:
        """Run a statement, and notify the workers of each `queue_name` that it returns."""
        channels = ", ".join(f"'{every}', '{one}' || queue_name" for every, one in CHANNELS)
        self.db.rows(
            f"""WITH due AS ({statement})
                SELECT pg_notify(
                    channel, json_build_object('type', 'job_inserted', 'job_id', min(id))::text)
                FROM due, unnest(ARRAY[{channels}]) channel
                WHERE octet_length(channel) < 64 GROUP BY channel""",
            ids=ids,
        )

    def insert(self, records: Mapping[str, Record]) -> None:
        db, schema, workers = self.db, self.schema, self.schema.workers.table
        known = {row[0] for row in db.rows(f"SELECT id FROM {workers}")} if workers else set()
        super().insert(
            {job_id: _without_lost_worker(record, known) for job_id, record in records.items()}
        )
        waiting = {
            key: each for key, each in records.items() if each["row"].get("status") == "todo"
        }
        if not waiting:
            return
        ids = stored_ids(db, self.layout.id, waiting)
        # Triggers have given these the events of a new job, beside their own.
        own = (
            str(event.get("id")) for each in waiting.values() for event in each.get("events", ())
        )
        db.rows(
            f"DELETE FROM {schema.events} WHERE job_id = ANY(:ids) AND id <> ALL(:own)",
            ids=ids,
            own=stored_ids(db, schema.events.columns["id"], own),
        )
        if locked_by_newer_job(db, schema, ids, hold=True):
            raise Violation("A newer job runs with its lock.", SkipReason.CONFLICT)


def _has_abort_request(row: Record) -> bool:
    """Return whether someone has asked to abort the job of an archived row."""
    return bool(row.get("abort_requested")) or row.get("status") == "aborting"


def _without_lost_worker(record: Record, workers: set[int]) -> Record:
    """Return the record without its `worker_id` if that worker has left, as it would be."""
    row = record.get("row")
    if isinstance(row, dict) and isinstance(row.get("worker_id"), int):
        worker = row["worker_id"] if row["worker_id"] in workers else None
        return {**record, "row": {**row, "worker_id": worker}}
    return record


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return [table.schema for table in db.tables_named(JOBS, namespace)]


def attach(db: Database, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[procrastinate]")
    return ProcrastinateStore(db, Schema(db, namespace), options.app or ())
