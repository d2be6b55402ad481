"""What is Headgate's own, on both of its stores."""

# Fixtures are imported by name.
# ruff: noqa: F811

from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from jobctl.model import REQUEUE, Selection, SkipReason, State
from tests.contract.conftest import registry  # noqa: F401
from tests.contract.shortcuts import counts, drain, emails, ids, listed, parked_ids
from tests.harnesses.base import from_now
from tests.harnesses.headgate import OnPostgres, OnRedis, ms
from tests.support.command import jobctl
from tests.support.headgate_fixtures import after, open_queue, queue  # noqa: F401
from tests.support.redis_keys import without_receipts
from tests.support.servers import wait_for
from tests.support.sql import new_role
from tests.support.stores import opened

NAME = "send-email"


def requeue(*words):
    return jobctl("requeue", "--state", "quarantined,dead", "--force", "--yes", "--json", *words)


def test_each_parked_job_has_its_reason(queue):
    def park(outcome, error=None):
        made = queue.enqueue(NAME, emails(1))
        queue.take(outcome, made, error=error)
        return made[0]

    expected = {
        queue.add(State.DEAD, NAME, emails(1), error="boom")[0]: ("dead", "exhausted", "boom"),
        park("skip", "deadline exceeded"): ("dead", "expired", "deadline exceeded"),
        park("skip"): ("dead", "archived", None),
        park("undecodable", "malformed"): ("quarantined", "undecodable", "malformed"),
        queue.add_crashed(NAME, [{}])[0]: ("dead", "crashed", "lease expired without ack"),
    }

    jobs = listed()

    assert {job["id"]: (job["state"], job["reason"], job["error"]) for job in jobs} == expected
    assert [job["reason"] for job in jobs if not job["expires_at"]] == ["crashed"]


def test_an_error_from_an_earlier_run_is_not_the_cause(queue):
    [job_id] = queue.add(State.DEAD, NAME, emails(1), error="boom")
    queue.edit(job_id, finalized_at_ms=ms(from_now(minutes=1)))

    shown = jobctl("show", job_id, "--json").json["job"]

    assert (shown["reason"], shown["error"]) == ("archived", None)
    assert [(each["event"], each["error"]) for each in shown["history"]] == [("retry", "boom")]


def test_time_decides_what_is_ready_and_what_has_stalled(queue):
    [running] = queue.add(State.RUNNING, NAME, emails(1))
    due, distant = queue.add(State.SCHEDULED, NAME, emails(2))
    queue.edit(running, lease_expires_at_ms=1)
    queue.edit(due, scheduled_at_ms=1)
    queue.edit(distant, scheduled_at_ms=2**63 - 1)

    states = {running: "running", due: "ready", distant: "scheduled"}
    assert {job["id"]: job["state"] for job in listed()} == states
    assert counts() == {(NAME, 1, state): 1 for state in states.values()}
    assert "1 job stalled under a silent worker. Any live worker" in drain(queue, NAME).text
    assert jobctl("status", "--json").json["stalled"] == 1
    assert [(job["id"], job["holder"]) for job in listed("--stalled")] == [(running, "harness")]


def test_the_version_is_the_envelopes_whatever_the_payload_holds(queue):
    queue.add(State.QUARANTINED, NAME, [{"_v": 7}, b"\x08\x96\x01\xff", b""], version=2)

    assert counts() == {(NAME, 2, "quarantined"): 3}
    assert requeue().json["requeued"] == 3


def test_a_schedule_blocks_version_one_alone_even_while_paused(queue):
    queue.add_schedule(NAME, {"_v": 2}, paused=True)

    assert [drain(queue, NAME, "--version", version).code for version in "12"] == [1, 0]


def test_check_cannot_tell_without_a_registry(queue):
    queue.enqueue("removed", [{}])

    result = jobctl("check")

    assert result.code == 3
    assert "unknown kind" in result.text


