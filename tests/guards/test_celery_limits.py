"""What the guard keeps is bounded, and what it cannot keep is accounted for."""

import json
import time
from datetime import timedelta
from pathlib import Path

import celery
import pytest

from jobctl.errors import UsageError
from jobctl.formats.guard_records import FailureRecord
from jobctl.model import State
from jobctl.systems.celery.dead_letters import EXPIRES_AT, PARKED_KEY, parked_record, read_parked
from jobctl.systems.celery.guard import install
from tests.support.celery_app import CeleryApp
from tests.support.servers import Redis, wait_for

APP = """
import jobctl.guards.celery

app.conf.task_ignore_result = True
jobctl.guards.celery.install(app, {limits})


@task(name="fail")
def fail(key, padding=""):
    raise KeyError(key)


def fail_when_released(key):
    hold(key)
    raise KeyError(key)


task(name="early")(fail_when_released)
task(name="late", acks_late=True)(fail_when_released)


@task(name="die", acks_late=True, reject_on_worker_lost=True)
def die(key, times):
    record(key)
    if pathlib.Path("runs.log").read_text().count(key) <= times:
        crash()
    record(f"survived {{times}}")
"""
QUIET = ("--without-mingle", "--without-gossip", "--without-heartbeat")


@pytest.fixture
def site_with():
    """On a server of its own, whose memory a test may limit."""
    with Redis() as server:
        sites = []

        def make(limits=""):
            sites.append(CeleryApp(server.url(), APP.format(limits=limits)))
            return sites[-1]

        yield make
        for site in sites:
            site.close()


def send(site, name, *args, **options):
    app = celery.Celery(broker=site.url, set_as_current=False)
    with app.connection_for_write() as connection:
        app.send_task(name, args, connection=connection, **options)


def parked(site):
    records = site.client.hgetall(PARKED_KEY)
    return {key.decode(): read_parked(record)[0] for key, record in records.items()}


def dropped(site):
    return site.ask("check").json["metrics"].get("dropped")


def log():
    return Path("workers.log").read_text()


@pytest.mark.slow
def test_only_dead_jobs_expire_and_not_those_of_an_earlier_guard(site_with):
    site = site_with("keep_dead_for=2")
    send(site, "fail", "earlier", task_id="earlier")
    earlier = FailureRecord(State.DEAD, "exhausted", "KeyError", native={"list": "celery"})
    site.client.hset(PARKED_KEY, "earlier", parked_record(earlier, site.client.rpop("celery")))
    send(site, "removed", task_id="quarantined")
    send(site, "fail", "dead", task_id="dead")
    site.start(*QUIET, "-P", "solo")

    wait_for(lambda: "Job dead is dead" in log(), what="the job to be parked")
    wait_for(lambda: "dead" not in parked(site), what="the dead job to expire")

    assert site.jobs().keys() == {"earlier", "quarantined"}


@pytest.mark.slow
def test_dead_jobs_past_the_size_are_counted_until_someone_makes_room(site_with):
    site = site_with("max_dead_bytes=50_000")
    for key in ("first", "second", "third"):
        send(site, "fail", key, "x" * 15_000, task_id=key)
    send(site, "removed", "x" * 60_000, task_id="quarantined")
    site.start(*QUIET, "-P", "solo")

    wait_for(lambda: dropped(site) == 1 and len(parked(site)) == 3, what="each job to end")

    assert parked(site).keys() == {"first", "second", "quarantined"}
    assert "Job third of 'fail' is lost" in log()
    days_left = (parked(site)["first"].native[EXPIRES_AT] / 1000 - time.time()) / 86400
    assert days_left == pytest.approx(30, abs=0.1)

    assert site.ask("discard", "--id", "first", "--yes").code == 0
    send(site, "fail", "fourth", "x" * 15_000, task_id="fourth")
    wait_for(lambda: "fourth" in parked(site), what="the room to be used")


@pytest.mark.slow
def test_a_full_redis_gets_no_more_parked_jobs_and_each_loss_is_told(site_with):
    site = site_with()
    send(site, "removed", task_id="kept")
    send(site, "early", "held", task_id="held")
    worker = site.start(*QUIET)
    site.await_runs("held")
    site.client.setrange("ballast", 40 << 20, "x")  # SET would also swell a buffer for a while
    used = site.client.info("memory")["used_memory"]

    site.client.config_set("maxmemory", int(used * 1.07))
    send(site, "removed", task_id="unknown")
    send(site, "fail", "failing", task_id="failing")
    # A result that Redis has no room for would make it fail too.
    send(site, "hold", "healthy", task_id="healthy", ignore_result=True)
    site.await_runs("healthy")
    wait_for(lambda: dropped(site) == 2, what="both to be counted")
    check = site.ask("check")
    assert (check.code, "maxmemory" in check.text) == (2, True)

    site.client.config_set("maxmemory", used // 2)
    Path("release").touch()
    wait_for(lambda: "Job held of 'early' is lost" in log(), what="the loss to be logged")
    worker.terminate()
    worker.wait(60)

    site.client.config_set("maxmemory", 0)
    assert (site.jobs().keys(), dropped(site)) == ({"kept"}, 3)


@pytest.mark.slow
def test_a_worker_that_stops_gives_back_the_jobs_that_it_could_not_park(site_with):
    site = site_with()
    site.python(
        """
for name, queue in (("early", "celery"), ("late", "celery"), ("early", "broken")):
    app.send_task(name, [f"{name}-{queue}"], task_id=f"{name}-{queue}", queue=queue)
"""
    )
    worker = site.start(*QUIET, "-c3", "-Qcelery,broken")
    site.await_runs("early-celery", "late-celery", "early-broken")
    site.client.set(PARKED_KEY, "no hash")
    Path("release").touch()
    wait_for(lambda: log().count("could not be parked yet") >= 3, what="the failures")

    site.python("app.control.cancel_consumer('broken', reply=True, limit=1, timeout=30)")
    site.client.set("broken", "no list")
    worker.terminate()
    worker.wait(60)

    waiting = [json.loads(each)["headers"]["id"] for each in site.client.lrange("celery", 0, -1)]
    assert sorted(waiting) == ["early-celery", "late-celery"]
    assert "Job early-broken of 'early' is lost" in log()


@pytest.mark.slow
def test_a_crash_loop_ends_after_five_runs_that_began(site_with):
    site = site_with()
    site.python(
        """
die.apply_async(["recovers", 4], task_id="recovers")
with app.connection_for_write() as connection:
    for _ in range(6):  # as when workers prefetch it, and stop before it starts
        connection.default_channel.basic_get("celery").requeue()
die.apply_async(["loops", 99], task_id="loops")
"""
    )
    site.start(*QUIET)

    site.await_runs("survived 4")
    wait_for(lambda: parked(site) and list(site.jobs()) == ["loops"], what="the loop to end")

    job = site.jobs()["loops"]
    assert (job["state"], job["reason"], len(site.runs("loops"))) == ("dead", "crashed", 5)


@pytest.mark.parametrize(
    "limits",
    [
        *({"keep_dead_for": each} for each in (0, "30d", None, True, timedelta(days=-1))),
        *({"max_dead_bytes": each} for each in (-1, "64mb", 1.5)),
    ],
)
def test_install_names_a_limit_that_makes_no_sense(limits):
    with pytest.raises(UsageError, match=next(iter(limits))):
        install(celery.Celery(set_as_current=False), **limits)
