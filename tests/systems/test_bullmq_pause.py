"""Pausing the queues of BullMQ and Bull, and a job's log, with their real clients and workers."""

from contextlib import closing

import pytest

from jobctl.model import State
from tests.contract.shortcuts import emails
from tests.harnesses.bullmq import HOUR_MS, Bull, BullMQ
from tests.support.command import jobctl
from tests.support.redis_keys import snapshot
from tests.support.servers import wait_for
from tests.systems.test_bullmq import assert_same_writes, both_releases, queue

__all__ = ["queue"]
pytestmark = pytest.mark.slow


def run(command, name="default", *words):
    result = jobctl(command, name, "--yes", *words)
    assert result.code == 0, result.text


def paused():
    return {each["name"]: each["paused"] for each in jobctl("queues", "--json").json["queues"]}


@both_releases
@pytest.mark.parametrize("options", [{}, {"priority": 2}, {"delay": HOUR_MS}], ids=str)
def test_pause_and_resume_write_what_bullmq_does(queue, options):
    queue.enqueue("mail", emails(2), **options)

    assert_same_writes(queue, lambda: queue.on_queue("pause"), lambda: run("pause"))
    assert paused() == {"default": True}
    assert_same_writes(queue, lambda: queue.on_queue("resume"), lambda: run("resume"))
    assert paused() == {"default": False}


@both_releases
def test_a_worker_takes_nothing_until_the_queue_is_resumed(queue):
    before = queue.enqueue("mail", emails(1))
    run("pause")
    during = queue.enqueue("mail", emails(1))
    assert queue.work() == []

    with queue.worker() as runs:
        run("resume")
        wait_for(lambda: len(runs()) == 2)
        assert [job_id for job_id, _ in runs()] == before + during


def test_a_resume_loses_no_job_that_two_releases_have_added(queue, redis_url):
    with closing(BullMQ(redis_url, release=5)) as older:
        run("pause")
        added = older.enqueue("mail", emails(2)) + queue.enqueue("mail", emails(2))
    assert queue.client.exists(queue.key("default:wait"), queue.key("default:paused")) == 2

    run("resume")

    assert list(dict(queue.work())) == added


def test_a_queue_can_be_paused_before_its_first_job(queue):
    run("pause", "new", "--force")

    assert paused()["new"] is True
    queue.enqueue("mail", emails(1), queue="new")
    assert queue.work() == []


def test_bull_is_paused_as_its_own_client_does_it(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(Bull(redis_url)) as bull:
        bull.enqueue("mail", {})
        running = snapshot(bull.client)
        bull.on_queue("pause")
        own_pause = snapshot(bull.client)

        run("resume", "legacy")
        assert snapshot(bull.client) == running
        run("pause", "legacy")
        assert snapshot(bull.client) == own_pause
        assert paused() == {"legacy": True}

        with bull.worker("mail"):
            bull.enqueue("mail", {})
            assert bull.size("paused") == 2
            run("resume", "legacy")
            wait_for(lambda: bull.size("completed") == 2)


@pytest.mark.parametrize("queue", [4], indirect=True)
def test_bullmq_4_is_told_its_own_way(queue):
    queue.add(State.DEAD, "mail", [{}])

    result = jobctl("pause", "default", "--yes")

    assert result.code == 3
    assert "queue.pause()" in result.text
    assert paused() == {"default": False}


def test_show_has_the_end_of_a_jobs_log(queue):
    [job_id] = queue.enqueue("mail", [{}])
    for line in [*map(str, range(100)), "x" * 9000, "to redis://user:hunter2@db \x1b[31m"]:
        queue.on_job(job_id, "log", line)

    job = jobctl("show", job_id, "--json").json["job"]

    assert (job["log_lines"], len(job["log"]), job["log"][0]) == (102, 100, "2")
    assert len(job["log"][-2]) < 2100
    shown = jobctl("show", job_id).text
    assert "to redis://user:" in shown
    assert "hunter2" not in shown
    assert "\x1b" not in shown
