"""What RQ's store shows of its workers, and what a drain or a verdict then rests on."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
from rq import Callback, Retry, Worker
from rq.job import Dependency
from rq.serializers import JSONSerializer

from jobctl.model import State
from tests.contract.shortcuts import listed
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl
from tests.support.rq_app import deploy, runs, serving, since, work
from tests.support.servers import wait_for

GUARDED = ("--worker-class", "jobctl.guards.rq.Worker")
GUARDED_SIMPLE = ("--worker-class", "jobctl.guards.rq.SimpleWorker")
SIMPLE = ("--worker-class", "rq.SimpleWorker")
TASKS = """
import os, time

def send(to):
    record(to)

def hold():
    record("held")
    while os.path.exists("hold"):
        time.sleep(0.05)
"""
CONTRACTS = """
import jobctl, pydantic
registry = jobctl.Registry()

@registry.payload("tasks.send")
class Send(pydantic.BaseModel):
    to: str
"""
needs_the_guard = since(2, 3, "guard")


@pytest.fixture
def rq(redis_url, point_at):
    deploy(TASKS)
    Path("hold").touch()
    yield point_at(RqHarness(redis_url))
    Path("hold").unlink(missing_ok=True)


def workers(*words):
    return {each["id"]: each for each in jobctl("workers", "--json", *words).json["workers"]}


def drain(name, quiet="0", *words):
    return jobctl("drain-status", name, "--exact", "--quiet-for", quiet, *words)


def verdicts(*words):
    found = jobctl("decode", "--json", *words).json["verdicts"]
    return {verdict: number for verdict, number in found.items() if number}


def abandon(rq):
    """What RQ's upkeep does once a lease has run out."""
    rq.client.zadd("rq:wip:default", dict.fromkeys(rq.client.zrange("rq:wip:default", 0, -1), 1))
    rq.queue().started_job_registry.cleanup()


def test_workers_are_listed_from_their_own_records(rq):
    for name in ("here", "lapsed", "left"):
        worker = Worker([rq.queue()], name=name, connection=rq.connection)
        worker.register_birth()
    worker.register_death()
    rq.client.delete("rq:worker:lapsed")
    rq.add(State.READY, "a", [{}], queue="mail")

    found = jobctl("workers", "--json").json

    assert {w["id"]: (w["state"], w["queues"], w["pid"]) for w in found["workers"]} == {
        "here": ("live", ["default"], os.getpid()),
        "lapsed": ("silent", None, None),
    }
    assert found["unserved"] == ["mail"]


def test_a_job_that_is_deleted_while_it_runs_cannot_be_told(rq):
    with serving(rq.url, "busy", *SIMPLE):
        job = rq.queue().enqueue("tasks.hold")
        wait_for(runs)
        job.delete()
        assert drain("tasks.hold").code == 3
        Path("hold").unlink()
        wait_for(lambda: drain("tasks.hold").code != 3)


@pytest.mark.parametrize("index", ["registry", "queue"])
def test_a_finished_job_that_is_listed_again_will_run_again(rq, index):
    [job_id] = rq.add(State.FINISHED, "a", [{}])
    rq.add(State.READY, "b", [{}])
    assert drain("a").code == 0

    if index == "queue":
        rq.queue().push_job_id(job_id)
    else:
        rq.client.zadd("rq:scheduled:default", {job_id: time.time() + 60})

    assert drain("a").code == 1


@pytest.mark.slow
def test_a_dependent_that_has_run_despite_a_failed_parent_does_not_run_again(rq):
    parents = [rq.queue().enqueue("tasks.absent"), rq.queue().enqueue("tasks.hold")]
    rq.queue().enqueue("tasks.send", "last", depends_on=Dependency(parents, allow_failure=True))
    Path("hold").unlink()
    work(rq.url)
    assert runs() == ["held", "last"]
    assert drain("tasks.send").code == 1  # RQ's own requeue of the parent would run it

    deploy(f"{TASKS}\ndef absent(): record('back')")
    assert jobctl("requeue", "--force", "--yes").code == 0
    work(rq.url)

    assert runs() == ["back", "held", "last"]
    assert drain("tasks.send").code == 0


def test_a_database_with_only_a_stale_queue_name_cannot_tell(rq):
    assert (drain("a").code, drain("a", "0", "--ignore=unseen").code) == (3, 0)
    rq.add(State.FINISHED, "b", [{}])
    assert drain("a").code == 0


