"""What guarded workers show of themselves and their jobs, with only a URL."""

import json
import os
import signal
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from jobctl.formats import worker_records
from jobctl.systems.celery.inflight_records import HELD_KEY
from tests.harnesses.base import from_now
from tests.harnesses.celery import CeleryHarness
from tests.support.celery_app import CeleryApp
from tests.support.command import jobctl
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

MAILBOXES = "_kombu.binding.celery.pidbox"
GUARDED = """
import jobctl.guards.celery, jobctl.guards.heartbeat

jobctl.guards.heartbeat.BEAT = 0.3
jobctl.guards.celery.install(app)
app.conf.broker_transport_options = {"visibility_timeout": 43200}
"""


@pytest.fixture
def site(redis_url, monkeypatch):
    monkeypatch.setattr(worker_records, "BEAT", 0.3)
    with closing(CeleryApp(redis_url, GUARDED)) as site:
        yield site


@pytest.fixture
def reader(site):
    """A URL with which one can only read."""
    site.client.execute_command("ACL", "SETUSER", "reader", "reset", "on", ">x", "~*", "+@read")
    yield site.url.replace("//", "//reader:x@")
    site.client.acl_deluser("reader")


def drained(site, name):
    words = ("--quiet-for=0", "--ignore=schedules", "--exact")
    return site.ask("drain-status", name, *words).json["drained"]


def fleet(url):
    return jobctl("workers", "--url", url, "--json").json


def test_a_running_task_and_its_chain_are_seen_until_the_worker_has_left(site, reader):
    site.python("(hold.s('hunter2').set(task_id='held') | note.s(key='hunter2-next')).delay()")
    worker = site.start("--without-mingle")
    site.await_runs("hunter2")
    wait_for(lambda: not site.client.exists("unacked"), what="the task to be acknowledged")

    site.await_manifest()
    found = fleet(reader)
    [own] = found["workers"]
    assert (own["pid"], own["queues"], own["guarded"]) == (worker.pid, ["celery"], True)
    assert own["release"] and found["cannot_see"] == []
    assert site.jobs()["held"]["holder"] == own["id"]
    assert [drained(site, name) for name in ("hold", "note", "other")] == [False, False, True]
    [key] = site.client.keys(f"{HELD_KEY}*")
    stored = [site.client.hgetall(each) for each in (key, worker_records.WORKERS_KEY)]
    assert "hunter2" not in repr(stored)
    site.client.delete(key, worker_records.WORKERS_KEY)
    wait_for(lambda: "held" in site.jobs(), what="a lost record to be written again")

    site.python("app.send_task('gone'); app.send_task('gone', queue='unread')")
    wait_for(lambda: site.jobs("--state", "quarantined"))
    assert fleet(reader)["unserved"] == ["unread"]
    assert site.ask("requeue", "--yes").json["skipped"] == {"old-worker": 1}
    assert site.ask("check", "--crit", "oldest-ready=1h").json["status"] == "CRITICAL"

    worker.terminate()
    wait_for(lambda: fleet(reader)["workers"][0]["state"] == "stopping")
    assert drained(site, "note") is False
    Path("release").touch()
    worker.wait(60)
    assert fleet(reader)["workers"] == []
    assert not site.client.keys(f"{HELD_KEY}*")
    assert site.ask_with_app("drain-status", "hold", "--quiet-for=0").code == 0
    assert drained(site, "note") is False


def test_a_killed_workers_jobs_are_stalled_whatever_the_visibility_timeout(site, monkeypatch):
    site.python(
        "for n in range(6): hold.delay(n)\n"
        "hold.apply_async([6], countdown=7200); hold.apply_async([7], countdown=50000)"
    )
    worker = site.start("--without-mingle")
    wait_for(lambda: site.client.hlen("unacked") == 6 and len(site.runs()) == 2)
    problems = site.ask("check").json["problems"]
    assert [(each["metric"], each["value"]) for each in problems] == [("will-repeat", 1)]

    os.killpg(worker.pid, signal.SIGKILL)
    monkeypatch.setattr(worker_records, "SILENCE", timedelta(seconds=1))

    wait_for(lambda: len(site.jobs("--stalled")) == 8)
    assert "stalled" in [each["metric"] for each in site.ask("check").json["problems"]]
    assert site.ask("drain-status", "hold", "--ignore=unseen").code == 1
    assert drained(site, "other") is True

    taken = site.ask("requeue", "--stalled", "--force", "--yes").json
    assert (taken["requeued"], taken["skipped"]) == (6, {"missing-body": 2})
    assert site.ask("discard", "--stalled", "--yes").json["discarded"] == 2
    assert (site.jobs("--stalled"), len(site.jobs())) == ({}, 6)


