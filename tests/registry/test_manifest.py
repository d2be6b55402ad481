import enum
import json
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobctl import Registry
from jobctl.compat.manifest_diff import compare
from jobctl.config.registry_loader import combine
from jobctl.model import State
from tests.harnesses.table import TableOnSqlite
from tests.registry.helpers import (
    WELCOME,
    build_checker,
    changes,
    load,
    recorded,
    recorded_judge,
    rule,
    write,
)
from tests.support.command import jobctl

SEND = """
class Speed(enum.Enum):
    FAST = "fast"
    SLOW = "slow"
class Place(BaseModel):
    city: str
    street: str = ""
    within: "Place | None" = None

@registry.payload("send-email")
class Send(BaseModel):
    to: str
    subject: str = ""
    speed: Speed
    places: list[Place]
"""
OLD = {"to": "a", "subject": "s", "speed": "fast", "places": [{"city": "c", "street": "s"}]}
SUBJECT = '    subject: str = ""\n'
PARTS = """
from dataclasses import dataclass
class Card(BaseModel):
    kind: Literal["card"] = "card"
class Bank(BaseModel):
    kind: Literal["bank"] = "bank"
class Lenient(enum.Enum):
    A = "a"
    _missing_ = classmethod(lambda cls, value: cls.A)
class Point(NamedTuple):
    x: int
    y: int = 0
"""
UPCASTER = '@registry.upcaster("send-email", 1)\ndef _(old): return {**old, "cc": ""}\n'


def manifest(command, *more, registry="app:registry"):
    return jobctl("manifest", command, "--registry", registry, "--json", *more)


@pytest.mark.parametrize(
    ("edits", "verdict", "breaking"),
    [
        ({SUBJECT: SUBJECT + '    cc: str = ""\n'}, "ok", False),
        ({SUBJECT: ""}, "ok", False),
        ({"to: str": "to: str | int"}, "ok", False),
        ({'SLOW = "slow"': 'SLOW = "slow"\n    MID = "mid"'}, "ok", False),
        ({"subject": "title"}, "lossy", True),
        ({"street": "road"}, "lossy", True),
        ({"subject": "title", 'email")': 'email", retired=["subject"])'}, "ok", False),
        ({"to: str": "to: int"}, "undecodable", True),
        ({"city: str": "city: str = Field(min_length=2)"}, "undecodable", True),
        ({'"fast"': '"quick"'}, "undecodable", True),
        ({SUBJECT: SUBJECT + "    cc: str\n"}, "undecodable", True),
        ({SUBJECT: "    model_config = ConfigDict(extra='forbid')\n"}, "undecodable", True),
        ({"send-email": "Send-Email"}, "no-handler", True),
        ({'"send-email"': '"Send-Email", aliases=["send-email"]'}, "ok", False),
        ({'email")': 'email", version=2)'}, "undecodable", True),
        (
            {
                SUBJECT: SUBJECT + "    cc: str\n",
                'email")': 'email", version=2)',
                "class Speed": UPCASTER + "class Speed",
            },
            "ok",
            False,
        ),
    ],
)
def test_each_change(edits, verdict, breaking):
    write(SEND)
    assert manifest("write").code == 0
    before, source = Path("jobs.manifest.json").read_text(), SEND
    for old, new in edits.items():
        source = source.replace(old, new)
    assert rule(build_checker(source), "send-email", OLD).verdict == verdict
    checked = manifest("check")
    assert (checked.code, checked.json["breaking"]) == (1, breaking)
    assert all(each["fix"] for each in checked.json["findings"] if each["breaking"])
    assert Path("jobs.manifest.json").read_text() == before
    assert manifest("write").code == breaking
    assert (Path("jobs.manifest.json").read_text() == before) == breaking
    assert manifest("write", "--accept", "send-email").code == 0
    assert manifest("check").code == 0


