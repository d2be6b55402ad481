"""What BullMQ keeps of the recent past, its flows and its spent schedules."""

import shlex
from contextlib import closing
from datetime import timedelta

import pytest

from jobctl.backends.redis import finished_sample
from jobctl.model import State
from tests.contract.shortcuts import counts, emails
from tests.harnesses.base import from_now
from tests.harnesses.bullmq import HOUR_MS, Bull, BullMQ, ms
from tests.support.bullmq import node
from tests.support.command import jobctl
from tests.support.servers import ROOT, wait_for

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "node"
every_release = pytest.mark.parametrize("queue", [4, 5, 6], indirect=True)
with_schedulers = pytest.mark.parametrize("queue", [5, 6], indirect=True)


@pytest.fixture
def queue(request, redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(BullMQ(redis_url, release=getattr(request, "param", 6))) as harness:
        yield harness


def decoder():
    return "--registry=exec:" + shlex.join([node(), str(EXAMPLE / "decode.js")])


def metric(name):
    return jobctl("check", decoder(), "--json").json["metrics"][name]


def backdate_events(queue, age):
    """Make everything that the queue's stream holds this much older."""
    key = queue.key("default:events")
    entries = queue.client.xrange(key)
    queue.client.delete(key)
    for number, (_, fields) in enumerate(entries):
        queue.client.xadd(key, fields, id=f"{ms(from_now() - age)}-{number}")


@pytest.mark.parametrize("is_trimmed", [False, True])
@pytest.mark.parametrize(
    ("queue", "options"),
    [
        (5, {"deduplication": {"id": "a", "ttl": HOUR_MS}}),
        (6, {"deduplication": {"id": "a", "ttl": HOUR_MS}}),
        (4, {"jobId": "a"}),
        (6, {"jobId": "a"}),
    ],
    indirect=["queue"],
)
def test_a_producer_of_duplicates_is_not_quiet(queue, options, is_trimmed):
    queue.enqueue("mail", [{}], timestamp=ms(from_now(minutes=-30)), **options)
    queue.work()
    if is_trimmed:
        queue.client.xtrim(queue.key("default:events"), 1, approximate=False)
    backdate_events(queue, timedelta(minutes=30))
    assert jobctl("drain-status", "mail").code == 0

    queue.enqueue("mail", [{}], **options)

    assert counts() == {}
    assert jobctl("drain-status", "mail").code == 1
    assert jobctl("drain-status", "resize").code == 0


@with_schedulers
def test_duplicates_do_not_make_a_young_queue_look_trimmed(queue):
    queue.enqueue("mail", [{}, {}, {}], deduplication={"id": "a"})
    queue.enqueue("mail", [{}, {}], jobId="b")
    queue.enqueue("mail", [{}, {}], deduplication={"id": "c", "replace": True}, delay=HOUR_MS)
    assert jobctl("drain-status", "resize").code == 0

    queue.client.xdel(key := queue.key("default:events"), queue.client.xrange(key)[0][0])
    assert jobctl("drain-status", "resize").code == 3


def test_a_duplicate_of_a_job_that_has_left_no_trace_may_have_any_name(queue):
    options = {"deduplication": {"id": "a", "ttl": HOUR_MS}, "removeOnComplete": True}
    queue.enqueue("mail", [{}], **options)
    queue.work()
    queue.client.xtrim(queue.key("default:events"), 1, approximate=False)
    backdate_events(queue, timedelta(minutes=30))

    queue.enqueue("mail", [{}], **options)

    assert jobctl("drain-status", "mail").code == 3


@every_release
@pytest.mark.parametrize(("rule", "deleted"), [(True, 4), (1, 3), (False, 0)])
def test_jobs_that_were_refused_and_deleted_are_dropped(queue, rule, deleted):
    queue.enqueue("removed", [{}, {}], removeOnFail=rule)
    queue.enqueue("send-email", [{"to": 1}, {"to": 2}], removeOnFail=rule)
    queue.enqueue("send-email", [{"to": "a"}])

    with queue.worker(module=str(EXAMPLE / "jobs.js")) as runs:
        wait_for(runs)

    assert metric("dropped") == deleted
    assert jobctl("check", decoder()).code != 0


def test_other_failures_and_jobs_that_someone_has_dealt_with_are_not_dropped(queue):
    queue.add(State.DEAD, "send-email", emails(1), removeOnFail=True)
    [discarded] = queue.add(State.QUARANTINED, "send-email", emails(1))
    queue.add(State.QUARANTINED, "send-email", emails(1), removeOnComplete=True)
    assert jobctl("discard", "--id", discarded, "--yes").code == 0
    assert jobctl("requeue", decoder(), "--force", "--yes").code == 0
    assert len(queue.work()) == 1

    assert metric("dropped") == 0


@every_release
@pytest.mark.parametrize(
    ("name", "payload", "options", "code"),
    [
        ("send-email", {"to": "a"}, {}, 0),
        ("send-email", {"address": "a"}, {}, 1),
        ("removed", {}, {}, 1),
        ("removed", {}, {"removeOnComplete": True}, 1),
    ],
)
def test_preflight_judges_jobs_that_have_come_and_gone(queue, name, payload, options, code):
    queue.enqueue(name, [payload], **options)
    queue.work()

    assert jobctl("preflight", decoder(), "--ignore=unseen").code == code


def test_a_rare_name_is_found_among_many_completed_jobs(queue):
    queue.add(State.FINISHED, "removed", [{}])
    queue.seed(State.FINISHED, "send-email", {"to": "a"}, 5000)

    result = jobctl("preflight", decoder(), "--ignore=unseen")

    assert (result.code, "removed" in result.out) == (1, True)


def test_the_read_of_completed_jobs_is_bounded_and_says_so(queue, monkeypatch):
    monkeypatch.setattr(finished_sample, "_MOST_RECENT", 200)
    queue.seed(State.FINISHED, "send-email", {"to": "a"}, 3000)
    queue.client.config_resetstat()

    result = jobctl("preflight", decoder(), "--ignore=unseen")

    assert "only the last were read" in " ".join(result.out.split())
    assert queue.client.info("commandstats")["cmdstat_hmget"]["calls"] < 1000


def flow(name, *children, queue="default"):
    tree = {"name": "send-email", "queueName": queue, "data": {"to": "a"}}
    return tree | {"opts": {"jobId": name}, "children": list(children)}


def relatives(job_id, role):
    return {
        each["id"]: each["state"] for each in jobctl("show", job_id, "--json").json["job"][role]
    }


@every_release
def test_a_parent_is_stuck_while_a_child_has_failed_or_is_gone(queue):
    leaves = [flow(name, queue="leaves") for name in ("good", "bad")]
    queue.native("flow", tree=flow("top", flow("middle", *leaves)))
    queue.native("open", queue="leaves")
    queue.take("complete", ["leaves:good"])
    assert metric("stuck") == 0

    queue.take("fail", ["leaves:bad"], error="boom")

    assert metric("stuck") == 2
    assert relatives("default:middle", "children") == {
        "leaves:bad": "dead",
        "leaves:good": "finished",
    }
    assert relatives("default:middle", "parents") == {"default:top": "blocked"}
    assert "leaves:bad, which has failed" in jobctl("show", "default:middle").out
    assert "default:middle, which is stuck" in jobctl("show", "default:top").out

    queue.on_job("leaves:bad", "retry")
    assert metric("stuck") == 0

    queue.client.delete(queue.key("leaves:bad"))
    assert metric("stuck") == 2
    assert relatives("default:middle", "children")["leaves:bad"] == "gone"


def test_a_running_job_has_its_start(queue):
    [job_id] = queue.add(State.RUNNING, "mail", [{}])

    assert jobctl("show", job_id, "--json").json["job"]["started_at"]


def is_scheduled(name):
    words = ("--quiet-for=0", "--ignore=scheduled,ready,running", "--json")
    return {0: False, 1: True}[jobctl("drain-status", name, *words).code]


def run_to_its_end(queue):
    def is_idle():
        pipe, base = queue.client.pipeline(), queue.key("default:")
        return not pipe.exists(base + "delayed", base + "wait", base + "active").execute()[0]

    with queue.worker():
        wait_for(is_idle)


@with_schedulers
@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("end", ["limit", "endDate"])
def test_a_scheduler_that_has_reached_its_end_is_spent(queue, end, is_kept):
    terms = {"every": 100, end: 2 if end == "limit" else ms(from_now(seconds=2))}
    template = {"name": "mail", "opts": {"removeOnComplete": not is_kept}}
    queue.on_queue("upsertJobScheduler", "mail", terms, template)
    assert is_scheduled("mail")

    run_to_its_end(queue)

    assert queue.client.zcard(queue.key("default:repeat")) == 1
    assert not is_scheduled("mail")


@with_schedulers
def test_a_scheduler_with_runs_left_is_not_spent(queue):
    queue.on_queue("upsertJobScheduler", "mail", {"every": HOUR_MS, "limit": 2}, {"name": "mail"})

    with queue.worker() as runs:
        wait_for(runs)

    assert is_scheduled("mail")


@pytest.mark.parametrize("queue", [4, 5], indirect=True)
@pytest.mark.parametrize("is_kept", [True, False])
def test_an_older_repeatable_job_that_has_reached_its_limit_is_spent(queue, is_kept):
    options = {"repeat": {"every": 100, "limit": 2}, "removeOnComplete": not is_kept}
    queue.on_queue("add", "mail:daily", {}, options)
    assert is_scheduled("mail:daily")

    run_to_its_end(queue)

    assert not is_scheduled("mail:daily")


@pytest.mark.parametrize("release", [4, 5, "bull"])
@pytest.mark.parametrize(("payload", "code"), [({"to": "a"}, 0), ({"to": 1}, 1)])
def test_an_older_repeatable_job_is_judged_by_its_next_run(redis_url, release, payload, code):
    is_bull = release == "bull"
    with closing(Bull(redis_url) if is_bull else BullMQ(redis_url, release=release)) as queue:
        repeat = {"cron" if is_bull else "pattern": "0 0 29 2 *"}
        queue.on_queue("add", "send-email", payload, {"repeat": repeat, "jobId": "daily"})

        result = jobctl("decode", "--url", redis_url, decoder())

    assert (result.code, "unchecked" in result.out) == (code, False)


@pytest.mark.parametrize("queue", [5], indirect=True)
def test_an_older_repeatable_job_keeps_its_payload_once_a_scheduler_has_taken_it_over(queue):
    options = {"repeat": {"every": HOUR_MS, "immediately": True}}
    queue.on_queue("add", "send-email", {"to": "a"}, options)
    with queue.worker() as runs:
        wait_for(runs)

    assert jobctl("decode", decoder()).code == 0


def test_a_key_of_no_known_kind_is_searched_and_listed(queue):
    queue.add(State.BLOCKED, "send-email", emails(1), jobId="own-id")
    queue.add(State.RUNNING, "send-email", emails(1), deduplication={"id": "id"})
    queue.add_schedule("send-email", {})
    queue.add(State.DEAD, "send-email", emails(1))
    assert jobctl("discard", "--state=dead", "--yes").code == 0
    assert "unknown keys" not in jobctl("doctor").out
    assert jobctl("drain-status", "resize").code == 0

    queue.client.rpush(queue.key("default:overflow"), '{"name": "resize"}')

    # After the queue comes a job's id, which may be made of a payload value.
    listed = jobctl("doctor").out
    assert ("bull:default:* (1)" in listed, "overflow" in listed) == (True, False)
    assert jobctl("drain-status", "resize").code == 3


def test_a_busy_healthy_queue_passes_though_its_events_are_trimmed(queue, tmp_path):
    (folder := tmp_path / "schemas").mkdir()
    (folder / "send-email.json").write_text('{"type": "object", "required": ["to"]}')
    queue.client.hset(queue.key("default:meta"), "opts.maxLenEvents", 100)
    queue.enqueue("send-email", emails(200), removeOnComplete=10)
    queue.work()
    assert jobctl("manifest", "write", f"--registry={folder}").code == 0

    with queue.worker():
        result = jobctl("preflight", f"--registry={folder}")
        assert result.code == 0, result.out
        assert jobctl("check", f"--registry={folder}").code == 0
        assert jobctl("drain-status", "resize").code == 3
        assert jobctl("drain-status", "resize", "--quiet-for=1s", "--wait=60s").code == 0
