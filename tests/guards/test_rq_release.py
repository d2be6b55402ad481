import subprocess
import sys
from pathlib import Path

import pytest
import redis
import rq

from jobctl.errors import UsageError
from tests.support.command import jobctl
from tests.support.rq_app import RELEASE, serving, since


def test_rq_worker_refuses_the_guard_on_an_older_release_in_one_sentence(redis_url):
    version = rq.VERSION if RELEASE < (2, 3) else "2.2.0"
    command = f"import rq.cli, rq.version; rq.version.VERSION = {version!r}; rq.cli.main()"
    flags = "--burst", "--url", redis_url, "--worker-class", "jobctl.guards.rq.Worker"

    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", command, "worker", *flags],
        capture_output=True,
        text=True,
    )

    assert (done.returncode, done.stderr) == (
        2,
        f"Error: jobctl's guard works with RQ 2.3 and later, and this is RQ {version}.\n",
    )


def on_release(version, code, *arguments):
    program = f"import rq.cli, rq.version; rq.version.VERSION = {version!r}\n{code}"
    command = [sys.executable, "-Wignore", "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@since(2, 3, "guard")
@pytest.mark.parametrize("kind", ["Worker", "SimpleWorker"])
def test_a_worker_refuses_to_start_on_a_newer_major_release(redis_url, kind):
    flags = "--burst", "--url", redis_url, "--worker-class", f"jobctl.guards.rq.{kind}"

    done = on_release("4.0.0", "rq.cli.main()", "worker", *flags)

    assert done.returncode == 1
    refusal = "jobctl's guard works with RQ up to 3.x, and this is RQ 4.0.0."
    assert done.stderr.splitlines()[-1].startswith(refusal)
    assert "Traceback" not in done.stderr


PRODUCER = """
import sys, pydantic, redis, jobctl
from jobctl.guards.rq import Queue

registry = jobctl.Registry()
registry.payload("shop.mail", version=2)(pydantic.create_model("Mail"))
Queue(connection=redis.Redis.from_url(sys.argv[1]), registry=registry).enqueue("shop.mail")
"""


@since(2, 3, "guard")
@pytest.mark.parametrize(
    ("change", "meta"),
    [
        ("", {"payload_version": 2}),
        ("del rq.worker.SpawnWorker", {"payload_version": 2}),
        ("del rq.timeouts.BaseTimeoutException", {}),
    ],
)
def test_a_producer_on_a_newer_major_release_logs_an_error_and_enqueues(redis_url, change, meta):
    done = on_release("4.0.0", change + PRODUCER, redis_url)

    assert done.returncode == 0, done.stderr
    assert "this is RQ 4.0.0" in done.stderr
    with redis.Redis.from_url(redis_url) as client:
        assert [job.meta for job in rq.Queue(connection=client).jobs] == [meta]


@since(2, 3, "guard")
@pytest.mark.parametrize(("version", "is_untested"), [("3.99.0", True), (rq.VERSION, False)])
def test_a_newer_minor_release_runs_and_doctor_says_it_is_untested(redis_url, version, is_untested):
    Path("pretend.py").write_text(
        f"import rq.version; rq.version.VERSION = {version!r}\nfrom jobctl.guards.rq import Worker"
    )

    with serving(redis_url, "w", "--worker-class", "pretend.Worker"):
        with redis.Redis.from_url(redis_url) as client:
            rq.Queue("unread", connection=client).enqueue("shop.mail")
        findings = jobctl("doctor", "--url", redis_url, "--json").json["findings"]

    untested = [each for each in findings if f"RQ {version}, which is untested" in each["text"]]
    assert [each["level"] for each in untested] == (["note"] if is_untested else [])


@since(2, 3, "guard")
@pytest.mark.parametrize("name", ["monitor_work_horse", "cleanup_execution", "handle_job_failure"])
def test_a_worker_refuses_a_release_that_lacks_a_method_of_its_own(redis_url, monkeypatch, name):
    from jobctl.guards.rq import Worker

    for kind in rq.Worker.__mro__:
        if name in vars(kind):
            monkeypatch.delattr(kind, name)

    with redis.Redis.from_url(redis_url) as client, pytest.raises(UsageError, match=name):
        Worker(["default"], connection=client)
