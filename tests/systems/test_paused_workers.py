"""A closed connection proves that a worker has ended only where nothing else can have closed it."""

import os
import signal
import uuid
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import redis
from dramatiq.brokers.redis import RedisBroker

from jobctl.formats import worker_records as records
from jobctl.guards.dramatiq import install
from jobctl.model import State
from tests.contract.shortcuts import listed
from tests.guards.dramatiq_site import DramatiqSite
from tests.harnesses.bullmq import BullMQ
from tests.harnesses.rq import RqHarness
from tests.support import rq_app
from tests.support.celery_app import CeleryApp
from tests.support.command import jobctl
from tests.support.dramatiq_app import usual_middleware, working
from tests.support.servers import Redis, free_port, wait_for

pytestmark = pytest.mark.slow

GUARDED_CELERY = """
import jobctl.guards.celery, jobctl.guards.heartbeat

jobctl.guards.heartbeat.BEAT = 0.3
jobctl.guards.celery.install(app)
app.conf.task_acks_late = True
"""
RQ_TASKS = """
import time

def hold():
    record("held")
    time.sleep(600)
"""


@pytest.fixture
def server(monkeypatch):
    """A Redis of the test's own, since the tests change its settings."""
    with Redis() as server, redis.Redis.from_url(server.url()) as server.client:
        monkeypatch.setenv("JOBCTL_URL", server.url())
        # jobctl knows a server's start to the second, and must see the workers start later.
        wait_for(lambda: server.client.info()["uptime_in_seconds"] >= 2)
        yield server


def drain(name, *words):
    flags = ("--quiet-for=0", "--ignore=schedules", "--exact")
    return jobctl("drain-status", name, *flags, *words)


def doubt(name, *words):
    """The text of an answer that must be "cannot tell"."""
    result = drain(name, *words)
    assert result.code == 3, result.text
    return result.text


def denied(server, command):
    """The flag for a user who may do all but this."""
    name = uuid.uuid4().hex
    server.client.execute_command(f"ACL SETUSER {name} on >x ~* &* +@all -{command}")
    return "--url", server.url().replace("//", f"//{name}:x@")


def close_idle_connections(server):
    """Sets a timeout, and waits until only subscribers and this test are left connected."""
    server.client.config_set("timeout", 1)
    wait_for(lambda: len(server.client.client_list("normal")) == 1, what="the timeout")
    server.client.config_set("timeout", 20)


def age_records(server, key, span):
    """Moves the guards' last heartbeats into the past."""
    for worker, stored in server.client.hgetall(key).items():
        seen_at, _, record = stored.partition(b" ")
        earlier = int(seen_at) - int(span.total_seconds() * 1000)
        server.client.hset(key, worker, b"%d %b" % (earlier, record))


def assert_a_killed_worker_is_doubted_without_proof(server, name, commands):
    wait_for(lambda: drain(name).code == 0, what="the killed worker's connection to close")
    for command, grant in commands.items():
        assert grant in doubt(name, *denied(server, command))
    server.client.replicaof("127.0.0.1", free_port())
    server.client.replicaof("NO", "ONE")
    assert "failover" in doubt(name)


BY_CLIENT_LIST = {"config": "+config|get", "info": "+info", "client": "+client|list"}


@pytest.fixture
def celery(server, monkeypatch):
    monkeypatch.setattr(records, "BEAT", 0.3)
    with closing(CeleryApp(server.url(), GUARDED_CELERY)) as site:
        yield site


def silence_celery_worker(site, how, monkeypatch):
    """Stops a guarded worker that holds four jobs, and takes them back."""
    site.python("for key in 'abcd': hold.delay(key)")
    worker = site.start("--without-mingle")
    wait_for(lambda: len(site.runs()) == 2)
    wait_for(lambda: sum(bool(job["holder"]) for job in site.jobs().values()) == 4)
    os.killpg(worker.pid, how)
    monkeypatch.setattr(records, "SILENCE", timedelta(seconds=2))
    wait_for(lambda: len(site.jobs("--stalled")) == 4)
    wait_for(lambda: not site.client.info("clients")["blocked_clients"], what="its last pop to end")
    assert site.ask("requeue", "--stalled", "--force", "--yes").json["requeued"] == 4


