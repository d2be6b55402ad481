"""The manual's recipe for django-dramatiq, in a real project with `manage.py rundramatiq`."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest

from tests.support.command import jobctl
from tests.support.servers import wait_for

PROJECT = {
    "settings.py": """
import os

SECRET_KEY = "test"
INSTALLED_APPS = ["django_dramatiq", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "db.sqlite3",
        "OPTIONS": {"timeout": 60},
    }
}
DRAMATIQ_BROKER = {
    "BROKER": "dramatiq.brokers.redis.RedisBroker",
    "OPTIONS": {"url": os.environ["SHOP_URL"]},
    "MIDDLEWARE": [
        "dramatiq.middleware.AgeLimit",
        "dramatiq.middleware.TimeLimit",
        "dramatiq.middleware.Callbacks",
        "dramatiq.middleware.Retries",
        "django_dramatiq.middleware.DbConnectionsMiddleware",
        "django_dramatiq.middleware.AdminMiddleware",
    ],
}
""",
    "shop/__init__.py": "",
    "shop/apps.py": """
import dramatiq
from django.apps import AppConfig

from jobctl.guards.dramatiq import install


class ShopConfig(AppConfig):
    name = "shop"

    def ready(self):
        from shop.payloads import registry

        install(dramatiq.get_broker(), registry)
""",
    "shop/payloads.py": """
import pydantic

import jobctl

registry = jobctl.Registry()


@registry.payload("charge", version=2, aliases=["bill"])
class Charge(pydantic.BaseModel):
    cents: int


@registry.upcaster("charge", 1)
def _(old):
    return {"cents": old["euros"] * 100}
""",
    "shop/tasks.py": """
import dramatiq


@dramatiq.actor(max_retries=0)
def charge(cents):
    with open("runs", "a") as runs:
        print(cents, file=runs)
    if not cents:
        raise ValueError("nothing to charge")
""",
    "site_activity.py": """
import json
from contextlib import suppress

import django

django.setup()

import dramatiq
from django.core.management import call_command
from django.db import transaction

import jobctl
from shop.tasks import charge

call_command("migrate", verbosity=0)
ids = {}


def send(label, name, options=None, **kwargs):
    message = dramatiq.Message("default", name, (), kwargs, options or {})
    ids[label] = dramatiq.get_broker().enqueue(message).message_id


with transaction.atomic():
    transaction.on_commit(lambda: send("committed", "charge", cents=1))
with suppress(KeyError), transaction.atomic():
    transaction.on_commit(lambda: send("rolled back", "charge", cents=2))
    raise KeyError
with suppress(jobctl.Undecodable):
    charge.send(cents="three")
send("old", "bill", {"payload_version": 1}, euros=5)
send("unfit", "charge", {"payload_version": 1}, dollars=5)
send("dead", "charge", cents=0)
send("removed", "refund")
print(json.dumps(ids))
""",
}


@pytest.mark.slow
def test_the_recipe_guards_the_site_and_its_workers(redis_url, tmp_path):
    (tmp_path / "shop").mkdir()
    for name, source in PROJECT.items():
        (tmp_path / name).write_text(source)
    settings = {"DJANGO_SETTINGS_MODULE": "settings", "SHOP_URL": redis_url, "PYTHONPATH": "."}
    where = {"cwd": tmp_path, "env": {**os.environ, **settings}}
    ids = json.loads(subprocess.check_output([sys.executable, "site_activity.py"], **where))
    labels = {job_id: label for label, job_id in ids.items()}

    def jobs():
        listed = jobctl("list", "--url", redis_url, "--json").json["jobs"]
        return {labels[job["id"]]: (job["state"], job["reason"]) for job in listed}

    command = [sys.executable, "-m", "django", "rundramatiq", "--processes", "1", "--threads", "1"]
    worker = subprocess.Popen(command, start_new_session=True, **where)
    try:
        parked = {
            "unfit": ("quarantined", "undecodable"),
            "dead": ("dead", "exhausted"),
            "removed": ("quarantined", "no-handler"),
        }
        wait_for(lambda: worker.poll() is not None or jobs() == parked, 180)
        worker.terminate()
        assert worker.wait(120) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()

    assert jobs() == parked
    assert sorted((tmp_path / "runs").read_text().split()) == ["0", "1", "500"]
    with closing(sqlite3.connect(tmp_path / "db.sqlite3")) as database:
        rows = dict(database.execute("SELECT id, status FROM django_dramatiq_task"))
    assert len(rows) == len(ids)
    assert {label: rows[job_id.replace("-", "")] for label, job_id in ids.items()} == {
        "committed": "done",
        "old": "done",
        "unfit": "skipped",
        "dead": "failed",
        "removed": "enqueued",
    }
