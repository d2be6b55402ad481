"""With no manifest file, `preflight` compares the code with what the guarded workers publish."""

import sys
from types import SimpleNamespace

import pytest

from tests.guards.test_procrastinate_workers import new_app, queue, serving  # noqa: F401
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, needs_guard]


def test_a_payload_that_the_workers_take_and_the_code_refuses_must_drain(queue, monkeypatch):  # noqa: F811
    def preflight(handler):
        app = new_app(queue, names=())
        app.task(name="mail")(handler)
        monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(app=app))
        return jobctl("preflight", "--registry=shop:app")

    with serving(new_app(queue), delete_jobs="always"):
        with new_app(queue).open() as producer:
            producer.configure_task("mail").defer(to="ann")
        wait_for(lambda: not queue.sql("SELECT id FROM procrastinate_jobs"))
        wait_for(lambda: jobctl("drain-status", "mail").code == 1)

        assert preflight(lambda to, subject="": None).code == 0
        refused = preflight(lambda to, subject: None)
        assert refused.code == 1
        assert "Compared with the live workers" in refused.text
        assert "'subject'" in refused.text

        assert jobctl("manifest", "write", "--registry=shop:app").code == 0
        assert preflight(lambda to, subject: None).code == 0
