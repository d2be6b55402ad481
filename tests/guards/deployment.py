"""Two releases of one application, with real workers. Each system supplies the glue."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import redis

from tests.support.command import installed, jobctl

BIN = Path(sys.executable).parent

# The module `shop`. Wire names are `app.` and a handler's name, which suits RQ too.
SHARED = """
import json, os, signal, pathlib
import pydantic
import jobctl
from jobctl.formats.guard_records import FailureRecord

HOME = pathlib.Path(__file__).parent.parent
registry = jobctl.Registry()


def record(what, key, **more):
    with open(HOME / "events.log", "a") as log:
        log.write(json.dumps({"what": what, "key": key, "release": RELEASE, **more}) + "\\n")


def runs(key):
    events = map(json.loads, (HOME / "events.log").read_text().splitlines())
    return sum(each["what"] == "run" and each["key"] == key for each in events)


def context():
    import app
    return app.context()


def dump(parking, dump=FailureRecord.dump):
    "Every guard calls this once it has decided to park a job, and before it writes."
    record("parking", parking.reason)
    if (HOME / "kill").exists() and os.environ.get("SHOP_WORKER"):
        (HOME / "kill").unlink()
        os.killpg(os.getsid(0), signal.SIGKILL)  # the worker has a session of its own
        os.kill(os.getpid(), signal.SIGKILL)
    return dump(parking)


FailureRecord.dump = dump


def doomed(key):
    record("run", key)
    raise RuntimeError(f"no luck on run {runs(key)}")


def follow_up(*result):
    record("run", "follow-up")
"""
OLD = """
@registry.payload("app.welcome")
class Welcome(pydantic.BaseModel):
    address: str


@registry.payload("app.flaky")
class Flaky(pydantic.BaseModel):
    euros: int


def welcome(address):
    record("run", address)


def flaky(euros):
    raise AssertionError("only the new release is given this job")


HANDLERS = [welcome, flaky, doomed, follow_up]
"""
NEW = """
@registry.payload("app.welcome", version=2)
class Welcome(pydantic.BaseModel):
    email: str
    locale: str


@registry.upcaster("app.welcome", 1)
def _(old):
    return {"email": old["address"], "locale": "en"}


@registry.payload("app.flaky", version=2)
class Flaky(pydantic.BaseModel):
    cents: int


@registry.upcaster("app.flaky", 1)
def _(old):
    return {"cents": old.pop("euros") * 100}


def welcome(email, locale):
    record("run", email, locale=locale)


def flaky(cents):
    record("run", "flaky", cents=cents)
    if runs("flaky") < 3:
        raise RuntimeError("not yet")


def invoice(key):
    record("run", key, context=context())


HANDLERS = [welcome, flaky, doomed, follow_up, invoice]
"""
_SEND = """
import json, sys, app, jobctl
ids = []
for name, kwargs, options in json.load(sys.stdin):
    try:
        ids.append(str(app.send(name, kwargs, **options)))
    except jobctl.Undecodable as error:
        ids.append({"refused": str(error)})
print(json.dumps(ids))
"""


class Deployment:
    """`glue` is the source of the module `app`, which finds the store at $SHOP_URL. It has:

    - a guard, installed with `shop.registry`;
    - each of `shop.HANDLERS` under the wire name `app.NAME`. `flaky` and `doomed` get three runs,
      with next to no delay between them;
    - `send(name, kwargs, marked=False)`, which returns the job's id. A marked job goes to the queue
      `mail` with a priority, a header and `app.follow_up` chained after it, as far as the system
      has those;
    - `context()`, which tells a running handler its job's `id`, and the keys of `marks`.
    """

    engine: str
    glue: str
    marks: dict  # what `context()` gives for a marked job, besides its id
    registries = ("app:app", "shop:registry")
    has_chains = True
    runs_after_requeue = 1  # of a job that had run out of attempts
    drain_flags = ()

    def __init__(self, url, home):
        self.url, self.home, self.workers = url, home, []
        (home / "events.log").touch()
        for release, source in (("old", OLD), ("new", NEW)):
            (home / release).mkdir()
            (home / release / "shop.py").write_text(f"RELEASE = {release!r}{SHARED}{source}")
            (home / release / "app.py").write_text(self.glue)

    def worker_command(self):
        """A worker on the default queue and `mail`."""
        raise NotImplementedError

    def break_parking(self):
        """Make the store refuse the guard's write."""
        raise NotImplementedError

    def mend_parking(self):
        raise NotImplementedError

    def recover(self):
        """Do now what the system does in time about a killed worker's jobs. A new one is up."""
        raise NotImplementedError

    def environment(self):
        return {**os.environ, "SHOP_URL": self.url, "PYTHONPATH": "."}

    def start(self, release):
        with open(self.home / "workers.log", "a") as log:
            worker = subprocess.Popen(
                self.worker_command(),
                cwd=self.home / release,
                env={**self.environment(), "SHOP_WORKER": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.workers.append(worker)
        return worker

    def stop(self, worker):
        worker.terminate()
        worker.wait(60)

    def close(self):
        for worker in self.workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        with suppress(FileNotFoundError):
            print((self.home / "workers.log").read_text()[-6000:])  # shown if the test failed

    def python(self, release, source, stdin=""):
        done = subprocess.run(
            [sys.executable, "-c", source],
            input=stdin,
            cwd=self.home / release,
            env=self.environment(),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def send(self, release, *jobs):
        """From a short-lived producer. A job is (handler, kwargs) or (handler, kwargs, options)."""
        jobs = [(f"app.{name}", kwargs, dict(*options)) for name, kwargs, *options in jobs]
        return json.loads(self.python(release, _SEND, json.dumps(jobs)))

    def events(self, what, key=None):
        lines = (self.home / "events.log").read_text().split("\n")[:-1]
        found = map(json.loads, lines)
        return [each for each in found if each["what"] == what and key in (None, each["key"])]

    def ask(self, *words):
        return jobctl(*words, "--url", self.url, "--json")

    def jobs(self, *filters):
        listed = self.ask("list", *filters).json["jobs"]
        return {job["id"]: job for job in listed if job["wire_name"] != "app.follow_up"}

    def traffic(self):
        rows = self.ask("status").json["traffic"]
        return {(each["wire_name"], each["version"]): each for each in rows}

    def requeue(self, release, *words):
        registries = [word for each in self.registries for word in ("--registry", each)]
        words = ("requeue", *words, *registries, "--url", self.url, "--yes", "--json")
        return installed(*words, cwd=self.home / release, env=self.environment())


class RedisSite(Deployment):
    engine = "redis"

    def __init__(self, url, home):
        super().__init__(url, home)
        self.client = redis.Redis.from_url(url)

    def close(self):
        super().close()
        self.client.close()
