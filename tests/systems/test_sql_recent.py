"""The sample of finished jobs, on every system that keeps them in a table."""

from collections import Counter

import pytest

from jobctl.backends.recent import SAMPLE_SIZE
from jobctl.backends.sql import recent as sampling
from jobctl.model import State
from tests.harnesses import backwave, django_tasks, oban, procrastinate, river, table
from tests.harnesses.base import from_now
from tests.support.stores import opened

MODULES = (backwave, django_tasks, oban, procrastinate, river, table)
HARNESSES = [each for module in MODULES for each in module.HARNESSES]


@pytest.fixture(params=HARNESSES, ids=lambda each: each.label)
def queue(request, point_at):
    return point_at(request.param(request.getfixturevalue(f"{request.param.engine}_url")))


def recent(queue, since):
    with opened(queue.url) as store:
        return store.recent(since)


def kinds(jobs):
    return Counter((job.wire_name, job.version) for job in jobs)


@pytest.mark.parametrize("most_sorted", [1000, 100_000], ids=["thinned", "whole"])
def test_a_busy_name_hides_no_rare_name_or_version(queue, monkeypatch, most_sorted):
    monkeypatch.setattr(sampling, "_MOST_SORTED", most_sorted)
    queue.add(State.FINISHED, "rare", [{"n": 1}, {"n": 2}])
    queue.add(State.FINISHED, "busy", [{}], version=2)
    queue.seed(State.FINISHED, "busy", {"n": 3}, 3000)
    queue.add(State.READY, "waiting", [{}])

    found = recent(queue, from_now(hours=-1))

    assert kinds(found.jobs) == {("rare", 1): 2, ("busy", 2): 1, ("busy", 1): SAMPLE_SIZE}
    assert all(job.body and job.state is State.FINISHED for job in found.jobs)
    assert not found.older


def test_of_a_quiet_name_only_the_newest_job_is_given(queue):
    queue.add(State.FINISHED, "quiet", [{}] * 600)
    [newest] = queue.add(State.FINISHED, "quiet", [{}])

    found = recent(queue, from_now(hours=2))

    assert (found.jobs, [job.id for job in found.older]) == ([], [newest])


def test_an_empty_table_has_no_recent_jobs(queue):
    found = recent(queue, from_now(hours=-1))

    assert (found.jobs, found.older) == ([], [])