def test_an_encrypted_payload_is_unchecked_with_its_key_id(queue, registry):
    [secret] = queue.add(State.QUARANTINED, NAME, emails(1), version=2, encrypted=True)
    queue.add(State.QUARANTINED, NAME, [b"HGEC\x01\x00\x09short"], version=2)

    findings = jobctl("decode", "--json").json["findings"]

    assert {each["verdict"]: each["detail"] for each in findings} == {
        "unchecked": "payload is encrypted with the key 'cards-2026'",
        "undecodable": "encrypted payload is cut short",
    }
    assert "cards-2026" in jobctl("show", secret).text
    assert jobctl("requeue", "--yes", "--json").json["requeued"] == 0
    assert jobctl("requeue", "--yes", "--json", "--allow", "unchecked").json["requeued"] == 1


def test_a_requeue_leaves_what_headgates_retry_leaves(queue):
    made = []
    for state in (State.QUARANTINED, State.DEAD):
        for fields in (
            {"retention_ms": 0},
            {"queue": "a:b", "partition_key": "c:d", "tags": ["x", "y"]},
            {"sticky_worker": "worker-1"},
            {"fingerprint": ""},
            {"unique_key": f"live-{state}"},
            {"unique_key": f"window-{state}", "unique_window_ms": 3_600_000},
            {"deadline_ms": ms(from_now(days=1))},
        ):
            made += queue.add(state, NAME, emails(1), **fields)
    made += queue.add(State.DEAD, NAME, emails(1), queue="deleted")
    queue.native("delete_queue", queue="deleted")
    queue.native("promote")

    natively = after(queue, lambda: queue.native.one_at_a_time("retry", made))

    assert after(queue, requeue) == natively != after(queue, lambda: None)


def test_a_discard_leaves_what_headgates_delete_leaves_and_is_undone(queue):
    made = queue.add(State.QUARANTINED, NAME, emails(2), tags=["x", "y"])
    made += queue.add_crashed(NAME, [{}, {}], tags=["x"])
    discard = ("discard", "--state", "quarantined,dead", "--yes", "--archive")
    before = queue.snapshot()

    assert jobctl(*discard, "first.jsonl").code == 0
    assert jobctl("restore", "first.jsonl").code == 0

    assert without_receipts(queue.snapshot()) == before
    natively = after(queue, lambda: [queue.native("delete", id=each) for each in made])
    assert after(queue, lambda: jobctl(*discard, "second.jsonl")) == natively


def test_an_archive_of_a_live_job_is_refused(queue):
    queue.add(State.QUARANTINED, NAME, emails(1))
    jobctl("discard", "--yes", "--archive", "saved.jsonl")
    archive = Path("saved.jsonl")
    head, mark, record = archive.read_text().partition('"record"')
    archive.write_text(head + mark + record.replace('"undecodable"', '"available"'))

    assert jobctl("restore", archive, "--json").json["skipped"] == {"corrupt": 1}
    assert ids() == []


def test_an_exhausted_job_gets_one_more_run_and_keeps_its_history(queue):
    """Field case 17."""
    [job_id] = queue.add(State.DEAD, NAME, emails(1), error="first")

    requeue()
    queue.take("retry", [job_id], error="second")

    shown = jobctl("show", job_id, "--json").json["job"]
    assert (shown["state"], shown["attempts"]) == ("dead", 2)
    assert [each["error"] for each in shown["history"]] == ["first", "second"]


def test_the_plan_names_a_paused_queue_and_a_stale_checkpoint(queue):
    queue.add(State.QUARANTINED, NAME, emails(1), error="checkpoint records step `a`")
    queue.native("pause_queue", queue="default")

    plan, doctor = requeue("--dry-run").text, jobctl("doctor").text

    assert "'default' is paused" in plan and "earlier steps" in plan
    assert "'default' is paused" in doctor


def workers():
    return jobctl("workers", "--json").json


