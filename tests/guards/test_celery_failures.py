"""The guard when its own hooks and calls fail, or are interrupted."""

from contextlib import closing
from pathlib import Path

import celery
import pytest

from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.systems.celery.dead_letters import PARKED_KEY
from jobctl.systems.celery.inflight_records import HELD_KEY
from tests.support.celery_app import CeleryApp
from tests.support.servers import Redis, wait_for

pytestmark = pytest.mark.slow

QUIET = ("--without-mingle", "--without-gossip", "--without-heartbeat")
GUARDED = """
import jobctl.guards.celery, redis

jobctl.guards.celery.install(app)
"""


@pytest.fixture
def site(redis_url):
    with closing(CeleryApp(redis_url, GUARDED)) as site:
        yield site


def send(site, name, key, **options):
    """Enqueue as a producer without the guard does."""
    with celery.Celery(broker=site.url, set_as_current=False) as app:
        app.send_task(name, [key], task_id=key, **options)


def log():
    return Path("workers.log").read_text()


def drained(site, name, *, quiet_for="0"):
    words = (f"--quiet-for={quiet_for}", "--ignore=schedules", "--exact")
    return site.ask("drain-status", name, *words).json["drained"]


def held(site):
    return site.client.keys(f"{HELD_KEY}*")


def await_consuming(site):
    wait_for(lambda: site.client.exists(WORKERS_KEY), what="the worker's record")
    wait_for(lambda: site.client.info("clients")["blocked_clients"], what="its first pop")


# While the file `broken` exists, each call that it names fails: a function of the guard, or a Redis
# command on the guard's connection that has the given word.
BREAKABLE = """
import pkgutil
from jobctl.guards.redis_client import GuardClient

def fail_if_named(words, error):
    broken = pathlib.Path("broken")
    if broken.exists() and (name := broken.read_text()) in words:
        record(f"broke {{name}}")
        raise error

def make_breakable(path):
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    native = getattr(owner, name)

    def breakable(*args, **kwargs):
        fail_if_named([path], RuntimeError("broken"))
        return native(*args, **kwargs)

    setattr(owner, name, breakable)

for path in {hooks!r}:
    make_breakable(path)

def new_pool(client):
    class Breakable(client._connection_class):
        def send_packed_command(self, command, *args, **kwargs):
            text = b"".join(command).decode(errors="replace")
            fail_if_named(text, redis.ConnectionError("reset"))
            super().send_packed_command(command, *args, **kwargs)

    return redis.ConnectionPool(connection_class=Breakable, **client._settings)

GuardClient._new_pool = new_pool

def until_released(key):
    record(key)
    while not pathlib.Path(f"release {{key}}").exists():
        time.sleep(0.02)

task(name="early")(until_released)
task(name="late", acks_late=True)(until_released)
"""
GUARD = "jobctl.systems.celery.guard"
HOOKS = [
    f"{GUARD}.delivery.Receiver._claim",
    f"{GUARD}.delivery._describe_job",
    f"{GUARD}.inflight_tracker.InflightTracker.claim",
    f"{GUARD}.inflight_tracker.InflightTracker._send",
    f"{GUARD}.inflight_tracker.InflightTracker.start",
    f"{GUARD}.inflight_tracker.InflightTracker.run",
    f"{GUARD}.inflight_tracker.InflightTracker.acknowledge",
    f"{GUARD}.broker_commands.BrokerCommands.run_began",
]
HOOKS_WITH_NO_RECOVERY = [
    f"{GUARD}.inflight_tracker.InflightTracker.release_later",
    f"{GUARD}.dead_letters.DeadLetters.finish",
    "jobctl.guards.counters.Counters.dequeued",
    f"{GUARD}.inflight_tracker.InflightTracker._add",
]
# A word of each script that the guard sends for a job that succeeds, and of them all.
STORE_CALLS = {
    "claim": "was_withdrawn",
    "start": "SISMEMBER",
    "run began": "'INCR'",
    "release": "unpack(ARGV)",
    "run ended": "field_of",
    "acknowledgement": "ZREM",
    "count": "HINCRBY",
    "beat": "SRANDMEMBER",
    "all": "EVAL",
}


def run_while_broken(site, broken):
    """Run a job of each kind, and check that no drain says yes over one."""
    Path("next").write_text(broken)
    Path("next").rename("broken")
    kinds = [("early", None), ("late", None), ("early", 0.1)]
    for number, (name, countdown) in enumerate(kinds):
        key = f"job-{len(site.runs())}-{number}"
        send(site, name, key, countdown=countdown)
        if countdown and broken == STORE_CALLS["start"]:  # it may have been edited, so it waits
            site.await_runs(f"broke {broken}")
            assert drained(site, name) is not True
            Path("broken").unlink()
        site.await_runs(key)
        if name == "early":
            wait_for(lambda: not site.client.exists("unacked"), what="the acknowledgement")
        assert drained(site, name) is not True, (broken, name)
        Path(f"release {key}").touch()
        wait_for(lambda: not site.client.exists("unacked"), what="the acknowledgement")
        assert len(site.runs(key)) == 1
    site.await_runs(f"broke {broken}")
    Path("broken").unlink(missing_ok=True)


