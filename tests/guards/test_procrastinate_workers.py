"""What a guarded Procrastinate worker records of itself, and what the commands make of it."""

import os
import signal
import sys
import time
import uuid
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import procrastinate
import pytest

from jobctl.guards.procrastinate import install
from jobctl.model import State
from tests.contract.shortcuts import listed
from tests.harnesses.base import from_now
from tests.harnesses.procrastinate import Procrastinate
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard
from tests.support.servers import wait_for
from tests.support.stores import opened
from tests.support.workers import forked

pytestmark = [pytest.mark.slow, needs_guard]

OPTIONS = {"fetch_job_polling_interval": 0.05, "listen_notify": False}


@pytest.fixture
def queue(postgres_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    monkeypatch.setattr("jobctl.guards.heartbeat.BEAT", 0.1)
    with closing(Procrastinate(postgres_url, "tasks")) as harness:
        harness.sql("DELETE FROM procrastinate_workers")
        yield harness


def new_app(queue, registry=None, *, guarded=True, user="postgres", names=("mail",)):
    place = {**queue.place, "conninfo": queue.url.replace("postgres@", f"{user}@")}
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(**place, min_size=1))
    if guarded:
        install(app, registry)
    for name in names:
        app.task(name=name)(lambda to: None)

    @app.task(name="hold")
    async def _(key, fail=False):
        """It blocks the event loop, and with it Procrastinate's heartbeat."""
        Path(f"began-{key}-{os.getpid()}").touch()
        wait_for(Path(f"end-{os.getpid()}").exists)
        if fail:
            raise KeyError

    return app


def work(app, **options):
    app.run_worker(wait=False, install_signal_handlers=False, **OPTIONS, **options)


def workers():
    return jobctl("workers", "--json").json["workers"]


@contextmanager
def serving(app, **options):
    before = len(workers())
    with forked(lambda: app.run_worker(**OPTIONS, **options)) as process:
        if hasattr(app, "jobctl_registry"):
            wait_for(lambda: process.pid in [each["pid"] for each in workers() if each["release"]])
        else:
            wait_for(lambda: len(workers()) > before)
        yield process


def age(queue, table, column, span="1 minute"):
    queue.sql(f"UPDATE {table} SET {column} = {column} - interval '{span}'")


def go_silent(queue):
    """Waits out a write that was already on its way."""
    active = (
        "SELECT 1 FROM pg_stat_activity, jobctl_workers WHERE pid = backend AND state <> 'idle'"
    )
    wait_for(lambda: not queue.sql(active))
    age(queue, "procrastinate_workers", "last_heartbeat")
    age(queue, "jobctl_workers", "seen_at")


@contextmanager
def paused(queue, process):
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    go_silent(queue)
    yield
    os.kill(process.pid, signal.SIGCONT)


def new_role(queue, rights):
    role = f"role_{uuid.uuid4().hex[:8]}"
    queue.sql(f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA tasks TO {role}")
    queue.sql(f"GRANT {rights} ON ALL TABLES IN SCHEMA tasks TO {role}")
    if rights != "SELECT":
        queue.sql(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA tasks TO {role}")
    return role


def test_a_guarded_fleet_is_known_from_a_url_that_may_only_read(queue):
    url = queue.url.replace("postgres@", f"{new_role(queue, 'SELECT')}@")
    app = new_app(queue)
    app.periodic(cron="0 0 29 2 *", task_kwargs={"to": "marker"})(app.tasks["mail"])
    queue.add(State.READY, "mail", [{"to": 1}], queue="unread")
    queue.add(State.SCHEDULED, "gone", [{}])

    with serving(app, queues=["default"]) as process:
        shown = jobctl("workers", "--json", "--url", url).json
        [worker] = shown["workers"]
        assert (worker["queues"], worker["state"]) == (["default"], "live")
        assert (worker["guarded"], shown["unserved"]) == (True, ["unread"])
        verdicts = {
            j["wire_name"]: j["verdict"] for j in listed("--registry=@workers", "--url", url)
        }
        assert verdicts == {"mail": "unchecked", "gone": "no-handler"}
        drain = ("drain-status", "--url", url, "--ignore=ready", "--quiet-for=0")
        assert (jobctl(*drain, "mail").code, jobctl(*drain, "hold").code) == (1, 0)
        assert "marker" not in str(queue.sql("SELECT * FROM jobctl_workers, jobctl_releases"))

        with serving(new_app(queue, guarded=False), queues=["other"]), opened(url) as store:
            assert not store.fleet().is_known
            assert jobctl(*drain, "hold").code == 3

        process.terminate()
        process.join()
    assert process.pid not in [each["pid"] for each in workers()]


def test_a_requeue_waits_for_workers_that_can_take_the_job(queue, monkeypatch):
    [job_id] = queue.defer("new", [{"to": 1}])
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(app=new_app(queue, names=["new"])))

    with serving(new_app(queue)) as old:
        wait_for(lambda: listed("--state", "quarantined"))
        early = jobctl("requeue", "--registry=shop:app", "--yes", "--json")
        assert early.json["skipped"] == {"old-worker": 1}
        steps = jobctl("preflight", "--registry=shop:app", "--quiet-for=0", "--json")
        assert steps.json["safe"] is True, steps.out
        old.terminate()
        old.join()

    with forked(lambda: sys.modules["shop"].app.run_worker(**OPTIONS)):
        assert jobctl("requeue", "--wait=30s", "--registry=shop:app", "--yes").code == 0
        wait_for(lambda: not listed("--id", job_id))


def test_a_requeue_waits_past_the_moment_in_which_a_guarded_worker_has_no_record(
    queue, monkeypatch
):
    queue.defer("new", [{"to": 1}])
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(app=new_app(queue, names=["new"])))
    with serving(new_app(queue)):
        wait_for(lambda: listed("--state", "quarantined"))
        queue.sql("CREATE TABLE written AS SELECT * FROM jobctl_workers")
    queue.sql("DELETE FROM jobctl_workers")
    queue.sql("UPDATE procrastinate_workers SET last_heartbeat = now()")

    def write_record(_):
        queue.sql("DELETE FROM jobctl_workers; INSERT INTO jobctl_workers SELECT * FROM written")

    pauses = SimpleNamespace(monotonic=time.monotonic, sleep=write_record)
    monkeypatch.setattr("jobctl.operations.wait_for_workers.time", pauses)
    result = jobctl("requeue", "--wait=2s", "--registry=shop:app", "--yes", "--json")

    assert result.json["skipped"] == {"old-worker": 1}


