"""Reads, requeues and repairs the jobs of django-tasks-db."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from jobctl.backends.gaps import Gap, Unseen, newer_schema
from jobctl.backends.liveness import Fleet
from jobctl.backends.sql import Database, SqlStore, doctor
from jobctl.backends.sql.layout import Ids, stored_ids
from jobctl.backends.sql.payloads import stored_bytes
from jobctl.backends.sql.pruning import pruning_gaps
from jobctl.backends.sql.workers import workers_of_running_jobs
from jobctl.backends.sql.write_plan import WritePlan
from jobctl.backends.store import Finding, Options, Store, Traits
from jobctl.common.option_values import duration, known_keys
from jobctl.errors import NotEditable, UsageError
from jobctl.formats import lossless_json
from jobctl.formats.payload import load_json, stamped
from jobctl.formats.tracebacks import read_traceback
from jobctl.model import (
    PARKED,
    Call,
    CheckResult,
    Edit,
    Job,
    Payload,
    Record,
    Repair,
    Selection,
    SkipReason,
    State,
    Unreadable,
    Verdict,
)
from jobctl.systems.django_tasks.schema import JOBS, STATUSES, Schema

_DEFAULT_RETENTION = timedelta(days=14)  # of prune_db_task_results
_USUALLY_KEPT = timedelta(days=1)  # it takes whole days
_CLOCK_CHANGE = timedelta(hours=1)
_LONGEST_QUEUE = 32
_UUID_PARTS = ((1, 8), (9, 4), (13, 4), (17, 4), (21, 12))
_NO_CALL = Unreadable(Verdict.UNDECODABLE, "args_kwargs lacks its list args or its mapping kwargs")
_NO_MIGRATION = "jobctl cannot tell the table's version. Let this role read django_migrations."
_PAUSED_WORKER_GOES_ON = (
    "jobctl cannot shut out a db_worker. If it is only slow or paused, it will go on."
)
_RAN_TO_THE_END = (
    "it would do its work again: such jobs ran to their end, and failed only because their result "
    "could not be stored"
)


class JobLocation(NamedTuple):
    """A parked job's `native`."""

    ran_to_the_end: bool = False  # it failed only because its result could not be stored


def _location(job: Job) -> JobLocation:
    return job.native if isinstance(job.native, JobLocation) else JobLocation()


def _note_take_back(plan: WritePlan) -> None:
    """Warn that a worker goes on with a job that is taken from it."""
    if plan.edit.takes_back:
        plan.notes.append(_PAUSED_WORKER_GOES_ON)


