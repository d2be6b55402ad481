"""What Celery's Redis result backend shows, and the app's settings that jobctl must follow."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import redis

from tests.connections.test_redis import OTHER_SECRET, SECRET, Sentinel
from tests.support.celery_app import HAS_PYDANTIC, CeleryApp
from tests.support.servers import Redis, free_port, wait_for

pytestmark = pytest.mark.slow

EXTENDED = "app.conf.result_extended = True\n"
TASKS = """
def logged(function):
    @functools.wraps(function)
    def log_call(*args, **kwargs):
        return function(*args, **kwargs)
    return log_call

@task(name="charge")
def charge(amount): ...

@task(name="decorated")
@logged
def decorated(amount): ...

@task(name="calls_wrongly")
def calls_wrongly():
    charge(wrong=1)

@task(name="looks_up")
def looks_up():
    app.tasks["absent"]

@task(name="fails")
def fails():
    raise ValueError("no")
"""
OWN_JSON = """
from kombu.serialization import register

def loads(data):
    body = json.loads(data)
    assert body[1].get("amount") != 13
    return body

register("own", json.dumps, loads, "application/x-own-json", "utf-8")
app.conf.update(task_serializer="own", accept_content=["own", "json"])
"""


@pytest.fixture
def app(redis_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = CeleryApp(redis_url, TASKS)
    yield made
    made.close()


def run_all(app, source, results):
    """Send tasks, let a real worker leave that many results, and stop it."""
    app.python(source)
    worker = app.start("--pool=solo", "--without-mingle", "--without-gossip")
    with redis.Redis.from_url(app.backend) as backend:
        wait_for(lambda: len(backend.keys("*celery-task-meta-*")) >= results, what="the results")
    worker.terminate()
    worker.wait()


def recent_step(app):
    result = app.ask_with_app("preflight", "--ignore", "unseen")
    return next(each for each in result.json["steps"] if each["step"] == "recent")


def dropped(app, *names):
    return app.ask_with_app("check", *names).json["metrics"]["dropped"]


@pytest.mark.parametrize("settings", ["", EXTENDED], ids=["plain", "extended"])
def test_arguments_that_did_not_fit_are_dropped_and_a_handlers_own_errors_are_not(app, settings):
    app.write(TASKS + settings)
    run_all(
        app,
        "for name in ('charge', 'charge', 'decorated'): app.send_task(name, kwargs={'sum': 1})\n"
        "calls_wrongly.delay(); looks_up.delay(); fails.delay(); charge.delay(1)",
        7,
    )
    assert (dropped(app), dropped(app, "charge"), dropped(app, "calls_wrongly")) == (3, 2, 0)
    assert "charge (2)" in app.ask_with_app("quarantine", "list").text


@pytest.mark.skipif(not HAS_PYDANTIC, reason="this Celery does not validate")
def test_a_payload_that_celery_would_not_validate_is_dropped(app):
    app.write("""
class Order(pydantic.BaseModel):
    cents: int

@task(name="order", pydantic=True)
def order(order: Order):
    Order(cents="the handler's own mistake")
""")
    run_all(app, "order.delay({'cents': 'x'}); order.delay({'cents': 1})", 2)
    assert dropped(app) == 1


def test_extended_results_are_finished_jobs_and_recent_traffic(app):
    app.write(TASKS + EXTENDED)
    # The second step never runs. Its result has the failure, and lacks its parent's argument.
    sent = "charge.apply_async(kwargs={'amount': 5}, task_id='one'); (fails.s() | charge.s())()"
    run_all(app, sent, 3)

    assert app.ask_with_app("show", "one").json["job"]["state"] == "finished"
    listed = app.ask_with_app("list", "charge", "--state", "finished", "--where", "amount=5")
    assert [job["id"] for job in listed.json["jobs"]] == ["one"]
    assert recent_step(app)["findings"] == []

    app.write(TASKS.replace("charge(amount)", "charge(cents)") + EXTENDED)
    assert [each["wire_name"] for each in recent_step(app)["findings"]] == ["charge"]


def test_arguments_that_a_guard_has_upcast_are_not_judged_as_version_1(app):
    guarded = """
from jobctl.guards.celery import install
registry = jobctl.Registry()

@registry.payload("charge", version=2)
class Charge(pydantic.BaseModel):
    amount: int

@registry.upcaster("charge", 1)
def _(old):
    return {"amount": old.pop("euros")}

