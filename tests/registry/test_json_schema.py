"""A folder of JSON Schema files as a registry."""

import json
import shlex
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from jobctl.errors import RegistryError
from jobctl.model import Call, State
from tests.contract.shortcuts import listed
from tests.harnesses.table import TableOnSqlite
from tests.registry.helpers import changes, load, recorded_judge, rule, write
from tests.support.command import jobctl

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(*required, **fields):
    return {"type": "object", "properties": fields, "required": list(required)}


def tagged(tag, **fields):
    return record("kind", *fields, kind={"const": tag}, **fields)


def save(files):
    for name, schema in files.items():
        path = Path("schemas", f"{name}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(schema if isinstance(schema, str) else json.dumps(schema))


def checker_of(schema):
    save({"job": schema})
    return load("schemas")


@pytest.fixture
def queue(sqlite_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", sqlite_url)
    with closing(TableOnSqlite(sqlite_url)) as harness:
        yield harness


# A schema, a payload that it takes, one that it refuses, and what is said of that one.
SPELLINGS = [
    (record("a", a=TEXT), {"a": "x", "_v": 1}, {}, "field 'a' is missing (string)"),
    *(
        (record(a=nullable), {"a": None}, {"a": 7}, "field 'a' should be string or null, found int")
        for nullable in (
            {"type": ["string", "null"]},
            {"anyOf": [TEXT, NULL]},
            {"oneOf": [TEXT, NULL]},
            {**TEXT, "nullable": True},
        )
    ),
    (
        record(a={"type": ["string", "null"], "enum": ["x", None]}),
        {"a": None},
        {"a": "secret"},
        "field 'a' is not one of the allowed values",
    ),
    (
        record(n=NUMBER, kids={"type": "array", "items": {"$ref": "#"}}),
        {"kids": [{"n": 1, "kids": []}]},
        {"kids": [{"n": "secret"}]},
        "field 'kids[].n' should be integer, found string",
    ),
    (
        DRAFT_7
        | record(a={"allOf": [{"$ref": "#/definitions/A%20B"}], "description": "d"})
        | {"definitions": {"A B": TEXT}},
        {"a": "x"},
        {"a": 1},
        "field 'a' should be string",
    ),
    (
        {"$id": "https://example.com/job", "$ref": "#a", "$defs": {"A": {"$anchor": "a"} | TEXT}},
        '"x"',
        {},
        "payload should be string, found object",
    ),
    *(
        (draft | record(a={"type": "array", **pair}), {"a": ["x", 1]}, {"a": ["x", 1, 2]}, "maxI")
        for draft, pair in (
            (DRAFT_7, {"items": [TEXT, NUMBER], "additionalItems": False}),
            (DRAFT_2019, {"items": [TEXT, NUMBER], "additionalItems": False}),
            ({}, {"prefixItems": [TEXT, NUMBER], "items": False}),
        )
    ),
    (
        record(a={"type": "object", "additionalProperties": NUMBER}),
        {"a": {"k": 1}},
        {"a": {"secret": "x"}},
        "field 'a.*' should be integer",
    ),
    (
        {"type": "object", "patternProperties": {r"^\d+$": TEXT}, "additionalProperties": False},
        {"1": "x", "_v": 1},
        {"secret": "x"},
        "fails the check pattern",
    ),
    (
        record("id", id=NUMBER) | {"oneOf": [tagged("a", x=TEXT), tagged("b", y=NUMBER)]},
        {"id": 1, "kind": "b", "y": 1},
        {"id": 1, "kind": "b", "y": "secret"},
        "field 'y' should be integer",
    ),
    (record(a=NUMBER | {"format": "uint8"}), {"a": 255}, {"a": 256}, "maximum 255"),
    (
        record(a=TEXT | {"format": "date-time"}),
        {"a": "2030-01-01T00:00:00.1234567"},
        {"a": "secret"},
        "format date-time",
    ),
    (record(a=TEXT | {"pattern": "^(?!s)"}), {"a": "x"}, {"a": "secret"}, "check pattern"),
    (record(a=TEXT) | {"additionalProperties": False}, {"_v": 1}, {"b": 1}, "'b' is not allowed"),
]


@pytest.mark.parametrize(("schema", "good", "bad", "detail"), SPELLINGS)
def test_each_spelling_gives_one_answer_from_the_folder_and_its_manifest(schema, good, bad, detail):
    from_folder = checker_of(schema)

    for checker in (from_folder, recorded_judge(from_folder)):
        assert rule(checker, "job", good).verdict == "ok"
        refused = rule(checker, "job", bad)
        assert refused.verdict == "undecodable"
        assert detail in refused.detail
        assert "secret" not in refused.detail
    assert changes(from_folder, load("schemas")) == []


def test_the_files_give_the_names_and_versions():
    save({"a%2Fb": record("old", old=TEXT), "a%2Fb.v3": record("new", new=TEXT, cc=TEXT)})
    cases = [
        ("a/b", {"old": "x"}, 1, "ok"),
        ("a/b", Call((), {"new": "x"}), 3, "ok"),
        ("a/b", {"new": "x"}, 1, "undecodable"),
        ("a/b", {"new": "x"}, 2, "undecodable"),
        ("a/b", "{", 3, "undecodable"),
        ("a/b", {"new": "x"}, 4, "future-version"),
        ("a/b", {"new": "x", "copy": "y"}, 3, "lossy"),
        ("a/b", Call(["x"], {}), 3, "unchecked"),
        ("A/b", {}, 1, "no-handler"),
    ]

    for checker in (load("schemas"), recorded_judge(load("schemas"))):
        assert [rule(checker, *case[:3]).verdict for case in cases] == [c[3] for c in cases]


def test_a_folder_outranks_a_manifest_and_shares_no_name_with_other_code():
    save({"job": record(a=TEXT)})
    jobctl("manifest", "write", "--registry", "schemas")
    save({"job": record(a=NUMBER)})
    write("@registry.payload('job')\nclass Job(BaseModel): ...")

    assert rule(load("jobs.manifest.json", "schemas"), "job", {"a": 1}).verdict == "ok"
    with pytest.raises(RegistryError, match="in two of the registries"):
        load("app:registry", "schemas")
    with pytest.raises(RegistryError, match="Give its folder"):
        load("schemas/job.json")


def test_beside_a_module_the_arguments_must_fit_the_handler_too():
    save({"app.send": record("to", to=TEXT, cc=TEXT)})
    write("def send(to): ...")
    checker = load("app", "schemas")
    bodies = [Call(["a"], {}), Call([1], {}), Call((), {"to": "a", "cc": "b"})]

    verdicts = [rule(checker, "app.send", body).verdict for body in bodies]

    assert verdicts == ["ok", "undecodable", "undecodable"]


def test_a_retired_key_is_no_loss():
    checker = checker_of(record(a=TEXT) | {"x-retired": ["fax"]})

    assert rule(checker, "job", {"fax": 1}).verdict == "ok"
    assert rule(checker, "job", {"b": 1}).verdict == "lossy"


def test_a_reference_reaches_another_file_by_its_path_or_id():
    by_path, by_id = {"$ref": "shared/types.json#/$defs/a"}, {"$ref": "urn:shop:count"}
    save({"shared/types": {"$defs": {"a": TEXT}}, "shared/n": {"$id": "urn:shop:count"} | NUMBER})
    checker = checker_of({"$id": "https://example.com/job"} | record(a=by_path, b=by_id))

    assert list(checker.contracts) == ["job"]
    assert rule(checker, "job", {"a": "x", "b": 1}).verdict == "ok"
    assert rule(checker, "job", {"a": 1, "b": "x"}).detail.count("should be") == 2


def test_a_url_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.json"
        for schema in (record(a={"$ref": url}), {"$schema": url}):
            with pytest.raises(RegistryError, match=r"job\.json"):
                checker_of(schema)
        with pytest.raises(BlockingIOError):
            server.accept()


def chain(length):
    links = {str(n): record(next={"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): TEXT}}


BAD_FILES = {
    "not valid JSON": "{",
    "not a JSON Schema": {"to": "a"},
    "not a valid JSON Schema (at /properties/a/type)": record(a={"type": "text"}),
    "which does not exist": {"$ref": "#/$defs/gone"},
    "which is not in": {"$ref": "../outside.json"},
    "draft 7, 2019-09 or 2020-12": {"$schema": "http://json-schema.org/draft-04/schema#"},
    "regex": {"pattern": "("},
    "limit of 200 levels": '{"items":' * 300 + "{}" + "}" * 300,
    "limit of 250 levels": chain(300),
    "limit of 4 MiB": {"type": "string", "description": "x" * 5_000_000},
    "limit of 50,000 types": {
        "allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(30)]
    },
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_error_that_names_it(message):
    Path("outside.json").write_text("{}")
    save({"job": BAD_FILES[message]})

    result = jobctl("manifest", "write", "--registry", "schemas")

    assert result.code == 3
    assert message in result.text
    assert "job.json" in result.text


def test_an_empty_folder_is_an_error_and_one_with_python_is_a_package():
    Path("schemas").mkdir()
    with pytest.raises(RegistryError, match="schemas holds no JSON Schema files"):
        load("schemas")

    write("def send(to): ...", "schema_jobs/mail.py")
    Path("schema_jobs/data.json").write_text("{}")
    assert rule(load("schema_jobs"), "schema_jobs.mail.send", {"to": 1}).verdict == "ok"


@pytest.mark.parametrize(
    ("pattern", "length", "verdict"),
    [
        ("^(a+)+b$", 100_000, "undecodable"),
        (r"^(a|a?)+\1b$", 60, "unchecked"),
        ("(?=a)a*b", 100_000, "unchecked"),
    ],
)
def test_a_pattern_that_backtracks_does_not_hang(pattern, length, verdict):
    checker = checker_of(record(a=TEXT | {"pattern": pattern}))

    assert rule(checker, "job", {"a": "a" * length}).verdict == verdict
    assert rule(checker, "job", {"a": "aab"}).verdict == "ok"


def test_a_fault_deep_in_a_union_that_contains_itself_is_found():
    members = [record("kind", kind={"const": n}, next={"$ref": "#"}) for n in (1, 2)]
    payload = {"kind": 3}
    for _ in range(60):
        payload = {"kind": 2, "next": payload}

    result = rule(checker_of({"anyOf": members}), "job", payload)

    assert result.detail.endswith("next.kind' is not one of the allowed values")


@pytest.mark.parametrize(
    ("before", "after", "breaking", "detail"),
    [
        (TEXT, {"type": ["string", "null"]}, False, "takes values that the previous release"),
        ({"type": ["string", "null"]}, TEXT, True, "changes from string or null to string"),
        (NUMBER | {"format": "int32"}, NUMBER | {"format": "int64"}, False, "takes values"),
        (NUMBER | {"format": "int64"}, NUMBER | {"format": "int32"}, True, "is narrowed"),
        ({"enum": ["x", "y"]}, {"oneOf": [{"const": "x"}]}, True, "no longer takes 'y'"),
        (record(x=TEXT), record(y=TEXT), True, "'a.x' looks renamed to 'a.y'"),
        (record(x=TEXT), record(x=TEXT) | {"additionalProperties": False}, True, "unknown keys"),
        ({"allOf": [record(x=TEXT)]}, {"allOf": [record(x=TEXT), record("x")]}, True, "required"),
        (TEXT, TEXT | {"not": {"const": "x"}}, True, "`not` that jobctl cannot classify"),
        ({"type": "array"}, {"type": "array", "uniqueItems": True}, True, "cannot classify"),
        (
            {"if": TEXT, "then": {"minLength": 1}},
            {"if": TEXT, "then": {"minLength": 2}},
            True,
            "`if` that jobctl cannot classify",
        ),
        (
            {"anyOf": [TEXT, {"type": "number"}]},
            {"oneOf": [NUMBER, TEXT, {"type": "number"}]},
            True,
            "`oneOf` that jobctl cannot classify",
        ),
    ],
)
def test_a_change_is_classified_by_field(before, after, breaking, detail):
    [change, *_] = changes(checker_of(record(a=before)), checker_of(record(a=after)))

    assert (change.breaking, change.field[0]) == (breaking, "a")
    assert detail in change.detail
    assert "upcaster" not in change.fix


def test_another_spelling_or_a_new_description_is_no_change():
    before = checker_of(record(a={"type": ["string", "null"]}))
    after = record(a={"anyOf": [{"$ref": "#/$defs/T"}, NULL]}) | {"$defs": {"T": TEXT}}

    assert changes(before, checker_of(after | {"description": "new"})) == []


def test_a_change_to_an_older_version_is_seen():
    before = checker_of(record(a=TEXT))
    save({"job.v2": record("b", b=TEXT)})
    both = load("schemas")
    assert [each.detail for each in changes(before, both)] == ["new version 2"]

    for old in (before, both):
        change = changes(old, checker_of(record(a=NUMBER)))[0]
        assert change.breaking
        assert change.detail == "in version 1, field 'a' changes from string to integer"


def test_a_manifest_cannot_pass_a_payload_by_a_rule_that_it_lacks():
    checker = checker_of(record(a={"not": {"const": 1}}))

    assert rule(checker, "job", {"a": 1}).verdict == "undecodable"
    assert rule(recorded_judge(checker), "job", {"a": 1}).verdict == "unchecked"


def decoder(answer):
    Path("decode.py").write_text(
        f"import sys, json\nfor line in sys.stdin: print(json.dumps({{'verdict': {answer}}}))"
    )
    return f"exec:{shlex.quote(sys.executable)} decode.py"


def test_beside_a_decoder_the_schemas_add_names_and_lossy():
    save({"job": record("a", a=TEXT), "bad": record()})
    command = decoder("'undecodable' if '\"bad\"' in line else 'ok'")

    with closing(load("schemas", command)) as checker:
        assert rule(checker, "job", {"a": None}).verdict == "ok"
        assert rule(checker, "job", b"\xffencrypted").verdict == "ok"
        assert rule(checker, "job", {"b": "x"}).verdict == "lossy"
        assert rule(checker, "bad", {}).verdict == "undecodable"
        assert rule(checker, "gone", {}).verdict == "no-handler"


@pytest.mark.parametrize("command", ["exec:false", "missing file", "always ok"])
def test_a_broken_decoder_is_found_with_no_job_waiting(queue, command):
    command = {
        "missing file": f"exec:{shlex.quote(sys.executable)} gone.py",
        "always ok": decoder("'ok'"),
    }.get(command, command)

    for words in (["decode"], ["preflight", "--ignore", "unseen"], ["check"]):
        assert jobctl(*words, "--registry", command).code == 3
    findings = jobctl("doctor", "--json", "--registry", command).json["findings"]
    assert [each["level"] for each in findings if each["topic"] == "registry"] == ["problem"]


def test_every_command_works_from_a_folder(queue, monkeypatch):
    monkeypatch.setenv("JOBCTL_REGISTRY", "schemas")
    save({"job": record("old", old=record("zip", zip=TEXT)), "job.v2": record("to", to=TEXT)})
    queue.add(State.READY, "job", [{"old": {"zip": "secret"}}])
    queue.add(State.READY, "job", [{"to": "secret"}], version=2)
    [good, bad] = queue.add(queue.stranded, "job", [{"to": "a"}, {"address": "b"}], version=2)

    for words in ("manifest write", "manifest check", "fixtures capture", "fixtures check"):
        assert jobctl(*words.split()).code == 0, words
    assert jobctl("preflight").code == 0
    assert json.loads(Path("tests/payloads/job/v1.json").read_text()) == {"old": {"zip": "text 1"}}
    assert jobctl("requeue", "--yes", "--json").json["requeued"] == 1
    assert [job["id"] for job in listed("--state", queue.stranded)] == [bad]
    edit = ("edit", "--yes", "--json")
    assert jobctl(*edit, "--id", good, "--set-arg=to=7").json["edited"] == 0
    assert jobctl(*edit, "--id", bad, "--rename-arg=address=to").json["edited"] == 1
    assert jobctl("requeue", "--yes", "--json").json["requeued"] == 1
    assert jobctl("check", "--json").json["metrics"]["will-fail"] == 0

    Path("schemas/job.json").unlink()
    assert jobctl("check", "--json").json["metrics"]["will-fail"] == 1
    assert jobctl("preflight").code == 1


def test_the_library_is_loaded_only_for_schemas():
    write("")
    source = (
        "import sys, pathlib, jobctl.guards.celery, jobctl.testing\n"
        "from jobctl.config.registry_loader import load_checker\n"
        "load_checker(['app:registry'], folder=pathlib.Path.cwd(), timeout=9)\n"
        "assert 'jsonschema_rs' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], check=True)
