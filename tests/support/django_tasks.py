"""Django with django-tasks-db. It is set up only in forked processes, since that is for good."""

import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from psycopg.conninfo import conninfo_to_dict

from tests.support.workers import forking

FRAMEWORK = "django.tasks" if find_spec("django.tasks") else "django_tasks"
APP = "django_tasks_database"
JOBS = f"{APP}_dbtaskresult"
TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}}


def database_settings(url, schema=None):
    if url.startswith("sqlite"):
        options = {"timeout": 60, "init_command": "PRAGMA synchronous = OFF"}
        name = url.removeprefix("sqlite:///")
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": name, "OPTIONS": options}
    given = conninfo_to_dict(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": given["dbname"],
        **{key.upper(): given[key] for key in ("host", "port", "user")},
        "OPTIONS": {"options": f"-c search_path={schema}"} if schema else {},
    }


def import_django():
    """Before a fork, so that each process is spared it."""
    for name in (FRAMEWORK, "django.core.management.commands.migrate", "django.test.utils"):
        import_module(name)


def set_up(url, schema=None):
    import django
    from django.conf import settings

    database = database_settings(url, schema) | {"CONN_MAX_AGE": None}
    settings.configure(
        INSTALLED_APPS=["django_tasks_db"], DATABASES={"default": database}, TASKS=TASKS
    )
    django.setup()


def in_a_fork(function, *arguments):
    import_django()
    with ProcessPoolExecutor(1, forking) as process:
        return process.submit(function, *arguments).result()


def define(name, function, **options):
    """Make `function` the task with this import path."""
    function.__module__, function.__qualname__ = module, attribute = name.split(".")
    made = import_module(FRAMEWORK).task(**options)(function)
    setattr(sys.modules.setdefault(module, ModuleType(module)), attribute, made)
    return made


def db_worker(*flags):
    from django.core.management import call_command

    call_command("db_worker", "--queue-name=*", "--no-startup-delay", "--verbosity=0", *flags)


def migration_statements(url, schema, *target):
    """Migrate, and return the statements that did it."""
    from django.core.management import call_command
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    set_up(url, schema)
    with CaptureQueriesContext(connection) as queries:
        call_command("migrate", APP, *target, verbosity=0)
    writes = ("CREATE", "ALTER", "DROP", "INSERT")
    return [each["sql"] for each in queries if each["sql"].startswith(writes)]


def sample_tracebacks(url, schema):
    """The real worker's, of `sample.gone` and of a handler that raises ValueError("MESSAGE")."""
    set_up(url, schema)
    from django_tasks_db.models import DBTaskResult

    def fails():
        raise ValueError("message".upper())

    define("sample.fails", fails).enqueue()
    define("sample.gone", lambda: None).enqueue()
    del sys.modules["sample"].gone
    db_worker("--batch")
    rows = DBTaskResult.objects.values_list("task_path", "exception_class_path", "traceback")
    found = {name: rest for name, *rest in rows}
    DBTaskResult.objects.all().delete()
    return found["sample.gone"], found["sample.fails"]
