"""What a person reads must not mislead, and a command that is offered must work as printed."""

import shlex
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import emails
from tests.harnesses.base import from_now
from tests.support.command import jobctl


def offered(result, label="Next"):
    [line] = [each for each in result.out.splitlines() if each.startswith(f"{label}: jobctl ")]
    return shlex.split(line.removeprefix(f"{label}: jobctl "))


def test_the_undo_of_a_discard_can_be_pasted(queue, monkeypatch):
    monkeypatch.delenv("JOBCTL_URL")
    monkeypatch.setenv("COLUMNS", "40")
    queue.add(State.QUARANTINED, "send-email", emails(2))
    discard = ("discard", "--url", queue.url, "--archive", "my jobs.jsonl")

    assert "To undo" not in jobctl(*discard, "--dry-run").out
    undo = offered(jobctl(*discard, "--yes"), "To undo")

    assert jobctl(*undo, "--json").json["restored"] == 2


@pytest.mark.parametrize("state", [State.QUARANTINED, State.DEAD, State.FAILED])
def test_status_leads_to_the_list_that_has_the_parked_jobs(queue, state):
    ids = queue.add(state, "send-email", emails(1))

    listed = jobctl(*offered(jobctl("status")), "--json").json["jobs"]

    assert [job["id"] for job in listed] == ids


@pytest.mark.usefixtures("registry")
def test_decode_does_not_call_parked_findings_safe(queue):
    queue.add(State.QUARANTINED, "removed", emails(3))

    result = jobctl("decode")

    assert result.code == 0
    assert "Safe for the jobs in flight, but not for 3 parked." in result.out
    assert "Safe: each finding is allowed." in jobctl("decode", "--allow", "no-handler").out


def test_a_drain_gives_a_date_only_if_it_is_still_to_come(queue):
    queue.add(State.READY, "send-email", emails(1), due_at=from_now(hours=-1))
    assert "Not before" not in jobctl("drain-status", "send-email").out

    Path("jobctl.toml").write_text('[window]\nrollback = "7d"\n')
    assert "), by the rollback window." in jobctl("drain-status", "send-email").out


def test_a_drain_in_its_quiet_period_offers_a_wait(queue):
    queue.add(State.FINISHED, "send-email", emails(1))

    words = offered(jobctl("drain-status", "send-email", "--quiet-for", "30m"))

    assert words[-2:] == ["--wait", "1h30m"]


def test_history_gives_each_error_once(queue):
    ids = queue.add(State.DEAD, "send-email", emails(2), error="the mail server is away")
    chosen = [word for each in ids for word in ("--id", each)]
    jobctl("requeue", *chosen, "--force", "--yes")

    assert jobctl("history", *chosen).out.count("the mail server is away") == 1


def test_an_accepted_change_is_not_advised_against():
    Path("before.py").write_text("def send(to): ...\ndef resize(width): ...\n")
    Path("after.py").write_text("def send(to): ...\n")
    jobctl("manifest", "write", "--registry", "before")
    write = ("manifest", "write", "--registry", "after", "--accept", "before.send")

    assert "Keep it" in jobctl(*write).out
    written = jobctl(*write, "--accept", "before.resize").out

    assert "accepted  before.resize" in written
    assert "Keep it" not in written


@pytest.mark.usefixtures("registry")
@pytest.mark.parametrize("command", ["list", "decode"])
@pytest.mark.parametrize("narrow", ["--queue=slow", "--where=w=1", "--state=scheduled", "--id=1"])
def test_an_offered_repair_keeps_the_filters(queue, command, narrow):
    queue.add(State.SCHEDULED, "resize", [{"w": 1}], queue="slow")
    queue.add(State.READY, "resize", [{"w": 2}])

    repair = offered(jobctl(command, narrow))

    assert (repair[0], jobctl(*repair, "--json").json["edited"]) == ("edit", 1)
