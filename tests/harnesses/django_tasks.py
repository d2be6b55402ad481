"""django-tasks-db's own migrations and worker. Failed jobs get tracebacks that the worker wrote."""

import json
import uuid
from datetime import UTC, datetime
from typing import ClassVar

from jobctl.model import State
from tests.harnesses.base import from_now
from tests.support import django_tasks as library
from tests.support.django_tasks import JOBS
from tests.support.sql import SqlHarness, stamped, unstamped
from tests.support.workers import RECORDED, forked_worker

UNDATED = datetime(9999, 1, 1, tzinfo=UTC)
COLUMNS = """status, enqueued_at, started_at, finished_at, args_kwargs, priority, task_path,
    worker_ids, queue_name, backend_name, run_after, exception_class_path, traceback"""
STATUSES = {State.RUNNING: "RUNNING", State.FINISHED: "SUCCESSFUL"}
STATUSES |= dict.fromkeys((State.QUARANTINED, State.DEAD), "FAILED")


class DjangoTasks(SqlHarness):
    system = "django-tasks"
    states = frozenset({State.READY, State.SCHEDULED, *STATUSES})
    features = frozenset({"edit", "cancel", "expiry"})
    learnt: ClassVar[dict] = {}  # from the library, once for each engine

    def __init__(self, url, namespace=None):
        self.schema = namespace or "public"
        super().__init__(url, self.schema)
        if self.engine in self.learnt:
            with self.sql.transaction():
                for statement in self.learnt[self.engine]:
                    self.sql(statement)
        else:
            statements = library.in_a_fork(library.migration_statements, url, self.schema)
            self.learnt[self.engine] = [
                each.replace(f'"{self.schema}".', "") for each in statements
            ]
        if "failures" not in self.learnt:
            self.learnt["failures"] = library.in_a_fork(library.sample_tracebacks, url, self.schema)
        self.missing, self.raised = self.learnt["failures"]

    def time(self, at):
        return at if self.sql.is_postgres else str(at.astimezone(UTC).replace(tzinfo=None))

    def stored(self, job_id):
        return uuid.UUID(str(job_id)).hex

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        status, now = STATUSES.get(state, "READY"), self.time(from_now())
        due = self.time(due_at or (from_now(hours=1) if state is State.SCHEDULED else UNDATED))
        kind, traceback = {State.QUARANTINED: self.missing, State.DEAD: self.raised}.get(
            state, ("", "")
        )
        started = None if status == "READY" else now
        finished = None if status == "RUNNING" else started
        rest = (0, name, json.dumps(["worker"] * bool(started)), queue, "default", due)
        rest += (kind, traceback.replace("MESSAGE", error or "failed"))
        ids = [uuid.uuid4() for _ in payloads]
        calls = (json.dumps({"args": [], "kwargs": stamped(each, version)}) for each in payloads)
        self.sql.many(
            f"INSERT INTO {JOBS} (id, {COLUMNS}) VALUES ({', '.join('?' * 14)})",
            [
                (job_id.hex, status, now, started, finished, call, *rest)
                for job_id, call in zip(ids, calls, strict=True)
            ],
        )
        return list(map(str, ids))

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        new_id = "gen_random_uuid()" if self.sql.is_postgres else "lower(hex(randomblob(16)))"
        self.sql(
            f"INSERT INTO {JOBS} (id, {COLUMNS}) SELECT {new_id}, {COLUMNS}"
            f" FROM {JOBS}, {self.numbers(count - 1)} WHERE id = '{self.stored(first)}'"
        )
        self.sql(f"ANALYZE {JOBS}")

    def work(self, *, fail=False):
        now = self.time(from_now())
        with_mine = "worker_ids || '\"worker\"'"
        if not self.sql.is_postgres:
            with_mine = "json_insert(worker_ids, '$[#]', 'worker')"
        taken = self.sql(
            f"UPDATE {JOBS} SET status = ?, exception_class_path = ?, traceback = ?,"
            f" started_at = ?, finished_at = ?, worker_ids = {with_mine}"
            " WHERE status = 'READY' AND (run_after = ? OR run_after <= ?)"
            " RETURNING id, CAST(args_kwargs AS text)",
            *(("FAILED", *self.missing) if fail else ("SUCCESSFUL", "", "")),
            *(now, now, self.time(UNDATED), now),
        )
        return [
            (str(uuid.UUID(str(job_id))), unstamped(json.loads(call)["kwargs"]))
            for job_id, call in taken
        ]

    def worker(self):
        def serve(record):
            def handler(context, **payload):
                record(context.task_result.id, payload)

            library.set_up(self.url, self.schema)
            library.define(RECORDED, handler, takes_context=True)
            library.db_worker("--interval=0.02")

        library.import_django()
        return forked_worker(serve)

    def cycle(self, job_id):
        for status in ("RUNNING", "FAILED", "READY"):
            self.sql(f"UPDATE {JOBS} SET status = ? WHERE id = ?", status, self.stored(job_id))

    def verify(self):
        """A waiting job shows nothing of an earlier run but its worker."""
        assert not self.sql(
            f"SELECT id FROM {JOBS} WHERE status = 'READY' AND (started_at IS NOT NULL"
            " OR finished_at IS NOT NULL OR traceback <> '' OR exception_class_path <> '')"
        )

    def add_expiring(self, name, seconds):
        [job_id] = self.add(self.stranded, name, [{}])
        ended = self.time(from_now(days=-14, seconds=seconds))
        self.sql(f"UPDATE {JOBS} SET finished_at = ? WHERE id = ?", ended, self.stored(job_id))
        return job_id


class OnPostgres(DjangoTasks):
    label, engine = "django-tasks-postgres", "postgres"


class OnSqlite(DjangoTasks):
    label, engine = "django-tasks-sqlite", "sqlite"
    has_namespaces = False


HARNESSES = [OnPostgres, OnSqlite]
