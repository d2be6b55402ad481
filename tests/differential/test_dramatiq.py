import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import redis
from dramatiq import Message
from dramatiq.results import ResultFailure, ResultMissing
from dramatiq.results.backends import RedisBackend

from jobctl.systems.dramatiq.keys import KEPT
from tests.differential.compare import compare
from tests.guards.deployment import BIN
from tests.support.servers import wait_for

APPLICATION = "dramatiq_application"


def observe(url, command, log, *, is_guarded):
    notes_url = url.rpartition("/")[0] + "/1"
    environment = {
        **os.environ,
        "BROKER_URL": url,
        "NOTES_URL": notes_url,
        "GUARDED": "1" * is_guarded,
        "GEVENT": "1" * command.endswith("gevent"),
        "dramatiq_worker_timeout": "50",
    }
    where = {"cwd": Path(__file__).parent, "env": environment}
    with redis.Redis.from_url(url) as client, redis.Redis.from_url(notes_url) as notes:
        client.flushall()
        send = f"import {APPLICATION}; {APPLICATION}.send_all()"
        subprocess.run([sys.executable, "-c", send], check=True, **where)
        words = [BIN / command, APPLICATION, "--processes", "1", "--threads", "4"]
        with log.open("a") as output:
            worker = subprocess.Popen(words, stderr=output, start_new_session=True, **where)
        try:
            queues = ("dramatiq:default.msgs", "dramatiq:default.DQ.msgs")
            wait_for(lambda: worker.poll() is not None or not client.exists(*queues), 180)
            assert worker.poll() is None, log.read_text()
            held = sum(each["name"].startswith("app-") for each in client.client_list())
            worker.terminate()
            assert worker.wait(120) == 0, log.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        seen = defaultdict(list, connections=[held])
        for scenario in notes.scan_iter(_type="list"):
            seen[scenario.decode()] = [json.loads(each) for each in notes.lrange(scenario, 0, -1)]
            # Hooks and callbacks run side by side.
            seen[scenario.decode()].sort(key=str)
        for scenario, ending in sorted(dead_letters(client), key=str):
            seen[scenario].append(ending)
        results = [client.lindex(key, 0) for key in client.scan_iter("?" * 32, _type="list")]
        seen["results"] = sorted(each for each in results if b"exn" not in each)
        return dict(seen)


def dead_letters(client):
    for redis_id, score in client.zrange("dramatiq:default.XQ", 0, -1, withscores=True):
        letter = Message.decode(client.hget("dramatiq:default.XQ.msgs", redis_id))
        scenario = letter.options.get("scenario") or letter.args[0]["options"]["scenario"]
        fate = "kept" if score >= KEPT else "expires"
        yield scenario, [fate, letter.actor_name, letter.kwargs, result_of(client, letter)]


def result_of(client, letter):
    try:
        return RedisBackend(client=client).get_result(letter)
    except ResultFailure as failure:
        return failure.orig_exc_type
    except ResultMissing:
        return None


def run(*args, retries=0):
    return ["ran", list(args), {}, retries]


def quarantined(name, **kwargs):
    return [["kept", name, kwargs, None]]


DIFFERENCES = {
    "connections": ("connection", [2]),
    "old": ("upcast", [run(500)]),
    "old, async": ("upcast", [run(500)]),
    "old, sealed": ("upcast", [run(500)]),
    "old, injected": ("upcast", [run("session", 500), ["tenant", "acme"]]),
    "old, retried": (
        "upcast",
        [run(500), run(500, retries=1), ["expires", "failing", {"euros": 5}, "KeyError"]],
    ),
    "old, injected, retried": (
        "upcast",
        [run(500), run(500, retries=1), ["expires", "failing_in", {"euros": 5}, None]],
    ),
    "old, sent again by middleware": ("upcast", [run(500), run(500)]),
    "the upcaster fails once": ("put-off", [run(1300)]),
    "an alias": ("alias", [run(5)]),
    "no actor": ("quarantine", quarantined("gone")),
    "a renamed keyword": ("quarantine", quarantined("narrow", address="a")),
    "a renamed keyword behind a decorator": ("quarantine", quarantined("wrapped", address="a")),
    "invalid": ("refused-enqueue", [["refused"]]),
}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["dramatiq", "dramatiq-gevent"])
def test_a_guard_changes_only_what_the_manual_lists(command, redis_url, tmp_path):
    bare = observe(redis_url, command, tmp_path / "bare.log", is_guarded=False)
    guarded = observe(redis_url, command, tmp_path / "guarded.log", is_guarded=True)

    expected = dict(DIFFERENCES)
    if command.endswith("gevent"):
        del expected["old, async"]
    compare(bare, guarded, expected)