@pytest.mark.slow
def test_workers_are_listed_with_the_queues_that_nobody_reads(queue, monkeypatch):
    for name in ("default", "forgotten"):
        queue.enqueue(NAME, emails(1), sticky_worker="another", queue=name)
    queue.add(State.QUARANTINED, NAME, emails(1))
    assert (workers()["workers"], workers()["unserved"]) == ([], ["default", "forgotten"])
    assert requeue("--dry-run").text.count("No live worker reads the queue 'default'") == 1

    with queue.native.worker():
        wait_for(lambda: workers()["workers"], what="a heartbeat")
        [worker] = workers()["workers"]
        assert (worker["state"], worker["queues"]) == ("live", ["default", "mail"])
        assert worker["pid"] and worker["started_at"] <= worker["seen_at"]
        assert jobctl("status", "--json").json["unserved"] == ["forgotten"]
        assert requeue("--wait", "1m").json["requeued"] == 1

    monkeypatch.setattr("jobctl.systems.headgate.workers.SILENCE", timedelta(0))
    assert [each["state"] for each in workers()["workers"]] == ["silent"]
    assert workers()["unserved"] == ["default", "forgotten"]
    monkeypatch.setattr("jobctl.systems.headgate.workers.KEPT_FOR", 0)
    assert workers()["workers"] == []


def test_a_job_that_succeeded_without_a_trace_leaves_the_quiet_period_in_doubt(queue, monkeypatch):
    queue.enqueue("kept", [{}], queue="a:b")
    queue.work()
    assert jobctl("drain-status", NAME).code == 0

    queue.enqueue(NAME, [{}], queue="a:b", retention_ms=0)
    queue.work()

    result = jobctl("drain-status", NAME)
    assert (result.code, "retention_ms" in result.text) == (3, True)
    assert jobctl("drain-status", NAME, "--ignore", "unseen").code == drain(queue, NAME).code == 0
    store = f"jobctl.systems.headgate.{queue.engine}.HeadgateStore"
    monkeypatch.setattr(f"{store}.now", lambda _: from_now(minutes=7))
    assert [jobctl("drain-status", NAME, "--quiet-for", s).code for s in ("5m", "1h")] == [0, 3]


def test_a_redis_database_with_only_a_list_of_queues_cannot_tell(redis_url):
    with closing(OnRedis(redis_url)):
        result = jobctl("drain-status", NAME, "--url", redis_url)

    assert (result.code, "live queue" in result.text) == (3, True)


def test_what_a_role_may_not_read_is_a_gap_and_no_error(postgres_url, monkeypatch):
    with closing(OnPostgres(postgres_url)) as queue:
        queue.enqueue("other", [{}])
        tables = "headgate_job, headgate_schedule, headgate_schema_migration"
        monkeypatch.setenv("JOBCTL_URL", new_role(queue.sql, f"SELECT ON {tables}"))

        assert (workers()["unserved"], len(workers()["cannot_see"])) == (None, 1)
        assert "Grant SELECT on headgate_queue_counter" in jobctl("drain-status", NAME).text


def planned(store):
    return list(
        store.jobs(Selection(states=frozenset({State.DEAD, State.QUARANTINED})), details=True)
    )


def test_crashed_jobs_stay_when_another_has_joined_them_since_the_plan(queue):
    late = queue.enqueue(NAME, [{}], scheduled_at_ms=ms(from_now(hours=1)))
    crashed = queue.add_crashed(NAME, [{}, {}])
    [other] = queue.add_crashed(NAME, emails(1))
    assert f"with that fingerprint run: {late[0]}." in requeue("--dry-run").text
    with opened(queue.url) as store:
        jobs = planned(store)
        queue.native("sweep")

        skipped = store.apply(jobs, REQUEUE)

    assert skipped == dict.fromkeys(crashed, SkipReason.CHANGED)
    assert ids("--state", "ready") == [other]
    assert requeue().json["requeued"] == 3
    queue.verify()


def test_crashed_jobs_stay_together_when_one_is_skipped(queue):
    overdue, twin = queue.add_crashed(NAME, [{}, {}])
    with opened(queue.url) as store:
        jobs = planned(store)
        queue.edit(overdue, deadline_ms=1)
        skipped = store.apply(jobs, REQUEUE)

    assert skipped == {overdue: SkipReason.EXPIRED, twin: SkipReason.CHANGED}
    assert requeue().json["skipped"] == {"expired": 1, "bundle-held-back": 1}
    jobctl("discard", "--id", overdue, "--yes")
    assert requeue().json["requeued"] == 1
    assert [job_id for job_id, _ in queue.work()] == [twin]


