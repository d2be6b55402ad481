"""From a deploy that strands jobs to a drained name, with real workers."""

from datetime import datetime
from pathlib import Path

import pytest
import redis
from rq import Queue, Retry
from rq.job import Job

from tests.harnesses.base import from_now
from tests.support.command import installed
from tests.support.redis_keys import snapshot
from tests.support.rq_app import deploy, runs, work
from tests.support.servers import wait_for

OTHERS = """
def charge(amount):
    record("charge", amount)
    raise RuntimeError(f"card {amount} declined")

def resize(width):
    len(width)
"""
SEND = "def send_email(to):\n    record('send', to)\n"
NAME = "tasks.send_email"


@pytest.mark.slow
def test_stranded_jobs_are_found_explained_requeued_and_drained(redis_url):
    client = redis.Redis.from_url(redis_url)
    queue = Queue(connection=client)

    def run(*arguments):
        return installed(*arguments, "--url", redis_url, "--json")

    def listed(*command):
        return {job["id"]: job["reason"] for job in run(*command, "list").json["jobs"]}

    # 1. The counts are exact, and the drain waits for the last due time.
    due = from_now(days=30).replace(microsecond=0)
    second = {"payload_version": 2}
    emails = [queue.enqueue(NAME, to=f"old{n}") for n in range(3)]
    emails += [queue.enqueue(NAME, to=f"new{n}", meta=second) for n in range(2)]
    later = [queue.enqueue_at(due, NAME, to=f"late{n}", meta=second) for n in range(2)]
    charge = queue.enqueue("tasks.charge", amount=7, retry=Retry(max=2))
    assert {
        tuple(each[key] for key in ("wire_name", "version", "state", "count"))
        for each in run("status").json["counts"]
    } == {
        (NAME, 1, "ready", 3),
        (NAME, 2, "ready", 2),
        (NAME, 2, "scheduled", 2),
        ("tasks.charge", 1, "ready", 1),
    }
    drain = run("drain-status", NAME)
    assert (drain.code, datetime.fromisoformat(drain.json["last_due_at"])) == (1, due)

    # 2. decode names what a deploy would break, and changes nothing.
    before = snapshot(client)
    for source, verdict in (
        (OTHERS, "no-handler"),
        (OTHERS + SEND.replace("to", "address"), "undecodable"),
    ):
        deploy(source)
        decode = installed(
            "decode",
            "--url",
            redis_url,
            "--json",
            "--registry",
            "tasks",
            env={"PYTHONDONTWRITEBYTECODE": "1"},
        )
        findings = decode.json["findings"]
        assert decode.code == 1
        assert {(f["wire_name"], f["version"], f["verdict"], f["count"]) for f in findings} == {
            (NAME, 1, verdict, 3),
            (NAME, 2, verdict, 4),
        }
    assert all("address" in finding["detail"] for finding in findings)
    assert snapshot(client) == before

    # 3. What never reached its handler is quarantined, and what did is dead.
    deploy(OTHERS)
    inside, unbound = queue.enqueue("tasks.resize", width=3), queue.enqueue("tasks.resize", w=3)
    work(redis_url)
    assert listed("quarantine") == {job.id: "no-handler" for job in emails} | {
        unbound.id: "undecodable"
    }
    assert listed("dead") == {charge.id: "exhausted", inside.id: "exhausted"}

    # 4. Nothing moves until the handler is back, and then each job runs once.
    requeue = ("requeue", NAME, "--registry", "tasks")
    before = snapshot(client)
    refused = run(*requeue, "--yes")
    assert (refused.code, refused.json["requeued"], refused.json["skipped"]) == (
        1,
        0,
        {"no-handler": 5},
    )
    deploy(OTHERS + SEND)
    assert run(*requeue, "--dry-run").json["requeued"] == 5
    assert snapshot(client) == before
    moved = run(*requeue, "--yes")
    assert (moved.code, moved.json["requeued"]) == (0, 5)
    work(redis_url)
    assert runs() == ["charge 7"] * 3 + [
        f"send {to}" for to in ("new0", "new1", "old0", "old1", "old2")
    ]
    assert run(*requeue, "--yes").json["requeued"] == 0
    assert all(job.id in Path("journal.jsonl").read_text() for job in emails)

    # 5. An empty queue is drained only after the quiet period.
    for job in later:
        queue.scheduled_job_registry.requeue(job)
    work(redis_url)
    assert all(Job.fetch(job.id, client).is_finished for job in later)
    recent = run("drain-status", NAME)
    assert (recent.code, recent.json["in_flight"], recent.json["parked"]) == (1, 0, 0)
    wait_for(lambda: run("drain-status", NAME, "--quiet-for", "1s").code == 0, what="a drain")
