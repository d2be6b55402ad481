import logging

import procrastinate
import psycopg
from procrastinate.schema import SchemaManager

from jobctl.formats.worker_records import BEAT
from jobctl.guards.procrastinate import install
from tests.histories.systems.base import System


class Procrastinate(System):
    name = "procrastinate"
    engine = "postgres"
    has_schedules = True
    forgets_silent_workers = True  # when the next one starts

    def __init__(self, url, history, record, dice, *, guarded):
        super().__init__(url, history, record, dice, guarded=guarded)
        self.settings = {
            "concurrency": dice.choice((1, 2)),
            "delete_jobs": dice.choice(("never", "successful")),
        }

    def prepare(self):
        with psycopg.connect(self.url) as db:
            db.execute(SchemaManager.get_schema())

    def build(self, handlers, scheduled):
        connector = procrastinate.PsycopgConnector(conninfo=self.url, min_size=1, kwargs={})
        defaults = {"fetch_job_polling_interval": 0.3, "update_heartbeat_interval": BEAT}
        defaults |= self.settings
        app = procrastinate.App(connector=connector, worker_defaults=defaults)
        if self.guarded:
            install(app)
        for name, handler in handlers.items():
            retries = self.history.handlers[name].retries
            retry = procrastinate.RetryStrategy(max_attempts=retries, wait=1) if retries else False
            task = app.task(name=name, retry=retry)(handler)
            if name == scheduled:
                app.periodic(cron="* * * * * *")(task)
        return app

    def work(self):
        register = self.app.job_manager.register_worker

        async def register_and_tell():
            self.is_up(worker_id := await register())
            return worker_id

        self.app.job_manager.register_worker = register_and_tell
        logging.basicConfig(level=logging.INFO)
        self.app.run_worker()

    def give_up_on(self, worker_id):
        """With the retry of stalled jobs that Procrastinate's manual has a periodic task do."""
        with psycopg.connect(self.url) as db:
            db.execute(
                "UPDATE procrastinate_workers SET last_heartbeat = now() - interval '1 minute'"
                " WHERE id IN (SELECT id FROM procrastinate_workers WHERE id = %s"
                " FOR UPDATE SKIP LOCKED)",  # a worker may be paused in a transaction
                [worker_id],
            )
            db.execute(
                "WITH stalled AS MATERIALIZED (SELECT id FROM procrastinate_jobs"
                " WHERE status = 'doing' AND (worker_id = %s OR worker_id IS NULL)"
                " FOR UPDATE SKIP LOCKED)"
                " SELECT procrastinate_retry_job_v2(id, now(), NULL, NULL, NULL) FROM stalled",
                [worker_id],
            )

    def rescue(self):
        """The next worker to start removes one that died before its guard could write."""
        with psycopg.connect(self.url) as db:
            db.execute("SELECT procrastinate_prune_stalled_workers_v1(30)")

    def enqueue(self, name, **options):
        return self.app.open().configure_task(name, **options).defer()

    retry = enqueue

    def delay(self, name, seconds):
        return self.enqueue(name, schedule_in={"seconds": seconds})

    def chain(self, *names):
        """Jobs with one lock run in turn."""
        for name in names:
            self.enqueue(name, lock=names[0])

    def cancel(self, job_id):
        self.app.job_manager.cancel_job_by_id(job_id, abort=True)
