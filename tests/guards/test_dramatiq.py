import time
import uuid

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AsyncIO, CurrentMessage, Middleware
from dramatiq.results import ResultFailure, ResultMissing, Results
from dramatiq.results.backends import RedisBackend

import jobctl as library
from jobctl.errors import UsageError
from jobctl.guards import admission
from jobctl.guards.dramatiq import install
from jobctl.systems.dramatiq.app_registry import read
from jobctl.systems.dramatiq.guard import queue_scripts, worker
from jobctl.systems.dramatiq.keys import KEPT
from tests.contract.shortcuts import listed
from tests.support.command import jobctl
from tests.support.dramatiq_app import message, parked, quick_retries, usual_middleware, working
from tests.support.servers import Redis, wait_for

pytestmark = pytest.mark.slow
RECORDS, SIZES = "dramatiq:jobctl:parked:default", "dramatiq:jobctl:sizes:default"


@pytest.fixture
def bare(redis_url, monkeypatch):
    """A producer or worker with no guard, which sweeps away every dead letter that it can."""
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    return RedisBroker(url=redis_url, middleware=[], dead_message_ttl=0, maintenance_chance=10**6)


@pytest.fixture
def runs():
    return []


@pytest.fixture
def broker(bare, redis_url, contracts, runs):
    broker = RedisBroker(url=redis_url, middleware=usual_middleware())
    install(broker, contracts)
    dramatiq.actor(lambda to: runs.append(to), actor_name="mail", broker=broker)
    return broker


def test_corrupt_messages_are_parked_whole_and_strand_no_healthy_one(bare, broker, runs):
    sound = message("mail", options={"redis_message_id": "x"}).encode()
    corrupt = {
        "cut": sound[:30],
        "binary": b"\xff\x00",
        "list": b"[42]",
        "options": sound.replace(b'{"redis_message_id":"x"}', b"7"),
        "id": sound.replace(b'"message_id":', b'"message_id":[],"message_id":[')[:-1] + b"]}",
        "unhashable": message("mail").copy(message_id=[]).encode(),
    }
    for number, (redis_id, raw) in enumerate(corrupt.items()):
        bare.do_enqueue("default", redis_id, raw)
        broker.get_actor("mail").send(to=str(number))
    bare.do_enqueue("default.DQ", "delayed", b"{")

    with working(broker):
        jobs = parked(7)
        wait_for(lambda: len(runs) == 6)

    assert {(job["state"], job["reason"]) for job in jobs.values()} == {
        ("quarantined", "undecodable")
    }
    stored = bare.client.hgetall("dramatiq:default.XQ.msgs")
    assert stored == {key.encode(): raw for key, raw in {**corrupt, "delayed": b"{"}.items()}
    assert len(listed()) == 7


def test_each_parking_has_its_cause_and_only_a_quarantine_outlives_the_sweep(
    bare, broker, monkeypatch
):
    def fail():
        raise KeyError("last")

    dramatiq.actor(fail, actor_name="once", broker=broker, max_retries=0)
    dramatiq.actor(fail, actor_name="throws", broker=broker, throws=KeyError)
    sent = {
        ("quarantined", "no-handler", 0): message("gone"),
        ("quarantined", "undecodable", 0): message("once", renamed=1),
        ("dead", "exhausted", 1): message("throws"),
        ("dead", "exhausted", 3): message("once", options=quick_retries(2)),
        ("dead", "expired", 0): message("once", options={"max_age": 1}).copy(message_timestamp=1),
    }
    for each in sent.values():
        bare.enqueue(each)
    monkeypatch.setattr(worker, "_SWEEP_EVERY", 0)

    with working(broker):
        jobs = parked(len(sent))

    for expected, each in sent.items():
        job = jobs[each.message_id]
        assert (job["state"], job["reason"], job["attempts"]) == expected
        assert (job["expires_at"] is None) == (job["state"] == "quarantined")
    shown = jobctl("show", sent["dead", "exhausted", 1].message_id, "--json").json
    assert "KeyError: 'last'" in shown["job"]["error"]
    assert "in fail" in str(shown)

    bare.do_fetch("default", 1)
    with working(broker):
        wait_for(lambda: not bare.client.exists(SIZES))
    assert {job["state"] for job in parked(2).values()} == {"quarantined"}
    assert bare.client.hlen(RECORDS) == 2


