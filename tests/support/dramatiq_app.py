"""Real Dramatiq workers, as threads of the test's own process."""

import os
from contextlib import contextmanager

from dramatiq import Message, Worker
from dramatiq.middleware import default_middleware

from tests.contract.shortcuts import listed
from tests.support.servers import wait_for
from tests.support.stores import opened


def usual_middleware():
    """Dramatiq 1 has Prometheus by default, which needs its command and listens on a fixed port."""
    return [kind() for kind in default_middleware if kind.__name__ != "Prometheus"]


@contextmanager
def working(broker):
    middleware = list(broker.middleware)
    worker = Worker(broker, worker_threads=2, worker_timeout=20)
    worker.start()
    try:
        yield worker
    finally:
        worker.stop()
        broker.middleware = middleware


def fleet():
    with opened(os.environ["JOBCTL_URL"]) as store:
        return store.fleet()


def has_published():
    """A guarded worker takes jobs before it has a manifest, so wait for this where one is used."""
    return any(each.release for each in fleet().workers)


def quick_retries(count):
    return {"max_retries": count, "min_backoff": 1, "max_backoff": 2}


def message(name, *args, options=None, **kwargs):
    return Message("default", name, args, kwargs, options or {})


def parked(count):
    def found():
        jobs = listed("--state", "quarantined,dead,failed")
        return len(jobs) == count and {job["id"]: job for job in jobs}

    return wait_for(found, what=f"{count} parked jobs")
