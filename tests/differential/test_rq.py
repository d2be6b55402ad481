import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.differential.compare import compare
from tests.support.rq_app import since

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
