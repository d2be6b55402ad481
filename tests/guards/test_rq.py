import pickle
import sys
import zlib
from pathlib import Path

import pytest
import redis
import rq
from rq.cron import CronScheduler
from rq.job import Callback, Dependency

import jobctl as library
from jobctl.errors import UsageError
from jobctl.guards.rq import Queue, Worker, register_cron
from tests.contract.shortcuts import listed
from tests.support.command import jobctl
from tests.support.rq_app import deploy, runs, work

pytestmark = pytest.mark.slow

HANDLERS = """
import pydantic, rq, jobctl
from jobctl.guards.rq import Queue

registry = jobctl.Registry()


@registry.payload("handlers.mail", version=2)
class Mail(pydantic.BaseModel):
    to: str


def mail(to):
    record(to)


def fail():
    raise KeyError("last")


def mistyped():
    fail(1)


def on_failure(*args):
    record("callback")


def forward():
    job = rq.get_current_job()
    Queue(connection=job.connection).enqueue(mail, to="forwarded", meta={**job.meta, "more": 1})


def stored_ttl():
    job = rq.get_current_job()
    record(job.connection.hget(job.key, "failure_ttl").decode())


def fan_out():
    queue = Queue("later", connection=rq.get_current_job().connection)
    for _ in range(3):
        queue.enqueue(mail, "a")
"""


@pytest.fixture
def queue(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    deploy(HANDLERS, "handlers")
    with redis.Redis.from_url(redis_url) as connection:
        yield rq.Queue(connection=connection)


def guarded(url, kind="Worker", **environment):
    flags = ("--worker-class", f"jobctl.guards.rq.{kind}")
    work(url, *flags, JOBCTL_REGISTRY="handlers:registry", **environment)


def by_id():
    return {job["id"]: job for job in listed()}


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_a_refused_job_has_not_failed(queue, redis_url, kind):
    Path("broken.py").write_text("1 / 0")
    options = {
        "retry": rq.Retry(3),
        "failure_ttl": 0,
        "on_failure": Callback("handlers.on_failure"),
    }
    refused = [
        ("no-handler", queue.enqueue("handlers.gone", **options)),
        ("no-handler", queue.enqueue("broken.handler", **options)),
        ("undecodable", queue.enqueue("handlers.fail", renamed="secret", **options)),
        (
            "undecodable",
            queue.enqueue("handlers.mail", to=1, meta={"payload_version": 2}, **options),
        ),
        ("undecodable", queue.enqueue("handlers.mail", 1, meta={"payload_version": 2}, **options)),
        ("undecodable", corrupt := queue.enqueue("handlers.mail", **options)),
    ]
    stored = zlib.compress(pickle.dumps(42)[:-1])
    queue.connection.hset(corrupt.key, "data", stored)
    child = queue.enqueue(
        "handlers.fail", depends_on=Dependency([refused[0][1]], allow_failure=True)
    )
    dead = queue.enqueue("handlers.mistyped")
    future = queue.enqueue("handlers.mail", to="a", meta={"payload_version": 3}, **options)
    queue.enqueue("handlers.fan_out")

    guarded(redis_url, kind)

    jobs = by_id()
    for reason, job in refused:
        found = jobs[job.id]
        assert (found["state"], found["reason"], found["expires_at"]) == (
            "quarantined",
            reason,
            None,
        )
        assert queue.connection.hget(job.key, "retries_left") == b"3"
        assert "secret" not in jobctl("show", job.id, "--json").out
    assert queue.connection.hget(corrupt.key, "data") == stored
    assert jobs[dead.id]["state"] == "dead"
    assert (jobs[future.id]["state"], jobs[child.id]["state"]) == ("scheduled", "blocked")
    assert runs() == []
    traffic = jobctl("status", "--json").json["traffic"]
    assert {(e["wire_name"], e["version"]): e["enqueued"] for e in traffic}["handlers.mail", 2] == 3


def test_a_handler_that_passes_its_meta_on_does_not_pass_its_version(queue, redis_url):
    queue.enqueue("handlers.forward", meta={"payload_version": 1})

    guarded(redis_url)

    assert (runs(), listed()) == (["forwarded"], [])


@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_a_running_job_keeps_its_failure_ttl(queue, redis_url, kind):
    queue.enqueue("handlers.stored_ttl", failure_ttl=5)

    guarded(redis_url, kind)

    assert runs() == ["5"]


def test_a_record_goes_with_its_job_and_explains_one_parking(queue, redis_url):
    job = queue.enqueue("handlers.later")
    guarded(redis_url)
    before = by_id()

    assert jobctl("discard", "--yes", "--archive", "saved.jsonl", "--id", job.id).code == 0
    assert jobctl("restore", "saved.jsonl").code == 0
    assert by_id() == before

    deploy(HANDLERS + "later = fail", "handlers")
    queue.failed_job_registry.requeue(job.id)
    work(redis_url)
    assert queue.connection.hexists(job.key, "jobctl_parking")
    assert (by_id()[job.id]["state"], before[job.id]["state"]) == ("dead", "quarantined")


def test_a_future_version_is_quarantined_after_an_hour(queue, redis_url):
    job = queue.enqueue("handlers.mail", to="a", meta={"payload_version": 3})
    queue.connection.set(f"rq:jobctl:put-off:{job.id}", 1)

    guarded(redis_url)

    assert by_id()[job.id]["reason"] == "future-version"


def test_the_queue_validates_and_stamps_without_changing_the_callers_meta(queue, contracts):
    own, meta = Queue(connection=queue.connection, registry=contracts), {"mine": 1}
    sys.path.insert(0, str(Path.cwd()))

    job = own.enqueue("handlers.mail", to="a", meta=meta)
    with pytest.raises(library.Undecodable):
        own.enqueue(__import__("handlers").mail, 7)

    assert (job.get_meta(), meta) == ({"mine": 1, "payload_version": 2}, {"mine": 1})
    assert own.job_ids == [job.id]


def test_a_cron_job_has_the_version_of_its_code(queue, redis_url):
    sys.path.insert(0, str(Path.cwd()))
    Path("periodic.py").write_text(
        "from handlers import mail, registry\n"
        "from jobctl.guards.rq import register_cron\n"
        "register_cron(mail, 'default', ('a',), interval=60, meta={'mine': 1}, registry=registry)"
    )
    scheduler = CronScheduler(queue.connection)
    scheduler.load_config_from_file("periodic")
    scheduler.enqueue_jobs()
    assert [job.meta for job in queue.jobs] == [{"mine": 1, "payload_version": 2}]

    guarded(redis_url)

    assert (runs(), listed()) == (["a"], [])
    handlers = sys.modules["handlers"]
    with pytest.raises(library.Undecodable):
        register_cron(handlers.mail, "default", (7,), interval=60, registry=handlers.registry)


def test_a_release_without_the_hooks_is_refused(queue, monkeypatch):
    monkeypatch.delattr(rq.job.Job, "_execute")

    with pytest.raises(UsageError, match="lacks _execute"):
        Worker([queue]).work(burst=True)
