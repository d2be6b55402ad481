import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis
import rq

from tests.differential.compare import compare
from tests.support.rq_app import deploy, runs, serving, since
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, since(2, 3, "guard")]


def observe(server, worker, folder, **environment):
    Path(folder).mkdir()
    shutil.copy(Path(__file__).with_name("rq_application.py"), f"{folder}/shop.py")
    done = subprocess.run(
        [sys.executable, "-c", "import shop; shop.main()", server.new_database(), worker],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def differences_with_no_registry(bare):
    """Each is the name in the manual, and what is not as in the bare run. None is for nothing."""
    parked = {"events": None, "status": "failed", "expires": None}
    [[of_a_worker]] = bare["connections-of-a-worker"]["events"]
    [[of_a_producer]] = bare["connections-of-a-producer"]["events"]
    return {
        "no-handler": ("quarantine", {**parked, "retries left": 1}),
        "no-handler-under-a-job-class": ("quarantine", parked),
        "a-misfit": ("quarantine", parked),
        "a-misfit-behind-a-decorator": ("quarantine", parked),
        "alias": ("quarantine", parked),
        "due": (
            "scheduler",
            {"events": [["ran", "ann", "hello"]], "status": "finished", "expires": 500},
        ),
        "connections-of-a-worker": ("connection", {"events": [[of_a_worker + 1]]}),
        "connections-of-a-producer": ("connection", {"events": [[of_a_producer + 1]]}),
    }


def differences_with_a_registry(bare):
    def upcast(scenario):
        events = [["ran", 500] if each == ["ran", 5] else each for each in bare[scenario]["events"]]
        return "upcast", {"events": events}

    stamped = {"meta": {"payload_version": 2}}
    put_off = {"events": None, "status": "scheduled", "expires": None}
    finished = {key: bare["old"][key] for key in ("status", "expires")}
    return {
        **differences_with_no_registry(bare),
        "current": ("stamp", stamped),
        "current-by-hand": ("stamp", stamped),
        "progress": ("stamp", {"meta": {"progress": 50, "payload_version": 2}}),
        "old": upcast("old"),
        "old-retried": upcast("old-retried"),
        "old-tried-twice-by-its-class": upcast("old-tried-twice-by-its-class"),
        "old-and-dead": upcast("old-and-dead"),
        "sent-again-by-a-callback": (
            "upcast",
            {**stamped, "events": [["ran", 500]], "stored": "('shop.charge', (), {'amount': 500})"},
        ),
        "alias": ("alias", {**upcast("old")[1], **finished}),
        "newer": ("put-off", put_off),
        "an-upcaster-that-fails-once": ("put-off", put_off),
        "a-later-version-keyword": ("put-off", put_off),
        "invalid": ("refused-enqueue", {**dict.fromkeys(bare["invalid"]), "events": [["raised"]]}),
    }


def expectations(bare, differences):
    def changed(scenario, changes):
        whole = {**bare[scenario], **changes}
        is_stored = whole.get("status")
        return {
            key: value
            for key, value in whole.items()
            if value is not None or (is_stored and key != "events")
        }

    return {
        scenario: (name, changed(scenario, changes))
        for scenario, (name, changes) in differences(bare).items()
    }


@pytest.mark.parametrize("worker", ["Worker", "SimpleWorker"])
def test_the_guard_changes_only_what_the_manual_lists(redis_server, worker):
    bare = observe(redis_server, worker, "bare")
    plain = observe(redis_server, worker, "plain", GUARDED="1")
    full = observe(redis_server, worker, "full", GUARDED="1", JOBCTL_REGISTRY="shop:registry")

    compare(bare, plain, expectations(bare, differences_with_no_registry))
    compare(bare, full, expectations(bare, differences_with_a_registry))
    assert full["old-and-decoded-by-its-handler"]["events"][0] == ["ran", 500]
    assert (bare["failure_ttl"]["expires"], bare["retries"]["retries left"]) == (600, 0)


STOPPABLE = """
import contextlib, os, signal, rq
from datetime import timedelta
from jobctl.guards.rq import Guard

GUARD = (Guard,) if os.environ["GUARDED"] else ()


def step(number):
    record("began", number)
    record("ended", number)


class Worker(*GUARD, getattr(rq, os.environ["WORKER"])):
    def _install_signal_handlers(self):
        super()._install_signal_handlers()
        signal.signal(signal.SIGUSR2, self.stop_cold)

    def stop_cold(self, *args):
        "As on a second SIGTERM, which RQ heeds only a second after the first."
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self._stop_requested = True
        self._shutdown_requested_date = rq.utils.now() - timedelta(seconds=2)
        self.request_force_stop(*args)

    def kill_horse(self):
        "RQ kills its process group, which is the worker's own just after the fork."
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.horse_pid, signal.SIGKILL)

    def unsubscribe(self):
        "RQ can take a minute over this."
"""


def stop_at_a_random_moment(server, worker, stop, seed, *, guarded):
    chance, url = random.Random(seed), server.new_database()
    Path("runs.log").write_text("")
    with redis.Redis.from_url(url) as client:
        queue = rq.Queue(connection=client)
        jobs = queue.enqueue_many([queue.prepare_data("shop.step", (n,)) for n in range(300)])
        flags = "--with-scheduler", "--worker-class", "shop.Worker"
        with serving(url, "w", *flags, WORKER=worker, GUARDED="1" if guarded else "") as process:
            lines = chance.randint(1, 20)
            wait_for(lambda: len(runs()) >= lines)
            time.sleep(chance.uniform(0, 0.03))
            process.send_signal(stop)
            code = process.wait(60)
        began, ended = ([r.split()[1] for r in runs() if kind in r] for kind in ("began", "ended"))
        counted = int(client.hget("rq:jobctl:guard", "dequeued:1:shop.step") or 0)
        holds_job = any(client.hget(job.key, "status") == b"started" for job in jobs)
        return {
            "exit": {"code": code, "signed off": client.hexists("rq:worker:w", "death")},
            "jobs": {
                "stored": client.exists(*(job.key for job in jobs)),
                "run twice": len(began) - len(set(began)),
                "cut short by a warm stop": stop == signal.SIGTERM and began != ended,
            },
            "guard": {
                # A record stays while it names the holder of a job that was cut short.
                "a record is left": client.hexists("rq:jobctl:workers", "w") and not holds_job,
                "uncounted": guarded and counted < len(ended),
            },
        }


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGUSR2], ids=["warm", "cold"])
@pytest.mark.parametrize("worker", ["Worker", "SimpleWorker"])
def test_a_guarded_worker_stops_as_a_bare_one_does(redis_server, worker, stop, seed):
    deploy(STOPPABLE, "shop")

    bare = stop_at_a_random_moment(redis_server, worker, stop, seed, guarded=False)
    guarded = stop_at_a_random_moment(redis_server, worker, stop, seed, guarded=True)

    compare(bare, guarded, {})
    assert guarded["exit"] == {"code": 0, "signed off": True}
    assert guarded["jobs"] == {"stored": 300, "run twice": 0, "cut short by a warm stop": False}
