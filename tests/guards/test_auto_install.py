"""Guards that an operator installs with settings and the command line, on real workers."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.django.project import CELERY_APP, CELERY_WORKER, Project
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

CONTRACTS = """
import jobctl, pydantic

registry = jobctl.Registry()

@registry.payload("charge", version=2)
class Charge(pydantic.BaseModel):
    cents: int

@registry.upcaster("charge", 1)
def _(old):
    return {"cents": old["euros"] * 100}
"""
HANDLER = """
def charge(cents):
    with open("runs.log", "a") as log:
        print(cents, file=log)
"""
CELERY = f"""
import celery
app = celery.Celery("shop", broker=URL)

def send(name, **kwargs):
    app.send_task(name, kwargs=kwargs)

@app.task(name="charge"){HANDLER}
"""
DRAMATIQ = f"""
import dramatiq
from dramatiq.brokers.redis import RedisBroker
dramatiq.set_broker(broker := RedisBroker(url=URL))

def send(name, **kwargs):
    broker.enqueue(dramatiq.Message("default", name, (), kwargs, {{}}))

@dramatiq.actor{HANDLER}
"""
PROCRASTINATE = f"""
import procrastinate
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))

def send(name, **kwargs):
    with app.open():
        app.configure_task(name).defer(**kwargs)

@app.task(name="charge"){HANDLER}
"""
PYTHON = (sys.executable, "-B")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOBCTL_REGISTRY", "contracts:registry")
    monkeypatch.setenv("C_FORCE_ROOT", "1")
    Path("contracts.py").write_text(CONTRACTS)
    Path("runs.log").touch()


def python(*words):
    return subprocess.run([*PYTHON, *words], capture_output=True, text=True)


@contextmanager
def running(*words):
    with subprocess.Popen([*PYTHON, *words]) as worker:
        try:
            yield
        finally:
            worker.terminate()


def check_guarded(url, system, application, worker):
    """A bare producer's job is upcast, a guarded one's is stamped, and an unknown one is kept."""
    Path("shop.py").write_text(f"URL = {url!r}\n{application}")
    bare = python("-c", "from shop import *; send('charge', euros=5); send('gone')")
    assert bare.returncode == 0, bare.stderr
    Path("site.script").write_text("import shop, sys; shop.send('charge', cents=eval(sys.argv[1]))")
    producer = ("-m", f"jobctl.guards.{system}_auto", "site.script")
    assert python(*producer, "7").returncode == 0
    assert "Undecodable" in python(*producer, "'seven'").stderr
    with running(*worker):
        await_outcome(url)


def await_outcome(url):
    def quarantined():
        listed = jobctl("list", "--state", "quarantined", "--url", url, "--registry", "", "--json")
        return [job["wire_name"] for job in listed.json["jobs"]]

    wait_for(lambda: sorted(Path("runs.log").read_text().split()) == ["500", "7"], what="both runs")
    wait_for(lambda: quarantined() == ["gone"], what="the quarantine")


def test_celery(redis_url):
    worker = ("-m", "celery", "-A", "shop", "worker", "-c1", "--without-mingle")
    check_guarded(redis_url, "celery", CELERY, (*worker, "--include", "jobctl.guards.celery_auto"))


def test_dramatiq(redis_url):
    worker = ("-m", "dramatiq", "shop", "jobctl.guards.dramatiq_auto", "-p1", "-t1")
    check_guarded(redis_url, "dramatiq", DRAMATIQ, worker)


@needs_guard
def test_procrastinate(postgres_url):
    Path("shop.py").write_text(f"URL = {postgres_url!r}\n{PROCRASTINATE}")
    assert python("-m", "procrastinate", "--app=shop.app", "schema", "--apply").returncode == 0
    worker = ("-m", "jobctl.guards.procrastinate_auto", "procrastinate", "--app=shop.app", "worker")
    check_guarded(postgres_url, "procrastinate", PROCRASTINATE, worker)


def test_an_entry_of_installed_apps(redis_url, tmp_path, monkeypatch):
    pytest.importorskip("django")
    monkeypatch.delenv("JOBCTL_REGISTRY")
    project = Project(tmp_path, CELERY_BROKER_URL=redis_url, JOBCTL_REGISTRY="contracts:registry")
    project.write("config/celery.py", CELERY_APP)
    project.write("shop/tasks.py", f"import celery\n@celery.shared_task(name='charge'){HANDLER}")
    send = "from config.celery import app; app.send_task(%r, kwargs=%r)\n"
    project.execute(send % ("charge", {"euros": 5}) + send % ("gone", {}))
    project.set(INSTALLED_APPS=["shop", "jobctl.guards.celery_auto"])
    project.execute(send % ("charge", {"cents": 7}))
    with project.serving(*CELERY_WORKER):
        await_outcome(redis_url)


def test_an_app_keeps_its_own_guard_and_other_imports_install_none():
    program = """
import celery, jobctl.guards.celery
bare, guarded = celery.Celery("bare"), celery.Celery("guarded")
jobctl.guards.celery.install(guarded)
assert not hasattr(bare, "jobctl_guard")
import jobctl.guards.celery_auto
assert bare.jobctl_registry is not None and guarded.jobctl_registry is None
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
