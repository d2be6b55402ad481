"""What the adapter reads, with messages that Celery wrote and no worker."""

import base64
import bz2
import json
import pickle
import subprocess
import sys
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import celery
import kombu.pools
import pytest
import redis
from celery import chain, chord, group
from celery.exceptions import NotRegistered

from jobctl.formats.guard_records import FailureRecord
from jobctl.model import Selection, State
from jobctl.systems.celery.dead_letters import PARKED_KEY, SWEEP_KEY
from jobctl.systems.celery.guard.broker_commands import BrokerCommands, PoppedMessage
from jobctl.systems.celery.guard.retention import Retention
from tests.contract.shortcuts import counts, drain, emails, listed
from tests.harnesses.base import from_now
from tests.harnesses.celery import CeleryHarness
from tests.harnesses.dramatiq import GuardedDramatiq
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl
from tests.support.manual import acl_rules
from tests.support.servers import wait_for
from tests.support.stores import opened


@pytest.fixture
def queue(redis_url, point_at):
    return point_at(CeleryHarness(redis_url))


@pytest.fixture
def producer(redis_url, monkeypatch):
    """Makes plain Celery apps."""
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    apps = []

    def make(**settings):
        apps.append(app := celery.Celery(broker=redis_url, set_as_current=False))
        app.conf.update(settings)
        return app

    yield make
    for app in apps:
        app.close()
    # Kombu's shared connections remember what they declared, and the next database is empty.
    kombu.pools.reset()


def shown(job_id):
    return jobctl("show", job_id, "--payload", "--json").json["job"]


def test_every_protocol_serializer_and_codec_gives_the_same_job(producer):
    values = {"at": datetime(2030, 1, 2, tzinfo=UTC), "day": date(2030, 1, 2), "big": 2**80}
    values |= {"price": Decimal("1.10"), "id": UUID(int=1), "blob": b"\xff"}
    for protocol in (1, 2):
        app = producer(task_protocol=protocol)
        for serializer in ("json", "pickle"):
            for codec in (None, "zlib", "bzip2", "lzma"):
                options = {"serializer": serializer, "compression": codec, "retries": 1}
                app.send_task("a", [1], {**values, "_v": 2}, countdown=600, **options)

    assert counts() == {("a", 2, "retrying"): 16}
    with opened(app.conf.broker_url) as store:
        bodies = [job.body for job in store.jobs(Selection(), details=True)]
    assert [(list(b.args), b.kwargs) for b in bodies] == [([1], {**values, "_v": 2})] * 16


def test_queues_are_found_under_any_transport_options(producer, queue):
    options = {"global_keyprefix": "shop:", "sep": ":", "priority_steps": list(range(10))}
    app = producer(broker_transport_options=options)
    for priority in (0, 5, 9):
        app.send_task("a", queue="eu:mail", priority=priority)
    app.send_task("a", exchange="", routing_key="x", queue="undeclared", declare=[], priority=1)
    queue.add(State.READY, "other", [{}])
    queue.client.hset("shop:my_unacked", "t", json.dumps([queue.message("a", {}), "", "default"]))

    result = jobctl("status")
    assert (result.code, "--namespace shop:" in result.text) == (2, True)
    jobs = listed("--namespace", "shop")
    assert Counter(job["queue"] for job in jobs) == {"eu:mail": 3, "undeclared": 1, "default": 1}
    assert counts("--namespace", "") == {("other", 1, "ready"): 1}
    Path("jobctl.toml").write_text('[celery]\nglobal_keyprefix = "shop:"')
    assert counts() == {("a", 1, "ready"): 4, ("a", 1, "running"): 1}


@pytest.mark.parametrize("line", ['priority_steps = "3"', "sep = 1", 'seperator = ":"'])
def test_a_wrong_setting_is_named(queue, line):
    Path("jobctl.toml").write_text(f"[celery]\n{line}")

    result = jobctl("status")

    assert (result.code, line.split()[0] in result.text) == (2, True)


