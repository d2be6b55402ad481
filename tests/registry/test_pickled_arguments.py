"""Pickled arguments on Celery and Dramatiq, which share RQ's look-up of their classes."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import installed

APPS = {
    "celery": """
import celery, os
app = celery.Celery(broker=os.environ["JOBCTL_URL"])
app.conf.update(task_serializer="pickle", accept_content=["pickle"])
@app.task
def notify(account): ...
send = notify.delay
""",
    "dramatiq": """
import dramatiq, os
from dramatiq.brokers.redis import RedisBroker
app = RedisBroker(url=os.environ["JOBCTL_URL"])
dramatiq.set_broker(app)
dramatiq.set_encoder(dramatiq.PickleEncoder())
@dramatiq.actor
def notify(account): ...
send = notify.send
""",
}


@pytest.mark.parametrize("system", APPS)
def test_a_pickled_class_is_looked_up(system, redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("shop.py").write_text(f"{APPS[system]}\nclass Account: ...\n")
    subprocess.run([sys.executable, "-c", "import shop; shop.send(shop.Account())"], check=True)

    def verdicts():
        return installed("decode", "--registry", "shop:app", "--json").json["verdicts"]

    assert verdicts()["ok"] == 1
    Path("shop.py").write_text(APPS[system])
    assert verdicts()["undecodable"] == 1
