"""A hot standby, and PgBouncer in transaction mode."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from jobctl.model import State
from tests.harnesses.procrastinate import Procrastinate
from tests.support.command import installed, jobctl
from tests.support.servers import Postgres, wait_for
from tests.support.sql import Sql, new_role
from tests.support.sql_servers import PgBouncer, Standby, by_way_of

pytestmark = pytest.mark.slow

AS_ON_AURORA = """
    SET allow_system_table_mods = on;
    CREATE TABLE receiver AS TABLE pg_stat_wal_receiver;
    CREATE FUNCTION refuse() RETURNS SETOF receiver LANGUAGE plpgsql
        AS $$ BEGIN RAISE feature_not_supported; END $$;
    CREATE OR REPLACE VIEW pg_catalog.pg_stat_wal_receiver AS SELECT * FROM refuse()"""


def test_a_standby_is_read_and_trusted_only_while_it_is_current():
    with Postgres() as primary, closing(Procrastinate(primary.url())) as queue:
        for name in ("old", "gone"):
            queue.add(State.FINISHED, name, [{}])
        [failed] = queue.add(State.FAILED, "send-email", [{}])
        outsider = new_role(queue.sql, "pg_read_all_data")
        with Standby(primary) as standby, Sql(standby.url()) as replica:

            def drain(url=None):
                url = url or standby.url()
                return jobctl(
                    "drain-status", "old", "--quiet-for=0", "--ignore=schedules", "--url", url
                )

            on_standby = ("--url", standby.url())
            for command in ("status", "list", f"show {failed}", "doctor", "export"):
                assert (result := jobctl(*command.split(), *on_standby)).code == 0, result.text
            requeue = ("requeue", "--id", failed, "--force", "--yes", *on_standby)
            assert jobctl(*requeue, "--dry-run", "--json").json["requeued"] == 1
            refused = jobctl(*requeue)
            assert refused.code == 3
            assert "primary" in refused.text

            wait_for(lambda: drain().code == 0, what="the standby to catch up")
            silent = (
                "SELECT last_msg_receipt_time < now() - interval '2.5 s' FROM pg_stat_wal_receiver"
            )
            wait_for(lambda: replica(silent)[0][0], what="an idle primary")
            assert drain().code == 0
            outsider = outsider.replace(f"{primary.port}/", f"{standby.port}/")
            assert jobctl("check", "old", "--url", outsider).code == 0
            cannot_see_lag = drain(outsider)
            assert cannot_see_lag.code == 3
            assert "pg_read_all_stats" in cannot_see_lag.text

            replica("SELECT pg_wal_replay_pause()")
            wait_for(lambda: replica("SELECT pg_get_wal_replay_pause_state()") == [("paused",)])
            queue.add(State.READY, "old", [{}])
            [(written,)] = queue.sql("SELECT pg_current_wal_flush_lsn()")
            wait_for(lambda: replica("SELECT pg_last_wal_receive_lsn() >= ?", written)[0][0])
            assert drain().code == 3
            assert jobctl("check", "old", "--url", outsider).code == 3

            replica("SELECT pg_wal_replay_resume()")
            wait_for(lambda: drain().code == 1, what="the job to reach the standby")

            queue.sql(AS_ON_AURORA)
            [(written,)] = queue.sql("SELECT pg_current_wal_lsn()")
            wait_for(lambda: replica("SELECT pg_last_wal_replay_lsn() >= ?", written)[0][0])
            for command in ("status", "list", f"show {failed}", "doctor", "export", "check old"):
                assert (result := jobctl(*command.split(), *on_standby)).code == 0, result.text
            assert jobctl(*requeue, "--dry-run", "--json").json["requeued"] == 1
            unproven = jobctl("drain-status", "gone", "--quiet-for", "0", *on_standby)
            assert unproven.code == 3
            assert "the cluster's writer" in unproven.text


def test_two_runs_of_twenty_batches_share_one_pooled_connection(postgres, postgres_url):
    """Field case 20."""
    with closing(Procrastinate(postgres_url, "queue")) as queue, PgBouncer(postgres) as pooler:
        url = by_way_of(postgres_url, pooler)
        for name in ("first", "second"):
            queue.seed(State.FAILED, name, {}, 20_000)
        queue.add(State.BLOCKED, "locked", [{}])

        def session():
            with Sql(url) as pooled:
                return {
                    *pooled("SELECT pg_backend_pid()"),
                    *pooled("SELECT name, setting FROM pg_settings WHERE source <> 'default'"),
                    *pooled("SELECT name FROM pg_prepared_statements"),
                    *pooled("SELECT name FROM pg_cursors WHERE name <> ''"),
                }

        def requeue(name):
            flags = ("--state", "failed", "--force", "--yes", "--json", "--url", url)
            return installed("requeue", name, *flags)

        before = session()
        with ThreadPoolExecutor() as threads:
            runs = list(threads.map(requeue, ("first", "second")))
        assert [(run.code, run.json["requeued"]) for run in runs] == [(0, 20_000)] * 2
        for command in ("status", "list locked", "export locked", "doctor"):
            assert jobctl(*command.split(), "--url", url).code == 0
        assert session() == before
