"""The guard in real workers, on what Celery would have lost."""

import json
import threading
from pathlib import Path

import celery
import pytest

import jobctl
from jobctl.errors import UsageError
from jobctl.formats.guard_records import FailureRecord
from jobctl.guards.admission import NO_HANDLER
from jobctl.model import State
from jobctl.systems.celery.dead_letters import FOLLOWED_KEY
from jobctl.systems.celery.guard import install
from jobctl.systems.celery.guard.broker_commands import PoppedMessage
from tests.harnesses.celery import CeleryHarness
from tests.support.celery_app import CeleryApp
from tests.support.command import installed
from tests.support.servers import wait_for

GUARDED = """
import jobctl.guards.celery, jobctl.guards.admission
from celery.exceptions import Ignore, Reject

jobctl.guards.admission.PATIENCE = 1.5
registry = jobctl.Registry()
jobctl.guards.celery.install(app, registry)
plain = celery.Celery(broker=app.conf.broker_url, backend=app.conf.result_backend, set_as_current=0)


@registry.payload("pay", version=2)
class Pay(pydantic.BaseModel):
    key: str
    cents: int


@registry.upcaster("pay", 1)
def _(old):
    return {"key": old["key"], "cents": old["euros"] * 100}


@task(name="pay", bind=True)
def pay(self, key, cents):
    record(key, cents=cents, retries=self.request.retries)
    if key == "own-retry" and not self.request.retries:
        raise self.retry(kwargs={"key": key, "cents": cents + 1}, countdown=0)
    if key == "old-protocol" and not self.request.retries:
        raise self.retry(countdown=0)
    if key == "forwards":
        try:
            note.delay(title="x")
        except TypeError:
            record("still-checked")
        note.apply_async(kwargs={"key": "forwarded"}, headers=self.request.headers)


class Size(pydantic.BaseModel):
    width: int


@task(name="validated", pydantic=True)
def validated(size: Size):
    pass


class Supplying(celery.Task):
    def __call__(self, *args, **kwargs):
        kwargs.pop("trace")
        return self.run(*args, db=1, **kwargs)


@task(name="supplied", base=Supplying)
def supplied(key, db):
    record(key)


def end(self, key, how):
    record(key)
    if how == "die" or (how == "die-once" and not pathlib.Path(key).exists()):
        pathlib.Path(key).touch()
        crash()
    if how == "hang":
        time.sleep(100)
    if how == "retry":
        raise self.retry(countdown=0, max_retries=1)
    if error := {"raise": KeyError(key), "ignore": Ignore(), "reject": Reject("no")}.get(how):
        raise error


task(name="early", bind=True)(end)
task(name="late", bind=True, acks_late=True)(end)
task(name="insistent", bind=True, acks_late=True, reject_on_worker_lost=True)(end)
"""


@pytest.fixture
def site(redis_url):
    site = CeleryApp(redis_url, GUARDED)
    yield site
    site.close()


def parked(site):
    jobs = site.jobs("--state", "quarantined,dead")
    return {job_id: (job["state"], job["reason"]) for job_id, job in jobs.items()}


def await_parked(site, expected):
    wait_for(lambda: parked(site).keys() >= expected.keys(), what=f"{list(expected)} to be parked")
    assert parked(site) == expected


def requeue(site, *words):
    return site.ask("requeue", "--force", "--yes", *words)


@pytest.mark.slow
def test_what_never_reaches_a_handler_is_quarantined_whole(site):
    site.python(
        """
send = plain.send_task
send("removed", task_id="unknown", countdown=86400)
send("note", kwargs={"key": "refused"}, task_id="refused", serializer="pickle")
send("note", kwargs={"title": "x"}, task_id="renamed")
send("note", kwargs={"key": "x"}, task_id="bad-eta", eta="soon")
has_pydantic = celery.VERSION >= (5, 5)
send("validated", [{"width": "x"}] if has_pydantic else [], task_id="invalid")
send("pay", kwargs={"key": "x"}, task_id="future", headers={"payload_version": 3})
for task_id in ("bad-json", "bad-codec", "bad-base64"):
    send("note", task_id=task_id, queue="aside")
"""
    )
    bad_json, bad_codec, bad_base64 = map(json.loads, site.client.rpop("aside", 3))
    bad_codec["headers"]["compression"] = "application/x-gzip"
    damaged = [{**bad_json, "body": "W1td"}, bad_codec, {**bad_base64, "body": "W"}, {"a": 1}]
    entries = [*(json.dumps(each).encode() for each in damaged), b"\xffnot json"]
    site.client.lpush("celery", *entries)
    site.python("plain.send_task('supplied', kwargs={'key': 'healthy', 'trace': 1})")
    worker = site.start("--without-mingle")

    site.await_runs("healthy")
    wait_for(lambda: len(parked(site)) == 11, what="every case to be parked")

    found = parked(site)
    assert found.pop("unknown") == ("quarantined", "no-handler")
    assert found.pop("future") == ("quarantined", "future-version")
    assert set(found.values()) == {("quarantined", "undecodable")}
    assert found.keys() > {"refused", "renamed", "bad-eta", "invalid", "bad-json", "bad-codec"}
    assert (worker.poll(), len(site.runs()), len(site.jobs())) == (None, 1, 11)
    records = site.client.hvals("jobctl:celery:parked")
    assert set(entries) < {record.partition(b"\n")[2] for record in records}
    assert sum(each["count"] for each in site.ask("status").json["counts"]) == 11

    site.client.client_kill_filter(_type="normal", skipme=True)
    site.python("plain.send_task('removed', task_id='later'); note.delay(key='reconnected')")
    site.await_runs("reconnected")
    assert parked(site)["later"] == ("quarantined", "no-handler")


