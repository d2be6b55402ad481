"""The repairs that are particular to RQ. The contract suite covers what every system shares."""

import os
import signal
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import pytest
from redis import WatchError
from rq.job import Callback, Job
from rq.serializers import JSONSerializer

from jobctl.model import DISCARD, Selection, SkipReason, State
from tests.connections.test_redis import TO_REPAIR
from tests.contract.shortcuts import listed
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl
from tests.support.redis_keys import without_receipts
from tests.support.rq_app import deploy, runs, serving, since, work
from tests.support.servers import wait_for
from tests.support.stores import opened

TASKS = """
import os, time

def send(*args, **kwargs):
    record(*args, *sorted(kwargs.items()))

def hold():
    record("held")
    while os.path.exists("hold"):
        time.sleep(0.05)
"""
CONTRACTS = """
import jobctl, pydantic
registry = jobctl.Registry()

@registry.payload("tasks.send", version=2)
class Send(pydantic.BaseModel):
    to: str

@registry.upcaster("tasks.send", 1)
def _(old):
    return {"to": old["address"]}
"""


@pytest.fixture
def rq(redis_url, point_at, monkeypatch):
    """jobctl has only the documented privileges."""
    deploy(TASKS)
    harness = point_at(RqHarness(redis_url))
    harness.client.execute_command(f"ACL SETUSER repairer reset on >secret {TO_REPAIR}")
    monkeypatch.setenv("JOBCTL_URL", redis_url.replace("//", "//repairer:secret@"))
    return harness


def change(*words):
    result = jobctl(*words, "--yes", "--json")
    assert result.code in (0, 1), result.text
    return result.json


def edit(*words):
    return change("edit", *words, "--force")


def states():
    return {job["id"]: job["state"] for job in listed()}


@pytest.mark.slow
def test_an_edited_pickle_reaches_the_worker_with_every_other_value(rq):
    kept = (Decimal("1.10"), date(2026, 1, 2), datetime.now(UTC), UUID(int=7), b"\xff", 10**40)
    job = rq.queue().enqueue("old.send", kept, 1, to="a", meta={"progress": Decimal("0.50")})
    before = rq.snapshot()
    words = ("old.send", "--set-name", "tasks.send", "--rename-arg", "to=at", "--set-arg", "1=2.5")

    change("restore", edit(*words)["archive"])
    assert rq.snapshot() == before
    edit(*words)

    job = Job.fetch(job.id, rq.connection)
    assert (job.description, job.meta) == (job.get_call_string(), {"progress": Decimal("0.50")})
    work(rq.url)
    assert runs() == [f"{kept} 2.5 ('at', 'a')"]


def test_each_job_keeps_its_encoding_and_a_description_of_its_own(rq):
    job = rq.queue(serializer=JSONSerializer).enqueue("a", to=1, description="Invoice")
    rq.queue().enqueue("a", to=1, share=Fraction(1, 3), job_id="instance")

    assert edit("a", "--set-arg", "to=2")["skipped"] == {"unsupported": 1}
    assert edit("a", "--set-queue", "other")["edited"] == 2

    job = Job.fetch(job.id, rq.connection, JSONSerializer)
    assert (job.kwargs, job.description, job.origin) == ({"to": 2}, "Invoice", "other")
    rq.verify()


def test_an_upcast_keeps_what_the_application_has_since_put_in_meta(rq):
    deploy(CONTRACTS, "contracts")
    job = rq.queue().enqueue("tasks.send", address="a")
    done = change("edit", "tasks.send", "--upcast", "--registry", "contracts:registry")
    job = Job.fetch(job.id, rq.connection)
    assert (job.kwargs, job.meta) == ({"to": "a"}, {"payload_version": 2})
    job.meta["note"] = "later"
    job.save_meta()

    assert change("restore", done["archive"])["restored"] == 1
    assert Job.fetch(job.id, rq.connection).meta == {"note": "later"}


def test_a_job_that_a_worker_has_only_popped_is_left(rq):
    rq.add(State.READY, "a", [{"n": 1}])
    rq.client.lpop("rq:queue:default")
    before = rq.snapshot()
    assert edit("a", "--set-arg", "n=2")["skipped"] == {"claimed": 1}
    assert change("discard", "--state", "ready")["skipped"] == {"claimed": 1}
    assert without_receipts(rq.snapshot()) == before


