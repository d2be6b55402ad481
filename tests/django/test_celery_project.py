"""A Django project on Celery, with django-celery-beat and django-celery-results."""

import json
import shlex
import shutil
import sqlite3
from contextlib import closing

import pytest
import redis

from tests.django.project import CELERY_APP, CELERY_WORKER, Project, findings, needs
from tests.support.servers import free_port, wait_for

pytestmark = needs("django_celery_beat", "django_celery_results")

TASKS = """
    from celery import shared_task
    from shop.models import Order

    print("loading the tasks")

    @shared_task
    def charge(amount): ...

    @shared_task
    def remind(email=None): ...
"""
ROWS = """
    import datetime, json
    from django.core.management import call_command
    from django.utils import timezone
    from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask

    call_command("migrate", verbosity=0)
    day = datetime.timedelta(days=1)
    hourly = IntervalSchedule.objects.create(every=1, period="hours")

    def row(name, task, **fields):
        timing = {} if "clocked" in fields else {"interval": hourly}
        PeriodicTask.objects.create(name=name, task=task, **timing, **fields)

    row("hourly", "shop.tasks.charge", kwargs='{"amount": 5}', headers='{"payload_version": 2}')
    row("stale keyword", "shop.tasks.charge", kwargs='{"sum": 7}')
    row("stale name", "shop.old.charge")
    row("not json", "shop.tasks.charge", args="['marker-in-args']")
    row("tell marker@example.com", "shop.tasks.remind", args='["marker@example.com"]')
    row("mirror", "shop.tasks.remind")
    row("outdated mirror", "shop.tasks.remind")
    clocked = ClockedSchedule.objects.create(clocked_time=timezone.now() + 30 * day)
    row("next month", "shop.later", clocked=clocked, one_off=True)
    row("disabled", "shop.spent", enabled=False)
    row("expired", "shop.spent", expires=timezone.now() - day)
    row("has run", "shop.spent", one_off=True, total_run_count=1)
"""


def send(url, name, *args):
    from celery import Celery

    app = Celery(broker=url, set_as_current=False)
    with app.connection_for_write() as connection:
        app.send_task(name, args, connection=connection)


def make(folder, url):
    project = Project(folder, "django_celery_beat", "django_celery_results", CELERY_BROKER_URL=url)
    project.write("config/celery.py", CELERY_APP)
    project.write("shop/tasks.py", TASKS)
    return project


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    project = make(tmp_path_factory.mktemp("rows"), "memory://")
    project.execute(ROWS)
    return project.folder / "db.sqlite3"


@pytest.fixture
def project(tmp_path, redis_url, database):
    send(redis_url, "shop.tasks.charge", 1)
    shutil.copy(database, tmp_path)
    return make(tmp_path, redis_url)


def drain(project, name, *flags):
    return project.jobctl("drain-status", name, "--quiet-for", "0", "--exact", *flags)


def test_rows_that_beat_will_send_are_schedules(project, database):
    entry = {"task": "shop.tasks.remind", "schedule": 3600}
    project.set(
        CELERY_BEAT_SCHEDULE={"mirror": entry, "outdated mirror": entry | {"kwargs": {"to": 1}}}
    )
    result = project.jobctl("status", "--json")
    schedules = {each["id"]: each for each in result.json["schedules"]}
    assert sorted(each["id"] for each in result.json["schedules"]) == [
        *("PeriodicTask 4", "PeriodicTask 5", "hourly", "mirror", "next month"),
        *("outdated mirror", "outdated mirror", "stale keyword", "stale name"),
    ]
    assert schedules["hourly"]["version"] == 2
    assert schedules["next month"]["next_at"]

    decoded = project.jobctl("decode", "--json")
    assert decoded.code == 1
    assert {each["sample_ids"][0]: each["verdict"] for each in decoded.json["findings"]} == {
        "stale name": "no-handler",
        "next month": "no-handler",
        "stale keyword": "undecodable",
        "outdated mirror": "undecodable",
        "PeriodicTask 4": "undecodable",
    }
    assert "marker" not in result.text + decoded.text
    assert (project.folder / "db.sqlite3").read_bytes() == database.read_bytes()


def test_a_row_blocks_a_drain_whatever_the_registry(project, redis_url):
    for flags in ((), ("--registry", "", "--url", redis_url)):
        result = drain(project, "shop.later", "--json", *flags)
        assert (result.code, result.json["schedules"][0]["id"]) == (1, "next month")


def test_rows_say_nothing_of_another_store(project, redis_url):
    project.set(CELERY_BROKER_URL="memory://")
    assert project.jobctl("status", "--json", "--url", redis_url).json["schedules"] == []
    result = drain(project, "shop.later", "--url", redis_url)
    assert result.code == 3, result.text
    assert "schedules" in result.text


