"""Finished jobs, the `preflight` step `recent`, and the metric `stranded`, on every system."""

import json
import sys
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, emails, ids, needs
from tests.support.command import jobctl

CODE = """
import pydantic
import jobctl

registry = jobctl.Registry()


@registry.payload({name!r})
class Email(pydantic.BaseModel):
    {field}: str
"""
DECODER = """
import base64, json, sys

for line in sys.stdin:
    job = json.loads(line)
    verdict = "no-handler"
    if job["wire_name"] == sys.argv[1]:
        verdict = "ok" if b'"to"' in base64.b64decode(job["payload_base64"]) else "undecodable"
    print(json.dumps({"id": job["id"], "verdict": verdict}), flush=True)
"""


def code(name="send-email", field="to"):
    """Write a registry that knows one name, and return the flag that gives it."""
    module = f"app_{name.replace('-', '_')}_{field}"
    Path(f"{module}.py").write_text(CODE.format(name=name, field=field))
    return "--registry", f"{module}:registry"


def decoder(name):
    Path("decoder.py").write_text(DECODER)
    return "--registry", f"exec:{sys.executable} decoder.py {name}"


def preflight(*words):
    """Return the exit code, and each step by its name."""
    result = jobctl("preflight", "--json", "--ignore", "unseen", *words)
    assert "steps" in result.json, result.text
    return result.code, {step["step"]: step for step in result.json["steps"]}


def finish(queue, count=3):
    """Have some jobs enqueued and run, so that the queue is empty again. Return their ids."""
    added = queue.add(State.READY, "send-email", emails(count))
    assert len(queue.work()) == count
    return sorted(added)


def kept(queue):
    """Return the ids of the finished jobs, after checking whether the store should keep them."""
    found = ids("--state", "finished")
    assert bool(found) == queue.keeps_finished
    return found


def test_a_harmless_deploy_over_an_empty_queue_is_safe_with_no_flags(queue):
    finish(queue)
    assert jobctl("manifest", "write", *code()).code == 0
    before = queue.snapshot()

    result = jobctl("preflight", *code())

    assert result.code == 0, result.text
    assert ("3 finished jobs" in result.out) == queue.keeps_finished
    assert queue.snapshot() == before


def test_with_no_traffic_the_answer_says_so(queue):
    exit_code, steps = preflight(*code())

    assert exit_code == 0
    assert steps["decode"]["checked"] == "no job in flight and no schedule to check"
    assert steps["recent"]["checked"] == "no traffic to check from the last 5m"
    assert "all decode" not in jobctl("check", *code()).out


@pytest.mark.parametrize("registry_of", [code, decoder])
def test_dropping_a_name_that_was_just_sent_is_not_safe(queue, registry_of):
    finish(queue)

    exit_code, steps = preflight(*registry_of("other"), "--quiet-for", "0")

    named = [each["wire_name"] for each in steps["recent"]["findings"]]
    assert (exit_code, named) == ((1, ["send-email"]) if queue.remembers_enqueues else (0, []))
    assert preflight(*registry_of("send-email"))[0] == 0


def test_a_no_for_recent_traffic_says_how_to_get_past_it(queue):
    finish(queue)

    result = jobctl("preflight", *code("other"), "--quiet-for", "0", "--ignore", "unseen")

    assert ("or add --ignore recent." in " ".join(result.out.split())) == queue.remembers_enqueues


def test_renaming_a_field_that_was_just_sent_is_not_safe_until_ignored(queue):
    finish(queue)
    renamed = code(field="recipient")

    exit_code, steps = preflight(*renamed)

    assert exit_code == steps["recent"]["exit"] == (1 if queue.keeps_finished else 0)
    exit_code, steps = preflight(*renamed, "--ignore", "recent")
    assert (exit_code, "recent" in steps) == (0, False)


def test_finished_jobs_are_read_only_when_asked_for(queue):
    added = finish(queue)
    assert (ids(), counts()) == ([], {})
    if not kept(queue):
        return
    finished = ("--state", "finished")

    assert kept(queue) == added == ids("send-*", *finished)
    assert counts(*finished) == {("send-email", 1, "finished"): 3}
    assert jobctl("decode", *finished, *code()).code == 0
    broken = jobctl("decode", *finished, *code(field="recipient"), "--json")
    assert (broken.code, broken.json["verdicts"]["undecodable"]) == (1, 3)
    exported = [json.loads(line) for line in jobctl("export", *finished).out.splitlines()]
    assert sorted(each["payload"]["to"] for each in exported) == [each["to"] for each in emails(3)]
    assert jobctl("show", added[0], "--json").json["job"]["state"] == "finished"


def test_no_change_takes_a_finished_job(queue):
    [job_id] = finish(queue, 1)
    before = queue.snapshot()

    for change in (["requeue"], ["discard"], ["edit", "--set-due", "now"]):
        by_state = jobctl(*change, "send-email", "--state", "finished", "--force", "--yes")
        assert (by_state.code, "does not take finished jobs" in by_state.err) == (2, True)
        assert jobctl(*change, "--id", job_id, "--force", "--yes").code != 0

    assert queue.snapshot() == before


def test_a_job_that_just_died_and_does_not_decode_is_critical(queue):
    if queue.exhausted not in queue.states:
        pytest.skip("this system keeps no job that has run out of attempts")
    queue.add(queue.exhausted, "send-email", emails(2), error="Error: unknown job")

    broken = jobctl("check", "--json", *code("other"))

    assert (broken.code, broken.json["metrics"]["stranded"]) == (2, 2)
    assert jobctl("check", "--json", *code()).json["metrics"]["stranded"] == 0
    assert jobctl("check", "--json").json["metrics"]["stranded"] is None


@needs("corrupt")
def test_where_says_how_many_payloads_it_could_not_read(queue):
    queue.add_corrupt(State.READY)
    matching, _ = queue.add(State.READY, "send-email", emails(2))
    where = ("--where", "to=user0@example.com")

    result = jobctl("list", "--json", *where)

    assert (result.code, [job["id"] for job in result.json["jobs"]]) == (3, [matching])
    assert result.json["unreadable"] in (1, 2)  # one of the two may be JSON of the wrong type
    for command in (["status"], ["export"], ["check"], ["decode", *code()]):
        other = jobctl(*command, *where)
        assert (other.code, "could not read the payload of" in other.text) == (3, True), command
