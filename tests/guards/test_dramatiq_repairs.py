"""Changes to messages that real workers hold in their memory."""

import os
import signal
import subprocess
import time
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits.backends import RedisBackend

from jobctl.formats import worker_records as records
from jobctl.guards.dramatiq import install
from tests.contract.shortcuts import listed
from tests.guards.deployment import BIN
from tests.support.command import jobctl
from tests.support.dramatiq_app import has_published, message, parked, usual_middleware, working
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
HOUR = 3_600_000


@pytest.fixture
def runs():
    return []


@pytest.fixture
def bare(redis_url, monkeypatch, runs):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    broker = RedisBroker(url=redis_url, middleware=usual_middleware(), maintenance_chance=0)
    dramatiq.actor(lambda to, *rest: runs.append(to), actor_name="mail", broker=broker)
    return broker


@pytest.fixture
def broker(bare):
    install(bare)
    return bare


@pytest.fixture
def clock(monkeypatch):
    """Sets the workers' idea of what is due ahead, by milliseconds."""

    def advance(span):
        monkeypatch.setattr("dramatiq.worker.current_millis", lambda: time.time() * 1000 + span)

    return advance


def change(*words):
    return jobctl(*words, "--yes", "--json").json


def held(count):
    wait_for(lambda: sum(bool(job["holder"]) for job in listed()) == count, what="claims")


def settle(worker):
    """Until every copy in the worker's memory has had its turn."""
    wait_for(lambda: not listed())
    worker.join()


def test_changes_reach_the_delayed_messages_of_a_guarded_worker(broker, runs, clock):
    for to in ("edited", "sooner", "cancelled", "undone", "restored", "moved", "untouched"):
        broker.enqueue(message("mail", to=to), delay=HOUR)
    broker.declare_queue("other")

    def edit(to, *words):
        done = change("edit", f"--where=to={to}", *words)
        assert done["edited"] == 1
        return done["archive"]

    def cancel(to):
        return change("discard", f"--where=to={to}", "--state=scheduled")["archive"]

    with working(broker) as worker:
        held(7)
        wait_for(has_published)
        edit("edited", "--set-arg=to=new")
        edit("moved", "--set-queue=other")
        cancel("cancelled")
        assert change("restore", edit("undone", "--set-arg=to=wrong"))["restored"] == 1
        assert change("restore", cancel("restored"))["restored"] == 1
        edit("sooner", "--set-due=1s")
        assert wait_for(lambda: runs) == ["sooner"]
        clock(2 * HOUR)
        settle(worker)

    assert sorted(runs) == ["moved", "new", "restored", "sooner", "undone", "untouched"]
    assert not broker.client.keys("dramatiq:jobctl:recalled:*")


def test_cancelled_copies_leave_room_for_other_delayed_messages(broker, runs, monkeypatch):
    monkeypatch.setattr("dramatiq.worker.DELAY_QUEUE_PREFETCH", 2)
    for to in "ab":
        broker.enqueue(message("mail", to=to), delay=HOUR)

    with working(broker):
        held(2)
        assert change("discard", "--state=scheduled")["discarded"] == 2
        broker.enqueue(message("mail", to="next"), delay=1)
        assert wait_for(lambda: runs) == ["next"]


def test_a_delayed_message_that_redis_has_lost_still_runs(broker, runs, clock):
    broker.enqueue(message("mail", to="a"), delay=HOUR)

    with working(broker):
        held(1)
        broker.client.flushdb()
        clock(2 * HOUR)
        assert wait_for(lambda: runs) == ["a"]


def test_what_a_worker_without_the_guard_holds_is_claimed(bare, runs, monkeypatch):
    bare.enqueue(message("mail", to="a"), delay=HOUR)
    words = ("edit", "mail", "--set-due=now")

    with working(bare):
        held(1)
        assert "stop it cleanly" in change(*words)["skips"][0]["next_step"]
        assert change("discard", "--state=scheduled")["skipped"] == {"claimed": 1}

    def fetch(*_):
        return bare.do_fetch("default.DQ", 1)

    with monkeypatch.context() as patch:
        patch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", fetch)
        assert change(*words)["skipped"] == {"claimed": 1}
    bare.do_requeue("default.DQ", *bare.client.hkeys("dramatiq:default.DQ.msgs"))
    assert change(*words)["edited"] == 1
    with working(bare):
        assert wait_for(lambda: runs) == ["a"]


def test_pipelines_and_groups_stay_whole(broker, runs):
    broker.add_middleware(GroupCallbacks(RedisBackend(client=broker.client)))
    dramatiq.pipeline([message("old", to="first"), message("mail", "next")], broker=broker).run()
    group = dramatiq.group([message("old", to=to) for to in ("one", "two")], broker=broker)
    group.add_completion_callback(message("mail", to="done"))
    group.run()

    assert change("discard", "--where=to=one", "--state=ready")["skipped"] == {"unsupported": 1}
    assert set(change("edit", "mail", "--set-queue=other")["skipped"]) == {"unsupported"}
    assert change("edit", "old", "--set-name=mail", "--force")["edited"] == 3
    with working(broker) as worker:
        settle(worker)

    assert sorted(runs) == ["done", "first", "next", "one", "two"]


