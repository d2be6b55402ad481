"""The guard on a Celery that it does not know."""

import ast
import pkgutil
from contextlib import closing
from pathlib import Path

import celery
import pytest
from kombu.transport import virtual

from jobctl.errors import UsageError
from jobctl.systems.celery import guard
from jobctl.systems.celery.guard.private_names import PRIVATE_NAMES, names_of_app, names_of_worker
from tests.support.celery_app import CeleryApp

INSTALL = "\nimport jobctl.guards.celery; jobctl.guards.celery.install(app)"
CELERY_6 = 'celery.__version__ = "6.0.0"; celery.VERSION = celery.VERSION._replace(major=6)'
MOVED = "\nimport sys; sys.modules['celery.concurrency.thread'] = None"


@pytest.fixture
def site(redis_url):
    with closing(CeleryApp(redis_url)) as site:
        yield site


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (each.owner, name)
        for each in PRIVATE_NAMES
        for name in each.names
        if isinstance(each.owner, str)
    ],
)
def test_install_names_a_private_name_that_is_missing(owner, name, monkeypatch):
    app, owner = celery.Celery(set_as_current=False), pkgutil.resolve_name(owner)
    assert hasattr(owner, name)
    for holder in getattr(owner, "__mro__", [owner, type(owner)]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)

    with pytest.raises(UsageError, match=name):
        guard.install(app)


def test_install_notices_that_a_message_keeps_its_envelope_under_another_name(monkeypatch):
    native = virtual.Message.__init__

    def init(message, *args, **kwargs):
        native(message, *args, **kwargs)
        del message._raw

    monkeypatch.setattr(virtual.Message, "__init__", init)

    with pytest.raises(UsageError, match="Kombu lacks _raw"):
        guard.install(celery.Celery(set_as_current=False))


def test_each_underscored_name_that_the_guard_reads_from_another_object_is_listed():
    listed = [*PRIVATE_NAMES, *names_of_app(None), *names_of_worker(None)]
    used = {
        node.attr
        for path in Path(guard.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
    }
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}

    assert private - {name for each in listed for name in each.names} == {"_replace"}


@pytest.mark.slow
@pytest.mark.parametrize("change", [CELERY_6, CELERY_6 + MOVED], ids=["same-names", "moved-names"])
def test_on_a_newer_major_a_producer_enqueues_and_a_worker_does_not_start(site, change):
    site.write(f"import logging, sys; logging.basicConfig(stream=sys.stdout)\n{change}{INSTALL}")

    logged = site.python("note.delay(key='sent')")
    code = site.start().wait(60)

    assert "ERROR:jobctl.guards" in logged and "this is Celery 6.0.0" in logged
    assert code != 0
    assert "UsageError: jobctl's guard works with Celery up to" in Path("workers.log").read_text()
    assert (site.client.llen("celery"), site.runs()) == (1, [])


@pytest.mark.slow
def test_a_worker_that_lacks_a_private_name_stops_before_it_takes_a_job(site):
    site.write(f"import kombu.common; del kombu.common.QoS.increment_eventually{INSTALL}")
    site.python("note.delay(key='sent')")

    code = site.start("--without-mingle").wait(60)

    assert code != 0
    assert "Kombu lacks increment_eventually" in Path("workers.log").read_text()
    assert (site.client.llen("celery"), site.runs()) == (1, [])


@pytest.mark.slow
def test_on_a_newer_minor_a_worker_runs_and_doctor_says_that_it_is_untested(site):
    site.write(f'celery.__version__ = "5.99.0"{INSTALL}')
    site.python("note.delay(key='sent')")
    site.start("--without-mingle")

    site.await_runs("sent")

    assert "5.99.0" in site.ask("doctor").text
