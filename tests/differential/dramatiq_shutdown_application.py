"""An application that is stopped while it works. $GUARDED decides whether it has the guard.

Once the file `hang` exists, no command on the guard's own connection gets an answer.
"""

import os
import threading
import time
from pathlib import Path

import dramatiq
import redis
from dramatiq import middleware
from dramatiq.brokers.redis import RedisBroker

from jobctl.guards.dramatiq import install


def is_the_guards(words):
    """True for a command on the guard's own connection. The fence uses the application's."""
    return "jobctl:" in str(words) and "jobctl:recalled" not in str(words)


class Connection(redis.Connection):
    def send_command(self, *words, **options):
        if is_the_guards(words) and Path("hang").exists():
            threading.Event().wait()
        super().send_command(*words, **options)


pool = redis.BlockingConnectionPool.from_url(
    os.environ["BROKER_URL"], max_connections=1, timeout=None, connection_class=Connection
)
broker = RedisBroker(
    client=redis.Redis(connection_pool=pool),
    middleware=[middleware.TimeLimit(), middleware.Retries()],
)
dramatiq.set_broker(broker)
if os.environ["GUARDED"]:
    install(broker)


def note(what, number):
    with open(what, "a") as file:
        print(number, file=file)


@dramatiq.actor(max_retries=0)
def work(number, seconds):
    note("began", number)
    time.sleep(seconds)
    note("returned", number)
