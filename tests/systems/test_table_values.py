"""What the SQL backend reads is exactly what is stored: versions, and whole rows."""

from collections import Counter
from pathlib import Path

import orjson
import pytest

from jobctl.backends.sql import store as sql_store
from jobctl.errors import UsageError
from jobctl.formats.payload import MAX_DEPTH, version_of
from jobctl.model import DISCARD, PARKED, Selection, SkipReason
from tests.support.command import jobctl
from tests.support.sql import Sql
from tests.support.stores import opened, restore


def nested(depth):
    return '{"_v": 2, "a": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"


STAMPS = ["1", "2", "0", "-1", "2.0", "2e0", '"2"', "null", "true", "[2]", "{}", "9" * 30]
VALID = [
    *(f'{{"_v": {stamp}}}' for stamp in (*STAMPS, 2**31 - 1, 2**31)),
    *("{}", "[]", '["_v"]', '"_v"', "7", "null", '{"a": {"_v": 3}}', '{"a": "\\"_v\\": 3"}'),
    *('{"_v": 2, "_v": 3}', '{"\\u005fv": 4}', ' {"_v" :\n 5 }\n', '{"é": 1, "_v": 6}'),
    nested(MAX_DEPTH),
    '{"_v": 7, "a": [' + "{}, " * 900 + "{}]}",
]
TOO_DEEP = [nested(MAX_DEPTH + 1), nested(900)]
# Postgres cannot look inside these, though Python can read some.
REFUSED = ["", '{"_v": 2', "{'_v': 2}", '\ufeff{"_v": 2}', '{"_v": 2, "a": NaN}', "[" * 100_000]
ODD_ESCAPES = ['{"_v": 2, "a": "\\u0000"}', '{"_v": 2, "a": "\\ud800"}']


def store_payloads(sql, kind, payloads):
    sql(f"CREATE TABLE jobs (id integer PRIMARY KEY, wire_name text, payload {kind}, state text)")
    is_bytes = kind in ("bytea", "blob")
    payloads = [p.encode() if is_bytes and isinstance(p, str) else p for p in payloads]
    rows = [(n, str(n), payload) for n, payload in enumerate(payloads)]
    sql.many("INSERT INTO jobs VALUES (?, ?, ?, 'dead')", rows)


def assert_versions_agree(url):
    with opened(url) as store:
        jobs = list(store.jobs(Selection(), details=True))
        entries = [(job.id, job.version) for job in store.jobs(Selection())]
        counts = store.counts(Selection())
    expected = {job.wire_name: version_of(job.body) for job in jobs}
    assert {job.wire_name: job.version for job in jobs} == expected
    assert entries == [(job.id, job.version) for job in jobs]
    assert {each.wire_name: each.version for each in counts} == expected
    return expected


@pytest.mark.parametrize("kind", ["jsonb", "json", "text", "bytea"])
def test_postgres_counts_versions_by_itself_as_python_would(postgres_url, kind, monkeypatch):
    monkeypatch.delattr(sql_store, "tally")
    payloads = VALID if kind == "jsonb" else VALID + TOO_DEEP
    with Sql(postgres_url) as sql:
        store_payloads(sql, kind, payloads)
    assert len(assert_versions_agree(postgres_url)) == len(payloads)


def test_jsonb_past_the_limits_has_a_version_but_no_verdict(postgres_url):
    Path("app.py").write_text(
        "import dataclasses, jobctl\nregistry = jobctl.Registry()\n"
        "registry.payload('0', version=2, aliases=['1'])(dataclasses.make_dataclass('A', []))"
    )
    with Sql(postgres_url) as sql:
        store_payloads(sql, "jsonb", TOO_DEEP)

    jobs = jobctl("list", "--json", "--url", postgres_url, "--registry", "app:registry").json[
        "jobs"
    ]

    assert [(job["version"], job["verdict"]) for job in jobs] == [(2, "unchecked")] * 2