def test_a_pickle_is_edited_exactly_or_not_at_all(bare, runs, monkeypatch):
    monkeypatch.setattr("dramatiq.message.global_encoder", dramatiq.PickleEncoder())
    values = [Decimal("1.10"), datetime.now(UTC), b"\xff", 10**40, (uuid.uuid4(),)]
    for each in (values, Fraction(1, 3)):
        bare.enqueue(message("mail", address=each))

    done = change("edit", "mail", "--rename-arg=address=to", "--force")
    bare.enqueue(message("mail", to="last"))
    with working(bare):
        wait_for(lambda: len(runs) == 2)

    assert (done["edited"], done["skipped"]) == (1, {"unsupported": 1})
    assert repr(values) in map(repr, runs)


def test_repairs_need_no_more_than_their_privileges(broker, redis_url):
    user, rules = uuid.uuid4().hex, "+hset +hdel +zrem +rpush +zadd +lpush +lset +lrem +sadd +srem"
    broker.client.execute_command(
        f"ACL SETUSER {user} on >secret ~dramatiq:* +@read -keys -memory +select +eval {rules}"
    )
    url = ("--url", redis_url.replace("//", f"//{user}:secret@"))
    dramatiq.actor(lambda: 1 / 0, actor_name="doomed", broker=broker, max_retries=0).send()
    broker.enqueue(message("doomed"), delay=HOUR)
    broker.enqueue(message("doomed").copy(queue_name="unread"))

    with working(broker):
        [dead] = parked(1).values()
        held(1)
        moved = change("edit", "doomed", "--set-queue=other", *url)
        assert listed("--id", dead["id"]) == [dead | {"queue": "other"}]
        assert broker.client.keys("dramatiq:jobctl:sizes:*") == [b"dramatiq:jobctl:sizes:other"]
        assert (moved["edited"], change("restore", moved["archive"], *url)["restored"]) == (3, 3)
    assert change("edit", "doomed", "--set-queue=a.DQ")["skipped"] == {"unsupported": 3}


PAUSED = """
import os, pathlib, time, dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Pipelines
from jobctl.guards.dramatiq import install

broker = RedisBroker(url=os.environ["JOBCTL_URL"], middleware=[Pipelines()], heartbeat_timeout=2000)
install(broker)

@dramatiq.actor(broker=broker)
def mail(to, *rest):
    with open("runs", "a") as file:
        print(to, file=file)
    while not pathlib.Path("go-on").exists():
        time.sleep(0.01)
"""


@pytest.mark.parametrize("taker", ["jobctl", "dramatiq"])
def test_a_paused_worker_is_shut_out_of_what_was_taken_from_it(broker, runs, monkeypatch, taker):
    Path("paused.py").write_text(PAUSED)
    dramatiq.pipeline([message("mail", to="began"), message("mail", "next")], broker=broker).run()
    words = [BIN / "dramatiq", "paused:broker", "--processes=1", "--threads=1"]
    environment = {**os.environ, "dramatiq_worker_timeout": "50"}
    paused = subprocess.Popen(words, env=environment, start_new_session=True)
    try:
        wait_for(lambda: Path("runs").exists() and Path("runs").read_text())
        broker.enqueue(message("mail", to="fetched"))
        held(2)
        os.killpg(paused.pid, signal.SIGSTOP)
        monkeypatch.setattr(records, "SILENCE", timedelta(seconds=1.5))
        wait_for(lambda: listed("--stalled"))
        if taker == "jobctl":
            done = change("requeue", "--stalled", "--force")
            assert (done["requeued"], "will not start" in str(done["notes"])) == (2, True)
        else:
            broker.heartbeat_timeout, broker.maintenance_chance = 1500, 10**6
            broker.do_qsize("default")
            broker.heartbeat_timeout = 60_000
        with working(broker) as worker:
            settle(worker)

        Path("go-on").touch()
        os.killpg(paused.pid, signal.SIGCONT)
        broker.enqueue(message("mail", to="later"))
        wait_for(lambda: "later" in Path("runs").read_text() and not listed())
    finally:
        os.killpg(paused.pid, signal.SIGKILL)
        paused.wait()

    assert sorted(runs) == ["began", "fetched", "next"]
    assert Path("runs").read_text().split() == ["began", "later"]


def test_a_worker_that_wakes_after_the_plan_keeps_its_jobs(bare, monkeypatch):
    bare.enqueue(message("mail", to="a"))
    bare.do_fetch("default", 1)
    bare.client.zadd("dramatiq:__heartbeats__", {bare.broker_id: 1000})
    assert "cannot be shut out" in jobctl("discard", "--stalled", "--dry-run").text
    monkeypatch.setattr(
        "jobctl.cli.change_dialog.Terminal.agrees_to", lambda *_: bare.do_qsize("default")
    )

    assert change("requeue", "--stalled", "--force")["skipped"] == {"claimed": 1}
