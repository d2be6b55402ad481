"""`queues`, `pause` and `resume`, and what the other commands say of a paused queue."""

import shlex

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, drain, emails, needs
from tests.harnesses.base import from_now
from tests.support.command import jobctl
from tests.support.servers import wait_for
from tests.support.workers import RECORDED

can_pause = needs("pause")


def rows():
    result = jobctl("queues", "--json")
    assert result.code == 0, result.text
    return {each["name"]: each for each in result.json["queues"]}


def change(*words):
    result = jobctl(*words, "--yes", "--json")
    assert result.code == 0, result.text
    return result.json["changed"]


def next_step(result):
    return shlex.split(result.out.rpartition("Next: jobctl ")[2])


def test_each_queue_has_its_counts_and_reading_them_writes_nothing(queue):
    queue.add(State.READY, "send-email", emails(2), queue="mail")
    queue.add(queue.stranded, "resize", [{}], queue="images")
    before = queue.snapshot()

    found, text = rows(), jobctl("queues")

    mail, images = found["mail"], found["images"]
    assert list(mail) == ["name", "paused", "workers", "counts", "oldest_ready_at"]
    assert {state: n for state, n in mail["counts"].items() if n} == {"ready": 2}
    assert {state: n for state, n in images["counts"].items() if n} == {queue.stranded: 1}
    assert (mail["paused"], images["counts"]["ready"], images["oldest_ready_at"]) == (
        False,
        0,
        None,
    )
    assert mail["workers"] in (0, None)
    assert "\nmail " in text.out
    assert queue.snapshot() == before


def test_a_system_with_no_pause_is_told_its_own_way(queue):
    if "pause" in queue.features:
        pytest.skip("it can pause")
    queue.add(State.READY, "send-email", emails(1))
    before = queue.snapshot()
    way = {"celery": "cancel_consumer", "rq": "rq suspend", "oban": "pause_queue"}

    for command in ("pause", "resume"):
        result = jobctl(command, "default", "--yes")
        assert (result.code, len(result.err.splitlines())) == (2, 1)
        assert way.get(queue.system, "the workers that read it") in result.err
    assert queue.snapshot() == before


@can_pause
def test_a_pause_is_planned_journalled_and_made_once(queue, journal):
    queue.add(State.READY, "send-email", emails(2), queue="mail")
    queue.add(State.READY, "resize", [{}])
    before = queue.snapshot()

    planned = jobctl("pause", "mail", "--dry-run")
    assert "2 ready" in planned.text
    assert next_step(planned) == ["pause", "mail"]
    assert jobctl("pause", "mail").code == 2  # there is no terminal to ask on
    assert not change("resume", "mail")
    assert (queue.snapshot(), journal.exists()) == (before, False)

    assert change("pause", "mail", "--note", "provider is down")
    assert not change("pause", "mail")
    assert {name: each["paused"] for name, each in rows().items()} == {
        "mail": True,
        "default": False,
    }
    assert "provider is down" in jobctl("history").text
    assert change("resume", "mail")
    assert not rows()["mail"]["paused"]
    assert counts().total() == 3
    queue.verify()


@can_pause
def test_a_mistyped_queue_is_refused_with_a_suggestion(queue):
    queue.add(queue.stranded, "send-email", emails(1), queue="mail")
    before = queue.snapshot()

    for words in (("pause", "mial"), ("pause", "MAIL"), ("resume", "mails")):
        result = jobctl(*words, "--yes")
        assert (result.code, "Did you mean 'mail'?" in result.err) == (2, True), result.text
    for name in ("", "*"):
        assert jobctl("pause", name, "--yes", "--force").code == 2
    assert queue.snapshot() == before


@can_pause
def test_every_command_tells_of_a_paused_queue(queue, registry):
    queue.add(State.READY, "send-email", emails(2), queue="mail")
    queue.add(queue.stranded, "resize", [{}], queue="mail")
    queue.add(State.READY, "elsewhere", [{}])
    change("pause", "mail")

    for command in ("status", "queues", "workers", "drain-status send-email"):
        result = jobctl(*command.split())
        assert "'mail' is paused" in result.text
        assert next_step(result) == ["resume", "mail"]
    for command in ("status", "workers"):
        shown = jobctl(command, "--json").json
        assert (shown["paused"], "mail" in shown["unserved"]) == (["mail"], True)
    assert drain(queue, "elsewhere").json["paused"] == []
    checked = jobctl("check", "send-email", "--json")
    assert (checked.code, checked.json["metrics"]["unserved"]) == (1, 2)
    assert "mail is paused" in checked.text
    plan = jobctl("requeue", "--state", queue.stranded, "--force", "--dry-run").text
    assert (plan.count("is paused"), "jobctl resume mail" in plan) == (1, True)
    assert jobctl("doctor").text.count("'mail' is paused") == 1


@can_pause
@pytest.mark.slow
def test_a_worker_leaves_a_paused_queue_alone_until_it_is_resumed(queue):
    queue.add(State.READY, RECORDED, emails(1))
    assert change("pause", "default")

    with queue.worker() as runs:
        # A job that falls due shows that the worker has had its time to take the first.
        queue.add(State.SCHEDULED, RECORDED, emails(1, 1), due_at=from_now(seconds=1))
        wait_for(lambda: counts("--state", "ready").total() == 2)
        assert not runs()
        assert change("resume", "default")
        wait_for(lambda: len(runs()) == 2)


@needs(State.RUNNING)
def test_workers_speak_of_a_guard_only_on_a_system_that_has_one(queue):
    if queue.system in ("celery", "rq", "dramatiq", "procrastinate"):
        pytest.skip("it has a guard")
    queue.add(State.RUNNING, "send-email", emails(1))

    assert "no guard" not in jobctl("workers").text
