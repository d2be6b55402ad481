"""Installing jobctl beside an application, and the releases that the manual promises."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jobctl.common.supported_releases import LIBRARIES, format_release
from jobctl.model import State
from tests.harnesses.table import TableOnPostgres
from tests.install.matrix import rows
from tests.install.releases import RELEASES, documented, requirements
from tests.support.command import installed
from tests.support.environments import ROOT, UV, Environment, resolve, uv

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLD_PINS = (
    *("redis==4.6.0", "pydantic==2.10.0", "typer==0.15.0", "rich==13.7.0"),
    *("psycopg==3.1.4", "sqlalchemy==2.0.10"),
)
# The release before the first that commands support, and an app of it.
TOO_OLD = {
    "celery": ("5.2.7", "import celery; app = celery.Celery(broker=URL)"),
    "rq": ("1.15.1", "import rq\ndef send(): pass"),
    "dramatiq": ("1.16.0", "import dramatiq.brokers.redis as r; app = r.RedisBroker(url=URL)"),
    "procrastinate": (
        "2.14.1",
        "import procrastinate as p, procrastinate.testing as t\n"
        "app = p.App(connector=t.InMemoryConnector())",
    ),
}


def test_the_table_of_releases_is_what_the_code_refuses_by_and_what_is_tested():
    assert documented().keys() == RELEASES.keys()
    for system, (commands, guard, tested_up_to) in documented().items():
        [library] = [each for name, each in LIBRARIES.items() if name.lower() == system]
        tested = {row.release for row in rows() if row.system == system and row.is_oldest}
        [newest] = [pin for pin in PROJECT["optional-dependencies"]["test"] if f"{system}==" in pin]

        assert commands == format_release(library.oldest) == RELEASES[system][0]
        assert guard == format_release(library.oldest_for_guard)
        assert tested_up_to == format_release(library.newest_tested) == RELEASES[system][-1]
        assert tested == {commands, guard}
        assert newest.startswith(f"{system}=={RELEASES[system][-1]}.")


@pytest.mark.slow
@pytest.mark.parametrize("system", TOO_OLD)
def test_the_release_before_the_table_is_refused_in_one_sentence(system, redis_url):
    release, app = TOO_OLD[system]
    uv(
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--target=old",
        f"{system}=={release}",
        "pytz",  # Celery 5.2 imports it
    )
    Path("app.py").write_text(f"URL = {redis_url!r}\n{app}\n")
    environment = {**os.environ, "PYTHONPATH": "old"}
    source = "app:app" if "app =" in app else "app"

    result = installed("manifest", "write", "--registry", source, env=environment)

    assert result.code in (2, 3)
    [line] = result.err.splitlines()
    assert f"{documented()[system][0]} and later" in line
    assert release in line


@pytest.mark.slow
@pytest.mark.parametrize("system", RELEASES)
def test_it_resolves_beside_each_release_with_no_pin_changed(system):
    for release in RELEASES[system]:
        pins = resolve(*requirements(system, release))

        added = set(resolve(*pins, *PROJECT["dependencies"])) - set(pins)

        assert any(pin.startswith("typer==") for pin in added)
        assert not any(pin.startswith(("psycopg", "hiredis")) for pin in added)


@pytest.mark.slow
def test_it_resolves_beside_old_pins():
    wanted = (*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["postgres"])

    assert set(OLD_PINS) < set(resolve(*OLD_PINS, *wanted))


@pytest.mark.slow
def test_it_resolves_beside_superset():
    pins = resolve("apache-superset==5.0.0")

    assert any(pin.startswith("sqlalchemy==1.4.") for pin in pins)
    assert set(pins) < set(resolve(*pins, *PROJECT["dependencies"]))


def shell_in(site, **variables):
    """Return a function that runs a line with that environment activated."""
    path = os.pathsep.join([str(site.bin), str(Path(UV).parent), os.defpath])
    active = {**os.environ, "VIRTUAL_ENV": str(site.bin.parent), "PATH": path}
    active |= {"UV_SYSTEM_CERTS": "1", **variables}
    return lambda line: subprocess.run(line, shell=True, env=active, capture_output=True, text=True)


@pytest.mark.slow
def test_an_application_on_sqlalchemy_1_4_keeps_it_and_can_use_redis(redis_url, postgres_url):
    queue = TableOnPostgres(postgres_url)
    queue.add(State.DEAD, "send-email", [{}])
    queue.close()
    site = Environment(Path("site").absolute(), "sqlalchemy==1.4.54", "celery[redis]")
    shell = shell_in(site)
    Path("app.py").write_text(
        "import celery, sqlalchemy\n"
        "assert sqlalchemy.__version__ == '1.4.54'\n"
        "from jobctl.guards.celery import install\n"
        f"app = celery.Celery(broker={redis_url!r})\n"
        "install(app)\n"
        "@app.task(name='send')\n"
        "def send(): pass\n"
    )
    overlay = f"uv run --no-sync --with 'jobctl[postgres] @ {ROOT.as_uri()}' python"
    done = shell(f"{overlay} -c 'import app; app.send.delay()'")
    assert done.returncode == 0, done.stderr

    site.add_jobctl()
    for words in ("status", "doctor", "decode", "discard send --state ready --yes"):
        done = shell(f"jobctl {words} --registry app:app")
        assert done.returncode == 0, done.stdout + done.stderr
    for words in ("demo", "status --url sqlite:///queue.db", f"status --url {postgres_url}"):
        [advice] = shell(f"jobctl {words}").stderr.splitlines()
        assert "needs SQLAlchemy 2.0.10 or later, and this is 1.4.54" in advice
    done = shell(advice[advice.index("uv run") :].replace("...", words))
    assert (done.returncode, "send-email" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
def test_an_application_on_psycopg2_keeps_it_and_is_told_how_to_read_postgres(postgres_url):
    queue = TableOnPostgres(postgres_url)
    queue.add(State.DEAD, "send-email", [{}])
    queue.close()
    site = Environment(Path("site").absolute())
    site.add_jobctl()
    shell = shell_in(site, JOBCTL_URL=postgres_url)

    [advice] = shell("jobctl status").stderr.splitlines()
    assert advice.endswith("pip install 'psycopg[binary]'")

    site.add("psycopg2-binary")
    before = site.pins()
    [advice] = shell("jobctl status").stderr.splitlines()
    done = shell(advice[advice.index("uv run") :].replace("...", "status"))

    assert (done.returncode, "send-email" in done.stdout) == (0, True), done.stderr
    assert site.pins() == before
    assert shell("python -c 'import psycopg'").returncode == 1