def test_other_programs_keys_are_not_taken_for_celery_nor_the_reverse(redis_url, request):
    with kombu.Connection(redis_url) as connection, connection.SimpleQueue("events") as events:
        events.put({"kind": "click"})
    assert jobctl("status", "--url", redis_url).code == 3

    *_, queue = queues = [each(redis_url) for each in (RqHarness, GuardedDramatiq, CeleryHarness)]
    for each in queues:
        request.addfinalizer(each.close)
        for state in (State.READY, State.QUARANTINED):
            each.add(state, f"of-{each.system}", [{}])
    queue.client.delete("events")
    queue.client.lpush("recent-searches", '{"body": 1}')
    queue.client.zadd("tv:schedule", {"tv:news": 1})

    for system in ("rq", "dramatiq", "celery"):
        status = jobctl("status", "--json", "--url", redis_url, "--system", system).json
        assert [each["wire_name"] for each in status["counts"]] == [f"of-{system}"] * 2
        assert status["schedules"] == []


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_names_inside_other_jobs_are_blocked_and_stop_a_drain(producer, redis_url, serializer):
    app = producer(task_serializer=serializer, result_backend="cache+memory://")
    step = app.signature
    first = step("first").on_error(step("alarm"))
    last = step("last", immutable=True).on_error(step("inner-alarm"))
    chain(first, step("second"), group(step("left"), step("right")), last, app=app).delay()
    chord([step("member"), step("member")], step("total"), app=app).delay()
    app.send_task("caller", kwargs={"then": step("passed")}, link=step("linked"))

    found = counts()

    blocked = {name: count for (name, _, state), count in found.items() if state == "blocked"}
    names = ["alarm", "second", "left", "right", "last", "inner-alarm", "total", "passed", "linked"]
    # An older Celery writes the errback of a chord's body into the message several times.
    copies = 1 if celery.VERSION >= (5, 7) else blocked["inner-alarm"]
    assert blocked == dict.fromkeys(names, 1) | {"inner-alarm": copies}
    assert found == Counter((job["wire_name"], job["version"], job["state"]) for job in listed())
    assert jobctl("drain-status", "total", "--ignore", "running").code == 1
    with opened(redis_url) as store:
        steps = {
            job.wire_name: job for job in store.jobs(Selection(), details=True) if job.host_state
        }
    assert [steps[name].body.result_at for name in ("second", "left", "last")] == [0, 0, None]
    assert steps["alarm"].body is None


def test_a_step_of_a_parked_job_is_judged_as_parked(queue):
    message = queue.message("first", {}, chain=[dict(queue.app.signature("removed"))])
    queue.store(message, State.DEAD, queue.client)
    Path("jobs.manifest").write_text("first => App.First\n")

    assert drain(queue, "removed").json["in_flight"] == 1
    result = jobctl("decode", "removed", "--json", "--registry", "jobs.manifest")
    assert (result.code, result.json["verdicts"]["no-handler"]) == (0, 1)


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("planted"),)


def test_bodies_that_cannot_be_opened_are_unchecked(queue):
    def store(body, codec=None, kind="application/json"):
        message = queue.message("sealed", {})
        message |= {"body": base64.b64encode(body).decode(), "content-type": kind}
        message["headers"]["compression"] = codec
        queue.store(message, State.READY, queue.client)

    store(bz2.compress(b" " * (65 << 20)), "application/x-bz2")
    store(b"?", "application/zstd")
    store(pickle.dumps(([Planted()], {}, {})), kind="application/x-python-serialize")
    store(b'[[{"__type__": "money", "__value__": 1}], {}, {}]')
    store(b"- {task: next, subtask_type: null}", kind="application/x-yaml")
    Path("handlers.py").write_text(
        "import jobctl, pydantic\nregistry = jobctl.Registry()\n"
        "@registry.payload('sealed')\nclass Sealed(pydantic.BaseModel): pass"
    )

    result = jobctl("decode", "--json", "--registry", "handlers:registry")

    assert +Counter(result.json["verdicts"]) == {"unchecked": 6}
    assert not Path("planted").exists()
    assert jobctl("drain-status", "next", "--ignore=schedules").code == 3


