"""What the adapter reads, with messages that Celery wrote and no worker."""

import base64
import bz2
import json
import pickle
import subprocess
import sys
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import celery
import kombu.pools
import pytest
from celery import chain, chord, group
from hypothesis import given
from hypothesis import strategies as st

from jobctl.model import Selection, State
from jobctl.systems.celery.glance import glance
from jobctl.systems.celery.messages import read_message
from tests.contract.shortcuts import counts, drain, emails, listed
from tests.harnesses.base import from_now
from tests.harnesses.celery import CeleryHarness
from tests.harnesses.dramatiq import GuardedDramatiq
from tests.harnesses.rq import RqHarness
from tests.support.command import jobctl
from tests.support.stores import opened


@pytest.fixture
def queue(redis_url, point_at):
    return point_at(CeleryHarness(redis_url))


@pytest.fixture
def producer(redis_url, monkeypatch):
    """Makes plain Celery apps."""
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    apps = []

    def make(**settings):
        apps.append(app := celery.Celery(broker=redis_url, set_as_current=False))
        app.conf.update(settings)
        return app

    yield make
    for app in apps:
        app.close()
    # Kombu's shared connections remember what they declared, and the next database is empty.
    kombu.pools.reset()


def shown(job_id):
    return jobctl("show", job_id, "--payload", "--json").json["job"]


def test_every_protocol_serializer_and_codec_gives_the_same_job(producer):
    values = {"at": datetime(2030, 1, 2, tzinfo=UTC), "day": date(2030, 1, 2), "big": 2**80}
    values |= {"price": Decimal("1.10"), "id": UUID(int=1), "blob": b"\xff"}
    for protocol in (1, 2):
        app = producer(task_protocol=protocol)
        for serializer in ("json", "pickle"):
            for codec in (None, "zlib", "bzip2", "lzma"):
                options = {"serializer": serializer, "compression": codec, "retries": 1}
                app.send_task("a", [1], {**values, "_v": 2}, countdown=600, **options)

    assert counts() == {("a", 2, "retrying"): 16}
    with opened(app.conf.broker_url) as store:
        bodies = [job.body for job in store.jobs(Selection(), details=True)]
    assert [(list(b.args), b.kwargs) for b in bodies] == [([1], {**values, "_v": 2})] * 16


def test_queues_are_found_under_any_transport_options(producer, queue):
    options = {"global_keyprefix": "shop:", "sep": ":", "priority_steps": list(range(10))}
    app = producer(broker_transport_options=options)
    for priority in (0, 5, 9):
        app.send_task("a", queue="eu:mail", priority=priority)
    app.send_task("a", exchange="", routing_key="x", queue="undeclared", declare=[], priority=1)
    queue.add(State.READY, "other", [{}])
    queue.client.hset("shop:my_unacked", "t", json.dumps([queue.message("a", {}), "", "default"]))

    result = jobctl("status")
    assert (result.code, "--namespace shop:" in result.text) == (2, True)
    jobs = listed("--namespace", "shop")
    assert Counter(job["queue"] for job in jobs) == {"eu:mail": 3, "undeclared": 1, "default": 1}
    assert counts("--namespace", "") == {("other", 1, "ready"): 1}
    Path("jobctl.toml").write_text('[celery]\nglobal_keyprefix = "shop:"')
    assert counts() == {("a", 1, "ready"): 4, ("a", 1, "running"): 1}


@pytest.mark.parametrize("line", ['priority_steps = "3"', "sep = 1", 'seperator = ":"'])
def test_a_wrong_setting_is_named(queue, line):
    Path("jobctl.toml").write_text(f"[celery]\n{line}")

    result = jobctl("status")

    assert (result.code, line.split()[0] in result.text) == (2, True)


