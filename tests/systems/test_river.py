"""River's traps, with its own client and worker."""

from datetime import datetime, timedelta
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, listed
from tests.harnesses.base import from_now
from tests.harnesses.river import River, built
from tests.support.command import jobctl
from tests.support.servers import wait_for
from tests.support.sql import documented_grants, new_role


@pytest.fixture
def river(point_at, postgres_url):
    return point_at(River(postgres_url))


def settled(river, *ids):
    rows = [river.row(each) for each in ids]
    return all(row["errors"] or row["state"] == "completed" for row in rows)


def change(*words):
    return jobctl(*words, "--force", "--yes", "--json").json


@pytest.mark.slow
def test_each_real_failure_has_its_state_and_reason(river):
    made = {
        name: river.enqueue(name, [{"width": "wide"}], max_attempts=1)[0]
        for name in ("gone", "resize", "fail", "panic")
    }
    [crashed] = river.add(State.RUNNING, "also-gone", [{}])
    river.update([crashed], "attempted_at = now() - interval '2h'")

    with river.worker():
        wait_for(lambda: settled(river, crashed, *made.values()))

    assert {job["wire_name"]: (job["state"], job["reason"]) for job in listed()} == {
        "gone": ("quarantined", "no-handler"),
        "resize": ("quarantined", "undecodable"),
        "fail": ("dead", "exhausted"),
        "panic": ("dead", "exhausted"),
        "also-gone": ("dead", "crashed"),
    }
    shown = jobctl("show", made["panic"], "--json").text
    assert "out of stock" in shown
    assert "main.go" in shown
    assert "4242" not in jobctl("dead", "list").text


@pytest.mark.slow
def test_a_retrying_job_with_no_handler_is_pointed_out_and_repaired(river):
    [job_id] = river.enqueue("old.resize", [{"w": 7}])
    river.update([job_id], "errors = array_fill('{}'::jsonb, '{5}')")  # for a long back-off

    with river.worker() as runs:
        wait_for(lambda: river.row(job_id)["state"] == "retryable")
        assert [(job["state"], job["reason"]) for job in listed()] == [("retrying", "no-handler")]
        assert jobctl("check", "--json").json["metrics"]["will-fail"] == 1
        assert change("requeue")["selected"] == 0

        change("edit", "old.resize", "--set-name", "resize", "--rename-arg", "w=width")
        assert [(job["state"], job["reason"]) for job in listed()] == [("retrying", None)]
        change("edit", "resize", "--set-due", "now")
        assert wait_for(runs) == [(job_id, {"width": 7})]


@pytest.mark.slow
def test_the_example_decoder_predicts_the_worker(river):
    payloads = [{"width": 7, "_v": 1}, {"w": 7}, {"width": "secret"}]
    ids = river.enqueue("resize", payloads) + river.enqueue("gone", [{}])
    registry = ("--registry", f"exec:{built('decoder')}")

    verdicts = {job["id"]: job["verdict"] for job in listed(*registry)}

    assert [verdicts[each] for each in ids] == ["ok", "lossy", "undecodable", "no-handler"]
    assert "secret" not in jobctl("decode", *registry).text
    with river.worker() as runs:
        wait_for(lambda: settled(river, *ids))
        assert dict(runs()) == {ids[0]: {"width": 7}, ids[1]: {"width": 0}}


@pytest.mark.slow
def test_a_killed_workers_job_is_taken_back_only_by_its_id(river):
    ids = river.enqueue("hang", [{}, {}], max_attempts=1)
    with river.worker("periodic"):
        wait_for(lambda: river.sql("SELECT id FROM river_job WHERE state = 'completed'"))
        wait_for(lambda: counts() == {("hang", 1, "running"): 2})
        river.process.kill()
    river.native("cancel", id=int(ids[1]))

    assert jobctl("status", "--json").json["stalled"] is None
    [worker] = jobctl("workers", "--json").json["workers"]
    assert worker["id"] == river.row(ids[0])["attempted_by"][-1]
    assert change("requeue", "--stalled")["requeued"] == 0
    done = change("requeue", "--stalled", "--id", ids[0], "--id", ids[1])
    assert (done["requeued"], done["skipped"]) == (1, {"protected": 1})
    assert river.row(ids[0])["metadata"] == {"river:rescue_count": 1}
    river.verify()
    archive = change("discard", "--stalled", "--id", ids[1])["archive"]
    [skip] = change("restore", archive)["skips"]
    assert skip["detail"] == "it was cancelled while it ran"

    drain = ("drain-status", "nightly", "--quiet-for=0")
    assert "has recurred" in jobctl(*drain, "--ignore=unseen").text
    assert jobctl("drain-status", "weekly", "--quiet-for=0").code == 3
    assert jobctl(*drain, "--ignore=schedules").code == 0