def test_no_job_is_missed_or_repeated_while_the_list_shifts(queue):
    waiting = queue.add(State.READY, "a", emails(1500))
    with opened(queue.url) as store:
        jobs = store.jobs(Selection(), details=True)
        seen = [next(jobs).id for _ in range(10)]
        queue.add(State.READY, "late", emails(700))
        for raw in queue.client.rpop("default", 900):
            queue.claim(json.loads(raw), queue.client)
        seen += [job.id for job in jobs]

    assert len(seen) == len(set(seen))
    assert set(waiting) <= set(seen)


def test_a_claim_past_the_visibility_timeout_is_stalled(queue):
    running, later = queue.message("a", {}), queue.message("a", {}, eta=from_now(hours=1))
    for message in (running, later):
        queue.claim(message, queue.client)
    assert [job["stalled"] for job in listed()] == [None, None]
    queue.client.zadd("unacked_index", dict.fromkeys(queue.client.hkeys("unacked"), 1e9))

    assert [job["id"] for job in listed() if job["stalled"]] == [running["headers"]["id"]]


def test_an_export_of_many_jobs_in_flight_holds_each_message(queue):
    made = queue.add(State.READY, "a", emails(1200))

    lines = [json.loads(line) for line in jobctl("export").out.splitlines()]

    assert sorted(json.loads(e["record"]["message"])["headers"]["id"] for e in lines) == sorted(
        made
    )


def test_a_disabled_redbeat_entry_on_another_server_is_a_schedule(queue, producer):
    from redbeat import RedBeatSchedulerEntry

    elsewhere = f"{queue.url.rpartition('/')[0]}/2"
    app = producer(redbeat_redis_url=elsewhere, redbeat_key_prefix="cron", redbeat_redis_options={})
    nightly = celery.schedules.crontab(0, 3, app=app)
    RedBeatSchedulerEntry("nightly", "report", nightly, enabled=False, app=app).save()
    Path("jobctl.toml").write_text(f'[celery]\nredbeat_redis_url = "{elsewhere}"')

    [schedule] = jobctl("status", "--json").json["schedules"]

    assert (schedule["id"], schedule["wire_name"]) == ("nightly", "report")
    assert drain(queue, "report").code == 1


def test_a_callback_of_a_redbeat_entry_is_a_schedule(queue, producer):
    from redbeat import RedBeatSchedulerEntry

    app, options = producer(), {"link": celery.signature("after")}
    hourly = celery.schedules.schedule(3600, app=app)
    RedBeatSchedulerEntry("hourly", "report", hourly, options=options, app=app).save()
    queue.add(State.READY, "other", [{}])

    assert drain(queue, "after").code == 1


def test_least_privileges(queue, request):
    read, ask, requeue, discard = map(str.split, acl_rules("celery").values())
    request.addfinalizer(lambda: queue.client.acl_deluser("limited"))
    url = queue.url.replace("//", "//limited:secret@")
    first, second = queue.add(State.QUARANTINED, "a", emails(2))
    queue.add(State.SCHEDULED, "a", emails(1))
    queue.add_schedule("a", {})

    def grant(*more):
        queue.client.execute_command("ACL", "SETUSER", "limited", "reset", "on", ">secret", *more)

    def code(*words):
        return jobctl(*words, "--url", url).code

    grant(*read)
    assert [code(*words) for words in (["status"], ["list"], ["doctor"], ["export"])] == [0] * 4
    assert code("requeue", "--force", "--dry-run") == 0
    assert code("requeue", "--force", "--yes") == 3
    question = ("drain-status", "other", "--ignore=schedules")
    assert code(*question) == code("workers") == 0
    grant(*read, *ask)
    assert code(*question, "--ask-workers") == 0
    grant(*read, *requeue)
    assert code("requeue", "--id", first, "--force", "--yes") == 0
    grant(*read, *discard)
    assert code("discard", "--id", second, "--yes", "--archive", "saved") == 0
    assert code("restore", "saved") == 0
    waiting = ("a", "--state=ready,scheduled", "--yes")
    assert code("edit", *waiting, "--set-arg=to=b", "--force") == 0
    assert code("discard", *waiting, "--archive", "cancelled") == 0
    assert code("restore", "cancelled", "--yes") == 0


