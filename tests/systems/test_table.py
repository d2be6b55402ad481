"""Tables as applications really make them."""

import json
import subprocess
import sys
import uuid
from datetime import timedelta, timezone
from pathlib import Path

import pytest

from jobctl.errors import NoQueueFound, UsageError
from jobctl.model import DISCARD, PARKED, REQUEUE, Selection, SkipReason, State
from tests.harnesses.base import from_now
from tests.support.command import jobctl
from tests.support.sql import Sql
from tests.support.stores import opened, restore

LEAST = "id integer PRIMARY KEY, wire_name text, payload text, state text"


@pytest.fixture(params=["postgres", "sqlite"])
def sql(request):
    with Sql(request.getfixturevalue(f"{request.param}_url")) as connection:
        yield connection


def parked(store):
    return list(store.jobs(Selection(states=PARKED), details=True))


def requeue(store, jobs=None):
    return store.apply(parked(store) if jobs is None else jobs, REQUEUE)


def test_four_columns_are_enough(sql):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql("INSERT INTO jobs VALUES (1, 'a', NULL, 'quarantined'), (2, NULL, '{}', 'ready')")
    with opened(sql.url) as store:
        counts = store.counts(Selection(names=frozenset("a")), timed=True)
        assert {(each.wire_name, each.version) for each in counts} == {("a", 1), (None, 1)}
        assert store.counts(Selection(queues=frozenset({"default"}))) == []
        assert requeue(store) == {}
    assert sql.column("SELECT state FROM jobs") == ["ready", "ready"]


def test_names_states_and_constants_come_from_the_settings(sql):
    sql(
        'CREATE TABLE "My :Jobs%" ("Key" integer, "a "":b" text, args text, "order" text,'
        " tries integer, owner text, held boolean)"
    )
    sql("""INSERT INTO "My :Jobs%" VALUES (1, 'a', '{}', 'it''s :bad\\', 4, 'w1', true)""")
    sql("""INSERT INTO "My :Jobs%" VALUES (2, 'a', '{}', 'ok', 1, NULL, false)""")
    Path("jobctl.toml").write_text(
        f"""url = "{sql.url}"
        [table]
        name = "My :Jobs%"
        columns = {{id="key", wire_name='a ":b', payload="args", state="order", attempts="tries"}}
        states = {{ready = ["new", "again"], quarantined = "it's :bad\\\\", done = ["ok"]}}
        requeue = {{owner = "", held = false}}"""
    )
    assert jobctl("requeue", "a", "--force", "--yes", "--json").json["requeued"] == 1
    changed = sql('SELECT "order", tries, owner, held FROM "My :Jobs%" WHERE "Key" = 1')
    assert changed == [("new", 0, "", False)]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"nmae": "jobs"}, "Did you mean 'name'"),
        ({"columns": {"queue": "lane"}}, "no column lane"),
        ({"columns": {"queue": 3}}, "must be a name"),
        ({"states": {"ready": ["x"], "dead": ["x"]}}, "two meanings"),
        ({"states": {"finishd": ["x"]}}, "finishd"),
        ({"requeue": {"owner": ""}}, "no such column"),
        ({"requeue": {"payload": "{}"}}, "may not set"),
    ],
)
def test_wrong_settings_are_named(sqlite_url, settings, named):
    with Sql(sqlite_url) as sql:
        sql(f"CREATE TABLE jobs ({LEAST})")
    with pytest.raises(UsageError, match=named), opened(sqlite_url, **settings):
        pass


@pytest.mark.parametrize(("value", "shown"), [("'paused'", "'paused'"), ("NULL", "NULL")])
@pytest.mark.parametrize("command", ["status", "drain-status a", "dead list", "requeue --force -y"])
def test_a_state_that_is_not_mapped_is_an_error_that_names_it(sql, command, value, shown):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql(f"INSERT INTO jobs VALUES (1, 'a', '{{}}', {value})")
    result = jobctl(*command.split(), "--url", sql.url)
    assert result.code == 2
    assert f"not mapped: {shown}." in result.text


def test_an_enum_state(postgres_url):
    with Sql(postgres_url) as sql:
        sql("CREATE TYPE phase AS ENUM ('ready', 'dead', 'paused')")
        sql("CREATE TABLE jobs (id integer, wire_name varchar(9), payload json, state phase)")
        sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead')")
        with opened(postgres_url) as store:
            assert requeue(store) == {}
            assert [each.state for each in store.counts(Selection())] == [State.READY]
            sql("UPDATE jobs SET state = 'paused'")
            with pytest.raises(UsageError, match="'paused'"):
                store.counts(Selection())


