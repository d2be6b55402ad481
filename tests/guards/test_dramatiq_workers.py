"""Who is seen to be there, and what a drain makes of it, with real workers."""

import os
import signal
import threading
import uuid
from datetime import timedelta
from pathlib import Path

import dramatiq
import pytest
import redis
from dramatiq.brokers.redis import RedisBroker

from jobctl.formats import worker_records as records
from jobctl.guards import heartbeat, manifest_builder
from jobctl.guards.dramatiq import install
from tests.contract.shortcuts import listed
from tests.guards.dramatiq_site import DramatiqSite
from tests.support.command import installed, jobctl
from tests.support.dramatiq_app import (
    fleet,
    has_published,
    message,
    parked,
    usual_middleware,
    working,
)
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
HEARTBEATS, RECORDS = "dramatiq:__heartbeats__", "dramatiq:jobctl:workers"
APP = """
import dramatiq
from dramatiq.brokers.stub import StubBroker
broker = StubBroker()
for name, options in {actors}.items():
    dramatiq.actor(lambda *args: 0, actor_name=name, broker=broker, **options)
"""
ON_GIVING_UP = "on_failure" if dramatiq.__version__ == "1.17.0" else "on_retry_exhausted"
CALLBACKS = {"charge": {ON_GIVING_UP: "refund"}, "refund": {"on_success": "notify"}}


