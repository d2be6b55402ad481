"""Procrastinate's own schema, with jobs deferred by its library and moved by its SQL functions."""

import uuid

import procrastinate
from procrastinate.jobs import Job

from jobctl.model import State
from tests.harnesses.base import from_now
from tests.support.procrastinate_releases import RELEASE
from tests.support.sql import SqlHarness, stamped, unstamped
from tests.support.workers import RECORDED, forked_worker

HAS_WORKERS = RELEASE >= (3, 1)
COLUMNS = "queue_name, task_name, args, status, scheduled_at, attempts, lock"
COLUMNS += ", worker_id" * HAS_WORKERS
V1 = "_v1" if RELEASE >= (3, 0) else ""  # ends the names of the SQL functions
# A failed job that is put back gets an event from the release that can retry one.
RETRIED = ["retried"] if RELEASE >= (3, 4) else []


class Procrastinate(SqlHarness):
    label = system = "procrastinate"
    engine = "postgres"
    states = frozenset(State) - {State.QUARANTINED, State.DEAD}
    features = frozenset({"unique", "edit", "cancel", *["stall"] * HAS_WORKERS})
    stranded = exhausted = State.FAILED
    drain_flags = ("--ignore=unseen",)  # periodic tasks are in code

    def __init__(self, url, namespace=None):
        schema = namespace or "public"
        super().__init__(url, schema)
        self.place = {"conninfo": url, "kwargs": {"options": f"-c search_path={schema}"}}
        connector = procrastinate.SyncPsycopgConnector(**self.place, min_size=1, max_size=2)
        self.app = procrastinate.App(connector=connector).open()
        self.app.schema_manager.apply_schema()
        self.taken, self.fetch = "status = 'doing'", f"procrastinate_fetch_job{V1}(NULL)"
        if HAS_WORKERS:
            # Its heartbeat stays fresh, however long a test takes.
            [self.worker_id] = self.sql.column(
                "INSERT INTO procrastinate_workers (last_heartbeat) VALUES (?) RETURNING id",
                from_now(days=1),
            )
            self.taken += f", worker_id = {self.worker_id}"
            self.fetch = f"procrastinate_fetch_job_v2(NULL, {self.worker_id})"

    def close(self):
        self.app.close()
        super().close()

    def defer(self, name, payloads, *, queue="default", **options):
        options = {"lock": None, "queueing_lock": None, **options}
        jobs = [Job(queue=queue, task_name=name, task_kwargs=each, **options) for each in payloads]
        manager = self.app.job_manager
        if RELEASE < (3, 2) or not jobs:
            return [manager.defer_job(job).id for job in jobs]
        return [job.id for job in manager.batch_defer_jobs(jobs)]

    def add(self, state, name, payloads, *, version=1, queue="default", error=None, due_at=None):
        if state in (State.SCHEDULED, State.RETRYING):
            due_at = due_at or from_now(hours=1)
        lock = uuid.uuid4().hex if state is State.BLOCKED else None
        if lock:
            self.start(self.defer("parent", [{}], lock=lock))
        payloads = [stamped(payload, version) for payload in payloads]
        is_waiting = state in (State.READY, State.SCHEDULED, State.BLOCKED)
        # Put off for now, so that no worker takes a job on its way to another state.
        first_due = due_at if is_waiting else from_now(days=1)
        ids = self.defer(name, payloads, queue=queue, lock=lock, scheduled_at=first_due)
        if not is_waiting:
            with self.sql.transaction():
                self.start(ids)
                if state is State.RETRYING:
                    self.retry(ids, due_at)
                elif state is not State.RUNNING:
                    self.finish(ids, "failed" if state is State.FAILED else "succeeded")
        return [str(each) for each in ids]

    def add_stalled(self, name, payloads, **options):
        ids = self.defer(name, payloads, scheduled_at=from_now(days=1), **options)
        with self.sql.transaction():
            self.start(ids)
            self.sql(
                "WITH silent AS (INSERT INTO procrastinate_workers (last_heartbeat) VALUES (?)"
                " RETURNING id) UPDATE procrastinate_jobs j SET worker_id = silent.id FROM silent"
                " WHERE j.id = ANY(?)",
                from_now(minutes=-5),
                ids,
            )
            self.sql(
                "UPDATE procrastinate_events SET at = at - interval '6 minutes'"
                " WHERE job_id = ANY(?)",
                ids,
            )
        return [str(each) for each in ids]

    def start(self, ids):
        self.sql(
            f"UPDATE procrastinate_jobs SET {self.taken}, scheduled_at = NULL WHERE id = ANY(?)",
            ids,
        )

    def retry(self, ids, due_at):
        call = f"procrastinate_retry_job{'_v2' if RETRIED else V1}(id, ?, NULL, NULL, NULL)"
        self.sql(f"SELECT {call} FROM unnest(?::bigint[]) id", due_at, ids)

    def finish(self, ids, status):
        call = f"procrastinate_finish_job{V1}(id, '{status}', false)"
        self.sql(f"SELECT {call} FROM unnest(?::bigint[]) id", ids)

    def seed(self, state, name, payload, count, *, version=1):
        [first] = self.add(state, name, [payload], version=version)
        with self.sql.transaction():
            # The events are copied below, many times as fast as triggers would write them.
            self.sql("SET LOCAL session_replication_role = replica")
            self.sql(
                f"INSERT INTO procrastinate_jobs ({COLUMNS}) SELECT {COLUMNS}"
                f" FROM procrastinate_jobs, {self.numbers(count - 1)} WHERE id = {first}"
            )
            self.sql(
                "INSERT INTO procrastinate_events (job_id, type, at) SELECT j.id, e.type, e.at"
                f" FROM procrastinate_jobs j, procrastinate_events e WHERE j.id > {first}"
                f" AND e.job_id = {first} AND e.type <> 'scheduled' ORDER BY j.id, e.id"
            )
        self.sql("ANALYZE procrastinate_jobs, procrastinate_events")

    def work(self, *, fail=False):
        taken = self.sql(
            f"UPDATE procrastinate_jobs SET {self.taken}"
            " WHERE status = 'todo' AND lock IS NULL AND (scheduled_at > now()) IS NOT TRUE"
            " RETURNING id, args"
        )
        while locked := self.sql(f"SELECT id, args FROM {self.fetch} WHERE id > 0"):
            taken += locked
        self.finish([job_id for job_id, _ in taken], "failed" if fail else "succeeded")
        return [(str(job_id), unstamped(args)) for job_id, args in taken]

    def worker(self):
        def serve(record):
            connector = procrastinate.PsycopgConnector(**self.place, min_size=1, max_size=2)
            app = procrastinate.App(connector=connector)

            @app.task(name=RECORDED, pass_context=True)
            async def handler(context, **payload):
                record(context.job.id, payload)

            app.run_worker(**{"fetch_job_polling_interval" if V1 else "timeout": 0.02})

        return forked_worker(serve)

    def cycle(self, job_id):
        ids = [int(job_id)]
        self.start(ids)
        self.retry(ids, from_now(hours=1))
        self.start(ids)
        self.finish(ids, "failed")
        if RETRIED:
            self.retry(ids, from_now())
        else:
            self.sql(f"UPDATE procrastinate_jobs SET status = 'todo' WHERE id = {job_id}")

    def verify(self):
        """Each job's events tell a possible story, which ends in its status."""
        follows = {
            None: {"deferred"},
            **dict.fromkeys(("deferred", "deferred_for_retry", "retried"), ("started",)),
            "started": {"deferred_for_retry", "failed", "succeeded"},
            "failed": {*RETRIED} or {"started"},
        }
        for status, events in self.sql(
            "SELECT status, ARRAY(SELECT type::text FROM procrastinate_events"
            " WHERE job_id = j.id AND type <> 'scheduled' ORDER BY id) FROM procrastinate_jobs j"
        ):
            assert all(b in follows[a] for a, b in zip([None, *events], events, strict=False)), (
                events
            )
            ends = {"started": "doing", "failed": "failed", "succeeded": "succeeded"}
            is_put_back = not RETRIED and (status, events[-1]) == ("todo", "failed")
            assert is_put_back or status == ends.get(events[-1], "todo"), events

    def add_unique(self, state, name, key):
        [job_id] = self.add(state, name, [{}])
        self.sql(f"UPDATE procrastinate_jobs SET queueing_lock = ? WHERE id = {job_id}", key)
        return job_id


HARNESSES = [Procrastinate]
