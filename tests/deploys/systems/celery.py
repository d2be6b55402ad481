import os

# Once, and not in each of the processes that are forked.
import celery.apps.worker
import celery.backends.redis  # noqa: F401
import redis

from tests.deploys import rules
from tests.deploys.systems.python_app import PythonSystem


class Celery(PythonSystem):
    name = "celery"
    options = PythonSystem.options | {"acks_late": (False, True), "extended": (False, True)}
    set_up = """
import celery

app = celery.Celery("sales", broker=URL, backend=None if SETTINGS["deletes"] else URL)
app.conf.update(task_acks_late=SETTINGS["acks_late"], result_extended=SETTINGS["extended"])


def task(name):
    return app.task(name=name)
"""
    install_guard = """
from jobctl.guards.celery import install

install(app, registry)
"""

    def produce(self, sales, handler, args, kwargs):
        handler.apply_async(args, kwargs)

    def work(self, sales):
        os.environ["C_FORCE_ROOT"] = "1"
        hostname = f"w{os.getpid()}@test"
        sales.app.Worker(hostname=hostname, pool="solo", without_mingle=True).start()

    def is_busy(self):
        with redis.Redis.from_url(self.url) as client:
            return client.exists("celery", "unacked")

    @property
    def shows_traffic(self):
        """Only an extended result has the task's name and arguments."""
        return not self.deletes and self.settings["extended"]

    @property
    def hides_failures(self):
        return rules.NO_TRACE if self.deletes and not self.guarded else None
