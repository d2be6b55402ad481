import os
import subprocess

from tests.deploys.drawing import CHANGES
from tests.deploys.systems.base import System, program
from tests.harnesses import river
from tests.support.attempts import Native


class River(System):
    """Its releases are the Go types in tests/river_app/jobs/changes.go."""

    name = "river"
    engine = "postgres"
    # Go has no required field, and the order of fields means nothing.
    changes = tuple(each for each in CHANGES if each not in ("rename-required", "insert-optional"))
    options = {"attempts": (1, 25)}  # noqa: RUF012

    @classmethod
    def migrate(cls, url):
        river.River(url).close()

    def write(self, release):
        environment = os.environ | {"SHOP_CHANGE": release.change}
        subprocess.run([river.built("schemas")], cwd=release.folder, env=environment, check=True)

    def enqueue(self, release, jobs):
        native = Native(river.River.program(), self.url, "public")
        for name, payload in jobs:
            native("insert", name=name, payloads=[payload], max_attempts=self.settings["attempts"])
        native("close")

    def worker(self, release, *, is_last=False):
        words = [*river.River.program(), "work", self.url, "public"]
        return program(words, release, is_last=is_last, SHOP_CHANGE=release.change)

    def is_busy(self):
        return self.sql("SELECT FROM river_job WHERE attempt = 0 OR state = 'running'")

    def prune(self):
        self.sql("DELETE FROM river_job WHERE state = 'completed'")
