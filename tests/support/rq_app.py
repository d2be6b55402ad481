"""A real RQ application in the working folder, and its workers."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import redis
from rq import VERSION

from tests.support.servers import wait_for

RQ = str(Path(sys.executable).with_name("rq"))
RELEASE = tuple(int(part) for part in VERSION.split(".")[:2])
needs_guard = pytest.mark.skipif(RELEASE < (2, 3), reason="the guard needs RQ 2.3")

PRELUDE = """
def record(*what):
    with open("runs.log", "a") as log:
        print(*what, file=log)
"""


def since(major, minor, what):
    """Marks a test of something that older releases of RQ lack."""
    return pytest.mark.skipif((major, minor) > RELEASE, reason=f"RQ {VERSION} has no {what}")


def deploy(source, module="tasks"):
    Path(f"{module}.py").write_text(PRELUDE + source)


@contextmanager
def worker(url, *arguments, **environment):
    """A worker in burst mode. Leaving the block waits until it has run out of jobs."""
    name = uuid.uuid4().hex
    key = f"{environment.get('RQ_KEY_PREFIX', 'rq')}:worker:{name}"
    process = subprocess.Popen(
        [RQ, "worker", "--burst", "--quiet", "--url", url, "--name", name, *arguments],
        # A rewrite within the same second must not be hidden by cached bytecode.
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield
        # Having signed off, a worker may wait a minute for its command listener before it exits.
        with redis.Redis.from_url(url) as client:
            wait_for(lambda: process.poll() is not None or client.hexists(key, "death"), 120)
        assert not process.poll()
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving(url, name, *arguments, **environment):
    """A worker that stays, in a process group of its own. Yields it once it waits for jobs."""
    process = subprocess.Popen(
        [RQ, "worker", "--quiet", "--url", url, "--name", name, *arguments],
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        with redis.Redis.from_url(url) as client:
            key = f"rq:worker:{name}"
            wait_for(lambda: client.hget(key, "state") in (b"idle", b"busy"), what="the worker")
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def work(url, *arguments, **environment):
    with worker(url, *arguments, **environment):
        pass


def runs():
    log = Path("runs.log")
    return sorted(log.read_text().splitlines()) if log.exists() else []