def test_a_large_bundle_moves_whole(queue):
    made = queue.enqueue(NAME, [{}] * 1100, scheduled_at_ms=ms(from_now(hours=1)))
    made += queue.add_crashed(NAME, [{}])
    queue.native("sweep")

    assert requeue("--limit", "1000").json["requeued"] == 0
    assert requeue("--id", made[0]).json["requeued"] == 1101
    assert parked_ids() == []
    queue.verify()


def test_crashed_jobs_with_no_fingerprint_move_alone(queue):
    first, second = queue.add_crashed(NAME, emails(2), fingerprint="")

    assert requeue("--id", first).json["requeued"] == 1

    assert [job_id for job_id, _ in queue.work()] == [first]
    assert ids() == [second]


def test_a_release_does_not_make_two_live_jobs_with_one_unique_key(queue):
    crashed = queue.add_crashed(NAME, emails(1), unique_key="k")
    queue.enqueue(NAME, [{}], unique_key="k")

    assert requeue().json["skipped"] == {"unique-conflict": 1}
    queue.work()
    assert requeue().json["requeued"] == 1
    with pytest.raises(AssertionError, match=crashed[0]):
        queue.enqueue(NAME, [{}], unique_key="k")


def test_a_job_waits_for_the_release_of_its_fingerprint(queue):
    [stranded] = queue.add(State.QUARANTINED, NAME, [{}])
    queue.add_crashed(NAME, [{}])

    result = requeue("--id", stranded)

    assert result.json["skipped"] == {"protected": 1}
    assert "crashed jobs first" in result.text
    assert [requeue().json["requeued"] for _ in range(2)] == [1, 1]
    assert len(queue.work()) == 2


def test_the_move_itself_checks_what_the_plan_checked(queue):
    overdue, blocked, held, edited, plain = queue.add(State.QUARANTINED, NAME, emails(5))
    queue.edit(held, unique_key=b"\x01Gheld")
    twins = [queue.add_unique(State.QUARANTINED, NAME, "twin") for _ in range(2)]
    with opened(queue.url) as store:
        jobs = sorted(planned(store), key=lambda job: job.id == twins[1])
        queue.edit(overdue, deadline_ms=1)
        queue.edit(edited, schema_version=2)
        queue.add_crashed(NAME, emails(1, 1))
        live = queue.add_unique(State.READY, NAME, "held")

        skipped = store.apply(jobs, REQUEUE)

    assert skipped == {
        overdue: SkipReason.EXPIRED,
        blocked: SkipReason.PROTECTED,
        held: SkipReason.CONFLICT,
        twins[1]: SkipReason.CONFLICT,
        edited: SkipReason.CHANGED,
    }
    assert ids("--state", "ready") == sorted([plain, twins[0], live])
    queue.verify()


def test_two_installations_are_listed_and_kept_apart(open_queue, monkeypatch):
    first, second = open_queue("a:idx:b*"), open_queue('Shop "2"')
    first.add(State.QUARANTINED, NAME, emails(1), queue="x:idx:y")
    second.add(State.QUARANTINED, NAME, emails(2))

    assert requeue().json["requeued"] == 2
    assert requeue("--namespace", "a:idx:b*").json["requeued"] == 1
    assert (len(first.work()), len(second.work())) == (1, 2)
    monkeypatch.delenv("JOBCTL_NAMESPACE")
    assert jobctl("status").text.count("--system headgate --namespace") == 2


@pytest.mark.parametrize(
    ("setting", "word"), [(("maxmemory", 1), "memory"), (("min-replicas-to-write", 1), "replicas")]
)
def test_a_write_that_redis_refuses_is_not_in_doubt(redis_url, setting, word):
    with closing(OnRedis(redis_url)) as queue:
        queue.add(State.QUARANTINED, NAME, emails(2))
        before = queue.snapshot()
        queue.client.config_set(*setting)
        try:
            result = requeue("--url", redis_url)
        finally:
            queue.client.config_set(setting[0], 0)

        assert (result.code, result.json["skipped"]) == (3, {"refused": 2})
        assert word in result.err
        assert queue.snapshot() == before
