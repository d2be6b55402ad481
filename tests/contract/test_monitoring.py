from pathlib import Path

import redis

from jobctl.model import State
from tests.contract.shortcuts import emails, needs
from tests.harnesses.base import from_now
from tests.support.command import jobctl


def problems(*words):
    result = jobctl("check", "--json", *words)
    return result.code, [each["metric"] for each in result.json["problems"]]


def test_a_healthy_queue_is_ok_and_quiet(queue, registry):
    for state in queue.states & {State.READY, State.SCHEDULED, State.RUNNING}:
        queue.add(state, "send-email", emails(1))

    result = jobctl("check", "--quiet")

    assert (result.code, result.text) == (0, "")


def test_a_stranded_job_is_never_ok(queue, registry):
    queue.add(queue.stranded, "send-email", emails(1))

    quarantined = queue.stranded is State.QUARANTINED
    found = problems("--warn", "expiring=off")  # some keep a parked job for only a day
    assert found == ((2, ["quarantined"]) if quarantined else (1, ["recently-failed"]))


def test_a_job_that_will_not_decode_is_critical(queue, registry):
    queue.add(queue.waiting, "removed", [{}])
    queue.add(State.READY, "send-email", [{"to": "a", "title": "b"}])

    assert problems() == (2, ["will-fail", "lossy"])


@needs("expiry")
def test_a_parked_job_about_to_be_purged_is_a_warning(queue, registry):
    queue.add_expiring("send-email", 3600)

    off = ("--crit", "quarantined=off", "--warn", "recently-failed=off")
    assert problems(*off) == (1, ["expiring"])


def test_a_job_that_has_waited_for_an_hour_is_a_warning(queue, registry):
    queue.add(State.READY, "send-email", emails(1), due_at=from_now(hours=-2))

    no_worker = ("--warn", "unserved=off")
    assert problems(*no_worker) == (1, ["oldest-ready"])
    assert problems(*no_worker, "--warn", "oldest-ready=3h") == (0, [])


def test_doctor_reports_the_system_and_privileges(queue, registry):
    queue.add(queue.stranded, "send-email", emails(1))

    result = jobctl("doctor", "--json")

    findings = result.json["findings"]
    assert result.code == 0, findings
    assert {each["topic"] for each in findings} >= {"connection", "system", "privileges"}


def test_what_cannot_be_measured_is_never_shown_as_zero(queue):
    queue.add(State.READY, "send-email", emails(1))

    metrics = jobctl("check", "--json", "--prometheus", "jobs.prom").json["metrics"]
    line = jobctl("check").out.splitlines()[0]

    unknown = [name for name, value in metrics.items() if value is None]
    assert "lossy" in unknown
    for name in unknown:
        assert f" {name}=U;" in line
        assert f"\njobctl_{name.replace('-', '_')}" not in Path("jobs.prom").read_text()
        assert jobctl("check", "--warn", f"{name}=1").code == 3


def test_a_queue_is_unserved_only_where_every_worker_can_be_seen(queue):
    queue.add(State.READY, "send-email", emails(2), queue="nobody", due_at=from_now(hours=-0.5))

    seen = jobctl("workers", "--json").json
    checked = jobctl("check", "--json").json

    if seen["cannot_see"] or any(each["queues"] is None for each in seen["workers"]):
        assert (seen["unserved"], checked["metrics"]["unserved"]) == (None, None)
    else:
        assert (seen["unserved"], checked["metrics"]["unserved"]) == (["nobody"], 2)
        assert "'nobody'" in jobctl("status").text


def test_a_redis_that_may_evict_jobs_is_a_warning(queue):
    queue.add(State.READY, "send-email", emails(1))
    assert jobctl("check", "--json").json["metrics"]["evictable"] == 0
    if queue.engine == "redis":
        with redis.Redis.from_url(queue.url) as client:
            client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "8gb")
            try:
                problems = jobctl("check", "--json").json["problems"]
            finally:
                client.config_set("maxmemory-policy", "noeviction", "maxmemory", "0")
        assert ("WARNING", "evictable") in [(each["level"], each["metric"]) for each in problems]


def test_a_mistyped_queue_passes_no_gate(queue, registry):
    queue.add(queue.stranded, "send-email", emails(1), queue="emails")
    requeue = ["requeue", "--state", queue.stranded, "--yes"]

    for words, code in ((["decode"], 3), (["check"], 3), (requeue, 1), (["list"], 0)):
        result = jobctl(*words, "--queue", "emials")
        assert (result.code, "Did you mean emails?" in " ".join(result.text.split())) == (
            code,
            True,
        )
