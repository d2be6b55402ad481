"""`edit`, the discard of waiting jobs and their undoing, and the filters that they share."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, emails, ids, listed, needs
from tests.harnesses.base import from_now
from tests.support.command import jobctl

pytestmark = pytest.mark.usefixtures("registry")
every_repair = needs("every-repair")


def edit(*words):
    return jobctl("edit", *words, "--yes", "--json")


def payload(job_id):
    shown = jobctl("show", job_id, "--payload", "--json").json["job"]["payload"]
    return {key: value for key, value in shown.items() if key != "_v"}


def test_a_pattern_stands_for_the_names_that_it_matches(queue):
    invoice = queue.add(State.READY, "billing.invoice", emails(2))
    refund = queue.add(queue.stranded, "billing.refund", emails(1))
    queue.add(State.READY, "billings", emails(1))

    assert ids("billing.*") == sorted(invoice + refund)
    assert ids("nothing.*") == []
    assert jobctl("drain-status", "nothing.*", "--quiet-for=0", "--ignore=unseen").code == 3
    exact = queue.add(State.READY, "billing.*", emails(1))
    assert ids("billing.*") == exact


def test_where_matches_the_text_or_the_json_value(queue):
    values = [42, "42", 420, 42.0, True, "x' OR '1'='1", None]
    found = queue.add(State.READY, "resize", [{"customer": {"id": each}} for each in values])

    assert ids("--where", "customer.id=42") == sorted([*found[:2], found[3]])
    assert ids("--where", "customer.id=true") == [found[4]]
    assert ids("--where", "customer.id=x' OR '1'='1") == [found[5]]
    assert ids("--where", "customer.id=42", "--where", "customer.name=x") == []


@needs("edit")
@every_repair
def test_a_new_name_is_planned_made_once_and_undone(queue):
    waiting = queue.add(State.READY, "old.send-email", emails(3))
    later = queue.add(queue.waiting, "old.send-email", emails(1, 3))
    parked = queue.add(queue.stranded, "old.send-email", emails(1, 4))
    queue.add(State.READY, "resize", [{"width": 1}])
    before, stored = listed(), queue.snapshot()
    words = ("old.send-email", "--set-name", "send-email")

    assert "edit old.send-email --set-name send-email --dry-run" in jobctl("decode").text
    plan = jobctl("edit", *words, "--dry-run")
    assert "no-handler now, ok afterwards: 5 jobs" in plan.text
    assert queue.snapshot() == stored

    done = edit(*words)
    queue.verify()
    assert (done.code, done.json["edited"]) == (0, 5)
    assert ids("send-email") == sorted(waiting + later + parked)
    assert {j["id"]: j["state"] for j in listed()} == {j["id"]: j["state"] for j in before}
    assert edit("send-email", "--set-name", "send-email").json["edited"] == 0

    undone = jobctl("restore", done.json["archive"], "--force", "--yes", "--json")
    queue.verify()
    assert (undone.code, undone.json["restored"]) == (0, 5)
    # A job that waited in a worker's memory has been handed back.
    anywhere = dict.fromkeys(["native_state", "holder"])
    assert sorted(str(j | anywhere) for j in listed()) == sorted(str(j | anywhere) for j in before)
    again = jobctl("restore", done.json["archive"], "--json")
    assert again.json["skipped"] == {"already-restored": 5}


@needs("edit")
def test_an_edit_keeps_every_other_value_and_shows_none(queue):
    rest = {"big": 10**30 + 1, "ratio": 0.1, "text": 'é "\\', "none": None, "list": [[], {}]}
    [job_id] = queue.add(State.READY, "resize", [{"w": 7, "gone": 1, "more": rest}])
    words = ("--rename-arg", "w=width", "--drop-arg", "gone", "--set-arg", "more.token=hunter2")

    plan = jobctl("edit", "resize", *words, "--force", "--dry-run")
    done = edit("resize", *words, "--force")

    assert "rename w to width" in plan.text
    assert "hunter2" not in plan.text + done.text
    assert queue.work() == [(job_id, {"width": 7, "more": {**rest, "token": "hunter2"}})]


@needs("edit")
@every_repair
def test_the_result_must_be_ok_by_the_registry(queue):
    [job_id] = queue.add(State.READY, "resize", [{"w": 7}])

    assert "edit resize --rename-arg w=width --dry-run" in jobctl("decode").text
    assert edit("resize", "--rename-arg", "w=wide").json["skipped"] == {"undecodable": 1}
    assert edit("resize", "--set-name", "gone").json["skipped"] == {"no-handler": 1}
    assert edit("resize", "--rename-arg", "w=width").code == 0
    assert payload(job_id) == {"width": 7}


@needs("edit", State.SCHEDULED)
def test_an_upcast_lets_an_old_version_drain(queue):
    due = from_now(days=30)
    [job_id] = queue.add(State.SCHEDULED, "send-email", emails(1), due_at=due)
    drain = ("drain-status", "send-email", "--version=1", "--quiet-for=0", "--ignore=unseen")
    assert "edit send-email --version 1 --upcast --dry-run" in jobctl(*drain).text

    plan = jobctl("edit", "send-email", "--set-arg=to=a", "--dry-run", "--json").json
    assert plan["skipped"] == {"unsafe": 1}
    assert "goes through the upcaster" in plan["skips"][0]["detail"]

    done = edit("send-email", "--version", "1", "--upcast")

    assert counts() == {("send-email", 2, "scheduled"): 1}
    assert payload(job_id) == emails(1)[0]
    assert jobctl(*drain).code == 0
    assert jobctl("restore", done.json["archive"], "--yes").code == 0
    assert counts() == {("send-email", 1, "scheduled"): 1}


@needs("edit", State.SCHEDULED)
@every_repair
def test_a_due_time_and_a_queue_can_be_set(queue):
    [job_id] = queue.add(State.READY, "resize", [{"width": 1}])
    queue.add(queue.stranded, "resize", [{"width": 2}])

    done = edit("resize", "--set-due", "2h", "--set-queue", "slow")
    queue.verify()
    [job] = listed("--id", job_id)
    assert done.json["skipped"] == {"unsupported": 1}
    assert (job["state"], job["queue"]) == ("scheduled", "slow")
    assert abs(datetime.fromisoformat(job["due_at"]) - from_now(hours=2)).total_seconds() < 60

    assert edit("--id", job_id, "--set-due", "now", "--set-queue", "default").code == 0
    queue.verify()
    assert jobctl("restore", done.json["archive"], "--json").json["skipped"] == {"changed": 1}
    assert queue.work() == [(job_id, {"width": 1})]


@needs("edit", "cancel", State.RUNNING)
@every_repair
def test_a_job_that_a_live_worker_holds_is_left(queue):
    [job_id] = queue.add(State.RUNNING, "resize", [{"width": 1}])
    before = queue.snapshot()

    assert edit("resize", "--set-arg", "width=2").json["skipped"] == {"claimed": 1}
    assert jobctl("discard", "--state", "running", "--yes").code == 2
    assert jobctl("discard", "--stalled", "--yes", "--json").json["discarded"] == 0
    assert jobctl("requeue", "--stalled", "--id", job_id, "--yes", "--json").json["requeued"] == 0
    assert queue.snapshot() == before


@needs("edit", "cancel")
@pytest.mark.parametrize("words", [("edit", "--set-arg=width=2"), ("discard", "--state=ready")])
def test_a_job_that_is_taken_after_the_plan_is_skipped(queue, monkeypatch, words):
    [job_id] = queue.add(State.READY, "resize", [{"width": 1}])
    ran = []

    def agree(*_):
        ran.extend(queue.work())
        return True

    monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", agree)
    result = jobctl(*words, "resize", "--yes", "--json")

    assert (result.code, sum(result.json["skipped"].values())) == (1, 1)
    assert ran + queue.work() == [(job_id, {"width": 1})]
    assert jobctl("restore", result.json["archive"], "--yes", "--json").json["restored"] == 0


@needs("cancel")
def test_waiting_jobs_are_cancelled_and_restored_once(queue, journal):
    kept = queue.add(State.READY, "resize", [{"width": 1}])
    doomed = queue.add(State.READY, "send-email", emails(3))
    kept += queue.add(State.READY, "resize", [{"width": 2}])
    doomed += queue.add(queue.waiting, "send-email", emails(1, 3))
    before = counts()

    done = jobctl("discard", "send-email", "--state", "ready,scheduled", "--yes", "--json")
    queue.verify()
    archive = done.json["archive"]
    assert ids() == sorted(kept)
    assert {json.loads(line).get("id") for line in Path(archive).read_text().splitlines()} >= set(
        doomed
    )

    shutil.copy(archive, "copy.jsonl")
    elsewhere = jobctl("restore", "copy.jsonl", "--journal", "other.jsonl", "--dry-run", "--json")
    # Only on Redis does the store itself know whether another copy has been restored.
    assert elsewhere.json["restored"] == (4 if queue.engine == "redis" else 0)
    assert jobctl("restore", archive).code == 2
    assert jobctl("restore", archive, "--yes").code == 0
    queue.verify()
    assert counts() == before
    assert jobctl("restore", "copy.jsonl", "--yes", "--json").json["restored"] == 0


@needs("cancel")
def test_a_cut_off_restore_of_waiting_jobs_is_not_repeated_on_a_guess(queue, journal):
    queue.add(State.READY, "resize", [{"width": 1}])
    archive = Path(jobctl("discard", "--state=ready", "--yes", "--json").json["archive"])
    as_written = archive.read_bytes()
    assert jobctl("restore", archive, "--yes").code == 0
    assert len(queue.work()) == 1
    archive.write_bytes(as_written)
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))

    again = jobctl("restore", archive, "--yes", "--json")

    why = "outcome-unknown" if queue.engine == "sqlite" else "already-restored"
    assert (again.json["skipped"], queue.work()) == ({why: 1}, [])


@needs("stall")
def test_a_silent_workers_jobs_are_shown_and_taken_back_once(queue):
    stalled = queue.add_stalled("resize", [{"width": 1}, {"width": 2}])
    queue.add(State.RUNNING, "resize", [{"width": 3}])

    assert jobctl("status", "--json").json["stalled"] == 2
    assert ids("--stalled") == sorted(stalled)
    assert "requeue --stalled --dry-run" in jobctl("check").text
    narrow = jobctl("check", "resize", "--where=width=1").text
    assert "requeue resize --stalled --dry-run --where width=1" in narrow
    plan = jobctl("requeue", "--stalled", "--dry-run").text
    assert "may have done part of its work" in plan
    assert "silent for" in plan

    assert jobctl("requeue", "--stalled", "--yes", "--json").json["requeued"] == 2
    queue.verify()
    assert jobctl("requeue", "--stalled", "--yes", "--json").json["requeued"] == 0
    assert sorted(job_id for job_id, _ in queue.work()) == sorted(stalled)


@needs("stall")
def test_with_no_registry_the_step_for_a_stalled_job_runs_or_names_what_it_needs(
    queue, monkeypatch
):
    [job_id] = queue.add_stalled("resize", [{"width": 1}])
    monkeypatch.delenv("JOBCTL_REGISTRY")

    for command in (["list"], ["list", "--id", job_id], ["show", job_id], ["check"]):
        step = jobctl(*command).text.rpartition("Next: jobctl ")[2].split()
        if step[0] != "requeue":  # `check` has a worse problem to report
            continue
        assert not {"--id", "--force"} <= set(step), "that would take a live worker's job too"
        assert "SOURCE" in step or "Plan:" in jobctl(*step).text


def test_show_takes_a_prefix_that_is_unique_and_no_serial_number(queue):
    job_id = queue.add(State.READY, "resize", [{"width": 1}])[0]

    shown = jobctl("show", job_id[:-1] or "0", "--json")

    if job_id.isdecimal() or len(job_id) < 5:
        assert shown.code == 1
    else:
        assert shown.json["job"]["id"] == job_id