@pytest.mark.slow
def test_a_job_is_dead_once_and_only_when_celery_gives_up(site):
    site.python(
        """
for name in ("early", "late"):
    for how in ("raise", "retry", "die", "hang", "reject", "ignore", "succeed"):
        key = f"{name}-{how}"
        app.send_task(name, [key, how], task_id=key, time_limit=1 if how == "hang" else None)
app.send_task("insistent", ["insistent", "die-once"])
app.send_task("early", ["expired", "raise"], expires=-1)
"""
    )
    site.start("--without-mingle")
    reasons = dict.fromkeys(["raise", "retry", "hang", "reject"], "exhausted") | {"die": "crashed"}
    dead = {f"{n}-{how}": ("dead", why) for n in ("early", "late") for how, why in reasons.items()}

    wait_for(lambda: len(site.runs("insistent")) == 2, what="a second delivery")
    await_parked(site, dead)
    wait_for(lambda: site.jobs().keys() == dead.keys(), what="the other jobs to end")

    assert [len(site.runs(key)) for key in ("early-retry", "late-die", "expired")] == [2, 1, 0]
    job = site.ask("show", "late-raise").json["job"]
    assert (job["error"], job["attempts"]) == ("KeyError: 'late-raise'", 1)
    assert "in end" in job["traceback"]
    for words, runs in (([], 3), (["--reset-attempts"], 5)):
        assert requeue(site, "--id", "early-retry", *words).json["requeued"] == 1
        await_parked(site, dead)
        assert len(site.runs("early-retry")) == runs


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_each_payload_is_upcast_once_from_the_version_that_it_was_written_in(site, pool):
    site.python(
        """
def old(key):
    return plain.signature("pay", kwargs={"key": key, "euros": 3}, immutable=True)
first = plain.signature("note", kwargs={"key": "first"})
(first | old("old-step") | old("old-last")).delay()
chord([first, first], old("old-body"), app=plain).delay()
(note.s(key="first") | pay.si(key="new-step", cents=300)).delay()
(note.s(key="result") | pay.s(cents=300)).delay()
pay.delay("positional", 300)
(first | plain.signature("note", kwargs={"title": "x"}, task_id="renamed-step")).delay()
old("own-retry").delay()
old("forwards").delay()
early = celery.Celery(broker=app.conf.broker_url, task_protocol=1)
# Some releases pass this header on to a retry that they do not compress, and so spoil it.
compression = None if celery.app.task.Context(compression="zlib").headers else "zlib"
early.send_task("pay", kwargs={"key": "old-protocol", "euros": 3}, compression=compression)
try:
    (note.s(key="never") | pay.si(key="x", cents="3")).delay()
except jobctl.Undecodable:
    record("refused")
(app.signature("early", ["nothing", "succeed"]) | pay.s(cents=1).set(task_id="bad-result")).delay()
"""
    )
    site.start("--without-mingle", "-P", pool)
    keys = ["old-step", "old-last", "old-body", "new-step", "positional", "forwards"]

    site.await_runs(*keys, "forwarded", "refused", "still-checked")
    wait_for(
        lambda: [len(site.runs(k)) for k in ("own-retry", "old-protocol", "result")] == [2] * 3
    )

    await_parked(
        site, dict.fromkeys(["bad-result", "renamed-step"], ("quarantined", "undecodable"))
    )
    assert [run["cents"] for key in keys for run in site.runs(key)] == [300] * len(keys)
    assert [run["cents"] for run in site.runs("own-retry")] == [300, 301]
    assert [run["cents"] for run in site.runs("old-protocol")] == [300, 300]
    assert not site.runs("never")

    def enqueued():
        rows = site.ask("status").json["traffic"]
        return {row["version"]: row["enqueued"] for row in rows if row["wire_name"] == "pay"}

    wait_for(lambda: enqueued() == {1: 3, 2: 4}, what="the steps that workers sent to be counted")


