"""Dramatiq with no guard: what its real workers leave, and what jobctl makes of it."""

import pickle
import threading
import uuid
from datetime import datetime, timedelta
from pathlib import Path

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker

from jobctl.model import REQUEUE, Selection, State
from tests.contract.shortcuts import counts, drain, emails, listed
from tests.harnesses.dramatiq import Dramatiq
from tests.support.command import jobctl
from tests.support.dramatiq_app import message, parked, quick_retries, usual_middleware, working
from tests.support.servers import wait_for
from tests.support.stores import opened


@pytest.fixture
def queue(redis_url, point_at):
    return point_at(Dramatiq(redis_url))


@pytest.fixture
def store(queue):
    with opened(queue.url) as store:
        yield store


@pytest.mark.slow
def test_dead_letters_of_a_real_worker_are_told_apart_and_run_again(queue):
    broker, runs = RedisBroker(url=queue.url, middleware=usual_middleware()), []

    def fail():
        runs.append("fail")
        raise RuntimeError(f"run {runs.count('fail')}")

    inner = dramatiq.actor(fail, broker=broker, **quick_retries(2))
    dramatiq.actor(lambda: inner(bad=1), actor_name="nested", broker=broker, **quick_retries(1))
    dramatiq.actor(lambda result: runs.append(result), actor_name="next", broker=broker)
    exhausted, renamed, nested, unknown = (
        broker.enqueue(each).message_id
        for each in (
            message("fail"),
            message("fail", renamed=1),
            message("nested"),
            message("later", options={"pipe_target": message("next").asdict()}),
        )
    )

    with working(broker):
        jobs = parked(4)
        assert {key: (job["state"], job["attempts"]) for key, job in jobs.items()} == {
            exhausted: ("dead", 3),
            renamed: ("quarantined", 3),
            nested: ("dead", 2),
            unknown: ("failed", None),
        }
        assert jobctl("show", exhausted, "--json").json["job"]["error"] == "RuntimeError: run 2"
        assert drain(queue, "next").code == 1

        dramatiq.actor(lambda: "passed on", actor_name="later", broker=broker)
        assert jobctl("requeue", "--id", unknown, "--id", exhausted, "--force", "--yes").out
        wait_for(lambda: "passed on" in runs and runs.count("fail") > 3)
        assert parked(3)[exhausted]["failed_at"] > jobs[exhausted]["failed_at"]

    assert sorted(runs) == ["fail"] * 4 + ["passed on"]
    assert len(listed()) == 3


def test_names_inside_a_message_are_blocked_and_leave_room_for_a_result(queue):
    last = message("last", options={"pipe_ignore": True, "payload_version": 2}, n=1)
    step = message("step", options={"pipe_target": last.asdict()}).copy(queue_name="other")
    options = {"pipe_target": step.asdict(), "on_failure": "alert", "on_retry_exhausted": "alert"}
    options["group_completion_callbacks"] = [message("done").asdict(), 7]
    queue.broker.enqueue(message("first", options=options))
    Path("app.py").write_text(
        "import dramatiq\nfrom dramatiq.brokers.stub import StubBroker\nbroker = StubBroker()\n"
        "dramatiq.actor(lambda result: 0, actor_name='step', broker=broker)\n"
        "dramatiq.actor(lambda n: 0, actor_name='last', broker=broker)\n"
    )

    assert counts() == {
        ("first", 1, "ready"): 1,
        ("step", 1, "blocked"): 1,
        ("last", 2, "blocked"): 1,
        ("alert", 1, "blocked"): 2,
        ("done", 1, "blocked"): 1,
        (None, None, "blocked"): 1,
    }
    assert counts("--queue", "other") == {("step", 1, "blocked"): 1}
    verdicts = jobctl("decode", "step", "last", "--registry", "app:broker", "--json").json
    assert verdicts["verdicts"]["ok"] == verdicts["checked"] == 2


def test_the_quick_count_agrees_with_the_list_on_odd_messages(queue):
    deep = []
    for _ in range(300):
        deep = [deep]
    for each in (
        message("a", _v=2),
        message("a", {"_v": 3}),
        message("a", text='"_v"', options={"payload_version": "4"}),
        message("a", options={"payload_version": True}),
        message("a", options={"payload_version": 0}),
        message("a", big=2**80, nan=float("nan")),
        message("a", deep=deep),
        message("\ud800"),
        message(""),
    ):
        queue.broker.enqueue(each)
    queue.broker.do_enqueue("a.b", "pickled", pickle.dumps(message("p", at=datetime.min).asdict()))  # noqa: DTZ901
    queue.broker.do_enqueue("a.b", "encrypted", b"gAAAAAB")
    queue.broker.do_enqueue(
        "a.b", "escaped", message("a", v=5).encode().replace(b'"v"', b'"\\u005fv"')
    )

    found = counts()

    assert found == {key: found[key] for key in found if key[2] == "ready"}
    assert sorted(found.elements(), key=str) == sorted(
        ((job["wire_name"], job["version"], job["state"]) for job in listed()), key=str
    )
    assert {version for name, version, _ in found if name == "a"} == {1, 2, 3, 4, 5, None}
    assert counts("--queue", "a.b")["p", 1, "ready"] == 1


