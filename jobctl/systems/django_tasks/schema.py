"""The table of django-tasks-db, and what its rows mean."""

from datetime import datetime, tzinfo

from jobctl.backends.sql import Database, Layout, Table, state_case
from jobctl.backends.sql.catalog import POSTGRES_OID, printable
from jobctl.backends.sql.times import from_unix
from jobctl.backends.store import Finding
from jobctl.errors import StoreError
from jobctl.model import State

APP = "django_tasks_database"
JOBS = f"{APP}_dbtaskresult"
NEWEST = 21  # migration

# NEW is from before migration 0016, and SUCCEEDED from before 0018.
_SUCCESSFUL = "'SUCCESSFUL', 'SUCCEEDED'"
STATUSES = {
    "'READY', 'NEW'": {State.READY, State.SCHEDULED},
    "'RUNNING'": {State.RUNNING},
    "'FAILED'": {State.QUARANTINED, State.DEAD},
    _SUCCESSFUL: {State.FINISHED},
}
# A job with no due time has the first instant of the year 9999, in the project's time zone.
_UNDATED = "j.run_after BETWEEN '9998-12-31' AND '9999-01-02'"

_LARGE = 100_000  # rows
_UNINDEXED_ROWS = f"""
    SELECT reltuples FROM pg_class c WHERE c.oid = {POSTGRES_OID} AND NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid
        AND pg_get_expr(indpred, indrelid) ~ '<>.*SUCCESSFUL')"""

# A handler can raise any class, so only the frames below the worker's show that it was not reached.
_WORKER = ", in run_task"
_SOURCE = r"\n(    [^\n]*\n)*"
_CALLERS = r"\W(django.tasks.(base|task)|asgiref.sync|concurrent.futures._base|contextlib)\.py"
_NOT_BOUND = rf'^{_WORKER}{_SOURCE}(  File "[^\n]*{_CALLERS}", [^\n]*{_SOURCE})+TypeError: '


