import json
import os
import signal
from contextlib import suppress
from functools import cached_property

import redis

from tests.histories.systems.base import System
from tests.support.bullmq import Native, environment, node
from tests.support.servers import ROOT


class BullMQ(System):
    name = "bullmq"
    has_guard = False
    registry = None
    has_schedules = True
    forgets_silent_workers = True

    def __init__(self, url, history, record, dice, *, guarded):
        super().__init__(url, history, record, dice, guarded=guarded)
        choices = {"release": (5, 6), "concurrency": (1, 3), "removeOnComplete": (False, True)}
        self.settings = {key: dice.choice(values) for key, values in choices.items()}

    @cached_property
    def _native(self):
        return Native(self.url, "bull", self.settings["release"])

    def build(self, handlers, scheduled):
        return None

    def work(self):
        facts = {"url": self.url, "record": str(self.record.path), "by": os.getsid(0)}
        facts |= {"handlers": self.history.handlers, **self.settings}
        script = ROOT / "tests" / "bullmq_app" / "history.js"
        os.execve(node(), [node(), script, json.dumps(facts)], environment())

    def give_up_on(self, worker_id):
        with redis.Redis.from_url(self.url) as client:
            for lock in client.keys("bull:default:*:lock"):
                if (client.get(lock) or b"").startswith(worker_id.encode()):
                    client.delete(lock)

    def scheduler(self, scheduled):
        """BullMQ needs no such process. This is the step of a deploy that sets the schedule."""
        if scheduled:
            template = {"name": scheduled, "opts": self._options(scheduled)}
            method, words = "upsertJobScheduler", ["tick", {"every": 400}, template]
        else:
            method, words = "removeJobScheduler", ["tick"]
        self._native("onQueue", queue="default", method=method, words=words)
        signal.pause()

    def _options(self, name):
        attempts = 1 + self.history.handlers[name].retries
        removes = self.settings["removeOnComplete"]
        return {"attempts": attempts, "backoff": 300, "removeOnComplete": removes}

    def enqueue(self, name, **more):
        options = self._options(name) | more
        return self._native("add", queue="default", name=name, payloads=["{}"], options=options)[0]

    retry = enqueue

    def delay(self, name, seconds):
        return self.enqueue(name, delay=int(seconds * 1000))

    def cancel(self, job_id):
        with suppress(AssertionError):  # it is running, or gone
            self._native("onJob", queue="default", id=job_id, method="remove", words=[])

    def _tree(self, name, *children):
        own = {"name": name, "queueName": "default", "opts": self._options(name)}
        return own | {"children": children}

    def chain(self, first, second, third):
        self._native("flow", tree=self._tree(third, self._tree(second, self._tree(first))))

    def fan_in(self, first, second, last):
        self._native("flow", tree=self._tree(last, self._tree(first), self._tree(second)))