def test_other_programs_keys_are_not_taken_for_celery_nor_the_reverse(redis_url, request):
    with kombu.Connection(redis_url) as connection, connection.SimpleQueue("events") as events:
        events.put({"kind": "click"})
    assert jobctl("status", "--url", redis_url).code == 3

    *_, queue = queues = [each(redis_url) for each in (RqHarness, GuardedDramatiq, CeleryHarness)]
    for each in queues:
        request.addfinalizer(each.close)
        for state in (State.READY, State.QUARANTINED):
            each.add(state, f"of-{each.system}", [{}])
    queue.client.delete("events")
    queue.client.lpush("recent-searches", '{"body": 1}')
    queue.client.zadd("tv:schedule", {"tv:news": 1})

    for system in ("rq", "dramatiq", "celery"):
        status = jobctl("status", "--json", "--url", redis_url, "--system", system).json
        assert [each["wire_name"] for each in status["counts"]] == [f"of-{system}"] * 2
        assert status["schedules"] == []


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_names_inside_other_jobs_are_blocked_and_stop_a_drain(producer, redis_url, serializer):
    app = producer(task_serializer=serializer, result_backend="cache+memory://")
    step = app.signature
    first = step("first").on_error(step("alarm"))
    last = step("last", immutable=True).on_error(step("inner-alarm"))
    chain(first, step("second"), group(step("left"), step("right")), last, app=app).delay()
    chord([step("member"), step("member")], step("total"), app=app).delay()
    app.send_task("caller", kwargs={"then": step("passed")}, link=step("linked"))

    found = counts()

    blocked = {name: count for (name, _, state), count in found.items() if state == "blocked"}
    names = ["alarm", "second", "left", "right", "last", "inner-alarm", "total", "passed", "linked"]
    assert blocked == dict.fromkeys(names, 1)
    assert found == Counter((job["wire_name"], job["version"], job["state"]) for job in listed())
    assert jobctl("drain-status", "total", "--ignore", "running").code == 1
    with opened(redis_url) as store:
        steps = {
            job.wire_name: job for job in store.jobs(Selection(), details=True) if job.host_state
        }
    assert [steps[name].body.result_at for name in ("second", "left", "last")] == [0, 0, None]
    assert steps["alarm"].body is None


def test_a_step_of_a_parked_job_is_judged_as_parked(queue):
    message = queue.message("first", {}, chain=[dict(queue.app.signature("removed"))])
    queue.store(message, State.DEAD, queue.client)
    Path("jobs.manifest").write_text("first => App.First\n")

    assert drain(queue, "removed").json["in_flight"] == 1
    result = jobctl("decode", "removed", "--json", "--registry", "jobs.manifest")
    assert (result.code, result.json["verdicts"]["no-handler"]) == (0, 1)


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("planted"),)


def test_bodies_that_cannot_be_opened_are_unchecked(queue):
    def store(body, codec=None, kind="application/json"):
        message = queue.message("sealed", {})
        message |= {"body": base64.b64encode(body).decode(), "content-type": kind}
        message["headers"]["compression"] = codec
        queue.store(message, State.READY, queue.client)

    store(bz2.compress(b" " * (65 << 20)), "application/x-bz2")
    store(b"?", "application/zstd")
    store(pickle.dumps(([Planted()], {}, {})), kind="application/x-python-serialize")
    store(b'[[{"__type__": "money", "__value__": 1}], {}, {}]')
    store(b"- {task: next, subtask_type: null}", kind="application/x-yaml")
    Path("handlers.py").write_text(
        "import jobctl, pydantic\nregistry = jobctl.Registry()\n"
        "@registry.payload('sealed')\nclass Sealed(pydantic.BaseModel): pass"
    )

    result = jobctl("decode", "--json", "--registry", "handlers:registry")

    assert +Counter(result.json["verdicts"]) == {"unchecked": 6}
    assert not Path("planted").exists()
    assert drain(queue, "next").json["drained"] is None


def test_no_job_is_missed_or_repeated_while_the_list_shifts(queue):
    waiting = queue.add(State.READY, "a", emails(1500))
    with opened(queue.url) as store:
        jobs = store.jobs(Selection(), details=True)
        seen = [next(jobs).id for _ in range(10)]
        queue.add(State.READY, "late", emails(700))
        for raw in queue.client.rpop("default", 900):
            queue.claim(json.loads(raw), queue.client)
        seen += [job.id for job in jobs]

    assert len(seen) == len(set(seen))
    assert set(waiting) <= set(seen)


def test_a_claim_past_the_visibility_timeout_is_stalled(queue):
    [running] = queue.add(State.RUNNING, "a", [{}])
    queue.add(State.SCHEDULED, "a", [{}])
    queue.client.zadd("unacked_index", dict.fromkeys(queue.client.hkeys("unacked"), 1e9))

    assert [job["id"] for job in listed() if job["stalled"]] == [running]
    assert "leaves out all of them" in drain(queue, "a", "--ignore", "running,scheduled").text


