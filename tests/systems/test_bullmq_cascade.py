"""`discard --cascade` and `--schedules` on BullMQ, with its real producers and workers."""

import json
from pathlib import Path

import pytest

from jobctl.backends.redis import RedisServer
from jobctl.errors import StoreDown
from jobctl.operations import discard
from tests.contract.shortcuts import drain, ids, listed
from tests.harnesses.bullmq import HOUR_MS
from tests.support.command import jobctl
from tests.support.manual import acl_rules
from tests.support.redis_keys import without_receipts
from tests.support.servers import wait_for
from tests.systems.test_bullmq import both_releases, change, queue

__all__ = ["queue"]
pytestmark = pytest.mark.slow
WAITING = "--state=ready,scheduled,blocked,dead"


def node(name, job_id, *children, queue="default", **options):
    tree = {"name": name, "queueName": queue, "data": {}, "opts": {"jobId": job_id, **options}}
    return tree | ({"children": children} if children else {})


def add_flow(queue, tree):
    queue.queues = queue.queues | {"parts"}
    queue.native("flow", tree=tree)


def add_report(queue):
    """A flow of three levels, in two queues."""
    section = node("section", "s", node("part", "b"), node("part", "c", queue="parts"))
    add_flow(queue, node("report", "r", node("part", "a"), section))


def stored(queue):
    """The store, but for what only tells workers and listeners that something has happened."""
    keys = without_receipts(queue.snapshot())
    return {k: v for k, v in keys.items() if not k.endswith((b":events", b":marker"))}


def run_all(queue):
    done = []
    while some := queue.work():
        done += [job_id for job_id, _ in some]
    return done


@both_releases
def test_a_handler_with_a_flow_and_a_scheduler_is_retired_and_brought_back(queue):
    add_flow(queue, node("report", "r", node("part", "a"), node("part", "b"), node("part", "c")))
    queue.take("complete", ["default:a"])
    queue.on_queue("upsertJobScheduler", "often", {"every": 100}, {"name": "report", "data": {}})
    before = stored(queue)

    # Each step is the one that jobctl suggests.
    suggested = jobctl("drain-status", "report", "--quiet-for=0").text.split("Next: jobctl ")[1]
    words = suggested.split()
    assert {"discard", "--schedules", "--cascade", "--dry-run"} <= set(words)
    assert "default:b, default:c" in " ".join(jobctl(*words).text.split()).replace(
        "default:c, default:b", "default:b, default:c"
    )
    assert stored(queue) == before
    outcome = change(*(word for word in words if word != "--dry-run"))

    assert (outcome["discarded"], outcome["skipped"]) == (5, {})
    assert drain(queue, "report").code == drain(queue, "part").code == 0
    assert queue.work() == []
    queue.verify()

    assert change("restore", outcome["archive"])["restored"] == 5
    assert stored(queue) == before
    assert change("restore", outcome["archive"])["skipped"] == {"already-restored": 5}
    with queue.worker() as runs:
        wait_for(lambda: "default:r" in dict(runs()) and len(runs()) >= 6)
        done = [job_id for job_id, _ in runs()]
    assert [each for each in done if "repeat" not in each] == [
        "default:b",
        "default:c",
        "default:r",
    ]
    assert len(done) == len(set(done))


@pytest.mark.parametrize("selected", ["report", "section", "part"])
def test_any_job_of_a_flow_takes_all_of_it_and_no_other(queue, selected):
    add_report(queue)
    add_flow(queue, node("other", "o", node("other", "p", delay=HOUR_MS)))
    before = stored(queue)

    outcome = change("discard", selected, WAITING, "--cascade")

    assert (outcome["discarded"], ids()) == (5, ["default:o", "default:p"])
    assert change("restore", outcome["archive"])["restored"] == 5
    assert stored(queue) == before
    assert run_all(queue)[-2:] == ["default:s", "default:r"]


def test_a_skip_suggests_the_flag_that_takes_the_job(queue):
    add_report(queue)
    queue.add_schedule("report", {})

    text = jobctl("discard", "report", WAITING, "--dry-run").text

    words = text.split("Next: jobctl ")[1].split()
    assert {"--cascade", "--schedules"} <= set(words)
    assert jobctl(*words, "--json").json["discarded"] == 7


def test_a_flow_that_has_failed_comes_back_as_it_was(queue):
    add_flow(
        queue, node("report", "r", node("part", "a", failParentOnFailure=True), node("x", "b"))
    )
    queue.take("fail", ["default:a"], error="boom")
    before = stored(queue)

    outcome = change("discard", "--state=dead", "--cascade")

    assert (outcome["discarded"], ids()) == (3, [])
    assert change("restore", outcome["archive"])["restored"] == 3
    assert {key for key, value in stored(queue).items() if before[key] != value} <= {
        queue.key("default:wait").encode()  # a parent lines up behind its children
    }


@pytest.mark.parametrize("outcome", ["hold", "stall"])
def test_a_flow_stays_whole_while_a_worker_has_one_of_its_jobs(queue, outcome):
    add_report(queue)
    queue.take(outcome, ["default:b"])

    result = change("discard", "report", WAITING, "--cascade", "--force")

    assert result["skipped"] == {"claimed": 1, "bundle-held-back": 4}
    assert len(ids()) == 5
    assert change("discard", "--stalled", "--cascade")["discarded"] == (outcome == "stall") * 5


