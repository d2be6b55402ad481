import json
import os
import subprocess
from contextlib import closing, contextmanager

from tests.deploys.drawing import CHANGES
from tests.deploys.systems.base import System
from tests.support.headgate import Native, Yielding, app

_DAY = 86_400_000  # milliseconds


class HeadgateOnRedis(System):
    """Its releases are the Rust types in tests/headgate_app/src/changes.rs."""

    name = "headgate-redis"
    namespace = "headgate"
    producer = Native
    changes = tuple(each for each in CHANGES if each != "insert-optional")

    def write(self, release):
        subprocess.run([app(), "schemas"], cwd=release.folder, env=_built_as(release), check=True)

    def enqueue(self, release, jobs):
        common = {"queue": "default", "version": 1, "max_attempts": 3}
        common["retention_ms"] = 0 if self.deletes else _DAY
        with closing(self.producer(self.url, self.namespace)) as native:
            for number, (name, payload) in enumerate(jobs):
                own = {"id": f"{self.batches}-{number}", "kind": name}
                native("enqueue", jobs=[common | own | {"payload": json.dumps(payload)}])

    @contextmanager
    def worker(self, release, *, is_last=False):
        """The worker stops when its input is closed, which leaving the block does."""
        words = [app(), "work", self.url, self.namespace, "--one-at-a-time"]
        with (
            release.log.open("a") as log,
            subprocess.Popen(words, env=_built_as(release), stdin=subprocess.PIPE, stdout=log),
        ):
            yield


class HeadgateOnPostgres(HeadgateOnRedis):
    name = "headgate-postgres"
    engine = "postgres"
    namespace = ""
    producer = Yielding

    @classmethod
    def migrate(cls, url):
        with closing(Native(url, cls.namespace)) as native:
            native("migrate")


def _built_as(release):
    return os.environ | {"SHOP_CHANGE": release.change}
