"""What is particular to BackWave, on both engines and in every schema version."""

import uuid
from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from jobctl.model import DISCARD, PARKED, Selection, SkipReason, State
from tests.harnesses.backwave import BackWave
from tests.support.command import jobctl
from tests.support.sql import Sql
from tests.support.stores import opened

FORCE = ("--force", "--yes")


@pytest.fixture(params=["postgres", "sqlite"])
def url(request, monkeypatch):
    url = request.getfixturevalue(f"{request.param}_url")
    monkeypatch.setenv("JOBCTL_URL", url)
    return url


@pytest.fixture
def install(url):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(BackWave(url, **options)))


@pytest.fixture
def queue(install):
    return install()


def parked(queue, **settings):
    with opened(queue.url, system="backwave", **settings) as store:
        return list(store.jobs(Selection(states=PARKED), details=True))


def table(queue, name, where="true"):
    with queue.sql.turn:
        cursor = queue.sql.connection.execute(f"SELECT * FROM {queue.prefix}{name} WHERE {where}")
        names = [each[0] for each in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]


def cancel_child(queue, parent, name, workflow=None):
    """A job that was waiting for `parent`, as BackWave leaves it when that one fails."""
    [child] = queue.add(State.FINISHED, name, [{}])
    queue.run(
        "UPDATE @jobs SET state = 4, terminal_cause = 'parent-failure:Quarantined',"
        " terminal_at = (SELECT terminal_at FROM @jobs WHERE job_id = ?) WHERE job_id = ?",
        *(parent, child),
    )
    if workflow:
        queue.run(
            "UPDATE @jobs SET workflow_id = ? WHERE job_id IN (?, ?)", workflow, parent, child
        )
        queue.run("INSERT INTO @workflow_edges VALUES (?, ?, ?)", workflow, parent, child)
    return child


def new_workflow(queue):
    workflow = str(uuid.uuid4())
    queue.run(
        f"INSERT INTO @workflows (workflow_id, created_at) VALUES (?, {queue.time()})", workflow
    )
    return workflow


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_a_requeue_makes_the_native_writes_and_no_others(install, version):
    queue = install(namespace="shop_queue", version=version)
    ids = queue.add(State.QUARANTINED, "send-email", [{"To": "a"}, {"To": "b"}])
    has_retry_cause = "retry_cause" in table(queue, "jobs")[0]
    queue.run(f"UPDATE @jobs SET cancel_requested = true{', retry_cause = 1' * has_retry_cause}")
    # Retention has purged the newest transitions, so their positions are spent but not in the log.
    [purged] = queue.add(State.FINISHED, "other", [{}])
    queue.run("DELETE FROM @job_transitions WHERE job_id = ?", purged)
    queue.run("DELETE FROM @jobs WHERE job_id = ?", purged)
    jobs, before = table(queue, "jobs"), queue.snapshot()

    assert jobctl("requeue", "send-email", *FORCE).code == 0

    audit = table(queue, "operator_audit")
    now = audit[0]["recorded_at"]
    reset = {"state": 0, "attempt": 0, "due_time": now, "cancel_requested": False}
    erased = ["terminal_at", "terminal_cause", *["retry_cause"] * has_retry_cause]
    assert sorted(table(queue, "jobs"), key=lambda job: job["sequence"]) == [
        job | reset | dict.fromkeys(erased) for job in jobs
    ]
    assert [(a["actor"], a["action"], a["target"], a.get("detail")) for a in audit] == [
        ("jobctl", 1, job_id, None) for job_id in ids
    ]
    spent = 9 if queue.sql.is_postgres or version > 1 else 6
    step = {"ordinal": 3, "recorded_at": now, "state": 0, "attempt": 0, "failure_detail": None}
    assert table(queue, "job_transitions", "ordinal > 2 ORDER BY position") == [
        {"job_id": job["job_id"], "position": spent + n, **step} for n, job in enumerate(jobs, 1)
    ]
    written = (
        "jobs",
        "job_transitions",
        "operator_audit",
        "transition_position",
        "sqlite_sequence",
    )
    changed = [name for name, rows in queue.snapshot().items() if rows != before[name]]
    assert all(name.endswith(written) for name in changed)
    queue.verify()
    assert len(queue.work()) == 2


@pytest.mark.parametrize(("before", "first_after"), [(63, 0), (64, 1), (80, 0)])
def test_history_is_trimmed_to_the_default_cap_unless_that_was_raised(queue, before, first_after):
    queue.add(State.QUARANTINED, "send-email", [{}])
    for _ in range(before - 3):
        queue.record("true")
    assert jobctl("requeue", *FORCE).code == 0
    ordinals = queue.run("SELECT min(ordinal), max(ordinal) FROM @job_transitions")
    assert ordinals == [(first_after, before)]


