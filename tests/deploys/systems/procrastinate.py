import psycopg
from procrastinate.schema import SchemaManager

from tests.deploys import rules
from tests.deploys.systems.python_app import PythonSystem


class Procrastinate(PythonSystem):
    name = "procrastinate"
    engine = "postgres"
    options = PythonSystem.options | {
        "positional": (False,),
        "retries": (0, 3),
        "delete_jobs": ("successful", "always"),
    }
    set_up = """
import procrastinate

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL, min_size=1))


def task(name):
    retry = procrastinate.RetryStrategy(max_attempts=SETTINGS["retries"], wait=600)
    return app.task(name=name, retry=retry if SETTINGS["retries"] else False)
"""
    install_guard = """
from jobctl.guards.procrastinate import install

install(app, registry)
"""

    @classmethod
    def migrate(cls, url):
        with psycopg.connect(url) as db:
            db.execute(SchemaManager.get_schema())

    @property
    def _delete_jobs(self):
        return self.settings["delete_jobs"] if self.deletes else "never"

    def produce(self, sales, handler, args, kwargs):
        sales.app.open()
        handler.defer(**kwargs)

    def work(self, sales):
        sales.app.run_worker(fetch_job_polling_interval=0.1, delete_jobs=self._delete_jobs)

    def is_busy(self):
        return self.sql("SELECT FROM procrastinate_jobs WHERE status = 'doing'")

    @property
    def hides_failures(self):
        return rules.NO_TRACE if self._delete_jobs == "always" and not self.guarded else None
