import os

import celery
import celery.apps.worker
import celery.backends.redis
import celery.beat
import redis
from celery.signals import worker_ready

from jobctl.guards.celery import install
from tests.histories.systems.base import MODULE, System


class Celery(System):
    name = "celery"
    asks_workers = True
    has_schedules = True

    def __init__(self, url, history, record, dice, *, guarded):
        super().__init__(url, history, record, dice, guarded=guarded)
        self.settings = {
            "worker_pool": dice.choice(("solo", "threads", "prefork")),
            "task_acks_late": dice.random() < 0.5,
            "worker_prefetch_multiplier": dice.choice((1, 4)),
        }

    def build(self, handlers, scheduled):
        app = celery.Celery(MODULE, broker=self.url, backend=f"{self.url.rpartition('/')[0]}/1")
        app.conf.update(
            self.settings,
            worker_concurrency=2,
            beat_schedule={"often": {"task": scheduled, "schedule": 1}} if scheduled else {},
            broker_transport_options={
                "unacked_restore_interval": 1,
                "unacked_restore_throttle": 1,
                "unacked_mutex_expire": 1,
            },
        )
        if self.guarded:
            install(app)
        for name, handler in handlers.items():
            retries = self.history.handlers[name].retries
            policy = {"max_retries": retries, "default_retry_delay": 0.5}
            app.task(name=name, shared=False, autoretry_for=(RuntimeError,), **policy)(handler)
        return app

    def work(self):
        os.environ["C_FORCE_ROOT"] = "1"
        worker_ready.connect(lambda **_: self.is_up(), weak=False)
        hostname = f"w{os.getpid()}@test"
        self.app.Worker(hostname=hostname, without_mingle=True, loglevel="INFO").start()

    def scheduler(self, scheduled):
        celery.beat.Service(self.app, scheduler_cls=celery.beat.Scheduler).start()

    def give_up_on(self, worker_id):
        """The visibility timeout knows no workers, so it passes for every claim."""
        with redis.Redis.from_url(self.url) as client:
            if tags := client.zrange("unacked_index", 0, -1):
                client.zadd("unacked_index", dict.fromkeys(tags, 1), xx=True)

    def rescue(self):
        """A worker that stops while Redis is away leaves its claims to that timeout."""
        self.give_up_on(None)

    def _step(self, name):
        return self.app.tasks[name].s()

    def enqueue(self, name):
        return self._step(name).delay().id

    retry = enqueue

    def delay(self, name, seconds):
        return self._step(name).apply_async(countdown=seconds).id

    def chain(self, *names):
        celery.chain(*map(self._step, names)).delay()

    def fan_in(self, one, other, last):
        celery.chord([self._step(one), self._step(other)], self._step(last)).delay()

    def callback(self, name, then):
        self._step(name).apply_async(link=self._step(then))

    def errback(self, name, then):
        self._step(name).apply_async(link_error=self._step(then))

    def cancel(self, job_id):
        self.app.control.revoke(job_id)