@pytest.fixture
def client(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def new_broker(client, redis_url):
    def new(*, is_guarded, actors=None, url=redis_url):
        broker = RedisBroker(url=url, middleware=usual_middleware(), maintenance_chance=0)
        if is_guarded:
            install(broker)
        for name, options in (actors or {"mail": {}}).items():
            dramatiq.actor(lambda *args: None, actor_name=name, broker=broker, **options)
        return broker

    return new


def registry(name, actors):
    Path(f"{name}.py").write_text(APP.format(actors=actors))
    return "--registry", f"{name}:broker"


def age_heartbeats(client, seconds):
    for broker_id in client.zrange(HEARTBEATS, 0, -1):
        client.zincrby(HEARTBEATS, -1000 * seconds, broker_id)


def drain(name, *words):
    return jobctl("drain-status", name, "--exact", *words)


def test_a_guarded_fleet_is_known_beside_its_producers_and_leaves_no_record(client, new_broker):
    broker, producer = new_broker(is_guarded=True), new_broker(is_guarded=True)
    producer.enqueue(message("mail").copy(queue_name="forgotten"))

    with working(broker):
        wait_for(lambda: client.zscore(HEARTBEATS, broker.broker_id))
        shown = jobctl("workers", "--json").json
        wait_for(has_published)
        assert fleet().is_known

    [worker] = shown["workers"]
    assert (worker["pid"], worker["queues"], worker["state"]) == (os.getpid(), ["default"], "live")
    assert (shown["unserved"], shown["cannot_see"]) == (["forgotten"], [])
    assert fleet() == ([], None)
    assert drain("other", *registry("left", {"other": {}})).code == 0


def test_a_process_without_the_guard_is_a_gap_until_it_is_seen_not_to_poll(client, new_broker):
    bare = new_broker(is_guarded=False)

    with working(guarded := new_broker(is_guarded=True)):
        wait_for(lambda: client.zscore(HEARTBEATS, guarded.broker_id))
        wait_for(has_published)
        with working(bare):
            wait_for(lambda: client.zscore(HEARTBEATS, bare.broker_id))
            assert (len(fleet().workers), fleet().is_known) == (1, False)
            assert drain("mail", "--quiet-for=1s").code == 3
        client.zincrby(HEARTBEATS, -20_000, bare.broker_id)
        assert fleet().is_known
        assert [drain("mail", f"--quiet-for={span}").code for span in ("10s", "5m")] == [0, 3]

        client.sadd(f"dramatiq:__acks__.{bare.broker_id}.default.DQ", "held")
        assert (len(fleet().live), fleet().is_known) == (2, False)


def test_workers_that_poll_slowly_are_waited_for(client, new_broker):
    new_broker(is_guarded=False).do_qsize("default")
    age_heartbeats(client, 20)
    worker = dramatiq.Worker(new_broker(is_guarded=True), worker_timeout=5000, worker_threads=0)

    worker.start()
    try:
        assert fleet().gap
    finally:
        worker.stop()


def test_a_name_that_has_just_run_without_the_guard_cannot_be_told(client, new_broker):
    broker = new_broker(is_guarded=False)
    broker.enqueue(message("mail"))

    with working(broker):
        wait_for(lambda: not listed())
        result = drain("mail")
        assert (result.code, "leaves no trace" in result.text) == (3, True)
        assert drain("mail", "--quiet-for=0").code == drain("mail", "--ignore=unseen").code == 0


def test_a_stale_heartbeat_is_no_live_queue(client, new_broker):
    new_broker(is_guarded=False).do_qsize("default")
    age_heartbeats(client, 600)

    result = drain("mail", "--quiet-for=0")

    assert (result.code, "Check --url" in result.text) == (3, True)


def test_callbacks_that_are_set_on_actors_block_a_drain(client, new_broker):
    actors = {**CALLBACKS, "notify": {}, "mail": {}}
    broker, app = new_broker(is_guarded=True, actors=actors), registry("current", actors)
    broker.enqueue(message("charge"), delay=3_600_000)

    def codes(*words):
        return [drain(name, "--quiet-for=0", *words).code for name in ("refund", "notify", "mail")]

    assert (codes(*app), codes()) == ([1, 1, 0], [3, 3, 3])
    with working(broker):
        wait_for(has_published)
        assert codes() == codes(*registry("upcoming", {"charge": {}})) == [3, 3, 0]


def test_a_periodic_actor_and_its_callbacks_are_schedules(client, new_broker):
    broker = new_broker(is_guarded=True, actors=CALLBACKS)
    broker.get_actor("charge").options["periodic"] = "0 0 * * *"

    with working(broker):
        wait_for(lambda: client.exists(HEARTBEATS))
        assert [drain(name).code for name in ("charge", "refund", "mail")] == [3, 3, 0]


def test_a_worker_that_is_back_from_a_silence_blocks_until_its_jobs_end(
    client, new_broker, monkeypatch
):
    monkeypatch.setattr(heartbeat, "BEAT", 0.05)
    broker, busy, release = new_broker(is_guarded=True), threading.Event(), threading.Event()
    dramatiq.actor(lambda: busy.set() or release.wait(60), actor_name="slow", broker=broker).send()

    def beats(count):
        for _ in range(count):
            record = client.hget(RECORDS, broker.broker_id)
            wait_for(lambda record=record: client.hget(RECORDS, broker.broker_id) != record)

    with working(broker):
        assert busy.wait(60)
        with monkeypatch.context() as silence:
            silence.setattr(heartbeat, "SILENCE", timedelta(seconds=0.04))
            beats(2)
        client.delete("dramatiq:default.msgs", *client.keys("dramatiq:__acks__*"))
        beats(5)
        result = drain("slow", "--quiet-for=0")
        release.set()
        assert (result.code, "was silent" in result.text) == (3, True)
        wait_for(lambda: drain("slow", "--quiet-for=0").code == 0)


def test_a_worker_that_a_restart_cut_off_may_be_paused_for_an_hour(client, new_broker):
    new_broker(is_guarded=False).do_qsize("default")
    now, uptime = client.time()[0], client.info()["uptime_in_seconds"]

    def code(silent_for):
        client.hset(RECORDS, "unheard", f"{(now - silent_for) * 1000} {{}}")
        return drain("mail", "--quiet-for=0").code

    assert (code(uptime + 60), code(uptime + 3700)) == (3, 0)


def test_a_worker_needs_no_more_than_its_privileges(client, new_broker, redis_url, monkeypatch):
    def url(rules):
        name = uuid.uuid4().hex
        client.execute_command(f"ACL SETUSER {name} on >secret +select {rules}")
        return redis_url.replace("//", f"//{name}:secret@")

    monkeypatch.setattr(heartbeat, "BEAT", 0.05)
    broker = new_broker(is_guarded=True, url=url("~dramatiq* +@read +@write +@scripting +time"))
    reader = url("~dramatiq:* +@read -keys -memory")
    busy, release = threading.Event(), threading.Event()

    @dramatiq.actor(broker=broker)
    def slow():
        busy.set()
        release.wait(60)

    client.hset(RECORDS, mapping={"gone": "1 {}", "holding": "1 {}"})
    client.zadd(HEARTBEATS, {"holding": 1})
    broker.enqueue(message("slow"), delay=1)
    broker.enqueue(message("removed"))

    with working(broker):
        assert busy.wait(60)
        parked(1)
        wait_for(has_published)
        record = client.hget(RECORDS, broker.broker_id)
        wait_for(lambda: client.hget(RECORDS, broker.broker_id) != record)
        wait_for(lambda: not client.hexists(RECORDS, "gone"))
        plan = jobctl("requeue", "--dry-run", "--json", "--url", reader)
        holders = [job["holder"] for job in listed("slow")]
        release.set()
        assert holders == [broker.broker_id]

    assert plan.json["skipped"] == {"old-worker": 1}
    assert client.hkeys(RECORDS) == [b"holding"]


def test_a_requeue_waits_for_the_manifest_of_a_worker_that_has_just_started(
    new_broker, monkeypatch
):
    with working(old := new_broker(is_guarded=True)):
        old.enqueue(message("invoice"))
        parked(1)
    describe = manifest_builder.manifest.describe
    monkeypatch.setattr(
        manifest_builder.manifest,
        "describe",
        lambda checker: wait_for(Path("go").exists) and describe(checker),
    )
    requeue, code = ("requeue", "--yes", "--json"), registry("new", {"invoice": {}})

    with working(new_broker(is_guarded=True, actors={"invoice": {}})):
        refused = jobctl(*requeue)
        assert (refused.code, "have just started" in refused.text) == (2, True)
        assert jobctl(*requeue, *code, "--wait=1s").json["skipped"] == {"old-worker": 1}

        threading.Timer(1, Path("go").absolute().touch).start()
        assert jobctl(*requeue, "--wait=60s").json["requeued"] == 1


def test_a_deploy_is_gated_by_its_workers_and_a_silent_one_stalls(redis_url, tmp_path, monkeypatch):
    site = DramatiqSite(redis_url, tmp_path)
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    try:
        site.send("new", ("invoice", {"key": "a"}))
        old = site.start("old")
        parked(1)
        wait_for(has_published)
        assert site.ask("requeue", "--yes").json["skipped"] == {"old-worker": 1}
        gate = ("preflight", "--registry=app:broker", "--url", redis_url)
        assert installed(*gate, cwd=tmp_path / "new", env=site.environment()).code == 0

        new = site.start("new")
        site.stop(old)
        assert site.ask("requeue", "--yes", "--wait=60s").json["requeued"] == 1
        wait_for(lambda: site.events("run", "a") and not listed())

        site.python(
            "new",
            "import app; app.broker.get_actor('app.invoice').send_with_options("
            "kwargs={'key': 'b'}, delay=3_600_000)",
        )
        [holder] = wait_for(lambda: [job["holder"] for job in listed() if job["holder"]])
        os.killpg(new.pid, signal.SIGSTOP)
        monkeypatch.setattr(records, "SILENCE", timedelta(seconds=0.2))
        wait_for(lambda: listed("--stalled"))
        [worker] = site.ask("workers").json["workers"]
        assert (worker["id"], worker["state"]) == (holder, "silent")
        assert "stalled=1" in jobctl("check").text
        assert "is still connected" in drain("other").text
        os.killpg(new.pid, signal.SIGKILL)
        wait_for(lambda: drain("other", "--quiet-for=0", *registry("any", {"a": {}})).code == 0)
    finally:
        site.close()


def test_a_delayed_message_that_a_live_worker_has_forgotten_is_overdue(client, new_broker):
    broker = new_broker(is_guarded=False)
    broker.enqueue(message("mail"), delay=-400_000)
    broker.do_fetch("default.DQ", 1)

    result = jobctl("check")

    assert (result.code, "overdue=1" in result.text) == (1, True)