def test_a_paused_celery_worker_is_doubted_for_an_hour_after_a_timeout(server, celery, monkeypatch):
    silence_celery_worker(celery, signal.SIGSTOP, monkeypatch)
    close_idle_connections(server)
    Path("release").touch()
    second = celery.start("--without-mingle")
    wait_for(lambda: len(celery.runs()) == 6 and not celery.jobs())
    second.terminate()
    second.wait(60)

    assert "closes idle connections" in doubt("hold")
    assert drain("hold", "--ignore=unseen").code == 0
    age_records(server, records.WORKERS_KEY, timedelta(minutes=55))
    assert "closes idle connections" in doubt("hold")
    age_records(server, records.WORKERS_KEY, timedelta(minutes=5))
    wait_for(lambda: drain("hold").code == 0)


def test_a_killed_celery_worker_needs_proof(server, celery, monkeypatch):
    silence_celery_worker(celery, signal.SIGKILL, monkeypatch)
    assert_a_killed_worker_is_doubted_without_proof(server, "note", BY_CLIENT_LIST)


def test_a_stopping_celery_worker_is_doubted_where_the_timeout_is_hidden(server, celery):
    celery.write("")
    celery.python("hold.delay('stopping')")
    stopping = celery.start("--without-mingle")
    celery.await_runs("stopping")
    stopping.terminate()
    wait_for(lambda: not server.client.exists("_kombu.binding.celery.pidbox"))
    close_idle_connections(server)
    celery.start("--without-mingle")
    wait_for(lambda: celery.ask("workers", "--ask-workers").json["workers"])

    assert "+config|get" in doubt("hold", "--ask-workers", *denied(server, "config"))


def test_a_long_idle_client_shows_that_there_is_no_timeout(server, celery, monkeypatch):
    celery.write("")
    celery.start("--without-mingle")
    wait_for(lambda: drain("hold", "--ask-workers").code == 0)
    words = ("hold", "--ask-workers", *denied(server, "config"))
    assert "+config|get" in doubt(*words)

    monkeypatch.setattr("jobctl.backends.liveness.LONGEST_PAUSE", timedelta(seconds=1))

    wait_for(lambda: drain(*words).code == 0)


@pytest.fixture
def dramatiq(server, tmp_path):
    with closing(DramatiqSite(server.url(), tmp_path)) as site:
        yield site


def silence_dramatiq_worker(site, how, monkeypatch):
    worker = site.start("new")
    wait_for(lambda: site.client.exists("dramatiq:jobctl:workers", "dramatiq:__heartbeats__") == 2)
    os.killpg(worker.pid, how)
    monkeypatch.setattr(records, "SILENCE", timedelta())


def test_a_paused_dramatiq_worker_is_doubted_after_a_timeout(server, dramatiq, monkeypatch):
    silence_dramatiq_worker(dramatiq, signal.SIGSTOP, monkeypatch)
    close_idle_connections(server)

    assert "closes idle connections" in doubt("mail")
    age_records(server, "dramatiq:jobctl:workers", timedelta(hours=1))
    assert drain("mail").code == 0


def test_a_killed_dramatiq_worker_needs_proof(server, dramatiq, monkeypatch):
    silence_dramatiq_worker(dramatiq, signal.SIGKILL, monkeypatch)
    assert_a_killed_worker_is_doubted_without_proof(server, "mail", BY_CLIENT_LIST)