def test_a_dead_job_that_an_earlier_guard_parked_stays(bare, broker, runs):
    old = message("mail", options={"redis_message_id": "old"}, to="a")
    bare.client.hset("dramatiq:default.XQ.msgs", "old", old.encode())
    bare.client.zadd("dramatiq:default.XQ", {"old": KEPT + 1700000000000})
    bare.client.hset(
        RECORDS,
        "old",
        '{"format":1,"state":"dead","reason":"exhausted","error":"KeyError: 1",'
        '"traceback":null,"at":1700000000000,"native":{}}',
    )
    bare.enqueue(message("mail", address="b"))

    with working(broker):
        wait_for(lambda: runs)

    [job] = parked(1).values()
    assert (job["state"], job["reason"], job["expires_at"]) == ("dead", "exhausted", None)


def dropped(client):
    return {
        field.partition(b":")[2].decode(): int(value.partition(b":")[0])
        for field, value in client.hgetall("dramatiq:jobctl:dropped").items()
    }


def test_requeue_discard_and_restore_keep_the_sizes_right(bare, broker, redis_url, monkeypatch):
    def fail():
        raise KeyError("last")

    def assert_counted(number):
        records = bare.client.hgetall(RECORDS)
        sizes = {key: len(each) for key, each in records.items() if b'"state":"dead"' in each}
        assert len(sizes) == number
        expected = sizes | {b"total": sum(sizes.values())} if sizes else {}
        assert {key: int(each) for key, each in bare.client.hgetall(SIZES).items()} == expected

    doomed = dramatiq.actor(fail, broker=broker, max_retries=0)
    first, second, _ = (doomed.send().message_id for _ in range(3))
    broker.enqueue(message("gone"))
    with working(broker):
        parked(4)
    user = uuid.uuid4().hex
    rules = "~dramatiq:* +@read -keys -memory +select +eval +hset +hdel +zrem +rpush +zadd"
    bare.client.execute_command(f"ACL SETUSER {user} on >secret {rules}")
    url = ("--url", redis_url.replace("//", f"//{user}:secret@"))

    for words, left in (
        (("requeue", "--id", first, "--force", "--yes"), 2),
        (("discard", "--id", second, "--yes", "--archive", "one.jsonl"), 1),
        (("discard", "--state", "dead,quarantined", "--yes", "--archive", "rest.jsonl"), 0),
        (("restore", "one.jsonl"), 1),
        (("restore", "rest.jsonl"), 2),
    ):
        assert jobctl(*words, *url).code == 0
        assert_counted(left)

    bare.do_fetch("default", 1)  # takes the requeued job, and sweeps away the dead letters
    monkeypatch.setattr(worker, "_SWEEP_EVERY", 0)
    with working(broker):
        wait_for(lambda: not bare.client.exists(SIZES))
    assert [job["state"] for job in parked(1).values()] == ["quarantined"]
    assert bare.client.hlen(RECORDS) == 1


def test_records_of_dead_jobs_stay_within_their_size_and_a_discard_makes_room(
    bare, broker, monkeypatch
):
    def fail():
        raise KeyError("x" * 10_000)

    monkeypatch.setattr(queue_scripts, "DEAD_RECORD_BYTES", 50_000)
    monkeypatch.setattr(worker, "_SWEEP_EVERY", 0)
    doomed = dramatiq.actor(fail, broker=broker, max_retries=0)

    with working(broker):
        for _ in range(5):
            doomed.send()
        parked(5)
        broker.enqueue(message("gone"))
        states = sorted(job["state"] for job in parked(6).values())
        assert states == ["dead"] * 2 + ["failed"] * 3 + ["quarantined"]
        wait_for(lambda: dropped(bare.client) == {"fail": 3})

        assert jobctl("discard", "--state", "dead", "--yes").code == 0
        wait_for(lambda: not bare.client.exists(SIZES))
        last = doomed.send()
        assert parked(5)[last.message_id]["state"] == "dead"


