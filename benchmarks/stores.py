"""Real stores, filled with a known mix of jobs."""

import time
from collections import Counter
from contextlib import closing, contextmanager
from typing import NamedTuple

import psycopg
import redis

from jobctl.model import State
from tests.harnesses import all_harnesses
from tests.support.servers import Postgres, Redis

HARNESSES = {
    harness.label: harness
    for harness in sorted(all_harnesses(), key=lambda each: each.engine)
    if harness.engine != "sqlite" and not harness.label.endswith("-guarded")
}

PAYLOAD = {
    "account": "7f3c2a9e-51d4-4b8a-9c6e-2d1f0a8b7c35",
    "email": "firstname.lastname@example.com",
    "subject": "Your order has shipped",
    "order": 48151623,
    "urgent": False,
    "tags": ["orders", "shipping"],
}
_OLD_EMAIL = {"address" if key == "email" else key: value for key, value in PAYLOAD.items()}

DRAINED_NAME = "app.sync_account"


class Kind(NamedTuple):
    name: str
    version: int
    state: State
    percent: int


def backlog(harness):
    retrying = State.RETRYING if State.RETRYING in harness.states else State.SCHEDULED
    # Parked jobs come first: to park a job, a harness may have to claim every ready one.
    return [
        Kind("app.send_email", 1, harness.stranded, 5),
        Kind("app.charge_card", 1, harness.exhausted, 5),
        Kind(DRAINED_NAME, 1, retrying, 5),
        Kind("app.send_email", 1, State.SCHEDULED, 10),
        Kind("app.build_report", 1, State.SCHEDULED, 15),
        Kind("app.send_email", 2, State.READY, 30),
        Kind("app.charge_card", 1, State.READY, 20),
        Kind(DRAINED_NAME, 1, State.READY, 10),
    ]


def stranded(harness):
    return [
        Kind("app.send_email", 1, harness.stranded, 20),
        Kind("app.send_email", 2, harness.stranded, 50),
        Kind("app.charge_card", 1, harness.stranded, 30),
    ]


def ready(harness):
    return [kind._replace(state=State.READY) for kind in stranded(harness)]


def durable_server(engine):
    """With the durability that each has by default, which the tests turn off."""
    if engine == "postgres":
        return Postgres(fsync="on")
    # Emptying a large store in the foreground takes longer than a client waits.
    return Redis("--save", "3600 1 300 100 60 10000", "--lazyfree-lazy-user-flush", "yes")


def quick_server(engine):
    """For figures that writing to a disk has no part in."""
    return Postgres() if engine == "postgres" else Redis()


class Stock:
    """`size` jobs of a mix, in a database of their own. Use it as a context manager."""

    def __init__(self, server, harness, mix, size, payload=PAYLOAD):
        self.server, self.harness, self.size, self._payload = server, harness, size, payload
        self.system = harness.system
        self.is_postgres = harness.engine == "postgres"
        self.counts = Counter({kind[:3]: size * kind.percent // 100 for kind in mix(harness)})
        self._is_used = False

    def __enter__(self):
        self.url = self.server.new_database()
        with closing(self.harness(self.url)) as queue:
            for (name, version, state), count in self.counts.items():
                is_old = (name, version) == ("app.send_email", 1)
                payload = _OLD_EMAIL if is_old else self._payload
                queue.seed(state, name, payload, count, version=version)
        if self.is_postgres:
            execute(self.url, "VACUUM ANALYZE", "CHECKPOINT")
        else:
            _take_snapshot(self.url)
        return self

    def __exit__(self, *_):
        self.server.drop_database(self.url)

    @contextmanager
    def disposable(self):
        """The URL of the same jobs as they were seeded, for a run that changes them."""
        if not self.is_postgres:
            if self._is_used:
                self.__enter__()
            self._is_used = True
            yield self.url
            return
        template = self.url.rpartition("/")[2]
        execute(self.server.url(), f"CREATE DATABASE copy TEMPLATE {template}", "CHECKPOINT")
        try:
            yield self.server.url("copy")
        finally:
            self.server.drop_database(self.server.url("copy"))


def _take_snapshot(url):
    """Or the snapshot that seeding sets off would take a core from whichever run came first."""
    with redis.Redis.from_url(url, socket_timeout=None) as client:
        [rules] = client.config_get("save").values()
        if not rules:
            return
        client.config_set("save", "")
        while client.info("persistence")["rdb_bgsave_in_progress"]:
            time.sleep(0.1)
        client.save()
        client.config_set("save", rules)


def execute(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)
