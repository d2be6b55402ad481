"""RQ jobs that call a method, or that hold pickled objects."""

import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis
from rq.job import Job

from jobctl.systems.rq.method_names import stored_method
from tests.support.command import installed, jobctl
from tests.support.rq_app import deploy, needs_guard, runs, serving, work
from tests.support.servers import wait_for

GUARDED = ("--worker-class", "jobctl.guards.rq.Worker")
JOBS = """
class Runner:
    @classmethod
    def handle(cls, site, full=False):
        record(cls.__name__, site, full)

class Sync(Runner):
    class Part(Runner):
        pass

class Mailer:
    def __init__(self, account=None):
        self.account = account

    def send(self, to):
        record("send", to)

class Account:
    pass

def notify(account, text):
    record("notify", text)
"""


@pytest.fixture
def client(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    deploy(JOBS, "jobs")
    with redis.Redis.from_url(redis_url) as client:
        yield client


def enqueue(*calls, queue="rq.Queue"):
    script = (
        f"import os, redis, jobs, {queue.removesuffix('.Queue')}\n"
        f"queue = {queue}(connection=redis.Redis.from_url(os.environ['JOBCTL_URL']))\n"
    )
    script += "\n".join(f"queue.enqueue({call})" for call in calls)
    subprocess.run([sys.executable, "-B", "-c", script], check=True)


def names():
    return sorted(job["wire_name"] for job in jobctl("list", "--json").json["jobs"])


def verdicts(*registries):
    """The counts, from a process of its own, since the code changes between calls."""
    flags = [f"--registry={each}" for each in registries or ["jobs"]]
    found = installed("decode", *flags, "--json").json["verdicts"]
    return {verdict: count for verdict, count in found.items() if count}


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def test_a_method_is_named_with_its_class_and_judged_as_the_worker_would(client, redis_url):
    enqueue(
        "jobs.Sync.handle, 1",
        "jobs.Sync.Part.handle, site=2",
        "'jobs.Sync.handle', 3",
        "jobs.Mailer(jobs.Account()).send, 'ann'",
        "jobs.Mailer.send, jobs.Mailer(), 'bob'",
    )
    assert names() == [
        *["jobs.Mailer.send"] * 2,
        "jobs.Sync.Part.handle",
        *["jobs.Sync.handle"] * 2,
    ]
    assert verdicts() == {"ok": 5}
    changed = JOBS.replace("site", "place").replace("class Account", "class Login")
    deploy(changed, "jobs")
    assert verdicts() == {"ok": 3, "undecodable": 2}
    work(redis_url)
    assert runs() == ["Sync 1 False", "Sync 3 False", "send bob"]


@needs_guard
def test_a_guarded_workers_manifest_has_its_class_methods(client, redis_url):
    enqueue("jobs.Sync.handle, 1", "jobs.Sync.handle, place=1")
    with serving(redis_url, "idle", *GUARDED, "other", JOBCTL_REGISTRY="jobs"):
        [key] = wait_for(lambda: client.keys("rq:jobctl:release:*"), 120)
        Path("published.json").write_bytes(client.get(key))
    assert verdicts("published.json") == {"ok": 1, "undecodable": 1}


def test_a_class_that_is_gone_has_no_handler(client):
    enqueue("jobs.Sync.handle, 1", "jobs.Mailer().send, 'ann'")
    deploy("", "jobs")
    assert verdicts() == {"no-handler": 2}


@pytest.mark.parametrize("name", ["jobs.Sync", "jobs.Sync.handle", "handle"])
def test_a_method_holds_up_the_drain_of_its_class_and_of_its_bare_name(client, redis_url, name):
    enqueue("jobs.Sync.handle, 1")
    assert jobctl("drain-status", name, "--exact", "--ignore", "unseen").code == 1
    work(redis_url)
    assert jobctl("drain-status", name, "--quiet-for", "1m").code == 1
    assert jobctl("drain-status", name, "--quiet-for", "0").code == 0


@needs_guard
def test_a_guard_that_is_set_up_by_a_flag_alone_counts_under_the_same_name(client, redis_url):
    enqueue("jobs.Sync.handle, 1, result_ttl=0", "jobs.Mailer().send, 'ann', result_ttl=0")
    enqueue("jobs.Sync.Part.handle, 2, result_ttl=0", queue="jobctl.guards.rq.Queue")
    enqueue("jobs.Runner.handle, place=3")
    work(redis_url, *GUARDED)
    assert runs() == ["Part 2 False", "Sync 1 False", "send ann"]
    [parked] = jobctl("list", "--json").json["jobs"]
    assert (parked["wire_name"], parked["state"]) == ("jobs.Runner.handle", "quarantined")
    assert b"enqueued:1:jobs.Sync.Part.handle" in client.hkeys("rq:jobctl:guard")
    for name in ("jobs.Sync.handle", "jobs.Mailer.send", "jobs.Mailer", "send"):
        assert jobctl("drain-status", name, "--quiet-for", "1m").code == 1, name
    assert jobctl("drain-status", "jobs.notify", "--quiet-for", "1m").code == 0


@needs_guard
def test_an_earlier_guards_count_of_the_bare_name_is_heeded(client, redis_url):
    enqueue("jobs.notify, None, 'hello', result_ttl=0")
    work(redis_url, *GUARDED)
    drain = ("drain-status", "--exact", "--quiet-for", "1m")
    assert jobctl(*drain, "jobs.Sync.handle").code == 0
    client.hset("rq:jobctl:guard", "enqueued_at:1:handle", int(time.time() * 1000))
    assert [jobctl(*drain, name).code for name in ("jobs.Sync.handle", "jobs.Sync")] == [3, 3]
    assert jobctl(*drain, "jobs.Mailer.send").code == 0


def test_a_method_whose_class_is_not_stored_puts_the_drain_in_doubt(client):
    made_by_a_function = "\n    def __reduce__(self):\n        return build, ()\n"
    source = JOBS.replace("class Mailer:", f"def build(): ...\nclass Mailer:{made_by_a_function}")
    deploy(source, "jobs")
    enqueue("jobs.Mailer().send, 'ann'")
    assert (names(), verdicts()) == (["send"], {"unchecked": 1})
    assert jobctl("drain-status", "jobs.Mailer.send", "--exact", "--quiet-for", "0").code == 3


@pytest.mark.parametrize("name", ["jobs.Sync.handle", "handle"])
@needs_guard
def test_a_guard_upcasts_by_a_contract_under_either_name(client, redis_url, name):
    enqueue("jobs.Sync.handle, place=7")
    contract = f"""
import dataclasses, jobctl
registry = jobctl.Registry()

@registry.payload({name!r}, version=2)
@dataclasses.dataclass
class Payload:
    site: int

registry.upcaster({name!r}, 1)(lambda old: {{"site": old["place"]}})
"""
    deploy(JOBS + contract, "jobs")
    assert verdicts("jobs", "jobs:registry") == {"ok": 1}
    work(redis_url, *GUARDED, JOBCTL_REGISTRY="jobs:registry")
    assert runs() == ["Sync 7 False"]


def test_an_edit_changes_the_class_and_the_arguments_of_a_class_method(client, redis_url):
    shared = "(lambda each: [each, each, 'x' * 70_000])('twice')"
    enqueue(f"jobs.Sync.handle, 1, full={shared}, job_id='a'", "jobs.Mailer().send, 'ann'")
    edit = ("edit", "--yes", "--force", "--json")
    assert jobctl(*edit, "jobs.Sync.handle", "--set-arg", "0=5").code == 0
    assert jobctl(*edit, "jobs.Sync.handle", "--set-name", "jobs.Sync.Part.handle").code == 0
    assert "unsupported" in jobctl(*edit, "jobs.Mailer.send", "--set-arg", "0=bob").out
    assert Job.fetch("a", client).description.startswith("handle(5, ")
    work(redis_url)
    assert runs() == [f"Part 5 {['twice', 'twice', 'x' * 70_000]}", "send ann"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_class_is_read_in_each_protocol(protocol):
    data = pickle.dumps(("cwd", Path, (), {}), protocol)
    assert str(stored_method(data)) == f"{Path.__module__}.Path.cwd"
    assert stored_method(pickle.dumps(("jobs.send", None, (Path(),), {}), protocol)) is None


def test_pickled_classes_are_looked_up_and_nothing_else_is_imported(client, redis_url):
    Path("vendor.py").write_text("open('imported', 'w').close()\nclass Token: ...\n")
    enqueue("jobs.notify, jobs.Mailer(jobs.Account()), 'hello'")
    assert verdicts() == {"ok": 1}
    deploy(JOBS.replace("account, text", "account"), "jobs")
    assert verdicts() == {"undecodable": 1}
    deploy(JOBS.replace("class Account", "class Login"), "jobs")
    assert "'jobs.Account', which the code" in installed("decode", "--registry", "jobs").text
    deploy(JOBS, "jobs")
    enqueue("jobs.notify, __import__('vendor').Token(), 'hello'")
    Path("imported").unlink()
    assert verdicts() == {"ok": 1, "unchecked": 1}
    assert not Path("imported").exists()
    assert installed("manifest", "write", "--registry", "jobs").code == 0
    assert verdicts("jobs.manifest.json") == {"unchecked": 2}