class Schema:
    """The jobs table at its migration, and the SQL that reads it."""

    def __init__(self, db: Database, jobs: Table, zone: tzinfo) -> None:
        """`zone` is that of SQLite's times, which do not name theirs."""
        if "traceback" not in jobs.columns or "exception_data" in jobs.columns:
            raise StoreError("The Django Tasks table predates migration 0014. Run its migrations.")
        self._db, self._zone, self.jobs = db, zone, jobs
        self.migrations = table = db.table(jobs.schema, "django_migrations")
        query = f"SELECT max(substr(name, 1, 4)) FROM {table} WHERE app = '{APP}'"
        self.migration: str | None = db.value(query) if table and table.is_readable else None
        self._has_workers = "worker_ids" in jobs.columns
        self.ready = "READY" if self._has_workers else "NEW"

    def schema_problem(self) -> str | None:
        """Return why jobctl must not write to this table, or None if it knows its migration."""
        if not self.migration or self.migration <= f"{NEWEST:04}":
            return None
        return (
            f"The Django Tasks table is at migration {self.migration}, and jobctl knows up to "
            f"{NEWEST:04}, so it only reads. Upgrade jobctl."
        )

    def stored_time(self, at: datetime) -> str:
        """Return a time as Django writes it, since workers on SQLite compare times as text."""
        return str(at if self._db.is_postgres else at.astimezone(self._zone).replace(tzinfo=None))

    def _instant(self, column: str) -> str:
        if self._db.is_postgres:
            return f"j.{column}"
        return f"jobctl_instant(j.{column}, {self._db.literal(str(self._zone))})"

    def kept_since(self) -> datetime | None:
        """Return since when every queue has its successful jobs, or None if one has none.

        Pruning takes each queue of each backend by itself, and by default only `default`.
        """
        successful = f"status IN ({_SUCCESSFUL})"
        rows = self._db.rows(
            f"""SELECT queue_name, {self._db.unix(self._instant("oldest"))} FROM (
                    SELECT queue_name, min(finished_at) FILTER (WHERE {successful}) AS oldest
                    FROM {self.jobs} GROUP BY backend_name, queue_name) j"""
        )
        times = [oldest for _, oldest in rows]
        if None in times or "default" not in dict(rows):
            return None
        return from_unix(max(times))

    def index_findings(self) -> list[Finding]:
        """Return a note if every read of the unfinished jobs has to scan a large Postgres table.

        Django's own indexes cover only the jobs that are ready.
        """
        if not self._db.is_postgres:
            return []
        rows = self._db.value(_UNINDEXED_ROWS, schema=self.jobs.schema, name=self.jobs.name)
        if (rows or 0) < _LARGE:
            return []
        text = f"No index on unfinished jobs, so each read of them scans about {rows:,.0f} rows"
        fix = f"CREATE INDEX CONCURRENTLY ON {self.jobs} (id) WHERE status NOT IN ({_SUCCESSFUL});"
        return [Finding("index", "note", text, printable(fix))]

    def layout(self) -> Layout:
        db, columns = self._db, self.jobs.columns
        waiting, running, failed, finished = (f"j.status IN ({words})" for words in STATUSES)
        due_at = f"CASE WHEN NOT {_UNDATED} THEN {self._instant('run_after')} END"
        is_later = f"{due_at} > {db.now_sql}"
        is_unreached = self._is_unreached()
        whole_row = ", ".join(f"CAST({column} AS blob)" for column in columns.values())
        attempts, holder = "json_array_length(j.worker_ids)", "json_extract(j.worker_ids, '$[#-1]')"
        if db.is_postgres:
            attempts = "jsonb_array_length(jsonb_path_query_array(j.worker_ids, '$[*]'))"
            holder = "j.worker_ids ->> -1"
        editable = {"name": "task_path", "queue": "queue_name", "due": "run_after"}
        return Layout(
            table=self.jobs,
            id=columns["id"],
            key=columns["id"],
            payload=columns["args_kwargs"],
            wire_name="j.task_path",
            queue="j.queue_name",
            state=state_case(
                (waiting, state_case((is_later, State.SCHEDULED), ("true", State.READY))),
                (finished, State.FINISHED),
                (failed, state_case((is_unreached, State.QUARANTINED), ("true", State.DEAD))),
                (running, State.RUNNING),
            ),
            native_state="j.status",
            token="j.xmin::text" if db.is_postgres else f"jobctl_digest({whole_row})",
            stamp=self._stamp(),
            attempts=attempts if self._has_workers else "NULL",
            error=f"CASE WHEN {failed} THEN j.traceback END",
            holder=f"CASE WHEN {running} THEN {holder} END" if self._has_workers else "NULL",
            started_at=f"CASE WHEN {running} THEN {self._instant('started_at')} END",
            due_at=due_at,
            failed_at=f"CASE WHEN {failed} THEN {self._instant('finished_at')} END",
            enqueued_at=self._instant("enqueued_at"),
            editable={role: columns[name] for role, name in editable.items()},
        )

    def _is_unreached(self) -> str:
        """Return SQL for whether a job failed before its handler ran, by its traceback.

        The worker loads the `task` and its `task_result`, then makes the `call`.
        """
        db, find = self._db, "strpos" if self._db.is_postgres else "instr"

        def is_in(function: str) -> str:
            frame = db.literal(f", in {function}\n")
            return f"{find}(j.traceback, {frame}) > 0"

        frames = f"substr(j.traceback, {find}(j.traceback, '{_WORKER}'))"
        # The pattern is slow, so it comes last. Signals are `send`, also after the handler.
        return f"""CASE WHEN {is_in("call")}
            THEN j.exception_class_path = 'builtins.TypeError' AND {db.matches(frames, _NOT_BOUND)}
            ELSE ({is_in("task")} OR {is_in("task_result")}) AND NOT {is_in("send")} END"""

    def _stamp(self) -> str:
        """Return SQL for the version: `_v` among the keywords, or in a sole argument."""
        if self._db.is_postgres:
            return """coalesce(CASE
                WHEN j.args_kwargs -> 'args' -> 0 IS NULL OR j.args_kwargs -> 'kwargs' <> '{}'
                THEN j.args_kwargs -> 'kwargs' -> '_v'
                WHEN j.args_kwargs -> 'args' -> 1 IS NULL THEN j.args_kwargs -> 'args' -> 0 -> '_v'
                END::text, '1')"""
        is_sole = """json_extract(j.args_kwargs, '$.kwargs') = '{}'
            AND json_array_length(j.args_kwargs, '$.args') = 1"""
        place = f"j.args_kwargs, iif({is_sole}, '$.args[0]._v', '$.kwargs._v')"
        return f"""CASE coalesce(json_type({place}), '') WHEN '' THEN '1'
            WHEN 'integer' THEN CAST(json_extract({place}) AS text) ELSE 'null' END"""
