"""What RQ's store shows beyond its backlog: finished jobs, stuck ones and unknown keys."""

import time
from datetime import timedelta

import pytest
from rq.job import Dependency, Job
from rq.serializers import JSONSerializer

from jobctl.model import Selection
from jobctl.systems.rq import recent
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl
from tests.support.rq_app import deploy, needs_guard, work
from tests.support.stores import opened

TASKS = "def send(to): ...\ndef rare(): ...\ndef fail():\n    raise ValueError\n"
SIMPLE = ("--worker-class", "rq.SimpleWorker")


@pytest.fixture
def rq(redis_url, point_at):
    deploy(TASKS)
    return point_at(RqHarness(redis_url))


def stuck(rq):
    with opened(rq.url, system="rq") as store:
        found = {job.id: job.stuck for job in store.jobs(Selection(), details=True) if job.stuck}
        assert sum(each.stuck for each in store.counts(Selection(), timed=True)) == len(found)
        return found


def test_recent_reads_a_bounded_number_of_finished_jobs(rq, monkeypatch):
    rq.queue().enqueue("tasks.rare", job_id="rare")
    for _ in range(30):
        rq.queue().enqueue("tasks.send", to="ann", result_ttl=86400)
    work(rq.url, *SIMPLE)
    assert jobctl("show", "rare", "--json").json["job"]["state"] == "finished"
    with opened(rq.url, system="rq") as store:
        since = store.now() - timedelta(minutes=5)
        whole = store.recent(since)
        assert (len(whole.jobs), list(whole.gaps)) == (31, [])
        assert {"to": "ann"} in [job.body.kwargs for job in whole.jobs]
        assert len(store.recent(since + timedelta(hours=1)).older) == 2
        monkeypatch.setattr(recent, "MOST_READ", 10)
        part = store.recent(since)
    assert (len(part.jobs), len(part.gaps)) == (10, 1)
    assert "rare" in {job.id for job in part.jobs}


def test_a_job_is_stuck_if_its_parent_is_parked_cancelled_or_gone(rq):
    queue, later = rq.queue(), rq.queue("later")
    queue.enqueue("tasks.fail", job_id="dead")
    for name in ("waiting", "cancelled", "gone"):
        later.enqueue("tasks.rare", job_id=name)
    for name in ("dead", "waiting", "cancelled", "gone"):
        queue.enqueue("tasks.rare", job_id=f"after-{name}", depends_on=name)
    queue.enqueue("tasks.rare", job_id="after-both", depends_on=["gone", "waiting"])
    tolerant = Dependency(["dead", "waiting"], allow_failure=True)
    queue.enqueue("tasks.rare", job_id="tolerant", depends_on=tolerant)
    assert stuck(rq) == {}
    work(rq.url, *SIMPLE)
    Job.fetch("cancelled", rq.client).cancel()
    later.remove("gone")
    rq.client.delete("rq:job:gone")
    found = stuck(rq)
    assert found.keys() == {"after-dead", "after-cancelled", "after-gone"}
    assert found["after-dead"] == "It waits for the job dead, which is parked."
    shown = jobctl("show", "after-dead", "--json").json["job"]
    assert shown["parents"] == [{"id": "dead", "wire_name": "tasks.fail", "state": "dead"}]
    children = jobctl("show", "dead", "--json").json["job"]["children"]
    assert [each["id"] for each in children] == ["after-dead", "tolerant"]
    work(rq.url, *SIMPLE, "later", "default")
    assert {job["id"] for job in jobctl("list", "--state", "blocked", "--json").json["jobs"]} == {
        *found
    }


def test_a_queued_job_that_no_list_holds_is_stuck(rq):
    ids = [rq.queue().enqueue("tasks.rare").id for _ in range(6)]
    rq.client.lpop("rq:queue:default")
    rq.client.lmove("rq:queue:default", "rq:queue:default:intermediate")
    assert [*stuck(rq)] == ids[:1]
    assert jobctl("check").code == 1


@needs_guard
def test_no_key_of_rq_or_its_guard_is_unknown(rq):
    first = rq.queue().enqueue("tasks.fail")
    rq.queue().enqueue("tasks.rare", depends_on=first)
    rq.queue().enqueue("tasks.rare")
    rq.queue().enqueue_in(timedelta(hours=1), "tasks.rare")
    work(rq.url, "--worker-class", "jobctl.guards.rq.SimpleWorker")
    rq.client.rpush("rq:outbox", "tasks.send")
    with opened(rq.url, system="rq") as store:
        assert list(store.unknown_keys()) == [b"rq:outbox"]


def test_a_scheduler_that_cannot_be_read_is_a_doubt_in_decode(rq):
    rq.queue().enqueue("tasks.rare")
    decode = ("decode", "--registry", "tasks")
    assert jobctl(*decode).code == 0
    rq.client.zadd("rq:cron_schedulers", {"old": time.time()})
    rq.client.hset("rq:cron_scheduler:old", "pid", 1)
    assert jobctl(*decode).code == 3


def test_a_failure_to_deserialize_puts_that_encoding_in_doubt(rq):
    queue = rq.queue(serializer=JSONSerializer)
    queue.enqueue("tasks.rare", job_id="failed")
    work(rq.url)
    queue.enqueue("tasks.rare")
    rq.queue("other", serializer=JSONSerializer).enqueue("tasks.rare")
    decode = jobctl("decode", "--registry", "tasks", "--json")
    verdicts = decode.json["verdicts"]
    assert (decode.code, verdicts["unchecked"], verdicts["ok"]) == (3, 2, 1)
    requeue = ("requeue", "--id", "failed", "--registry", "tasks", "--yes")
    assert "[rq] serializer" in jobctl(*requeue).text
    assert Job.fetch("failed", rq.client, JSONSerializer).is_failed