def test_an_export_of_many_jobs_in_flight_holds_each_message(queue):
    made = queue.add(State.READY, "a", emails(1200))

    lines = [json.loads(line) for line in jobctl("export").out.splitlines()]

    assert sorted(json.loads(e["record"]["message"])["headers"]["id"] for e in lines) == sorted(
        made
    )


def test_a_disabled_redbeat_entry_on_another_server_is_a_schedule(queue, producer):
    from redbeat import RedBeatSchedulerEntry

    elsewhere = f"{queue.url.rpartition('/')[0]}/2"
    app = producer(redbeat_redis_url=elsewhere, redbeat_key_prefix="cron", redbeat_redis_options={})
    nightly = celery.schedules.crontab(0, 3, app=app)
    RedBeatSchedulerEntry("nightly", "report", nightly, enabled=False, app=app).save()
    Path("jobctl.toml").write_text(f'[celery]\nredbeat_redis_url = "{elsewhere}"')

    [schedule] = jobctl("status", "--json").json["schedules"]

    assert (schedule["id"], schedule["wire_name"]) == ("nightly", "report")
    assert drain(queue, "report").code == 1


def test_least_privileges(queue, request):
    page = (Path(__file__).parents[2] / "docs/systems/celery.md").read_text()
    rules = [
        line.split("`")[1].split() for line in page.splitlines() if "`+" in line or "`~" in line
    ]
    read, ask, requeue, discard = rules
    request.addfinalizer(lambda: queue.client.acl_deluser("limited"))
    url = queue.url.replace("//", "//limited:secret@")
    first, second = queue.add(State.QUARANTINED, "a", emails(2))
    queue.add(State.SCHEDULED, "a", emails(1))
    queue.add_schedule("a", {})

    def grant(*more):
        queue.client.execute_command("ACL", "SETUSER", "limited", "reset", "on", ">secret", *more)

    def code(*words):
        return jobctl(*words, "--url", url).code

    grant(*read)
    assert [code(*words) for words in (["status"], ["list"], ["doctor"], ["export"])] == [0] * 4
    assert code("requeue", "--force", "--dry-run") == 0
    assert code("requeue", "--force", "--yes") == 3
    grant(*read, *ask)
    assert code("drain-status", "other", "--ask-workers") == 0
    grant(*read, *ask[:-1])
    assert code("drain-status", "other", "--ask-workers") == 3
    grant(*read, *requeue)
    assert code("requeue", "--id", first, "--force", "--yes") == 0
    grant(*read, *discard)
    assert code("discard", "--id", second, "--yes", "--archive", "saved") == 0
    assert code("restore", "saved") == 0


def test_neither_celery_nor_kombu_is_imported(queue):
    queue.add(State.QUARANTINED, "a", [{}])
    program = "import sys; sys.modules.update(celery=None, kombu=None); import jobctl.__main__"

    done = subprocess.run([sys.executable, "-c", program, "requeue", "--force", "--yes"])

    assert (done.returncode, len(queue.work())) == (0, 1)


def test_a_glance_never_disagrees_with_a_full_read(queue):
    words = st.sampled_from(["_v", "a", 'é"\\', "payload_version", "}", '"stamps": {}', "__type__"])
    values = st.sampled_from([0, 2, "2", True, None, 2**70 + 1, {"payload_version": 3}]) | words
    etas = st.sampled_from([None, from_now(hours=1), from_now(hours=-1)])
    mappings = st.dictionaries(words, values, max_size=2)
    glanced = []

    @given(words, mappings, mappings, etas, st.sampled_from([0, 1, 12]), st.booleans())
    def check(name, payload, headers, eta, retries, is_claimed):
        message = queue.message(name, payload, headers=headers, eta=eta, retries=retries)
        raw = json.dumps([message, "", "default"] if is_claimed else message).encode()
        full = read_message(raw, is_claimed=is_claimed)
        state = State.RUNNING if is_claimed else State.READY
        if eta and eta > from_now():
            state = State.RETRYING if retries else State.SCHEDULED
        for page in ([raw], [raw, raw[:-9]]):
            positions, kinds, others, *_ = seen = glance(page, from_now(), is_claimed=is_claimed)
            assert list(others) == list(range(bool(positions), len(page)))
            if positions:
                assert (positions, kinds[0]) == ({full.identity: 0}, (name, full.version, state))
                assert seen.contents[0][:2] == [full.body.args, full.body.kwargs]
                glanced.append(raw)

    check()
    assert glanced
