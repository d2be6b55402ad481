import signal

import dramatiq
import dramatiq.brokers.redis
import redis

from tests.deploys.systems.python_app import PythonSystem


class Dramatiq(PythonSystem):
    name = "dramatiq"
    options = PythonSystem.options | {"retries": (0, 20)}
    shows_traffic = False  # it deletes each message that has succeeded
    set_up = """
import dramatiq
from dramatiq.brokers.redis import RedisBroker

app = RedisBroker(url=URL)
dramatiq.set_broker(app)


def task(name):
    return dramatiq.actor(actor_name=name, max_retries=SETTINGS["retries"], min_backoff=600_000)
"""
    install_guard = """
from jobctl.guards.dramatiq import install

install(app, registry)
"""

    def produce(self, sales, handler, args, kwargs):
        handler.send(*args, **kwargs)

    def work(self, sales):
        """Do what a process of the `dramatiq` command does."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        sales.app.emit_after("process_boot")
        worker = dramatiq.Worker(sales.app, worker_threads=1, worker_timeout=100)
        worker.start()
        signal.sigwait({signal.SIGTERM})
        worker.stop()
        sales.app.close()

    def is_busy(self):
        with redis.Redis.from_url(self.url) as client:
            return client.exists("dramatiq:default.msgs")
