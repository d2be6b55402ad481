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
    assert problems() == ((2, ["quarantined"]) if quarantined else (1, ["recently-failed"]))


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