def test_neither_celery_nor_kombu_is_imported(queue):
    queue.add(State.QUARANTINED, "a", [{}])
    program = "import sys; sys.modules.update(celery=None, kombu=None); import jobctl.__main__"

    done = subprocess.run([sys.executable, "-c", program, "requeue", "--force", "--yes"])

    assert (done.returncode, len(queue.work())) == (0, 1)


@pytest.mark.parametrize("state", [State.READY, State.RUNNING, State.DEAD])
def test_counts_and_lists_agree_on_a_body_that_is_damaged_in_its_middle(queue, state):
    message = queue.message("a", {"to": "someone"})
    body = base64.b64decode(message["body"]).replace(b'"someone"', b'"some"one')
    queue.store({**message, "body": base64.b64encode(body).decode()}, state, queue.client)

    assert counts() == {("a", None, state): 1}
    assert [(job["wire_name"], job["version"]) for job in listed()] == [("a", None)]


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_a_queue_that_no_client_has_declared_is_found(producer, redis_url, request, prefix):
    app = producer(broker_transport_options={"global_keyprefix": prefix})
    with redis.Redis.from_url(redis_url) as client:
        client.lpush("searches", '{"body": "a", "properties": {}}', "b")
        assert jobctl("status", "--system", "celery").code == 3
        for _ in range(2):
            app.send_task("a")
        client.delete(*client.keys("*_kombu.binding*"))

    assert counts() == counts("--system", "celery") == {("a", 1, "ready"): 2}
    assert [job["queue"] for job in listed("--namespace", prefix.rstrip(":"))] == ["celery"] * 2
    assert jobctl("status", "--namespace", "other").code == 3

    rq = RqHarness(redis_url)
    request.addfinalizer(rq.close)
    rq.add(State.READY, "of-rq", [{}])
    assert counts() == {("of-rq", 1, "ready"): 1}
    assert counts("--system", "celery") == {("a", 1, "ready"): 2}


def test_a_list_with_another_priority_is_found_after_the_keyspace_was_walked(producer, queue):
    app = producer(broker_transport_options={"priority_steps": list(range(10))})
    queue.client.mset({f"cache:{number}": "" for number in range(25_000)})
    with opened(queue.url, system="celery") as store:
        assert store.counts(Selection()) == []
        app.send_task("a", queue="default", priority=5)

        assert [job.queue for job in store.jobs(Selection())] == ["default"]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_check_counts_the_tasks_that_results_show_as_dropped(producer, redis_url, serializer):
    elsewhere = f"{redis_url.rpartition('/')[0]}/2"
    app = producer(result_backend=elsewhere, result_serializer=serializer)
    app.conf.result_accept_content = [serializer]
    app.backend.client.flushdb()
    app.send_task("a", ignore_result=True)
    Path("jobs.manifest").write_text("a => App.A\n")

    def check():
        limits = ("--crit=dropped=0", "--warn=unserved=off")
        found = jobctl("check", "--json", "--registry", "jobs.manifest", *limits).json
        return found["status"], [each["value"] for each in found["problems"]]

    assert check() == ("UNKNOWN", [None])
    Path("jobctl.toml").write_text(f'[celery]\nresult_backend = "{elsewhere}"')
    app.backend.mark_as_done("done", "NotRegistered")
    assert check() == ("OK", [])
    for task_id in ("one", "two"):
        app.backend.mark_as_failure(task_id, NotRegistered("removed"))
    assert check() == ("CRITICAL", [2])
    app.backend.client.flushdb()


