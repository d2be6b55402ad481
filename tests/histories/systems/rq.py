import os
from contextlib import suppress
from datetime import timedelta

import redis
import rq
import rq.cron

import jobctl.guards.rq
from tests.histories.systems.base import MODULE, System


def _after(*jobs):
    """Otherwise RQ can leave a job deferred for good, once it has given up on a parent."""
    return rq.job.Dependency(list(jobs), allow_failure=True)


class Rq(System):
    name = "rq"
    registry = MODULE
    has_schedules = True

    def __init__(self, url, history, record, dice, *, guarded):
        super().__init__(url, history, record, dice, guarded=guarded)
        self.library = jobctl.guards.rq if guarded else rq
        # With one queue, a worker takes jobs through an intermediate list.
        self.settings = {
            "worker": dice.choice(("Worker", "SimpleWorker")),
            "queues": dice.choice((["default"], ["default", "mail"])),
            "result_ttl": dice.choice((0, 500)),
        }

    def build(self, handlers, scheduled):
        self.handlers, self.connection = handlers, redis.Redis.from_url(self.url)
        self.queue = self.library.Queue(connection=self.connection)

    def work(self):
        worker = getattr(self.library, self.settings["worker"])(
            self.settings["queues"],
            name=f"w{os.getpid()}",
            connection=self.connection,
            worker_ttl=16,  # so that its upkeep comes round every second
            maintenance_interval=1,
        )
        self.is_up(worker.name)
        worker.work(with_scheduler=True)

    def scheduler(self, scheduled):
        cron = rq.cron.CronScheduler(self.connection)
        if scheduled:
            cron.register(self.handlers[scheduled], "default", interval=1)
        cron.start()

    def give_up_on(self, worker_id):
        with redis.Redis.from_url(self.url) as client:
            for entry in client.zrange("rq:wip:default", 0, -1):
                job_key = b"rq:job:" + entry.partition(b":")[0]
                if client.hget(job_key, "worker_name") == worker_id.encode():
                    client.zadd("rq:wip:default", {entry: 1}, xx=True)
            locks = [*client.scan_iter("rq:*lock*"), *client.scan_iter("rq:clean_registries:*")]
            client.delete(f"rq:worker:{worker_id}", *locks)

    def rescue(self):
        """A worker that ends just after it has taken a job leaves it `queued`, in no queue."""
        for key in self.connection.scan_iter("rq:job:*", _type="hash"):
            job_id = key.removeprefix(b"rq:job:").decode()
            if self.connection.hget(key, "status") == b"queued":
                self.connection.lrem(self.queue.intermediate_queue_key, 0, job_id)
                self.queue.remove(job_id)
                self.queue.push_job_id(job_id)

    def _options(self, name):
        retries = self.history.handlers[name].retries
        retry = rq.Retry(retries, interval=1) if retries else None
        return {"retry": retry, "result_ttl": self.settings["result_ttl"]}

    def enqueue(self, name, **options):
        return self.queue.enqueue(name, **self._options(name), **options)

    retry = enqueue

    def delay(self, name, seconds):
        return self.queue.enqueue_in(timedelta(seconds=seconds), name, **self._options(name))

    def _parent(self, name, **options):
        """RQ refuses to depend on a job that has finished and kept no result."""
        return self.queue.enqueue(name, **self._options(name) | {"result_ttl": 500}, **options)

    def chain(self, first, second, last):
        middle = self._parent(second, depends_on=_after(self._parent(first)))
        self.enqueue(last, depends_on=_after(middle))

    def fan_in(self, one, other, last):
        self.enqueue(last, depends_on=_after(self._parent(one), self._parent(other)))

    def callback(self, name, then):
        self.enqueue(name, on_success=rq.Callback(then))

    def errback(self, name, then):
        self.enqueue(name, on_failure=rq.Callback(then))

    def cancel(self, job):
        with suppress(rq.exceptions.NoSuchJobError, rq.exceptions.InvalidJobOperation):
            self.queue.job_class.fetch(job.id, self.connection).cancel()