def start_breakable(site, hooks=()):
    quick = "import jobctl.guards.heartbeat; jobctl.guards.heartbeat.BEAT = 0.3"
    site.write(f"{GUARDED}{quick}\n{BREAKABLE.format(hooks=list(hooks))}")
    worker = site.start(*QUIET)
    await_consuming(site)
    return worker


def await_drained(site):
    """Wait for a yes, so that the next failure is not hidden by what the last one left."""
    wait_for(lambda: drained(site, "early") and drained(site, "late"), what="a yes")


def test_a_job_runs_and_is_not_drained_whichever_store_call_fails(site):
    start_breakable(site)

    for word in STORE_CALLS.values():
        await_drained(site)
        run_while_broken(site, word)

    await_drained(site)


def test_a_job_runs_and_is_not_drained_whichever_hook_fails(site):
    start_breakable(site, HOOKS)

    for hook in HOOKS:
        await_drained(site)
        run_while_broken(site, hook)

    await_drained(site)


@pytest.mark.parametrize("hook", HOOKS_WITH_NO_RECOVERY)
def test_a_hook_that_the_guard_cannot_make_up_for_keeps_drains_from_a_yes(site, hook):
    start_breakable(site, [hook])
    await_drained(site)

    run_while_broken(site, hook)

    assert drained(site, "early") is not True


def test_a_count_that_nobody_could_write_still_starts_the_quiet_period(site):
    site.write(f"{GUARDED}\n{BREAKABLE.format(hooks=[])}")
    Path("broken").write_text(STORE_CALLS["count"])
    site.python("note.delay(key='uncounted')")
    assert site.runs(f"broke {STORE_CALLS['count']}")
    Path("broken").unlink()

    site.start(*QUIET)
    site.await_runs("uncounted")
    wait_for(lambda: drained(site, "note"), what="the job to end")

    assert drained(site, "note", quiet_for="1h") is False


CLAIM_RESET = """
native_send = redis.Connection.send_packed_command

def send_packed_command(connection, command, *args, **kwargs):
    if b"jobctl_claim" in b"".join(command) and b"EVAL" in b"".join(command):
        raise redis.ConnectionError("reset")
    native_send(connection, command, *args, **kwargs)

redis.Connection.send_packed_command = send_packed_command
"""
# After the guard's check at start, as a patch of the application's might do it.
RAW_RENAMED = """
import inspect, textwrap
import kombu.transport.redis as transport
from kombu.transport import virtual

native_init = virtual.Message.__init__

def init(message, *args, **kwargs):
    native_init(message, *args, **kwargs)
    message._envelope = vars(message).pop("_raw")

virtual.Message.__init__ = init
source = textwrap.dedent(inspect.getsource(transport.QoS.append)).replace("_raw", "_envelope")
scope = dict(vars(transport))
exec(source.replace("super()", "super(QoS, self)"), scope)
transport.QoS.append = scope["append"]
"""


@pytest.mark.parametrize("fault", [CLAIM_RESET, RAW_RENAMED], ids=["reset", "raw-renamed"])
def test_a_task_whose_claim_failed_is_not_drained_while_it_runs(site, fault):
    slow_beat = "import jobctl.guards.heartbeat; jobctl.guards.heartbeat.BEAT = 3600"
    site.write(f"{GUARDED}{slow_beat}\n{fault}")
    site.start(*QUIET)
    await_consuming(site)

    send(site, "hold", "running")
    site.await_runs("running")
    wait_for(lambda: not site.client.exists("unacked"), what="the acknowledgement")

    assert "running" in site.jobs()
    assert drained(site, "hold") is False
    Path("release").touch()
    wait_for(lambda: not site.jobs(), what="its record to go")


def test_a_broadcast_task_is_not_drained_while_it_runs(site):
    queues = "from kombu.common import Broadcast\napp.conf.task_queues = [Broadcast('all')]"
    site.write(GUARDED + queues)
    site.start(*QUIET)
    wait_for(lambda: site.client.pubsub_numpat() >= 2, what="its subscriptions")

    site.python("hold.apply_async(['running'], queue='all', declare=app.conf.task_queues)")
    site.await_runs("running")
    wait_for(lambda: not site.client.exists("unacked"), what="the acknowledgement")

    assert drained(site, "hold") is False
    Path("release").touch()
    wait_for(lambda: not site.jobs(), what="its record to go")