def test_names_docstrings_and_order_change_nothing():
    write(SEND)
    manifest("write")
    path = Path("jobs.manifest.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    source = SEND.replace("Place", "Spot").replace("Speed", "Pace").replace(SUBJECT, "")
    write(source.replace("class Send(BaseModel):", 'class Mail(BaseModel):\n    "Hi"') + SUBJECT)
    assert manifest("check").code == 0


@pytest.mark.parametrize("field", [SUBJECT, '    street: str = ""\n'])
def test_a_removed_field_cannot_return_with_another_type(field):
    for source in (SEND, SEND.replace(field, "")):
        write(source)
        assert manifest("write").code == 0
    write(SEND.replace(field, field.replace('str = ""', "int = 0")))
    assert "returns with another type" in manifest("check").json["findings"][0]["detail"]
    write(SEND)
    assert manifest("write").code == 0
    assert "removed" not in Path("jobs.manifest.json").read_text()


@pytest.mark.parametrize(
    ("new", "breaking", "readers_first"),
    [
        ("to: str, title='', cc=None", False, True),
        ("to: str, title: str = ''", False, False),
        ("to: str, title='', **rest", False, True),
        ("to: str", True, False),
        ("to: int, title=''", True, False),
        ("title, to: str = ''", True, False),
        ("to: str, cc=None, title=''", True, True),
        ("to: str, *, title=''", True, False),
        ("to: str, subject='', **rest", True, True),
    ],
)
def test_a_handlers_signature_is_a_contract(new, breaking, readers_first):
    write("def send(to: str, title=''): pass", header="")
    manifest("write", registry="app")
    write(f"def send({new}): pass", header="")
    checked = manifest("check", registry="app")
    assert (checked.code, checked.json["breaking"]) == (1, breaking)
    assert checked.json["readers_first"] == readers_first


def test_a_moved_function_routes_while_its_old_module_imports_it():
    write("def send(to): pass", header="")
    manifest("write", registry="app")
    write("def send(to): pass", "mail.py", header="")
    write("from mail import send", header="")
    assert manifest("check", registry="app").code == 0


@pytest.mark.parametrize(
    ("old", "new", "readers_first"),
    [
        (SUBJECT, SUBJECT + '    cc: str = ""\n', False),
        ("    to: str\n", "", True),
        ("to: str", "to: str | None", True),
        ('SLOW = "slow"', 'SLOW = "slow"\n    MID = "mid"', True),
    ],
)
def test_check_says_when_readers_go_first(old, new, readers_first):
    found = changes(build_checker(SEND), build_checker(SEND.replace(old, new)))
    assert [(each.breaking, each.readers_first) for each in found] == [(False, readers_first)]


def test_what_is_not_drained_is_not_dropped(sqlite_url):
    table = TableOnSqlite(sqlite_url)
    table.add(State.READY, "welcome-email", [{"address": "a"}])
    write(WELCOME)
    manifest("write")
    write(WELCOME.replace('@registry.upcaster("email:welcome", 1)', ""))
    flags = ("--accept", "email:welcome", "--url", sqlite_url)
    refused = manifest("write", *flags)
    assert (refused.code, refused.json["not_drained"][0]["version"]) == (1, 1)
    table.work()
    assert "quiet period" in jobctl("manifest", "write", "--registry", "app:registry", *flags).text
    assert manifest("write", *flags, "--quiet-for", "0").json["written"]
    table.close()


def test_a_manifest_judges_without_the_code():
    judge = recorded_judge(build_checker(WELCOME + SEND))
    assert rule(judge, "send-email", OLD).verdict == "ok"
    assert rule(judge, "send-email", OLD | {"speed": "x"}).verdict == "undecodable"
    assert rule(judge, "send-email", OLD | {"places": [{"city": "", "x": 1}]}).verdict == "lossy"
    assert rule(judge, "welcome-email", {"address": "a"}).verdict == "unchecked"
    assert rule(judge, "welcome-email", {}, 4).verdict == "future-version"
    assert rule(judge, "gone", {}).verdict == "no-handler"
    for custom in ("AfterValidator(str.strip)", "BeforeValidator(lambda v: v)"):
        source = SEND.replace("to: str", f"to: Annotated[str, {custom}]")
        assert rule(recorded_judge(build_checker(source)), "send-email", OLD).verdict == "unchecked"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "not valid JSON"),
        ('{"name": "a-package"}', "not a jobctl manifest"),
        ('{"format": 2}', "Upgrade jobctl"),
        ('{"format": 1, "jobs": {"a": {"versions": {"1": {"$ref": "#/x"}}}}}', "not a schema"),
    ],
)
def test_a_bad_manifest_is_never_overwritten(text, message):
    write(SEND)
    Path("jobs.manifest.json").write_text(text)
    result = manifest("write")
    assert result.code == 2 and message in result.text
    assert Path("jobs.manifest.json").read_text() == text


