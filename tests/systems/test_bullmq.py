"""BullMQ's own traps, with its real producers and workers."""

import os
import shlex
import subprocess
import sys
from contextlib import closing
from datetime import datetime

import pytest

from jobctl.model import State
from tests.contract.shortcuts import counts, drain, emails, ids, listed, requeue
from tests.harnesses.bullmq import BullMQ
from tests.support.bullmq import TOOLS, node
from tests.support.command import jobctl
from tests.support.manual import acl_rules
from tests.support.servers import ROOT, wait_for

pytestmark = pytest.mark.slow
both_releases = pytest.mark.parametrize("queue", [5, 6], indirect=True)
EXAMPLE = ROOT / "examples" / "node"


@pytest.fixture
def queue(request, redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(BullMQ(redis_url, release=getattr(request, "param", 6))) as harness:
        yield harness


def change(*words):
    return jobctl(*words, "--yes", "--json").json


def assert_same_writes(queue, own, ours):
    """Each is run on the store as it is now. Only event times and jobctl's receipts may differ."""

    def outcome(action):
        queue.client.flushdb()
        for key, dumped in saved.items():
            queue.client.restore(key, 0, dumped)
        action()
        return {
            key: [fields for _, fields in value] if key.endswith(b":events") else value
            for key, (value, _) in queue.snapshot().items()
            if b":jobctl:receipt:" not in key
        }

    # A worker takes the marker as it wakes.
    queue.client.delete(queue.key("default:marker"))
    saved = {key: queue.client.dump(key) for key in queue.client.scan_iter()}
    assert outcome(own) == outcome(ours)


def retry(queue, job_id):
    queue.on_job(job_id, "retry", "failed", {"resetAttemptsStarted": True})


def flow(queue, **options):
    """A parent, and its one child, which has failed."""
    [parent] = queue.enqueue("report", [{}], child={"name": "part", "opts": options}, jobId="p")
    [child] = ids("part")
    queue.take("fail", [child])
    return parent, child


@both_releases
@pytest.mark.parametrize("options", [{}, {"lifo": True}, {"priority": 3}], ids=str)
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_requeue_writes_what_retry_does(queue, options, is_paused):
    [job_id] = queue.enqueue("mail", [{}], **options)
    queue.work(fail=True)
    [other] = queue.enqueue("mail", [{}])
    if is_paused:
        queue.on_queue("pause")

    assert_same_writes(queue, lambda: retry(queue, job_id), lambda: requeue(queue, "--force"))

    if is_paused:
        queue.on_queue("resume")
    assert sorted(dict(queue.work())) == [job_id, other]


@both_releases
@pytest.mark.parametrize("knows_release", [True, False])
def test_a_job_requeued_to_an_empty_paused_queue_runs_on_resume(queue, knows_release):
    [first] = queue.add(queue.stranded, "mail", [{}])
    queue.on_queue("pause")
    if not knows_release:
        queue.client.hdel(queue.key("default:meta"), "version")

    assert "is paused" in jobctl("requeue", "--force", "--yes").text
    [second] = queue.enqueue("mail", [{}])
    queue.on_queue("resume")

    assert sorted(dict(queue.work())) == [first, second]


@both_releases
@pytest.mark.parametrize(
    ("options", "method", "words"),
    [
        ({"delay": 60_000, "priority": 2}, ["promote"], ["edit", "--set-due=now"]),
        ({"deduplication": {"id": "a"}}, ["remove"], ["discard", "--state=ready"]),
        ({"delay": 60_000}, ["remove"], ["discard", "--state=scheduled"]),
    ],
    ids=["promote", "remove", "remove-delayed"],
)
def test_a_repair_writes_what_bullmq_does(queue, options, method, words):
    [job_id] = queue.enqueue("mail", [{}], **options)
    queue.on_job(job_id, "log", "a line")

    assert_same_writes(queue, lambda: queue.on_job(job_id, *method), lambda: change(*words, "mail"))


@both_releases
def test_a_failed_child_goes_before_its_failed_parent(queue):
    parent, child = flow(queue, failParentOnFailure=True)
    assert requeue(queue, "--force").json["skipped"] == {"protected": 1}
    with queue.worker() as runs:
        wait_for(lambda: ids("--state", "dead") == [parent])
        assert runs() == []
    queue.client.delete(queue.key("default:stalled-check"))  # it has an expiry
    assert change("requeue", "--id", parent, "--force")["skipped"] == {"protected": 1}
    assert change("discard", "--id", child)["skipped"] == {"protected": 1}

    assert_same_writes(queue, lambda: retry(queue, child), lambda: requeue(queue, "--force"))

    assert change("requeue", "--id", parent, "--force")["skipped"] == {"protected": 1}
    assert list(dict(queue.work())) == [child]
    assert change("requeue", "--id", parent, "--force")["requeued"] == 1
    assert list(dict(queue.work())) == [parent]


def test_a_blocked_flow_is_never_cut_and_a_requeue_releases_it(queue):
    parent, child = flow(queue)

    assert change("discard", "--state", "blocked,quarantined")["skipped"] == {"protected": 2}
    assert change("edit", "report", "--set-name", "summary", "--force")["edited"] == 1
    assert requeue(queue, "--force").code == 0
    assert list(dict(queue.work())) == [child, parent]


def test_a_requeued_job_holds_its_deduplication_id_until_it_ends(queue):
    job_id = queue.add_unique(queue.stranded, "mail", "a")
    requeue(queue, "--force")
    assert queue.enqueue("mail", [{}], deduplication={"id": "a"}) == [job_id]

    archive = change("discard", "--state=ready")["archive"]
    [twin] = queue.enqueue("mail", [{}], deduplication={"id": "a"})
    assert change("restore", archive)["skipped"] == {"unique-conflict": 1}
    assert list(dict(queue.work())) == [twin]
    assert change("restore", archive)["restored"] == 1
    assert list(dict(queue.work())) == [job_id]
    assert not queue.client.exists(queue.key("default:de:a"))


def test_a_job_kept_behind_an_active_one_blocks_the_drain(queue):
    terms = {"deduplication": {"id": "a", "keepLastIfActive": True}}
    queue.take("stall", queue.enqueue("first", [{}], **terms))
    queue.enqueue("second", [{}], **terms)

    assert counts() == {("first", 1, "running"): 1, ("second", 1, "blocked"): 1}
    assert drain(queue, "second").code == 1
    assert change("discard", "--stalled")["skipped"] == {"protected": 1}
    assert change("discard", "--state=blocked")["skipped"] == {"unsupported": 1}


@both_releases
def test_a_schedulers_next_run_stays(queue):
    queue.add_schedule("mail", {"_v": 2})
    [job] = listed()

    assert jobctl("show", job["id"]).code == 0
    assert drain(queue, "mail", "--version=1").code == 0
    assert change("discard", "--state=scheduled")["skipped"] == {"protected": 1}
    assert change("edit", "mail", "--set-due=now")["skipped"] == {"unsupported": 1}
    assert change("edit", "mail", "--set-arg=once=1", "--force")["skipped"] == {"unsupported": 1}


def test_a_renamed_job_stays_quarantined(queue):
    queue.add(State.QUARANTINED, "old", emails(1))

    renamed = change("edit", "old", "--set-name", "new", "--force")
    assert counts() == {("new", 1, "quarantined"): 1}
    assert change("restore", renamed["archive"])["restored"] == 1
    assert counts() == {("old", 1, "quarantined"): 1}


def test_a_restored_job_holds_its_deduplication_id_for_the_rest_of_its_time(queue):
    terms = {"deduplication": {"id": "a", "ttl": 600_000}}
    [job_id] = queue.enqueue("mail", [{}], **terms)

    assert change("restore", change("discard", "--state=ready")["archive"])["restored"] == 1

    assert queue.enqueue("mail", [{}], **terms) == [job_id]
    assert 500 < queue.client.ttl(queue.key("default:de:a")) <= 600


@pytest.mark.parametrize("queue", [5], indirect=True)
def test_an_older_repeatable_job_is_a_schedule_that_stays(queue):
    queue.on_queue("add", "mail", {"_v": 7}, {"repeat": {"pattern": "0 0 29 2 *"}})

    assert drain(queue, "mail", "--version=7").code == 1
    assert drain(queue, "mail", "--version=1").code == 0
    assert change("discard", "--state=scheduled")["skipped"] == {"protected": 1}


def test_a_new_name_and_due_time_are_undone_and_keep_the_order(queue):
    first, second = queue.enqueue("old", emails(2))
    renamed = change("edit", "old", "--set-name", "new", "--force")
    assert counts() == {("new", 1, "ready"): 2}
    assert change("restore", renamed["archive"])["restored"] == 2

    delayed = change("edit", "--id", second, "--set-due", "2h")
    assert counts() == {("old", 1, "ready"): 1, ("old", 1, "scheduled"): 1}
    assert change("restore", delayed["archive"])["restored"] == 1
    assert change("restore", change("discard", "--state=ready")["archive"])["restored"] == 2

    assert jobctl("edit", "old", "--set-queue", "other", "--yes").code == 2
    queue.verify()
    assert list(dict(queue.work())) == [first, second]


def test_a_restore_to_an_obliterated_queue_is_not_overwritten(queue):
    [job_id] = queue.add(queue.stranded, "mail", [{}])
    queue.enqueue("mail", [{}], queue="other")
    archive = change("discard")["archive"]
    queue.on_queue("obliterate")

    assert change("restore", archive)["restored"] == 1
    assert queue.enqueue("mail", [{}]) != [job_id]
    assert ids("--state=quarantined") == [job_id]


@both_releases
def test_a_job_that_stalls_too_often_has_crashed(queue):
    [job_id] = queue.add_stalled("mail", [{}])

    with queue.worker(stalledInterval=20, maxStalledCount=0):
        [job] = wait_for(lambda: listed("--state=dead"))

    assert (job["id"], job["reason"]) == (job_id, "crashed")


def test_a_job_that_is_not_json_is_never_requeued(queue):
    queue.add_corrupt(queue.stranded)

    assert requeue(queue, "--force").json["skipped"] == {"corrupt": 2}


def test_a_removed_job_still_breaks_the_quiet_period_until_events_are_trimmed(queue):
    queue.enqueue("mail", [{}], removeOnComplete=True)
    queue.work()
    assert jobctl("drain-status", "mail").code == 1
    assert jobctl("drain-status", "resize").code == 0

    queue.client.xtrim(queue.key("default:events"), 1, approximate=False)

    result = jobctl("drain-status", "mail")
    assert (result.code, "--wait" in result.text) == (3, True)


def test_a_drain_cannot_be_told_while_a_stalled_worker_is_still_connected(queue):
    queue.add_stalled("mail", [{}])
    assert change("requeue", "--stalled", "--force")["requeued"] == 1
    queue.work()

    assert (drain(queue, "mail").code, drain(queue, "resize").code) == (3, 0)
    queue.native("rest")
    result = wait_for(lambda: (each := drain(queue, "mail")).code == 0 and each)
    assert "lost a stalled job" in result.out


def test_a_queue_that_nobody_uses_cannot_be_told(queue):
    assert drain(queue, "mail").code == 3


def test_a_workers_retention_can_be_declared(queue, tmp_path):
    queue.add(State.DEAD, "mail", [{}])
    assert listed()[0]["expires_at"] is None

    (tmp_path / "jobctl.toml").write_text('[bullmq]\nretention = "7d"\n')

    failed, expires = (datetime.fromisoformat(listed()[0][k]) for k in ("failed_at", "expires_at"))
    assert (expires - failed).days == 7


def test_a_newer_release_is_read_and_not_changed(queue):
    queue.add(queue.stranded, "mail", [{}])
    queue.client.hset(queue.key("default:meta"), "version", "bullmq:7.0.0")

    assert counts() == {("mail", 1, "quarantined"): 1}
    assert "BullMQ 7" in jobctl("requeue", "--force", "--yes").err
    assert drain(queue, "resize").code == 3
    assert counts() == {("mail", 1, "quarantined"): 1}


@both_releases
def test_the_example_decoder_predicts_its_worker(queue):
    for name, payload, version in [
        ("send-email", {"to": "a"}, 1),
        ("send-email", {"to": 7}, 1),
        ("send-email", {"to": "a"}, 2),
        ("gone", {}, 1),
    ]:
        queue.add(State.READY, name, [payload], version=version)
    decoder = ("--registry", f"exec:{shlex.join([node(), str(EXAMPLE / 'decode.js')])}")
    verdicts = {job["id"]: job["verdict"] for job in listed(*decoder)}
    [retrying] = queue.enqueue("gone", [{}], attempts=2, backoff=3_600_000)
    queue.enqueue("gone", [{}], queue="unread")

    with queue.worker(module=str(EXAMPLE / "jobs.js"), name="w1") as runs:
        wait_for(lambda: ids("--state=retrying") == [retrying])
        fleet = jobctl("workers", "--json").json
        outcomes = {job_id: "ok" for job_id, _ in runs()}

    outcomes |= {job["id"]: job["reason"] for job in listed("--state=quarantined")}
    assert (verdicts, len(set(verdicts.values()))) == (outcomes, 4)
    assert listed("--id", retrying)[0]["reason"] == "no-handler"
    assert "will-fail" in jobctl("check", "--json", "--state=retrying").out
    [worker] = fleet["workers"]
    assert (worker["id"][:3], worker["queues"]) == ("w1@", ["default"])
    assert fleet["unserved"] == ["unread"]


def test_the_python_worker_is_seen_and_runs_a_requeued_job(redis_url, monkeypatch):
    node()
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    command = [sys.executable, ROOT / "tests" / "bullmq_app" / "worker.py", redis_url]
    env = os.environ | {"PYTHONPATH": str(TOOLS / "python")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "1\n"
            [job] = wait_for(lambda: listed("--state=quarantined,dead"))
            assert (job["id"], job["reason"]) == ("mail:1", "no-handler")
            assert [w["queues"] for w in jobctl("workers", "--json").json["workers"]] == [["mail"]]
            assert change("requeue", "--force")["requeued"] == 1
            assert process.stdout.readline() == "1\n"
        finally:
            process.kill()


def test_the_documented_privileges_are_enough(queue, monkeypatch, request):
    read, see, write = acl_rules("bullmq").values()
    queue.add(queue.stranded, "mail", [{}], deduplication={"id": "a"})
    queue.add_stalled("mail", [{}])
    request.addfinalizer(lambda: queue.client.acl_deluser("operator"))
    monkeypatch.setenv("JOBCTL_URL", queue.url.replace("//", "//operator:secret@"))

    def grant(rules):
        queue.client.execute_command("ACL", "SETUSER", "operator", *rules.split())

    grant(f"on >secret {read}")
    assert (drain(queue, "resize").code, requeue(queue, "--force", "--dry-run").code) == (0, 0)
    assert "CLIENT LIST" in jobctl("workers").text
    grant(f"{see} {write}")
    assert "CLIENT LIST" not in jobctl("workers").text
    assert change("requeue", "--force")["requeued"] == 1
    assert change("requeue", "--stalled", "--force")["requeued"] == 1
    assert change("edit", "mail", "--set-due=1h")["edited"] == 2
    discarded = change("discard", "--state=scheduled")
    assert discarded["discarded"] == 2, discarded
    result = jobctl("restore", discarded["archive"], "--yes")
    assert result.code == 0, result.text