def test_the_quiet_period_is_no_longer_than_finished_jobs_last(rq):
    rq.add(State.READY, "b", [{}])
    assert (drain("a", "5m").code, drain("a", "1h").code) == (0, 3)
    rq.queue().enqueue("b", result_ttl=0)
    assert (drain("a").code, drain("a", "5m").code) == (0, 3)


def test_a_cron_scheduler_that_publishes_nothing_cannot_tell(rq):
    rq.add(State.FINISHED, "b", [{}])
    rq.client.zadd("rq:cron_schedulers", {"as-in-2.6": time.time()})
    assert (drain("a").code, drain("a", "0", "--ignore=schedules").code) == (3, 0)
    rq.client.zadd("rq:cron_schedulers", {"as-in-2.6": time.time() - 3600})
    assert drain("a").code == 0


@since(2, 12, "memory of a cron definition")
def test_a_definition_that_a_restarted_cron_lacks_is_gone(rq):
    from rq.cron import CronScheduler

    rq.add(State.FINISHED, "b", [{}])
    rq.client.zadd("rq:cron_jobs", {"a": time.time() - 60})
    assert drain("a").code == 3
    CronScheduler(rq.connection).register_birth()
    assert drain("a").code == 0


def test_a_name_is_judged_by_the_module_that_holds_it(rq):
    deploy(TASKS, "other")
    for name in ("tasks.gone", "other.send", "third.send"):
        rq.queue().enqueue(name, to="a")
    both = ("--registry", "other", "--registry", "tasks")
    assert verdicts(*both) == {"no-handler": 1, "ok": 1, "unchecked": 1}


def test_a_job_must_be_written_as_its_worker_reads(rq):
    rq.queue(serializer=JSONSerializer).enqueue("tasks.send", to="a")
    rq.queue("mail").enqueue("tasks.send", to="a")
    assert verdicts("--registry", "tasks") == {"ok": 2}
    rq.queue().enqueue("tasks.send", to="a")
    assert verdicts("--registry", "tasks") == {"ok": 1, "unchecked": 2}
    Path("jobctl.toml").write_text('[rq]\nserializer = "pickle"')
    assert verdicts("--registry", "tasks") == {"ok": 2, "undecodable": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code"), [((), 3), pytest.param(GUARDED, 0, marks=needs_the_guard)]
)
def test_a_job_that_left_no_trace_is_seen_only_by_a_guard(rq, options, code):
    rq.add(State.FINISHED, "b", [{}])
    rq.queue().enqueue("tasks.send", to="a", result_ttl=0)
    work(rq.url, *options)
    assert runs() == ["a"]
    assert (drain("tasks.send", "5m").code, drain("tasks.other", "5m").code) == (code or 1, code)