def test_integer_states(sql):
    sql("CREATE TABLE jobs (id integer, wire_name text, payload text, state smallint)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 9)")
    with opened(sql.url, states={"ready": [0], "dead": [9]}) as store:
        assert requeue(store) == {}
    assert sql.column("SELECT state FROM jobs") == [0]


@pytest.mark.parametrize("kind", ["smallint", "bigint", "uuid", "text"])
def test_ids_of_each_type_are_paged_and_found(sql, kind):
    make = {"uuid": lambda n: uuid.UUID(int=n << 124 >> 8 | 0xA), "text": "job '{}'".format}
    ids = [str(make.get(kind, int)(n)) for n in range(100)]
    sql(f"CREATE TABLE jobs (id {kind} PRIMARY KEY, wire_name text, payload text, state text)")
    sql.many("INSERT INTO jobs VALUES (?, 'a', '{}', 'dead')", [(each,) for each in ids])
    with opened(sql.url) as store:
        assert sorted(job.id for job in parked(store)) == sorted(ids)
        asked = frozenset({ids[7], "no such id", "9" * 30, "70000", "\0", "\udc80"})
        jobs = list(store.jobs(Selection(ids=asked), details=True))
        assert requeue(store, jobs) == {}
        assert store.states(jobs) == {ids[7]: State.READY}


def test_rows_that_share_an_id_are_left_alone(sql):
    sql("CREATE TABLE jobs (id integer, wire_name text, payload text, state text)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead'), (1, 'b', '{}', 'running')")
    with opened(sql.url) as store:
        assert requeue(store) == {"1": SkipReason.CHANGED}
    assert sorted(sql.column("SELECT state FROM jobs")) == ["dead", "running"]


@pytest.mark.parametrize("action", ["requeue", "discard"])
@pytest.mark.parametrize("inherited", [False, True])
def test_a_row_is_left_alone_while_a_worker_holds_its_twin(postgres_url, action, inherited):
    with Sql(postgres_url) as sql:
        sql(f"CREATE TABLE jobs ({LEAST if inherited else LEAST.replace(' PRIMARY KEY', '')})")
        if inherited:
            sql("CREATE TABLE more () INHERITS (jobs)")
        sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead')")
        sql(f"INSERT INTO {'more' if inherited else 'jobs'} VALUES (1, 'b', '{{}}', 'running')")
        with sql.transaction(), opened(sql.url) as store:
            sql("SELECT FROM jobs WHERE state = 'running' FOR UPDATE")
            skips = requeue(store) if action == "requeue" else store.apply(parked(store), DISCARD)

    assert skips == {"1": SkipReason.CHANGED}


@pytest.mark.parametrize("damage", [{"wire_name": None}, {"id": "x"}, {"state": "?"}])
def test_a_row_that_the_table_refuses_does_not_stop_a_restore(sql, damage):
    sql(
        "CREATE TABLE jobs (id integer PRIMARY KEY, wire_name text NOT NULL, payload text,"
        " state text CHECK (state <> '?'))"
    )
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead'), (2, 'a', '{}', 'dead')")
    with opened(sql.url) as store:
        records = store.dump(parked(store))
        store.apply(parked(store), DISCARD)
        records["1"]["row"] |= damage

        assert restore(store, records) == {"1": SkipReason.CORRUPT}
    assert sql.column("SELECT id FROM jobs") == [2]


EAST = timezone(timedelta(hours=9))
FORMS = {
    "aware": ("timestamptz", lambda at: at.isoformat()),
    "naive": ("timestamp", lambda at: f"{at:%Y-%m-%d %H:%M:%S}"),
    "iso": ("text", lambda at: f"{at:%Y-%m-%dT%H:%M:%S}.000Z"),
    "offset": ("text", lambda at: at.astimezone(EAST).isoformat(timespec="seconds")),
    "naive-text": ("text", lambda at: f"{at:%Y-%m-%d %H:%M:%S}"),
    "seconds": ("bigint", lambda at: int(at.timestamp())),
    "fraction": ("double precision", lambda at: at.timestamp() + 0.5),
    "milliseconds": ("bigint", lambda at: int(at.timestamp()) * 1000),
    "nanoseconds": ("bigint", lambda at: int(at.timestamp()) * 10**9),
}


