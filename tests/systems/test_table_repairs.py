"""Repairs on tables as applications really make them."""

import json
from pathlib import Path

import pytest

from tests.harnesses.base import from_now
from tests.support.command import installed, jobctl
from tests.support.sql import Sql, new_role
from tests.systems.test_table import FORMS, LEAST


@pytest.fixture(params=["postgres", "sqlite"])
def sql(request, monkeypatch):
    with Sql(request.getfixturevalue(f"{request.param}_url")) as connection:
        monkeypatch.setenv("JOBCTL_URL", connection.url)
        yield connection


def only_on(engine):
    return pytest.mark.parametrize("sql", [engine], indirect=True)


def settings(*lines):
    Path("jobctl.toml").write_text("\n".join(["[table]", *lines]))


def change(*words):
    return jobctl(*words, "--force", "--yes", "--json")


def undo(result):
    assert jobctl("restore", result.json["archive"], "--yes").code == 0


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        *(("postgres", kind) for kind in ("json", "jsonb", "text", "varchar(99)", "bytea")),
        *(("sqlite", kind) for kind in ("text", "blob", "json", "")),
    ],
    indirect=["sql"],
)
def test_a_payload_of_each_type_is_edited_exactly_and_put_back(sql, kind, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c bytea_output=escape")
    sql(f"CREATE TABLE jobs (id integer PRIMARY KEY, wire_name text, payload {kind}, state text)")
    is_bytes = kind in ("bytea", "blob")
    texts = ['{"n": 1.10, "big": 123456789012345678901234567890, "s": "é"}', None, "[7]"]
    for number, text in enumerate(texts):
        stored = text.encode() if text and is_bytes else text
        sql("INSERT INTO jobs VALUES (?, 'a', ?, 'ready')", number, stored)
    before = sql.everything()

    added = change("edit", "--id", "0", "--id", "1", "--set-arg", "x=1")
    dropped = change("edit", "--id", "2", "--drop-arg", "0")

    column = "payload" if is_bytes else "CAST(payload AS text)"
    stored = sql.column(f"SELECT {column} FROM jobs ORDER BY id")
    assert {type(each) for each in stored} == {bytes if is_bytes else str}
    assert [json.loads(each, parse_float=str) for each in stored] == [
        {"n": "1.10", "big": 123456789012345678901234567890, "s": "é", "x": 1},
        {"x": 1},
        [],
    ]
    undo(added)
    undo(dropped)
    assert sql.everything() == before


@pytest.mark.parametrize("form", FORMS)
def test_a_due_time_is_set_in_the_form_that_the_table_has(sql, form):
    kind, write = FORMS[form]
    sql(f"CREATE TABLE jobs ({LEAST}, due_at {kind})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'ready', ?)", write(from_now(hours=1)))
    before = sql.everything()

    done = change("edit", "a", "--set-due", "3h")

    [job] = jobctl("list", "--json").json["jobs"]
    assert from_now(minutes=178).isoformat() < job["due_at"] < from_now(hours=3).isoformat()
    undo(done)
    assert sql.everything() == before


def test_a_due_time_uses_the_table_s_own_state_for_later_jobs(sql):
    sql(f"CREATE TABLE jobs ({LEAST}, due_at text)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'new', NULL)")
    settings('states = {ready = "new", scheduled = "later"}')

    for when, state in (("1h", "later"), ("now", "new")):
        assert change("edit", "a", "--set-due", when).code == 0
        assert sql.column("SELECT state FROM jobs") == [state]


@only_on("postgres")
def test_what_the_columns_cannot_hold_is_refused_or_skipped(sql):
    sql("CREATE TABLE jobs (id int, wire_name varchar(3), payload json, state text, due_at date)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'ready', NULL)")
    before = sql.everything()

    assert change("edit", "a", "--set-due", "2h").code == 2
    assert change("edit", "a", "--set-queue", "slow").code == 2
    assert change("edit", "a", "--set-name", "too-long").json["skipped"] == {"unsupported": 1}
    assert sql.everything() == before


@only_on("sqlite")
def test_loose_columns_keep_the_type_of_their_values(sql):
    sql("CREATE TABLE jobs (id, wire_name, payload, state, queue)")
    sql("INSERT INTO jobs VALUES (?, ?, '{}', 'ready', 1)", b"12345678", b"a")

    assert change("edit", "a", "--set-name", "b", "--set-queue", "2").code == 0

    assert sql("SELECT id, wire_name, queue FROM jobs") == [(b"12345678", b"b", 2)]


@pytest.mark.parametrize(("column", "stamp"), [("", {"_v": 2}), (", version integer", {})])
def test_an_upcast_is_stamped_where_the_table_keeps_versions(sql, column, stamp):
    jobctl("demo", "demo", "--json")
    Path("demo/demo_jobs.py").rename("demo_jobs.py")
    sql(f"CREATE TABLE jobs ({LEAST}{column})")
    sql(f"""INSERT INTO jobs VALUES (1, 'email:welcome', '{{"address": "a"}}', 'ready'
            {", NULL" * bool(column)})""")

    assert (
        jobctl("edit", "email:welcome", "--upcast", "--yes", "--registry=demo_jobs:registry").code
        == 0
    )

    assert json.loads(sql.column("SELECT payload FROM jobs")[0]) == {"email": "a", **stamp}
    assert jobctl("list", "--json").json["jobs"][0]["version"] == 2


def test_a_generated_column_is_left_to_the_store(sql):
    name = "wire_name text GENERATED ALWAYS AS (lower(kind)) STORED"
    sql(f"CREATE TABLE jobs (id integer PRIMARY KEY, kind text, payload text, state text, {name})")
    sql("INSERT INTO jobs VALUES (1, 'A', '{}', 'ready')")

    assert change("edit", "a", "--set-name", "b").code == 2
    assert change("edit", "a", "--set-arg", "x=1").json["edited"] == 1


@only_on("postgres")
def test_a_view_that_computes_the_state_takes_each_repair(sql):
    sql(
        """CREATE TABLE work (id int, wire_name text, payload text, failed_at timestamp);
           CREATE VIEW jobs AS SELECT *, 'default' AS queue,
               CASE WHEN failed_at IS NULL THEN 'ready' ELSE 'dead' END AS state FROM work;
           INSERT INTO work VALUES (1, 'a', '{}', now())"""
    )

    assert change("edit", "a", "--set-queue", "slow").code == 2
    assert change("edit", "a", "--set-name", "b").json["edited"] == 1
    assert change("requeue", "--state", "dead").json["requeued"] == 1
    undo(change("discard", "b", "--state", "ready"))
    assert sql("SELECT * FROM work") == [(1, "b", "{}", None)]


@only_on("sqlite")
def test_a_sqlite_view_is_changed_through_its_trigger_or_not_at_all(sql):
    sql(f"CREATE TABLE work ({LEAST})")
    sql("CREATE VIEW jobs AS SELECT * FROM work")
    sql("INSERT INTO work VALUES (1, 'a', '{}', 'dead')")
    assert change("edit", "a", "--set-name", "b").json["skipped"] == {"refused": 1}

    sql(
        """CREATE TRIGGER pass INSTEAD OF UPDATE ON jobs BEGIN
           UPDATE work SET wire_name = new.wire_name, state = new.state WHERE id = old.id; END"""
    )

    assert change("edit", "a", "--set-name", "b").json["edited"] == 1
    assert change("edit", "b", "--set-arg", "x=1").json["skipped"] == {"protected": 1}
    assert change("requeue", "--state", "dead").json["requeued"] == 1
    assert sql("SELECT * FROM work") == [(1, "b", "{}", "ready")]
    sql("CREATE TRIGGER go INSTEAD OF DELETE ON jobs BEGIN DELETE FROM work; END")
    assert change("discard", "--state", "ready").json["discarded"] == 1


@pytest.mark.parametrize("words", ["edit a --set-name b", "discard a --state ready"])
def test_a_row_that_a_lock_column_may_claim_is_left(sql, words):
    sql(f"CREATE TABLE jobs ({LEAST}, locked_at text)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'ready', '2026-01-01')")
    before = sql.everything()

    [skip] = change(*words.split()).json["skips"]
    assert (skip["why"], "locked_at is set" in skip["detail"]) == ("claimed", True)
    settings('columns = {lock = "locked_at"}')
    change(*words.split())
    assert sql.everything() == before

    settings('states = {running = "running"}')
    assert change(*words.split()).code == 0
    assert sql.everything() != before


def test_a_lapsed_lease_is_taken_back_unless_it_is_renewed(sql, monkeypatch):
    claims = "held boolean NOT NULL DEFAULT false, owner text, ends timestamptz"
    sql(f"CREATE TABLE jobs ({LEAST}, attempts integer, {claims})")
    lapsed, live = (from_now(minutes=n).isoformat() for n in (-5, 5))
    rows = [(1, lapsed), (2, lapsed), (3, lapsed), (4, live)]
    sql.many("INSERT INTO jobs VALUES (?, 'a', '{}', 'ready', 2, true, 'w', ?)", rows)
    settings('columns = {lock = "held", holder = "owner", lease_until = "ends"}')
    undo(change("discard", "--stalled", "--id", "3"))

    def renew(*_):
        sql("UPDATE jobs SET ends = ? WHERE id = 2", live)
        return True

    monkeypatch.setattr("jobctl.cli.change_dialog.Terminal.agrees_to", renew)
    result = change("requeue", "--stalled")

    assert (result.json["requeued"], result.json["skipped"]) == (1, {"claimed": 1})
    assert "cannot shut out" in result.out
    free = "SELECT id, attempts FROM jobs WHERE NOT held AND owner IS NULL AND ends IS NULL"
    assert sorted(sql(free)) == [(1, 2), (3, 2)]


def test_with_no_lease_a_running_job_is_taken_only_by_id_and_force(sql):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'running')")

    assert change("requeue", "--stalled").json["requeued"] == 0
    assert jobctl("discard", "--stalled", "--id", "1", "--yes").code == 1
    assert change("requeue", "--stalled", "--id", "1").json["requeued"] == 1


