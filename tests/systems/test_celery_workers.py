"""Real workers without the guard."""

import time
from contextlib import closing
from pathlib import Path

import pytest
import redis

from jobctl.model import State
from tests.harnesses.celery import CeleryHarness
from tests.support.celery_app import HAS_PYDANTIC, CeleryApp
from tests.support.command import installed
from tests.support.redis_keys import snapshot
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

MAILBOXES = "_kombu.binding.celery.pidbox"
TASKS = """
app.conf.beat_schedule = {"hourly": {"task": "report", "schedule": 3600}}


class Size(pydantic.BaseModel):
    width: int


@task(name="report")
def report():
    pass


@task(name="hinted")
def hinted(key, n: int):
    record(key)


@task(name="validated", pydantic=True)
def validated(key, size: Size):
    record(key)


@task(name="bound", bind=True, autoretry_for=(KeyError,))
def bound(self, result, key):
    record(key)
"""


@pytest.fixture
def site(redis_url):
    with closing(CeleryApp(redis_url, TASKS)) as site:
        yield site


def test_verdicts_predict_the_worker_and_what_it_drops_is_counted(site):
    site.python(
        """
for key, name, kwargs in [
    ("hint", "hinted", {"n": "x"}),
    ("renamed", "hinted", {"number": 1}),
    ("coerced", "validated", {"size": {"width": "1"}}),
    ("invalid", "validated", {"size": {"width": "x"}}),
    ("gone", "removed", {}),
    ("gone-too", "removed", {}),
]:
    app.send_task(name, kwargs={"key": key, **kwargs}, task_id=key)
for key, immutable in (("step", False), ("short-step", True)):
    step = app.signature("bound", kwargs={"key": key}, immutable=immutable, task_id=key)
    step.type.typing = False
    (note.s(key="first").set(task_id=f"before-{key}") | step).delay()
"""
    )
    jobs = site.ask_with_app("list").json["jobs"]
    verdicts = {job["id"]: job["verdict"] for job in jobs if job["wire_name"] != "note"}
    assert verdicts == {
        **dict.fromkeys(["hint", "coerced", "step"], "ok"),
        **dict.fromkeys(["renamed", "short-step"], "undecodable"),
        "invalid": "undecodable" if HAS_PYDANTIC else "ok",
        **dict.fromkeys(["gone", "gone-too"], "no-handler"),
    }
    assert site.ask_with_app("drain-status", "report", "--ignore", "running").code == 1
    unknown = site.ask("drain-status", "report", "--ignore", "running", "--quiet-for=0")
    assert (unknown.code, "Give the app as --registry" in unknown.text) == (3, True)

    site.start("--without-mingle")
    results = redis.Redis.from_url(site.backend)
    keys = [f"celery-task-meta-{key}" for key in verdicts if key != "short-step"]
    wait_for(lambda: results.exists(*keys, "celery-task-meta-before-short-step") == len(keys) + 1)

    fine = {key for key, verdict in verdicts.items() if verdict == "ok"}
    assert {run["key"] for run in site.runs()} == {"first", *fine}
    assert site.ask("check").json["status"] == "UNKNOWN"
    check = site.ask_with_app("check").json
    assert check["status"] == "CRITICAL"
    # A step that cannot be sent fails its parent. Newer releases give the step that error too.
    lost = len(verdicts) - len(fine) + results.exists("celery-task-meta-short-step")
    assert [(each["metric"], each["value"]) for each in check["problems"]] == [("dropped", lost)]
    assert "set result_backend" in site.ask("quarantine", "list").text
    listing = site.ask_with_app("quarantine", "list")
    assert listing.code == 3
    assert "2 tasks dropped as unregistered: removed (2)" in listing.text
    drain = site.ask_with_app("drain-status", "removed", "--ignore", "running")
    assert (drain.code, "2 jobs named removed that the queue dropped" in drain.text) == (1, True)


def drain(site, name, *words):
    return site.ask("drain-status", name, "--quiet-for=0", "--ignore=schedules", *words)


def test_only_the_workers_can_tell_what_is_running(site):
    def drained(name):
        return drain(site, name, "--ask-workers").json["drained"]

    site.python("(hold.s('held') | note.s(key='next')).delay()")
    before = snapshot(site.client)
    assert (drain(site, "other").code, drained("other")) == (3, None)
    assert snapshot(site.client) == before
    assert "unserved" in [each["metric"] for each in site.ask("check").json["problems"]]

    worker = site.start()
    site.await_runs("held")
    wait_for(lambda: not site.jobs(), what="the task to be acknowledged")
    unasked = site.ask("workers").json
    assert [each["id"] for each in unasked["workers"]] == ["w0@test"]
    assert "--ask-workers" in unasked["cannot_see"][0]
    [asked] = site.ask("workers", "--ask-workers").json["workers"]
    assert (asked["pid"], asked["queues"], asked["guarded"]) == (worker.pid, ["celery"], False)
    assert drain(site, "hold").code == 3
    assert drained("hold") is False
    assert drained("note") is None
    Path("release").touch()
    site.await_runs("next")
    wait_for(lambda: drained("hold") and drained("note"), what="an idle worker's answer")
    quiet = site.ask("drain-status", "hold", "--ask-workers", "--ignore=schedules")
    assert (quiet.code, "leaves no trace" in quiet.text) == (3, True)
    site.client.config_set("timeout", 300)
    try:
        assert drained("hold") is None
    finally:
        site.client.config_set("timeout", 0)
    site.client.sadd(MAILBOXES, "\x06\x16\x06\x16away@test.celery.pidbox")
    assert "away@test did not answer" in drain(site, "hold", "--ask-workers").text
    site.client.srem(MAILBOXES, "\x06\x16\x06\x16away@test.celery.pidbox")

    Path("release").unlink()
    site.python("hold.delay('stopping')")
    site.await_runs("stopping")
    worker.terminate()
    wait_for(lambda: not site.client.exists(MAILBOXES))
    assert drained("hold") is None
    Path("release").touch()
    worker.wait(60)
    assert drained("hold") is None
    assert drain(site, "hold", "--ignore=unseen").code == 0