def test_results_and_the_guard_count_a_dropped_task_once_and_for_a_day(queue, producer):
    backend = producer(result_backend=queue.url).backend
    for task_id, name in (("old", "forgotten"), ("new", "both"), ("bare", "unguarded")):
        backend.mark_as_failure(task_id, NotRegistered(name))
    backend.mark_as_failure("ran", NotRegistered("looked-up"), traceback="Traceback")
    old = json.loads(queue.client.get("celery-task-meta-old"))
    old["date_done"] = from_now(hours=-25).isoformat()
    queue.client.set("celery-task-meta-old", json.dumps(old))
    for name in ("both", "no-room"):
        queue.broker.stats.dropped(name)
    wait_for(lambda: queue.client.hlen("jobctl:dropped") == 2)

    [problem] = jobctl("check", "--json").json["problems"]

    assert (problem["metric"], problem["value"]) == ("dropped", 3)
    assert sorted(problem["wire_names"]) == ["both", "no-room", "unguarded"]
    assert jobctl("check", "no-*", "--json").json["metrics"]["dropped"] == 1


def park_dead(queue, job_id, span):
    raw = json.dumps(queue.message("a", {"pad": job_id * 50}, task_id=job_id)).encode()
    parking = FailureRecord(State.DEAD, "exhausted", "RuntimeError: boom")
    assert BrokerCommands(queue.app, Retention(span)).park(
        PoppedMessage(b"default", raw, job_id), parking
    )


def test_only_dead_jobs_with_a_retention_expire(queue):
    park_dead(queue, "soon", timedelta(hours=1))
    [quarantined] = queue.add(State.QUARANTINED, "a", [{}])
    released = FailureRecord(State.DEAD, "exhausted", "boom", native={"list": "default"}).dump()
    raw = json.dumps(queue.message("a", {}, task_id="released")).encode()
    queue.client.hset(PARKED_KEY, "released", released + b"\n" + raw)

    expiries = {job["id"]: job["expires_at"] for job in listed()}

    assert from_now() < datetime.fromisoformat(expiries.pop("soon")) <= from_now(hours=1)
    assert expiries == {quarantined: None, "released": None}
    assert "1 job parked and due to be purged" in jobctl("check").text


def test_the_guard_weighs_dead_jobs_rightly_after_each_change(queue):
    def assert_weighed():
        while queue.broker.sweep():
            pass
        stored = sum(map(len, queue.client.hvals(PARKED_KEY)))
        assert int(queue.client.hget(SWEEP_KEY, "bytes")) == stored

    for job_id in ("a", "bb", "ccc", "dddd"):
        park_dead(queue, job_id, timedelta(days=1))
    assert_weighed()
    assert jobctl("requeue", "--id", "a", "--force", "--yes").code == 0
    assert_weighed()
    assert jobctl("discard", "--id", "bb", "--yes", "--archive", "first").code == 0
    assert_weighed()
    # Their number is the same after these two.
    assert jobctl("discard", "--id", "ccc", "--yes", "--archive", "second").code == 0
    assert jobctl("restore", "first").code == 0
    assert_weighed()


def test_a_job_that_is_restored_after_its_time_stays(queue):
    park_dead(queue, "kept", timedelta(days=1))
    park_dead(queue, "late", timedelta(seconds=-1))
    assert jobctl("discard", "--id", "late", "--yes", "--archive", "saved").code == 0
    queue.client.hset(SWEEP_KEY, "swept_to", 0)

    assert jobctl("restore", "saved").code == 0
    while queue.broker.sweep():
        pass

    assert shown("late")["expires_at"] is None