def test_a_job_that_was_edited_after_the_plan_is_left(rq):
    ids = [rq.add(state, "a", [{"n": 1}])[0] for state in (State.READY, State.DEAD)]
    with opened(rq.url, system="rq") as store:
        jobs = list(store.jobs(Selection(), details=True))
        edit("a", "--set-arg", "n=2")
        assert store.apply(jobs, DISCARD) == dict.fromkeys(ids, SkipReason.CHANGED)


def test_a_job_that_a_scheduler_may_be_moving_is_left(rq):
    rq.queue().enqueue_in(timedelta(seconds=-1), "a", n=1)
    foreign = rq.queue().enqueue("a", n=1, meta={"interval": 60})
    rq.client.zadd("rq:scheduler:scheduled_jobs", {foreign.id: time.time() + 60})
    rq.client.set("rq:scheduler-lock:default", 1)
    assert edit("a", "--set-arg", "n=2")["skipped"] == {"claimed": 1, "unsupported": 1}
    rq.client.delete("rq:scheduler-lock:default")
    assert edit("a", "--set-arg", "n=2")["edited"] == 1


def test_a_later_due_time_outlasts_the_ttl(rq):
    job = rq.queue().enqueue("a", ttl=60)
    edit("a", "--set-due", "1h")
    assert rq.client.ttl(job.key) == -1
    edit("a", "--set-due", "now")
    assert 0 < rq.client.ttl(job.key) <= 60


def test_a_plan_says_when_no_scheduler_would_bring_a_job_back(rq):
    rq.queue().enqueue("a")
    assert "No scheduler serves" in str(edit("a", "--set-due", "1h")["notes"])
    rq.client.set("rq:scheduler-lock:default", 1)
    assert "No scheduler serves" not in str(edit("a", "--set-due", "2h")["notes"])


def test_an_id_whose_job_is_gone_can_be_cancelled(rq):
    rq.client.rpush("rq:queue:default", "was-queued")
    rq.client.zadd("rq:scheduled:default", {"was-scheduled": 1})
    assert change("discard", "--state", "ready,scheduled")["discarded"] == 2
    assert listed() == []


@pytest.mark.slow
def test_dependencies_stay_consistent(rq):
    parent = rq.queue().enqueue("tasks.send", "parent", job_id="parent")
    for name in ("edited", "early", "late"):
        rq.queue().enqueue("tasks.send", name, job_id=name, depends_on=parent)

    assert change("discard", "--state", "ready")["skipped"] == {"unsupported": 1}
    with rq.connection.pipeline() as ending:
        ending.watch(parent.dependents_key)
        moved = edit("--id", "edited", "--set-arg", "0=new", "--set-queue", "other")
        ending.multi()
        ending.ping()
        with pytest.raises(WatchError):
            ending.execute()
    early, late = (change("discard", "--id", i, "--state", "blocked") for i in ("early", "late"))
    change("restore", early["archive"])
    rq.verify()
    work(rq.url, "default")
    assert (runs(), states()) == (["early", "parent"], {"edited": "ready"})

    change("restore", late["archive"])
    assert change("restore", moved["archive"])["skipped"] == {"changed": 1}
    rq.verify()
    work(rq.url, "default", "other")
    assert runs() == ["early", "late", "new", "parent"]


@since(2, 0, "groups")
def test_a_cancelled_job_leaves_its_group_and_frees_its_id(rq):
    from rq.group import Group

    group = Group.create(rq.connection)
    [job] = group.enqueue_many(rq.queue(), [rq.queue().prepare_data("a")])
    before = rq.snapshot()
    archive = change("discard", "--state", "ready")["archive"]
    assert not rq.client.exists(group.key, job.key)

    twin = rq.queue().enqueue("b", job_id=job.id)
    assert change("restore", archive)["skipped"] == {"already-present": 1}
    twin.delete()
    change("restore", archive)
    assert without_receipts(rq.snapshot()) == before


@pytest.mark.slow
@since(3, 0, "rate limits")
def test_a_rate_limit_passes_its_slot_on(rq):
    from rq.rate_limit import RateLimit

    for name in "abcd":
        rq.queue().enqueue("tasks.send", name, job_id=name, rate_limit=RateLimit("api", 1))

    archive = change("discard", "--id", "a", "--id", "c", "--state", "ready,blocked")["archive"]
    assert states() == {"b": "ready", "d": "blocked"}
    edit("--id", "b", "--set-due", "1h")
    assert states() == {"b": "scheduled", "d": "ready"}
    edit("--id", "b", "--set-due", "now")
    edit("--id", "b", "--set-arg", "0=e", "--set-queue", "other")
    change("restore", archive)
    assert states() == {"a": "blocked", "b": "blocked", "c": "blocked", "d": "ready"}
    work(rq.url, "default", "other")
    assert runs() == list("acde")


