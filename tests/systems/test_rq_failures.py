"""Each way in which a real worker parks a job, from one run."""

import contextlib
import pickle
import zlib

import pytest
import redis
from rq import Callback, Queue, Retry
from rq.command import send_stop_job_command
from rq.serializers import JSONSerializer

from tests.harnesses.rq import lease
from tests.support.command import jobctl
from tests.support.rq_app import RELEASE, deploy, runs, work, worker
from tests.support.servers import Redis, wait_for

pytestmark = pytest.mark.slow

TASKS = """
import functools, os, time
import rq

def plain(to):
    record("plain", to)

async def awaited(to):
    pass

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@logged
def decorated(to):
    pass

def bad_call():
    plain(too=1)

def nested():
    rq.job.Job.create("tasks.absent", connection=rq.get_current_job().connection).perform()

def slow():
    time.sleep(100)

def killed():
    os.kill(os.getpid(), 9)

def asks_again():
    return rq.Retry(max=1)
"""
NO_HANDLER, UNDECODABLE = ("quarantined", "no-handler"), ("quarantined", "undecodable")
EXHAUSTED, CRASHED = ("dead", "exhausted"), ("dead", "crashed")
# id: function, enqueue options, state and reason, part of the error
CASES = {
    "no-function": ("tasks.absent", {}, NO_HANDLER, "Invalid attribute name"),
    "no-module": ("absent.send", {}, NO_HANDLER, "Invalid attribute name"),
    "broken-module": ("broken.send", {}, NO_HANDLER, "ZeroDivisionError"),
    "after-retries": ("tasks.absent", {"retry": Retry(max=2)}, NO_HANDLER, "Invalid attribute"),
    "no-failure-callback": (
        "tasks.absent",
        {"on_failure": Callback("gone.f")},
        NO_HANDLER,
        "absent",
    ),
    "no-success-callback": (
        "tasks.plain",
        {"to": "once", "on_success": Callback("gone.f")},
        ("dead", "success-callback"),
        "succeeded",
    ),
    "bad-bytes": ("tasks.plain", {}, UNDECODABLE, "UnpicklingError"),
    "class-gone": ("tasks.plain", {}, UNDECODABLE, "No module named"),
    "wrong-serializer": ("tasks.plain", {}, UNDECODABLE, "DeserializationError"),
    "renamed": ("tasks.plain", {"address": 1}, UNDECODABLE, "unexpected keyword"),
    "missing": ("tasks.plain", {}, UNDECODABLE, "missing 1 required"),
    "too-many": ("tasks.plain", {"args": (1, 2)}, UNDECODABLE, "takes 1 positional"),
    "async": ("tasks.awaited", {"address": 1}, UNDECODABLE, "unexpected keyword"),
    "decorated": ("tasks.decorated", {"address": 1}, EXHAUSTED, "unexpected keyword"),
    "bad-call": ("tasks.bad_call", {}, EXHAUSTED, "unexpected keyword"),
    "nested": ("tasks.nested", {}, EXHAUSTED, "Invalid attribute name"),
    "timeout": ("tasks.slow", {"job_timeout": 1}, EXHAUSTED, "JobTimeoutException"),
    "killed": ("tasks.killed", {}, CRASHED, "Work-horse terminated"),
    "asks-again": ("tasks.asks_again", {}, EXHAUSTED, "retry"),
    "abandoned": ("tasks.slow", {}, CRASHED, "AbandonedJobError"),
    "stuck": ("tasks.slow", {}, ("dead", "stuck"), "stuck in intermediate queue"),
    "stopped": ("tasks.slow", {}, ("dead", "stopped"), "stopped by user"),
}
if RELEASE < (2, 1):  # a handler cannot yet ask for a retry
    del CASES["asks-again"]
DATA = {
    "bad-bytes": pickle.dumps(("tasks.plain", None, (), {}))[:-9],
    "class-gone": b"\x80\x02(Vtasks.plain\nNcgone\nUser\n)\x81\x85}t.",
    "wrong-serializer": JSONSerializer.dumps(["tasks.plain", None, [1], {}]),
}


@pytest.fixture(scope="module")
def parked(tmp_path_factory):
    """The store's URL, and the folder that its worker ran in."""
    folder = tmp_path_factory.mktemp("rq")
    with Redis() as server, contextlib.chdir(folder):
        client = redis.Redis.from_url(server.url())
        queue = Queue(connection=client)
        deploy(TASKS)
        deploy("1 / 0", module="broken")
        jobs = {
            i: queue.enqueue(name, job_id=i, **options) for i, (name, options, *_) in CASES.items()
        }
        for job_id, data in DATA.items():
            client.hset(jobs[job_id].key, "data", zlib.compress(data))
        queue.remove("abandoned")
        jobs["abandoned"].prepare_for_execution("dead-worker", client)
        client.zadd("rq:wip:default", {lease("abandoned"): 1})
        queue.remove("stuck")
        client.rpush(queue.intermediate_queue_key, "stuck")
        if hasattr(queue, "intermediate_queue"):  # older releases give such a job no time
            client.set(queue.intermediate_queue.get_first_seen_key("stuck"), 1)
        with worker(server.url()):
            wait_for(lambda: jobs["stopped"].get_status() == "started", what="the last job")

            def is_stopped():
                with contextlib.suppress(Exception):  # it may have stopped meanwhile
                    send_stop_job_command(client, "stopped")
                return jobs["stopped"].get_status() == "stopped"

            wait_for(is_stopped, what="a stopped job")
        yield server.url(), folder


@pytest.mark.parametrize("job_id", CASES)
def test_state_reason_and_error(parked, job_id):
    *_, expected, error = CASES[job_id]
    job = jobctl("show", job_id, "--url", parked[0], "--json").json["job"]
    assert (job["state"], job["reason"]) == expected
    assert error in job["error"]
    assert job["failed_at"] < job["expires_at"]


def test_a_plain_requeue_does_not_repeat_work_that_succeeded(parked):
    url, folder = parked
    assert jobctl("requeue", "tasks.plain", "--force", "--yes", "--url", url, "--json").json[
        "requeued"
    ]
    with contextlib.chdir(folder):
        work(url)
        assert runs() == ["plain once"]