def test_a_missing_manifest_or_one_compared_with_itself_is_no_pass():
    write(SEND)
    assert manifest("check").code == 1
    manifest("write")
    assert manifest("check", registry="jobs.manifest.json").code == 2


Letters = enum.Enum("Letters", {"A": "a", "B": "b"})
LEAVES = [
    (int, st.integers(-3, 3)),
    (Annotated[int, pydantic.Field(ge=0)], st.integers(0, 3)),
    (Annotated[int, pydantic.Field(gt=0, lt=3)], st.integers(1, 2)),
    (float, st.sampled_from([-1.5, 2])),
    (bool, st.booleans()),
    (str, st.text("abc", max_size=3)),
    (Annotated[str, pydantic.Field(max_length=1)], st.text("abc", max_size=1)),
    (date, st.just("2026-01-02")),
    (Letters, st.sampled_from("ab")),
    (Literal["a"], st.just("a")),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (Any, st.sampled_from([None, "x", [1], {"a": []}])),
]


def model_of(fields, closed):
    declared = {
        name: (kind, ... if needed else None) for name, ((kind, _), needed) in fields.items()
    }
    config = {"extra": "forbid" if closed else "ignore"}
    values = [
        {n: v for n, ((_, v), needed) in fields.items() if needed == x} for x in (True, False)
    ]
    model = pydantic.create_model("Payload", __config__=config, **declared)
    return model, st.fixed_dictionaries(values[0], optional=values[1])


def fields_of(kinds):
    return st.dictionaries(st.sampled_from("abc"), st.tuples(kinds, st.booleans()), min_size=1)


def containers(kinds):
    return st.one_of(
        kinds.map(lambda k: (list[k[0]], st.lists(k[1], max_size=2))),
        kinds.map(lambda k: (tuple[k[0], int], st.tuples(k[1], st.just(1)))),
        kinds.map(lambda k: (dict[str, k[0]], st.dictionaries(st.sampled_from("ax"), k[1]))),
        kinds.map(lambda k: (k[0] | None, st.none() | k[1])),
        st.builds(lambda a, b: (a[0] | b[0], a[1] | b[1]), kinds, kinds),
        st.builds(model_of, fields_of(kinds), st.booleans()),
    )


KINDS = st.recursive(st.sampled_from(LEAVES), containers, max_leaves=3)


def judge_for(model):
    registry = Registry()
    registry.payload("a")(model)
    return combine([registry])


@settings(max_examples=150)
@given(fields_of(KINDS), st.booleans(), st.data())
def test_a_change_that_is_not_breaking_leaves_old_payloads_decodable(fields, closed, data):
    name = data.draw(st.sampled_from("abc"))
    edited = {key: value for key, value in fields.items() if key != name}
    if data.draw(st.integers(0, 4)):
        kinds = KINDS | containers(st.just(fields[name][0])) if name in fields else KINDS
        edited[name] = (data.draw(kinds), data.draw(st.booleans()))
    model, payloads = model_of(fields, closed)
    old, new = judge_for(model), judge_for(model_of(edited, data.draw(st.booleans()))[0])
    assert changes(old, old) == []
    breaking = any(each.breaking for each in changes(old, new))
    from_file = recorded_judge(new)
    for payload in data.draw(st.lists(payloads, min_size=3, max_size=3)):
        text = json.dumps(payload)
        assert rule(old, "a", text).verdict != "undecodable"
        verdict = rule(new, "a", text).verdict
        assert breaking or verdict != "undecodable"
        assert rule(from_file, "a", text).verdict == verdict