def test_with_history_off_none_is_written_and_a_recent_success_still_counts(queue):
    queue.add(State.QUARANTINED, "send-email", [{}])
    queue.add(State.FINISHED, "report", [{}])
    queue.run("DELETE FROM @job_transitions")
    assert jobctl("requeue", *FORCE).code == 0
    assert (len(table(queue, "job_transitions")), len(table(queue, "operator_audit"))) == (0, 1)
    drain = jobctl("drain-status", "report")
    assert drain.code == 1
    assert "quiet period" in drain.text


def test_workers_are_sent_the_hint(postgres_url):
    with closing(BackWave(postgres_url, "shop")) as queue:
        queue.add(State.QUARANTINED, "send-email", [{}], queue="mail")
        queue.sql("LISTEN shop_hints")
        jobctl("requeue", *FORCE, "--url", postgres_url)
        [hint] = queue.sql.connection.notifies(timeout=60, stop_after=1)
    assert hint.payload == "mail"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("UPDATE @schema_version SET version = 6", "version 6"),
        ("ALTER TABLE @operator_audit DROP COLUMN detail", "operator_audit.detail"),
        ("DROP TABLE @job_transitions", "job_transitions"),
    ],
)
def test_a_schema_that_jobctl_does_not_know_is_read_and_never_written(queue, change, named):
    [job_id] = queue.add(State.QUARANTINED, "send-email", [{}])
    queue.run(change)
    before = queue.snapshot()
    assert jobctl("quarantine", "list", "--json").json["total"] == 1
    assert jobctl("show", job_id).code == 0
    assert named in jobctl("doctor").text
    for command in (("requeue", *FORCE), ("discard", "send-email", "--yes")):
        result = jobctl(*command)
        assert (result.code, queue.snapshot()) == (3, before)
        assert named in result.text


def test_a_state_code_from_a_newer_version_blocks_a_drain(queue):
    queue.add(State.READY, "send-email", [{}])
    queue.run("UPDATE @jobs SET state = 7")
    assert jobctl("drain-status", "send-email", "--json").json["in_flight"] == 1
    assert jobctl("list", "--json").json["jobs"][0]["native_state"] == "7"


def test_the_reason_comes_from_the_terminal_cause(queue):
    name = "it's odd"
    causes = [
        (State.QUARANTINED, f"no handler registered for wire name '{name}'", "no-handler"),
        (State.QUARANTINED, f"payload for wire name '{name}' no longer decodes: x", "undecodable"),
        (State.QUARANTINED, "A cause from a later release.", None),
        (State.DEAD, "Lease expired on attempt 10 (attempt ceiling reached).", "crashed"),
        (State.DEAD, "Lease relinquished on attempt 3 (attempt ceiling reached).", "crashed"),
        (State.DEAD, f"no handler registered for wire name '{name}'", "exhausted"),
    ]
    for state, cause, _ in causes:
        queue.add(state, name, [{}], error=cause)
    assert [(job.state, job.error, job.reason) for job in parked(queue)] == causes


def test_the_purge_time_is_assumed_until_the_retention_is_stated(queue):
    [job_id] = queue.add(State.DEAD, "send-email", [{}])

    def kept_for():
        job = jobctl("show", job_id, "--json").json["job"]
        start, end = (datetime.fromisoformat(job[key]) for key in ("failed_at", "expires_at"))
        return end - start, job["expiry_assumed"]

    assert kept_for() == (timedelta(days=14), True)
    Path("jobctl.toml").write_text('[backwave]\nretention = "30d"')
    assert kept_for() == (timedelta(days=30), False)
    assert parked(queue, retention="0")[0].expires_at is None


def test_a_workflow_member_is_kept_until_all_have_ended_and_is_not_discarded(queue):
    member = queue.add_expiring("send-email", 60)
    queue.add(State.READY, "sibling", [{}])
    queue.run("UPDATE @jobs SET workflow_id = ?", new_workflow(queue))
    assert parked(queue)[0].expires_at is None
    queue.work()
    [job] = parked(queue)
    assert job.expires_at - job.failed_at > timedelta(days=27)
    with opened(queue.url) as store:
        assert store.apply([job], DISCARD) == {member: SkipReason.PROTECTED}


def test_the_plan_names_a_paused_queue_and_children_that_will_not_come_back(queue):
    workflow = new_workflow(queue)
    [member], [plain], [unplanned] = (
        queue.add(State.QUARANTINED, name, [{}], queue="mail") for name in ("a", "a", "b")
    )
    child = cancel_child(queue, member, "child", workflow)
    lost = [child, cancel_child(queue, child, "grandchild", workflow)]
    # A worker parks its whole batch at one instant, so nothing says whose child this is.
    unproven = cancel_child(queue, unplanned, "d")
    assert "whose" not in jobctl("requeue", "a", "--dry-run", "--force").text
    queue.run(
        "UPDATE @jobs SET terminal_at = (SELECT terminal_at FROM @jobs WHERE job_id = ?)"
        " WHERE job_id = ?",
        *(unplanned, plain),
    )
    queue.run("INSERT INTO @queue_limits (queue, paused) VALUES ('mail', true), ('idle', true)")

    plan = jobctl("requeue", "a", "--dry-run", "--force").text
    assert [job_id in plan for job_id in (*lost, unproven)] == [True, True, False]
    assert "whose child" in " ".join(plan.split())
    assert "'mail' is paused" in plan
    assert "idle" not in plan


