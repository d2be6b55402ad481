import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from jobctl.guards.counters import Counters
from jobctl.guards.gate import Refusal
from jobctl.guards.ledger import Ledger
from jobctl.model import Verdict
from tests.support.servers import wait_for

PRODUCER = """
import multiprocessing, os, sys, redis
from jobctl.guards.ledger import Ledger

counters = Ledger(redis.Redis.from_url(sys.argv[1]), "q:").counters


def enqueue(name):
    for _ in range(5):
        counters.enqueued(name, 1)


enqueue("parent")
child = multiprocessing.get_context("fork").Process(target=enqueue, args=["child"])
child.start()
child.join()
if not os.fork():
    enqueue("killed")
    os.kill(os.getpid(), 9)
os.wait()
enqueue("parent")
"""


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        yield client


def test_no_way_of_ending_hides_an_enqueue_and_a_fork_repeats_none(client, redis_url):
    subprocess.run([sys.executable, "-c", PRODUCER, redis_url], check=True)

    stored = client.hgetall("q:jobctl:guard")
    assert (stored["enqueued:1:parent"], stored["enqueued:1:child"]) == ("10", "5")
    assert abs(int(stored["enqueued_at:1:killed"]) / 1000 - time.time()) < 60
    assert "worker" not in stored


def test_many_threads_count_exactly_in_few_writes_and_an_idle_process_flushes():
    writes = []
    counters = Counters(writes.append)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: counters.dequeued("a", 1), range(4000)))

    wait_for(lambda: sum(each.dequeued for write in writes for each in write) == 4000)
    assert len(writes) < 100


def test_a_failing_write_fails_nothing_and_is_made_up_for(client):
    counters = Ledger(client, "q:").counters
    client.set("q:jobctl:guard", "no hash")

    counters.enqueued("a", 1)
    counters.dequeued("a", None)
    client.delete("q:jobctl:guard")

    wait_for(lambda: client.hmget("q:jobctl:guard", "enqueued:1:a", "dequeued:0:a") == ["1", "1"])


def test_a_dequeue_tells_of_a_producer_without_a_guard(client):
    counters = Ledger(client, "q:").counters

    counters.dequeued("a", 1, enqueued_at=time.time() - 1000)
    Ledger(client, "q:").counters.dequeued("a", 1, enqueued_at=time.time() - 5000)

    assert 940 < time.time() - int(client.hget("q:jobctl:guard", "enqueued_at:1:a")) / 1000 < 1060


def test_the_hour_runs_from_the_first_put_off_and_starts_again_after_it(client):
    ledger, future = Ledger(client, "q:"), Refusal(Verdict.FUTURE_VERSION, "", may_pass=True)

    assert ledger.delay("id", future) == 1
    client.decrby("q:jobctl:put-off:id", 1800_000)
    assert ledger.delay("id", future) == 60
    client.decrby("q:jobctl:put-off:id", 1800_000)
    assert ledger.delay("id", future) is None
    assert ledger.delay("id", future) == 1