@pytest.mark.slow
def test_requeued_canvases_go_on_and_a_canary_is_followed_to_its_end(site):
    site.python(
        """
new = lambda key, **more: app.signature("new", kwargs={"key": key}, **more)
(new("link", compression="zlib") | note.s(key="after-link")).delay()
chord([new("member"), note.s(key="other")], note.s(key="body")).delay()
celery.Celery(broker=app.conf.broker_url, task_protocol=1).send_task("new", kwargs={"key": "one"})
(app.signature("slow", ["held"], task_id="canary") | pay.si(key="paid", cents=1)).delay()
"""
    )
    old = site.start("--without-mingle")
    wait_for(lambda: len(parked(site)) == 4, what="the new names to be parked")
    old.terminate()
    old.wait(60)
    site.write(
        f"{GUARDED}\n@task(name='new')\ndef new(key): return note(key=key)"
        "\n@task(name='slow')\ndef slow(key): hold(key)"
    )
    site.start()
    # Until the new worker has said which names it has, a requeue takes it for an old one.
    site.await_manifest()

    assert site.ask_with_app("requeue", "new", "--yes").json["requeued"] == 3
    site.await_runs("after-link", "body", "one")
    assert site.runs("body")[0]["args"] == [["member", "other"]]

    results = []
    words = ("requeue", "--canary", "1", "--force", "--yes", "--url", site.url)
    waiting = threading.Thread(target=lambda: results.append(installed(*words)))
    waiting.start()
    site.await_runs("held")
    wait_for(lambda: not site.client.exists("unacked"), what="the canary to be acknowledged")

    def drained(*words):
        question = ("drain-status", *words, "--ignore=schedules", "--quiet-for", "0")
        return site.ask(*question).json["drained"]

    assert (drained("slow"), drained("pay")) == (False, False)
    assert drained("pay", "--version", "1") is True
    waiting.join(2)
    assert not results
    Path("release").touch()
    waiting.join()
    assert results[0].code == 0
    assert not site.client.exists(FOLLOWED_KEY)


def test_a_second_delivery_is_parked_once_and_a_namesake_beside_it(redis_url, request):
    queue = CeleryHarness(redis_url)
    request.addfinalizer(queue.close)
    first, second = (queue.message("a", {"n": n}, task_id="same") for n in (1, 2))

    for message in (first, first, second, second):
        queue.park(message, NO_HANDLER.failure_record())

    assert installed("requeue", "--force", "--yes", "--url", redis_url).code == 0
    assert sorted(payload["n"] for _, payload in queue.work()) == [1, 2]


def test_a_job_that_another_worker_has_claimed_since_is_not_put_back(redis_url, request):
    queue = CeleryHarness(redis_url)
    request.addfinalizer(queue.close)
    queue.add(State.RUNNING, "a", [{}])
    [(tag, claimed_at)] = queue.client.zrange("unacked_index", 0, -1, withscores=True)

    queue.broker.put_back(PoppedMessage(b"default", b"stale", "a", tag=tag), claimed_at - 1)
    queue.broker.put_back(PoppedMessage(b"default", b"own", "a", tag=tag), claimed_at)

    assert queue.client.lrange("default", 0, -1) == [b"own"]
    assert not queue.client.exists("unacked", "unacked_index")


def test_a_newer_format_is_refused(redis_url, request):
    queue = CeleryHarness(redis_url)
    request.addfinalizer(queue.close)
    record = FailureRecord(State.DEAD, "exhausted", "").dump().replace(b'"format":1', b'"format":2')
    queue.client.hset("jobctl:celery:parked", "id", record + b"\n{}")

    result = installed("status", "--url", redis_url)

    assert (result.code, "Upgrade jobctl" in result.text) == (3, True)


def test_install_refuses_what_it_cannot_guard():
    app = celery.Celery(broker="filesystem://", set_as_current=False)
    install(app)
    install(app)

    with pytest.raises(UsageError, match="another registry"):
        install(app, jobctl.Registry())
    with pytest.raises(UsageError, match="takes a Celery app"):
        install("app")
    [step] = app.steps["consumer"]
    with pytest.raises(UsageError, match="needs a Redis broker"):
        step(None)