def test_answers_show_copies_in_memory_and_claims_that_nobody_holds(site):
    site.python(
        "hold.delay('a'); hold.delay('b'); report.apply_async(task_id='prefetched')\n"
        "note.apply_async(kwargs={'key': 'later'}, countdown=600, task_id='later')"
    )
    site.start("--without-mingle")
    wait_for(lambda: site.client.hlen("unacked") == 2 and len(site.runs()) == 2)
    claims = site.client.hgetall("unacked")
    site.client.zadd("unacked_index", dict.fromkeys(claims, time.time() - 60))
    held = site.jobs("--ask-workers")
    assert {(job["holder"], job["stalled"]) for job in held.values()} == {("w0@test", False)}

    # As after the visibility timeout, once another worker has run them.
    site.client.delete("unacked", "unacked_index")
    assert [drain(site, name, "--ask-workers").code for name in ("report", "note")] == [1, 1]

    [claim] = (each for each in claims.values() if b"prefetched" in each)
    site.client.hset("unacked", "lost", claim.replace(b"prefetched", b"orphan"))
    site.client.zadd("unacked_index", {"lost": time.time() - 60})
    assert list(site.jobs("--ask-workers", "--stalled")) == ["orphan"]
    assert drain(site, "report", "--ignore=unseen").code == 1


def test_a_worker_that_takes_no_questions_is_not_taken_for_none(site):
    site.write("app.conf.worker_enable_remote_control = False")
    site.python("hold.delay('held')")
    site.start()
    site.await_runs("held")
    wait_for(lambda: not site.jobs(), what="the task to be acknowledged")

    result = drain(site, "hold", "--ask-workers")

    assert (result.code, "remote control" in result.text) == (3, True)


def test_a_database_with_only_a_stale_binding_is_not_drained(site):
    site.python("report.delay()")
    site.client.delete("celery")

    result = drain(site, "report", "--ignore=running")

    assert (result.code, "Check the URL's database" in result.text) == (3, True)


OWN_SERIALIZER = """
import pickle, kombu.serialization

def load(data):
    data = data.encode() if isinstance(data, str) else bytes(data)
    if data.startswith(b"P"):
        return pickle.loads(data[1:])
    content = json.loads(data)
    if content[1].get("key") == "bad":
        raise ValueError(content[1]["key"])
    return content

def dump(content):
    return b"P" + pickle.dumps(Planted()) if content[1]["key"] == "class" else json.dumps(content)

class Planted:
    def __reduce__(self):
        return open, ("planted", "w")

kombu.serialization.register("own", dump, load, content_type={kind!r})
app.conf.update(task_serializer="own", accept_content=["own"], task_ignore_result=True)
"""


@pytest.mark.parametrize("kind", ["application/x-own", "application/json"])
def test_the_apps_serializer_and_accept_content_decide(site, kind):
    site.write(OWN_SERIALIZER.format(kind=kind))
    site.python(
        "for key in ('one', 'two', 'bad', 'class'): note.apply_async((), {'key': key}, key)\n"
        "note.apply_async((), {'key': 'x'}, 'refused', serializer='pickle')"
    )

    jobs = site.ask_with_app("list").json["jobs"]

    assert {job["id"]: job["verdict"] for job in jobs} == {
        **dict.fromkeys(["one", "two"], "ok"),
        **dict.fromkeys(["bad", "refused"], "undecodable"),
        "class": "unchecked",
    }
    assert not Path("planted").exists()


def test_a_requeue_hands_no_job_to_a_worker_that_would_drop_it(site):
    with closing(CeleryHarness(site.url)) as queue:
        for name in ("report", "gone"):
            queue.add(State.QUARANTINED, name, [{}], queue="celery")
    Path("newer.py").write_text("from app import *\n@task(name='gone')\ndef gone(): ...")
    site.start("--without-mingle")
    wait_for(lambda: site.ask("workers", "--ask-workers").json["workers"])
    words = ("requeue", "--url", site.url, "--registry=newer:app", "--dry-run", "--json")

    assert "throws away a task that it lacks" in installed(*words).out
    asked = installed(*words, "--ask-workers").json
    assert (asked["requeued"], asked["skipped"]) == (1, {"old-worker": 1})


def test_the_steps_of_a_periodic_task_are_schedules_too(site):
    site.write(
        """
options = {"link": celery.signature("after"), "link_error": celery.signature("sorry")}
entry = {"task": "hold", "schedule": 9, "args": [celery.signature("passed")], "options": options}
app.conf.beat_schedule = {"nightly": entry}
"""
    )
    site.python("hold.delay('a')")

    for name in ("after", "sorry", "passed"):
        assert site.ask_with_app("drain-status", name, "--ignore=unseen").code == 1
    findings = site.ask_with_app("decode").json["findings"]
    assert [each["wire_name"] for each in findings] == ["after", "passed", "sorry"]
