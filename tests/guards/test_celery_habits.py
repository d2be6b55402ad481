"""What ordinary Celery applications do, under the guard."""

import subprocess
import sys

import pytest

from tests.support.celery_app import CeleryApp
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow

APP = """
import jobctl.guards.celery

registry = jobctl.Registry()
jobctl.guards.celery.install(app, registry)
plain = celery.Celery(broker=app.conf.broker_url, set_as_current=False)
app.conf.beat_scheduler = "redbeat.RedBeatScheduler"
app.conf.redbeat_redis_url = app.conf.broker_url
app.conf.beat_schedule = {"in-code": {"task": "pay", "schedule": 1, "args": ("in-code", 300)}}


@registry.payload("pay", version=2)
class Pay(pydantic.BaseModel):
    key: str
    cents: int
    done: list[int] = []


@registry.upcaster("pay", 1)
def _(old):
    return {**old, "cents": old["cents"] * 100}


@registry.payload("tip", version=2)
class Tip(pydantic.BaseModel):
    cents: int


@registry.upcaster("tip", 1)
def _(old):
    return {"cents": old["euros"] * 100}


@task(name="tip")
def tip(cents):
    record("renamed", cents=cents)


@celery.shared_task(name="pay", bind=True)
def pay(self, key, cents, done=()):
    record(key, cents=cents, done=done, args=self.request.args, headers=self.request.headers)
    if key == "forwards":
        note.apply_async(kwargs={"key": "forwarded"}, headers={**self.request.headers, "a": 1})
    if key == "resumes" and not self.request.retries:
        done.append(1)
        raise self.retry(countdown=0)
    if key == "reraises" and not self.request.retries:
        self.retry(countdown=0, throw=False)
        raise KeyError(key)
    if key == "last":
        raise KeyError(key)
"""


@pytest.fixture
def site(redis_url):
    site = CeleryApp(redis_url, APP)
    yield site
    site.close()


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_handlers_that_use_their_request(site, pool):
    site.python(
        """
pay.delay("forwards", 300, [])
plain.send_task("pay", ["positional", 3])
plain.send_task("pay", ["resumes", 3, []])
pay.delay("reraises", 300)
"""
    )
    site.start("--without-mingle", "-P", pool, "-c1")

    site.await_runs("forwarded", "positional")
    wait_for(lambda: len(site.runs("resumes") + site.runs("reraises")) == 4, what="the retries")
    site.python("pay.apply_async(['last', 1], task_id='last')")
    wait_for(lambda: site.jobs("--state", "dead", "--id", "last"), what="the last job to fail")

    assert list(site.jobs()) == ["last"]
    assert site.runs("positional")[0]["args"] == ["positional", 300]
    assert [(run["cents"], run["done"]) for run in site.runs("resumes")] == [(300, []), (300, [1])]


def test_beat_sends_each_entry_in_the_version_that_jobctl_shows(site):
    site.python(
        "import redbeat; note.delay(key='first')\n"
        "redbeat.RedBeatSchedulerEntry('stored', 'pay', 1, args=['stored', 3], app=app).save()\n"
        "redbeat.RedBeatSchedulerEntry('renamed', 'tip', 1, kwargs={'euros': 3}, app=app).save()"
    )
    schedules = site.ask_with_app("status").json["schedules"]
    versions = {each["id"]: each["version"] for each in schedules}
    assert versions == {"in-code": 2, "stored": 1, "renamed": 1}
    assert site.ask_with_app("decode").code == 0
    site.start("--without-mingle", "-P", "solo")
    beat = [sys.executable, "-B", "-m", "celery", "-q", "-A", "app", "beat", "--max-interval=1"]
    site.workers.append(subprocess.Popen(beat, start_new_session=True))

    site.await_runs(*versions)

    assert {run["cents"] for key in versions for run in site.runs(key)} == {300}
    assert {(each["id"], each["version"]) for each in site.ask("status").json["schedules"]} >= {
        ("in-code", 2)
    }


HOOKED = """
import jobctl.guards.celery

jobctl.guards.celery.install(app)


class Logging(celery.Task):
    def before_start(self, task_id, args, kwargs):
        record("starting")


@task(name="logged", base=Logging, autoretry_for=(Exception,))
def logged(cents): ...


@task(name="traced")
def traced(key):
    record(key)


@task(name="open")
def takes_all(**kwargs):
    record("open", kwargs=kwargs)


@celery.signals.task_prerun.connect(sender=app.tasks["traced"])
def take_trace(kwargs, **_):
    del kwargs["trace"]
"""


def test_with_no_registry_a_call_is_left_alone_until_it_fails_to_bind(site):
    site.write(HOOKED)
    site.python(
        """
app.send_task("logged", kwargs={"euros": 1}, task_id="renamed")
app.send_task("traced", kwargs={"key": "traced", "trace": 1})
app.send_task("open", kwargs={"_v": 2})
"""
    )
    [finding] = site.ask_with_app("decode", "logged").json["findings"]
    assert (finding["verdict"], "before_start" in finding["detail"]) == ("unchecked", True)
    site.start("--without-mingle", "-P", "solo")

    site.await_runs("traced", "open")

    [job] = wait_for(lambda: site.jobs("--state", "quarantined,dead")).values()
    assert (job["id"], job["state"], job["reason"]) == ("renamed", "quarantined", "undecodable")
    assert (len(site.runs("starting")), site.runs("open")[0]["kwargs"]) == (1, {"_v": 2})


def test_an_applications_own_tests_need_no_redis():
    source = """
import celery, jobctl, jobctl.guards.celery, pydantic, pytest
from celery.contrib.testing.worker import start_worker

app, registry = celery.Celery(broker="memory://", backend="cache+memory://"), jobctl.Registry()
app.conf.broker_transport_options = {"polling_interval": 0.01}
jobctl.guards.celery.install(app, registry)
registry.payload("mail")(pydantic.create_model("Mail", to=(str, ...)))


@app.task(name="mail")
def mail(to):
    return to


with pytest.raises(jobctl.Undecodable):
    mail.delay(1)
sent = mail.delay("a")
with start_worker(app, perform_ping_check=False):
    print(sent.get(interval=0.01), file=__import__("sys").__stdout__)
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)

    assert (done.stdout, done.stderr) == ("a\n", "")