@pytest.mark.parametrize("form", FORMS)
def test_times_are_read_and_written_in_the_form_that_the_table_has(sql, form, monkeypatch):
    monkeypatch.setenv("PGTZ", "America/Los_Angeles")
    kind, write = FORMS[form]
    later = from_now(hours=2).replace(microsecond=0)
    sql(f"CREATE TABLE jobs ({LEAST}, due_at {kind})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'ready', ?)", write(later))
    sql("INSERT INTO jobs VALUES (2, 'a', '{}', 'dead', NULL)")
    with opened(sql.url) as store:
        assert requeue(store) == {}
        waiting, moved = store.jobs(Selection(), details=True)
        [count] = (c for c in store.counts(Selection(), timed=True) if c.state is waiting.state)
    assert (waiting.state, moved.state) == (State.SCHEDULED, State.READY)
    assert waiting.due_at.replace(microsecond=0) == later
    assert count.last_due_at == waiting.due_at
    assert timedelta(0) <= from_now() - moved.due_at < timedelta(minutes=2)
    theirs, ours = sql.column("SELECT due_at FROM jobs ORDER BY id")
    assert type(ours) is type(theirs)
    if isinstance(theirs, str):
        no_digits = str.maketrans("123456789", "0" * 9)
        assert ours.translate(no_digits) == theirs.translate(no_digits)
    assert ours < theirs


def test_a_naive_time_that_the_server_fills_in_is_in_its_zone(postgres_url, monkeypatch):
    monkeypatch.setenv("PGTZ", "America/Los_Angeles")
    with Sql(postgres_url) as sql:
        sql(f"CREATE TABLE jobs ({LEAST}, enqueued_at timestamp DEFAULT now())")
        sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'done')")
    result = jobctl("drain-status", "a", "--url", postgres_url)
    assert result.code == 1
    assert "quiet period" in result.text


@pytest.mark.parametrize("text", ["soon", "", "0000-00-00 00:00:00", "2026-02-30T10:00:00Z"])
def test_text_that_is_not_a_time_stops_nothing(sql, text):
    sql(f"CREATE TABLE jobs ({LEAST}, due_at text, failed_at timestamptz)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead', ?, 'infinity')", text)
    assert jobctl("list", "--json", "--url", sql.url).json["jobs"][0]["due_at"] is None


def test_the_reason_is_its_column_or_the_start_of_the_error(sql):
    sql(f"CREATE TABLE jobs ({LEAST}, error text, reason text)")
    rows = [
        ("quarantined", "no-handler: a", None, "no-handler"),
        ("quarantined", "FutureVersion: 4", None, "future-version"),
        ("quarantined", "no-handler: a", "undecodable", "undecodable"),
        ("quarantined", "the word undecodable", None, None),
        ("dead", "exhausted after 3", None, "exhausted"),
        ("dead", "undecodable, said the handler", None, None),
    ]
    values = [(number, *row[:3]) for number, row in enumerate(rows)]
    sql.many("INSERT INTO jobs VALUES (?, 'a', '{}', ?, ?, ?)", values)
    with opened(sql.url) as store:
        assert [job.reason for job in parked(store)] == [row[3] for row in rows]


def test_a_job_that_was_parked_again_is_not_moved_even_with_no_failed_at(sql):
    sql(f"CREATE TABLE jobs ({LEAST}, touched integer)")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead', 0)")
    with opened(sql.url) as store:
        plan = parked(store)
        assert requeue(store, plan) == {}
        # SQLite keeps no row version, so there some column has to differ.
        sql(f"UPDATE jobs SET state = 'dead', touched = {int(not sql.is_postgres)}")
        assert requeue(store, plan) == store.apply(plan, DISCARD) == {"1": SkipReason.CHANGED}


def test_a_conflict_never_replaces_the_other_row(sqlite_url):
    with Sql(sqlite_url) as sql:
        sql(f"CREATE TABLE jobs ({LEAST}, UNIQUE (wire_name, state) ON CONFLICT REPLACE)")
        sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead'), (2, 'a', '{}', 'ready')")
        with opened(sqlite_url) as store:
            assert requeue(store) == {"1": SkipReason.CONFLICT}
        assert sql.column("SELECT id FROM jobs ORDER BY id") == [1, 2]


