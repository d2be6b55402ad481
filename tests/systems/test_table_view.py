"""A jobs table with no state column, as Graphile Worker has, read through a view."""

from pathlib import Path

import psycopg
import pytest

from tests.support.command import jobctl

TABLES = """
CREATE TABLE handlers (id integer PRIMARY KEY, name text NOT NULL);
CREATE TABLE work (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    handler_id integer NOT NULL,
    payload json NOT NULL DEFAULT '{}',
    attempts smallint NOT NULL,
    max_attempts smallint NOT NULL DEFAULT 2,
    run_at timestamptz NOT NULL,
    locked_at timestamptz,
    can_run boolean GENERATED ALWAYS AS (locked_at IS NULL AND attempts < max_attempts) STORED
);
INSERT INTO handlers VALUES (1, 'send');
INSERT INTO work (handler_id, attempts, run_at, locked_at) VALUES
    (1, 0, now(), NULL), (1, 1, now() + '1h', NULL),
    (1, 2, now(), now()), (1, 2, now() + '1h', NULL);
CREATE VIEW work_jobs AS
SELECT w.*,
    (SELECT name FROM handlers h WHERE h.id = w.handler_id) AS wire_name,
    CASE WHEN locked_at IS NOT NULL THEN 'running'
         WHEN attempts >= max_attempts THEN 'dead'
         ELSE 'ready' END AS state
FROM work w;
"""
SETTINGS = """
[table]
name = "work_jobs"
columns = { due_at = "run_at", lock = "locked_at" }
"""


@pytest.fixture
def database(postgres_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", postgres_url)
    Path("jobctl.toml").write_text(SETTINGS)
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(TABLES)
        yield connection


def test_the_table_itself_is_refused_with_the_way_out(database):
    Path("jobctl.toml").write_text('[table]\nname = "work"\ncolumns.wire_name = "handler_id"')

    result = jobctl("status")

    assert result.code == 2
    assert "make a view" in result.text


def test_the_view_counts_each_state_and_a_requeue_makes_the_dead_job_runnable(database):
    counts = {each["state"]: each["count"] for each in jobctl("status", "--json").json["counts"]}

    result = jobctl("requeue", "--state", "dead", "--force", "--yes", "--json")

    assert counts == {"ready": 1, "retrying": 1, "running": 1, "dead": 1}
    assert result.json["requeued"] == 1
    runnable = database.execute("SELECT id FROM work WHERE can_run AND run_at <= now() ORDER BY id")
    assert runnable.fetchall() == [(1,), (4,)]


def test_a_discard_through_the_view_is_restored_whole(database):
    before = database.execute("SELECT * FROM work ORDER BY id").fetchall()

    assert jobctl("discard", "--state", "dead", "--yes", "--archive", "saved.jsonl").code == 0
    assert database.execute("SELECT count(*) FROM work").fetchone() == (3,)
    assert jobctl("restore", "saved.jsonl", "--yes").code == 0

    assert database.execute("SELECT * FROM work ORDER BY id").fetchall() == before
