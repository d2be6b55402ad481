"""BullMQ's older releases, its limit on starts, and rules that delete other jobs."""

import time
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, ids, listed
from tests.harnesses.base import from_now
from tests.harnesses.bullmq import BullMQ
from tests.support.command import jobctl
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
both_releases = pytest.mark.parametrize("queue", [5, 6], indirect=True)
FAILING = """
const fs = require("node:fs");
exports.processor = async () => {
  fs.appendFileSync(`${__dirname}/runs`, "x");
  throw new Error("boom");
};
"""


@pytest.fixture
def queue(request, redis_url, point_at):
    return point_at(BullMQ(redis_url, release=getattr(request, "param", 6)))


def change(*words):
    return jobctl(*words, "--force", "--yes", "--json")


def runs_until_dead(harness, queue="default", **options):
    """Run a real worker whose processor always fails, and return how often that was called."""
    Path("failing.js").write_text(FAILING)
    Path("runs").write_text("")
    with harness.worker(queue=queue, module=str(Path("failing.js").absolute()), **options):
        wait_for(lambda: harness.client.zcard(harness.key(f"{queue}:failed")))
    return len(Path("runs").read_text())


@pytest.mark.parametrize("queue", [4], indirect=True)
@pytest.mark.parametrize("states_its_release", [True, False])
def test_release_4_is_read_and_not_changed(queue, states_its_release):
    queue.enqueue("mail", [{}], attempts=3)
    assert runs_until_dead(queue) == 3
    queue.client.delete(queue.key("default:stalled-check"))  # it has an expiry
    if not states_its_release:  # as with most of release 4
        queue.client.hdel(queue.key("default:meta"), "version")
    before = queue.snapshot()

    for words in (["requeue", "--reset-attempts"], ["discard"], ["edit", "--set-name=b"]):
        refused = change(*words, "mail", "--state=dead")
        assert (refused.code, "BullMQ 4" in refused.err) == (3, True)

    assert counts() == {("mail", 1, "dead"): 1}
    assert queue.snapshot() == before


def test_a_queue_of_release_4_holds_up_no_other_and_is_changed_once_upgraded(queue):
    with closing(BullMQ(queue.url, release=4)) as old:
        old.enqueue("mail", [{}], queue="legacy", attempts=3)
        runs_until_dead(old, "legacy")
    queue.client.hset(queue.key("default:meta"), "version", "bullmq:6.9.0")
    queue.add(State.DEAD, "mail", [{}])

    done = change("requeue", "--state=dead").json
    assert (done["requeued"], done["skipped"]) == (1, {"unsupported": 1})
    assert "BullMQ 4" in done["skips"][0]["detail"]

    with closing(BullMQ(queue.url, release=5)) as upgraded:
        upgraded.native("open", queue="legacy")
        assert change("requeue", "--state=dead", "--reset-attempts").code == 0
        assert runs_until_dead(upgraded, "legacy") == 3


@both_releases
def test_a_requeued_job_runs_under_a_limit_on_starts(queue):
    queue.enqueue("mail", [{}])
    assert runs_until_dead(queue, maxStartedAttempts=1) == 1

    assert change("requeue", "--state=dead").code == 0

    assert runs_until_dead(queue, maxStartedAttempts=1) == 1


@both_releases
def test_a_job_that_is_taken_back_runs_under_a_limit_on_starts(queue):
    queue.add_stalled("mail", [{}])

    assert change("requeue", "--stalled").code == 0

    assert runs_until_dead(queue, maxStartedAttempts=1) == 1


def kept_for(job_id):
    [job] = listed("--id", job_id)
    if job["expires_at"] is None:
        return None
    return datetime.fromisoformat(job["expires_at"]) - datetime.fromisoformat(job["failed_at"])


def expiring():
    problems = jobctl("check", "--json").json["problems"]
    return sum(each["value"] for each in problems if each["metric"] == "expiring")


@both_releases
def test_a_failed_job_expires_by_the_shortest_rule_in_its_queue(queue):
    [parked] = queue.add(State.QUARANTINED, "mail", [{}])
    [elsewhere] = queue.add(State.QUARANTINED, "mail", [{}], queue="other")
    queue.enqueue("self-deleting", [{}], removeOnFail=True)
    assert (kept_for(parked), expiring()) == (None, 0)

    [patient] = queue.add(State.DEAD, "report", [{}], removeOnFail={"age": 30 * 86400})
    assert (kept_for(parked), expiring()) == (timedelta(days=30), 0)

    [brief] = queue.enqueue("ping", [{}], removeOnFail={"age": 1})
    assert [kept_for(each) for each in (parked, patient)] == [timedelta(seconds=1)] * 2
    assert (kept_for(elsewhere), expiring()) == (None, 2)

    time.sleep(1.1)  # the rule's own age
    queue.take("fail", [brief], error="boom")
    assert ids("--state=quarantined,dead") == sorted([brief, elsewhere])


def test_a_rule_by_count_expires_the_jobs_that_the_next_failure_deletes(queue):
    failed = []
    for _ in range(3):
        failed += queue.add(State.DEAD, "mail", [{}])
        time.sleep(0.005)  # so that each has its own time of failure
    [limited] = queue.enqueue("ping", [{}], removeOnFail=2)

    doomed = {job["id"]: job["expires_at"] for job in listed("--state=dead") if job["expires_at"]}

    assert sorted(doomed) == failed[:2]
    assert all(datetime.fromisoformat(at) < from_now(hours=1) for at in doomed.values())
    queue.take("fail", [limited], error="boom")
    assert ids("--state=dead") == [failed[2], limited]


def test_the_workers_rule_holds_for_a_job_with_a_longer_one(queue):
    Path("jobctl.toml").write_text('[bullmq]\nretention = "1d"\n')
    [job_id] = queue.add(State.DEAD, "mail", [{}], removeOnFail={"age": 30 * 86400})

    assert kept_for(job_id) == timedelta(days=1)


def test_check_sees_a_rule_in_the_middle_of_a_long_queue(queue):
    queue.add(State.QUARANTINED, "mail", [{}])
    queue.seed(State.READY, "other", {}, 400)
    queue.enqueue("ping", [{}], removeOnFail={"age": 60})
    queue.seed(State.READY, "other", {}, 400)

    assert expiring() == 1
