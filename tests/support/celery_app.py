"""A Celery application in a test's folder, and real workers for it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import celery
import redis

from tests.support.command import installed, jobctl
from tests.support.servers import wait_for

# An older Celery takes `pydantic=True` and does nothing with it.
HAS_PYDANTIC = celery.VERSION >= (5, 5)

_HEAD = """
import functools, json, os, pathlib, signal, time
import celery, pydantic, jobctl
from celery import chain, chord, group

app = celery.Celery("shop", broker={url!r}, backend={backend!r})
task = functools.partial(app.task, shared=False)


def record(key, **more):
    with open("runs.log", "a") as log:
        log.write(json.dumps(dict(key=key, **more)) + "\\n")


def crash():
    time.sleep(0.5)  # the pool runs a task again if it dies before its acceptance has been read
    os.kill(os.getpid(), signal.SIGKILL)


@task(name="note")
def note(*args, key):
    record(key, args=args)
    return key


@task(name="hold")
def hold(key):
    record(key)
    while not pathlib.Path("release").exists():
        time.sleep(0.02)
"""


class CeleryApp:
    """The module `app`. Its results go to database 1 of the broker's server."""

    def __init__(self, url, source=""):
        self.url, self.backend, self.workers = url, f"{url.rpartition('/')[0]}/1", []
        self.client = redis.Redis.from_url(url)
        self.write(source)
        Path("runs.log").touch()

    def write(self, source):
        Path("app.py").write_text(_HEAD.format(url=self.url, backend=self.backend) + source)

    def python(self, source):
        """Run a producer, and return what it prints."""
        words = [sys.executable, "-B", "-c", f"from app import *\n{source}"]
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *flags):
        words = [sys.executable, "-B", "-m", "celery", "-A", "app", "worker", "-c2", *flags]
        with open("workers.log", "a") as log:
            worker = subprocess.Popen(
                [*words, "-n", f"w{len(self.workers)}@test"],
                stdout=log,
                stderr=log,
                env={**os.environ, "C_FORCE_ROOT": "1"},
                start_new_session=True,
            )
        self.workers.append(worker)
        return worker

    def close(self):
        for worker in self.workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        self.client.close()
        with suppress(FileNotFoundError):
            print(Path("workers.log").read_text()[-8000:])  # shown if the test failed

    def runs(self, key=None):
        found = map(json.loads, Path("runs.log").read_text().split("\n")[:-1])
        return [each for each in found if key in (None, each["key"])]

    def await_runs(self, *keys):
        wait_for(lambda: all(map(self.runs, keys)), what=f"runs of {keys}")

    def await_manifest(self):
        """The manifest is stored a moment before the worker's record names it."""
        wait_for(
            lambda: any(each["release"] for each in self.ask("workers").json["workers"]),
            what="a worker's release",
        )

    def ask(self, *words):
        return jobctl(*words, "--url", self.url, "--json")

    def ask_with_app(self, *words):
        """In a process of its own, since a Celery app leaves traces in the one that imports it."""
        return installed(*words, "--url", self.url, "--json", "--registry", "app:app")

    def jobs(self, *filters):
        return {job["id"]: job for job in self.ask("list", *filters).json["jobs"]}
