"""Logins, roles and servers that do not answer."""

import os
import signal
import socket
from contextlib import closing

import pytest
import trustme

from jobctl.errors import StoreDown, StoreError
from jobctl.model import DISCARD, Selection, State
from tests.harnesses.backwave import BackWaveOnPostgres
from tests.harnesses.procrastinate import Procrastinate
from tests.harnesses.table import TableOnPostgres
from tests.support.command import installed, jobctl
from tests.support.sql import Sql, documented_grants, new_role
from tests.support.sql_servers import SecuredPostgres
from tests.support.stores import opened, restore

PASSWORD = "marker-p@ss:w/rd"
FORCE = ("--force", "--yes", "--json")


@pytest.fixture
def queue(postgres_url):
    with closing(TableOnPostgres(postgres_url)) as harness:
        harness.add(State.QUARANTINED, "send-email", [{}] * 3)
        yield harness


def total(result):
    assert result.code == 0, result.text
    return sum(each["count"] for each in result.json["counts"])


@pytest.mark.slow
class TestSecuredServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with SecuredPostgres() as server, closing(TableOnPostgres(server.url())) as harness:
            harness.add(State.READY, "send-email", [{}] * 3)
            harness.sql(f"CREATE ROLE ops LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
            yield server

    def status(self, server, *flags, login="ops", query="", scheme="postgresql"):
        url = f"{scheme}://{login}@127.0.0.1:{server.port}/postgres{query}"
        result = jobctl("status", "--json", "--url", url, *flags)
        assert "marker" not in result.text
        return result

    def test_a_private_authority_is_verified(self, server, tmp_path):
        login, query = f"ops:{PASSWORD}", "?sslmode=verify-full&sslrootcert="
        assert total(self.status(server, login=login, query=f"{query}{server.ca}")) == 3

        trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
        refused = self.status(server, login=login, query=f"{query}{tmp_path}/other.pem")
        assert refused.code == 3
        assert "certificate verify failed" in refused.text

    @pytest.mark.parametrize(
        ("ssl", "code"), [("require", 0), ("True", 0), ("false", 3), ("disable", 3)]
    )
    def test_an_asyncpg_url_keeps_its_meaning(self, server, ssl, code):
        query = f"?ssl={ssl}&prepared_statement_cache_size=0"
        login = f"ops:{PASSWORD}"
        result = self.status(server, login=login, query=query, scheme="postgresql+asyncpg")
        assert result.code == code, result.text

    def test_a_libpq_string(self, server):
        text = f"host=127.0.0.1 port={server.port} dbname=postgres user=ops password='{PASSWORD}'"
        assert total(jobctl("status", "--json", "--url", text)) == 3

    def test_pgpassword(self, server, monkeypatch):
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        assert total(self.status(server)) == 3

    def test_pgpass(self, server, tmp_path, monkeypatch):
        file = tmp_path / ".pgpass"
        file.write_text(f"127.0.0.1:{server.port}:*:ops:" + PASSWORD.replace(":", r"\:"))
        file.chmod(0o600)
        monkeypatch.setenv("HOME", str(tmp_path))
        assert total(self.status(server)) == 3

    def test_a_password_file_beats_the_url(self, server, tmp_path):
        (tmp_path / "secret").write_text(f"{PASSWORD}\n")
        assert total(self.status(server, "--password-file", "secret", login="ops:stale")) == 3

    def test_a_wrong_password_is_named_and_not_shown(self, server):
        result = self.status(server, login="ops:marker-wrong")
        assert result.code == 3
        assert "password authentication failed" in result.text


@pytest.mark.parametrize("query", ["?sslmod=require", "?password=marker%zz", "?marker-secret"])
def test_a_url_that_libpq_cannot_read_is_wrong_usage(postgres_url, query):
    result = jobctl("status", "--url", postgres_url + query)
    assert result.code == 2
    assert "marker" not in result.text


@pytest.mark.parametrize(
    "query", ["?workaround=supabase-pooler.vercel", "?supa=base-pooler.x&pool_max_conns=5&ssl=off"]
)
def test_options_for_other_clients_are_passed_over(queue, query):
    assert total(jobctl("status", "--json", "--url", queue.url + query)) == 3


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("?currentSchema=shop", "does not know: currentSchema."),
        ("?sslaccept=strict&password=marker", "does not know: sslaccept."),
        ("?SSLMode=require", "SSLMode. Did you mean sslmode?"),
        ("?password=a&marker=b", "may be part of the password"),
        ("?sslmode=no-verify", "value of sslmode"),
        ("?ssl=maybe", "value of sslmode"),
        ("?target_session_attrs=leader", "value of target_session_attrs"),
    ],
)
def test_any_other_option_is_refused_by_name(postgres, query, message):
    result = jobctl("status", "--url", postgres.url() + query)
    assert result.code == 2
    assert message in result.text
    assert "marker" not in result.text


def test_a_database_that_does_not_exist_holds_no_queue(postgres):
    result = jobctl("drain-status", "send-email", "--url", postgres.url("typo"))
    assert result.code == 3
    assert "No queue found" in result.text


