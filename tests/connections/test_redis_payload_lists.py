"""A list of messages is read in steps of a few megabytes, wherever its large ones lie."""

import random
from contextlib import closing
from itertools import pairwise

import pytest
import redis

from jobctl.backends.address import parse_address
from jobctl.backends.redis import RedisServer
from jobctl.backends.redis.list_paging import read_lists
from jobctl.model import State
from tests.harnesses.celery import HARNESSES
from tests.support.command import jobctl
from tests.support.slow_link import SlowLink

MEGABYTE = 1 << 20


def together(small, large):
    return range(small // 2, small // 2 + large)


def scattered(small, large):
    return set(random.Random(1).sample(range(small + large), large))


def in_runs_of_ten(small, large):
    starts = range(1000, small, small * 10 // large)
    return {start + offset for start in starts for offset in range(10)}


def fill(client, key, length, large_at):
    for start in range(0, length, 5000):
        indexes = range(start, min(length, start + 5000))
        client.rpush(
            key, *((b"%d " % n).ljust(MEGABYTE if n in large_at else 200) for n in indexes)
        )


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client
        client.acl_deluser("no-memory")
        client.flushdb()


def without_memory(client, url):
    rules = ("on", ">n0-m3m0ry", "~*", "+@read", "+select", "-keys", "-memory")
    client.execute_command("ACL", "SETUSER", "no-memory", *rules)
    return url.replace("://", "://no-memory:n0-m3m0ry@")


def read(url, client, keys):
    """Return the numbers in each list, and the bytes that Redis sent in each round trip."""
    numbers, sent = {key: [] for key in keys}, []
    with closing(RedisServer(parse_address(url), 60)) as server:
        ask = server.ask_pipeline

        def ask_and_note(*given):
            sent.append(client.info("stats")["total_net_output_bytes"])
            return ask(*given)

        server.ask_pipeline = ask_and_note
        for key, page in read_lists(server, keys):
            numbers[key] += [int(each[:8].split()[0]) for each in page]
    return numbers, [after - before for before, after in pairwise(sent)]


@pytest.mark.parametrize("may_weigh", [True, False])
@pytest.mark.parametrize(
    ("small", "layout"),
    [(50_000, together), (50_000, scattered), (50_000, in_runs_of_ten), (300_000, together)],
)
def test_round_trips_follow_the_bytes_and_none_is_huge(redis_url, client, small, layout, may_weigh):
    length = small + 100
    fill(client, b"line", length, layout(small, 100))
    url = redis_url if may_weigh else without_memory(client, redis_url)

    numbers, rounds = read(url, client, [b"line"])

    assert numbers[b"line"] == list(range(length))
    assert len(rounds) < 100 + small // 4000
    assert max(rounds) < 16 * MEGABYTE


@pytest.mark.parametrize("may_weigh", [True, False])
def test_lists_of_every_length_are_read_whole_and_side_by_side(redis_url, client, may_weigh):
    lengths = {b"list-%d" % n: n for n in (*range(110), 342, 343, 344, 345, 686, 4001)}
    for key, length in lengths.items():
        fill(client, key, length, range(300, 320) if length > 343 else ())
    client.set("text", "no list")
    url = redis_url if may_weigh else without_memory(client, redis_url)

    numbers, rounds = read(url, client, [*lengths, b"text"])

    assert numbers == {b"text": []} | {key: list(range(n)) for key, n in lengths.items()}
    assert len(rounds) < 80


def test_large_celery_messages_amid_small_ones_take_few_round_trips(redis_url, client):
    with closing(HARNESSES[0](redis_url)) as queue:
        for size, count in ((1, 5000), (MEGABYTE // 2, 100), (1, 5000)):
            queue.seed(State.READY, "send-email", {"to": "a" * size}, count)

    with SlowLink(redis_url) as link:
        counts = jobctl("status", "--json", "--url", link.url).json["counts"]

    assert [row["count"] for row in counts] == [10_100]
    assert link.round_trips < 100
