"""An RQ application, as a producer and then as workers. It prints what became of each scenario.

Run it as `python -c 'import shop; shop.main()' URL WORKER`, under the name `shop`. With GUARDED
set it takes its classes from the guard.
"""

import asyncio
import functools
import gc
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pydantic
import redis
import rq
import rq.decorators
from rq.job import Callback, Dependency, Job
from rq.serializers import JSONSerializer
from rq.utils import now

import jobctl

if os.environ.get("GUARDED"):
    from jobctl.guards.rq import Guard, Queue

    GUARD = (Guard,)
else:
    Queue, GUARD = rq.Queue, ()

URL, WORKER = sys.argv[1:3]
connection = redis.Redis.from_url(URL, client_name="pool")
default = Queue(connection=connection)
registry = jobctl.Registry()
metrics_registry = {}
context = []


def record(scenario, *what):
    with open("events.log", "a") as log:
        print(json.dumps([scenario, *what], default=repr), file=log)


def note(*what):
    record(rq.get_current_job().id, *what)


def is_first_time(what):
    mark = Path(f"{what}.seen")
    if mark.exists():
        return False
    mark.touch()
    return True


@registry.payload("shop.charge", version=2, aliases=["billing.charge"])
@registry.payload("shop.charge_flakily", version=2)
@registry.payload("shop.charge_and_decode", version=2)
@registry.payload("shop.charge_with_progress", version=2)
class Charge(pydantic.BaseModel):
    amount: int


def to_cents(old):
    if old["amount"] == 13 and is_first_time("upcaster"):
        raise ConnectionError("the rates are away")
    return {"amount": old["amount"] * 100}


for each in ("charge", "charge_flakily", "charge_and_decode", "charge_with_progress"):
    registry.upcaster(f"shop.{each}", 1)(to_cents)


def charge(amount):
    note("ran", amount)


def charge_flakily(amount):
    flaky(amount)


def charge_and_decode(**payload):
    note("ran", registry.decode("shop.charge_and_decode", payload).amount)


def charge_with_progress(amount):
    job = rq.get_current_job()
    job.meta = {"progress": 50}
    job.save_meta()
    flaky(amount)


def echo(*args, **kwargs):
    metrics_registry["last"] = b"echo".decode()
    note("ran", args, kwargs, context)
    return "done"


def greet(name, greeting="hello"):
    note("ran", name, greeting)


def flaky(*args):
    note("ran", *args)
    if is_first_time(rq.get_current_job().id):
        raise ConnectionError("not yet")


def fail():
    note("ran")
    raise KeyError("always")


def mistyped():
    note("ran")
    fail(1)


def ask_for_a_retry():
    note("ran")
    return rq.Retry(2) if is_first_time("asked") else "done"


def hang():
    note("ran")
    time.sleep(60)


def crash():
    note("ran")
    os.kill(os.getpid(), signal.SIGKILL)


async def later(value):
    await asyncio.sleep(0)
    note("ran", value)


def count_connections():
    """Of this process and its parent. The guard's has the name of the first client, "web".

    Those of the pool, and the scheduler's nameless one, come and go with garbage collection.
    `work_with_a_new_pool` watches the pool.
    """
    listed, own = connection.client_list(), set()
    clients = {each["addr"] for each in listed if each["name"] not in ("pool", "")}
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError), socket.fromfd(int(descriptor), socket.AF_INET, 0) as held:
            own.add(":".join(map(str, held.getsockname())))
    record("connections-of-a-worker", len(clients & own))


def with_session(handler):
    @functools.wraps(handler)
    def wrapper(*args, **kwargs):
        kwargs.pop("trace_id", None)
        return handler("session", *args, **kwargs)

    return wrapper


@with_session
def decorated(session, name):
    note("ran", session, name)


@rq.decorators.job(default, connection=connection, result_ttl=700, meta={"mine": 1})
def delayed(name):
    note("ran", name)


class Mailer:
    def send(self, to):
        note("ran", to)


class Lazy:
    """Its unpickling fails once, as one that reads a database may."""

    def __reduce__(self):
        return load_lazy, ()


def load_lazy():
    if is_first_time("unpickling"):
        raise ConnectionError("the database is away")
    return "loaded"


def succeeded(job, connection, result):
    record(job.id, "success callback", result)


def failed(job, connection, kind, error, traceback):
    record(job.id, "failure callback", kind.__name__)


def failed_and_sends_again(job, connection, *error):
    default.enqueue(charge, kwargs=job.kwargs, meta=job.meta, job_id="sent-again-by-a-callback")


def broken_callback(job, *rest):
    record(job.id, "broken callback")
    raise RuntimeError("in a callback")


def exception_handler(job, kind, error, traceback):
    record(job.id, "exception handler", kind.__name__)


