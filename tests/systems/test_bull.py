"""Bull 4, alone and beside BullMQ, with its real producer and worker."""

import shlex
from contextlib import closing

import pytest
import redis

from tests.contract.shortcuts import counts, listed
from tests.harnesses.bullmq import HOUR_MS, Bull, BullMQ
from tests.support.bullmq import node
from tests.support.command import jobctl
from tests.support.redis_keys import snapshot
from tests.support.servers import ROOT, wait_for

pytestmark = pytest.mark.slow
LEAP_DAY = "0 0 29 2 *"


@pytest.fixture
def bull(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(Bull(redis_url)) as harness:
        yield harness


def decoder():
    return "--registry=exec:" + shlex.join([node(), str(ROOT / "examples/node/decode.js")])


def drain(*words):
    return jobctl("drain-status", *words, "--json")


@pytest.mark.parametrize("prefix", ["bull", "shop:{jobs}"])
def test_every_state_is_read_and_nothing_is_changed(redis_url, monkeypatch, prefix):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(Bull(redis_url, prefix)) as bull:
        bull.enqueue("mail", {})
        bull.enqueue("mail", {"fail": "boom"})
        bull.enqueue("mail", {"fail": "boom"}, attempts=3, backoff=HOUR_MS)
        bull.enqueue("removed", {})
        running = bull.enqueue("mail", {"hang": True})
        bull.enqueue("mail", {"_v": 2}, delay=HOUR_MS)
        with bull.worker("mail"):
            wait_for(lambda: bull.client.exists(f"{prefix}:{running}:lock"))
            bull.enqueue("mail", {}, priority=3, jobId="own-id")
            [worker] = wait_for(lambda: jobctl("workers", "--json").json["workers"])
        bull.client.delete(bull.base + "stalled-check")  # it has an expiry
        before = snapshot(bull.client)

        assert worker["queues"] == ["legacy"]
        assert counts() == {
            ("mail", 1, "dead"): 1,
            ("mail", 1, "retrying"): 1,
            ("mail", 1, "running"): 1,
            ("mail", 1, "ready"): 1,
            ("mail", 2, "scheduled"): 1,
            ("removed", 1, "quarantined"): 1,
        }
        assert counts("--state=finished") == {("mail", 1, "finished"): 1}
        assert [(j["attempts"], j["reason"]) for j in listed("--state=dead")] == [(1, "exhausted")]
        assert "unknown keys" not in jobctl("doctor").out
        refused = jobctl("requeue", "--state=dead", "--force", "--yes")
        assert (refused.code, "Bull" in refused.err) == (3, True)
        assert snapshot(bull.client).keys() == before.keys()


def test_jobs_and_a_cron_job_beside_bullmq_are_not_drained(bull, redis_url):
    with closing(BullMQ(redis_url)) as new:
        new.enqueue("send-email", [{"to": "a"}])
        bull.enqueue("resize", {})
        bull.enqueue("report", {}, repeat={"cron": LEAP_DAY})

        assert counts() == {
            ("send-email", 1, "ready"): 1,
            ("resize", 1, "ready"): 1,
            ("report", 1, "scheduled"): 1,
        }
        assert drain("resize", "--quiet-for=0").code == 1
        assert drain("report", "--quiet-for=0", "--ignore=scheduled").code == 1
        assert drain("other").code == 0
        assert jobctl("check", decoder()).code == 2

        done = jobctl("discard", "--state=ready", "--force", "--yes", "--json").json
        assert (done["discarded"], done["skipped"]) == (1, {"unsupported": 1})


@pytest.mark.parametrize("name", ["de", "mail:de"])
def test_a_queue_of_any_name_is_found(redis_url, monkeypatch, name):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(Bull(redis_url, queue=name)) as bull:
        bull.enqueue("mail", {}, debounce={"id": "id"})

        assert [job["id"] for job in listed()] == [f"{name}:1"]
        assert drain("other").code == 0


def test_a_paused_queue_is_read_and_said_to_be_paused(bull):
    bull.enqueue("mail", {})
    bull.on_queue("pause")

    assert counts() == {("mail", 1, "ready"): 1}
    assert "paused" in jobctl("doctor").out


def test_deleted_jobs_hide_the_quiet_period_until_the_queue_is_seen_to_stand_still(bull):
    bull.enqueue("mail", {}, removeOnComplete=True)
    with bull.worker("mail"):
        wait_for(lambda: not bull.client.exists(bull.base + "1"))

        assert drain("mail").code == 3
        assert drain("mail", "--quiet-for=1s", "--wait=60s").code == 0


def test_jobs_that_were_deleted_long_ago_hide_nothing(bull):
    bull.enqueue("mail", {}, removeOnComplete=True)
    bull.enqueue("resize", {}, timestamp=1_000_000_000_000)
    bull.enqueue("resize", {}, jobId="own-id")
    with bull.worker("mail", "resize"):
        wait_for(lambda: bull.size("completed") == 2)
        assert drain("mail").code == 0

        bull.enqueue("mail", {}, removeOnComplete=True)
        wait_for(lambda: not bull.client.exists(bull.base + "4"))
        assert drain("mail").code == 3


@pytest.mark.parametrize("name", ["mail", "mail:daily"])
def test_a_repeatable_job_is_spent_once_its_last_run_has_ended(bull, name):
    bull.enqueue(name, {}, repeat={"every": 50, "limit": 2})
    assert drain(name, "--quiet-for=0", "--ignore=scheduled").code == 1

    with bull.worker(name):
        wait_for(lambda: bull.size("completed") == 2)

    assert bull.size("repeat") == 1
    assert drain(name, "--quiet-for=0").code == 0


def test_another_programs_counter_is_no_queue(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        client.incr("shop:orders:id")
        client.rpush("shop:orders:wait", "1")

    assert jobctl("status", "--url", redis_url).code == 3
    assert jobctl("status", "--url", redis_url, "--namespace=shop").code == 3


def test_a_worker_that_never_had_a_job_is_found(bull):
    with bull.worker("mail"):
        wait_for(lambda: jobctl("status").code == 0, what="the queue to be found")

        assert jobctl("status", "--namespace", "bull", "--json").json["counts"] == []
        [worker] = wait_for(lambda: jobctl("workers", "--json").json["workers"])
        assert worker["queues"] == ["legacy"]
