"""The guard's own failures reach no job, hide none from a drain, and cost few round trips."""

import asyncio
import sys
from contextlib import contextmanager
from importlib import metadata
from types import SimpleNamespace

import procrastinate
import psycopg
import pytest
from procrastinate.schema import SchemaManager
from procrastinate.worker import Worker

from jobctl.errors import UsageError
from jobctl.guards import recording_failures
from jobctl.guards.counters import Counters
from jobctl.guards.procrastinate import install
from jobctl.systems.procrastinate import guard
from jobctl.systems.procrastinate.guard import (
    async_waits,
    fetch_and_finish,
    queries,
    traffic_counts,
)
from jobctl.systems.procrastinate.guard import worker as worker_guard
from jobctl.systems.procrastinate.guard.heartbeat import PostgresWorkerRecords
from jobctl.systems.procrastinate.guard.private_names import producer_names, worker_names
from tests.contract.shortcuts import listed
from tests.guards.private_names import private_names_used_by
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard
from tests.support.round_trips import extra_round_trips
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, needs_guard]

WORKER = {"install_signal_handlers": False, "listen_notify": False}
TABLES = ("jobctl_guard", "jobctl_traffic", "jobctl_parked", "jobctl_workers", "jobctl_releases")


@pytest.fixture
def db(postgres_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(SchemaManager.get_schema())
        yield db


@pytest.fixture
def runs():
    return []


@pytest.fixture
def new_app(db, postgres_url, contracts, runs, monkeypatch):
    """An app on a pool of one, so that a connection which the guard keeps stops every job."""

    def new(url=postgres_url, *, is_guarded=True):
        app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, min_size=1))
        if is_guarded:
            install(app, contracts)
        app.task(name="mail")(lambda to: runs.append(to))
        app.task(name="plain")(lambda: runs.append("plain"))
        app.task(name="doomed")(lambda: runs.append("doomed") or {}["last"])
        app.task(name="retried", retry=1)(lambda: {}["last"])
        monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(app=app))
        return app

    return new


def insert(db, name, args="{}", count=1):
    db.execute(
        "INSERT INTO procrastinate_jobs (queue_name, task_name, args)"
        " SELECT 'default', %s, %s FROM generate_series(1, %s::int)",
        (name, args, count),
    )


def work(app, **options):
    app.run_worker(wait=False, **WORKER, **options)


def rows(db):
    query = "SELECT task_name, status::text FROM procrastinate_jobs ORDER BY id"
    return db.execute(query).fetchall()


def drain(name, *words):
    return jobctl("drain-status", name, "--exact", "--registry=shop:app", *words)


def break_method(monkeypatch, owner, name):
    """Make a function raise, and return the list of its calls."""
    calls = []

    def broken(*args, **kwargs):
        calls.append(args)
        raise OSError

    monkeypatch.setattr(owner, name, broken)
    return calls


@contextmanager
def locked(url, table):
    with psycopg.connect(url) as holder:
        holder.execute(f"LOCK {table}")
        yield


def run_and_check(db, app, runs):
    """Run jobs that leave no row if they succeed, and so only the guard can tell of."""
    insert(db, "plain", count=2)
    insert(db, "doomed")
    work(app, delete_jobs="successful")
    assert (runs, rows(db)) == (["plain", "plain", "doomed"], [("doomed", "failed")])


STEPS = [
    (worker_guard, "route"),
    (worker_guard, "task_signature"),
    (worker_guard, "counts_for"),
    (worker_guard, "did_not_bind"),
    (worker_guard, "_record_arguments"),
    (worker_guard.WorkerGuard, "_new_heartbeat"),
    (traffic_counts, "version_of_job"),
    (Counters, "note_dequeue"),
    (fetch_and_finish, "claim_on"),
    (traffic_counts.ConnectorCounts, "_write"),
    *((PostgresWorkerRecords, name) for name in ("post", "withdraw", "run_if_connected")),
]


def name_of(value):
    return getattr(value, "__name__", value).rpartition(".")[2]


@pytest.mark.parametrize(("owner", "name"), STEPS, ids=name_of)
def test_whatever_breaks_each_job_runs_once_and_no_drain_says_yes(
    owner, name, db, new_app, runs, monkeypatch
):
    calls = break_method(monkeypatch, owner, name)

    run_and_check(db, new_app(), runs)

    assert calls
    assert drain("plain").code in (1, 3)