class TenantJob(Job):
    """Takes a keyword for itself, and tries once more after a lost connection."""

    def perform(self):
        self.kwargs.pop("tenant", None)
        try:
            return super().perform()
        except ConnectionError:
            return super().perform()
        except Exception as error:
            record(self.id, "swallowed", type(error).__name__)


class DispatchedJob(Job):
    """Its names are not import paths."""

    def _execute(self):
        if self.func_name == "greeting":
            return greet("dispatched", *self.args)
        return super()._execute()


class OwnWorker(getattr(rq, WORKER)):
    def perform_job(self, *args, **kwargs):
        context.append("the worker's context")
        try:
            return super().perform_job(*args, **kwargs)
        finally:
            context.clear()

    def unsubscribe(self):
        """RQ can take a minute over this."""


class Worker(*GUARD, OwnWorker):
    pass


class PoolOfOne(redis.ConnectionPool):
    def get_connection(self, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            record("a-pool-of-one", "used by another thread")
        return super().get_connection(*args, **kwargs)


CALLBACKS = {"on_success": Callback(succeeded), "on_failure": Callback(failed)}


def send(scenario, handler, *args, queue=default, **options):
    return queue.enqueue(handler, *args, job_id=scenario, **{**CALLBACKS, **options})


def send_as_old_code(scenario, handler, queue="default", **options):
    return send(scenario, handler, queue=rq.Queue(queue, connection=connection), **options)


def produce_what_works():
    send("plain", echo, 1, "two", three=[3])
    send("a-default", greet, "ann")
    send("a-version-keyword", echo, _v=1)
    send("a-later-version-keyword", echo, _v=2)
    send("coroutine", later, 1)
    send("method", Mailer().send, "ann")
    send("builtin", len, [1, 2])
    send("decorator", decorated, "ann", trace_id=7)
    delayed.delay("ann", job_id="job-decorator")
    send("result_ttl", echo, result_ttl=900)
    send("no-result", echo, result_ttl=0)
    send("ttl", echo, ttl=800)
    send("meta", echo, meta={"mine": 1})
    send("child", echo, depends_on=send("parent", echo))
    default.enqueue_in(timedelta(hours=1), echo, job_id="scheduled")
    default.enqueue_many([Queue.prepare_data(echo, (1,), job_id="one-of-many")])
    default.enqueue_job(Job.create(echo, id="made-by-hand", connection=connection))
    send("synchronous", echo, queue=Queue(connection=connection, is_async=False))
    send("counting", count_connections)


def produce_what_fails():
    send("dead", fail)
    send("failure_ttl", fail, failure_ttl=600)
    send("no-failure_ttl", fail, failure_ttl=0)
    send("a-TypeError-of-its-own", mistyped, failure_ttl=600)
    send("a-misfit-behind-a-decorator", decorated, renamed=1, failure_ttl=600)
    send("retries", fail, retry=rq.Retry(2), failure_ttl=600)
    send("a-passing-error", flaky, retry=rq.Retry(2))
    send("a-retry-for-later", fail, retry=rq.Retry(2, interval=3600))
    send("a-returned-retry", ask_for_a_retry)
    send("timeout", hang, job_timeout=1, failure_ttl=600)
    send("a-broken-success-callback", echo, on_success=Callback(broken_callback))
    send("a-broken-failure-callback", fail, on_failure=Callback(broken_callback))
    parent = send("a-dead-parent", fail)
    send("its-child", echo, depends_on=parent)
    send("its-lenient-child", echo, depends_on=Dependency([parent], allow_failure=True))
    Path("shaky.py").write_text(
        "from shop import echo, is_first_time\n"
        "if is_first_time('import'):\n    raise ConnectionError('the vault is away')"
    )
    send("an-import-that-fails-once", "shaky.echo", retry=rq.Retry(2))
    send("an-unpickling-that-fails-once", echo, Lazy(), retry=rq.Retry(2), description="lazy")
    send("no-handler", "shop.gone", retry=rq.Retry(1), failure_ttl=600)
    send("a-misfit", greet, renamed=1, failure_ttl=600)
    if WORKER == "Worker":
        send("a-killed-work-horse", crash, failure_ttl=600)


def produce_contracts():
    send("current", charge, amount=5)
    default.enqueue_job(
        Job.create(charge, kwargs={"amount": 5}, id="current-by-hand", connection=connection)
    )
    send("progress", charge_with_progress, amount=5, retry=rq.Retry(1))
    send_as_old_code("old", charge, amount=5)
    send_as_old_code("old-retried", charge_flakily, amount=5, retry=rq.Retry(1))
    send_as_old_code("old-tried-twice-by-its-class", charge_flakily, "tenants", amount=5)
    send_as_old_code("old-and-decoded-by-its-handler", charge_and_decode, amount=5)
    send_as_old_code(
        "old-and-dead",
        charge_flakily,
        amount=5,
        meta={"payload_version": 1},
        on_failure=Callback(failed_and_sends_again),
    )
    send_as_old_code("an-upcaster-that-fails-once", charge, amount=13)
    send_as_old_code("alias", "billing.charge", amount=5)
    send_as_old_code("newer", charge, "tenants", amount=5, meta={"payload_version": 3})
    try:
        send("invalid", charge, amount="many")
    except jobctl.Undecodable:
        record("invalid", "raised")


def produce_through_pools():
    for _ in range(20):  # as django-rq does
        client = redis.Redis.from_url(URL, client_name="web")
        Queue("unread", connection=client).enqueue(echo)
    del client
    gc.collect()
    connection.ping()
    names = [each["name"] for each in connection.client_list()]
    record("connections-of-a-producer", names.count("web"))

    narrow = Queue(
        connection=redis.Redis(connection_pool=PoolOfOne.from_url(URL, max_connections=1))
    )
    send("a-pool-of-one", greet, "ann", queue=narrow)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Queue("threads", connection=connection).enqueue, [echo] * 20))
    record("threads", len(Queue("threads", connection=connection)))

    with connection.pipeline() as pipeline:
        send("in-a-pipeline", echo, pipeline=pipeline)
        record("in-a-pipeline", len(pipeline.execute()))
    with connection.pipeline() as pipeline:
        send("in-a-pipeline-that-is-dropped", echo, pipeline=pipeline)
    record("in-a-pipeline-that-is-dropped", "sent")
    with suppress(redis.ConnectionError):
        exhausted = narrow.connection.pipeline()
        exhausted.watch("anything")
        record("with-no-connection-left", "tried")
        send("with-no-connection-left", echo, queue=narrow)


