"""Deploys that strand jobs, with Headgate's real producer and worker."""

# Fixtures are imported by name.
# ruff: noqa: F811

from collections import Counter

import pytest
import redis

from tests.connections.test_redis import cluster  # noqa: F401
from tests.contract.shortcuts import counts, ids, listed
from tests.harnesses.headgate import OnRedis
from tests.support.command import jobctl
from tests.support.headgate import decoder
from tests.support.headgate_fixtures import after, open_queue, queue  # noqa: F401
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
WELCOME = "email:welcome"


def work_off(queue, *flags):
    """The jobs that a worker runs, until none is ready or running."""
    with queue.native.worker(*flags) as ran:
        wait_for(lambda: not counts("--state", "ready,running"), what="the worker")
    return ran


def requeue(*words):
    return jobctl("requeue", "--yes", "--json", "--registry", decoder(), *words)


def lose_and_restore_an_upcaster(queue):
    old = [{"address": f"old{n}@example.com"} for n in range(6)]
    first = queue.enqueue(WELCOME, old[:4], version=1, retention_ms=0)
    first += queue.enqueue(
        WELCOME, old[4:5], version=1, queue="mail", partition_key="shop:1", unique_key="k"
    )
    first += queue.enqueue(WELCOME, old[5:], version=0, tags=["promo"])
    later = queue.enqueue(WELCOME, [{"email": f"b{n}@example.com"} for n in range(3)], version=2)
    later += queue.enqueue(WELCOME, [{"email": "c@example.com", "locale": "fr"}], version=3)
    predicted = {job["id"]: job["verdict"] for job in listed("--registry", decoder("--without-v1"))}
    report = jobctl("decode", "--json", "--registry", decoder("--without-v1"))
    assert (report.code, +Counter(report.json["verdicts"])) == (1, {"ok": 4, "undecodable": 6})

    ran = [job["id"] for job in work_off(queue, "--without-v1")]

    parked = jobctl("quarantine", "list", "--json").json
    stranded = [job["id"] for job in parked["jobs"]]
    assert (sorted(stranded), sorted(ran)) == (sorted(first), sorted(later))
    assert predicted == dict.fromkeys(ran, "ok") | dict.fromkeys(stranded, "undecodable")
    [group] = parked["groups"]
    assert (group["reason"], group["count"]) == ("undecodable", 6)
    assert "no upcast path" in group["error"]
    drain = ("drain-status", WELCOME, "--quiet-for", "0", "--version")
    assert (jobctl(*drain, "1").code, jobctl(*drain, "2").code) == (1, 0)
    too_soon = jobctl("requeue", "--yes", "--json", "--registry", decoder("--without-v1"))
    assert (too_soon.code, too_soon.json["skipped"]) == (1, {"undecodable": 6})

    natively = after(queue, lambda: queue.native.one_at_a_time("retry", first))
    assert after(queue, requeue) == natively != after(queue, lambda: None)

    assert requeue().json["requeued"] == 6
    queue.verify()
    ran = work_off(queue)
    assert sorted((job["id"], job["task"]["email"]) for job in ran) == sorted(
        (job_id, payload["address"]) for job_id, payload in zip(first, old, strict=True)
    )
    assert jobctl(*drain, "1").code == 0
    queue.verify()


def test_a_worker_without_the_first_upcaster(queue):
    lose_and_restore_an_upcaster(queue)


def test_the_same_on_a_redis_cluster(cluster, monkeypatch, point_at):
    owner, other = cluster if redis.crc.key_slot(b"{fleet}") < 8192 else reversed(cluster)
    harness = point_at(OnRedis(owner.url(), "headgate:{fleet}"))
    monkeypatch.setenv("JOBCTL_URL", other.url())

    lose_and_restore_an_upcaster(harness)


def test_a_job_that_crashes_its_worker_is_released_with_its_twins(queue):
    poison = [{"email": "poison@example.com", "locale": "en"}]
    [killer] = queue.enqueue(WELCOME, poison, version=3)
    twins = queue.enqueue(WELCOME, poison * 2, version=3, scheduled_at_ms=4_000_000_000_000)
    with queue.native.start("work", "--crash") as worker:
        assert worker.wait() == 70
    with queue.native.worker() as ran:
        wait_for(lambda: len(ids("--state", "dead")) == 3, what="the sweep")
    [other] = queue.add_crashed(WELCOME, [{"email": "other@example.com"}], version=2)

    assert not ran
    assert {(job["reason"], job["native_state"]) for job in listed()} == {
        ("crashed", "quarantined")
    }
    assert jobctl("quarantine", "list", "--json").json["total"] == 0
    plan = jobctl("requeue", "--id", killer, "--dry-run", "--registry", decoder())
    assert all(job_id in plan.text for job_id in (killer, *twins))
    fingerprint = queue.field(killer, "fingerprint")
    natively = after(queue, lambda: queue.native.one_at_a_time("release", [fingerprint]))
    assert after(queue, lambda: requeue("--id", killer)) == natively

    assert requeue("--id", killer).json["requeued"] == 3
    queue.verify()
    assert sorted(job["id"] for job in work_off(queue)) == sorted([killer, *twins])
    assert ids() == [other]


def test_unknown_kinds_and_encrypted_payloads(queue):
    [unknown] = queue.enqueue("email:goodbye", [{}])
    queue.enqueue("headgate:workflow-timer", [{}])
    secret = queue.enqueue("card:charge", [{"card": "4242"}], version=1, encrypted=True)
    broken = queue.enqueue("card:charge", [{"pan": "4242"}], version=1, encrypted=True)

    assert work_off(queue, "--without-key") == []

    assert ids("--state", "quarantined") == sorted(secret + broken)
    assert counts("email:goodbye") == {("email:goodbye", 1, "scheduled"): 1}
    report = jobctl("decode", "--json", "--registry", decoder())
    assert report.code == 1
    assert {each["verdict"]: each["sample_ids"] for each in report.json["findings"]} == {
        "no-handler": [unknown],
        "undecodable": broken,
    }
    result = requeue()
    assert (result.json["requeued"], result.json["skipped"]) == (1, {"undecodable": 1})
    assert work_off(queue) == [{"id": secret[0], "task": {"card": "4242"}}]