@pytest.mark.parametrize(
    ("engine", "kind", "odd"),
    [
        ("postgres", "json", ODD_ESCAPES),
        ("postgres", "text", REFUSED + ODD_ESCAPES),
        ("postgres", "bytea", [*REFUSED, b'{"a": "\xff"}', b"{}\0"]),
        ("sqlite", "text", REFUSED + ODD_ESCAPES),
        ("sqlite", "blob", [*REFUSED, b'{"a": "\xff"}', b"{}\0"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_corrupt_payload_stops_a_count(request, engine, kind, odd):
    url = request.getfixturevalue(f"{engine}_url")
    with Sql(url) as sql:
        for payload in odd:
            store_payloads(sql, kind, [*VALID, *TOO_DEEP, payload])
            assert len(assert_versions_agree(url)) == len(VALID + TOO_DEEP) + 1
            sql("DROP TABLE jobs")


@pytest.mark.parametrize("engine", ["postgres", "sqlite"])
def test_a_version_column_comes_before_the_payload(request, engine):
    url = request.getfixturevalue(f"{engine}_url")
    with Sql(url) as sql:
        sql("CREATE TABLE jobs (id int, wire_name text, payload text, state text, version int)")
        sql.many(
            """INSERT INTO jobs VALUES (?, 'a', '{"_v": 9}', 'dead', ?)""",
            list(enumerate([3, 0, None, -1, -2])),
        )
    with opened(url) as store:
        assert [job.version for job in store.jobs(Selection(), details=True)] == [
            3,
            1,
            9,
            None,
            None,
        ]
        counts = [(each.version, each.count) for each in store.counts(Selection(), timed=True)]
        assert Counter(counts) == Counter([(3, 1), (1, 1), (9, 1), (None, 2)])


WHOLE = {
    "postgres": """
        CREATE TABLE jobs (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, wire_name text, payload json,
            state text, amount numeric, ratio float8, raw bytea, tags text[], extra jsonb,
            wait interval, at timestamptz, twice bigint GENERATED ALWAYS AS (id * 2) STORED);
        INSERT INTO jobs (wire_name, payload, state, amount, ratio, raw, tags, extra, wait, at)
        VALUES ('a', '{"b":  1e400, "b": 1.10}', 'dead', 123456789012345678901234567890.000000001,
                0.1::float8 + 0.2, '\\x00ff', '{"a,b",NULL}', 'null', '-1 day 2 hours',
                '2026-02-03 04:05:06.789012+00')""",
    "sqlite": """
        CREATE TABLE jobs (id integer PRIMARY KEY, wire_name, payload, state, a, b, c, d, e,
                           twice AS (id * 2));
        INSERT INTO jobs VALUES (9223372036854775, 'a', '{"b":  1e400}', 'dead', 0.1 + 0.2, 9e999,
                                 x'00ff', CAST(x'61ff0062' AS text), 9223372036854775807)""",
}


@pytest.mark.parametrize("engine", WHOLE)
def test_a_row_comes_back_from_json_as_it_was(request, engine, monkeypatch):
    url = request.getfixturevalue(f"{engine}_url")
    with Sql(url) as sql:
        if engine == "sqlite":
            sql.connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        for statement in WHOLE[engine].split(";"):
            sql(statement)
        before = sql.everything()
        monkeypatch.setenv("PGOPTIONS", "-c DateStyle=SQL,DMY -c extra_float_digits=-3")
        with opened(url) as store:
            jobs = list(store.jobs(Selection(states=PARKED), details=True))
            archive = orjson.dumps(store.dump(jobs))
            assert store.apply(jobs, DISCARD) == {}
        monkeypatch.delenv("PGOPTIONS")
        with opened(url) as store:
            for change in ((b'"dead"', b'"ready"'), (b"row", b"x")):
                skips = restore(store, orjson.loads(archive.replace(*change)))
                assert skips == dict.fromkeys(orjson.loads(archive), SkipReason.CORRUPT)
            with pytest.raises(UsageError, match="archive has the column 'task'"):
                restore(store, orjson.loads(archive.replace(b'"wire_name"', b'"task"')))
            assert sql("SELECT id FROM jobs") == []
            assert restore(store, orjson.loads(archive)) == {}
        assert sql.everything() == before