@pytest.mark.slow
def test_a_job_that_its_worker_still_runs_is_neither_requeued_nor_drained(rq):
    job = rq.queue().enqueue("tasks.hold", job_timeout=-1)
    requeue = ("requeue", "--state", "dead", "--force", "--yes", "--json")
    with serving(rq.url, "simple", *SIMPLE):
        wait_for(runs)
        assert jobctl("show", job.id, "--json").json["job"]["holder"] == "simple"
        rq.client.delete("rq:worker:simple")  # it expires with the lease
        abandon(rq)
        rq.client.delete("rq:workers")
        assert [each["reason"] for each in listed()] == ["crashed"]
        assert jobctl(*requeue).json["skipped"] == {"claimed": 1}
        assert workers()["simple"]["state"] == "silent"
        assert drain("tasks.other").code == 3
    wait_for(lambda: not rq.client.pubsub_channels())
    assert jobctl(*requeue).json["requeued"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancelled", "finished by another"])
def test_a_job_runs_for_as_long_as_its_worker_says_so(rq, how):
    job = rq.queue().enqueue("tasks.hold", retry=Retry(1), on_success=Callback("tasks.after"))
    with serving(rq.url, "first"):
        wait_for(runs)
        if how == "cancelled":
            job.cancel()
        else:
            abandon(rq)
            assert len(rq.work()) == 1
        assert listed() == []
        assert (drain("tasks.hold").code, drain("tasks.after").code) == (1, 1)
        Path("hold").unlink()
        wait_for(lambda: rq.client.hget("rq:worker:first", "state") == b"idle")


@pytest.mark.slow
@needs_the_guard
def test_a_guarded_fleet_judges_with_a_url_alone(rq):
    # The worker must not import its handlers before a job needs them.
    deploy(TASKS + "from json import dumps\nopen('importers', 'a').write(f'{os.getpid()} ')")
    deploy(CONTRACTS, "contracts")
    rq.client.execute_command("ACL SETUSER reader on >secret ~rq:* +@read -keys -memory")
    reader = ("--url", rq.url.replace("//", "//reader:secret@"))
    with serving(rq.url, "new", *GUARDED, JOBCTL_REGISTRY="contracts:registry") as process:
        wait_for(lambda: workers(*reader)["new"]["release"])
        assert str(process.pid) not in Path("importers").read_text().split()
        [worker] = workers(*reader).values()
        assert (worker["guarded"], worker["pid"]) == (True, process.pid)
        assert worker["release"]

        rq.add(State.SCHEDULED, "tasks.send", [{"to": "a"}, {"to": 1}])
        rq.add(State.SCHEDULED, "tasks.dumps", [{"obj": 1}])
        rq.add(State.SCHEDULED, "tasks.gone", [{}])
        rq.add(State.SCHEDULED, "elsewhere.send", [{}])
        rq.queue(serializer=JSONSerializer).enqueue_in(timedelta(1), "tasks.send", to="a")
        expected = {"ok": 2, "undecodable": 2, "no-handler": 1, "unchecked": 1}
        assert verdicts("--registry", "@workers", *reader) == expected
        assert jobctl("check", *reader).code == 2
        for due, skipped in (("now", {"old-worker": 1}), ("2d", {})):
            edit = jobctl("edit", "tasks.gone", "--set-due", due, "--dry-run", "--json")
            assert edit.json["skipped"] == skipped
        postponed = jobctl("edit", "tasks.gone", "--set-due", "2d", "--yes", "--json").json
        undone = jobctl("restore", postponed["run"], "--yes", "--json").json
        assert undone["skipped"] == {"old-worker": 1}

        rq.add(State.QUARANTINED, "tasks.send", [{"to": "back"}])
        rq.add(State.QUARANTINED, "tasks.gone", [{}])
        done = jobctl("requeue", "--wait", "1s", "--yes", "--json").json
        assert (done["requeued"], done["skipped"]) == (1, {"old-worker": 1})
        wait_for(runs)

        deploy("def send(to): pass", "tasks")
        rq.add(State.SCHEDULED, "tasks.hold", [{}])
        steps = jobctl("preflight", "--registry", "tasks", "--json").json["steps"]
        assert [each["exit"] for each in steps if each["step"] == "drain"] == [1]

        Worker([rq.queue()], name="bare", connection=rq.connection).register_birth()
        assert "ok" not in verdicts("--registry", "@workers")
        process.terminate()
        wait_for(lambda: not rq.client.exists("rq:jobctl:workers"), what="the record to go")
        assert list(workers()) == ["bare"]


@pytest.mark.slow
@needs_the_guard
def test_a_guard_outranks_the_lease(rq, monkeypatch):
    job = rq.queue().enqueue("tasks.hold", job_timeout=3600)
    with serving(rq.url, "simple", *GUARDED_SIMPLE) as process:
        wait_for(runs)
        leases = dict(rq.client.zrange("rq:wip:default", 0, -1, withscores=True))
        rq.client.zadd("rq:wip:default", dict.fromkeys(leases, 1))
        assert listed("--stalled") == []
        rq.client.zadd("rq:wip:default", leases)

        os.killpg(process.pid, signal.SIGSTOP)
        monkeypatch.setattr("jobctl.formats.worker_records.SILENCE", timedelta())
        assert [each["id"] for each in listed("--stalled")] == [job.id]
        assert "stalled" in jobctl("status").text
        assert drain("tasks.other").code == 3
    wait_for(lambda: not rq.client.pubsub_channels())
    assert drain("tasks.other").code == 0


@pytest.mark.slow
@needs_the_guard
def test_the_record_of_a_dead_worker_stays_while_it_holds_a_job(rq):
    from jobctl.systems.rq.guard.heartbeat import heartbeat_of

    rq.add(State.RUNNING, "a", [{}])
    for name in ("worker", "idle"):
        heartbeat = heartbeat_of(Worker([rq.queue()], name=name, connection=rq.connection), None)
        heartbeat.start()
        heartbeat.leave()
    assert rq.client.hkeys("rq:jobctl:workers") == [b"worker"]
