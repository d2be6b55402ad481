"""Changes made while a real worker without the guard, which drops unknown tasks, is running."""

import re
import signal
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from jobctl.formats import worker_records
from jobctl.model import State
from tests.contract.shortcuts import counts
from tests.harnesses.celery import CeleryHarness
from tests.support.celery_app import CeleryApp
from tests.support.command import jobctl
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

NEW_CODE = """
import jobctl.guards.celery, jobctl.guards.heartbeat

jobctl.guards.heartbeat.BEAT = 0.3
jobctl.guards.celery.install(app)

@task(name="added")
def added(key):
    record(key)
"""
CONTRACTS = """
import jobctl, pydantic

registry = jobctl.Registry()

class Keyed(pydantic.BaseModel):
    key: str

for name in ("note", "added"):
    registry.payload(name)(pydantic.create_model(name, __base__=Keyed))
"""
TO_REQUEUE = ("~*", "+@read", "+eval", "+lpush", "+hdel", "+hset", "+expire")
TO_ASK = ("+del", "+publish", "allchannels")


class Site(CeleryApp):
    """The old code has the task `note`, and the new code has `added` too."""

    def start_old(self, *flags):
        return self._start_with("", flags)

    def start_new(self, *flags):
        def has_named_its_connection():
            records = self.client.hvals(worker_records.WORKERS_KEY)
            return any(re.search(rb'"port": ?\d', record) for record in records)

        worker = self._start_with(NEW_CODE, flags)
        wait_for(has_named_its_connection, what="the guard to record its connection")
        return worker

    def _start_with(self, source, flags):
        def readers():
            return sum(each["cmd"] == "brpop" for each in self.client.client_list())

        self.write(source)
        before = readers()
        worker = self.start("--without-mingle", "--without-gossip", "--pool=threads", *flags)
        wait_for(lambda: readers() > before, what="the worker to read its queue")
        return worker


