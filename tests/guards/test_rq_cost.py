"""What the RQ guard adds to each job, in counts that do not depend on the machine's speed."""

from functools import partial

import pytest
import redis
import rq

from tests.support.round_trips import extra_round_trips
from tests.support.rq_app import deploy, runs, since, work

pytestmark = [pytest.mark.slow, since(2, 3, "guard")]

APP = """
import os, pydantic, jobctl

registry = jobctl.Registry()
registry.payload("shop.mail")(pydantic.create_model("Mail", to=(str, ...)))


def mail(to):
    pass
"""

# It notes each piece of set-up that a work horse does.
WATCHED = """
import threading
from jobctl.guards import admission, redis_stats
from jobctl.systems.rq.guard import jobs


def watch(owner, name, what):
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        if os.getpgrp() == os.getpid() != WORKER:
            record(what)
        return original(*args, **kwargs)

    setattr(owner, name, watched)


WORKER = os.getpid()
watch(jobs.Signature, "of", "signature")
watch(admission.Decision, "__init__", "decision")
watch(redis_stats.GuardStats, "__init__", "stats")
watch(threading.Thread, "start", "thread")
"""


def run_jobs(store_url, worker_class, url, jobs):
    with redis.Redis.from_url(store_url) as client:
        queue = rq.Queue(connection=client)
        for _ in range(jobs):
            queue.enqueue("shop.mail", to="ann")
        flags = "--with-scheduler", "--config", "shop", "--worker-class", worker_class
        # The later --url wins, so that only the worker goes through `url`.
        work(store_url, *flags, "--url", url, JOBCTL_REGISTRY="shop:registry")
        assert (queue.count, queue.failed_job_registry.count) == (0, 0)


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_the_guard_adds_at_most_one_round_trip_to_a_job(redis_url, kind):
    deploy(APP, "shop")
    bare = partial(run_jobs, redis_url, f"rq.{kind}")
    guarded = partial(run_jobs, redis_url, f"jobctl.guards.rq.{kind}")

    assert extra_round_trips(redis_url, bare, guarded, jobs=30) <= 1


def test_only_the_first_work_horse_of_a_name_does_any_set_up(redis_url):
    deploy(APP + WATCHED, "shop")

    run_jobs(redis_url, "jobctl.guards.rq.Worker", redis_url, 5)

    assert runs() == ["decision", "signature"]
