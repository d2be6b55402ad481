"""The guard adds at most one round trip to a job, however Celery acknowledges it."""

from contextlib import chdir, closing
from datetime import UTC, datetime
from pathlib import Path

import celery
import pytest

from tests.support.celery_app import CeleryApp
from tests.support.servers import wait_for
from tests.support.slow_link import SlowLink

pytestmark = pytest.mark.slow

JOBS = 40
APP = """
app.conf.broker_url = {link!r}
app.conf.task_ignore_result = True
app.conf.broker_transport_options = {{"ack_emulation": {has_claims}}}

def work(key):
    record(key)

task(name="early")(work)
task(name="late", acks_late=True)(work)
"""
GUARD = "import jobctl.guards.celery; jobctl.guards.celery.install(app)"


def trips_per_job(site, link, name, *, is_delayed):
    """Jobs go one at a time, so that none can share a round trip with a job that waits."""
    before, runs = link.round_trips, len(site.runs())
    with celery.Celery(broker=site.url, set_as_current=False) as producer:
        for number in range(1, JOBS + 1):
            # The guard checks a delayed job before its start, as it does one that has waited.
            eta = datetime.now(UTC) if is_delayed else None
            producer.send_task(name, [number], eta=eta, ignore_result=True)
            wait_for(lambda: len(site.runs()) == runs + number, what="a run")  # noqa: B023
    wait_for(lambda: not site.client.exists("unacked"), what="the acknowledgements")
    return (link.round_trips - before) / JOBS


def measure(folder, url, guard, pool, has_claims):
    Path(folder).mkdir()
    with chdir(folder), SlowLink(url, latency=0) as link, closing(CeleryApp(url)) as site:
        site.write(APP.format(link=link.url, has_claims=has_claims) + guard)
        site.start("--without-mingle", "--without-gossip", "--without-heartbeat", f"--pool={pool}")
        with celery.Celery(broker=url, set_as_current=False) as producer:
            producer.send_task("early", ["first"], ignore_result=True)
        site.await_runs("first")
        return {
            (name, is_delayed): trips_per_job(site, link, name, is_delayed=is_delayed)
            for name in ("early", "late")
            for is_delayed in (False, True)
        }


@pytest.mark.parametrize(
    ("pool", "has_claims"), [("prefork", True), ("gevent", True), ("prefork", False)]
)
def test_a_job_takes_at_most_one_more_round_trip(pool, has_claims, redis_server, redis_url):
    bare = measure("bare", redis_server.url(0), "", pool, has_claims)
    guarded = measure("guarded", redis_server.url(2), GUARD, pool, has_claims)

    # Rounded, since heartbeats and polls go by the clock and not by the job.
    extra = {mode: round(guarded[mode] - bare[mode]) for mode in bare}
    assert max(extra.values()) <= 1, (bare, guarded)
    assert min(bare.values()) >= 1