def test_an_undo_does_not_block_a_job_that_has_been_let_go(sql):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'blocked')")
    archive = change("edit", "a", "--set-name", "b").json["archive"]
    sql("UPDATE jobs SET state = 'ready'")

    assert jobctl("restore", archive, "--json").json["skipped"] == {"changed": 1}


def test_a_requeue_can_set_null_and_reports_the_store_s_refusal(sql):
    sql(f"CREATE TABLE jobs ({LEAST}, locked_at text, owner text NOT NULL)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'quarantined', '2026-01-01', 'w')")
    settings("requeue = {owner = {null = true}}")

    refused = change("requeue")

    assert (refused.code, refused.json["skipped"]) == (3, {"refused": 1})
    assert "owner" in refused.err
    assert "unknown" not in jobctl("history").text
    settings("requeue = {locked_at = {null = true}}")
    assert change("requeue").code == 0
    assert sql("SELECT state, locked_at FROM jobs") == [("ready", None)]


def test_a_refusal_after_part_of_a_batch_leaves_no_job_in_doubt(sql):
    rules = "UNIQUE (wire_name, state), CHECK (id <> 4 OR state = 'dead')"
    sql(f"CREATE TABLE jobs ({LEAST}, {rules})")
    sql.many("INSERT INTO jobs VALUES (?, ?, '{}', 'dead')", list(enumerate("abcd", 1)))
    sql("INSERT INTO jobs VALUES (5, 'a', '{}', 'ready')")

    result = change("requeue", "--state", "dead").json

    assert (result["requeued"], result["skipped"]) == (1, {"unique-conflict": 1, "refused": 2})
    assert sorted(sql.column("SELECT id FROM jobs WHERE state = 'ready'")) == [2, 5]