# As celery-batches does it: the Strategy makes its own call to the pool, and acknowledges early.
OWN_STRATEGY = """
def run_batch(key):
    hold(key)

class Batch(celery.Task):
    def Strategy(self, task, app, consumer):
        def on_message(message, body, ack, reject, callbacks):
            def on_accepted(*_):
                ack(logging.getLogger(), ())

            consumer.pool.apply_async(run_batch, message.payload[0], accept_callback=on_accepted)

        return on_message

task(name="batch", base=Batch)(run_batch)

import logging, jobctl.guards.heartbeat
jobctl.guards.heartbeat.BEAT = 0.1
"""


def test_a_task_with_its_own_strategy_is_not_drained_while_it_runs(site):
    site.write(GUARDED + OWN_STRATEGY)
    site.start(*QUIET)
    send(site, "batch", "running")
    site.await_runs("running")
    wait_for(lambda: not site.client.exists("unacked"), what="the acknowledgement")

    beats = set()
    wait_for(lambda: beats.update(site.client.hvals(WORKERS_KEY)) or len(beats) > 3)

    assert drained(site, "batch") is False
    Path("release").touch()
    wait_for(lambda: not site.jobs(), what="its record to go")


# The signal arrives while the guard waits for the reply to the claim of the job `last`.
QUIT_DURING_A_CALL = """
native_send = redis.Connection.send_packed_command

def send_packed_command(connection, command, *args, **kwargs):
    native_send(connection, command, *args, **kwargs)
    sent = b"".join(command)
    if b"jobctl_claim" in sent and b"EVAL" in sent and b"the-last" in sent:
        pathlib.Path("release").touch()
        signal.raise_signal(signal.SIGQUIT)

redis.Connection.send_packed_command = send_packed_command
app.conf.task_acks_late = True
"""


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_cold_shutdown_during_a_call_waits_for_no_lock_or_connection(site, pool):
    site.write(GUARDED + QUIT_DURING_A_CALL)
    worker = site.start(*QUIET, "-c8", f"--pool={pool}")
    keys = [f"job-{number}" for number in range(7)]
    for key in keys:
        send(site, "hold", key)
    site.await_runs(*keys)

    send(site, "hold", "the-last")
    worker.wait(60)

    # Each wait ends in an error of the connection, which is logged.
    assert "ConnectionError" not in log()
    assert not site.client.exists(PARKED_KEY)


RETURNING = """
import celery.signals
from celery.exceptions import Reject

def unstorable(key):
    return object()

def succeed(key):
    pass

def fail_unless_fallback(key):
    assert key == "fallback"

class Rejecting(celery.Task):
    def on_success(self, *_):
        raise Reject("too late")

class Committing(celery.Task):
    def __call__(self, key):
        self.run(key)
        raise OSError("the commit failed")

class FallingBack(celery.Task):
    def on_failure(self, *_):
        self("fallback")

task(name="unstorable")(unstorable)
task(name="leads_on")(unstorable)
task(name="quiet")(succeed)
task(name="rejected_afterwards", base=Rejecting)(succeed)
task(name="uncommitted", base=Committing)(succeed)
task(name="falls_back", base=FallingBack)(fail_unless_fallback)

@celery.signals.task_postrun.connect
def after(task_id, **_):
    if task_id == "dies":
        crash()
    if task_id == "hangs":
        time.sleep(100)
"""


def test_only_a_job_whose_handler_did_not_return_is_dead(site):
    site.write(GUARDED + RETURNING)
    for name in ("unstorable", "rejected_afterwards"):
        send(site, name, name)
    send(site, "leads_on", "leads_on", link=celery.signature("note", kwargs={"key": "next"}))
    send(site, "quiet", "dies", ignore_result=True)
    send(site, "quiet", "hangs", ignore_result=True, time_limit=1)
    for name in ("uncommitted", "falls_back"):
        send(site, name, name)
    site.start(*QUIET, "-c1")

    wait_for(lambda: site.client.hexists(PARKED_KEY, "falls_back"), what="the last job to fail")

    assert sorted(site.client.hkeys(PARKED_KEY)) == [b"falls_back", b"uncommitted"]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_job_whose_result_could_not_be_stored_is_not_offered_again(site, pool):
    with Redis() as results:
        settings = (
            "app.conf.result_backend_transport_options = {'retry_policy': {'max_retries': 0}}"
        )
        site.backend = results.url()
        site.write(GUARDED + settings)
        worker = site.start(*QUIET, f"--pool={pool}")
        send(site, "hold", "done")
        site.await_runs("done")

        results.stop()
        Path("release").touch()
        wait_for(lambda: not held(site), what="the job to end")
        results.start()

    worker.terminate()
    worker.wait(60)
    assert site.jobs() == {}
    assert "Job done did its work" in log()