class DjangoTasksStore(SqlStore):
    """The table of django-tasks-db, on Postgres or SQLite."""

    def __init__(
        self,
        db: Database,
        schema: Schema,
        retention: timedelta | None,
        backends: Mapping[str, Sequence[str]] | None,
    ) -> None:
        """`backends` are the project's, each with the queues that it takes: none for any."""
        self._schema, self._backends = schema, backends
        self._retention = _DEFAULT_RETENTION if retention is None else retention
        unknown = None if schema.migration else _NO_MIGRATION
        traits = Traits(
            "django-tasks",
            schema.jobs.schema,
            runs_after_requeue="one more run",
            expiry_assumed=retention is None,
            sees_stalls=False,
            repairs=frozenset(Repair),
            refuses_writes=schema.schema_problem() or db.refuses_writes or unknown,
        )
        super().__init__(db, schema.layout(), traits)
        if not db.is_postgres:  # which stores an id without the hyphens that Django shows
            self.id_sql = " || '-' || ".join(f"substr(j.id, {at}, {n})" for at, n in _UUID_PARTS)

    def _stored_id(self, job_id: str) -> str:
        """Return an id as the table has it. SQLite stores it without hyphens."""
        return job_id if self.db.is_postgres else job_id.replace("-", "")

    def ids(self, jobs: Sequence[Job]) -> Ids:
        return stored_ids(self.db, self.layout.id, [self._stored_id(job.id) for job in jobs])

    def where(self, selection: Selection) -> tuple[str, dict[str, Any]]:
        return super().where(replace(selection, ids=frozenset(map(self._stored_id, selection.ids))))

    def state_filter(self, states: frozenset[State]) -> str:
        others = ", ".join(words for words, means in STATUSES.items() if not means & states)
        return f"j.status NOT IN ({others})" if others else "true"

    def recent_filter(self, since: datetime) -> str:
        # As stored, since SQLite is slow to convert each row's time. Local time can go back.
        at = since if self.db.is_postgres else since - _CLOCK_CHANGE
        return f"j.enqueued_at >= {self.db.literal(self._schema.stored_time(at))}"

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        for job in super().jobs(selection, details=details):
            assert isinstance(job.body, str | bytes)
            job.body = _read_call(load_json(job.body))
            yield job

    def add_details(self, job: Job, extras: Sequence[Any]) -> None:
        if job.state not in PARKED:
            return
        raised = read_traceback(job.error or "")[-1]
        job.error, functions = raised.message or None, [each.function for each in raised.frames]
        job.native = JobLocation(ran_to_the_end="set_successful" in functions[:3])
        if job.state is State.DEAD:
            job.reason = "exhausted"
        elif functions[1:2] == ["task"] and functions[2:3] != ["using"]:
            job.reason = Verdict.NO_HANDLER.value
        else:
            job.reason = Verdict.UNDECODABLE.value
        if self._retention and job.failed_at and job.failed_at.year < 9000:
            job.expires_at = job.failed_at + self._retention

    def objections(self, jobs: Sequence[Job]) -> Mapping[str, CheckResult]:
        if self._backends is None:
            return {}
        queues = {job.queue for job in jobs}
        doubtful = {
            q for q in queues for name in self._stored_backends if self._backend_problem(name, q)
        }
        if not (jobs := [job for job in jobs if job.queue in doubtful]):
            return {}
        backends = dict(self._select("j.backend_name", self.ids(jobs)))
        return {
            job.id: CheckResult(Verdict.UNDECODABLE, refusal)
            for job in jobs
            if job.id in backends
            and (refusal := self._backend_problem(backends[job.id], job.queue))
        }

    @cached_property
    def _stored_backends(self) -> list[str]:
        return self.db.distinct(self.layout.table, "j.backend_name")

    def _backend_problem(self, backend: str, queue: str | None) -> str | None:
        """Return why the project's settings refuse this backend or queue, if they do."""
        if (queues := (self._backends or {}).get(backend)) is None:
            return f"TASKS has no database backend '{backend}'"
        is_taken = not queues or queue in queues
        return None if is_taken else f"the backend '{backend}' lacks '{queue}' among its QUEUES"

    def drain_gaps(self, names: frozenset[str]) -> list[Gap]:
        what = "Django Tasks has no schedules, so any that enqueues it is elsewhere."
        gaps = [*newer_schema(self._schema.schema_problem()), Gap(Unseen.SCHEDULES, what)]
        if self._retention:
            gaps += pruning_gaps(self._schema.kept_since(), self.now(), _USUALLY_KEPT)
        return gaps

    def fleet(self) -> Fleet:
        what = "Django Tasks shows only the workers that hold a job, and not whether they live."
        return Fleet(workers_of_running_jobs(self), Gap(Unseen.WORKERS, what))

    def describe(self, job: Job) -> dict[str, Any]:
        row = self.dump([job]).get(job.id, {}).get("row", {})
        return {
            **({"finished_at": row.get("finished_at")} if job.state is State.FINISHED else {}),
            "backend": row.get("backend_name"),
            **{name: row.get(name) for name in ("priority", "started_at")},
            "traceback": row.get("traceback") or None,
        }

    def examine(self) -> list[Finding]:
        db, schema, jobs = self.db, self._schema, self._schema.jobs
        system = (
            schema.schema_problem() or f"Django Tasks at migration {schema.migration or 'unknown'}"
        )
        return [
            doctor.server(db),
            Finding("system", "problem" if schema.schema_problem() else "ok", system),
            *doctor.privileges(
                db, read=[jobs, *filter(None, [schema.migrations])], requeue=[(jobs, "UPDATE")]
            ),
            *doctor.missing_index(db, jobs, jobs.columns["task_path"], "a drain check"),
            *schema.index_findings(),
        ]

    def plan_requeue(self, plan: WritePlan) -> None:
        """Also skip, as unsafe, the jobs that failed only after their handler had returned."""
        super().plan_requeue(plan)
        finished = [job.id for job in plan.remaining if _location(job).ran_to_the_end]
        plan.skip(finished, SkipReason.UNSAFE, _RAN_TO_THE_END)
        _note_take_back(plan)

    def plan_delete(self, plan: WritePlan) -> None:
        super().plan_delete(plan)
        _note_take_back(plan)

    def requeue(self, plan: WritePlan) -> None:
        """Reset each job to how it was enqueued, but keep `worker_ids`. Django has no retry."""
        self.db.rows(
            f"""UPDATE {self.layout.table} SET status = '{self._schema.ready}', started_at = NULL,
                    finished_at = NULL, exception_class_path = '', traceback = ''
                WHERE {self.id_filter_for_writes}""",
            ids=self.ids(plan.remaining),
        )

    def payload_of(self, record: Record) -> Call:
        if isinstance(call := _read_call(self._wrapper(record)), Unreadable):
            raise NotEditable(call.detail)
        return call

    def _wrapper(self, record: Record) -> Any:
        """Return a record's parsed `args_kwargs`."""
        column = self.layout.payload
        return lossless_json.loads(stored_bytes(column, self._row(record).get(column.name, "")))

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        if len(edit.queue or "") > _LONGEST_QUEUE:
            raise NotEditable(f"a queue's name has at most {_LONGEST_QUEUE} characters")
        revised = super().revised(job, record, edit, None)
        if payload:
            call = stamped(payload.call, payload.version) if payload.version else payload.call
            wrapper = self._wrapper(record) | {"args": call.args, "kwargs": call.kwargs}
            revised["row"]["args_kwargs"] = lossless_json.write_call("{}", Call((), wrapper))
        return revised

    def stored_due_time(self, at: datetime) -> object:
        return self._schema.stored_time(at)


def _read_call(wrapper: Any) -> Call | Unreadable:
    """Return the arguments in a parsed `args_kwargs`, or why they cannot be read."""
    if type(wrapper) is not dict:
        return wrapper if isinstance(wrapper, Unreadable) else _NO_CALL
    args, kwargs = wrapper.get("args"), wrapper.get("kwargs")
    return Call(args, kwargs) if type(args) is list and type(kwargs) is dict else _NO_CALL


def detect(db: Database, namespace: str | None, options: Options) -> list[str]:
    return [table.schema for table in db.tables_named(JOBS, namespace)]


def attach(db: Database, namespace: str, options: Options) -> Store:
    settings = known_keys(options.table, ("retention", "time_zone"), "[django-tasks]")
    given = settings.get("retention")
    retention = None if given is None else duration(given, "retention under [django-tasks]")
    try:
        zone = ZoneInfo(str(settings.get("time_zone", "UTC")))
    except (LookupError, ValueError, OSError):
        raise UsageError(
            "time_zone under [django-tasks] is not known. Give a name such as Europe/Paris."
        ) from None
    [jobs] = db.tables_named(JOBS, namespace)
    return DjangoTasksStore(db, Schema(db, jobs, zone), retention, options.app)
