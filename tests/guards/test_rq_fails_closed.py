"""Whichever hook or store call of the RQ guard breaks, the job runs and no drain says yes."""

import os
import signal
from pathlib import Path

import pytest
import redis
import rq

from tests.support.command import jobctl
from tests.support.rq_app import deploy, runs, serving, since
from tests.support.servers import Redis, wait_for

pytestmark = [pytest.mark.slow, since(2, 3, "guard")]

APP = """
import os, time, rq
from jobctl.guards.rq import Guard


def mail():
    record("mail")


def wait():
    record("waiting")
    while not os.path.exists("go"):
        time.sleep(0.01)


def broken(*args, **kwargs):
    raise RuntimeError("broken")


Base = getattr(rq.worker, os.environ["BASE"])


class Worker(Guard, Base):
    pass
"""

# The keys of RQ itself. An ACL cannot leave a key out, so the guard's are added one by one.
RQ_KEYS = "~rq:[^j]* ~rq:job:*"
GUARD_KEYS = {"guard", "workers", "release:*", "put-off:*", "dropped"}


class Site:
    """A server of its own, on which the worker's user can be denied a part of its work."""

    def __init__(self, server, client):
        self.client, self.url = client, server.url()
        self.queue = rq.Queue(connection=client)
        rq.Queue("unread", connection=client).enqueue("shop.unread")  # so that RQ is recognised
        self.deny()

    def deny(self, *names):
        keys = " ".join(f"~rq:jobctl:{key}" for key in GUARD_KEYS.difference(names))
        commands = " ".join(name for name in names if name.startswith("-"))
        rules = f"on >x resetkeys {RQ_KEYS} {keys} &* +@all {commands}"
        self.client.execute_command(f"ACL SETUSER app {rules}")

    def worker(self, base, change=""):
        deploy(APP + change, "shop")
        url = self.url.replace("//", "//app:x@")
        return serving(url, "w", "--worker-class", "shop.Worker", BASE=base, JOBCTL_REGISTRY="shop")

    def run(self, name="shop.mail"):
        """Run a job that leaves no trace of its own, and wait until the worker is idle."""
        job = self.queue.enqueue(name, result_ttl=0)
        wait_for(lambda: not self.client.exists(job.key), what="the job")
        wait_for(lambda: self.client.hget("rq:worker:w", "state") == b"idle")

    def drain(self, name="shop.mail"):
        store = "--url", self.url, "--system", "rq", "--namespace", "rq"
        return jobctl("drain-status", name, "--quiet-for", "1h", "--exact", *store)

    def assert_not_drained(self):
        answer = self.drain()
        assert answer.code != 0 and not answer.err, answer

    def counted(self, name="shop.mail"):
        return int(self.client.hget("rq:jobctl:guard", f"dequeued:1:{name}") or 0)


@pytest.fixture
def site():
    with Redis() as server, redis.Redis.from_url(server.url()) as client:
        yield Site(server, client)


both_workers = pytest.mark.parametrize("base", ["Worker", "SimpleWorker"])


@both_workers
def test_a_count_that_is_refused_is_a_doubt_until_it_has_been_written(site, base):
    with site.worker(base):
        assert site.drain().code == 0
        site.deny("guard")
        site.run()
        in_doubt = site.drain()
        site.deny()
        wait_for(lambda: site.drain("shop.other").code == 0, what="the end of the doubt")

        assert (runs(), site.counted(), site.drain().code) == (["mail"], 1, 1)
    assert in_doubt.code != 0
    assert "failed to record its counts of jobs" in " ".join(in_doubt.text.split())


@since(3, 0, "work horse of the worker's own class")
def test_a_spawned_work_horse_tells_of_its_own_lost_count(site):
    with site.worker("SpawnWorker"):
        site.deny("guard")
        site.run()

        assert runs() == ["mail"]
        assert "w-horse failed to record" in " ".join(site.drain().text.split())


@pytest.mark.parametrize(
    "keys", [["guard"], ["workers"], ["release:*"], sorted(GUARD_KEYS)], ids="+".join
)
def test_a_worker_that_is_denied_the_guards_keys_from_its_start(site, keys):
    site.deny(*keys)

    with site.worker("Worker"):
        site.run()

        assert runs() == ["mail"]
        site.assert_not_drained()


@pytest.mark.parametrize(
    ("denied", "status"), [("put-off:*", "scheduled"), ("-xadd", "scheduled"), ("", "failed")]
)
def test_a_refused_job_is_kept_whichever_write_is_denied(site, denied, status):
    newer = {"payload_version": 2} if denied == "put-off:*" else {}
    registry = "import jobctl\nregistry = jobctl.Registry()\n"
    registry += "os.environ['JOBCTL_REGISTRY'] = 'shop:registry'"

    with site.worker("Worker", registry):
        site.deny(denied)
        job = site.queue.enqueue("shop.mail", meta=newer, kwargs={} if newer else {"gone": 1})
        wait_for(lambda: job.get_status() == status)

        assert (runs(), site.drain().code) == ([], 1)


HOOKS = ["register_birth", "execute_job", "perform_job", "prepare_job_execution"]
BREAKAGES = {
    **{hook: f"Worker.{hook} = Base.{hook}" for hook in HOOKS},
    "the version": "import jobctl.systems.rq.guard.counting as m; m.version_of_job = broken",
    "the record": "import jobctl.systems.rq.guard.worker as m; m.heartbeat_of = broken",
}


@both_workers
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_hook_that_is_replaced_or_raises(site, base, breakage):
    with site.worker(base, BREAKAGES[breakage]):
        site.run()

        assert runs() == ["mail"]
        site.assert_not_drained()


def test_the_worker_counts_without_its_hook_on_the_work_horses_end(site):
    with site.worker("Worker", "Worker.monitor_work_horse = Base.monitor_work_horse"):
        site.run()

        wait_for(lambda: site.counted() == 1)


def test_a_work_horse_that_outlives_its_worker_writes_its_own_count(site):
    with site.worker("Worker") as process:
        site.queue.enqueue("shop.wait", result_ttl=0)
        wait_for(runs)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        Path("go").touch()

        wait_for(lambda: site.counted("shop.wait") == 1)
