"""One Celery application, bare and guarded, on each pool."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.differential.compare import compare
from tests.support.command import jobctl
from tests.support.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

APP = "tests.differential.celery_application"
RENAMED = ["renamed-early", "renamed-hooked", "renamed-based", "renamed-decorated"]
EXHAUSTED = [
    *(f"{ack}-{how}" for ack in ("early", "late") for how in ("raise", "retry", "reject")),
    *("early-requeue", "early-unstorable", "late-unstorable", "unacking-raise"),
    *("autoretry-exhausted", "base-fails", "base-calls-itself", "decorator-fails-afterwards"),
    *("errback", "broken-chain"),
]


def start(stack, folder, server, database, pool):
    """A worker, and the program that drives it."""
    Path(folder).mkdir()
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "C_FORCE_ROOT": "1",
        "SHOP_BROKER": server.url(database),
        "SHOP_RESULTS": server.url(database + 1),
        "SHOP_POOL": pool,
        "SHOP_GUARDED": "1" if folder == "guarded" else "",
    }
    size = {"prefork": 2, "solo": 1}.get(pool, 20)
    worker = ["celery", "-A", APP, "worker", f"--pool={pool}", f"-c{size}", "-Qcelery,mail"]
    worker += ["-nworker@test", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    log = Path(folder, "output.log")
    stack.callback(lambda: print(folder, log.read_text()[-5000:]))  # shown if the test failed
    output = stack.enter_context(log.open("w"))
    for words, stdout in ((worker, output), ([APP], subprocess.PIPE)):
        process = subprocess.Popen(
            [sys.executable, "-m", *words],
            cwd=folder,
            env=environment,
            stdout=stdout,
            stderr=output,
            start_new_session=True,
        )
        stack.callback(stop, stack.enter_context(process))
    return process


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def observed(driver, url):
    seen = json.loads(driver.communicate(timeout=150)[0])
    jobs = jobctl("list", "--url", url, "--json").json["jobs"]
    parked = {job["id"]: job["reason"] for job in jobs if job["state"] in ("dead", "quarantined")}
    seen["dead"] = [{job["id"]: job["reason"] for job in jobs if job["state"] == "dead"}]
    for scenario in ("removed", *RENAMED):
        seen[scenario] = [*seen.get(scenario, []), parked.pop(scenario, None)]
    assert parked == seen["dead"][0]
    return seen


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_the_guard_changes_only_what_the_manual_lists(pool, redis_server, redis_url):
    with ExitStack() as stack:
        drivers = {
            redis_server.url(database): start(stack, folder, redis_server, database, pool)
            for folder, database in (("bare", 0), ("guarded", 2))
        }
        bare, guarded = (observed(driver, url) for url, driver in drivers.items())

    # Kombu's own connections vary with timing.
    assert guarded["connections"].count("app") == pytest.approx(len(bare["connections"]), abs=2)
    for seen in (bare, guarded):
        seen["connections"] = [seen["connections"].count("guard")]
    dead = dict.fromkeys(EXHAUSTED, "exhausted")
    if pool == "prefork":
        dead |= {"early-die": "crashed", "late-die": "crashed", "late-hang": "exhausted"}
        # Whether Celery delivers this one again depends on its release.
        if bare["unacking-hang"].count(["ran", 0, "hang"]) == 1:
            dead["unacking-hang"] = "exhausted"
    paid = [["postrun", "SUCCESS"], ["ran", 0, 500], ["result", "SUCCESS"]]
    # Behind a hook or a decorator, the hooks run before the call shows that it does not fit.
    not_run = [["postrun", "IGNORED"], ["result", "PENDING"], "undecodable"]
    processes = 3 if pool == "prefork" else 2  # that have sent or received a job by then
    expected = {
        "dead": ("dead-kept", [dead]),
        "removed": ("quarantine", ["no-handler"]),
        "renamed-early": ("quarantine", ["undecodable"]),
        "renamed-decorated": ("quarantine", not_run),
        "renamed-hooked": ("quarantine", [not_run[0], ["prerun", None], *not_run[1:]]),
        "renamed-based": ("quarantine", [["Request.on_failure"], ["closed"], *not_run]),
        "old-version": ("upcast", paid),
        "old-name": ("alias", paid),
        "invalid": ("refused-enqueue", [["refused", "Undecodable"], ["result", "PENDING"]]),
        "connections": ("connection", [processes]),
    }
    compare(bare, guarded, expected)