def test_on_a_nearly_full_redis_jobs_become_plain_dead_letters_and_are_counted(
    contracts, runs, monkeypatch
):
    with Redis() as server:
        monkeypatch.setenv("JOBCTL_URL", server.url())
        broker = RedisBroker(url=server.url(), middleware=usual_middleware())
        install(broker, contracts)
        client, backend = broker.client, RedisBackend(client=broker.client)
        broker.add_middleware(Results(backend=backend, store_results=True))
        mail = dramatiq.actor(lambda to: runs.append(to), actor_name="mail", broker=broker)
        doomed = dramatiq.actor(lambda: 1 / 0, actor_name="doomed", broker=broker, max_retries=0)
        with working(broker):
            earlier = broker.enqueue(message("gone"))
            parked(1)
            client.set("ballast", bytes(40 << 20))
            client.config_set("maxmemory", int(client.info("memory")["used_memory"] * 1.07))
            broker.enqueue(message("gone"))
            unfit = mail.send_with_options(payload_version=1)
            doomed.send()
            mail.send(to="healthy")
            jobs = parked(4)
            wait_for(lambda: runs and dropped(client) == {"gone": 1, "mail": 1, "doomed": 1})

        assert jobs.pop(earlier.message_id)["state"] == "quarantined"
        assert {(job["state"], bool(job["expires_at"])) for job in jobs.values()} == {
            ("failed", True)
        }
        assert (runs, client.hlen(RECORDS)) == (["healthy"], 1)
        with pytest.raises(ResultFailure):
            backend.get_result(unfit)


def test_a_dead_job_whose_cause_cannot_be_written_is_not_run_again(bare, broker, runs):
    bare.client.set(RECORDS, "no hash")
    dramatiq.actor(
        lambda: runs.append(1) or 1 / 0, actor_name="doomed", broker=broker, max_retries=0
    ).send()

    with working(broker):
        wait_for(lambda: dropped(bare.client))

    assert (runs, [job["state"] for job in listed()]) == ([1], ["failed"])


def test_an_alias_runs_its_main_name_and_a_retry_keeps_what_was_stored(bare, broker, runs):
    def mail(to):
        runs.append(to)
        raise KeyError

    del broker.actors["mail"]
    dramatiq.actor(mail, broker=broker, **quick_retries(1))
    bare.enqueue(message("handlers.mail", address="old"))

    with working(broker):
        [job] = parked(1).values()

    assert runs == ["old", "old"]
    assert (job["wire_name"], job["version"], job["state"]) == ("handlers.mail", 1, "dead")


def test_an_alias_with_an_actor_of_its_own_runs_that(bare, broker, runs):
    dramatiq.actor(
        lambda to: runs.append(("own", to)), actor_name="handlers.mail", broker=broker
    ).send(to="a")

    with working(broker):
        assert wait_for(lambda: runs) == [("own", "a")]


def test_a_verdict_knows_that_middleware_may_supply_an_argument(broker):
    class Inject(Middleware):
        def before_process_message(self, broker, message):
            message.kwargs["session"] = "injected"

    def signature():
        return read(broker).handlers[0].signature

    assert signature().is_certain
    broker.add_middleware(Inject())
    assert signature().intermediary == "the middleware Inject"
    library.passes_arguments(Inject.before_process_message)
    assert signature().is_certain


def test_an_earlier_record_does_not_explain_a_later_parking(bare, broker):
    sent = bare.enqueue(message("gone"))
    with working(broker):
        parked(1)
    redis_id, client = sent.options["redis_message_id"], bare.client

    # Another tool retries it, and a worker with no guard parks it again.
    client.zrem("dramatiq:default.XQ", redis_id)
    bare.do_enqueue("default", redis_id, sent.encode())
    bare.do_fetch("default", 1)
    bare.do_nack("default", redis_id)

    assert client.hexists("dramatiq:jobctl:parked:default", redis_id)
    assert [(job["state"], job["reason"]) for job in listed()] == [("failed", None)]


def test_a_future_version_waits_without_a_result_and_is_then_quarantined(bare, broker, monkeypatch):
    backend = RedisBackend(client=bare.client)
    broker.add_middleware(Results(backend=backend, store_results=True))
    sent = bare.enqueue(message("mail", options={"payload_version": 3}, to="a"))

    with working(broker):
        wait_for(lambda: listed("--state", "scheduled"))
        monkeypatch.setattr(admission, "PATIENCE", 0)
        [job] = parked(1).values()

    assert (job["reason"], job["version"], job["attempts"]) == ("future-version", 3, 0)
    with pytest.raises(ResultMissing):
        backend.get_result(sent)


def test_a_step_keeps_the_version_of_the_release_that_made_it(bare, broker, runs):
    first = dramatiq.actor(lambda: "result", actor_name="first", broker=broker)
    old_step = message("mail", options={"pipe_ignore": True}, address="old")
    bare.enqueue(message("first", options={"pipe_target": old_step.asdict()}))
    dramatiq.pipeline([first.message(), broker.get_actor("mail").message()], broker=broker).run()
    assert sorted(job["version"] for job in listed("mail")) == [1, 2]
    with pytest.raises(library.Undecodable):
        dramatiq.pipeline([first.message(), old_step], broker=broker).run()

    with working(broker):
        wait_for(lambda: len(runs) == 2)

    assert sorted(runs) == ["old", "result"]


