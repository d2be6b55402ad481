import pickle
import sys
import zlib
from datetime import timedelta
from pathlib import Path

import pytest
import redis
import rq
from rq.job import Callback, Dependency

import jobctl as library
from jobctl.errors import RegistryError, UsageError
from jobctl.formats.guard_records import DROPPED_KEY
from jobctl.guards.counters import flush_all
from tests.connections.test_redis import OTHER_SECRET, SECRET, Sentinel
from tests.contract.shortcuts import listed
from tests.support.command import jobctl
from tests.support.rq_app import RELEASE, deploy, runs, since, work
from tests.support.servers import Redis, wait_for

if RELEASE < (2, 3):
    pytest.skip("the guard needs RQ 2.3", allow_module_level=True)

from jobctl.guards.rq import Guard, Queue, Worker, register_cron

pytestmark = pytest.mark.slow

HANDLERS = """
import pydantic, rq, jobctl
from jobctl.guards.rq import Queue

registry = jobctl.Registry()


@registry.payload("handlers.mail", version=2, aliases=["old.mail", "handlers.mail_by_post"])
class Mail(pydantic.BaseModel):
    to: str


@registry.upcaster("handlers.mail", 1)
def _(old):
    return {"to": f"upcast-{old['to']}"}


def mail_by_post(to):
    record("by post", to)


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


def test_a_quarantined_job_stays_and_has_its_own_failure_ttl_once_requeued(queue, redis_url):
    job = queue.enqueue("handlers.later", failure_ttl=600)
    unreadable = queue.enqueue("handlers.later", ttl=600)
    queue.enqueue("handlers.fail", depends_on=unreadable)
    queue.connection.expire(unreadable.dependents_key, 600)
    queue.connection.hset(unreadable.key, "data", b"junk")
    guarded(redis_url)
    keys = job.key, f"rq:results:{job.id}", unreadable.key, unreadable.dependents_key
    assert [queue.connection.ttl(key) for key in keys] == [-1] * 4

    deploy(HANDLERS + "later = fail", "handlers")
    assert jobctl("requeue", "--id", job.id, "--registry", "handlers", "--yes").code == 0
    guarded(redis_url)

    assert by_id()[job.id]["state"] == "dead"
    assert all(0 < queue.connection.ttl(key) <= 600 for key in keys[:2])


def test_an_alias_runs_its_own_handler_or_else_that_of_its_main_name(queue, redis_url):
    moved = queue.enqueue("old.mail", to="a")
    queue.enqueue("handlers.mail_by_post", to="b")
    verdicts = jobctl("decode", "--registry", "handlers", "--registry", "handlers:registry")

    guarded(redis_url)

    assert runs() == ["by post upcast-b", "upcast-a"]
    moved.refresh()
    assert (moved.func_name, moved.kwargs) == ("old.mail", {"to": "a"})
    assert verdicts.code == 0, verdicts.out


class Stranger:
    """No worker can import this."""


def test_a_stamp_holds_where_rq_cannot_read_the_rest_of_the_meta(queue, redis_url):
    job = queue.enqueue("handlers.mail", to="a")
    meta = pickle.dumps({"payload_version": 2, "mine": Stranger()})
    queue.connection.hset(job.key, "meta", meta.replace(b"Stranger", b"Vanished"))

    guarded(redis_url)

    assert runs() == ["a"]


def test_a_redis_that_is_nearly_full_leaves_refused_jobs_to_rq(monkeypatch):
    deploy(HANDLERS, "handlers")
    with Redis() as server, redis.Redis.from_url(server.url()) as connection:
        queue = rq.Queue(connection=connection)
        options = {"failure_ttl": 600, "on_failure": Callback("handlers.on_failure")}
        gone = queue.enqueue("handlers.gone", retry=rq.Retry(1), **options)
        invalid = queue.enqueue("handlers.mail", to=1, meta={"payload_version": 2}, **options)
        newer = queue.enqueue("handlers.mail", to="a", meta={"payload_version": 3})
        signature_mismatch = queue.enqueue("handlers.fail", renamed=1, **options)
        overdue = queue.enqueue("handlers.mail", to="b", meta={"payload_version": 3}, **options)
        connection.set(f"rq:jobctl:put-off:{overdue.id}", 1)
        connection.setrange("ballast", 60_000_000, "x")
        connection.config_set("maxmemory", int(connection.info()["used_memory"] * 1.06))

        guarded(server.url())

        assert all(
            0 < connection.ttl(job.key) <= 600
            for job in (gone, invalid, signature_mismatch, overdue)
        )
        assert (runs(), newer.get_status()) == (["callback"] * 5, "scheduled")
        dropped = connection.hgetall("rq:" + DROPPED_KEY)
        assert {
            field.partition(b":")[2]: value.partition(b":")[0] for field, value in dropped.items()
        } == {b"handlers.gone": b"1", b"handlers.mail": b"2", b"handlers.fail": b"1"}
        monkeypatch.setenv("JOBCTL_URL", server.url())
        assert {
            i: job["reason"] for i, job in by_id().items() if job["state"] == "quarantined"
        } == {
            gone.id: "no-handler",
            invalid.id: "undecodable",
            signature_mismatch.id: "undecodable",
            overdue.id: "future-version",
        }
        check = jobctl("check")
        assert check.code == 2
        assert "maxmemory" in check.text and "dropped=4" in check.text


@since(3, 0, "rate limits")
def test_a_refused_job_gives_up_its_place_in_a_rate_limit(queue, redis_url):
    limit = rq.RateLimit("mail", 1)
    queue.enqueue("handlers.gone", rate_limit=limit)
    queue.enqueue("handlers.mail", to="a", meta={"payload_version": 3}, rate_limit=limit)
    queue.enqueue("handlers.mail", to="b", rate_limit=limit)

    guarded(redis_url)

    assert runs() == ["upcast-b"]


def test_an_enqueue_is_counted_once_it_is_stored(queue):
    own, connection = Queue(connection=queue.connection), queue.connection
    job = own.enqueue("stored.plain")
    own.enqueue("stored.deferred", depends_on=job)
    own.enqueue_job(own.create_job("stored.in_two_steps"))
    own.enqueue_many([Queue.prepare_data("stored.among_many")])
    scheduled = own.enqueue_in(timedelta(hours=1), "stored.scheduled")
    own.enqueue_job(scheduled)
    own.create_job("never.enqueued")
    with connection.pipeline() as pipeline:
        own.enqueue("never.before_a_reset", pipeline=pipeline)
        pipeline.reset()
        pipeline.execute()
        own.enqueue("stored.in_a_pipeline", pipeline=pipeline)
        own.enqueue_many([Queue.prepare_data("stored.many_in_a_pipeline")], pipeline=pipeline)
        pipeline.execute()
        pipeline.execute()
        pipeline.watch("watched")
        own.enqueue("never.after_a_conflict", pipeline=pipeline)
        connection.set("watched", 1)
        with pytest.raises(redis.WatchError):
            pipeline.execute()
        own.enqueue("never.executed", pipeline=pipeline)
    connection.set("rq:queue:broken", "no list")
    with pytest.raises(redis.ResponseError):
        Queue("broken", connection=connection).enqueue("never.pushed")
    connection.delete("rq:queue:broken")

    flush_all()

    traffic = jobctl("status", "--json").json["traffic"]
    names = "plain deferred in_two_steps among_many scheduled in_a_pipeline many_in_a_pipeline"
    assert {each["wire_name"]: each["enqueued"] for each in traffic} == {
        f"stored.{name}": 1 for name in names.split()
    }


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


@since(2, 4, "cron")
def test_a_cron_job_has_the_version_of_its_code(queue, redis_url):
    from rq.cron import CronScheduler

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


def test_register_cron_names_the_releases_that_have_cron(monkeypatch):
    monkeypatch.setattr("rq.version.VERSION", "2.3.3")

    with pytest.raises(UsageError, match=r"works with RQ 2\.4 and later, and this is RQ 2\.3\.3"):
        register_cron(print, "default", interval=60)


def test_a_registry_that_cannot_be_imported_stops_the_worker(queue, monkeypatch):
    monkeypatch.setenv("JOBCTL_REGISTRY", "misspelt:registry")

    with pytest.raises(RegistryError, match="JOBCTL_REGISTRY names 'misspelt:registry'"):
        Worker([queue])


@since(3, 0, "work horse of the worker's own class")
def test_a_spawned_work_horse_is_guarded(queue, redis_url):
    Path("spawning.py").write_text(
        "import rq, jobctl.guards.rq\nclass Worker(jobctl.guards.rq.Guard, rq.SpawnWorker): pass"
    )
    queue.enqueue("handlers.mail", to="a")

    work(redis_url, "--worker-class", "spawning.Worker", JOBCTL_REGISTRY="handlers:registry")

    assert runs() == ["upcast-a"]


def test_a_spawn_worker_whose_work_horse_would_be_bare_is_refused(queue, monkeypatch):
    class Spawning(Guard, rq.worker.SpawnWorker):
        pass

    monkeypatch.setattr("rq.version.VERSION", "2.12.0")

    with pytest.raises(UsageError, match=r"SpawnWorker works with RQ 3\.0 and later"):
        Spawning([queue]).work(burst=True)


def test_clients_from_sentinel_share_one_connection_for_the_counts():
    with Redis("--requirepass", SECRET) as primary, Sentinel(primary) as sentinel:
        for _ in range(3):
            watchers = redis.Sentinel(
                [("127.0.0.1", sentinel.port)], sentinel_kwargs={"password": OTHER_SECRET}
            )
            client = watchers.master_for("jobs", password=SECRET)
            Queue(connection=client).enqueue("handlers.mail")
            client.connection_pool.disconnect()

        flush_all()

        assert client.hget("rq:jobctl:guard", "enqueued:1:handlers.mail") == b"3"
        wait_for(lambda: len(client.client_list(_type="normal")) == 3)  # one is Sentinel's
