"""After "Not drained", the suggested command lists the jobs that were counted."""

import shlex
from pathlib import Path

import redis
from rq import Queue

from jobctl.model import State
from tests.support.command import jobctl


def suggested_ids(*words):
    result = jobctl("drain-status", *words)
    assert result.code == 1, result.text
    step = shlex.split(result.out.rpartition("Next: jobctl ")[2])
    return sorted(job["id"] for job in jobctl(*step, "--json").json["jobs"])


def test_a_dispatchers_jobs_with_no_inner_name_are_listed(queue):
    Path("jobctl.toml").write_text('[names.run]\ndispatch = "task"\n')
    nameless = queue.add(State.READY, "run", [{"other": 1}])
    queue.add(State.READY, "send-email", [{}])
    assert suggested_ids("ops.Backup") == nameless

    named = queue.add(State.READY, "run", [{"task": "ops.Backup"}])
    assert suggested_ids("ops.Backup") == sorted(nameless + named)


class Sync:
    @classmethod
    def handle(cls):
        pass


def test_the_jobs_of_a_class_are_listed_under_its_methods(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        job = Queue(connection=client).enqueue(Sync.handle)
        Queue(connection=client).enqueue("other.job")

    for name in (f"{__name__}.Sync", "handle"):
        assert suggested_ids(name, "--url", redis_url) == [job.id]
