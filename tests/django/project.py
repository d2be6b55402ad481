"""A Django project on disk. Django is set up once per process, so each command has its own."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support.command import Result

MANAGE = """
    import os, sys
    from django.core.management import execute_from_command_line

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
    execute_from_command_line(sys.argv)
"""
CELERY_APP = """
    import os
    from celery import Celery

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
    app = Celery("config")
    app.config_from_object("django.conf:settings", namespace="CELERY")
    app.autodiscover_tasks()
"""
GUARDED_CELERY_APP = f"""{CELERY_APP}
    from jobctl.guards.celery import install
    from config.contracts import registry

    install(app, registry)
"""
CELERY = ("-m", "celery", "-A", "config")
CELERY_WORKER = (*CELERY, "worker", "--concurrency=2", "--without-mingle", "--loglevel=info")
CELERY_BEAT = (*CELERY, "beat", "--loglevel=info")
MODELS = """
    from django.db import models

    class Order(models.Model):
        pass
"""


def needs(*packages):
    """Some cannot be imported without settings, so they are only looked for."""
    absent = [name for name in packages if not find_spec(name)]
    return [pytest.mark.slow, pytest.mark.skipif(bool(absent), reason=f"not installed: {absent}")]


class Project:
    """It has the app `shop`, whose tasks can import a model and so need Django set up."""

    def __init__(self, folder, *installed, python=sys.executable, **settings):
        self.folder, self.python = Path(folder), Path(python)
        self.settings = {
            "SECRET_KEY": "test",
            "USE_TZ": True,
            "DEFAULT_AUTO_FIELD": "django.db.models.AutoField",
            "INSTALLED_APPS": ["jobctl.django", *installed, "shop"],
            "DATABASES": self.sqlite("db.sqlite3"),
        }
        self.write("manage.py", MANAGE)
        self.write("config/__init__.py", "")
        self.write("shop/__init__.py", "")
        self.write("shop/models.py", MODELS)
        self.set(**settings)

    def sqlite(self, name):
        return {
            "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{self.folder}/{name}"}
        }

    def set(self, **settings):
        self.settings |= settings
        lines = (f"{name} = {value!r}\n" for name, value in self.settings.items())
        self.write("config/settings.py", "".join(lines))

    def write(self, name, text, mode="w"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        # A file that is rewritten within a second would otherwise be read from its old bytecode.
        shutil.rmtree((self.folder / name).parent / "__pycache__", ignore_errors=True)
        with (self.folder / name).open(mode) as file:
            file.write(dedent(text))

    def _options(self, variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CELERY_", "DJANGO_", "PYTHONUNBUFFERED"))
        }
        environment = inherited | variables
        return {"cwd": self.folder, "env": environment, "stdin": subprocess.DEVNULL}

    def run(self, *words, **variables):
        command = list(map(str, words))
        done = subprocess.run(command, capture_output=True, text=True, **self._options(variables))
        return Result(done.returncode, done.stdout, done.stderr)

    def manage(self, *words, **variables):
        return self.run(self.python, "manage.py", *words, **variables)

    def jobctl(self, *words, **variables):
        return self.manage("jobctl", *words, **variables)

    def plain_jobctl(self, *words, **variables):
        variables = {"DJANGO_SETTINGS_MODULE": "config.settings", **variables}
        return self.run(self.python.with_name("jobctl"), *words, **variables)

    def execute(self, code):
        """Run `code` with Django set up, and return what it prints."""
        program = f"import django\ndjango.setup()\n{dedent(code)}"
        done = self.run(self.python, "-c", program, DJANGO_SETTINGS_MODULE="config.settings")
        assert done.code == 0, done.err
        return done.out

    @contextmanager
    def serving(self, *words):
        """A worker or a scheduler, until the block ends. Yields a function that reads its log."""
        log = self.folder / "served.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [self.python, *words], stdout=output, stderr=output, **self._options({})
            )

        def read():
            assert process.poll() is None, log.read_text()
            return log.read_text()

        try:
            yield read
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def findings(result):
    """`decode --json` as the verdict on each name that is not ok."""
    return {each["wire_name"]: each["verdict"] for each in result.json["findings"]}
