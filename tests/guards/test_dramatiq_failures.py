"""The guard's own failures reach no job, hide none from a drain, and cost few round trips."""

import dramatiq
import pytest
import redis
from dramatiq.brokers.redis import RedisBroker, _RedisConsumer
from dramatiq.middleware import MiddlewareError, Shutdown, SkipMessage, TimeLimitExceeded
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from jobctl.errors import UsageError
from jobctl.guards import recording_failures
from jobctl.guards.counters import Counters
from jobctl.guards.dramatiq import install
from jobctl.guards.heartbeat import Heartbeat
from jobctl.guards.redis_stats import GuardStats
from jobctl.systems.dramatiq import guard
from jobctl.systems.dramatiq.guard import delivery, heartbeat, revoked_messages
from jobctl.systems.dramatiq.guard.actor_lookup import Actors
from jobctl.systems.dramatiq.guard.private_names import private_names
from jobctl.systems.dramatiq.guard.queue_scripts import QueueScripts
from tests.contract.shortcuts import listed
from tests.guards.private_names import private_names_used_by
from tests.support.command import jobctl
from tests.support.dramatiq_app import message, parked, quick_retries, usual_middleware, working
from tests.support.round_trips import extra_round_trips
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow
HEARTBEATS = "dramatiq:__heartbeats__"
QUEUES = ("dramatiq:default.msgs", "dramatiq:default.DQ.msgs")