def test_a_namespace_inside_another_is_its_own(queue):
    queue.add(State.READY, "outer", [{}])
    Dramatiq(queue.url, "dramatiq:eu").add(State.READY, "inner", [{}])

    assert jobctl("status").code == 2
    assert counts("--namespace", "dramatiq:") == {("outer", 1, "ready"): 1}
    assert counts("--namespace", "dramatiq:eu") == {("inner", 1, "ready"): 1}


def test_a_message_that_was_sent_twice_is_two_jobs(queue):
    twice = message("a")
    for _ in range(2):
        queue.store(State.FAILED, twice)

    short, longer = sorted(job["id"] for job in listed())

    assert (short, counts().total()) == (twice.message_id, 2)
    for job_id in (longer, short):
        assert jobctl("requeue", "--id", job_id, "--force", "--yes", "--json").json["requeued"] == 1
    queue.verify()


def test_a_message_that_a_worker_could_not_acknowledge_is_not_requeued(queue):
    key, redis_id, stored = queue.add_raw(State.FAILED, "a")
    queue.client.hset(key, redis_id, stored.copy(options={"redis_message_id": "other"}).encode())

    result = jobctl("requeue", "--state", "failed", "--force", "--yes", "--json")

    assert result.json["skipped"] == {"corrupt": 1}


def test_claims_of_a_silent_worker_are_stalled(queue):
    queue.add(State.RUNNING, "a", [{}])
    assert [job["stalled"] for job in listed()] == [False]

    queue.client.zadd("dramatiq:__heartbeats__", {queue.broker.broker_id: 1})

    assert [job["stalled"] for job in listed()] == [True]
    assert "A silent worker holds 1 job" in jobctl("doctor").text


@pytest.mark.parametrize(("setting", "hours"), [("", 168), ("7200", 2), ('"3h"', 3)])
def test_the_retention_is_a_setting(queue, setting, hours):
    Path("jobctl.toml").write_text(setting and f"[dramatiq]\ndead_message_ttl = {setting}")
    queue.add(State.FAILED, "a", [{}])

    [job] = listed()

    kept = datetime.fromisoformat(job["expires_at"]) - datetime.fromisoformat(job["failed_at"])
    assert kept == timedelta(hours=hours)


@pytest.mark.parametrize("backlog", [0, 1500])
def test_a_count_for_a_drain_does_not_miss_a_job_that_keeps_moving(queue, store, backlog):
    [job_id] = queue.add(State.READY, "cycling", [{}])
    queue.add(State.READY, "other", emails(backlog), queue="busy")
    stop = threading.Event()

    def cycle():
        while not stop.is_set():
            queue.cycle(job_id)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        for _ in range(10 if backlog else 200):
            assert "cycling" in {
                each.wire_name for each in store.search(frozenset({"cycling"})).counts
            }
    finally:
        stop.set()
        thread.join()


def test_a_requeued_job_is_followed_under_its_new_redis_id(queue, store):
    ids = queue.add(State.FAILED, "a", emails(5))
    jobs = list(store.jobs(Selection(), details=True))
    assert store.apply(jobs, REQUEUE) == {}
    waiting, finished, retrying, due_again, dead_again = ids

    for job_id in (finished, retrying, dead_again):
        claimed = queue.claim("default", job_id)
        if job_id == retrying:
            queue.broker.enqueue(claimed.copy(options={"retries": 1}), delay=60_000)
        elif job_id == dead_again:
            queue.store(State.FAILED, claimed)
        queue.broker.consume("default").ack(claimed)
    queue.cycle(due_again)

    assert store.states(jobs) == {
        waiting: State.READY,
        retrying: State.RETRYING,
        due_again: State.READY,
        dead_again: State.FAILED,
    }


def test_least_privileges(queue):
    queue.add(State.FAILED, "a", emails(2))
    name = uuid.uuid4().hex
    url = ("--url", queue.url.replace("//", f"//{name}:secret@"))
    requeue = ("requeue", "--state", "failed", "--force", "--yes", "--limit", "1", *url)

    def grant(rules):
        queue.client.execute_command(f"ACL SETUSER {name} on >secret {rules}")

    grant("~dramatiq:* +@read -keys -memory +select")
    assert counts(*url).total() == drain(queue, "a", *url).json["parked"] == 2
    assert jobctl("doctor", *url).code == 0
    before = queue.snapshot()
    for rules in ("+eval +hset +hdel +zrem", "+rpush"):
        assert jobctl(*requeue).code == 3
        assert queue.snapshot() == before
        grant(rules)
    assert jobctl(*requeue).code == 0
    for rules in ("+multi", "+exec +zadd"):
        grant(rules)
        assert drain(queue, "a", *url).json["parked"] == 1
    assert jobctl("discard", "--state", "failed", "--yes", "--archive", "a.jsonl", *url).code == 0
    assert jobctl("restore", "a.jsonl", *url).code == 0
    queue.verify()


def test_a_job_is_not_put_off_past_its_max_age(queue):
    queue.store(State.READY, dramatiq.Message("default", "mail", (), {}, {"max_age": 600_000}))

    def put_off(span):
        return jobctl("edit", "mail", "--set-due", span, "--yes", "--json").json

    assert put_off("11m")["skipped"] == {"unsupported": 1}
    assert put_off("5m")["edited"] == 1
