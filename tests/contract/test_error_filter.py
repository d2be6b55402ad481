"""`--error`, and the hints for a selection that comes out empty, on every system."""

import json
from pathlib import Path

from jobctl.model import State
from tests.contract.shortcuts import counts, emails, ids, listed, needs, parked_ids
from tests.support.command import jobctl

TEXT = ("--error", "gateway TIMED out")


def fail(queue):
    """Return the ids of two jobs whose error has TEXT, and of one whose error has not."""
    queue.add(State.READY, "send-email", emails(1))
    return (
        sorted(queue.add(State.DEAD, "send-email", emails(2), error="Gateway timed out for alice")),
        queue.add(State.DEAD, "send-email", emails(1), error="card declined"),
    )


@needs(State.DEAD)
def test_every_read_takes_the_same_jobs(queue, registry):
    matching, _ = fail(queue)

    assert ids(*TEXT) == matching
    assert counts(*TEXT) == {("send-email", 1, "dead"): 2}
    assert jobctl("decode", "--json", *TEXT).json["checked"] == 2
    exported = jobctl("export", *TEXT).out.splitlines()
    assert sorted(json.loads(line)["id"] for line in exported) == matching
    assert jobctl("check", "--crit", "dead=2", *TEXT).code != 2
    assert jobctl("check", "--crit", "dead=1", *TEXT).code == 2


@needs(State.DEAD)
def test_a_discard_and_its_restore_take_only_the_matching_jobs(queue, journal):
    matching, other = fail(queue)
    dead = ("--state", "dead")

    assert "--error 'gateway TIMED out'" in jobctl("discard", *dead, *TEXT, "--dry-run").out
    assert jobctl("discard", *dead, *TEXT, "--yes").code == 0
    assert parked_ids() == other
    assert TEXT[1] not in journal.read_text()

    assert jobctl("restore", archive_of_last_run(), "--yes").code == 0
    assert jobctl("discard", *dead, "--yes", "--archive", "all.jsonl").code == 0
    assert jobctl("restore", Path("all.jsonl"), *TEXT, "--yes").code == 0
    assert parked_ids() == matching
    assert {job["id"] for job in jobctl("history", "--json", *TEXT).json["jobs"]} == set(matching)


def archive_of_last_run():
    return jobctl("history", "--json").json["runs"][-1]["archive"]


@needs("sqlite", State.DEAD)
def test_a_text_that_matches_nothing_passes_no_gate(queue, registry):
    fail(queue)
    slip = ("--state", "dead", "--error", "gateway tiemd out")
    before = queue.snapshot()

    assert "is in none of these jobs' errors" in jobctl("list", *slip).text
    assert jobctl("decode", *slip).code == 3
    assert jobctl("discard", *slip, "--yes").code == 1
    for empty in ("", " "):
        assert jobctl("discard", "--state", "dead", "--error", empty, "--yes").code == 2
    assert queue.snapshot() == before


@needs(State.RETRYING, State.DEAD)
def test_a_retrying_job_is_found_by_the_error_that_show_has(queue):
    [job_id] = queue.add(State.RETRYING, "send-email", emails(1), error="Gateway timed out")
    error = jobctl("show", job_id, "--json").json["job"]["error"]

    assert ids(*TEXT) == ([job_id] if "timed out" in (error or "") else [])


def test_an_empty_parked_state_points_to_the_one_that_has_the_jobs(queue, registry):
    queue.add(queue.exhausted, "send-email", emails(2), error="boom")
    empty = State.DEAD if queue.exhausted is State.FAILED else State.FAILED
    assert listed("--state", empty) == []

    for command in ("list", "status", "decode", "export"):
        result = jobctl(command, "--state", empty)
        assert f"--state {queue.exhausted} has 2 jobs" in result.text, command
        assert result.code in (0, 3)
    assert f"Next: jobctl list --state {queue.exhausted}" in jobctl("list", "--state", empty).out
    assert f"add --state {queue.exhausted}" in jobctl("discard", "--state", empty, "--dry-run").text
    assert "--state" not in jobctl("list", "resize", "--state", empty).err