@pytest.mark.parametrize(
    "name",
    [
        *("COUNT", "SWEEP", "HAS_BOARD", "POST", "WITHDRAW"),
        *("with_age", "if_held", "if_held_with_death_record"),
    ],
)
def test_whatever_statement_is_rejected_each_job_runs_once_and_no_drain_says_yes(
    name, db, new_app, runs, monkeypatch
):
    # Each use of it is counted, since a sequence is not rolled back.
    db.execute(
        "CREATE SEQUENCE uses; CREATE FUNCTION deny() RETURNS int LANGUAGE plpgsql AS"
        " $$ BEGIN PERFORM nextval('uses'); RAISE insufficient_privilege; END $$"
    )
    denied = "SELECT deny()"
    monkeypatch.setattr(queries, name, denied if name.isupper() else lambda _: denied)

    run_and_check(db, new_app(), runs)

    assert db.execute("SELECT is_called FROM uses").fetchone() == (True,)
    assert drain("plain").code in (1, 3)


@pytest.mark.parametrize("table", TABLES)
def test_a_locked_table_of_the_guards_stops_no_job(
    table, db, new_app, runs, postgres_url, monkeypatch
):
    work(new_app())
    monkeypatch.setattr(async_waits, "_LIMIT_FOR_A_JOB", 1)
    monkeypatch.setattr(async_waits, "_LIMIT_FOR_UPKEEP", 0.3)
    monkeypatch.setattr(queries, "_LOCK_TIMEOUT", "100ms")

    with locked(postgres_url, table):
        run_and_check(db, new_app(), runs)

    assert drain("plain").code in (1, 3)


def test_a_worker_whose_counts_are_refused_says_so_even_after_its_exit(db, new_app, runs):
    work(new_app())
    assert drain("plain").code == 0
    db.execute("ALTER TABLE jobctl_traffic ADD CONSTRAINT broken CHECK (false)")

    run_and_check(db, new_app(), runs)

    result = drain("plain")
    assert (result.code, "failed to record its counts" in result.text) == (3, True)


def test_a_worker_tells_of_a_deleted_job_that_its_producer_did_not_count(db, new_app, runs):
    """A defer that was rolled back leaves more counted enqueues than deliveries."""
    work(new_app())
    db.execute("INSERT INTO jobctl_traffic VALUES ('plain', 1, 9, 0, now() - interval '1 day')")
    insert(db, "mail", '{"to": "backlog", "_v": 2}')
    db.execute("UPDATE procrastinate_events SET at = at - interval '1 day'")
    insert(db, "plain")

    work(new_app(), delete_jobs="successful")

    assert (runs, drain("plain").code) == (["backlog", "plain"], 1)
    query = "SELECT enqueued_at < now() - interval '23 hours' FROM jobctl_traffic WHERE version = 2"
    assert db.execute(query).fetchall() == [(True,)]


def test_a_job_that_cannot_be_checked_waits_if_it_has_a_contract(db, new_app, runs, monkeypatch):
    insert(db, "mail", '{"address": "old"}')
    with monkeypatch.context() as patch:
        break_method(patch, worker_guard, "task_signature")
        work(new_app())
    assert (runs, rows(db)) == ([], [("mail", "todo")])

    db.execute("UPDATE procrastinate_jobs SET scheduled_at = NULL")
    work(new_app())
    assert runs == ["old"]


@pytest.mark.parametrize("name", ["WAITED", "PUT_OFF", "QUARANTINE"])
def test_a_refused_job_is_kept_whatever_statement_fails(name, db, new_app, runs, monkeypatch):
    monkeypatch.setattr(queries, name, "SELECT 1 / 0")
    insert(db, "mail", '{"to": "a", "_v": 3}')
    insert(db, "gone")

    work(new_app())

    states = {job["state"] for job in listed()}
    assert (runs, len(listed())) == ([], 2)
    assert states <= {"scheduled", "ready", "quarantined"}


def test_a_defer_succeeds_when_counting_breaks(db, new_app, monkeypatch):
    async def defer(app):
        async with app.open_async():
            await app.tasks["plain"].defer_async()

    calls = break_method(monkeypatch, Counters, "note_enqueue")

    asyncio.run(defer(new_app()))
    with new_app().open() as app:
        app.tasks["plain"].defer()

    assert (len(calls), rows(db)) == (2, [("plain", "todo")] * 2)