@pytest.mark.parametrize("kind", [TableOnPostgres, Procrastinate, BackWaveOnPostgres])
def test_the_documented_privileges_are_enough_and_each_step_needs_its_own(kind, postgres_url):
    to_read, to_requeue, to_discard = documented_grants(kind.system)
    with closing(kind(postgres_url)) as queue:
        first, second = queue.add(queue.stranded, "send-email", [{}, {}])
        reader = ("--url", new_role(queue.sql, *to_read))
        before = queue.snapshot()
        for command in ("status", "list", f"show {first}", "doctor", "export"):
            assert (result := jobctl(*command.split(), *reader)).code == 0, result.text
        assert jobctl("drain-status", "send-email", *reader).code == 1
        assert jobctl("requeue", "--id", first, "--dry-run", *FORCE, *reader).json["requeued"] == 1
        refused = jobctl("requeue", "--id", first, *FORCE, *reader)
        assert (refused.code, queue.snapshot()) == (3, before)
        assert "permission denied" in refused.text

        mover = ("--url", new_role(queue.sql, *to_read, *to_requeue))
        assert jobctl("requeue", "--id", first, *FORCE, *mover).json["requeued"] == 1

        before = queue.snapshot()
        with opened(new_role(queue.sql, *to_read, *to_requeue, *to_discard)) as store:
            jobs = list(store.jobs(Selection(ids=frozenset({second})), details=True))
            records = store.dump(jobs)
            assert store.apply(jobs, DISCARD) == restore(store, records) == {}
        assert queue.snapshot() == before


@pytest.mark.parametrize("kind", [TableOnPostgres, Procrastinate, BackWaveOnPostgres])
def test_the_grants_that_doctor_prints_allow_a_requeue(kind, postgres_url):
    with closing(kind(postgres_url)) as queue:
        [job_id] = queue.add(queue.stranded, "send-email", [{}])
        url = new_role(queue.sql, *documented_grants(kind.system)[0])
        findings = jobctl("doctor", "--json", "--url", url).json["findings"]
        [fix] = [each["fix"] for each in findings if each["topic"] == "privileges" and each["fix"]]
        queue.sql(fix)
        assert jobctl("requeue", "--id", job_id, *FORCE, "--url", url).json["requeued"] == 1


def test_a_role_that_is_set_to_read_only_is_not_overridden(queue):
    url = new_role(queue.sql, "ALL ON jobs")
    with Sql(url) as as_role:
        as_role("ALTER ROLE CURRENT_USER SET default_transaction_read_only = on")
    before = queue.snapshot()
    result = jobctl("requeue", *FORCE, "--url", url)
    assert (result.code, queue.snapshot()) == (3, before)
    assert "read-only" in result.text


def test_rows_that_a_policy_hides_are_not_drained(queue):
    url = new_role(queue.sql, "SELECT ON jobs")
    queue.sql("ALTER TABLE jobs ENABLE ROW LEVEL SECURITY")
    result = jobctl("drain-status", "send-email", "--quiet-for", "0", "--url", url)
    assert result.code == 3
    assert "BYPASSRLS" in result.text


def test_a_locked_table_is_not_waited_for(queue):
    with opened(queue.url, timeout=1) as store, queue.sql.transaction():
        queue.sql("LOCK jobs")
        with pytest.raises(StoreError, match=r"within 1s|holds a lock"):
            store.counts(Selection())


def test_a_row_that_another_transaction_holds_does_not_stop_the_rest(queue):
    with queue.sql.transaction():
        queue.sql("SELECT FROM jobs WHERE id = 2 FOR UPDATE")
        result = jobctl("requeue", *FORCE, "--url", queue.url)
    assert (result.json["requeued"], result.json["skipped"]) == (2, {"changed": 1})


def test_a_server_that_freezes_is_given_up_on_and_used_again_later(queue):
    with opened(queue.url, timeout=2) as store:
        backend = store.db.value("SELECT pg_backend_pid()")
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(StoreDown, match="did not answer within 2s"):
                store.counts(Selection())
        finally:
            os.kill(backend, signal.SIGCONT)
        assert [each.count for each in store.counts(Selection())] == [3]


def test_a_port_that_accepts_and_stays_silent_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://ops:{PASSWORD}@127.0.0.1:{silent.getsockname()[1]}/shop"
        result = installed("status", "--timeout", "1s", "--url", url)
    assert result.code == 3
    assert "did not answer" in result.text
    assert "marker" not in result.text


def test_an_error_from_a_trigger_does_not_repeat_the_row(queue):
    queue.sql("""UPDATE jobs SET payload = '{"card": "marker-4242"}'""")
    queue.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE 'bad %', NEW.payload; END $$;"
        "CREATE TRIGGER refuse BEFORE UPDATE ON jobs FOR EACH ROW EXECUTE FUNCTION refuse()"
    )
    result = jobctl("requeue", *FORCE, "--url", queue.url)
    assert result.code == 3
    assert "P0001" in result.text
    assert "marker" not in result.text


def test_doctor_prints_a_missing_index_that_then_settles_it(queue):
    def index_fixes():
        findings = jobctl("doctor", "--json", "--url", queue.url).json["findings"]
        return [each["fix"] for each in findings if each["topic"] == "index"]

    assert index_fixes() == []
    queue.sql("UPDATE pg_class SET reltuples = 2e6 WHERE relname = 'jobs'")
    [fix] = index_fixes()
    assert fix == 'CREATE INDEX CONCURRENTLY ON "public"."jobs" ("wire_name");'
    queue.sql(fix)
    queue.sql("UPDATE pg_class SET reltuples = 2e6 WHERE relname = 'jobs'")
    assert index_fixes() == []