def test_a_live_worker_whose_guard_has_stopped_writing_is_doubted(server, monkeypatch):
    monkeypatch.setattr("jobctl.guards.heartbeat.BEAT", 3600)
    broker = RedisBroker(url=server.url(), middleware=usual_middleware())
    install(broker)
    broker.declare_queue("default")

    def is_doubted(*words):
        age_records(server, "dramatiq:jobctl:workers", timedelta(minutes=1))
        result = drain("mail", *words)
        return result.code == 3 and "missed its last heartbeats" in result.text

    with working(broker):
        wait_for(lambda: drain("mail").code == 0)
        wait_for(is_doubted)
        wait_for(lambda: is_doubted("--ignore=running", "--quiet-for=1s"))  # it may miss counts too


@pytest.fixture
def rq(server):
    rq_app.deploy(RQ_TASKS)
    with closing(RqHarness(server.url())) as harness:
        harness.add(State.FINISHED, "other", [{}])
        yield harness


@rq_app.since(2, 3, "guard")
def test_a_timeout_spares_the_subscription_of_an_rq_worker(server, rq, monkeypatch):
    guarded = ("--worker-class", "jobctl.guards.rq.SimpleWorker")
    rq.queue().enqueue("tasks.hold", job_timeout=3600)
    with rq_app.serving(rq.url, "paused", *guarded) as process:
        wait_for(rq_app.runs)
        os.killpg(process.pid, signal.SIGSTOP)
        monkeypatch.setattr(records, "SILENCE", timedelta())
        close_idle_connections(server)
        assert "connected" in doubt("mail")

    grants = {"info": "+info", "pubsub": "+pubsub"}
    assert_a_killed_worker_is_doubted_without_proof(server, "mail", grants)


def reconnect_subscribers(server):
    """An RQ worker subscribes again, on a connection that no longer has its name."""
    wait_for(server.client.pubsub_channels)
    server.client.client_kill_filter(_type="pubsub")
    wait_for(server.client.pubsub_channels, what="a new subscription")


@rq_app.since(2, 3, "second subscription")
def test_an_unlisted_rq_worker_is_doubted_without_its_named_connection(server, rq):
    job = rq.queue().enqueue("tasks.hold", job_timeout=-1)
    with rq_app.serving(rq.url, "simple", "--worker-class", "rq.SimpleWorker"):
        wait_for(rq_app.runs)
        # Its hash expires during a long job, and RQ then unlists it.
        server.client.delete("rq:worker:simple", "rq:workers")
        job.delete()
        reconnect_subscribers(server)
        close_idle_connections(server)
        assert "simple is connected" in doubt("tasks.hold")
        assert "+client|list" in doubt("tasks.hold", *denied(server, "client"))
    wait_for(lambda: drain("tasks.hold").code == 0)


@rq_app.since(2, 3, "second subscription")
def test_an_rq_worker_of_another_database_raises_no_doubt(server, rq):
    with rq_app.serving(server.url(1), "elsewhere") as process:
        wait_for(server.client.pubsub_channels)
        assert drain("tasks.hold").code == 0
        reconnect_subscribers(server)
        os.killpg(process.pid, signal.SIGSTOP)
        server.client.client_kill_filter(_type="normal", skipme=True)  # its named one too
        assert drain("tasks.hold").code == 0


def test_a_bullmq_worker_that_lost_a_job_needs_proof(server, monkeypatch):
    with closing(BullMQ(server.url())) as queue:
        queue.add_stalled("mail", [{}])
        assert jobctl("requeue", "--stalled", "--force", "--yes").code == 0
        queue.work()
        queue.native("rest")
        assert listed() == []

        server.client.config_set("timeout", 20)
        wait_for(lambda: "closes idle connections" in drain("mail").text)
        assert (drain("mail").code, drain("resize").code) == (3, 0)
        with monkeypatch.context() as later:
            later.setattr("jobctl.backends.liveness.LONGEST_PAUSE", timedelta())
            assert drain("mail").code == 0
        server.client.config_set("timeout", 0)
        assert_a_killed_worker_is_doubted_without_proof(server, "mail", BY_CLIENT_LIST)