@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        ("dict[str, int]", "dict[int, int]", {"x": 1}),
        ("dict[str, int]", "dict[uuid.UUID, int]", {"x": 1}),
        ("dict[str, int]", "dict[enum.IntEnum('Keys', 'A B'), int]", {"x": 1}),
        ("str", "Json", "{"),
        ("datetime.datetime", "AwareDatetime", "2026-01-02T03:04:05"),
        ("decimal.Decimal", "condecimal(gt=0)", "-1"),
        ("decimal.Decimal", "condecimal(multiple_of=5)", "1"),
        ("datetime.time", "datetime.time = Field(gt=datetime.time(5))", "01:00"),
        ("datetime.timedelta", "datetime.timedelta = Field(gt=datetime.timedelta(1))", "PT1S"),
        ("AnyUrl", "AnyHttpUrl", "ftp://a.test"),
        ("str", "Annotated[str, PlainValidator(int)]", "x"),
        ("constr(min_length=1)", "constr(min_length=1, strip_whitespace=True)", " "),
        ("Card | Bank", "Card | Bank = Field(discriminator='kind')", {}),
        ("Card | Bank | None", "Card | Bank | None = Field(discriminator='kind')", {}),
        ("Lenient", "enum.Enum('Strict', {'A': 'a'})", "x"),
    ],
)
def test_a_narrowing_that_plain_json_schema_misses(old, new, value):
    source = PARTS + '@registry.payload("a")\nclass A(BaseModel):\n    x: '
    before, after = build_checker(source + old), build_checker(source + new)
    assert rule(before, "a", {"x": value}).verdict == "ok"
    assert rule(after, "a", {"x": value}).verdict == "undecodable"
    assert rule(recorded_judge(after), "a", {"x": value}).verdict != "ok"
    assert changes(before, after)[0].breaking


def test_a_schema_damaged_by_hand_is_one_clear_error():
    write("@registry.payload('a')\nclass A(BaseModel):\n    to: str")
    jobctl("manifest", "write", "--registry", "app:registry")
    file = Path("jobs.manifest.json")
    file.write_text(file.read_text().replace('"string"', "[[]]"))

    result = jobctl("manifest", "check", "--registry", "app:registry")

    assert result.code == 2
    assert "Restore it" in result.err


def payload_of(fields, more="", head="class A(BaseModel)"):
    return f'{PARTS}@registry.payload("a"{more})\n{head}:\n    ' + fields.replace("; ", "\n    ")


@pytest.mark.parametrize(
    ("head", "old", "new", "stored"),
    [
        ("class A(BaseModel)", "x: int", "x: int; _cache: int = 0", {"x": 1}),
        ("class A(BaseModel)", "x: list[int]", "x: set[int]", {"x": [1, 1]}),
        ("class A(BaseModel)", "x: str", "x: SecretStr", {"x": "a"}),
        ("class A(BaseModel)", "x: tuple[int]", "x: Point", {"x": [1]}),
        *(
            (head, "x: int = 0", f"y: Annotated[int, Field({alias})] = 0", {"x": 1})
            for head in ("class A(BaseModel)", "@dataclass\nclass A")
            for alias in ("alias='x'", "validation_alias=AliasChoices('y', 'x')")
        ),
    ],
)
def test_a_safe_change_raises_no_alarm(head, old, new, stored):
    before, after = (build_checker(payload_of(each, head=head)) for each in (old, new))
    assert not any(each.breaking for each in changes(before, after))
    assert rule(after, "a", stored).verdict == "ok"
    assert rule(recorded_judge(after), "a", stored).verdict in ("ok", "unchecked")


