"""The glue of the Procrastinate deployment."""

import psycopg

from tests.guards.deployment import BIN, Deployment


class ProcrastinateSite(Deployment):
    engine = "postgres"
    has_chains = False
    drain_flags = ("--ignore", "schedules")  # no worker is left to publish its periodic tasks
    marks = {"queue": "mail", "priority": 7, "lock": "kept"}  # noqa: RUF012
    glue = """
import contextvars, functools, os
import procrastinate, shop
from jobctl.guards.procrastinate import install

current = contextvars.ContextVar("job")


class App(procrastinate.App):
    def _worker(self, **options):
        worker = super()._worker(**options)
        worker._process_job = functools.partial(remember, worker._process_job)
        return worker


async def remember(process, context):
    current.set(context.job)
    await process(context)


app = App(
    connector=procrastinate.PsycopgConnector(
        conninfo=os.environ["SHOP_URL"], min_size=1, kwargs={}
    ),
    worker_defaults={"fetch_job_polling_interval": 0.1},
)
install(app, shop.registry)
for handler in shop.HANDLERS:
    app.task(name=f"app.{handler.__name__}", retry=2)(handler)


def send(name, kwargs, marked=False):
    options = {"queue": "mail", "priority": 7, "lock": "kept"} if marked else {}
    return app.open().configure_task(name, **options).defer(**kwargs)


def context():
    job = current.get()
    return {"id": str(job.id), "queue": job.queue, "priority": job.priority, "lock": job.lock}
"""

    def __init__(self, url, home):
        super().__init__(url, home)
        from procrastinate.schema import SchemaManager

        self.db = psycopg.connect(url, autocommit=True)
        self.db.execute(SchemaManager.get_schema())

    def close(self):
        super().close()
        self.db.close()

    def worker_command(self):
        return [BIN / "procrastinate", "--app", "app.app", "worker", "--delete-jobs", "successful"]

    def break_parking(self):
        self.db.execute("ALTER TABLE jobctl_parked ADD CONSTRAINT broken CHECK (false) NOT VALID")

    def mend_parking(self):
        self.db.execute("ALTER TABLE jobctl_parked DROP CONSTRAINT broken")

    def recover(self):
        """What Procrastinate's manual has a periodic task do about stalled jobs."""
        # It does so once the worker has been silent for a while.
        self.db.execute(
            "WITH killed AS (UPDATE jobctl_workers SET seen_at = now() - interval '1 minute'"
            " WHERE id IN (SELECT worker_id FROM procrastinate_jobs WHERE status = 'doing')"
            " RETURNING id) DELETE FROM procrastinate_workers WHERE id IN (SELECT id FROM killed)"
        )
        self.db.execute(
            "SELECT procrastinate_retry_job_v1(id, now(), NULL, NULL, NULL)"
            " FROM procrastinate_jobs WHERE status = 'doing'"
        )