def test_a_paused_worker_may_have_been_sent_a_job(site):
    worker = site.start("--without-mingle")
    wait_for(lambda: site.client.exists(worker_records.WORKERS_KEY))
    with closing(CeleryHarness(site.url)) as producer:

        def is_swallowed():
            worker.send_signal(signal.SIGCONT)
            wait_for(lambda: site.client.info("clients")["blocked_clients"])
            worker.send_signal(signal.SIGSTOP)
            message = producer.message("note", {"key": "sent"}, queue="celery")
            producer.client.lpush("celery", json.dumps(message))
            return not site.client.exists("celery")

        wait_for(is_swallowed)

    assert drained(site, "note") is not True
    worker.send_signal(signal.SIGCONT)
    site.await_runs("sent")
    wait_for(lambda: drained(site, "note"))


def test_an_unguarded_worker_beside_a_guarded_one_is_noticed(site, reader):
    site.start("--without-mingle")
    wait_for(lambda: site.client.exists(worker_records.WORKERS_KEY, MAILBOXES) == 2)
    site.await_manifest()
    site.write("")
    bare = site.start("--without-mingle")
    wait_for(lambda: site.client.info("clients")["blocked_clients"] == 2)

    for url in (reader, site.url):
        assert "w1@test has no guard" in fleet(url)["cannot_see"][0]
    assert drained(site, "note") is None
    asked = site.ask("workers", "--ask-workers").json
    assert sorted(bool(each["release"]) for each in asked["workers"]) == [False, True]
    assert asked["cannot_see"] == []
    # The guard counts and keeps only what its own workers take.
    quiet = site.ask("drain-status", "note", "--ask-workers", "--ignore=schedules").json
    assert ["leaves no trace" in each for each in quiet["doubts"]] == [True]
    assert site.ask("check", "--ask-workers").json["metrics"]["dropped"] is None

    # Its mailbox stays behind, and only the connections show that it has gone.
    os.killpg(bare.pid, signal.SIGKILL)
    wait_for(lambda: not fleet(site.url)["cannot_see"])
    assert fleet(reader)["cannot_see"]


def test_a_silent_record_stays_for_as_long_as_it_holds_a_job(redis_url):
    with closing(CeleryHarness(redis_url)) as queue:
        idle, busy, relieved = (queue.guarded_worker(from_now(days=-2)) for _ in range(3))
        for tracker in (busy, relieved):
            queue.hold(message := queue.message("a", {}), tracker)
        claim = queue.client.hget("unacked", message["properties"]["delivery_tag"])
        queue.hold(json.loads(claim)[0], queue.holder)

        queue.holder.sweep()

        left = {each["id"] for each in fleet(redis_url)["workers"]}
        assert left == {busy.worker_id, queue.holder.worker_id}
        assert not queue.client.keys(f"*{idle.worker_id}") + queue.client.keys(
            f"*{relieved.worker_id}"
        )


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_change_reaches_jobs_that_wait_in_a_workers_memory(site, pool):
    site.python(
        "app.send_task('note', kwargs={'old': 'stranded'}, countdown=600)\n"
        "note.apply_async(kwargs={'key': 'sooner'}, countdown=40000, task_id='sooner')"
    )
    site.start("--without-mingle", f"--pool={pool}")
    wait_for(lambda: site.client.hlen("unacked") == 1 and site.jobs("--state=quarantined"))
    site.await_manifest()
    due = from_now(seconds=8)
    with closing(CeleryHarness(site.url)) as producer:
        for key in ("edited", "cancelled", "last"):
            eta = due + timedelta(seconds=key == "last")
            message = producer.message("note", {"key": key}, task_id=key, eta=eta, queue="celery")
            producer.client.lpush("celery", json.dumps(message))
    wait_for(lambda: site.client.hlen("unacked") == 4)

    assert site.ask("edit", "--id=edited", "--set-arg=key=new", "--yes").json["edited"] == 1
    assert site.ask("discard", "--id=cancelled", "--state=scheduled", "--yes").code == 0
    assert site.ask("edit", "--id=sooner", "--set-due=now", "--yes").code == 0
    fix = ("note", "--state=quarantined", "--rename-arg=old=key", "--yes")
    assert site.ask("edit", *fix).json["edited"] == 1

    site.await_runs("new", "sooner", "last")
    wait_for(lambda: len(site.jobs()) == 1 and not site.client.keys("jobctl:celery:withdrawn*"))
    assert sorted(run["key"] for run in site.runs()) == ["last", "new", "sooner"]


