"""The recipe for django-rq, in a real project with real workers."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import redis

from tests.support.command import jobctl
from tests.support.rq_app import deploy, runs, since
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, since(2, 3, "guard")]

SETTINGS = """
SECRET_KEY = "for a test"
USE_TZ = True
INSTALLED_APPS = ["django.contrib.contenttypes", "django_rq"]
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}}}
RQ_QUEUES = {{"default": {{"URL": {url!r}}}}}
RQ = {{"QUEUE_CLASS": "jobctl.guards.rq.Queue", "WORKER_CLASS": "jobctl.guards.rq.Worker"}}
JOBCTL_REGISTRY = "tasks:registry"
"""

TASKS = """
import django_rq, pydantic
from django.contrib.contenttypes.models import ContentType  # which needs Django to be set up
from django_rq.queues import DjangoRQ

import jobctl
from jobctl.guards.rq import Queue

registry = jobctl.Registry()


@registry.payload("tasks.charge", version=2, aliases=["billing.charge"])
class Charge(pydantic.BaseModel):
    amount: int


@registry.upcaster("tasks.charge", 1)
def _(old):
    return {"amount": old["amount"] * 100}


@django_rq.job
def charge(amount):
    record(amount)


class OwnQueue(Queue):
    pass


class OwnDjangoQueue(Queue, DjangoRQ):
    pass
"""

# What is stored at each step must be the same as with django-rq's own class.
COMMITS = """
import contextlib, itertools
import django_rq, jobctl, pytest
from django.conf import settings
from django.core.signals import got_request_exception, request_finished
from django.db import transaction
from django_rq import queues, thread_queue
from tasks import charge

# django-rq connects these itself only where the mode that it starts in needs them.
request_finished.connect(thread_queue.commit)
got_request_exception.connect(thread_queue.clear)
MODES = [{}, {"AUTOCOMMIT": True}, {"AUTOCOMMIT": False}]
MODES += [{"COMMIT_MODE": mode} for mode in getattr(queues, "VALID_COMMIT_MODES", ())]


def stored_at_each_step(kind, mode, fails):
    settings.RQ = {**mode, "QUEUE_CLASS": kind}
    queue = django_rq.get_queue("default")
    queue.empty()
    with contextlib.suppress(KeyError), transaction.atomic():
        queue.enqueue(charge, amount=1)
        steps = [len(queue)]
        if fails:
            raise KeyError
    steps.append(len(queue))
    if fails:
        got_request_exception.send(None, request=None)
    request_finished.send(None)
    return [*steps, len(queue)]


GUARDED = ["jobctl.guards.rq.Queue", "tasks.OwnQueue", "tasks.OwnDjangoQueue"]
stored, seen = 0, set()
for mode, fails in itertools.product(MODES, (False, True)):
    bare = stored_at_each_step("django_rq.queues.DjangoRQ", mode, fails)
    seen.add(tuple(bare))
    for kind in GUARDED:
        assert stored_at_each_step(kind, mode, fails) == bare, (kind, mode, fails)
        stored += bare[-1]
        with transaction.atomic(), pytest.raises(jobctl.Undecodable):
            django_rq.enqueue(charge, amount="many")
print(stored, *sorted("".join(map(str, steps)) for steps in seen))
"""

SEND = """
import django_rq, rq
from tasks import charge

charge.delay(amount=7)
django_rq.enqueue("tasks.gone")
old_code = rq.Queue(connection=django_rq.get_connection())
old_code.enqueue("tasks.charge", amount=5)
old_code.enqueue("billing.charge", amount=6)
"""

DJANGO = (sys.executable, "-m", "django")


@pytest.fixture(autouse=True)
def project(redis_url, monkeypatch):
    Path("settings.py").write_text(SETTINGS.format(url=redis_url))
    deploy(TASKS)
    monkeypatch.setenv("JOBCTL_URL", redis_url)


def environment():
    return {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}


def in_the_project(source):
    command = [sys.executable, "-c", f"import django; django.setup()\n{source}"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_commit_mode_stores_and_counts_what_it_does_without_the_guard():
    stored, *patterns = in_the_project(COMMITS).split()

    assert {"111", "001", "000"} <= set(patterns)
    assert ("011" in patterns) == (version("django-rq") >= "4")
    [traffic] = jobctl("status", "--json").json["traffic"]
    assert (traffic["version"], traffic["enqueued"]) == (2, int(stored))


@pytest.mark.parametrize("command", ["rqworker", "rqworker-pool"])
def test_a_worker_has_the_guard_and_the_registry_of_the_settings(command, redis_url):
    in_the_project(SEND)

    worker = subprocess.Popen([*DJANGO, command, "--burst", "default"], env=environment())
    with redis.Redis.from_url(redis_url) as client:
        try:
            wait_for(lambda: len(runs()) == 3 or worker.poll() is not None, 120)
            # Having signed off, a worker may wait a minute for its command listener.
            wait_for(lambda: client.scard("rq:workers") == 0)
        finally:
            worker.kill()
            worker.wait()

    assert runs() == ["500", "600", "7"]
    [parked] = jobctl("quarantine", "list", "--json").json["jobs"]
    assert (parked["wire_name"], parked["expires_at"]) == ("tasks.gone", None)
