import os

import redis
import rq

import jobctl.guards.rq
from tests.deploys.systems.python_app import PythonSystem


class Rq(PythonSystem):
    name = "rq"
    app = "sales"
    options = PythonSystem.options | {"worker": ("Worker", "SimpleWorker"), "retries": (0, 3)}
    set_up = """
def task(name):
    return lambda function: function
"""

    def produce(self, sales, handler, args, kwargs):
        connection = redis.Redis.from_url(self.url)
        if self.guarded:
            queue = jobctl.guards.rq.Queue(connection=connection, registry=sales.registry)
        else:
            queue = rq.Queue(connection=connection)
        retries = self.settings["retries"]
        retry = rq.Retry(retries, interval=600) if retries else None
        result_ttl = 0 if self.deletes else 500
        queue.enqueue(handler, args=args, kwargs=kwargs, retry=retry, result_ttl=result_ttl)

    def work(self, sales):
        if sales.registry is not None:
            os.environ["JOBCTL_REGISTRY"] = "sales:registry"
        worker = getattr(jobctl.guards.rq if self.guarded else rq, self.settings["worker"])
        worker(["default"], connection=redis.Redis.from_url(self.url)).work()

    def has_stopped(self, process):
        """Return whether it has signed off, after which RQ can take a minute to exit."""
        with redis.Redis.from_url(self.url) as client:
            return not client.exists("rq:workers", "rq:jobctl:workers")

    def is_busy(self):
        with redis.Redis.from_url(self.url) as client:
            return client.exists("rq:queue:default", "rq:wip:default")
