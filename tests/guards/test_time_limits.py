"""A Redis that hangs, or a call that is stuck, holds up no start, exit or heartbeat."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import redis

from jobctl.guards import redis_client, time_limit
from jobctl.guards.admission import NO_HANDLER
from jobctl.guards.redis_client import GuardClient
from jobctl.systems.celery.dead_letters import PARKED_KEY
from jobctl.systems.celery.guard.broker_commands import PoppedMessage
from jobctl.systems.celery.guard.dead_letters import DeadLetters, FailedJob
from jobctl.systems.celery.guard.inflight_tracker import InflightJob, InflightTracker
from tests.harnesses.celery import CeleryHarness
from tests.support.servers import wait_for

SETUP = """
import sys, threading, redis
from jobctl.guards import time_limit
from jobctl.guards.heartbeat import Heartbeat
from jobctl.guards.redis_heartbeat import RedisHeartbeatStore
from jobctl.guards.redis_stats import GuardStats

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

time_limit.LONGEST_WAIT = 0.2
stats = GuardStats(redis.Redis("127.0.0.1", int(sys.argv[1]), socket_timeout=None), "q:")
"""
STEPS = {
    "announcement": "stats.announce()",
    "first record": "Heartbeat(RedisHeartbeatStore(stats.client, 'q:'), 'w', tuple, None).start()",
    "exit": "stats.counters.enqueued('a', 1); stats.counters.enqueued('a', 1)",
    "no threads": "threading.Thread.start = refuse; stats.announce()",
}


@pytest.mark.parametrize("step", STEPS)
def test_a_server_that_never_answers_does_not_hold_up_the_process(step):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = str(silent.getsockname()[1])
        program = SETUP + STEPS[step]

        subprocess.run([sys.executable, "-c", program, port], check=True, timeout=120)

        silent.settimeout(1)
        silent.accept()[0].close()  # the guard did try to write


@pytest.mark.parametrize("has_waiting_job", [False, True])
def test_a_celery_worker_exits_while_redis_hangs(has_waiting_job, redis_url, monkeypatch, caplog):
    monkeypatch.setattr(time_limit, "LONGEST_WAIT", 0.2)
    with closing(CeleryHarness(redis_url)) as queue:
        tracker = InflightTracker(queue.broker, SimpleNamespace(hostname="w", app=queue.app))
        dead_letters = DeadLetters(queue.broker, tracker)
        # The end of a job, which waits for the next round trip.
        ended = InflightJob("ended", b"", None, has_eta=False)
        tracker.release_later(ended, [queue.broker.sweep_script()])
        if has_waiting_job:
            queue.client.set(PARKED_KEY, "no hash")
            delivery = PoppedMessage(b"default", b"{}", "unparked", tag="tag")
            dead_letters.keep(FailedJob(delivery, NO_HANDLER.failure_record(), list, False))
        others = set(threading.enumerate())
        queue.client.client_pause(120_000, all=False)
        try:
            dead_letters.close()
            writers = set(threading.enumerate()) - others
        finally:
            queue.client.client_unpause()
        for writer in writers:
            writer.join()

    assert len(writers) == 1
    assert "Redis is not answering" in caplog.text
    assert ("it may be lost" in caplog.text) == has_waiting_job


def test_a_stuck_call_lets_others_through_on_one_more_connection(redis_url, monkeypatch):
    monkeypatch.setattr(redis_client, "_FIRST_WAIT", 0.01)
    monkeypatch.setattr(redis_client, "_SECOND_WAIT", 60)
    client = GuardClient(redis.ConnectionPool.from_url(redis_url, client_name="guard"))
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def get_stuck(inner):
        inner.ping()
        is_stuck.set()
        may_go_on.wait()

    def count_connections(_=None):
        return [each["name"] for each in client.client_list()].count("guard")

    with ThreadPoolExecutor(6) as threads:
        threads.submit(client._call, get_stuck)
        try:
            assert is_stuck.wait(60)
            assert set(threads.map(count_connections, range(5))) == {2}
        finally:
            may_go_on.set()

    wait_for(lambda: count_connections() == 1)
    client.connection_pool.disconnect()