@pytest.fixture
def site(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    monkeypatch.setenv("JOBCTL_REGISTRY", "keyed_contracts:registry")
    Path("keyed_contracts.py").write_text(CONTRACTS)
    with closing(Site(redis_url)) as site:
        yield site


@pytest.fixture
def queue(site):
    with closing(CeleryHarness(site.url)) as queue:
        yield queue


@pytest.fixture
def user(site):
    """Gives the flags that log in with these ACL rules."""

    def user(*rules):
        site.client.execute_command("ACL", "SETUSER", "oncall", "reset", "on", ">x", *rules)
        return "--url", site.url.replace("//", "//oncall:x@")

    yield user
    site.client.acl_deluser("oncall")


def add(queue, state, name, count=1, to="celery"):
    return queue.add(state, name, [{"key": f"{name}{n}"} for n in range(count)], queue=to)


def change(*words):
    return jobctl(*words, "--yes", "--json")


def moved(*words):
    done = change("requeue", *words).json
    return done["requeued"], done["skipped"]


def test_no_job_is_requeued_until_the_old_worker_has_left(site, queue):
    add(queue, State.QUARANTINED, "added", 20)
    old = site.start_old()
    assert moved("--wait=1s") == (0, {"old-worker": 20})

    site.start_new()
    refused = change("requeue")
    assert (refused.code, refused.json["skipped"]) == (1, {"old-worker": 20})
    assert "w0@test has no handler" in refused.json["skips"][0]["detail"]
    assert counts() == {("added", 1, "quarantined"): 20}

    add(queue, State.QUARANTINED, "note")
    assert moved("note") == (1, {})

    old.terminate()
    old.wait(60)
    assert moved("added") == (20, {})
    wait_for(lambda: len(site.runs()) == 21, what="every job to run")


def test_a_dry_run_sends_nothing_and_says_that_the_real_run_will(site, queue, user):
    add(queue, State.QUARANTINED, "added")
    add(queue, State.READY, "note", to="unread")
    site.start_old()
    reader = user("~*", "+@read")
    site.client.acl_log_reset()

    for words in (["requeue"], ["edit", "note", "--set-queue=celery"]):
        plan = jobctl(*words, "--dry-run", *reader)
        assert (plan.code, "The real run will ask" in plan.text) == (0, True)
    assert "Dry run" in jobctl("requeue", "--wait=1s", "--dry-run", *reader).text

    assert not {"lpush", "publish"} & {each["object"] for each in site.client.acl_log()}


def test_a_missing_grant_is_named(site, queue, user):
    add(queue, State.QUARANTINED, "note")
    site.start_old()

    refused = change("requeue", *user(*TO_REQUEUE)).json

    assert refused["skipped"] == {"old-worker": 1}
    assert "+publish allchannels" in refused["skips"][0]["detail"]
    assert moved(*user(*TO_REQUEUE, *TO_ASK)) == (1, {})


def test_guarded_workers_need_no_question_and_no_grant(site, queue, user):
    add(queue, State.QUARANTINED, "added", 2)
    site.start_new()

    assert "will ask" not in jobctl("requeue", "--dry-run").text
    assert moved("--limit=1", *user(*TO_REQUEUE)) == (1, {})
    site.client.acl_log_reset()
    assert moved(*user(*TO_REQUEUE, "+client|list", "+config|get")) == (1, {})
    assert "publish" not in {each["object"] for each in site.client.acl_log()}


def test_an_edit_hands_no_job_to_a_worker_that_would_drop_it(site, queue):
    add(queue, State.READY, "added", to="unread")
    add(queue, State.SCHEDULED, "note")  # in a guarded worker's memory
    add(queue, State.SCHEDULED, "added")
    add(queue, State.QUARANTINED, "note")
    site.start_old()
    before = counts()

    for words in (
        ("added", "--state=ready", "--set-queue=celery"),
        ("note", "--state=scheduled", "--set-name=added"),
        ("added", "--state=scheduled", "--set-due=10m"),
    ):
        assert change("edit", *words).json["skipped"] == {"old-worker": 1}

    assert counts() == before
    assert change("edit", "added", "--state=ready", "--set-queue=other").code == 0
    assert change("edit", "note", "--state=quarantined", "--set-name=added").code == 0
    far = change("edit", "note", "--state=scheduled", "--set-due=2h").json
    assert far["skipped"] == {"unsafe": 1}
    assert "visibility timeout" in far["skips"][0]["detail"]
    assert change("edit", "note", "--state=scheduled", "--set-due=2h", "--force").code == 0


def test_undoing_a_rename_hands_no_job_to_a_worker_that_would_drop_it(site, queue):
    add(queue, State.READY, "added")
    archive = change("edit", "added", "--set-name=note", "--set-queue=unread").json["archive"]
    site.start_old()

    assert change("restore", archive).json["skipped"] == {"old-worker": 1}


def test_allow_old_worker_still_heeds_the_verdict(site, queue):
    add(queue, State.QUARANTINED, "added")
    add(queue, State.QUARANTINED, "added", to="unread")
    add(queue, State.QUARANTINED, "in-no-code")
    site.start_old()

    assert moved() == (1, {"old-worker": 1, "no-handler": 1})
    assert moved("--allow=old-worker") == (1, {"no-handler": 1})


def test_a_worker_that_does_not_answer_may_lack_any_name(site, queue, monkeypatch):
    monkeypatch.setattr("jobctl.systems.celery.remote_control.PATIENCE", 0.2)
    add(queue, State.QUARANTINED, "note")
    site.start_old().send_signal(signal.SIGSTOP)

    assert moved() == (0, {"old-worker": 1})


def test_a_paused_guarded_worker_holds_up_no_requeue(site, queue, monkeypatch):
    add(queue, State.QUARANTINED, "added")
    site.start_new().send_signal(signal.SIGSTOP)
    monkeypatch.setattr(worker_records, "SILENCE", timedelta())

    assert moved() == (1, {})


def test_with_no_live_worker_the_jobs_wait_for_the_next_one(site, queue):
    add(queue, State.QUARANTINED, "added")
    killed = site.start_old()
    killed.kill()  # which leaves its mailbox behind
    wait_for(lambda: not site.client.pubsub_numpat())

    done = change("requeue")

    assert (done.code, "No live worker reads" in str(done.json["notes"])) == (0, True)
    site.start_new()
    site.await_runs("added0")


def test_a_requeue_stops_if_an_old_worker_has_started_since_its_plan(site, queue, monkeypatch):
    add(queue, State.QUARANTINED, "added", 3)
    monkeypatch.setattr("jobctl.operations.wait_for_workers.ASK_AGAIN_AFTER", 0)
    monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", lambda *_: site.start_old())

    done = change("requeue").json

    assert (done["requeued"], "old worker" in done["stopped"]) == (0, True)
    assert counts() == {("added", 1, "quarantined"): 3}


def test_discarded_jobs_are_not_restored_to_a_worker_that_would_drop_them(site, queue):
    add(queue, State.READY, "added", 2)
    add(queue, State.READY, "note")
    add(queue, State.QUARANTINED, "added")
    archive = change("discard", "--state=ready,quarantined").json["archive"]
    old = site.start_old()

    refused = change("restore", archive)
    assert (refused.code, refused.json["restored"]) == (1, 2)
    assert refused.json["skipped"] == {"old-worker": 2}
    site.await_runs("note0")

    old.terminate()
    old.wait(60)
    site.start_new()
    assert change("restore", archive).json["restored"] == 2
    site.await_runs("added0")
    site.await_runs("added1")
