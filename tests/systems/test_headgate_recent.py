"""Headgate's finished jobs and workflows, on both stores."""

# ruff: noqa: F811

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts
from tests.harnesses.headgate import OnRedis
from tests.support.command import jobctl
from tests.support.headgate_fixtures import open_queue, queue  # noqa: F401
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def registry(tmp_path):
    (folder := tmp_path / "schemas").mkdir()
    (folder / "mail.json").write_text('{"type": "object", "required": ["to"]}')
    return f"--registry={folder}"


def shown(job_id):
    return jobctl("show", job_id, "--json").json["job"]


def stuck(registry):
    return jobctl("check", registry, "--json").json["metrics"]["stuck"]


@pytest.mark.parametrize(
    ("name", "payload", "code"), [("mail", {"to": "a"}, 0), ("mail", {}, 1), ("removed", {}, 1)]
)
def test_preflight_judges_finished_jobs(queue, registry, name, payload, code):
    [job_id] = queue.add(State.FINISHED, name, [payload])

    assert counts("--state=finished") == {(name, 1, "finished"): 1}
    assert shown(job_id)["state"] == "finished"
    assert jobctl("preflight", registry, "--ignore=unseen").code == code


def test_a_running_job_has_its_start(queue):
    [job_id] = queue.add(State.RUNNING, "mail", [{}])

    assert shown(job_id)["started_at"]


def test_pending_members_are_stuck_while_their_coordinator_is_parked(queue, registry):
    queue.add(State.DEAD, "mail", [{"to": "a"}], id="w:first")
    queue.add(State.BLOCKED, "mail", [{"to": "b"}], id="own-id")
    queue.add(State.BLOCKED, "mail", [{"to": "c"}], id="no-member")
    nodes = [
        {"name": "first", "job_id": "w:first", "deps": []},
        {"name": "second", "job_id": "own-id", "deps": ["first"]},
    ]
    queue.enqueue("headgate:workflow", [{"workflow_id": "w", "nodes": nodes}], id="w:coordinator")
    assert stuck(registry) == 0

    queue.take("skip", ["w:coordinator"])

    assert stuck(registry) == 1
    member = shown("own-id")
    assert "w:coordinator" in member["stuck"]
    assert {each["id"]: each["state"] for each in member["parents"]} == {
        "w:coordinator": "dead",
        "w:first": "dead",
    }
    assert [each["id"] for each in shown("w:first")["children"]] == ["own-id"]
    assert [each["state"] for each in shown("w:coordinator")["children"]] == ["dead", "blocked"]


@pytest.mark.parametrize("open_queue", [OnRedis], indirect=True, ids=["redis"])
def test_a_key_of_no_known_kind_is_listed(queue):
    for state in queue.states:
        queue.add(state, "mail", [{}], tags=["a"])
    queue.add_schedule("mail", {})
    with queue.worker():
        wait_for(lambda: queue.client.exists(queue.key("workers")))
    assert "unknown keys" not in jobctl("doctor").out

    queue.client.rpush(queue.key("overflow"), '{"kind": "resize"}')

    assert "headgate:overflow" in jobctl("doctor").out