def test_a_job_is_stalled_only_once_the_guard_is_silent_too(queue):
    with serving(new_app(queue)) as process:
        [job_id] = queue.defer("hold", [{"key": 1}])
        wait_for(lambda: queue.sql.column("SELECT held FROM jobctl_workers") == [[job_id]])
        [worker] = workers()

        def shown():
            job = jobctl("show", job_id, "--json").json["job"]
            return job["stalled"], job["holder"], [each["state"] for each in workers()]

        age(queue, "procrastinate_workers", "last_heartbeat")
        assert shown() == (False, worker["id"], ["live"])
        work(new_app(queue, guarded=False))  # which prunes the busy one
        assert queue.sql.column("SELECT worker_id FROM procrastinate_jobs") == [None]
        assert shown() == (False, worker["id"], ["live"])

        process.kill()
        process.join()
    age(queue, "jobctl_workers", "seen_at", "2 days")
    assert shown() == (True, worker["id"], ["silent"])

    queue.sql(
        "INSERT INTO jobctl_workers SELECT 99, seen_at, record, 'old', '[]', '{}', '{}', 0"
        " FROM jobctl_workers; INSERT INTO jobctl_releases VALUES ('old', '')"
    )
    with serving(new_app(queue)):
        wait_for(lambda: len(queue.sql("SELECT 1 FROM jobctl_releases")) == 1)
        assert shown() == (True, worker["id"], ["silent", "live"])


def test_a_paused_worker_blocks_a_drain_until_its_copy_has_ended(queue):
    def drain():
        return jobctl("drain-status", "hold", "--quiet-for=0", "--ignore=schedules").code

    with serving(new_app(queue)) as process:
        ids = queue.defer("hold", [{"key": 1}])
        wait_for(lambda: queue.sql.column("SELECT held FROM jobctl_workers") == [ids])
        with paused(queue, process):
            queue.retry(ids, from_now())
            Path(f"end-{os.getpid()}").touch()
            work(new_app(queue))
            assert (listed(), drain()) == ([], 3)
        wait_for(lambda: workers()[0]["state"] == "live")
        assert drain() == 3
    go_silent(queue)
    wait_for(lambda: drain() == 0)


def test_a_worker_that_finishes_its_jobs_is_stopping(queue):
    app = new_app(queue)
    app.task(name="slow")(lambda: wait_for(Path("end").exists))
    with serving(app) as process:
        queue.defer("slow", [{}])
        wait_for(lambda: listed("--state", "running"))
        process.terminate()
        wait_for(lambda: workers()[0]["state"] == "stopping")
        Path("end").touch()
        process.join()
    assert (process.exitcode, workers(), listed()) == (0, [], [])


def test_a_role_that_cannot_add_the_tables_guards_jobs_all_the_same(queue):
    queue.sql(
        (Path(__file__).parent / "released/procrastinate-1.sql").read_text().split("INSERT")[0]
    )
    queue.sql("ALTER TABLE jobctl_guard ADD PRIMARY KEY (format)")
    queue.sql("ALTER TABLE jobctl_parked ADD PRIMARY KEY (job_id)")
    queue.sql("ALTER TABLE jobctl_traffic ADD PRIMARY KEY (wire_name, version)")
    role = new_role(queue, "SELECT, INSERT, UPDATE, DELETE")
    queue.defer("gone", [{}])

    with forked(lambda: new_app(queue, user=role).run_worker(**OPTIONS)) as process:
        wait_for(lambda: listed("--state", "quarantined"))
        assert [each["guarded"] for each in workers()] == [None]
        assert "may create tables" in jobctl("doctor").text

        work(new_app(queue))
        wait_for(lambda: [each["pid"] for each in workers()] == [process.pid])

        queue.sql(f"REVOKE SELECT ON jobctl_workers FROM {role}")
        with opened(queue.url.replace("postgres@", f"{role}@")) as store:
            assert "may not read" in str(store.fleet().gap)
        [job_id] = queue.defer("mail", [{"to": 1}])
        wait_for(lambda: not listed("--id", job_id))


