"""What a command costs in a large store. These tests count, and never time."""

import json
import os
import re
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
import redis

from jobctl.backends.address import parse_address
from jobctl.backends.redis import RedisServer, paging
from jobctl.model import State
from jobctl.operations import journal as journal_module
from tests.contract.shortcuts import drain, emails, needs, requeue
from tests.support.command import jobctl
from tests.support.redis_keys import add_other_keys
from tests.support.slow_link import SlowLink
from tests.support.stores import opened

QUEUES = 200
A_FEW = 6
MEGABYTE = 1 << 20
LARGE = {"to": os.urandom(MEGABYTE // 4).hex()}
LARGE_JOBS, MOST_MEGABYTES = 64, 28  # together they weigh 32
START_OF_A_WALK = re.compile(rb"\r\nSCAN\r\n\$1\r\n0\r\n\$5\r\nMATCH\r\n")


def links_of_reads(queue, jobs):
    """The link that each command went over. The store has `jobs` ready emails."""
    links = {}
    with SlowLink(queue.url) as links["status"]:
        rows = jobctl("status", "--json", "--url", links["status"].url).json["counts"]
        assert sum(row["count"] for row in rows) == jobs
    with SlowLink(queue.url) as links["check"]:
        result = jobctl("check", "--url", links["check"].url)
        assert result.code in (0, 1), result.text
    for name, code in (("send-email", 1), ("resize", 0)):
        with SlowLink(queue.url) as link:
            result = drain(queue, name, "--url", link.url)
            assert result.code == code, result.text
        links[f"drain-status {name}"] = link
    return links


@needs("server")
def test_round_trips_do_not_grow_with_the_queues(queue, registry):
    def round_trips(jobs):
        return {name: link.round_trips for name, link in links_of_reads(queue, jobs).items()}

    for name in ("default", "other"):
        queue.add(State.READY, "send-email", emails(QUEUES // 2), queue=name)
    few = round_trips(QUEUES)
    for number in range(QUEUES):
        queue.add(State.READY, "send-email", emails(1), queue=f"tenant-{number}")
    many = round_trips(2 * QUEUES)
    assert all(0 < many[name] <= few[name] + A_FEW for name in few), (few, many)


@needs("redis")
def test_a_command_walks_the_keyspace_once_at_most(queue, registry):
    queue.add(State.READY, "send-email", emails(3))
    with redis.Redis.from_url(queue.url) as client:
        add_other_keys(client, 25_000)
        # Beside a worker that is active, Dramatiq's drain has to look again for new queues.
        for key in client.scan_iter("*:__heartbeats__", count=50_000):
            for worker, seen in client.zrange(key, 0, -1, withscores=True):
                client.zadd(key, {worker: seen - 30_000})
    links = links_of_reads(queue, 3).items()
    walks_made = {name: len(START_OF_A_WALK.findall(link.requests)) for name, link in links}
    assert max(walks_made.values()) == 1, walks_made


def peak_megabytes(*words):
    tracemalloc.start()
    try:
        result = jobctl(*words, "--json")
        return tracemalloc.get_traced_memory()[1] // MEGABYTE, result.json
    finally:
        tracemalloc.stop()


def test_large_jobs_among_small_ones_are_read_a_few_at_a_time(queue, registry):
    state, small = queue.stranded, 300
    queue.seed(state, "send-email", {"to": "a"}, small)
    reads = [("status",), ("list",), ("decode",), ("requeue", "--state", state, "--dry-run")]
    for words in reads:  # so that imports are not weighed
        jobctl(*words)
    queue.seed(state, "send-email", LARGE, LARGE_JOBS)
    peaks, answers = zip(*(peak_megabytes(*words) for words in reads), strict=True)
    assert len(answers[1]["jobs"]) == answers[2]["verdicts"]["ok"] == small + LARGE_JOBS
    assert max(peaks) < MOST_MEGABYTES, dict(zip(reads, peaks, strict=True))


@needs("redis")
def test_a_queue_of_large_jobs_is_read_a_few_at_a_time(queue):
    jobctl("status")
    queue.seed(State.READY, "send-email", LARGE, LARGE_JOBS)
    peak, answer = peak_megabytes("status")
    assert [row["count"] for row in answer["counts"]] == [LARGE_JOBS]
    assert peak < MOST_MEGABYTES


@needs("redis")
def test_large_jobs_do_not_hide_behind_small_ones_in_a_queue(queue):
    queue.seed(State.READY, "send-email", {"to": "a"}, 300)
    jobctl("status")
    queue.seed(State.READY, "send-email", LARGE, LARGE_JOBS)
    queue.seed(State.READY, "send-email", {"to": "a"}, 300)
    peak, answer = peak_megabytes("status")
    assert [row["count"] for row in answer["counts"]] == [600 + LARGE_JOBS]
    assert peak < MOST_MEGABYTES


def test_small_values_in_a_hash_do_not_earn_a_much_longer_page(redis_url):
    """Redis gives the fields in no order, so a page then holds few of any large ones."""
    with redis.Redis.from_url(redis_url) as client:
        client.hset("jobs", mapping=dict.fromkeys(range(5000), "x" * 100))
    server, taken = RedisServer(parse_address(redis_url), 30), 0
    for pages in paging.hashes(server, [b"jobs"]):
        assert len(pages[b"jobs"]) <= taken + 16  # a page ends with a whole bucket
        taken += len(pages[b"jobs"])
    server.close()
    assert taken == 5000


@needs("server")
def test_batches_of_a_rate_grow_on_a_slow_link(queue, journal):
    queue.add(queue.stranded, "send-email", emails(60))
    with SlowLink(queue.url, latency=0.025) as link:
        assert requeue(queue, "--force", "--rate", "200/s", "--url", link.url).code == 0
    first, second, *_ = (len(line["jobs"]) for line in lines_of(journal) if "jobs" in line)
    # A batch takes a round trip at least, in which 10 more jobs fall due.
    assert first == 10 < second


def lines_of(journal):
    return [json.loads(line) for line in journal.read_text().splitlines()]


def write_lines(journal, lines):
    journal.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in lines))


@pytest.fixture
def one_run(queue, journal):
    """The journal's lines of a requeue, whose job is parked again."""
    queue.add(queue.stranded, "send-email", emails(1))
    assert requeue(queue, "--force").code == 0
    queue.work(fail=True)
    return lines_of(journal)


@needs("sqlite")
def test_only_the_end_of_a_long_journal_is_read(queue, registry, journal, one_run, monkeypatch):
    now = datetime.now(UTC)
    write_lines(
        journal,
        (
            line | {"run": f"{age:08x}", "at": (now - timedelta(hours=6 * age)).isoformat()}
            for age in reversed(range(2000))
            for line in one_run
        ),
    )
    looked_at, is_before = [], journal_module._is_before
    monkeypatch.setattr(
        journal_module, "_is_before", lambda *given: looked_at.append(1) or is_before(*given)
    )

    runs = jobctl("history", "--limit", "5", "--json").json["runs"]
    assert [int(run["run"], 16) for run in runs] == [4, 3, 2, 1, 0]
    assert 0 < len(looked_at) < 50

    looked_at.clear()
    assert requeue(queue).json["skipped"] == {"keeps-failing": 1}
    assert 0 < len(looked_at) < 50

    looked_at.clear()
    assert requeue(queue, "resize").json["requeued"] == 0
    assert not looked_at


@needs("sqlite")
@pytest.mark.parametrize(
    ("which", "strange"),
    [(0, {"action": "transmute"}), (1, {"action": "transmute"}), (1, {"event": "transmute"})],
)
def test_a_journal_line_of_an_unknown_kind_is_reported(queue, journal, one_run, which, strange):
    write_lines(journal, [*one_run, one_run[which] | {"run": "0" * 8} | strange])
    plan = ("requeue", "--state", queue.stranded, "--force", "--dry-run")
    for words in (["history"], ["history", "--json"], plan, [*plan, "--json"]):
        result = jobctl(*words)
        assert result.code == 0
        assert re.search(r"does not know \([^)]*transmute", result.text), (words, result.text)


def test_a_check_asks_for_the_workers_once(queue, registry, monkeypatch):
    queue.add(State.READY, "send-email", emails(1))
    with opened(queue.url) as store:
        adapter = type(store)
    fleet, calls = adapter.fleet, []
    monkeypatch.setattr(adapter, "fleet", lambda store: calls.append(store) or fleet(store))

    jobctl("check")

    assert len(calls) == 1