def test_middleware_added_later_may_supply_an_argument(broker, runs):
    class Inject(Middleware):
        def before_process_message(self, broker, message):
            message.kwargs["session"] = "injected"

    broker.add_middleware(Inject())
    dramatiq.actor(lambda session: runs.append(session), actor_name="needs", broker=broker).send()

    with working(broker):
        assert wait_for(lambda: runs) == ["injected"]


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_changed_copy_of_an_old_message_has_the_current_version(bare, broker, runs, kind):
    broker.add_middleware(CurrentMessage())
    broker.add_middleware(AsyncIO())

    def mail(to):
        runs.append(to)
        own = CurrentMessage.get_current_message()
        if to == "old":
            broker.enqueue(own.copy(kwargs={"to": "copy"}))
            actor.send_with_options(kwargs={"to": "options"}, **own.options)
        if to == "old" and runs.count("old") == 1:
            broker.enqueue(own.copy())

    async def mail_async(to):
        mail(to)

    del broker.actors["mail"]
    actor = dramatiq.actor(
        mail if kind == "plain" else mail_async, actor_name="mail", broker=broker
    )
    bare.enqueue(message("mail", address="old"))

    with working(broker):
        wait_for(lambda: len(runs) == 6 or listed("--state", "quarantined"))

    assert sorted(runs) == sorted(["old", "copy", "options"] * 2)


def test_a_job_that_middleware_sends_is_stamped(broker, runs):
    class Notify(Middleware):
        def after_process_message(self, broker, message, **outcome):
            if message.actor_name == "first":
                broker.get_actor("mail").send(to="told")
                broker.get_actor("mail").send(to=7)

    broker.add_middleware(Notify())
    dramatiq.actor(lambda: None, actor_name="first", broker=broker).send()

    with working(broker):
        [job] = parked(1).values()
        assert wait_for(lambda: runs) == ["told"]
    assert (job["reason"], job["version"]) == ("undecodable", 2)


def test_an_applications_own_tests_need_no_redis(contracts, runs):
    broker = StubBroker(usual_middleware())
    install(broker, contracts)
    mail = dramatiq.actor(lambda to: runs.append(to), actor_name="mail", broker=broker)
    with pytest.raises(library.Undecodable):
        mail.send(to=1)
    mail.send_with_options(kwargs={"address": "old"}, payload_version=1, delay=1)
    mail.send_with_options(kwargs={}, payload_version=3)

    with working(broker):
        wait_for(lambda: runs and broker.dead_letters)

    assert (runs, len(broker.dead_letters)) == (["old"], 1)


def test_a_job_that_cannot_be_parked_is_back_in_line_after_a_stop(bare, broker, caplog):
    bare.client.set("dramatiq:jobctl:parked:default", "no hash")
    bare.enqueue(message("gone"))

    with working(broker):
        wait_for(lambda: "stays claimed" in caplog.text)

    assert [job["state"] for job in listed()] == ["ready"]


def test_a_producer_without_a_guard_still_breaks_the_quiet_period(bare, broker, runs):
    bare.enqueue(message("mail", address="a").copy(message_timestamp=int(time.time() * 1000)))

    with working(broker):
        wait_for(lambda: runs and not listed())

    question = ("drain-status", "mail", "--ignore=unseen", "--version")
    assert [jobctl(*question, version).code for version in "12"] == [1, 0]


def test_a_newer_format_is_refused(bare, broker):
    broker.get_actor("mail").send(to="a")
    bare.client.hset("dramatiq:jobctl:guard", "format", 2)
    broker.get_actor("mail").send(to="a")

    for command in ("status", "list"):
        result = jobctl(command)
        assert (result.code, "Upgrade jobctl" in result.text) == (3, True)


def test_install_is_loud_about_what_it_cannot_guard(bare, broker, monkeypatch):
    with pytest.raises(UsageError, match="needs a RedisBroker"):
        install(dramatiq.Broker(middleware=[]))
    with pytest.raises(UsageError, match="already installed"):
        install(broker)
    with monkeypatch.context() as old, pytest.raises(UsageError, match=r"Dramatiq 1\.17 and later"):
        old.setattr(dramatiq, "__version__", "1.16.0")
        install(bare)
    monkeypatch.setattr(
        dramatiq.MessageProxy, "__init__", lambda self, m: vars(self).update(_message=m)
    )
    with pytest.raises(UsageError, match="lacks _exception"):
        install(bare)