def test_a_producer_gives_up_on_counts_that_a_paused_process_has_locked(db, new_app, postgres_url):
    work(new_app())

    with psycopg.connect(postgres_url) as paused, new_app().open() as app:
        paused.execute("SELECT FROM jobctl_guard FOR UPDATE")
        app.tasks["plain"].defer()
        wait_for(recording_failures.current)
        app.tasks["plain"].defer()
        paused.rollback()
        counted = "SELECT enqueued FROM jobctl_traffic"
        wait_for(lambda: db.execute(counted).fetchall() == [(2,)])


def test_a_cancelled_statement_frees_its_connection(db, new_app):
    async def cancel(app):
        async with app.open_async():
            statement = app.connector.execute_query_async("SELECT pg_sleep(3600)")
            running = asyncio.create_task(async_waits.with_time_limit(statement))
            await asyncio.to_thread(wait_for, sleepers)
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            await app.tasks["plain"].defer_async()

    def sleepers():
        return db.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'").rowcount

    asyncio.run(cancel(new_app()))

    assert rows(db) == [("plain", "todo")]
    # An earlier psycopg closes the connection, and leaves the statement to the server.
    if tuple(map(int, psycopg.__version__.split(".")[:2])) >= (3, 2):
        wait_for(lambda: not sleepers(), what="the statement to be cancelled")


def test_every_private_name_is_listed_and_checked_at_install(new_app, monkeypatch):
    app = new_app(is_guarded=False)
    names = {name for each in producer_names(app) + worker_names(app) for name in each.names}
    of_other_drivers = {"_args", "_kwargs", "_dsn", "_conn_kwargs"}
    assert private_names_used_by(guard) - names == of_other_drivers

    monkeypatch.setattr(Worker, "_log_job_outcome", lambda self, context, error: None)
    monkeypatch.delitem(procrastinate.sql.queries, "retry_job")
    with pytest.raises(UsageError, match="lacks exc_info, retry_job"):
        install(app)


def fake_release(monkeypatch, version):
    real = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: version if name == "procrastinate" else real(name)
    )


@pytest.mark.parametrize("has_private_names", [True, False])
def test_on_a_newer_major_release_only_a_producer_goes_on(
    has_private_names, db, new_app, runs, monkeypatch, caplog
):
    fake_release(monkeypatch, "4.0.0")
    if not has_private_names:
        monkeypatch.delattr(Worker, "_persist_job_status")

    with new_app().open() as app:
        app.tasks["mail"].defer(to="a")
    assert [each.levelname for each in caplog.records if "4.0.0" in each.message] == ["ERROR"]
    with pytest.raises(UsageError, match=r"this is Procrastinate 4\.0\.0"):
        work(new_app())

    assert [(job["state"], job["version"]) for job in listed()] == [("ready", 2)]


def test_a_newer_minor_release_runs_and_is_recorded(db, new_app, runs, monkeypatch):
    fake_release(monkeypatch, "3.99.0")
    app = new_app()
    app.task(name="look")(lambda: runs.extend(db.execute("SELECT record FROM jobctl_workers")))
    insert(db, "look")

    work(app)

    [(record,)] = runs
    assert '"library":["Procrastinate","3.99.0"]' in record


@pytest.mark.parametrize(
    ("name", "args", "options", "extra"),
    [
        pytest.param("plain", "{}", {}, 0, id="returns"),
        pytest.param("plain", "{}", {"delete_jobs": "always"}, 0, id="is deleted"),
        pytest.param("retried", "{}", {}, 0, id="is retried and dies"),
        pytest.param("gone", "{}", {}, 0, id="is quarantined"),
        pytest.param("mail", '{"to": "a", "_v": 3}', {}, 1, id="is put off"),
    ],
)
def test_a_job_costs_at_most_one_more_round_trip(
    name, args, options, extra, db, new_app, postgres_url, monkeypatch
):
    monkeypatch.setattr("jobctl.guards.admission._SHORTEST_DELAY", 60)

    def worker(*, is_guarded):
        def run(url, jobs):
            insert(db, name, args, jobs)
            for _ in range(2 if name == "retried" else 1):
                work(new_app(url, is_guarded=is_guarded), **options)
            assert not listed("--state", "ready,running")
            db.execute("DELETE FROM procrastinate_jobs")

        return run

    workers = worker(is_guarded=False), worker(is_guarded=True)
    assert extra_round_trips(postgres_url, *workers, jobs=60) == extra
