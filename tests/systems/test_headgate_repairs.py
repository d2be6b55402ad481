"""The repairs that Headgate's own rules allow, on both of its stores."""

# Fixtures are imported by name.
# ruff: noqa: F811

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, emails, ids
from tests.harnesses.base import from_now
from tests.harnesses.headgate import ms
from tests.support.command import jobctl
from tests.support.headgate import decoder
from tests.support.headgate_fixtures import after, open_queue, queue  # noqa: F401
from tests.support.servers import wait_for

NAME = "send-email"
CANCEL = ("discard", NAME, "--state", "ready,scheduled,retrying", "--yes", "--json")


def edit(*words):
    return jobctl("edit", *words, "--force", "--yes", "--json")


def test_a_cancel_leaves_what_headgates_delete_leaves_and_is_undone(queue):
    made = []
    for state in (State.RETRYING, State.SCHEDULED, State.READY):
        for fields in (
            {"queue": "a:b", "partition_key": "c:d", "tags": ["x", "y"]},
            {"sticky_worker": "worker-1"},
            {"unique_key": f"live-{state}"},
            {"unique_key": f"window-{state}", "unique_window_ms": 3_600_000},
        ):
            made += queue.add(state, NAME, emails(1), **fields)
    queue.add(State.READY, "other", [{}])
    before = counts()

    natively = after(queue, lambda: [queue.native("delete", id=each) for each in made])
    assert after(queue, lambda: jobctl(*CANCEL)) == natively

    assert jobctl("restore", jobctl(*CANCEL).json["archive"], "--yes").code == 0
    queue.verify()
    assert counts() == before


def test_a_restore_does_not_make_two_live_jobs_with_one_unique_key(queue):
    queue.enqueue(NAME, [{}], unique_key="k")
    archive = jobctl(*CANCEL).json["archive"]
    queue.enqueue(NAME, [{}], unique_key="k")

    assert jobctl("restore", archive, "--yes", "--json").json["skipped"] == {"unique-conflict": 1}


def test_the_fingerprint_follows_the_payload_unless_the_producer_chose_it(queue):
    [crashed] = queue.add_crashed(NAME, [{"n": 0}])
    [parked] = queue.add(State.QUARANTINED, NAME, [{"n": 1}])
    [waiting] = queue.enqueue(NAME, [{"n": 2}])
    [chosen] = queue.enqueue(NAME, [{"n": 3}], fingerprint="mine")
    before = queue.snapshot()

    done = edit(NAME, "--set-arg", "n=9")

    queue.verify()
    assert jobctl("restore", done.json["archive"], "--yes").code == 0
    assert queue.snapshot() == before
    edit(NAME, "--set-arg", "n=9")
    [model] = queue.enqueue(NAME, [{"n": 9}])
    prints = [queue.field(each, "fingerprint") for each in (crashed, parked, waiting, chosen)]
    assert prints == [queue.field(model, "fingerprint")] * 3 + ["mine"]


def test_a_payload_that_changed_since_the_plan_is_not_overwritten(queue, monkeypatch):
    [job_id] = queue.enqueue(NAME, [{"n": 1}], fingerprint="mine")
    monkeypatch.setattr(
        "jobctl.cli.change_dialog.Terminal.agrees_to",
        lambda *_: queue.edit(job_id, payload=b'{"n": 2}') or True,
    )

    assert edit(NAME, "--set-arg", "m=1").json["skipped"] == {"changed": 1}


def test_a_due_time_is_set_until_the_job_is_available(queue):
    [job_id] = queue.add(State.SCHEDULED, NAME, emails(1), deadline_ms=ms(from_now(days=1)))

    assert edit(NAME, "--set-due", "2d").json["skipped"] == {"unsupported": 1}
    assert edit(NAME, "--set-due", "2h").code == 0
    assert ms(from_now(minutes=118)) < int(queue.field(job_id, "scheduled_at_ms"))
    archive = edit(NAME, "--set-due", "now").json["archive"]
    queue.verify()
    queue.await_ready(job_id)

    assert edit(NAME, "--set-due", "2h").json["skipped"] == {"unsupported": 1}
    assert jobctl("restore", archive, "--json").json["skipped"] == {"unsupported": 1}
    assert queue.work() == [(job_id, emails(1)[0])]


def test_what_headgate_does_not_allow_is_left(queue):
    queue.add(State.RUNNING, "running", [{}])
    queue.add(State.BLOCKED, "member", [{}])
    queue.enqueue("secret", [{}], encrypted=True, version=1)
    queue.enqueue("headgate:workflow", [{}])
    before = queue.snapshot()

    assert edit("running", "--set-arg=n=1").json["skipped"] == {"claimed": 1}
    for name in ("secret", "headgate:workflow"):
        assert edit(name, "--set-arg=n=1").json["skipped"] == {"unsupported": 1}
    cancel = ("discard", "member", "headgate:workflow", "--state=ready,blocked", "--yes", "--json")
    assert jobctl(*cancel).json["skipped"] == {"protected": 2}
    for words in ("edit secret --set-name=x", "edit secret --set-queue=x", "requeue --stalled"):
        assert jobctl(*words.split(), "--force", "--yes").code == 2
    assert queue.snapshot() == before


@pytest.mark.slow
def test_a_real_worker_runs_an_edited_job_once_in_its_new_form(queue):
    payloads, later = [{"mail": "a@example.com"}], ms(from_now(days=30))
    [job_id] = queue.enqueue("email:welcome", payloads, version=2, scheduled_at_ms=later)
    words = ("edit", "email:welcome", "--yes", "--json", "--registry", decoder(), "--set-due=now")

    with queue.native.worker() as ran:
        assert jobctl(*words, "--rename-arg=mail=male").json["skipped"] == {"undecodable": 1}
        assert jobctl(*words, "--rename-arg=mail=email").json["edited"] == 1
        wait_for(lambda: not ids(), what="the worker")

    assert [(job["id"], job["task"]["email"]) for job in ran] == [(job_id, "a@example.com")]
