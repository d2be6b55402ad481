import signal

import dramatiq
import dramatiq.worker
import redis
from dramatiq import middleware
from dramatiq.brokers.redis import RedisBroker
from dramatiq.rate_limits.backends import RedisBackend

from jobctl.guards.dramatiq import install
from tests.histories.systems.base import System


class Dramatiq(System):
    name = "dramatiq"
    forgets_silent_workers = True

    def __init__(self, url, history, record, dice, *, guarded):
        super().__init__(url, history, record, dice, guarded=guarded)
        self.settings = {
            "threads": dice.choice((1, 2)),
            "errback": dice.choice(("on_failure", "on_retry_exhausted")),
            "errback_on_actor": dice.random() < 0.5,
        }

    def build(self, handlers, scheduled):
        barriers = RedisBackend(url=self.url)
        chosen = [middleware.Callbacks(), middleware.Pipelines(), middleware.Retries()]
        chosen.append(middleware.GroupCallbacks(barriers))
        broker = RedisBroker(url=self.url, maintenance_chance=300_000, middleware=chosen)
        dramatiq.set_broker(broker)
        if self.guarded:
            install(broker)
        for name, handler in handlers.items():
            retries = self.history.handlers[name].retries
            policy = {"max_retries": retries, "min_backoff": 500, "max_backoff": 500}
            dramatiq.actor(handler, actor_name=name, **policy)
        for act in self.history.acts:
            if act.kind == "errback" and self.settings["errback_on_actor"]:
                name, then = act.names
                broker.get_actor(name).options[self.settings["errback"]] = then
        return broker

    def work(self):
        """What a process of the `dramatiq` command does."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        dramatiq.worker.CONSUMER_RESTART_DELAY_SECS = 0.5
        self.app.emit_after("process_boot")
        threads = self.settings["threads"]
        worker = dramatiq.Worker(self.app, worker_threads=threads, worker_timeout=200)
        worker.start()
        self.is_up(self.app.broker_id)
        signal.sigwait({signal.SIGTERM})
        worker.stop()
        self.app.close()

    def give_up_on(self, worker_id):
        with redis.Redis.from_url(self.url) as client:
            client.zadd("dramatiq:__heartbeats__", {worker_id: 1}, xx=True)

    def rescue(self):
        """A worker that loses its connection forgets the delayed messages that it holds."""
        client = self.app.client
        for claims in client.scan_iter("dramatiq:__acks__.*"):
            while message_id := client.spop(claims):
                client.rpush(b"dramatiq:" + claims.split(b".", 2)[2], message_id)

    def _message(self, name):
        return self.app.get_actor(name).message()

    def enqueue(self, name, **options):
        self.app.get_actor(name).send_with_options(**options)

    retry = enqueue

    def delay(self, name, seconds):
        self.enqueue(name, delay=int(seconds * 1000))

    def chain(self, *names):
        dramatiq.pipeline(map(self._message, names)).run()

    def fan_in(self, one, other, last):
        group = dramatiq.group([self._message(one), self._message(other)])
        group.add_completion_callback(self._message(last))
        group.run()

    def callback(self, name, then):
        self.enqueue(name, on_success=then)

    def errback(self, name, then):
        on_message = {} if self.settings["errback_on_actor"] else {self.settings["errback"]: then}
        self.enqueue(name, **on_message)
