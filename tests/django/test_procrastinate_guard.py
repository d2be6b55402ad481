"""The guard's recipe for Procrastinate's Django connector, in a real project."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import django
import psycopg
import pytest

from tests.contract.shortcuts import listed
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard

pytestmark = [pytest.mark.slow, needs_guard]

POOL_OF_ONE = {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 20}}}
needs_pool = pytest.mark.skipif(django.VERSION < (5, 1), reason="Django 5.1 brought the pool")

PROJECT = {
    "manage.py": """
import sys
from django.core.management import execute_from_command_line

execute_from_command_line(sys.argv)
""",
    "settings.py": """
import json, os, sys

if os.environ.get("SHOP_PSYCOPG2"):
    sys.modules["psycopg"] = None  # Django prefers it, and Procrastinate brings it along
    import django.db.backends.postgresql.psycopg_any, django.db.backends.postgresql.base
    del sys.modules["psycopg"]

SECRET_KEY = "test"
INSTALLED_APPS = ["django.contrib.contenttypes", "procrastinate.contrib.django", "shop"]
DATABASES = {"default": json.loads(os.environ["SHOP_DATABASE"])}
PROCRASTINATE_ON_APP_READY = "shop.jobs.on_app_ready"
""",
    "shop/__init__.py": "",
    "shop/jobs.py": """
import pydantic
import jobctl
from jobctl.guards.procrastinate import install

registry = jobctl.Registry()


@registry.payload("charge", version=2)
class Charge(pydantic.BaseModel):
    cents: int


@registry.upcaster("charge", 1)
def _(old):
    from django.contrib.contenttypes.models import ContentType

    ContentType.objects.count()
    return {"cents": old["euros"] * 100}


def on_app_ready(app):
    install(app, registry)
""",
    "shop/tasks.py": """
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from procrastinate.contrib.django import app


@app.task(name="charge")
def charge(cents):
    ContentType.objects.count()
    connection.close()
    with open("runs.log", "a") as log:
        print(cents, file=log)
""",
    "shop/tests.py": """
from django.db import connection
from django.test import TestCase, TransactionTestCase
from procrastinate.contrib.django import app
from procrastinate.contrib.django.models import ProcrastinateJob
from procrastinate.testing import InMemoryConnector

from shop.tasks import charge


class InATransaction(TestCase):
    def test_the_guard_adds_no_query_and_no_callback(self):
        with self.assertNumQueries(1), self.captureOnCommitCallbacks() as callbacks:
            charge.defer(cents=1)
        assert callbacks == []
        assert ProcrastinateJob.objects.get().args == {"cents": 1, "_v": 2}

    def test_in_memory(self):
        with app.replace_connector(InMemoryConnector()):
            charge.batch_defer({"cents": 1})
            charge.defer(cents=2)


class Flushed(TransactionTestCase):
    def test_with_a_worker(self):
        app.configure_task("gone").defer()
        with app.replace_connector(app.connector.get_worker_connector()):
            app.run_worker(wait=False, install_signal_handlers=False)
        assert ProcrastinateJob.objects.get().status == "failed"
        with connection.cursor() as cursor:
            cursor.execute(
                "TRUNCATE procrastinate_jobs, procrastinate_events, procrastinate_periodic_defers"
            )
        # The last is still buffered when the test database goes.
        charge.defer(cents=1), charge.defer(cents=2)
""",
    "requests.py": """
import json, sys, threading, time
from contextlib import suppress
import django

django.setup()
from django.core import signals
from django.db import connection, transaction
from shop.tasks import charge


def one(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]


def settles(look, wanted):
    end = time.monotonic() + 60
    while (found := look()) != wanted and time.monotonic() < end:
        time.sleep(0.05)
    return found


def counted():
    if one("SELECT count(*) FROM pg_tables WHERE tablename = 'jobctl_traffic'"):
        return one("SELECT sum(enqueued)::int FROM jobctl_traffic")


# The guard's tables are made and written beside this transaction, which holds the connection.
with suppress(ZeroDivisionError), transaction.atomic():
    charge.defer(cents=0)
    assert settles(counted, 1) == 1
    1 / 0
