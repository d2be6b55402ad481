"""`preflight` on a store that shows no workers. Each guard's tests have it with a known fleet."""

import sys
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import emails
from tests.support.command import jobctl

BEFORE = """
def send(to): ...
def resize(width, height=1): ...
"""


def deploy(name, source):
    """Python would keep the earlier module."""
    sys.modules.pop("tasks", None)
    Path("tasks.py").write_text(f"{source}\n# {name * 20}")


def preflight(*words):
    return jobctl("preflight", "--registry", "tasks", "--quiet-for", "0", *words)


def exits(result):
    return {step["step"]: step["exit"] for step in result.json["steps"]}


@pytest.fixture(autouse=True)
def released(queue, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    deploy("1", BEFORE)
    assert jobctl("manifest", "write", "--registry", "tasks").code == 0


def test_unchanged_code_is_safe(queue):
    queue.add(State.READY, "tasks.send", emails(2))

    result = preflight("--json")

    assert (result.code, result.json["safe"]) == (0, True)
    assert exits(result) == {"manifest": 0, "decode": 0, "recent": 0, "drain": 0}


def test_with_neither_a_manifest_nor_a_known_fleet_it_cannot_tell():
    Path("jobs.manifest.json").unlink()

    result = preflight("--json")

    assert (result.code, result.json["safe"]) == (3, None)
    assert exits(result) == {"decode": 0, "recent": 0, "drain": 3}


def test_a_name_that_no_manifest_has_is_still_missed_by_its_producers(queue):
    queue.add(State.FINISHED, "tasks.unrecorded", emails(1))
    queue.add(State.FINISHED, "tasks.send", emails(1))

    result = jobctl("preflight", "--registry", "tasks", "--json")

    [finding] = result.json["steps"][-1]["findings"]
    assert (result.code, finding["wire_name"]) == (1, "tasks.unrecorded")
    assert exits(preflight("--json")) == {"manifest": 0, "decode": 0, "recent": 1, "drain": 0}


def test_ignore_unseen_goes_by_the_store_alone(queue):
    Path("jobs.manifest.json").unlink()

    result = preflight("--ignore", "unseen")

    assert (result.code, "ignoring unseen" in result.out) == (0, True)


def test_a_removed_name_must_have_drained(queue):
    queue.add(State.DEAD, "tasks.send", emails(1))
    deploy("22", "def resize(width, height=1): ...")

    result = preflight("--json")

    assert result.code == 1
    assert exits(result) == {"manifest": 1, "decode": 0, "recent": 0, "drain": 1}
    assert result.json["steps"][-1]["findings"][0]["wire_name"] == "tasks.send"


def test_an_outdated_manifest_leads_to_the_command_that_writes_it(queue):
    deploy("22", f"{BEFORE}\ndef added(): ...")

    result = preflight()

    assert (result.code, "Next: jobctl manifest write" in result.out) == (1, True)


def test_a_drained_name_leads_to_the_check_of_its_deletion(queue):
    result = jobctl("drain-status", "tasks.send", "--registry", "tasks", "--quiet-for", "0")

    assert (result.code, "Once the code is deleted: jobctl preflight" in result.out) == (0, True)


def test_a_store_that_is_gone_leaves_the_other_steps(tmp_path):
    result = preflight("--json", "--url", f"sqlite:///{tmp_path}/absent.db")

    assert (result.code, exits(result)) == (3, {"manifest": 0, "decode": 3})


def test_a_stored_name_stays_text_in_markdown(queue):
    queue.add(State.READY, "tasks.x|<img src=x>[a](https://e.test) @team\n# b", emails(1))

    result = preflight("--markdown")

    assert result.out.startswith("### jobctl: Not safe to deploy\n")
    assert not any(
        each in result.out for each in ("x|<", " <img", "[a](", "https://", "@team", "\n# b")
    )


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        (
            "def send(recipient): ...\ndef resize(width, height=1): ...",
            "looks renamed to 'recipient'",
        ),
        (
            "def send(to): ...\ndef resize(width, *, tall=1, height=1): ...",
            "no longer taken by position",
        ),
    ],
)
def test_one_change_is_one_breaking_finding(source, detail):
    deploy("22", source)

    findings = jobctl("manifest", "check", "--registry", "tasks", "--json").json["findings"]

    [breaking] = [each for each in findings if each["breaking"]]
    assert detail in breaking["detail"]


def test_a_moved_task_is_one_finding():
    deploy("22", "def resize(width, height=1): ...")
    Path("mail.py").write_text("def send(to): ...")

    result = jobctl("manifest", "check", "--registry", "tasks", "--registry", "mail", "--json")

    [finding] = result.json["findings"]
    assert (finding["wire_name"], finding["breaking"]) == ("tasks.send", True)
    assert "looks moved to 'mail.send'" in finding["detail"]


def test_ignore_is_a_setting_too(queue):
    queue.add(State.DEAD, "tasks.send", emails(1))
    Path("jobctl.toml").write_text('ignore = ["Dead"]\nask_workers = true')
    drain = ("drain-status", "tasks.send", "--quiet-for", "0")

    assert (jobctl(*drain).code, jobctl(*drain, "--ignore", "unseen").code) == (0, 1)


def test_the_workers_cannot_stand_for_the_new_code():
    result = jobctl("preflight", "--registry", "@workers")

    assert (result.code, "Give the new code" in result.text) == (2, True)


def test_parked_jobs_that_fail_to_decode_are_not_counted_as_passed(queue, registry):
    queue.add(State.QUARANTINED, "resize", [{}] * 20)

    text = jobctl("preflight").text

    assert "passed decode: no job in flight" in text
    assert "20 parked jobs undecodable" in text
    assert "20 jobs" not in text
