import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from jobctl.model import PARKED
from tests.support.command import jobctl

needs = pytest.mark.needs


def emails(count, start=0):
    return [{"to": f"user{number}@example.com"} for number in range(start, start + count)]


def counts(*filters):
    result = jobctl("status", "--json", *filters)
    assert result.code == 0, result.err
    return Counter(
        {
            (each["wire_name"], each["version"], each["state"]): each["count"]
            for each in result.json["counts"]
            if each["wire_name"] != "parent"
        }
    )


def listed(*filters):
    result = jobctl("list", "--json", *filters)
    assert result.code == 0, result.err
    return result.json["jobs"]


def ids(*filters):
    return sorted(job["id"] for job in listed(*filters) if job["wire_name"] != "parent")


def parked_ids():
    return ids("--state", ",".join(PARKED))


def drain(queue, *words):
    return jobctl("drain-status", *words, "--quiet-for", "0", "--json", *queue.drain_flags)


def requeue(queue, *words):
    return jobctl("requeue", "--state", queue.stranded, "--yes", "--json", *words)


@contextmanager
def worker(queue, *, fail=False):
    """Works in the background. Yields the list of (id, payload) that it has taken."""
    taken, stop, errors = [], threading.Event(), []

    def work():
        try:
            while not stop.wait(0.005):
                taken.extend(queue.work(fail=fail))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield taken
    finally:
        stop.set()
        thread.join()
    assert not errors
    taken.extend(queue.work(fail=fail))