@only_on("postgres")
def test_a_refused_discard_leaves_an_archive_with_nothing_in_doubt(sql):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'quarantined')")

    refused = change("discard", "a", "--url", new_role(sql, "SELECT, UPDATE ON jobs"))

    assert (refused.code, refused.json["skipped"]) == (3, {"refused": 1})
    assert jobctl("restore", refused.json["archive"], "--force", "--json").json["selected"] == 0


def test_a_requeue_forgets_the_last_worker_s_heartbeat(sql):
    sql(f"CREATE TABLE jobs ({LEAST}, beat bigint)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'running', 1000000000)")
    settings('silent_after = "2m"', "[table.columns]", 'heartbeat_at = "beat"')
    assert change("requeue", "--stalled").json["requeued"] == 1

    sql("UPDATE jobs SET state = 'running'")  # a worker whose first beat is yet to come

    assert change("requeue", "--stalled").json["requeued"] == 0


def test_a_restore_does_not_take_another_job_for_its_own(sql):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'ready')")
    archive = change("discard", "--state=ready").json["archive"]
    sql("INSERT INTO jobs VALUES (1, 'a', '{\"n\": 2}', 'ready')")

    assert jobctl("restore", archive, "--yes", "--json").json["skipped"] == {"unique-conflict": 1}


@only_on("postgres")
def test_a_refused_value_is_reported_by_jobctl_alone(sql):
    sql(f"CREATE TABLE jobs ({LEAST}, queue varchar(8))")
    sql("INSERT INTO jobs SELECT n, 'a', '{}', 'ready', 'q' FROM generate_series(1, 7) n")

    result = installed("edit", "a", "--set-queue", "far-too-long", "--yes", "--json")

    assert (result.json["skipped"], result.err) == ({"unsupported": 7}, "")
