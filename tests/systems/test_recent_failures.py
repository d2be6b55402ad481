"""What `preflight`, `check` and `show` make of the recent past, with the queues' own libraries."""

from contextlib import closing
from fractions import Fraction
from pathlib import Path

import pytest

from jobctl.model import State
from tests.contract.shortcuts import emails, ids
from tests.contract.test_recent import code, decoder, preflight
from tests.harnesses.bullmq import BullMQ
from tests.harnesses.oban import Oban
from tests.harnesses.river import River
from tests.harnesses.rq import RqHarness
from tests.support.celery_app import CeleryApp
from tests.support.command import installed, jobctl
from tests.support.servers import wait_for

PROCESSOR = """
exports.processor = async (job) => {
  if (job.name !== "other") throw new Error(`Nothing to do for ${job.name}`);
};
"""


@pytest.fixture
def bullmq(point_at, redis_url):
    return point_at(BullMQ(redis_url))


def problems(*words):
    result = jobctl("check", "--json", *words)
    return result.code, {each["metric"]: each["value"] for each in result.json["problems"]}


def test_a_name_that_only_events_show_is_put_to_the_decoder(bullmq):
    with bullmq.worker():
        bullmq.enqueue("send-email", emails(3), removeOnComplete=True)
        wait_for(lambda: not ids())

    exit_code, steps = preflight(*decoder("other"))

    assert (exit_code, steps["recent"]["findings"][0]["wire_name"]) == (1, "send-email")
    exit_code, steps = preflight(*decoder("send-email"))
    assert (exit_code, steps["recent"]["checked"]) == (0, "1 name with no payload from the last 5m")


def test_jobs_that_a_processor_failed_with_its_own_error_are_stranded(bullmq):
    Path("processor.js").write_text(PROCESSOR)
    with bullmq.worker(module=str(Path("processor.js").absolute())):
        bullmq.enqueue("send-email", emails(20))
        wait_for(lambda: len(ids("--state", "dead")) == 20)
    broken = decoder("other")

    assert problems(*broken) == (2, {"stranded": 20})
    silenced = jobctl("check", *broken, "--crit", "stranded=off")
    assert (silenced.code, "all decode" in silenced.out) == (0, False)
    assert "20 parked jobs will not decode" in silenced.out
    step = preflight(*broken)[1]["decode"]
    assert step["checked"].startswith("no job in flight")
    assert step["notes"][0]["detail"].startswith("20 parked jobs no-handler")
    assert "20 checked, all decode" in jobctl("check", *decoder("send-email")).out


def test_a_parent_that_waits_for_a_failed_child_is_stuck_and_names_it(bullmq):
    render = {"name": "send-email", "data": {"to": "child"}}
    [parent] = bullmq.enqueue("send-email", emails(1), child=render)
    [child] = bullmq.take("fail", ids("--state", "ready"), error="boom")

    job = jobctl("show", parent, "--json").json["job"]

    assert problems(*code()) == (1, {"stuck": 1})
    assert job["stuck"]
    assert [(each["id"], each["state"]) for each in job["children"]] == [(child, "dead")]
    assert [each["id"] for each in jobctl("show", child, "--json").json["job"]["parents"]] == [
        parent
    ]
    assert f"Next: jobctl show {child}" in jobctl("show", parent).out


def test_requeue_frees_a_job_with_no_attempt_left_and_no_other_waiting_one(point_at, postgres_url):
    oban = point_at(Oban(postgres_url))
    stuck, healthy = oban.add(State.READY, "send-email", emails(2))
    oban.update([stuck], "attempt = max_attempts")
    assert problems("--warn", "unserved=off") == (1, {"stuck": 1})

    result = jobctl("requeue", "--id", stuck, "--id", healthy, *code(), "--yes")

    assert (result.code, "not-parked" in result.text) == (1, True)
    assert oban.row(stuck)["attempt"] < oban.row(stuck)["max_attempts"]
    assert problems("--warn", "unserved=off") == (0, {})


def test_a_job_that_has_run_for_weeks_under_an_unknown_worker_is_a_warning(point_at, postgres_url):
    river = point_at(River(postgres_url))
    old, fresh = river.add(State.RUNNING, "send-email", emails(2))
    river.update([old, fresh], "created_at = now() - interval '41 days'")
    river.update([old], "attempted_at = now() - interval '40 days'")

    exit_code, found = problems()

    assert (exit_code, list(found)) == (1, ["oldest-running"])
    assert problems("--warn", "oldest-running=50d") == (0, {})
    assert {each["state"] for each in jobctl("workers", "--json").json["workers"]} == {"unknown"}
    assert ids("--stalled", "--until", "1d") == [old]


@pytest.mark.slow
def test_an_ok_line_says_that_the_workers_were_not_seen(redis_url):
    with closing(CeleryApp(redis_url)) as site:
        site.start()
        site.python("note.apply_async(kwargs={'key': 'lost'}, queue='unread')")
        site.python("note.delay(key='first')")
        site.await_runs("first")

        result = installed("check", "--url", redis_url, "--registry", "app:app")

    summary = result.out.split(" | ")[0]
    assert (result.code, "workers not seen" in summary) == (0, True), result.text
    assert "--ask-workers" in summary


def test_the_quarantine_list_mentions_dropped_jobs(bullmq):
    bullmq.take("fail", bullmq.enqueue("send-email", emails(2), removeOnFail=True))

    text = " ".join(jobctl("quarantine", "list").text.split())

    assert "threw away 2 jobs" in text
    assert "(send-email)" in text
    assert problems(*code()) == (2, {"dropped": 2})


def test_where_doubts_only_the_paths_that_lead_into_a_pickled_object(point_at, redis_url):
    rq = point_at(RqHarness(redis_url))
    rq.add(State.READY, "tasks.split", [{"share": Fraction(1, 3), "to": "a"}])

    assert jobctl("list", "--where", "to=b").code == 0
    assert jobctl("list", "--where", "to=b", "--where", "share.numerator=1").code == 0
    hidden = jobctl("list", "--json", "--where", "share.numerator=1")
    assert (hidden.code, hidden.json["unreadable"]) == (3, 1)