@pytest.fixture
def bare(redis_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", redis_url)
    return RedisBroker(url=redis_url, middleware=[], maintenance_chance=0)


@pytest.fixture
def runs():
    return []


@pytest.fixture(autouse=True)
def end_heartbeats(redis_url, monkeypatch):
    """A broken shutdown hook leaves a heartbeat running, which later tests would see."""
    started, start = [], Heartbeat.start
    monkeypatch.setattr(Heartbeat, "start", lambda self: started.append(self) or start(self))
    yield
    for each in started:
        each.leave()


@pytest.fixture
def new_broker(bare, redis_url, contracts, runs):
    def new(url=redis_url, *, is_guarded=True):
        def doomed():
            runs.append("doomed")
            raise KeyError

        broker = RedisBroker(url=url, middleware=usual_middleware(), maintenance_chance=0)
        if is_guarded:
            install(broker, contracts)
        dramatiq.actor(lambda to: runs.append(to), actor_name="mail", broker=broker)
        dramatiq.actor(lambda *_: runs.append("plain"), actor_name="plain", broker=broker)
        dramatiq.actor(doomed, broker=broker, max_retries=0)
        return broker

    return new


@pytest.fixture
def every_job_has_waited(monkeypatch):
    """The guard then checks each claim, as it does for a job that waited or ran for a second."""
    monkeypatch.setattr(revoked_messages, "_TRUSTED_FOR", -1)


def break_method(monkeypatch, owner, name, error=OSError):
    """Make a method raise, and return the list of its calls."""
    calls = []

    def broken(*args, **kwargs):
        calls.append(args)
        raise error

    monkeypatch.setattr(owner, name, broken)
    return calls


def send_unseen(bare, *messages, delay=None):
    """Enqueue so that only the worker's guard can tell of it afterwards."""
    for each in messages:
        bare.enqueue(each, delay=delay)
    bare.client.zrem(HEARTBEATS, bare.broker_id)


def drain(name):
    return jobctl("drain-status", name, "--exact")


def is_empty(bare):
    return not bare.client.exists(*QUEUES)


MIDDLEWARE = (
    delivery.Arrival,
    delivery.Admission,
    heartbeat.WorkerHeartbeat,
    revoked_messages.RevocationCheck,
)
HOOKS = [
    (kind, name)
    for kind in MIDDLEWARE
    for name in vars(kind)
    if name.startswith(("before_", "after_"))
]
STEPS = [
    (revoked_messages.RevocationCheck, "note_fetch"),
    (revoked_messages.RevocationCheck, "_source_of"),
    (Actors, "signature"),
    (delivery, "version_in"),
    (Counters, "dequeued"),
    (Counters, "enqueued"),
]
STORE_CALLS = [
    (GuardStats, "_add"),
    (GuardStats, "is_nearly_full"),
    *((heartbeat._HeartbeatStore, name) for name in ("post", "withdraw")),
    *((QueueScripts, name) for name in ("is_taken", "enqueue_unless_taken", "park", "sweep")),
]


def name_of(value):
    return getattr(value, "__name__", value).rpartition(".")[2]


@pytest.mark.usefixtures("every_job_has_waited")
@pytest.mark.parametrize(("owner", "name"), [*HOOKS, *STEPS, *STORE_CALLS], ids=name_of)
def test_whatever_breaks_each_job_runs_once_and_no_drain_says_yes(
    owner, name, bare, new_broker, runs, monkeypatch
):
    calls = break_method(monkeypatch, owner, name)
    send_unseen(bare, message("plain", options={"on_success": "plain"}), message("doomed"))
    send_unseen(bare, message("plain"), delay=1)

    with working(new_broker()):
        wait_for(lambda: len(runs) >= 4 and is_empty(bare))
        wait_for(lambda: drain("plain").code in (1, 3), seconds=5, what="a drain that says no")

    assert calls
    assert sorted(runs) == ["doomed", "plain", "plain", "plain"]
    assert [job["wire_name"] for job in listed()] == ["doomed"]
    assert drain("plain").code in (1, 3)


def refuse_counts(bare):
    bare.client.rename("dramatiq:jobctl:guard", "aside")
    bare.client.rpush("dramatiq:jobctl:guard", "no hash")


def test_a_count_that_redis_refuses_is_a_doubt_until_it_is_written(bare, new_broker, runs):
    broker = new_broker()
    with working(broker):
        wait_for(lambda: bare.client.exists(HEARTBEATS))
        assert drain("plain").code == 0
        refuse_counts(bare)
        send_unseen(bare, message("plain"))
        wait_for(lambda: runs and is_empty(bare))
        assert b"its counts of jobs" in bare.client.hget(
            "dramatiq:jobctl:workers", broker.broker_id
        )

        bare.client.rename("aside", "dramatiq:jobctl:guard")
        wait_for(lambda: drain("other").code == 0)
        assert drain("plain").code == 1


def test_a_worker_that_exits_with_unwritten_counts_leaves_a_doubt(
    bare, new_broker, runs, monkeypatch
):
    monkeypatch.setattr(Counters, "_flush_soon", lambda self: None)
    with working(new_broker()):
        send_unseen(bare, message("plain").copy(message_timestamp=1))
        wait_for(lambda: runs and is_empty(bare))
        refuse_counts(bare)
        send_unseen(bare, message("plain"))
        wait_for(lambda: len(runs) == 2 and is_empty(bare))
        assert not recording_failures.current()

    bare.client.rename("aside", "dramatiq:jobctl:guard")
    result = drain("plain")
    assert (result.code, "failed to record its counts" in result.text) == (3, True)


def test_a_job_that_middleware_skips_is_counted(bare, new_broker):
    class Skip(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            raise SkipMessage

    broker = new_broker()
    broker.add_middleware(Skip())
    send_unseen(bare, message("plain"))

    with working(broker):
        wait_for(lambda: is_empty(bare))
        assert drain("plain").code == 1


@pytest.mark.parametrize("made_at", [10**400, -(10**400)], ids=["huge", "tiny"])
def test_a_job_that_cannot_be_counted_is_still_upcast(bare, new_broker, runs, made_at):
    bare.enqueue(message("mail", address="old").copy(message_timestamp=made_at))

    with working(new_broker()):
        assert wait_for(lambda: runs) == ["old"]


def test_a_job_that_cannot_be_checked_waits_if_it_has_a_contract(
    bare, new_broker, runs, monkeypatch
):
    with working(new_broker()):
        with monkeypatch.context() as patch:
            break_method(patch, Actors, "signature")
            bare.enqueue(message("mail", address="later"))
            wait_for(lambda: listed("--state", "scheduled"))
        wait_for(lambda: is_empty(bare))

    assert (runs, listed()) == (["later"], [])


@pytest.mark.usefixtures("every_job_has_waited")
@pytest.mark.parametrize("interrupt", [TimeLimitExceeded, Shutdown])
@pytest.mark.parametrize(("owner", "name"), [(QueueScripts, "is_taken"), (Counters, "enqueued")])
def test_an_interrupt_in_the_guard_does_not_fail_a_job_that_has_returned(
    owner, name, interrupt, bare, new_broker, runs, monkeypatch
):
    def finish():
        runs.append(break_method(monkeypatch, owner, name, interrupt))

    broker = new_broker()
    dramatiq.actor(finish, broker=broker, max_retries=0)
    step = message("gone").copy(queue_name="unread").asdict()
    bare.enqueue(message("finish", options={"group_completion_uuid": "a", "pipe_target": step}))

    with working(broker):
        wait_for(lambda: is_empty(bare))

    [calls] = runs
    assert len(calls) == 1
    assert [(job["wire_name"], job["state"]) for job in listed()] == [("gone", "ready")]


@pytest.mark.usefixtures("every_job_has_waited")
def test_a_job_whose_result_and_first_acknowledgement_are_lost_is_over(
    bare, new_broker, runs, monkeypatch
):
    monkeypatch.setattr("dramatiq.worker.POST_PROCESS_MESSAGE_RETRY_DELAY_SECS", 0)
    broker, failures = new_broker(), [redis.ConnectionError()]
    broker.add_middleware(Results(backend=RedisBackend(client=bare.client), store_results=True))
    results = break_method(monkeypatch, RedisBackend, "store_result", redis.ConnectionError)
    acknowledge = broker.do_ack

    def do_ack(*words):
        if failures:
            raise failures.pop()
        acknowledge(*words)

    broker.do_ack = do_ack
    bare.enqueue(message("plain"))

    with working(broker):
        wait_for(lambda: is_empty(bare))

    assert (runs, len(results), failures, listed()) == (["plain"], 1, [], [])


@pytest.mark.usefixtures("every_job_has_waited")
@pytest.mark.parametrize("options", [quick_retries(1), {"max_retries": 0, "on_failure": "plain"}])
def test_a_job_that_fails_after_it_was_taken_sends_and_stores_nothing(
    bare, new_broker, runs, options
):
    def taken():
        [claims] = bare.client.keys("dramatiq:__acks__.*")
        bare.client.delete(claims)
        runs.append("taken")
        raise KeyError

    broker = new_broker()
    broker.add_middleware(Results(backend=RedisBackend(client=bare.client), store_results=True))
    dramatiq.actor(taken, broker=broker, max_retries=0)
    bare.enqueue(message("taken", options=options))

    with working(broker) as worker:
        wait_for(lambda: runs)
        worker.join()

    assert (runs, sum(map(bare.client.hlen, QUEUES))) == (["taken"], 1)
    assert bare.client.keys("[0-9a-f]" * 32) == bare.client.keys("*.XQ") == []


def test_a_refused_job_is_kept_when_putting_it_off_breaks(bare, new_broker, runs, monkeypatch):
    bare.enqueue(message("mail", options={"payload_version": 3}, to="a"))
    calls = break_method(monkeypatch, QueueScripts, "put_off")

    with working(new_broker()):
        wait_for(lambda: calls)

    assert (runs, [job["state"] for job in listed()]) == ([], ["ready"])


def test_every_private_name_is_listed_and_checked_at_install(bare, monkeypatch):
    names = {name for each in private_names(bare) for name in each.names}
    assert private_names_used_by(guard) <= names

    monkeypatch.setattr(_RedisConsumer, "__init__", lambda self, *_: None)
    monkeypatch.setattr(RedisBroker, "enqueue", lambda self, message, delay: message)
    with pytest.raises(UsageError, match=r"lacks .*message_cache.*redis_message_id"):
        install(bare)


@pytest.mark.parametrize("has_private_names", [True, False])
def test_on_a_newer_major_release_only_a_producer_goes_on(
    has_private_names, new_broker, monkeypatch, caplog
):
    monkeypatch.setattr(dramatiq, "__version__", "3.0.0")
    if not has_private_names:
        monkeypatch.delattr("dramatiq.common.dq_name")
    broker = new_broker()

    broker.get_actor("mail").send(to="a")
    worker = dramatiq.Worker(broker)
    with pytest.raises(MiddlewareError, match=r"this is Dramatiq 3\.0\.0"):
        worker.start()

    assert [each.levelname for each in caplog.records if "3.0.0" in each.message] == ["ERROR"]
    assert [(job["state"], job["version"]) for job in listed()] == [("ready", 2)]
    assert worker.consumers == {}


def test_a_newer_minor_release_runs_and_is_called_untested(bare, new_broker, monkeypatch):
    monkeypatch.setattr(dramatiq, "__version__", "2.99.0")
    bare.enqueue(message("gone"))

    with working(new_broker()):
        parked(1)
        [record] = bare.client.hvals("dramatiq:jobctl:workers")

    assert b'"library":["Dramatiq","2.99.0"]' in record


NEXT = message("unread").copy(queue_name="unread").asdict()
KINDS_OF_JOB = {
    "returns": (message("plain"), None),
    "delayed": (message("plain"), 1),
    "has a next step": (message("plain", options={"pipe_target": NEXT}), None),
    "dies": (message("doomed"), None),
    "dies and has a callback": (message("doomed", options={"on_failure": "unread"}), None),
    "has no actor": (message("gone"), None),
}


def worker_for(kind, bare, new_broker, *, is_guarded):
    """Return the `work` of `round_trips`."""

    def work(url, jobs):
        sent, delay = KINDS_OF_JOB[kind]
        for number in range(jobs):
            bare.enqueue(sent.copy(message_id=str(number)), delay=delay)
        broker = new_broker(url, is_guarded=is_guarded)
        dramatiq.actor(print, actor_name="unread", queue_name="unread", broker=broker)
        worker = dramatiq.Worker(broker, queues={"default"}, worker_threads=1, worker_timeout=50)
        worker.start()
        try:
            wait_for(lambda: is_empty(bare))
        finally:
            worker.stop()

    return work


@pytest.mark.parametrize(
    ("kind", "has_waited", "extra"),
    [
        ("returns", False, 0),
        ("returns", True, 1),
        ("delayed", False, 0),
        ("delayed", True, 1),
        ("has a next step", False, 0),
        ("has a next step", True, 1),
        ("dies", False, 1),
        ("dies", True, 2),
        ("dies and has a callback", True, 2),
        ("has no actor", True, 1),
    ],
)
def test_a_job_costs_at_most_two_more_round_trips(
    kind, has_waited, extra, bare, new_broker, redis_url, monkeypatch
):
    monkeypatch.setattr(revoked_messages, "_TRUSTED_FOR", -1 if has_waited else float("inf"))
    monkeypatch.setattr("dramatiq.worker.QUEUE_PREFETCH", 1000)
    # How often an idle consumer polls goes by the clock. So fetches are left out on both sides.
    monkeypatch.setattr(RedisBroker, "do_fetch", property(fetch_directly(bare)), raising=False)
    workers = (worker_for(kind, bare, new_broker, is_guarded=each) for each in (False, True))

    assert extra_round_trips(redis_url, *workers, jobs=60) == extra


def fetch_directly(bare):
    """Return a broker's `do_fetch` that goes past the link which counts."""

    def do_fetch(broker):
        direct = RedisBroker(client=bare.client, middleware=[], maintenance_chance=0)
        direct.broker_id = broker.broker_id
        return direct._dispatch("fetch")

    return do_fetch