def test_rows_that_cannot_be_read_never_pass_for_none(project):
    with closing(sqlite3.connect(project.folder / "db.sqlite3")) as connection:
        connection.execute("DROP TABLE django_celery_beat_periodictask")
    result = project.jobctl("decode")
    assert (result.code, "no such table" in result.text) == (3, True), result.text

    project.set(DATABASES=project.sqlite("absent.sqlite3"))
    assert drain(project, "shop.later").code == 3
    assert not (project.folder / "absent.sqlite3").exists()


def test_a_database_that_is_down_is_named_without_its_password(project):
    pytest.importorskip("psycopg", "3.1.8")  # which Django asks for
    down = {"HOST": "127.0.0.1", "PORT": free_port(), "NAME": "shop", "PASSWORD": "marker-1"}
    project.set(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **down}})
    result = drain(project, "shop.later")
    assert (result.code, "marker" in result.text) == (3, False), result.text
    assert "django-celery-beat's schedules cannot be read" in result.text
    status = project.jobctl("status", "--json").json
    assert status["counts"] and any("cannot be read" in each for each in status["cannot_see"])


def test_tasks_that_a_bare_worker_dropped_show_in_the_results(project, redis_url):
    project.set(CELERY_RESULT_BACKEND="django-db")
    for _ in range(3):
        send(redis_url, "shop.gone")
    send(redis_url, "shop.tasks.remind")
    with project.serving(*CELERY_WORKER) as log:
        wait_for(lambda: log().count("succeeded in") == 2, what="the known tasks to run")

    result = project.jobctl("check", "shop.gone", "--json")

    assert (result.code, result.json["metrics"]["dropped"]) == (2, 3)


def test_the_plain_command_sets_django_up(project, redis_url):
    project.write("config/settings.py", "print('loading the settings')", "a")
    for flags in ((), ("--registry", "config.celery:app"), ("--registry", "shop.tasks")):
        result = project.plain_jobctl("decode", "shop.tasks.remind", "--json", *flags)
        assert result.code == 0, result.text
        assert (result.json["store"]["url"], result.json["schedules_checked"]) == (redis_url, 3)


def test_broken_settings_are_named_and_spare_a_command_that_names_its_store(project, redis_url):
    project.write("config/settings.py", "import os; os.environ['ABSENT']")
    result = project.plain_jobctl("status")
    assert result.code == 3
    assert "DJANGO_SETTINGS_MODULE=config.settings failed to load: KeyError" in result.text
    assert project.plain_jobctl("status", "--url", redis_url).code == 0


def test_a_next_command_can_be_pasted(project):
    project.write("config/other.py", "from config.settings import *; print('loading the settings')")
    result = project.jobctl("doctor", "--settings", "config.other")
    pasted = shlex.split(result.out.rpartition("Next: ")[2])
    assert pasted[1:] == ["manage.py", "jobctl", "--settings=config.other", "status"]
    assert project.run(*pasted, "--json").json["store"]["system"] == "celery"


def test_help_and_exit_codes_are_the_commands_own(project):
    assert "manage.py jobctl decode [OPTIONS]" in project.jobctl("decode", "--help").text
    assert "drain-status" in project.manage("help", "jobctl").out
    assert project.jobctl("status", "--verbosity", "2").code == 2
    assert project.jobctl("list", "--version", "2", "--json").json["jobs"] == []


def test_call_command(project):
    printed = project.execute("""
        import io
        from django.core.management import CommandError, call_command

        try:
            call_command("jobctl", "decode", "--json", stdout=(out := io.StringIO()))
        except CommandError as error:
            print(f"[{error.returncode}, {out.getvalue()}]")
    """)
    code, document = json.loads(printed)
    assert (code, document["checked"]) == (1, 1)


def test_a_settings_file_outranks_the_project(project, redis_server):
    with redis.Redis.from_url(redis_server.url()) as client:
        client.swapdb(0, 5)
    project.write("jobs.manifest", "shop.other => Payload")
    project.write("jobctl.toml", f"url = '{redis_server.url(5)}'\nregistry = 'jobs.manifest'")
    assert findings(project.jobctl("decode", "--json")) == {"shop.tasks.charge": "no-handler"}


def test_a_signature_among_a_rows_arguments_is_a_schedule(project):
    project.execute("""
        import celery, json
        from django_celery_beat.models import PeriodicTask

        passed = json.dumps([celery.signature("shop.then")])
        PeriodicTask.objects.filter(name="mirror").update(args=passed)
    """)

    assert project.jobctl("drain-status", "shop.then", "--ignore=unseen").code == 1