def work(queue, with_scheduler=True, **options):
    queues = [Queue(queue, connection=connection, **options)]
    worker = Worker(
        queues, connection=connection, exception_handlers=[exception_handler], **options
    )
    worker.work(burst=True, with_scheduler=with_scheduler, logging_level="CRITICAL")


def pool_size(client):
    pool = client.connection_pool
    return len(pool._available_connections) + len(pool._in_use_connections)


def note_pool_size():
    record("the-pool-of-a-worker", "in a job", pool_size(rq.get_current_job().connection))


class CollectingWorker(Worker):
    def execute_job(self, *args, **kwargs):
        gc.collect()  # RQ drops some pipelines, which hold their connections until then
        super().execute_job(*args, **kwargs)


def work_with_a_new_pool():
    """Jobs of every outcome, through a pool that no other thread or scenario has grown."""
    client = redis.Redis.from_url(URL, client_name="pool")
    queue = rq.Queue("pooled", connection=client)
    for _ in range(3):
        queue.enqueue(len, [])
        queue.enqueue(abs, "no number")
        queue.enqueue("shop.gone")
        queue.enqueue(abs, -1, meta={"payload_version": 3})
    queue.enqueue(note_pool_size)
    CollectingWorker([queue], connection=client).work(burst=True, logging_level="CRITICAL")
    record("the-pool-of-a-worker", "afterwards", pool_size(client))


def outcome(job_id, serializer):
    job = Job.fetch(job_id, connection=connection, serializer=serializer)
    seconds = connection.ttl(job.key)
    return {
        "status": job.get_status().value,
        "stored": repr((job.func_name, job.args, job.kwargs)),
        "meta": job.meta,
        "retries left": job.retries_left,
        "expires": None if seconds < 0 else math.ceil(seconds / 100) * 100,
    }


def main():
    produce_through_pools()
    produce_what_works()
    produce_what_fails()
    produce_contracts()
    tenants = Queue("tenants", connection=connection)
    send("a-job-class-that-takes-a-keyword", greet, "ann", tenant=7, queue=tenants)
    dispatched = Queue("dispatched", connection=connection, serializer=JSONSerializer)
    in_json = [
        send("a-job-class-that-dispatches", "greeting", "hi", queue=dispatched).id,
        send("JSON", echo, [1], key={"a": 1}, queue=dispatched).id,
        send("no-handler-under-a-job-class", "shop.gone", queue=dispatched).id,
    ]
    unscheduled = Queue("unscheduled", connection=connection)
    unscheduled.enqueue_at(now() - timedelta(minutes=1), greet, "ann", job_id="due")

    work("default")
    work("tenants", job_class=TenantJob)
    work("dispatched", job_class=DispatchedJob, serializer=JSONSerializer)
    work("unscheduled", with_scheduler=False)
    work_with_a_new_pool()

    observed = defaultdict(dict)
    for scenario, *what in map(json.loads, Path("events.log").read_text().splitlines()):
        observed[scenario].setdefault("events", []).append(what)
    for key in connection.scan_iter("rq:job:*", _type="hash"):
        job_id = key.decode().removeprefix("rq:job:")
        if connection.hget(key, "origin") not in (b"unread", b"threads", b"pooled"):
            observed[job_id] |= outcome(job_id, JSONSerializer if job_id in in_json else None)
    print(json.dumps(observed), flush=True)
    os._exit(0)
