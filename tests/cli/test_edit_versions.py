"""An edited argument must not be converted once more by an upcaster."""

import shlex
import sys
from pathlib import Path

import pytest

from jobctl.model import State
from tests.support.command import jobctl

CONTRACTS = """
import jobctl, pydantic

registry = jobctl.Registry()

@registry.payload("charge", version=2)
class Charge(pydantic.BaseModel):
    amount: int
    currency: str

@registry.upcaster("charge", 1)
def _(old):
    return {"amount": old.get("amount", 0) * 100, "currency": "EUR"}
"""
DECODER = """
import json, sys
for line in sys.stdin:
    verdict = "ok" if json.loads(line)["wire_name"] == "charge" else "no-handler"
    print(json.dumps({"verdict": verdict}), flush=True)
"""
IN_DOLLARS = ("--set-arg=amount=900", "--set-arg=currency=USD")


@pytest.fixture
def charges(queue, monkeypatch):
    """A job of version 1, in euros, and one of version 2, in cents."""
    Path("charge_contracts.py").write_text(CONTRACTS)
    monkeypatch.setenv("JOBCTL_REGISTRY", "charge_contracts:registry")
    [old] = queue.add(State.READY, "charge", [{"amount": 5}])
    [new] = queue.add(State.READY, "charge", [{"amount": 500, "currency": "EUR"}], version=2)
    return old, new


def edit(*words):
    return jobctl("edit", "charge", *words, "--yes", "--json")


def test_the_job_of_an_old_version_is_skipped(queue, charges):
    old, new = charges

    done = edit(*IN_DOLLARS)

    [skip] = done.json["skips"]
    assert (done.code, skip["why"], skip["sample_ids"]) == (1, "unsafe", [old])
    assert "--version 1" in skip["detail"] and "--force" in skip["next_step"]
    assert dict(queue.work()) == {old: {"amount": 5}, new: {"amount": 900, "currency": "USD"}}


@pytest.mark.parametrize(
    "words",
    [(*IN_DOLLARS, "--upcast"), ("--rename-arg=amount=cents",), ("--drop-arg=amount",)],
    ids=["then-upcast", "rename", "drop"],
)
def test_every_edit_of_an_argument_is_held_back(queue, charges, words):
    old, _ = charges

    assert edit("--id", old, *words).json["skipped"] == {"unsafe": 1}


@pytest.mark.parametrize("consent", ["--version=1", "--force"])
def test_it_is_edited_when_the_user_says_so(queue, charges, consent):
    old, _ = charges

    assert edit("--set-arg=amount=9", consent).code == 0

    assert dict(queue.work())[old] == {"amount": 9}


def test_an_upcast_first_makes_the_edit_safe(queue, charges):
    assert edit("--upcast").code == edit(*IN_DOLLARS).code == 0

    assert [payload["amount"] for _, payload in queue.work()] == [900, 900]


def test_an_edit_that_leaves_the_arguments_alone_is_made(queue, charges):
    assert edit("--drop-arg=absent", "--set-queue=slow").json["edited"] == 2


def test_a_manifest_shows_the_upcaster_too(queue, charges):
    assert jobctl("manifest", "write").code == 0

    done = edit(*IN_DOLLARS, "--registry=jobs.manifest.json", "--allow=unchecked").json

    assert (done["edited"], done["skipped"]) == (1, {"unsafe": 1})


def test_under_a_decoder_a_newer_stored_version_implies_an_upcaster(queue, charges):
    Path("decoder.py").write_text(DECODER)
    decoder = f"--registry=exec:{shlex.join([sys.executable, 'decoder.py'])}"

    done = edit(*IN_DOLLARS, decoder).json

    assert (done["edited"], done["skipped"]) == (1, {"unsafe": 1})