for sent in (3, 5):
    for _ in range(2):
        signals.request_started.send(None)
        charge.defer(cents=sent)
        signals.request_finished.send(None)
    assert settles(counted, sent) == sent
clients = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
clients += " AND backend_type = 'client backend'"
print(json.dumps({
    "driver": connection.Database.__name__,
    "jobs": one("SELECT array_agg((args->'cents')::int ORDER BY id) FROM procrastinate_jobs"),
    "connections": settles(lambda: one(clients), 1),
    "threads": settles(lambda: [t.name for t in threading.enumerate() if "jobctl" in t.name], []),
}))
""",
}


class Project:
    def __init__(self, home, url):
        self.home, self.url = home, url

    def run(self, *words, database=(), **environment):
        place = urlsplit(self.url)
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": place.hostname,
            "PORT": place.port,
            "USER": place.username,
            "NAME": place.path[1:],
            **dict(database),
        }
        environment |= {"DJANGO_SETTINGS_MODULE": "settings", "SHOP_DATABASE": json.dumps(database)}
        done = subprocess.run(
            [sys.executable, *words],
            cwd=self.home,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def sql(self, statement):
        with psycopg.connect(self.url) as db:
            return db.execute(statement).fetchall()


@pytest.fixture(scope="module")
def migrated(postgres, tmp_path_factory):
    home = tmp_path_factory.mktemp("project")
    (home / "shop").mkdir()
    for name, source in PROJECT.items():
        (home / name).write_text(source)
    template = Project(home, postgres.new_database())
    template.run("manage.py", "migrate")
    yield template
    postgres.drop_database(template.url)


@pytest.fixture
def project(postgres, migrated):
    template = urlsplit(migrated.url).path[1:]
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {template}_copy TEMPLATE {template}")
    yield Project(migrated.home, f"{migrated.url}_copy")
    postgres.drop_database(f"{migrated.url}_copy")


@pytest.mark.parametrize(
    ("driver", "database"),
    [
        pytest.param("psycopg", POOL_OF_ONE, id="pool", marks=needs_pool),
        pytest.param("psycopg", {"CONN_MAX_AGE": 600}, id="persistent"),
        pytest.param("psycopg2", {}, id="psycopg2"),
    ],
)
def test_counting_holds_no_connection_and_joins_no_transaction(project, driver, database):
    pytest.importorskip(driver)
    done = project.run("requests.py", database=database, SHOP_PSYCOPG2="1" * (driver != "psycopg"))

    left = {"driver": driver, "jobs": [3, 3, 5, 5], "connections": 1, "threads": []}
    # The Django connector of Procrastinate 3.2.1 prints its queries.
    assert (json.loads(done.stdout.splitlines()[-1]), done.stderr) == (left, "")


@needs_pool
def test_the_worker_upcasts_and_quarantines_and_the_project_still_migrates(project):
    old = [("charge", f'{{"euros": {euros}}}') for euros in range(1, 6)]
    rows = ", ".join(f"('default', '{name}', '{args}')" for name, args in [*old, ("gone", "{}")])
    project.sql(
        f"INSERT INTO procrastinate_jobs (queue_name, task_name, args) VALUES {rows} RETURNING id"
    )

    worker = ("procrastinate", "worker", "--one-shot", "--concurrency", "6")
    project.run("manage.py", *worker, database=POOL_OF_ONE)

    runs = Path(project.home, "runs.log").read_text().split()
    assert sorted(runs) == ["100", "200", "300", "400", "500"]
    commands = "call_command('flush', interactive=False); call_command('migrate')"
    project.run("manage.py", "shell", "-c", f"from django.core.management import *; {commands}")
    [job] = listed("--url", project.url)
    assert (job["wire_name"], job["state"], job["reason"]) == ("gone", "quarantined", "no-handler")
    traffic = jobctl("status", "--json", "--url", project.url).json["traffic"]
    assert {each["wire_name"]: each["dequeued"] for each in traffic} == {"charge": 5, "gone": 1}


def test_the_projects_own_tests_pass_and_leave_its_database_alone(project):
    done = project.run("manage.py", "test", "--noinput", "shop")

    assert "Ran 3 tests" in done.stderr
    assert "counts" not in done.stderr
    assert project.sql("SELECT to_regclass('jobctl_traffic')") == [(None,)]
