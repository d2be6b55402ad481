"""What a deploy needs from a queue system."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

from tests.deploys.drawing import CHANGES
from tests.support.command import jobctl
from tests.support.servers import wait_for
from tests.support.workers import forking


@dataclass
class Release:
    """One version of the application. It has the job `order`, which changes, and `resize`."""

    folder: Path
    change: str

    @property
    def log(self):
        """The file in which its handlers write what they were given, a line for each run."""
        return self.folder / "runs.jsonl"

    def runs(self):
        return [json.loads(line)["task"] for line in self.log.read_text().split("\n")[:-1]]

    def orders(self):
        return [each for each in self.runs() if "width" not in each]

    def enter(self):
        """Make this forked process one of the release."""
        os.chdir(self.folder)
        sys.path.insert(0, str(self.folder))

    def call(self, function, *arguments):
        """Call the function in a process of its own, since it may import the application."""
        with ProcessPoolExecutor(1, forking, self.enter) as process:
            return process.submit(function, *arguments).result()


class System:
    """An application on one system, with an empty store of its own."""

    name: str
    engine = "redis"
    changes = CHANGES  # those that its application can be given
    registries = ("schemas",)
    options = {}  # noqa: RUF012 (the values that each setting is drawn from)

    def __init__(self, url, folder, deploy, dice, *, guarded):
        self.url, self.folder, self.deploy, self.guarded = url, folder, deploy, guarded
        self.settings = {key: dice.choice(values) for key, values in self.options.items()}
        self.deletes = deploy.traffic == "deleted"
        self.batches = 0  # how many `send` has sent

    @classmethod
    def migrate(cls, url):
        """Make the tables in a Postgres database, which each deploy then copies."""
        raise NotImplementedError

    def write(self, release):
        """Write the release's code, or its schemas, into its folder."""
        raise NotImplementedError

    def enqueue(self, release, jobs):
        """Send each (`order` or `resize`, payload) in turn, as a producer of that release."""
        raise NotImplementedError

    def worker(self, release, *, is_last=False):
        """Return a context in which a worker runs. The last one need not stop in good order."""
        raise NotImplementedError

    def is_busy(self):
        """Return whether a job's first attempt is unfinished, though the last job has run."""
        return False

    def prune(self):
        """Delete the finished jobs, on a system whose workers cannot be told to do so at once."""

    @property
    def shows_traffic(self):
        """Whether the store keeps what is needed to foresee this deploy, once jobs have run."""
        return not self.deletes

    @property
    def hides_failures(self):
        """The exemption from `rules` that applies if `check` misses a failed job, if any."""
        return None

    def release(self, label, change):
        release = Release(self.folder / label, change)
        release.folder.mkdir()
        release.log.touch()
        self.write(release)
        return release

    def jobctl(self, release, *words):
        return release.call(jobctl, *words, *self.registry_flags())

    def registry_flags(self):
        return [f"--registry={each}" for each in self.registries]

    def send(self, release, orders):
        """Send the orders and then a `resize`, whose run shows that the worker has met them all."""
        self.batches += 1
        jobs = [("order", each) for each in orders] + [("resize", {"width": self.batches})]
        self.enqueue(release, jobs)

    def wait_until_idle(self, release):
        wait_for(lambda: {"width": self.batches} in release.runs(), what="the last job")
        wait_for(lambda: not self.is_busy(), what="an idle worker")
        if self.deletes:
            self.prune()

    def sql(self, statement):
        """Run a statement, and return how many rows it found or changed."""
        with psycopg.connect(self.url) as db:
            return db.execute(statement).rowcount


@contextmanager
def program(words, release, *, is_last, **environment):
    """Run a worker that prints each job that it has run, and stops on SIGTERM."""
    with release.log.open("a") as log, (release.folder / "worker.log").open("a") as errors:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": errors}
        with subprocess.Popen(words, env=os.environ | environment, **streams) as process:
            try:
                yield
            finally:
                process.send_signal(signal.SIGKILL if is_last else signal.SIGTERM)