def test_a_paused_worker_drops_what_was_taken_back_or_delivered_again(site, monkeypatch):
    site.python(
        "for key in 'ab': hold.delay(key)\nfor key in 'cd': note.apply_async((), {'key': key}, key)"
    )
    paused = site.start("--without-mingle")
    wait_for(lambda: sum(bool(job["holder"]) for job in site.jobs().values()) == 4)
    wait_for(lambda: site.client.hlen("unacked") == 2 and len(site.runs()) == 2)
    os.killpg(paused.pid, signal.SIGSTOP)
    monkeypatch.setattr(worker_records, "SILENCE", timedelta(seconds=2))
    wait_for(lambda: len(site.jobs("--stalled")) == 4)
    wait_for(lambda: not site.client.info("clients")["blocked_clients"], what="its last pop to end")

    taken = site.ask("requeue", "--stalled", "--id=c", "--force", "--yes").json
    [tag] = site.client.zrange("unacked_index", 0, -1)
    site.client.zadd("unacked_index", {tag: 1})  # past the visibility timeout
    site.start("--without-mingle")
    site.await_runs("c", "d")
    running = site.ask("requeue", "hold", "--stalled", "--force", "--yes").json

    assert (taken["requeued"], running["skipped"]) == (1, {"missing-body": 2})
    Path("release").touch()
    os.killpg(paused.pid, signal.SIGCONT)
    wait_for(lambda: not site.jobs())
    paused.terminate()
    paused.wait(60)
    assert sorted(run["key"] for run in site.runs()) == list("abcd")


@pytest.mark.parametrize(
    ("decoder", "as_json"),
    [("", "ok"), ("register('own', str, bytes, content_type='application/json')", "unchecked")],
    ids=["json", "own-decoder"],
)
def test_workers_tell_how_they_read_a_body(site, decoder, as_json):
    site.write(f"from kombu.serialization import register\n{decoder}\n{GUARDED}")
    worker = site.start("--without-mingle", "--pool=solo")
    wait_for(lambda: b'"celery"' in b"".join(site.client.hvals(worker_records.WORKERS_KEY)))
    site.await_manifest()
    os.killpg(worker.pid, signal.SIGKILL)  # its record stays fresh for a while
    wait_for(lambda: all(each["cmd"] != "brpop" for each in site.client.client_list()))
    site.write(GUARDED)
    site.python("for s in ('json', 'pickle'): note.apply_async((), {'key': 1}, s, serializer=s)")

    jobs = site.jobs("--registry", "@workers")

    assert {key: job["verdict"] for key, job in jobs.items()} == {
        "json": as_json,
        "pickle": "undecodable",
    }


def test_a_worker_that_has_lost_its_connection_may_have_a_job_unread(site):
    worker = site.start("--without-mingle")
    wait_for(lambda: site.client.exists(worker_records.WORKERS_KEY) and drained(site, "note"))
    os.killpg(worker.pid, signal.SIGSTOP)

    for each in site.client.client_list():
        if each["cmd"] == "brpop":
            site.client.client_kill_filter(_id=each["id"])

    assert drained(site, "note") is None
