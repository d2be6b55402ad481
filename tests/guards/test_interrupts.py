"""A signal or an exception inside a guard's call leaves no lock or connection held."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import redis

from jobctl.guards import recording_failures
from jobctl.guards.counters import Counters
from jobctl.guards.heartbeat import Heartbeat
from jobctl.guards.redis_heartbeat import RedisHeartbeatStore
from jobctl.guards.redis_stats import GuardStats
from tests.support.servers import wait_for

# Half-made objects of redis-py complain when they are collected.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Interrupt(BaseException):
    pass


def interrupt():
    raise Interrupt


def at_each_point(work, handler):
    """Run `work` again and again, calling `handler` one step later each time, as a signal would.

    Python runs signal handlers as a function starts, and as a call returns.
    """
    for target in count():
        steps = count()

        def profile(frame, event, arg, steps=steps, target=target):
            if event != "c_call" and next(steps) == target:
                handler()

        gc.disable()  # or the steps would include finalizers, which swallow exceptions
        try:
            sys.setprofile(profile)
            work()
        except Interrupt:
            pass
        finally:
            sys.setprofile(None)
            gc.enable()
        if next(steps) <= target:
            return
        yield target


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as thread:
        yield lambda work, *args: thread.submit(work, *args).result(60)


@pytest.fixture
def client(redis_url):
    own = GuardStats(redis.Redis.from_url(redis_url, client_name="guard"), "q:").client
    own.ping()
    yield own
    own.connection_pool.disconnect()


CALLS = {
    "command": lambda client: client.echo("first"),
    "pipeline": lambda client: client.pipeline().echo("first").echo("first").execute(),
}


def holds_one_connection(client):
    gc.collect()
    return [each["name"] for each in client.client_list()].count("guard") == 1


@pytest.mark.parametrize("call", CALLS)
def test_an_exception_at_any_point_frees_the_connection(client, other_thread, call):
    points = at_each_point(lambda: CALLS[call](client), interrupt)

    replies = [other_thread(client.echo, "next") for _ in points]

    assert len(replies) > 20 and set(replies) == {b"next"}
    wait_for(lambda: holds_one_connection(client))


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_handler_can_call_redis_at_any_point_of_another_call(client, other_thread, call):
    inner, outer = [], []
    expected = CALLS[call](client)

    for _ in at_each_point(
        lambda: outer.append(CALLS[call](client)), lambda: inner.append(client.echo("inner"))
    ):
        assert other_thread(client.ping)

    assert len(inner) > 20 and set(inner) == {b"inner"}
    assert all(reply == expected for reply in outer)
    wait_for(lambda: holds_one_connection(client))


def test_an_exception_at_any_point_of_a_flush_loses_no_count_and_holds_no_lock(other_thread):
    written = []
    counters = Counters(written.extend)
    counters.note_dequeue("a", 1)

    for point in at_each_point(counters.flush, interrupt):
        other_thread(counters.flush)
        assert [each.name for each in written].count("a") >= 1, point
        written.clear()
        counters.note_dequeue("a", 1)

    assert point > 10


def test_an_exception_at_any_point_of_a_doubt_leaves_the_heartbeat_running(
    client, other_thread, monkeypatch
):
    monkeypatch.setattr(
        recording_failures.log, "disabled", True
    )  # Python's own logging can keep its lock
    heartbeat = Heartbeat(RedisHeartbeatStore(client, "q:"), "w", tuple, None)
    heartbeat.start()

    for _ in at_each_point(
        lambda: recording_failures.report("job", "a job", wait=False), interrupt
    ):
        other_thread(recording_failures.settle, "job")
    recording_failures.settle("job")
    heartbeat.leave()

    wait_for(lambda: not client.exists("q:jobctl:workers"))
