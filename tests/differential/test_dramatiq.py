import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import redis
from dramatiq import Message
from dramatiq.brokers.redis import RedisBroker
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


JOBS = 60


def numbers_in(path):
    return [int(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def observe_a_shutdown(url, folder, kind, seed, *, is_guarded, hangs):
    """Stop a busy worker at a moment that the seed picks, and return what it left behind."""
    chance, producer = random.Random(seed), RedisBroker(url=url, middleware=[])
    client, log = producer.client, folder / "log"
    client.flushall()
    folder.mkdir()
    for number in range(JOBS):
        # A cold shutdown has a job that would outlast a warm one.
        seconds = 3600 if (kind, number) == ("cold", 0) else chance.uniform(0, 0.3)
        message = Message("default", "work", (number, seconds), {}, {})
        producer.enqueue(
            message, delay=chance.choice([None, None, 1, 3_600_000]) if number else None
        )
    environment = {
        **os.environ,
        "BROKER_URL": url,
        "GUARDED": "1" * is_guarded,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.getenv("PYTHONPATH", "")]),
        "dramatiq_worker_timeout": "50",
    }
    words = [BIN / "dramatiq", "dramatiq_shutdown_application", "--processes=1", "--threads=4"]
    with log.open("w") as output:
        worker = subprocess.Popen(
            words, stderr=output, start_new_session=True, cwd=folder, env=environment
        )
    try:
        begun = chance.randint(1, 10)
        wait_for(lambda: 0 in (began := numbers_in(folder / "began")) and len(began) >= begun)
        if hangs:
            (folder / "hang").touch()
        time.sleep(chance.uniform(0, 0.2))
        worker.terminate()
        if kind == "cold":
            wait_for(lambda: "Shutting down..." in log.read_text())
            time.sleep(chance.uniform(0, 0.2))
            worker.terminate()
        code = worker.wait(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()

    began, returned = numbers_in(folder / "began"), set(numbers_in(folder / "returned"))
    raws = client.hvals("dramatiq:default.msgs") + client.hvals("dramatiq:default.DQ.msgs")
    stored = [Message.decode(raw).args[0] for raw in raws]
    seen = {
        "exit code": [code],
        "lost": [set(range(JOBS)) - returned - set(stored)],
        "run twice": [len(began) - len(set(began))],
        "dead letters": [client.zcard("dramatiq:default.XQ")],
    }
    if kind == "warm":
        seen["cut short"] = [set(began) - returned]
        seen["stored twice, or after its run"] = [len(stored) + len(returned) - JOBS]
        seen["claims"] = [client.keys("dramatiq:__acks__*")]
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["warm", "cold"])
@pytest.mark.parametrize(("seed", "hangs"), [(1, False), (2, True)])
def test_a_guarded_worker_stops_as_a_bare_one_does(kind, seed, hangs, redis_url, tmp_path):
    bare, guarded = (
        observe_a_shutdown(redis_url, tmp_path / name, kind, seed, is_guarded=on, hangs=hangs)
        for name, on in (("bare", False), ("guarded", True))
    )

    assert (bare["lost"], bare["run twice"]) == ([set()], [0])
    compare(bare, guarded, {})
