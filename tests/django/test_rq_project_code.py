"""A django-rq project as the registry: its decorated functions, and its pickled models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import redis
import rq

from tests.support.command import installed
from tests.support.rq_app import needs_guard
from tests.support.servers import wait_for

FILES = {
    "shop/__init__.py": "",
    "shop/models.py": "from django.db import models\nclass Order(models.Model): ...\n",
    "shop/webhooks.py": """
from django_rq import job

@job("default")
def send_webhook(order): ...

@job
def _retry(order): ...

def helper(): ...

class Reports:
    @staticmethod
    @job
    def build(): ...
""",
    "shop/script.py": "open('imported', 'w').close()\n",
    "site_settings.py": """
import os
SECRET_KEY = "x"
INSTALLED_APPS = ["django_rq", "shop"]
RQ_QUEUES = {"default": {"URL": os.environ["QUEUE_URL"]}}
""",
}


@pytest.fixture(autouse=True)
def _project(redis_url, monkeypatch):
    Path("shop").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.setenv("QUEUE_URL", redis_url)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "site_settings")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def test_the_manifest_has_each_decorated_function_though_nothing_imports_it():
    assert installed("manifest", "write").code == 0
    recorded = json.loads(Path("jobs.manifest.json").read_text())["jobs"]
    names = ("send_webhook", "_retry", "Reports.build")
    assert recorded.keys() == {f"shop.webhooks.{name}" for name in names}
    assert not Path("imported").exists()


@needs_guard
def test_the_guard_needs_only_a_flag_of_rqworker(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        job = rq.Queue(connection=client).enqueue("shop.webhooks.send_webhook", invoice=1)
        command = "-m django rqworker --burst --worker-class jobctl.guards.rq.Worker"
        with subprocess.Popen([sys.executable, *command.split()]) as worker:
            try:
                wait_for(lambda: client.hexists(job.key, "jobctl_parking"), 120)
            finally:
                worker.kill()
    assert installed("show", job.id, "--json").json["job"]["state"] == "quarantined"


def test_a_pickled_model_is_looked_up_among_the_installed_ones():
    script = (
        "import django; django.setup(); from shop import models, webhooks; "
        "webhooks.send_webhook.delay(models.Order(id=1))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert installed("decode").code == 0
    Path("shop/models.py").write_text(FILES["shop/models.py"].replace("Order", "Purchase"))
    decode = installed("decode")
    assert (decode.code, "'shop.Order'" in decode.text) == (1, True)