@pytest.mark.slow
@since(2, 3, "repeats")
def test_a_repeating_job_goes_on_in_its_new_form(rq):
    from rq import Repeat

    job = rq.queue().enqueue("tasks.send", "old", repeat=Repeat(times=3, interval=3600))
    work(rq.url)
    edit("tasks.send", "--set-arg", "0=new", "--set-due", "now")
    work(rq.url)
    assert (runs(), states()) == (["new", "old"], {job.id: "scheduled"})

    assert "ends its repeats" in jobctl("discard", "--state", "scheduled", "--dry-run").text
    archive = change("discard", "--state", "scheduled")["archive"]
    assert not rq.client.exists("rq:scheduled:default", "rq:finished:default")
    change("restore", archive)
    assert states() == {job.id: "scheduled"}


@pytest.mark.slow
def test_a_job_is_taken_back_once_its_worker_has_gone(rq):
    Path("hold").touch()
    job = rq.queue().enqueue("tasks.hold")
    with serving(rq.url, "simple", "--worker-class", "rq.SimpleWorker"):
        wait_for(runs)
        [run] = rq.client.zrange("rq:wip:default", 0, -1)
        rq.client.zadd("rq:wip:default", {run: 1})
        assert change("requeue", "--stalled", "--force")["skipped"] == {"claimed": 1}
    wait_for(lambda: not rq.client.pubsub_channels())
    assert "cannot shut a worker out" in jobctl("discard", "--stalled", "--dry-run").text

    change("restore", change("discard", "--stalled")["archive"])

    assert (states(), rq.client.keys("rq:execution*")) == ({job.id: "ready"}, [])
    rq.verify()
    Path("hold").unlink()
    work(rq.url)
    assert (runs(), states()) == (["held"] * 2, {})


@pytest.mark.slow
@since(2, 3, "guard")
def test_a_guarded_worker_that_wakes_after_the_plan_keeps_its_job(rq, monkeypatch):
    Path("hold").touch()
    rq.queue().enqueue("tasks.hold")
    with serving(rq.url, "paused", "--worker-class", "jobctl.guards.rq.SimpleWorker") as process:
        wait_for(runs)

        def wake(*_):
            monkeypatch.setattr("jobctl.formats.worker_records.SILENCE", timedelta(seconds=30))
            os.killpg(process.pid, signal.SIGCONT)
            return True

        os.killpg(process.pid, signal.SIGSTOP)
        monkeypatch.setattr("jobctl.formats.worker_records.SILENCE", timedelta())
        plan = jobctl("requeue", "--stalled", "--force", "--dry-run").text
        assert "paused is still connected" in plan
        monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", wake)
        assert change("requeue", "--stalled", "--force")["skipped"] == {"claimed": 1}


@pytest.mark.slow
def test_a_job_that_has_done_its_work_is_not_requeued_without_force(rq):
    job = rq.queue().enqueue("tasks.send", to="a", on_success=Callback("tasks.fail"))
    deploy(f"{TASKS}\ndef fail(*_): raise KeyError")
    work(rq.url)
    words = ("requeue", "--state=dead", "--registry=tasks")

    assert change(*words)["skipped"] == {"unsafe": 1}

    assert states()[job.id] == "dead"
    assert change(*words, "--force")["requeued"] == 1


def test_jobs_in_the_middle_of_a_long_queue_leave_the_others_in_order(rq, monkeypatch):
    monkeypatch.setattr("jobctl.backends.redis.list_removal._PAGE", 700)
    rq.seed(State.READY, "other", {}, 900)
    for _ in range(3):
        rq.seed(State.READY, "moved", {}, 200)
        rq.seed(State.READY, "other", {}, 300)
    order, moved = rq.queue().job_ids, {job["id"] for job in listed("moved", "--limit", "600")}

    assert edit("moved", "--set-name", "renamed")["edited"] == 600
    assert rq.queue().job_ids == order
    assert edit("renamed", "--set-queue", "aside")["edited"] == 600
    assert rq.queue().job_ids == [each for each in order if each not in moved]
    assert set(rq.queue("aside").job_ids) == moved
