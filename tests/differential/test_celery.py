"""One Celery application, bare and guarded, on each pool."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir, closing, suppress
from pathlib import Path

import celery
import pytest
import redis

from tests.differential.compare import compare
from tests.support.celery_app import CeleryApp
from tests.support.command import jobctl
from tests.support.servers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

APP = "tests.differential.celery_application"
RENAMED = ["renamed-early", "renamed-hooked", "renamed-based", "renamed-decorated"]
EXHAUSTED = [
    *(f"{ack}-{how}" for ack in ("early", "late") for how in ("raise", "retry", "reject")),
    *("early-requeue", "unacking-raise"),
    *("autoretry-exhausted", "base-fails", "base-calls-itself", "decorator-fails-afterwards"),
    *("errback", "broken-chain"),
]


def start(stack, folder, server, database, pool):
    """A worker, and the program that drives it."""
    Path(folder).mkdir()
    with redis.Redis.from_url(server.url(database)) as client:
        newest_connection = client.client_id()
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "C_FORCE_ROOT": "1",
        "SHOP_BROKER": server.url(database),
        "SHOP_RESULTS": server.url(database + 1),
        "SHOP_POOL": pool,
        "SHOP_CONNECTIONS_AFTER": str(newest_connection),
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


# The worker's main thread signals itself just after one of its requests to Redis, so the handler
# runs inside a call of Kombu's or of the guard's.
STOPPING = """
import itertools, redis, threading
import billiard.pool, celery.signals

app.conf.task_ignore_result = True
app.conf.worker_lost_wait = 0.5
# Celery may stop without reading a child's last result, and the child would wait 30 s for that.
billiard.pool.GUARANTEE_MESSAGE_CONSUMPTION_RETRY_LIMIT = 30
requests, native_send = itertools.count(), redis.Connection.send_packed_command


def send_packed_command(connection, *args, **kwargs):
    native_send(connection, *args, **kwargs)
    if threading.current_thread() is threading.main_thread() and next(requests) == {moment}:
        signal.raise_signal({signal})


@celery.signals.worker_ready.connect
def watch(**_):
    redis.Connection.send_packed_command = send_packed_command


def work(key):
    record(key, stage="began")
    time.sleep(0.03)
    record(key, stage="ended")


task(name="early")(work)
task(name="late", acks_late=True)(work)
"""
GUARD = "import jobctl.guards.celery; jobctl.guards.celery.install(app)"


def stop_at(folder, url, source, pool):
    """Run a worker until it has stopped itself, and return what became of its jobs."""
    Path(folder).mkdir()
    keys = {f"{name}-{n}": name for n in range(40) for name in ("early", "late")}
    with chdir(folder), closing(CeleryApp(url, source)) as site:
        with celery.Celery(broker=url, set_as_current=False) as producer:
            for key, name in keys.items():
                producer.send_task(name, [key], task_id=key)
        quiet = ("--without-mingle", "--without-gossip", "--without-heartbeat")
        code = site.start(*quiet, f"--pool={pool}", "-c4").wait(60)
        began = [run["key"] for run in site.runs() if run["stage"] == "began"]
        ended = {run["key"] for run in site.runs() if run["stage"] == "ended"}
        jobs, log = site.jobs(), Path("workers.log").read_text()
    assert len(began) < len(keys), "the worker was not stopped in mid-work"
    parked = {key for key, job in jobs.items() if job["state"] in ("dead", "quarantined")}
    return {
        "exit code": code,
        "ran twice": len(began) - len(set(began)),
        "parked although they ended": sorted(parked & ended),
        "late ones lost": sorted(k for k in keys.keys() - ended - jobs.keys() if keys[k] == "late"),
        "waited for a connection": "ConnectionError" in log,
        "unfinished": sorted(set(began) - ended),
        "lost": sorted(keys.keys() - ended - jobs.keys()),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHUTDOWN_SEEDS", 2))))
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGQUIT], ids=["warm", "cold"])
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_guarded_worker_stops_as_a_bare_one_does(pool, how, seed, redis_server, redis_url):
    moment = random.Random(f"{pool} {how} {seed}").randrange(10, 70)
    source = STOPPING.format(moment=moment, signal=int(how))

    bare = stop_at("bare", redis_server.url(0), source, pool)
    guarded = stop_at("guarded", redis_server.url(2), source + GUARD, pool)

    if how == signal.SIGQUIT:  # which tasks it cuts off depends on timing
        for seen in (bare, guarded):
            del seen["unfinished"], seen["lost"]
            if pool == "threads":  # Celery's handler itself raises if a task is running then
                del seen["exit code"]
    assert guarded.pop("exit code", None) == bare.pop("exit code", None)
    # A bare Celery 5.3 can itself lose the message that it is claiming when the signal comes.
    assert {what: harm for what, harm in guarded.items() if harm and harm != bare[what]} == {}
