"""What lists say of a failure whose payload jobctl cannot read whole, with real workers."""

import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.celery_app import CeleryApp
from tests.support.command import jobctl
from tests.support.rq_app import needs_guard, work
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

HANDLERS = """
def plan_of(user):
    return {}[user.name]

def bill(user):
    return plan_of(user)

def greet(user):
    try:
        {}[user.name]
    except KeyError as error:
        raise RuntimeError(f"no greeting for {user.name}") from error

def ship(user):
    return {}[user.name]
"""
USER = "class User:\n    def __init__(self, name):\n        self.name = name\n"
JOBS = """
import models, moved, renamed
jobs = [
    *(("bill", models.User(name)) for name in ("alice", "bob")),
    *((task, models.User("alice")) for task in ("greet", "ship")),
    *(("bill", module.User("alice")) for module in (moved, renamed)),
]
"""


@pytest.fixture(autouse=True)
def classes():
    for module in ("models", "moved", "renamed"):
        Path(f"{module}.py").write_text(USER)


def deploy_without_two_classes():
    Path("moved.py").unlink()
    Path("renamed.py").write_text("")


def causes(url, command):
    """Return each cause's count and its error, without line numbers."""
    result = jobctl(command, "list", "--url", url, "--json")
    assert "alice" not in result.out
    return sorted((re.sub(r":\d+", "", g["error"]), g["count"]) for g in result.json["groups"])


def assert_origins_are_listed(url, file):
    assert causes(url, "dead") == [
        (f"KeyError: raised at {file} in plan_of", 2),
        (f"KeyError: raised at {file} in ship", 1),
        (f"RuntimeError: from KeyError at {file} in greet", 1),
    ]
    (no_class, _), (no_module, _) = causes(url, "quarantine")
    assert re.search("AttributeError.* as renamed.User is missing$", no_class)
    assert re.search("ModuleNotFoundError.* as moved is missing$", no_module)


@pytest.mark.parametrize(
    "worker", ["rq.Worker", pytest.param("jobctl.guards.rq.Worker", marks=needs_guard)]
)
def test_rq(redis_url, worker):
    Path("tasks.py").write_text(HANDLERS)
    enqueue = f"""{JOBS}
import redis, rq
for task, user in jobs:
    rq.Queue(connection=redis.Redis.from_url({redis_url!r})).enqueue(f"tasks.{{task}}", user)
"""
    subprocess.run([sys.executable, "-B", "-c", enqueue], check=True)
    deploy_without_two_classes()

    work(redis_url, "--worker-class", worker)

    assert_origins_are_listed(redis_url, "tasks.py")


def test_celery(redis_url):
    source = f"""{HANDLERS}
import jobctl.guards.celery
app.conf.update(task_serializer="pickle", accept_content=["pickle", "json"])
for function in (bill, greet, ship):
    task(name=function.__name__)(function)
jobctl.guards.celery.install(app)
"""
    with closing(CeleryApp(redis_url, source)) as app:
        app.python(f"{JOBS}\nfor name, user in jobs:\n    app.send_task(name, [user])")
        deploy_without_two_classes()

        app.start("--without-mingle", "--without-gossip")

        wait_for(lambda: len(app.jobs("--state", "dead,quarantined")) == 6, what="six parked jobs")
        assert_origins_are_listed(redis_url, "app.py")
