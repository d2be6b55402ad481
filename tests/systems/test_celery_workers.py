"""Real workers without the guard."""

from contextlib import closing
from pathlib import Path

import pytest
import redis

from tests.support.celery_app import HAS_PYDANTIC, CeleryApp
from tests.support.redis_keys import snapshot
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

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
    assert site.ask("drain-status", "report", "--ignore", "running").code == 0

    site.start("--without-mingle")
    results = redis.Redis.from_url(site.backend)
    keys = [f"celery-task-meta-{key}" for key in verdicts if key != "short-step"]
    wait_for(lambda: results.exists(*keys, "celery-task-meta-before-short-step") == len(keys) + 1)

    fine = {key for key, verdict in verdicts.items() if verdict == "ok"}
    assert {run["key"] for run in site.runs()} == {"first", *fine}
    assert site.ask("check").json["status"] == "UNKNOWN"
    check = site.ask_with_app("check").json
    assert check["status"] == "CRITICAL"
    assert [(each["metric"], each["value"]) for each in check["problems"]] == [("dropped", 2)]
    assert "set result_backend" in site.ask("quarantine", "list").text
    listing = site.ask_with_app("quarantine", "list")
    assert listing.code == 3
    assert "2 tasks dropped as unregistered: removed (2)" in listing.text
    drain = site.ask_with_app("drain-status", "removed", "--ignore", "running")
    assert (drain.code, "2 jobs named removed that the queue dropped" in drain.text) == (1, True)


def test_only_the_workers_can_tell_what_is_running(site):
    def drained(name, *words):
        return site.ask("drain-status", name, "--ask-workers", *words).json["drained"]

    site.python("(hold.s('held') | note.s(key='next')).delay()")
    assert site.ask("drain-status", "other").code == 3
    before = snapshot(site.client)
    assert drained("other") is True
    assert snapshot(site.client) == before

    worker = site.start()
    site.await_runs("held")
    wait_for(lambda: not site.jobs(), what="the task to be acknowledged")
    assert site.ask("drain-status", "hold").code == 3
    assert drained("hold") is False
    assert drained("note") is None
    Path("release").touch()
    site.await_runs("next")
    wait_for(lambda: drained("hold") and drained("note"), what="an idle worker's answer")

    Path("release").unlink()
    site.python("hold.delay('stopping')")
    site.await_runs("stopping")
    worker.terminate()
    wait_for(lambda: "Warm shutdown" in Path("workers.log").read_text())
    assert drained("hold") is not True
    Path("release").touch()
    worker.wait(60)
    assert drained("hold") is True


def test_a_worker_that_takes_no_questions_is_not_taken_for_none(site):
    site.write("app.conf.worker_enable_remote_control = False")
    site.python("hold.delay('held')")
    site.start()
    site.await_runs("held")
    wait_for(lambda: not site.jobs(), what="the task to be acknowledged")

    result = site.ask("drain-status", "hold", "--ask-workers")

    assert (result.code, "remote control" in result.text) == (3, True)
