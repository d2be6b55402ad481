"""A closed session proves that a worker has ended only where Postgres cannot have closed it."""

import os
import signal
from contextlib import closing, contextmanager
from datetime import timedelta

import procrastinate
import psycopg
import pytest

from jobctl.formats import worker_records as records
from jobctl.guards.procrastinate import install
from tests.harnesses.procrastinate import Procrastinate
from tests.support.command import jobctl
from tests.support.procrastinate_releases import needs_guard
from tests.support.servers import Postgres, wait_for
from tests.support.sql_servers import Standby
from tests.support.workers import forked

pytestmark = [pytest.mark.slow, needs_guard]


def drain(url):
    return jobctl("drain-status", "mail", "--quiet-for=0", "--ignore=schedules", "--url", url)


def new_queue(url):
    queue = Procrastinate(url, "tasks")
    queue.sql("DELETE FROM procrastinate_workers")
    return closing(queue)


@contextmanager
def paused_worker(queue, monkeypatch):
    """A guarded worker that is stopped, and at once counts as silent."""
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(**queue.place, min_size=1))
    install(app)
    with forked(app.run_worker) as process:
        workers = ("workers", "--json", "--url", queue.url)
        wait_for(lambda: process.pid in [each["pid"] for each in jobctl(*workers).json["workers"]])
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        monkeypatch.setattr(records, "SILENCE", timedelta())
        yield


def test_a_paused_worker_is_doubted_for_an_hour_after_an_idle_timeout(postgres_url, monkeypatch):
    with new_queue(postgres_url) as queue:
        database = postgres_url.rpartition("/")[2]
        queue.sql(f"ALTER DATABASE {database} SET idle_session_timeout = '6s'")
        with paused_worker(queue, monkeypatch):
            session = "SELECT 1 FROM pg_stat_activity, jobctl_workers WHERE pid = backend"
            wait_for(lambda: not queue.sql(session), what="the timeout")

            result = drain(postgres_url)
            assert (result.code, "closes idle connections" in result.text) == (3, True)
            queue.sql("UPDATE jobctl_workers SET seen_at = seen_at - interval '1 hour'")
            assert drain(postgres_url).code == 0


def test_a_paused_worker_is_doubted_after_a_crash_that_the_postmaster_outlives(monkeypatch):
    with Postgres() as server, new_queue(server.url()) as queue, paused_worker(queue, monkeypatch):
        [(backend,)] = queue.sql("SELECT backend FROM jobctl_workers")
        os.kill(backend, signal.SIGKILL)
        wait_for(lambda: "reinitializing" in (server.folder / "server.log").read_text())
        wait_for(server.answers)

        result = drain(server.url())

    assert (result.code, "restarted" in result.text) == (3, True)


def test_a_paused_worker_is_doubted_after_a_failover(monkeypatch):
    with Postgres() as primary, new_queue(primary.url()) as queue, Standby(primary) as standby:
        with paused_worker(queue, monkeypatch), psycopg.connect(standby.url()) as admin:
            [(written,)] = queue.sql("SELECT pg_current_wal_lsn()::text")
            replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
            wait_for(lambda: admin.execute(replayed, [written]).fetchone()[0])
            admin.execute("SELECT pg_promote()")

            result = drain(standby.url())

        assert (result.code, "may only be paused" in result.text) == (3, True)