@pytest.mark.parametrize("meanwhile", ["taken", "new child"])
def test_a_flow_that_changes_after_the_plan_stays_whole(queue, monkeypatch, meanwhile):
    add_report(queue)
    carry_out = discard.Discard.carry_out

    def late(self, run):
        if meanwhile == "taken":
            queue.take("hold", ["default:a"])
        else:
            queue.enqueue("part", [{}], parent={"id": "r", "queue": queue.key("default")})
        carry_out(self, run)

    monkeypatch.setattr(discard.Discard, "carry_out", late)
    result = change("discard", "report", WAITING, "--cascade")

    assert result["skipped"] == {"changed": 1, "bundle-held-back": 4}
    assert len(ids()) == (5 if meanwhile == "taken" else 6)
    queue.verify()


def test_a_large_flow_that_is_cut_off_is_finished_by_the_same_command(queue, monkeypatch):
    parts = [node("part", f"p{number}") for number in range(250)]
    add_flow(queue, node("report", "r", *parts[:9], node("old", "x"), *parts[9:]))
    words, script, calls = ("discard", "old", WAITING, "--cascade"), RedisServer.script, []

    def cut_off(self, source, *rest):
        calls.extend([source] if "first_skip" in source else [])
        if len(calls) == 3:
            raise StoreDown("The connection was lost.")
        return script(self, source, *rest)

    with monkeypatch.context() as patched:
        patched.setattr(RedisServer, "script", cut_off)
        first = change(*words)["archive"]
    assert len(listed("--limit=1000")) == 100
    second = change(*words)

    assert (second["discarded"], ids()) == (100, [])
    assert change("restore", first)["skipped"] == {"unsafe": 152}
    assert change("restore", second["archive"])["restored"] == 100
    assert "default:r" not in run_all(queue)
    assert change("restore", first)["restored"] == 152
    done = run_all(queue)
    assert (len(set(done)), done[-1]) == (153, "default:r")


def test_a_limit_never_divides_a_flow(queue):
    add_report(queue)

    result = change("discard", "report", WAITING, "--cascade", "--limit=4")

    assert (result["discarded"], result["skipped"]) == (0, {"bundle-held-back": 5})


def test_a_flow_under_two_prefixes_is_left(queue):
    add_flow(queue, node("report", "r", node("part", "a") | {"prefix": "other"}))

    for prefix in ("bull", "other"):
        result = change("discard", WAITING, "--cascade", "--namespace", prefix)
        assert result["skipped"] == {"protected": 1}
        assert "job.remove()" in result["skips"][0]["next_step"]


def test_an_older_jobctl_refuses_the_archive_by_its_format(queue):
    add_report(queue)

    archive = Path(change("discard", WAITING, "--cascade")["archive"])

    assert json.loads(archive.read_text().splitlines()[0])["format"] == 2


@both_releases
def test_removing_a_scheduler_leaves_what_bullmq_does(queue):
    queue.add_schedule("other", {})
    queue.add_schedule("mail", {})
    before = stored(queue)

    archive = change("discard", "mail", "--schedules")["archive"]
    ours = stored(queue)
    assert change("restore", archive)["restored"] == 2
    assert stored(queue) == before
    queue.on_queue("removeJobScheduler", "mail")

    assert stored(queue) == ours


@pytest.mark.parametrize("queue", [5], indirect=True)
def test_an_older_repeatable_job_is_removed_and_carries_on_once_restored(queue):
    queue.on_queue("add", "mail", {}, {"repeat": {"every": 100}})

    archive = change("discard", "mail", "--schedules")["archive"]

    assert drain(queue, "mail").code == 0
    assert change("restore", archive)["restored"] == 2
    with queue.worker() as runs:
        wait_for(lambda: len(runs()) >= 3)


def test_a_scheduler_that_the_application_has_stored_again_gets_no_second_run(queue):
    queue.add_schedule("mail", {})
    archive = change("discard", "mail", "--schedules")["archive"]
    queue.on_queue("upsertJobScheduler", "mail", {"pattern": "0 0 1 7 *"}, {"name": "mail"})
    before = stored(queue)

    for flags in (["--dry-run"], [], ["--force"]):
        outcome = change("restore", archive, *flags)
        assert (outcome["restored"], outcome["skipped"]) == (0, {"already-present": 2})
    assert stored(queue) == before


def test_no_child_comes_back_to_a_flow_that_the_application_has_made_again(queue):
    add_flow(queue, node("report", "r", node("part", "old")))
    archive = change("discard", "report", WAITING, "--cascade")["archive"]
    add_flow(queue, node("report", "r", node("part", "new")))

    for flags in (["--dry-run"], []):
        assert change("restore", archive, *flags)["skipped"] == {"already-present": 1, "unsafe": 1}
    assert run_all(queue) == ["default:new", "default:r"]


def test_schedules_go_by_name_queue_and_version(queue):
    queue.add_schedule("mail", {"_v": 2})

    for filters in (["other"], ["mail", "--version=1"], ["mail", "--queue=parts"]):
        assert change("discard", *filters, "--schedules")["discarded"] == 0
    for filters in ([], ["mail", "--where=a=1"], ["mail", "--until=1h"]):
        assert jobctl("discard", *filters, "--schedules", "--yes").code == 2
    assert change("discard", "m*", "--version=2", "--schedules")["discarded"] == 2


def test_the_documented_privileges_are_enough(queue, monkeypatch, request):
    add_report(queue)
    queue.add_schedule("report", {})
    request.addfinalizer(lambda: queue.client.acl_deluser("operator"))
    rules = " ".join(acl_rules("bullmq").values()).split()
    queue.client.execute_command("ACL", "SETUSER", "operator", "on", ">secret", *rules)
    monkeypatch.setenv("JOBCTL_URL", queue.url.replace("//", "//operator:secret@"))

    archive = change("discard", "report", WAITING, "--cascade", "--schedules")["archive"]

    assert change("restore", archive)["restored"] == 7
