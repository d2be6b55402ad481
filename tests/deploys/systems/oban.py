import os
import subprocess

from tests.deploys.systems.base import program
from tests.deploys.systems.python_app import PythonSystem
from tests.harnesses import oban
from tests.support.attempts import Native
from tests.support.command import Result
from tests.support.servers import ROOT


class Oban(PythonSystem):
    """Its Python port needs another interpreter, so nothing here is forked."""

    name = "oban"
    engine = "postgres"
    app = "sales"
    options = PythonSystem.options | {"positional": (False,), "attempts": (1, 20)}
    set_up = """
import oban


def task(name):
    return oban.job()
"""

    @classmethod
    def migrate(cls, url):
        oban.Oban(url).close()

    def jobctl(self, release, *words):
        done = subprocess.run(
            [oban.python(), "-m", "jobctl", *words, *self.registry_flags()],
            cwd=release.folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def enqueue(self, release, jobs):
        native = Native(oban.Oban.program(), self.url, "public")
        options = {"max_attempts": self.settings["attempts"]}
        for name, payload in jobs:
            native("insert", name=f"sales.tasks.{name}", payloads=[payload], **options)
        native("close")

    def worker(self, release, *, is_last=False):
        words = [*oban.Oban.program(), "work", self.url, "public"]
        path = os.pathsep.join([str(release.folder), str(ROOT)])
        return program(words, release, is_last=is_last, PYTHONPATH=path)

    def is_busy(self):
        return self.sql("SELECT FROM oban_jobs WHERE attempt = 0 OR state = 'executing'")

    def prune(self):
        self.sql("DELETE FROM oban_jobs WHERE state = 'completed'")
