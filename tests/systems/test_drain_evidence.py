"""What a drain finds in pickles and unknown keys, and what it learns by watching."""

import json
import pickle
import zlib
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from jobctl.backends.address import parse_address
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.redis import RedisServer, unknown_keys
from jobctl.model import State
from jobctl.operations import drain as operations
from jobctl.operations.drain_model import Watch
from tests.cli.test_wording import offered
from tests.contract.shortcuts import drain, emails
from tests.harnesses.bullmq import BullMQ
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl


class Sync:
    @classmethod
    def handle(cls): ...


SYNC = f"{__name__}.Sync"


@pytest.fixture
def rq(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(RqHarness(redis_url)) as harness:
        yield harness


@pytest.fixture
def bullmq(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    with closing(BullMQ(redis_url)) as harness:
        yield harness


@pytest.mark.parametrize("argument", [Sync, Sync(), Sync.handle, partial(print, Sync)])
def test_a_class_that_a_pickle_names_is_not_drained(rq, argument):
    rq.queue().enqueue("app.run", [argument])

    result = drain(rq, SYNC)

    assert (result.code, result.json["ask_instead"]) == (3, ["app.run"])


def test_a_class_is_not_drained_over_its_method(rq):
    rq.queue().enqueue(Sync.handle)

    assert drain(rq, SYNC).code == 1
    assert drain(rq, f"{SYNC}.handle", "--exact").code == 1


@pytest.mark.parametrize("settings", ["", '[names."run"]\ndispatch = "0"\n'])
def test_a_name_in_an_unknown_key_is_not_drained(rq, tmp_path, settings):
    (tmp_path / "jobctl.toml").write_text(settings)
    rq.add(State.READY, "app.resize", [{}])
    rq.client.rpush("rq:plugin:ann@example.com:held", json.dumps({"task": "app.send"}))

    result = drain(rq, "app.send", "--exact")

    assert result.code == 3
    assert "rq:plugin:*," in result.json["doubts"][0]
    assert "example.com" not in result.text + jobctl("doctor").text
    assert drain(rq, "app.send", "--ignore", "unreadable").code == 0
    assert drain(rq, "app.other").code == 0
    assert "rq:plugin:* (1)" in json.dumps(jobctl("doctor", "--json").json["findings"])


def test_keys_of_every_type_are_searched_within_limits(rq, monkeypatch):
    client = rq.client
    client.set("k:string", zlib.compress(pickle.dumps(("in.string", 1), 2)))
    client.rpush("k:list", *["not.in.list", "in.list.either", '{"in.list": 1}'] * 50)
    client.sadd("k:set", pickle.dumps(["in.set"]))
    client.zadd("k:zset", {json.dumps({"name": "in.zsét"}): 1})
    client.hset("k:hash", "name", "in.hash")
    client.xadd("k:stream", {"name": "in.stream"})
    keys = sorted(client.scan_iter("k:*"))
    names = ["in.string", "in.list", "in.set", "in.zsét", "in.hash", "in.stream"]

    with closing(RedisServer(parse_address(rq.url), 10)) as server:
        hits, is_whole = unknown_keys.search_keys(server, keys, names)
        assert is_whole
        assert sorted(hits.values()) == ["k:hash", "k:set", "k:stream", "k:string", "k:zset"]
        for limit in ("MOST_KEYS", "MOST_VALUES", "MOST_BYTES"):
            with monkeypatch.context() as patch:
                patch.setattr(unknown_keys, limit, 5)
                assert not unknown_keys.search_keys(server, keys, names).is_whole


def test_wait_is_the_step_for_trimmed_events(bullmq):
    bullmq.add(State.FINISHED, "other", emails(5))
    bullmq.client.xtrim(bullmq.key("default:events"), 2, approximate=False)

    result = jobctl("drain-status", "send-email")

    assert result.code == 3
    assert offered(result)[-2:] == ["--wait", "15m"]
    assert "--ignore unseen" not in " ".join(result.text.split())


def test_wait_closes_the_gap_of_events_that_keep_being_trimmed(bullmq, monkeypatch):
    read, events = operations.StoreSnapshot, bullmq.key("default:events")

    def after_more_traffic(*arguments):
        # The stream keeps the job from before the previous read, and nothing older.
        bullmq.add(State.FINISHED, "other", emails(1))
        added = [at for at, event in bullmq.client.xrange(events) if event[b"event"] == b"added"]
        bullmq.client.xtrim(events, minid=added[-2], approximate=False)
        return read(*arguments)

    bullmq.add(State.FINISHED, "other", emails(2))
    monkeypatch.setattr(operations, "StoreSnapshot", after_more_traffic)

    assert jobctl("drain-status", "send-email", "--quiet-for", "3s", "--wait", "1m").code == 0


def test_wait_outlasts_results_that_expire_within_the_quiet_period(rq):
    job = rq.queue().enqueue("os.getpid", result_ttl=2)
    rq.work()
    rq.client.persist(job.key)
    words = ("drain-status", "app.send", "--quiet-for", "3s")

    assert jobctl(*words).code == 3
    assert jobctl(*words, "--wait", "1m").code == 0


def watched(*reads, **flags):
    """Return whether reads at these seconds, with history since those, cover seconds 10 and on."""
    start, watch = datetime(2030, 1, 1, tzinfo=UTC), Watch()
    for second, history in reads:
        until = None if history is None else start + timedelta(seconds=history)
        gap = Gap(Unseen.RECENT_ENQUEUES, "", "", until=until, **flags)
        at = start + timedelta(seconds=second)
        watch.add_read(at, at, [gap])
    return watch.closes(gap, start + timedelta(seconds=10))


def test_watching_is_evidence_only_while_history_reaches_the_previous_read():
    assert watched((10, 9), (20, 9), (30, 19), (40, 29))
    assert not watched((10, 9), (20, 11), (30, 19), (40, 29))
    assert not watched((10, None), (20, None))
    assert not watched((10, 9), (20, 9), (30, 19), is_enqueue=True)