install(app, registry)
"""
    app.write(TASKS + EXTENDED + guarded)
    run_all(app, "charge.delay(amount=5)", 1)
    assert recent_step(app)["findings"] == []


def test_a_recent_result_is_found_among_very_many_older_ones(app):
    app.write(TASKS + EXTENDED)
    run_all(app, "charge.delay(amount=5)", 1)
    with redis.Redis.from_url(app.backend) as backend, backend.pipeline(False) as pipeline:
        [key] = backend.keys()
        earlier = (datetime.now(UTC) - timedelta(hours=3)).isoformat()
        older = json.loads(backend.get(key)) | {"name": "fails", "kwargs": {}, "date_done": earlier}
        for number in range(25_000):
            pipeline.set(f"celery-task-meta-{number}", json.dumps(older), ex=21 * 3600)
        pipeline.execute()

    assert recent_step(app)["findings"] == []
    app.write(TASKS.replace("charge(amount)", "charge(cents)") + EXTENDED)
    assert [each["wire_name"] for each in recent_step(app)["findings"]] == ["charge"]


def test_a_result_backend_that_cannot_be_read_is_a_doubt_and_another_kind_is_not(app):
    app.python("charge.delay(1)")
    app.write(TASKS + f"app.conf.result_backend = 'redis://:marker@127.0.0.1:{free_port()}/0'")
    result = app.ask_with_app("preflight")
    assert (result.code, "marker" in result.text) == (3, False)
    assert "result backend could not be read" in result.text

    app.write(TASKS + "app.conf.result_backend = 'cache+memory://'")
    assert recent_step(app)["findings"] == []


def test_redbeat_settings_that_cannot_be_followed_are_a_doubt(app):
    app.python("charge.delay(1)")
    app.write(TASKS + "app.conf.redbeat_redis_url = 'redis-sentinel://nowhere'")
    for words in (["decode"], ["drain-status", "fails", "--quiet-for", "0"]):
        result = app.ask_with_app(*words)
        assert (result.code, "redbeat_redis_url" in result.text) == (3, True), result.text


def test_redbeat_and_results_behind_a_sentinel_are_followed(app):
    with Redis("--requirepass", SECRET) as primary, Sentinel(primary) as sentinel:
        app.write(f"""{TASKS}
login = {{"sentinel_kwargs": {{"password": {OTHER_SECRET!r}}}}}
app.conf.update(
    redbeat_redis_url="redis-sentinel://127.0.0.1:{sentinel.port}",
    redbeat_redis_options=dict(
        login, sentinels=[("127.0.0.1", {sentinel.port})], service_name="jobs", db=3,
        password={SECRET!r},
    ),
    result_backend="sentinel://:{SECRET}@127.0.0.1:{sentinel.port}/2",
    result_backend_transport_options=dict(login, master_name="jobs", global_keyprefix="shop"),
)
""")
        app.python("""
import redbeat
monthly = celery.schedules.crontab(0, 0, day_of_month=1, app=app)
redbeat.RedBeatSchedulerEntry("monthly", "fails", monthly, app=app).save()
app.send_task("gone", ignore_result=True)
app.backend.mark_as_failure("one", celery.exceptions.NotRegistered("gone"))
""")
        result = app.ask_with_app("drain-status", "fails", "--ignore", "unseen")
        assert (result.code, result.json["schedules"][0]["id"]) == (1, "monthly")
        assert dropped(app, "gone") == 1


def test_a_scheduler_of_the_apps_own_is_a_doubt_only_if_it_loads_entries(app):
    app.python("charge.delay(1)")
    own = """
from celery.beat import PersistentScheduler
app.conf.beat_scheduler = "app:Own"

class Own(PersistentScheduler):
    def METHOD(self, *args, **options): ...
"""
    app.write(TASKS + own.replace("METHOD", "apply_entry"))
    assert app.ask_with_app("decode").code == 0
    app.write(TASKS + own.replace("METHOD", "setup_schedule"))
    result = app.ask_with_app("decode")
    assert (result.code, "app:Own" in result.text) == (3, True)


def test_json_under_the_apps_own_content_type_is_read_and_edited(app):
    app.write(TASKS + OWN_JSON + "@task(name='pay')\ndef pay(amount): record(amount)")
    app.python("pay.apply_async(kwargs={'amount': 5}, task_id='one')")
    assert list(app.jobs("--where", "amount=5")) == ["one"]

    edit = ("edit", "--id", "one", "--state", "ready", "--yes", "--force", "--set-arg")
    assert "give the app as --registry" in app.ask(*edit, "amount=7").text
    assert "serializer raises AssertionError" in app.ask_with_app(*edit, "amount=13").text
    assert app.ask_with_app(*edit, "amount=7").code == 0
    app.start("--pool=solo")
    app.await_runs(7)


def test_a_list_of_messages_that_is_no_queue_is_searched(app):
    app.python("""
charge.delay(1)
with app.connection_for_write() as connection:
    connection.SimpleQueue("outbox").put({"call": "shop.hidden"})
""")
    app.client.rename("outbox", "aside")
    app.client.rpush("numbers", "shop.hidden")
    assert "aside" in (doctor := app.ask("doctor").text) and "numbers" not in doctor
    flags = ("--quiet-for", "0", "--ignore", "schedules")
    assert "aside" in app.ask("drain-status", "shop.hidden", *flags).text


def test_a_step_behind_a_dead_job_is_stuck_and_its_errback_is_not(app):
    app.write(TASKS + "from jobctl.guards.celery import install\ninstall(app)")
    app.python("""
first = fails.s().set(task_id="first").on_error(note.si(key="errback"))
(first | charge.s().set(task_id="second"))()
""")
    app.start("--pool=solo")
    wait_for(lambda: app.jobs("--state", "dead"), what="the job to die")
    assert app.ask("check").json["metrics"]["stuck"] == 1
    assert '"first"' in app.ask("show", "second").out