@pytest.mark.parametrize("rule", ["CASCADE", "SET NULL", "RESTRICT"])
def test_a_job_that_other_rows_refer_to_is_not_discarded(sql, rule):
    sql(f"CREATE TABLE jobs ({LEAST})")
    sql(f"CREATE TABLE notes (job integer REFERENCES jobs ON DELETE {rule})")
    sql("INSERT INTO jobs VALUES (1, 'a', '{}', 'dead'), (2, 'a', '{}', 'dead')")
    sql("INSERT INTO notes VALUES (1)")
    with opened(sql.url) as store:
        assert store.apply(parked(store), DISCARD) == {"1": SkipReason.PROTECTED}
    assert sql.column("SELECT id FROM jobs") == sql.column("SELECT job FROM notes") == [1]


def test_a_view_can_stand_for_the_table(postgres_url):
    with Sql(postgres_url) as sql:
        sql(f"CREATE TABLE work ({LEAST}); CREATE VIEW jobs AS SELECT * FROM work")
        sql("INSERT INTO work VALUES (1, 'a', '{}', 'dead')")
        with opened(postgres_url) as store:
            assert requeue(store) == {}
        assert sql.column("SELECT state FROM work") == ["ready"]


def test_a_sqlite_file_is_never_created(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be read as one" * 9)
    for name in ("missing.db", "notes.txt"):
        with pytest.raises(NoQueueFound), opened(f"sqlite:///{tmp_path / name}"):
            pass
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]


def test_a_sqlite_file_is_readable_after_its_writer_was_killed(sqlite_url, tmp_path):
    with Sql(sqlite_url) as sql:
        sql(f"CREATE TABLE jobs ({LEAST})")
        rows = [(n, json.dumps({"text": "x" * 500})) for n in range(500)]
        sql.many("INSERT INTO jobs VALUES (?, 'a', ?, 'dead')", rows)
    dying = """import os, sqlite3
db = sqlite3.connect("queue.db")
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE jobs SET state = 'ready'")
os._exit(0)"""
    subprocess.run([sys.executable, "-c", dying], check=True)
    assert (tmp_path / "queue.db-journal").exists()
    with opened(sqlite_url) as store:
        assert [(c.state, c.count) for c in store.counts(Selection())] == [(State.DEAD, 500)]


def test_a_table_that_keeps_no_finished_job_cannot_show_a_quiet_period(sql, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", sql.url)
    sql(f"CREATE TABLE jobs ({LEAST}, enqueued_at text)")
    sql("INSERT INTO jobs VALUES (1, 'other', '{}', 'ready', '2020-01-01')")

    assert jobctl("drain-status", "a").code == 3
    assert jobctl("drain-status", "a", "--quiet-for", "0").code == 0
    sql("UPDATE jobs SET state = 'done'")
    assert jobctl("drain-status", "a").code == 0


@pytest.mark.parametrize("role", ["lease_until", "heartbeat_at"])
def test_declared_columns_show_claims_holders_and_stalls(sql, role):
    sql(f"CREATE TABLE jobs ({LEAST}, owner text, beat timestamptz)")
    rows = [
        (1, "ready", None, None),
        (2, "ready", "w1", from_now(minutes=5).isoformat()),
        (3, "ready", "w2", from_now(minutes=-5).isoformat()),
        (4, "running", "w3", None),
        (5, "dead", "w4", from_now(minutes=-5).isoformat()),
    ]
    sql.many("INSERT INTO jobs VALUES (?, 'a', '{}', ?, ?, ?)", rows)
    span = 'silent_after = "2m"' * (role == "heartbeat_at")
    Path("jobctl.toml").write_text(
        f"""url = "{sql.url}"
        [table]
        {span}
        columns = {{lock = "owner", holder = "owner", {role} = "beat"}}"""
    )

    running = jobctl("list", "--state", "running", "--json").json["jobs"]
    fleet = jobctl("workers", "--json").json["workers"]

    assert {j["holder"]: j["stalled"] for j in running} == {"w1": False, "w2": True, "w3": None}
    assert {w["id"]: w["state"] for w in fleet} == {"w1": "live", "w2": "silent", "w3": "unknown"}
    assert jobctl("status", "--json").json["stalled"] == 1
    assert jobctl("list", "--state", "ready", "--json").json["total"] == 1