@pytest.mark.parametrize(
    ("releases", "more", "breaking"),
    [
        (["subject: str = ''", "", "title: str | None = None"], "", True),
        (["subject: str", "subject: str; title: str = ''", "title: str = ''"], "", True),
        (["subject: str = ''", "", "title: str = ''"], ", retired=['subject']", False),
        (["subject: str = ''", "", "urgent: bool = False"], "", False),
        (["", "cc: str = ''", "cc: str = ''; bcc: str = ''", "cc: str = ''"], "", False),
        (["subject: str = ''; cc: str = ''", "cc: str = ''"], "", False),
    ],
)
def test_a_rename_is_seen_across_writes(releases, more, breaking):
    for fields in releases[:-1]:
        write(payload_of(f"id: int; {fields}"))
        assert manifest("write").code == 0
    write(payload_of(f"id: int; {releases[-1]}", more))
    assert manifest("check").json["breaking"] == breaking
    assert manifest("write", "--accept", "a").code == 0
    assert manifest("check").code == 0
    if breaking:
        write(payload_of(f"id: int; {releases[-1]}; footer: str = ''"))
        assert manifest("check").json["breaking"] is False


def test_a_field_that_moves_into_a_nested_type_is_a_rename():
    moved = SEND.replace(SUBJECT, "").replace("    city: str\n", "    city: str\n" + SUBJECT)
    found = changes(build_checker(SEND), build_checker(moved))[0]
    assert found.breaking and "'subject' looks renamed to 'places[].subject'" in found.detail


def test_the_order_of_a_procrastinate_tasks_parameters_is_free():
    source = """
        import procrastinate.testing
        app = procrastinate.App(connector=procrastinate.testing.InMemoryConnector())
        @app.task(name="send")
        def send({}): pass
    """
    before, after = (build_checker(source.format(p), "app:app") for p in ("a, b=1", "a, c=1, b=1"))
    assert [each.breaking for each in changes(before, after)] == [False]


@pytest.mark.parametrize(("default", "verdict"), [("", "undecodable"), (" = 0", "lossy")])
def test_dropping_a_fields_alias_is_breaking(default, verdict):
    field = "y: Annotated[int, Field(validation_alias=AliasChoices('y', 'x'))]"
    before, after = (build_checker(payload_of(each + default)) for each in (field, "y: int"))
    assert rule(after, "a", {"x": 1}).verdict == verdict
    assert changes(before, after)[0].breaking


def test_what_an_earlier_release_wrote_for_a_celery_app_opens_whole_and_is_up_to_date():
    shutil.copytree(Path(__file__).parent / "released", ".", dirs_exist_ok=True)

    # In a process of its own, since Celery shares the tasks of other tests with every new app.
    script = (
        "import jobctl.testing, shop\n"
        "jobctl.testing.check_contracts(shop.app, shop.registry, fixtures='payloads')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    judge = load("jobs.manifest.json")
    for name, version, payload, verdict in [
        ("pay", 2, {"cents": 1, "legacy": 1}, "unchecked"),  # it strips a text
        ("pay", 2, {"cents": 0}, "undecodable"),
        ("pay", 3, {}, "future-version"),
        ("ship", 1, {"lines": []}, "ok"),
        ("mail", 1, {"to": "a"}, "ok"),
        ("relay", 1, {"to": "a", "subject": "s"}, "lossy"),
        ("ignore", 1, {"to": "a", "subject": "s"}, "lossy"),
    ]:
        assert rule(judge, name, payload, version).verdict == verdict, name


def test_declaring_extra_keywords_is_recorded_and_breaks_nothing():
    handler = "def send(to, title='', **rest): pass"
    before = build_checker(handler, "app")
    assert rule(before, "app.send", {"to": "a", "trace": 1}).verdict == "lossy"
    old = recorded(before)

    new = recorded(build_checker(f"@jobctl.extra_keywords('trace')\n{handler}", "app"))

    assert [each.breaking for each in compare(old, new)] == [False]
