"""Every skip and refusal gives a next step, and the steps work."""

import re
import shlex

import pytest

from jobctl.model import Repair, SkipReason, State
from jobctl.operations import next_steps
from tests.contract.shortcuts import emails, ids, needs, requeue
from tests.support.command import jobctl
from tests.support.stores import opened


def commands_in(step, job_id):
    """Return the words of each jobctl command that a step quotes."""
    quoted = re.findall(r"`jobctl ([^`]+)`", step)
    return [[job_id if word == "ID" else word for word in shlex.split(each)] for each in quoted]


def follow(result):
    """Run the last command of the first skip's step."""
    skip = result.json["skips"][0]
    words = commands_in(skip["next_step"], skip["sample_ids"][0])[-1]
    return jobctl(*words, *(["--yes"] if words[0] == "discard" else []))


@pytest.mark.parametrize("reason", SkipReason)
def test_every_reason_has_a_step_whose_commands_and_flags_exist(reason):
    step = next_steps.for_skip(reason)

    assert step.endswith(".")
    for command, *words in commands_in(step, "1"):
        usage = jobctl(command, "--help")
        assert usage.code == 0
        assert all(word in usage.text for word in words if word.startswith("--"))


def test_a_repair_that_is_refused_says_what_to_do_instead(queue):
    with opened(queue.url) as store:
        assert all(next_steps.for_refusal(each, store.traits).endswith(".") for each in Repair)


@needs("orphan")
def test_the_step_for_a_missing_body_clears_it(queue):
    queue.add_orphan()
    parked = "--state=quarantined,dead,failed"

    assert follow(jobctl("requeue", parked, "--force", "--yes", "--json")).code == 0
    assert ids() == []


@needs("corrupt")
def test_the_step_for_a_corrupt_job_removes_it(queue):
    queue.add_corrupt(queue.stranded)

    for skip in requeue(queue, "--force", "--dry-run").json["skips"]:
        for job_id in skip["sample_ids"]:
            *_, words = commands_in(skip["next_step"], job_id)
            assert jobctl(*words, "--yes").code == 0
            assert job_id not in ids()


def test_the_step_for_a_job_that_is_not_parked_shows_it(queue):
    [job_id] = queue.add(State.READY, "send-email", emails(1))

    shown = follow(jobctl("requeue", "--id", job_id, "--force", "--yes", "--json"))

    assert (shown.code, "ready" in shown.text) == (0, True)


@needs("stall")
def test_what_a_drain_suggests_for_a_stalled_job_can_be_run_without_a_registry(queue):
    queue.add_stalled("send-email", emails(1))

    text = jobctl("drain-status", "send-email", *queue.drain_flags).text

    assert jobctl(*shlex.split(text.split("Next: jobctl ")[1])).code == 0


@needs("schedule")
def test_a_schedule_is_removed_and_restored_or_the_systems_own_way_is_given(queue):
    queue.add_schedule("send-email", {"to": "a@example.com"})
    with opened(queue.url) as store:
        traits, before = store.traits, store.schedules()

    result = jobctl("discard", "send-email", "--schedules", "--yes", "--json")

    if not traits.can_unschedule:
        assert (result.code, traits.how_to_unschedule in result.text) == (2, True)
        return
    assert (result.code, result.json["schedules"]) == (0, 1)
    with opened(queue.url) as store:
        assert store.schedules() == []
    assert jobctl("restore", result.json["archive"], "--yes", "--allow=old-worker").code == 0
    again = jobctl("restore", result.json["archive"], "--yes", "--json").json
    assert again["restored"] == 0
    with opened(queue.url) as store:
        assert store.schedules() == before
