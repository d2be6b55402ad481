import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import redis

from jobctl.backends.address import parse_address
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.backends.redis.server import RedisServer
from jobctl.formats.guard_records import MOST_NAMES, OTHER_NAMES
from jobctl.guards.admission import Refusal
from jobctl.guards.counters import Counters, flush_all
from jobctl.guards.redis_stats import GuardStats
from jobctl.model import Verdict
from tests.support.servers import Redis, wait_for

PRODUCER = """
import multiprocessing, os, sys, redis
from jobctl.guards.redis_stats import GuardStats

counters = GuardStats(redis.Redis.from_url(sys.argv[1]), "q:").counters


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
    counters = GuardStats(client, "q:").counters
    client.set("q:jobctl:guard", "no hash")

    counters.enqueued("a", 1)
    counters.dequeued("a", None)
    client.delete("q:jobctl:guard")

    wait_for(lambda: client.hmget("q:jobctl:guard", "enqueued:1:a", "dequeued:0:a") == ["1", "1"])


def test_a_dequeue_tells_of_a_producer_without_a_guard(client):
    counters = GuardStats(client, "q:").counters

    counters.dequeued("a", 1, enqueued_at=time.time() - 1000)
    GuardStats(client, "q:").counters.dequeued("a", 1, enqueued_at=time.time() - 5000)

    assert 940 < time.time() - int(client.hget("q:jobctl:guard", "enqueued_at:1:a")) / 1000 < 1060


def test_the_hour_runs_from_the_first_put_off_and_starts_again_after_it(client):
    stats, future = GuardStats(client, "q:"), Refusal(Verdict.FUTURE_VERSION, "", may_pass=True)

    assert stats.delay("id", future) == 1
    client.decrby("q:jobctl:put-off:id", 1800_000)
    assert stats.delay("id", future) == 60
    client.decrby("q:jobctl:put-off:id", 1800_000)
    assert stats.delay("id", future) is None
    assert stats.delay("id", future) == 1


def dropped(url, hours=24):
    with closing(RedisServer(parse_address(url), 30)) as server:
        found = RedisGuardRecords(server, b"q:").dropped(datetime.now(UTC) - timedelta(hours=hours))
    return {each.wire_name: each.number for each in found}


def test_dropped_jobs_are_counted_by_name_and_forgotten_after_two_days(client, redis_url):
    stats, hour = GuardStats(client, "q:"), int(time.time() // 3600)
    for age in (3, 30, 60):
        client.hset("q:jobctl:dropped", f"{hour - age}:a:b", f"{age}:{(hour - age) * 3600_000}")

    for name in ("a:b", "a:b", None):
        stats.dropped(name)

    wait_for(lambda: dropped(redis_url) == {"a:b": 5, None: 1})
    assert dropped(redis_url, hours=100) == {"a:b": 35, None: 1}
    assert 0 < client.ttl("q:jobctl:dropped") <= 48 * 3600
    assert client.keys() == ["q:jobctl:dropped"]


def test_names_are_bounded_in_the_store_and_no_job_goes_uncounted(client, redis_url):
    hour = int(time.time() // 3600)
    client.hset("q:jobctl:dropped", mapping={f"{hour}:{n}": "0:0" for n in range(1000)})
    client.hset("q:jobctl:guard", mapping={f"enqueued:1:{n}": 0 for n in range(4 * MOST_NAMES)})
    stats = GuardStats(client, "q:")

    for name in ("7", "new", "newer"):
        stats.counters.enqueued(name, 1)
    stats.dropped("new")

    fields = ["enqueued:1:7", "enqueued:1:new", f"enqueued:0:{OTHER_NAMES}"]
    wait_for(lambda: client.hmget("q:jobctl:guard", fields) == ["1", None, "2"])
    wait_for(lambda: dropped(redis_url) == {None: 1})


def test_names_are_bounded_in_memory():
    writes = []
    counters = Counters(writes.extend)

    for name in ("x" * 5000, *map(str, range(MOST_NAMES + 50))):
        counters.note_dequeue(name, 1)
    counters.flush()

    assert len(writes) == MOST_NAMES
    assert [each.dequeued for each in writes if each.name == OTHER_NAMES] == [52]


def test_a_full_redis_is_noticed_with_or_without_info_and_still_counts_what_is_dropped():
    with Redis() as server, redis.Redis.from_url(server.url()) as admin:
        admin.execute_command("ACL SETUSER app on nopass ~* +@all -info")
        limited = GuardStats(
            redis.Redis("127.0.0.1", server.port, username="app", password="x"), "q:"
        )
        stats = GuardStats(admin, "q:")
        admin.set("ballast", bytes(20 << 20))
        used, answers = admin.info("memory")["used_memory"], []
        for limit in (0, used * 2, int(used * 1.06), used // 2):
            admin.config_set("maxmemory", limit)
            answers.append((stats.is_nearly_full(), limited.is_nearly_full()))
        limited.dropped("a")
        flush_all()

        assert answers == [(False, False), (False, False), (True, False), (True, True)]
        assert dropped(server.url()) == {"a": 1}
    assert not stats.is_nearly_full()


@pytest.mark.parametrize("kind", [redis.ConnectionPool, redis.BlockingConnectionPool])
def test_guard_stats_take_one_connection_and_none_from_the_applications_pool(
    client, redis_url, kind
):
    application = redis.Redis(
        connection_pool=kind.from_url(redis_url, max_connections=1, client_name="app")
    )
    stats = GuardStats(application, "q:")

    with application.pipeline() as busy, ThreadPoolExecutor(8) as threads:
        busy.watch("anything")
        list(threads.map(lambda n: stats.counters.enqueued(str(n), 1), range(8)))
        wait_for(
            lambda: (
                client.hmget("q:jobctl:guard", [f"enqueued:1:{n}" for n in range(8)]) == ["1"] * 8
            )
        )
        assert [each["name"] for each in client.client_list()].count("app") == 2
    application.connection_pool.disconnect()
    stats.client.connection_pool.disconnect()


def test_a_time_limit_that_strikes_during_a_write_reaches_the_job():
    def time_is_up(*_):
        raise TimeoutError

    def write(_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert noticed.wait(60)

    noticed, before = threading.Event(), signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            Counters(write).enqueued("a", 1)
    finally:
        noticed.set()
        signal.signal(signal.SIGUSR1, before)