def test_deleted_jobs_hide_nothing_from_a_guard_in_workers_and_producers(queue, monkeypatch):
    app = new_app(queue, names=["mail", "post"])
    monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(app=app))
    with new_app(queue).open() as producer:
        producer.tasks["mail"].defer(to=1)
    queue.defer("post", [{"to": 1}])
    work(app, delete_jobs="successful")

    def answers():
        return [jobctl("drain-status", n, "--registry=shop:app").code for n in ("mail", "post")]

    assert answers() == [1, 1]
    for column in ("enqueued_at", "dequeued_at"):
        age(queue, "jobctl_traffic", column, "10 minutes")
    assert answers() == [0, 0]


@pytest.mark.parametrize("fail", [False, True])
def test_a_paused_worker_cannot_end_a_job_that_was_taken_from_it(queue, fail):
    def status():
        return queue.sql.column("SELECT status FROM procrastinate_jobs ORDER BY id")

    with serving(new_app(queue), queues=["default"], concurrency=2) as process:
        ids = queue.defer("hold", [{"key": 1, "fail": fail}], lock="one")
        wait_for(Path(f"began-1-{process.pid}").exists)
        wait_for(lambda: queue.sql.column("SELECT held FROM jobctl_workers") == [ids])
        with paused(queue, process):
            done = jobctl("requeue", "--stalled", "--force", "--yes", "--reset-attempts")
            assert (done.code, "can no longer end it" in done.text) == (0, True)
            assert jobctl("edit", "hold", "--set-queue=other", "--yes").code == 0
            process.terminate()
            Path(f"end-{process.pid}").touch()
        process.join()

    assert (process.exitcode, status()) == (0, ["todo"])
    assert queue.sql("SELECT 1 FROM jobctl_parked") == []


def test_a_worker_that_was_only_pruned_still_ends_its_job(queue):
    with serving(new_app(queue)) as process:
        queue.defer("hold", [{"key": 1}])
        wait_for(Path(f"began-1-{process.pid}").exists)
        queue.sql("DELETE FROM procrastinate_workers")
        Path(f"end-{process.pid}").touch()
        wait_for(lambda: queue.sql.column("SELECT status FROM procrastinate_jobs") == ["succeeded"])


def test_a_killed_workers_lock_is_shown_and_freed(queue):
    with serving(new_app(queue)):
        [stuck] = queue.defer("hold", [{"key": 4711}], lock="customer:4711")
        [behind] = queue.defer("mail", [{"to": 1}], lock="customer:4711")
        wait_for(lambda: queue.sql.column("SELECT held FROM jobctl_workers") == [[stuck]])
        [worker] = workers()
    go_silent(queue)
    work(new_app(queue))

    shown = jobctl("show", behind, "--json")
    holder = {"job": str(stuck), "state": "stalled", "worker": worker["id"]}
    assert (shown.json["job"]["lock"], shown.json["job"]["lock_holder"]) == ("customer:...", holder)
    assert jobctl("show", behind, "--payload", "--json").json["job"]["lock"] == "customer:4711"
    assert jobctl("show", stuck, "--json").json["job"]["blocks"] == 1

    assert jobctl("requeue", "--stalled", "--force", "--yes").code == 0
    Path(f"end-{os.getpid()}").touch()
    for _ in range(2):
        work(new_app(queue))
    assert listed() == []


def test_a_parked_job_keeps_its_cause_through_an_edit_and_its_undoing(queue):
    def causes():
        return [(job["state"], job["reason"], job["error"], job["failed_at"]) for job in listed()]

    queue.defer("gone", [{"to": 1}])
    queue.defer("hold", [{"key": 1, "fail": True}])
    Path(f"end-{os.getpid()}").touch()
    work(new_app(queue))
    before = causes()

    words = ("--set-name=mail", "--set-queue=other", "--set-arg=to=2", "--force", "--yes", "--json")
    done = jobctl("edit", "--queue=default", *words).json

    assert (done["edited"], causes()) == (2, before)
    assert jobctl("restore", done["archive"], "--yes", "--json").json["restored"] == 2
    assert causes() == before
    assert {state for state, *_ in before} == {"quarantined", "dead"}


def test_a_worker_on_aiopg_keeps_its_record_and_ends_its_jobs(queue):
    pytest.importorskip("aiopg")
    from procrastinate.contrib.aiopg import AiopgConnector

    app = procrastinate.App(connector=AiopgConnector(dsn=queue.url, **queue.place["kwargs"]))
    install(app)
    app.task(name="look")(lambda: seen.extend(queue.sql.column("SELECT id FROM jobctl_workers")))
    seen = []
    queue.defer("look", [{}])

    work(app)

    assert (len(seen), listed(), workers()) == (1, [], [])