@pytest.mark.parametrize("spare", [0, 3])
def test_a_requeue_leaves_what_rivers_retry_leaves(river, spare):
    ours, theirs = ids = river.add(State.DEAD, "resize", [{}, {}])
    metadata = """'{"cancel_attempted_at": "2026-01-01T00:00:00Z", "a": 1}'"""
    river.update(ids, f"max_attempts = attempt + {spare}, metadata = {metadata}")
    river.update(ids, "created_at = now(), scheduled_at = now() - interval '1 day'")

    assert change("requeue", "--id", ours)["requeued"] == 1
    river.native("retry", id=int(theirs))

    rows = [river.row(each) | {"id": 0} for each in ids]
    for row in rows:
        assert from_now() - datetime.fromisoformat(row.pop("scheduled_at")) < timedelta(minutes=5)
    assert rows[0] == rows[1]


@pytest.mark.slow
def test_a_unique_job_keeps_its_key_and_yields_to_a_completed_twin(river):
    [first] = river.enqueue("resize", [{"width": 1}], unique=True)
    river.work(fail=True)
    river.enqueue("resize", [{"width": 1}], unique=True)
    river.work()

    for words in (["--dry-run"], []):
        assert change("requeue", *words)["skipped"] == {"unique-conflict": 1}
    assert change("edit", "resize", "--set-name", "other")["skipped"] == {"unsupported": 1}

    river.update(
        [first],
        "state = 'retryable', finalized_at = NULL, max_attempts = 9, unique_states = '10000011'",
    )
    with river.worker():
        wait_for(lambda: river.row(first)["state"] == "discarded")
    assert [(job["state"], job["reason"]) for job in listed()] == [("dead", "duplicate")]


def test_retention_is_assumed_until_it_is_stated(river):
    river.add(State.QUARANTINED, "resize", [{}])

    def expiry():
        document = jobctl("list", "--json").json
        left = datetime.fromisoformat(document["jobs"][0]["expires_at"]) - from_now()
        return round(left / timedelta(days=1)), document["expiry_assumed"]

    assert expiry() == (7, True)
    Path("jobctl.toml").write_text('[river]\nretention = "30d"')
    assert expiry() == (30, False)


@pytest.mark.parametrize(
    "migration",
    [
        "INSERT INTO river_migration (line, version) VALUES ('main', 9)",
        "ALTER TYPE river_job_state ADD VALUE 'novel'",
    ],
)
def test_a_newer_schema_is_read_and_not_changed(river, migration):
    river.add(State.QUARANTINED, "resize", [{}])
    river.sql(migration)
    before = river.snapshot()

    assert counts() == {("resize", 1, "quarantined"): 1}
    assert "Upgrade jobctl" in jobctl("requeue", "--force", "--yes").text
    assert jobctl("drain-status", "other", "--quiet-for=0", "--ignore=schedules").code == 3
    assert river.snapshot() == before


@pytest.mark.parametrize("version", [3, 5, 6])
def test_an_older_schema_is_read_and_changed(point_at, postgres_url, version):
    river = point_at(River(postgres_url, version=version))
    river.sql("INSERT INTO river_job (kind, args, max_attempts) VALUES ('resize', '{}', 1)")
    river.work(fail=True)

    assert f"schema version {version}" in jobctl("doctor").text
    assert change("requeue")["requeued"] == 1
    assert counts() == {("resize", 1, "ready"): 1}


def test_the_documented_grants_are_enough_and_a_pause_is_told(river):
    river.add(State.QUARANTINED, "resize", [{}, {}])
    river.sql("INSERT INTO river_queue (name) VALUES ('default')")
    river.native("pause", queue="default")
    read, write, discard = documented_grants("river")

    reader = ("--url", new_role(river.sql, *read))
    assert jobctl("doctor", *reader).code == jobctl("workers", *reader).code == 0
    jobs_only = ("--url", new_role(river.sql, "SELECT, UPDATE ON river_job"))
    assert counts(*jobs_only).total() == 2
    assert "GRANT SELECT" in jobctl("doctor", *jobs_only).text
    assert "river_migration" in jobctl("requeue", "--force", "--yes", *jobs_only).text
    assert "is paused" in jobctl("requeue", "--force", "--dry-run", *reader).text
    assert (
        change("requeue", "--limit=1", "--url", new_role(river.sql, *read, *write))["requeued"] == 1
    )
    owner = ("--url", new_role(river.sql, *read, *write, *discard))
    assert change("restore", change("discard", *owner)["archive"], *owner)["restored"] == 1
