"""What Postgres says of a transaction that the journal names, after a crash or elsewhere."""

import json
import signal
from contextlib import closing, contextmanager

import psycopg
import pytest

from jobctl.backends.sql.database import Database
from jobctl.model import State
from tests.contract.conftest import journal  # noqa: F401
from tests.contract.shortcuts import emails, ids
from tests.contract.test_receipts import CANCEL, cut_off, restore
from tests.harnesses.table import HARNESSES
from tests.support.command import jobctl
from tests.support.servers import Postgres

pytestmark = pytest.mark.slow
[Table] = [each for each in HARNESSES if each.engine == "postgres"]


@pytest.fixture
def server():
    with Postgres(wal_writer_delay="10s", autovacuum="off") as own:
        yield own


def with_jobs(url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", url)
    with closing(Table(url)) as queue:
        return queue.add(State.READY, "send-email", emails(2))


def crash(server):
    server.stop(signal.SIGQUIT)
    server.start()


@pytest.mark.parametrize("later_commits", [0, 10])
def test_a_transaction_that_a_crash_lost_is_not_taken_for_one_that_has_its_id(
    server,
    journal,  # noqa: F811
    monkeypatch,
    later_commits,
):
    url, writing = server.new_database(), Database.writing
    made = with_jobs(url, monkeypatch)
    jobctl(*CANCEL)

    @contextmanager
    def crashing(db, schema):
        with writing(db, schema):
            yield
            crash(server)

    with monkeypatch.context() as patch:
        patch.setattr(Database, "writing", crashing)
        assert jobctl("restore", "saved.jsonl", "--yes").code == 3
    lost = json.loads(journal.read_text().splitlines()[-1])["transaction"]["id"]
    with psycopg.connect(url, autocommit=True) as app:
        given = [app.execute("SELECT txid_current()").fetchone()[0] for _ in range(later_commits)]
    assert lost in given or not later_commits

    assert (restore("saved.jsonl")["restored"], ids()) == (2, made)


def test_a_commit_is_still_known_after_a_crash(server, monkeypatch):
    made = with_jobs(server.new_database(), monkeypatch)
    cut_off(*CANCEL)
    crash(server)

    assert (restore("saved.jsonl")["restored"], ids()) == (2, made)


def test_another_server_is_not_asked(postgres_url, journal, monkeypatch):  # noqa: F811
    with_jobs(postgres_url, monkeypatch)
    cut_off(*CANCEL)
    journal.write_text(journal.read_text().replace('"server":"', '"server":"1'))

    assert restore("saved.jsonl")["skipped"] == {"outcome-unknown": 2}


def test_a_role_that_may_not_name_its_transaction_can_still_discard(postgres_url, monkeypatch):
    made = with_jobs(postgres_url, monkeypatch)
    role = postgres_url.rpartition("/")[2]
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN; GRANT ALL ON jobs TO {role}")
        admin.execute("REVOKE EXECUTE ON FUNCTION pg_control_system() FROM PUBLIC")
    monkeypatch.setenv("JOBCTL_URL", postgres_url.replace("postgres@", f"{role}@"))

    cut_off(*CANCEL)

    assert restore("saved.jsonl")["skipped"] == {"outcome-unknown": 2}
    assert (restore("saved.jsonl", "--force")["restored"], ids()) == (2, made)
