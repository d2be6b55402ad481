"""Runs each command once on a SQLite queue. The quick loop relies on this."""

import pytest

from jobctl.model import State
from tests.support.command import jobctl

READS = {
    "status": 0,
    "list": 0,
    "quarantine list": 0,
    "dead list": 0,
    "workers": 0,
    "queues": 0,
    "decode": 0,
    "drain-status send-email": 1,
    "export send-email": 0,
    "history": 0,
    "check": 2,
    "doctor": 0,
    "completion bash": 0,
    "demo --json": 0,
}


@pytest.fixture
def job_id(queue, registry):
    """The id of the queue's one job, which is quarantined and will now decode."""
    [made] = queue.add(State.QUARANTINED, "send-email", [{"to": "a@example.com"}])
    return made


@pytest.mark.parametrize(("command", "code"), READS.items())
def test_a_command_answers(job_id, command, code):
    result = jobctl(*command.split())

    assert result.code == code, result.text
    assert result.text


def test_a_job_is_shown_discarded_restored_requeued_and_edited(job_id):
    def change(*words):
        return jobctl(*words, "--yes", "--json").json

    assert "send-email" in jobctl("show", job_id).text
    discarded = change("discard", "--id", job_id)
    assert discarded["discarded"] == 1
    assert change("restore", discarded["archive"])["restored"] == 1
    assert change("requeue", "send-email")["requeued"] == 1
    assert change("edit", "send-email", "--set-due=1h")["edited"] == 1


def test_the_gates_pass_unchanged_code(queue, registry):
    queue.add(State.READY, "resize", [{"width": 1}])
    for version in (1, 2):
        queue.add(State.READY, "send-email", [{"to": "a@example.com"}], version=version)

    for command in ("manifest write", "manifest check", "fixtures capture", "preflight"):
        result = jobctl(*command.split())
        assert result.code == 0, result.text
