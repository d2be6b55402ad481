import json
import os
import signal
import time
import uuid
from contextlib import closing

from tests.histories.systems.base import System
from tests.support.headgate import Native, Yielding

# The handlers of tests/headgate_app, each with a job that it takes. They end at once.
_JOBS = {
    "runs.record": {"payload": "{}"},
    "email:welcome": {"payload": json.dumps({"address": "a@example.com"})},
    "card:charge": {"payload": json.dumps({"card": "4242"}), "encrypted": True},
}


class HeadgateOnRedis(System):
    name = "headgate-redis"
    has_guard = False
    names = tuple(_JOBS)
    registry = None
    namespace = "headgate"

    def build(self, handlers, scheduled):
        return None

    def _native(self):
        return closing(Native(self.url, self.namespace))

    def work(self):
        with self._native() as native, self.record.path.open("a") as record:
            worker = native.start("work", stdout=record)
        signal.signal(signal.SIGTERM, lambda *_: worker.stdin.close())
        self.is_up()
        os._exit(worker.wait())

    def give_up_on(self, worker_id):
        """Its lease is left to run."""

    def enqueue(self, name, **fields):
        job = {"id": f"{name}/{uuid.uuid4().hex}", "kind": name, "queue": "default", "version": 1}
        with self._native() as native:
            native("enqueue", jobs=[{**job, "max_attempts": 3, **_JOBS[name], **fields}])

    def delay(self, name, seconds):
        self.enqueue(name, scheduled_at_ms=int((time.time() + seconds) * 1000))


class HeadgateOnPostgres(HeadgateOnRedis):
    name = "headgate-postgres"
    engine = "postgres"
    namespace = ""

    def _native(self):
        return closing(Yielding(self.url, self.namespace))

    def prepare(self):
        with closing(Native(self.url, self.namespace)) as native:
            native("migrate")
