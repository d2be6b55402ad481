"""Oban's traps, with the Python port's own worker, and Elixir's schema with none."""

import json
import os
import subprocess
import uuid
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from jobctl.model import UNFINISHED, State
from tests.contract.shortcuts import counts, listed
from tests.harnesses.base import from_now
from tests.harnesses.oban import APP, ElixirSchema, Oban, python
from tests.support.command import jobctl
from tests.support.servers import ROOT, Postgres, wait_for
from tests.support.sql import documented_grants, new_role
from tests.support.sql_servers import Standby


@pytest.fixture
def oban(point_at, postgres_url):
    return point_at(Oban(postgres_url))


@pytest.fixture
def elixir(point_at, postgres_url):
    return point_at(ElixirSchema(postgres_url))


def change(*words):
    return jobctl(*words, "--force", "--yes", "--json").json


def with_the_code(*words):
    """jobctl in the application's own environment."""
    command = [python(), "-m", "jobctl", *words, "--registry", "shop", "--json"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{APP}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def explained():
    return {job["id"]: (job["state"], job["reason"]) for job in listed()}


@pytest.mark.slow
def test_real_failures_have_their_reasons_and_the_module_predicts_them(oban):
    cases = [
        ("shop.resize", {"width": 1}, "ok", None),
        ("shop.Email", {"to": "a"}, "unchecked", None),
        ("gone.resize", {}, "unchecked", ("quarantined", "no-handler")),
        ("shop.gone", {}, "no-handler", ("quarantined", "no-handler")),
        ("shop.helper", {}, "no-handler", ("quarantined", "no-handler")),
        ("shop.resize", {"w": 1}, "undecodable", ("quarantined", "undecodable")),
        ("shop.resize", {"width": 1, "_v": 1}, "undecodable", ("quarantined", "undecodable")),
        ("shop.fail", {}, "ok", ("dead", "exhausted")),
        ("shop.Email", {}, "unchecked", ("dead", "exhausted")),
    ]
    ids = [oban.enqueue(name, [args], max_attempts=1)[0] for name, args, *_ in cases]
    verdicts = {job["id"]: job["verdict"] for job in with_the_code("list")["jobs"]}
    assert [verdicts[each] for each in ids] == [verdict for *_, verdict, _ in cases]
    [crashed] = oban.add(State.RETRYING, "shop.resize", [{}], error="an earlier failure")
    oban.update([crashed], f"{oban.taking}, max_attempts = 2")
    oban.update([crashed], "attempted_at = attempted_at - interval '1h'")

    with oban.worker():
        wait_for(lambda: not counts("--state", "ready,running"))

    failed = {job_id: case[-1] for job_id, case in zip(ids, cases, strict=True) if case[-1]}
    assert explained() == {**failed, crashed: ("dead", "crashed")}
    shown = jobctl("show", ids[-1], "--json").json
    assert shown["job"]["error"] == "KeyError: 'to'"
    assert "shop.py" in str(shown)


@pytest.mark.slow
def test_a_retrying_job_with_no_handler_is_pointed_out_and_repaired(oban):
    names = ("old.shop.resize", "shop.gone", "shop.helper")
    ids = [oban.enqueue(name, [{"w": 7}])[0] for name in names]

    with oban.worker() as runs:
        wait_for(lambda: counts("--state", "retrying").total() == 3)
        assert set(explained().values()) == {("retrying", "no-handler")}
        assert jobctl("check", "--json").json["metrics"]["will-fail"] == 3

        change("edit", *names, "--set-name", "shop.resize", "--rename-arg", "w=width")
        assert set(explained().values()) == {("retrying", None)}
        change("edit", "shop.resize", "--set-due", "now")
        wait_for(lambda: len(runs()) == 3)
        assert dict(runs()) == {job_id: {"width": 7} for job_id in ids}


@pytest.mark.slow
def test_a_killed_workers_job_is_taken_back_only_on_proof(oban):
    [job_id] = oban.enqueue("shop.hang", [{}], max_attempts=1)
    oban.enqueue("shop.resize", [{}], queue="resting")
    with oban.worker():
        wait_for(lambda: counts("shop.hang", "--state", "running"))
        wait_for(lambda: "'resting' is paused" in jobctl("doctor").text)
        seen = jobctl("workers", "--json").json
        [worker] = seen["workers"]
        assert (worker["pid"], worker["queues"]) == (oban.process.pid, ["default"])
        assert (worker["state"], seen["unserved"]) == ("live", ["resting"])
        oban.update([job_id], "attempted_at = attempted_at - interval '2 minutes'")
        assert jobctl("status", "--json").json["stalled"] == 0
        oban.process.kill()

    oban.sql("UPDATE oban_producers SET updated_at = updated_at - interval '2 minutes'")
    assert jobctl("workers", "--json").json["workers"][0]["state"] == "silent"
    assert change("requeue", "--stalled", "--dry-run")["requeued"] == 1
    oban.sql("TRUNCATE oban_producers")  # as a failover does
    assert change("requeue", "--stalled")["skipped"] == {"claimed": 1}
    oban.add(State.RUNNING, "shop.resize", [{}])  # under a worker that has been there for an hour
    assert change("requeue", "--stalled")["requeued"] == 1
    assert oban.row(job_id)["meta"] == {"rescued": 1}
    oban.verify()


def take_as(oban, name, *attempted_by):
    """A job that has run for two minutes under a node that has no producer row."""
    [job_id] = oban.add(State.RUNNING, name, [{}], queue="elsewhere")
    changes = "attempted_by = ?, attempted_at = attempted_at - interval '2 minutes'"
    oban.update([job_id], changes, list(attempted_by))
    return job_id


@pytest.mark.slow
def test_an_elixir_node_beside_a_python_one_keeps_its_jobs(oban):
    producer = str(uuid.uuid4())
    # Elixir names a node after its Erlang node, its Heroku dyno or its host.
    ids = [
        take_as(oban, "Shop.Resize", "shop@10.0.0.7", producer),
        take_as(oban, "Shop.Resize", "worker.1", producer),
        take_as(oban, "Resize", "shop-7d9f", producer),
        take_as(oban, "shop.resize", "shop@10.0.0.8", producer),
        take_as(oban, "shop.resize", "older"),
    ]
    oban.add(State.READY, "Shop.Resize", [{}], queue="elsewhere")
    [own] = oban.enqueue("shop.hang", [{}])

    with oban.worker():
        wait_for(lambda: counts("shop.hang", "--state", "running"))
        stalled = {job["id"]: job["stalled"] for job in listed("--state", "running")}
        seen = jobctl("workers", "--json").json
        taken = change("requeue", "--stalled")["requeued"]
        named = change("requeue", "--stalled", "--id", ids[0], "--id", own)["requeued"]
        oban.process.kill()

    assert stalled == {**dict.fromkeys(ids), own: False}
    assert (taken, named, oban.row(own)["state"]) == (0, 1, "executing")
    assert "shop@10.0.0.7" in [each["id"] for each in seen["workers"]]
    assert seen["unserved"] is None


def test_a_missing_row_is_proof_only_for_a_node_that_is_known_to_write_one(oban):
    oban.add_producer(str(uuid.uuid4()), "restarted", timedelta())
    nodes = ("host.4711", "restarted", "unheard-of")
    ids = [take_as(oban, "shop.resize", node, str(uuid.uuid4())) for node in nodes]

    done = change("requeue", "--stalled")

    assert done["skipped"] == {"claimed": 1}
    assert [oban.row(each)["state"] for each in ids] == ["available", "available", "executing"]


@pytest.mark.slow
def test_the_module_settles_cron_only_for_its_own_workers(oban):
    def drained(name):
        return with_the_code("drain-status", name, "--quiet-for=0", "--exact")["drained"]

    ids = oban.add(State.FINISHED, "shop.Email", [{}]) + oban.add(State.FINISHED, "a.Job", [{}])
    oban.update(ids, """meta = '{"cron": true}'""")

    assert "has recurred" in jobctl("drain-status", "shop.Email", "--quiet-for=0").text
    answers = [drained(name) for name in ("shop.Email", "shop.Yearly", "other.Job")]
    assert answers == [True, False, None]
    schedules = with_the_code("status")["schedules"]
    assert sorted(each["wire_name"] for each in schedules) == ["a.Job", "shop.Yearly"]


@pytest.mark.parametrize("spare", [0, 3])
def test_a_requeue_leaves_what_obans_retry_leaves(oban, spare):
    ours, theirs = ids = oban.add(State.DEAD, "shop.resize", [{}, {}])
    oban.update(ids, f"max_attempts = attempt + {spare}, inserted_at = '2026-01-01'")

    assert change("requeue", "--id", ours)["requeued"] == 1
    oban.native("retry", id=int(theirs))

    rows = [oban.row(each) | {"id": 0} for each in ids]
    due = [datetime.fromisoformat(row.pop("scheduled_at")) for row in rows]
    assert abs(due[0] - due[1]) < timedelta(minutes=5)
    assert rows[0] == rows[1]


def test_times_are_utc_in_any_session(oban, monkeypatch):
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    oban.add(State.QUARANTINED, "parked", [{}])
    oban.add(State.READY, "early", [{}], due_at=from_now(days=1))

    def hours(name, key):
        [job] = listed(name)
        return round((datetime.fromisoformat(job[key]) - from_now()) / timedelta(hours=1))

    assert [hours("parked", key) for key in ("enqueued_at", "failed_at", "expires_at")] == [
        0,
        0,
        24,
    ]
    assert counts("early") == {("early", 1, "ready"): 1}
    change("requeue")
    change("edit", "early", "--set-due", from_now(hours=2).strftime("%FT%T-03:00"))
    assert (hours("parked", "due_at"), hours("early", "due_at")) == (0, 5)


def test_a_drain_doubts_a_quiet_period_that_pruning_may_hide(oban):
    def drained():
        return jobctl("drain-status", "old", "--ignore=schedules", "--json").json["drained"]

    ids = oban.add(State.FINISHED, "other", [{}])
    assert drained() is None
    for retention, answer in (("60s", None), ("1h", True), ("0", True)):
        Path("jobctl.toml").write_text(f'[oban]\nretention = "{retention}"')
        assert drained() is answer
    Path("jobctl.toml").unlink()
    oban.update(ids, "completed_at = completed_at - interval '1h'")
    assert drained() is True


def test_elixirs_schema_is_read_and_changed(elixir):
    for state in UNFINISHED & elixir.states:
        elixir.add(
            state, "Shop.Resize", [{"w": 1}], error="** (KeyError) no such key\n    (shop) a.ex:1"
        )
    elixir.sql(
        f"INSERT INTO oban_peers VALUES ('Oban', 'a@b', now(), {elixir.now} + interval '1h')"
    )

    assert counts() == {("Shop.Resize", 1, state): 1 for state in UNFINISHED & elixir.states}
    assert [job["error"] for job in jobctl("dead", "list", "--json").json["jobs"]] == [
        "KeyError: no such key"
    ]
    assert "Elixir's, version 14" in jobctl("doctor").text
    assert jobctl("status", "--json").json["stalled"] is None
    seen = jobctl("workers", "--json").json
    assert ({each["id"] for each in seen["workers"]}, seen["unserved"]) == ({"web.1", "a@b"}, None)

    before = elixir.snapshot()
    for words in (["discard", "--state=dead,ready"], ["edit", "Shop.Resize", "--set-name=New"]):
        archive = jobctl(*words, *["--force"] * (words[0] == "edit"), "--yes", "--json").json[
            "archive"
        ]
        assert elixir.snapshot() != before
        assert jobctl("restore", archive, "--yes").code == 0
        assert elixir.snapshot() == before

    [parked] = listed("--state", "quarantined")
    assert change("requeue")["requeued"] == 1
    row = elixir.row(parked["id"])
    assert (row["state"], row["max_attempts"], row["meta"]) == ("available", 2, {})
    elixir.update([parked["id"]], "state = 'retryable'")
    assert explained()[parked["id"]] == ("retrying", "no-handler")

    elixir.sql("COMMENT ON TABLE oban_jobs IS '15'")
    assert "Upgrade jobctl" in jobctl("requeue", "--state=dead", "--force", "--yes").text
    assert counts("--state=dead").total() == 1


def test_the_documented_grants_are_enough(oban):
    oban.add(State.QUARANTINED, "shop.resize", [{}, {}])
    read, write, discard = documented_grants("oban")

    reader = ("--url", new_role(oban.sql, *read))
    assert jobctl("doctor", *reader).code == 0
    assert jobctl("status", "--json", *reader).json["stalled"] == 0
    jobs_only = ("--url", new_role(oban.sql, "SELECT ON oban_jobs"))
    assert jobctl("status", "--json", *jobs_only).json["stalled"] is None
    assert jobctl("workers", "--json", *jobs_only).json["cannot_see"]
    writer = ("--url", new_role(oban.sql, *read, *write))
    assert change("requeue", "--limit=1", *writer)["requeued"] == 1
    owner = ("--yes", "--json", "--url", new_role(oban.sql, *read, *write, *discard))
    assert jobctl("restore", jobctl("discard", *owner).json["archive"], *owner).code == 0


@pytest.mark.slow
def test_a_replica_is_read_without_the_tables_that_it_lacks():
    with Postgres() as primary, closing(Oban(primary.url())) as oban:
        [job_id] = oban.add(State.RUNNING, "shop.resize", [{}])
        oban.update([job_id], "attempted_at = attempted_at - interval '1h'")
        with Standby(primary) as standby:
            there = ("--url", standby.url(), "--json")
            assert jobctl("status", *there).json["stalled"] is None
            [worker] = jobctl("workers", *there).json["workers"]
            assert (worker["id"], worker["queues"]) == ("web.1", None)
            assert jobctl("doctor", *there).code == 0