def test_a_restored_handler_is_recovered_with_the_manifest(queue, tmp_path):
    queue.add(State.QUARANTINED, "send-email", [{"To": "a"}] * 2)
    manifest = Path("jobs.manifest")
    recover = ("requeue", "send-email", "--registry", "jobs.manifest", "--yes", "--json")
    manifest.write_text("charge => Shop.Jobs.Charge\r\n")
    assert jobctl(*recover, "--allow", "unchecked").json["skipped"] == {"no-handler": 2}

    manifest.write_text("charge => Shop.Jobs.Charge\r\nsend-email => Shop.Jobs.SendEmail\r\n")
    refused = jobctl(*recover).json
    assert refused["skipped"] == {"unchecked": 2}
    assert "add --allow unchecked" in refused["skips"][0]["next_step"]
    result = jobctl(*recover, "--allow", "unchecked")
    assert (result.code, result.json["requeued"]) == (0, 2)
    assert "no handler registered for wire name" in (tmp_path / "journal.jsonl").read_text()
    assert [payload for _, payload in queue.work()] == [{"To": "a"}] * 2


def test_show_has_the_transitions_and_the_latest_stack_trace(queue):
    [job_id] = queue.add(State.DEAD, "send-email", [{}])
    queue.run("UPDATE @job_transitions SET failure_detail = 'Shop.Declined: no' WHERE state = 5")
    job = jobctl("show", job_id, "--json").json["job"]
    assert [each["event"] for each in job["history"]] == ["Scheduled", "Leased", "DeadLettered"]
    assert job["traceback"] == "Shop.Declined: no"


def test_leases_show_the_workers_and_a_lapsed_one_is_left_to_backwave(queue):
    stalled, *_ = queue.add(State.RUNNING, "send-email", [{}] * 3, queue="mail")
    queue.add(State.READY, "send-email", [{}], queue="idle")
    queue.run(f"UPDATE @jobs SET lease_expiry = {queue.time(seconds=-1)} WHERE sequence < 3")
    queue.run("UPDATE @jobs SET lease_owner = 'gone' WHERE sequence = 1")

    fleet = jobctl("workers", "--json").json
    assert [(each["id"], each["state"], each["queues"]) for each in fleet["workers"]] == [
        ("gone", "silent", ["mail"]),
        ("worker", "live", ["mail"]),
    ]
    assert fleet["unserved"] is None
    assert jobctl("status", "--json").json["stalled"] == 2
    assert jobctl("show", stalled, "--json").json["job"]["holder"] == "gone"
    for words, code in (("drain-status send-email", 1), ("requeue --stalled --force --yes", 2)):
        result = jobctl(*words.split())
        assert result.code == code
        assert "Any live worker takes back" in " ".join(result.text.split())


def test_another_tool_s_version_table_is_not_a_queue(url):
    with Sql(url) as sql:
        prefix = "" if sql.is_postgres else "app_"
        sql(f"CREATE TABLE {prefix}schema_version (version integer)")
        sql(f"CREATE TABLE {prefix}jobs (job_id integer, wire_name text)")
    result = jobctl("status")
    assert result.code == 3
    assert "No queue found" in result.text


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_waiting_job_is_cancelled_as_backwave_does_it_and_restored(queue, is_purged):
    [job_id] = queue.add(State.RETRYING, "send-email", [{}])
    [before] = table(queue, "jobs")

    done = jobctl("discard", "send-email", "--state", "retrying", "--yes", "--json").json

    [audit] = table(queue, "operator_audit")
    cancelled = {"state": 4, "terminal_at": audit["recorded_at"], "terminal_cause": "jobctl"}
    assert table(queue, "jobs") == [before | cancelled]
    assert (audit["action"], audit["target"]) == (0, job_id)
    assert queue.run("SELECT state, attempt FROM @job_transitions WHERE ordinal = 3") == [(4, 1)]
    for name in ("job_transitions", "jobs") * is_purged:
        queue.run(f"DELETE FROM @{name}")
    assert jobctl("restore", done["archive"], "--yes").code == 0
    assert table(queue, "jobs") == [before]
    queue.verify()


def test_what_backwave_does_not_allow_or_cannot_undo_is_left(queue):
    queue.add(State.BLOCKED, "child", [{}])
    queue.run("UPDATE @jobs SET state = 0 WHERE wire_name = 'parent'")
    before = queue.snapshot()

    skips = jobctl("discard", "--state", "ready,blocked", "--yes", "--json").json["skips"]

    assert {each["wire_name"]: each["detail"] for each in skips} == {
        "child": "it waits for other jobs",
        "parent": "other jobs wait for it",
    }
    for flag in ("--set-name=x", "--set-queue=x", "--set-due=1h", "--set-arg=x=1"):
        assert jobctl("edit", "parent", flag, *FORCE).code == 2
    assert queue.snapshot() == before
