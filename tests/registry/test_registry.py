import dataclasses
import enum
import json
import subprocess
import sys
import typing
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest

import jobctl
from jobctl.errors import RegistryError
from jobctl.formats.payload import MAX_BYTES, TOO_LARGE
from jobctl.guards.admission import Gate
from jobctl.model import OK, Call, Opaque
from jobctl.registry.app_handlers import Handler
from jobctl.registry.job_decision import Decision
from jobctl.registry.signatures import Signature
from tests.registry.helpers import WELCOME, build_checker, rule

SECRET = "s3cret-value"


@pytest.fixture
def registry():
    build_checker(WELCOME)
    return sys.modules["app"].registry


def upcast_call(contract, call, version, signature=None):
    handler = Handler(contract.name, lambda: signature)
    return Decision(contract, version, handler, has_registry=True).arguments(call)


def test_importing_jobctl_loads_nothing_heavy():
    script = (
        "import sys, jobctl; assert 'pydantic' not in sys.modules; jobctl.Registry();"
        "heavy = {'typer', 'rich', 'sqlalchemy', 'psycopg', 'redis'} & sys.modules.keys();"
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("payload", "version", "verdict"),
    [
        ({"address": "a"}, 1, "ok"),
        ({"email": "a"}, 2, "ok"),
        ({"email": "a", "locale": "fr", "_v": 3, "legacy_id": 1}, 3, "ok"),
        ({"email": "a", "locale": "fr"}, 4, "future-version"),
        (b"\xff", 4, "future-version"),
        ({"email": "a"}, 3, "undecodable"),
        ({"adress": "a"}, 1, "undecodable"),
        ({"address": 5}, 1, "undecodable"),
        (b'{"address": ', 1, "undecodable"),
        (b"[]", 3, "undecodable"),
        ({"email": "a", "locale": "fr", "_v": "x"}, None, "undecodable"),
        (None, 1, "ok"),
        (TOO_LARGE, None, "unchecked"),
        (Call((), {"address": "a"}), 1, "ok"),
        (Call(({"address": "a"},), {}), 1, "ok"),
        (Call(("a", "fr"), {}), 3, "unchecked"),
        (Call((), {"email": Opaque("User"), "locale": "fr"}, has_opaque=True), 3, "unchecked"),
    ],
)
def test_verdicts_on_each_version(payload, version, verdict):
    judge = build_checker(WELCOME)
    assert rule(judge, "email:welcome", payload, version).verdict == verdict
    assert rule(judge, "welcome-email", payload, version).verdict == verdict
    assert rule(judge, "Email:Welcome", payload, version).verdict == "no-handler"


def test_a_registry_alone_says_what_it_leaves_out():
    judge = build_checker(WELCOME)
    assert "Handlers were not checked" in judge.caveats[0]
    assert judge.names_of("email:welcome") == ["email:welcome", "welcome-email"]
    assert judge.names_of("welcome-email") == ["welcome-email"]
    assert judge.schedules() is None


def test_decode_takes_the_version_from_the_caller_or_the_payload(registry):
    for payload, version in [
        (b'{"address": "a"}', None),
        ('{"address": "a"}', 0),
        ({"email": "a", "_v": 2}, None),
        ({"email": "a", "_v": 1}, 2),
    ]:
        decoded = registry.decode("email:welcome", payload, version=version)
        assert (decoded.email, decoded.locale) == ("a", "en")
    assert registry.encode(decoded) == {"email": "a", "locale": "en", "_v": 3}
    with pytest.raises(jobctl.NoHandler):
        registry.decode("gone", b"{}")
    with pytest.raises(jobctl.FutureVersion):
        registry.decode("email:welcome", {"_v": 4})
    with pytest.raises(jobctl.Undecodable, match="'address' is missing"):
        registry.decode("email:welcome", {})


class Colour(enum.Enum):
    RED = "red"


class Line(typing.TypedDict):
    sku: str
    note: typing.NotRequired[str]


FIELDS = {"n": int, "at": datetime, "id": UUID, "colour": Colour, "price": Decimal}
DEFINED = {name: (kind, ...) for name, kind in FIELDS.items()}
VALUES = {
    "n": 10**30,
    "at": datetime(2026, 1, 2, tzinfo=UTC),
    "id": UUID(int=1),
    "colour": Colour.RED,
    "price": Decimal("1.10"),
}
BEFORE = {"first": pydantic.model_validator(mode="before")(lambda cls, data: data)}


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.create_model("Plain", **DEFINED),
        pydantic.create_model("Checked", __validators__=BEFORE, **DEFINED),
        pydantic.create_model("Closed", __config__={"extra": "forbid"}, **DEFINED),
        dataclasses.make_dataclass("Data", FIELDS.items()),
        typing.TypedDict("Typed", FIELDS),
    ],
)
def test_each_kind_of_type_round_trips_and_is_strict(kind):
    registry = jobctl.Registry()
    registry.payload("a", version=2)(kind)
    stored = registry.encode(kind(**VALUES))
    assert registry.decode("a", json.dumps(stored)) == kind(**VALUES)
    assert registry.decode("a", VALUES, version=2) == kind(**VALUES)
    with pytest.raises(jobctl.Undecodable, match="'n' should be integer, found string"):
        registry.decode("a", stored | {"n": "1"})


def test_typed_dicts_nest():
    registry = jobctl.Registry()

    @registry.payload("order")
    class Order(typing.TypedDict, total=False):
        lines: typing.Required[list[Line] | None]
        gift: bool

    assert registry.decode("order", {"lines": [{"sku": "a"}], "x": 1}) == {"lines": [{"sku": "a"}]}
    with pytest.raises(jobctl.Undecodable, match=r"'lines\[\].sku' is missing"):
        registry.decode("order", {"lines": [{}]})


def test_encode_validates_a_dataclass():
    registry = jobctl.Registry()
    kind = registry.payload("a")(dataclasses.make_dataclass("Data", [("n", int)]))
    with pytest.raises(jobctl.Undecodable):
        registry.encode(kind("1"))


def test_a_direct_upcaster_wins_and_cannot_change_what_is_stored(registry):
    @registry.upcaster("email:welcome", 1, to=3)
    def _(old):
        return {"email": old["all"].pop(), "locale": "de"}

    stored = {"all": ["a"]}
    assert registry.decode("email:welcome", stored).locale == "de"
    assert stored == {"all": ["a"]}


MODEL = "\nclass B(BaseModel): pass"
FUNCTION = "\ndef f(old): return old"


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ('@registry.payload("email:welcome")' + MODEL, "registered twice"),
        ('@registry.payload("b", aliases=["welcome-email"])' + MODEL, "registered twice"),
        ('@registry.payload("b", version=0)' + MODEL, "not a version"),
        ("@registry.payload" + MODEL, "wire name is a string"),
        ('@registry.payload("b")\nclass B: pass', "must be a pydantic model"),
        ('@registry.payload("b")\nclass B(BaseModel): x: "Gone"', "Gone"),
        ('@registry.upcaster("gone", 1)' + FUNCTION, "has no payload"),
        ('@registry.upcaster("email:welcome", 3)' + FUNCTION, "leads nowhere"),
        ('@registry.upcaster("email:welcome", 1)' + FUNCTION, "declared twice"),
        (
            f'@registry.payload("b", version=3){MODEL}\n@registry.upcaster("b", 1){FUNCTION}',
            "2 to 3",
        ),
    ],
)
def test_an_inconsistent_registry_fails_to_load(addition, message):
    with pytest.raises(RegistryError, match=message):
        build_checker(WELCOME + addition)


@pytest.mark.parametrize(
    ("raised", "verdict"),
    [
        *((name, "undecodable") for name in ("KeyError", "TypeError", "ValueError")),
        *((name, "unchecked") for name in ("ConnectionError", "SystemExit")),
    ],
)
def test_an_upcasters_error_is_sorted_and_not_quoted(raised, verdict, capfd):
    judge = build_checker(f"""
        @registry.payload("a", version=2)
        class A(BaseModel): pass
        @registry.upcaster("a", 1)
        def _(old):
            print("noise")
            raise {raised}(old["x"])
    """)
    ruling = rule(judge, "a", {"x": SECRET})
    assert ruling.verdict == verdict
    assert SECRET not in ruling.detail
    assert capfd.readouterr() == ("", "noise\n")


NESTED = """
class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9
class Dog(BaseModel):
    kind: Literal["dog"]
class Node(BaseModel):
    name: str = ""
    children: list["Node"] = []

@registry.payload("a", retired=["old", "tree.legacy"])
class A(BaseModel):
    tree: Node | None
    scores: dict[str, int]
    by_id: dict[int, Node]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    title: str = Field("", validation_alias=AliasChoices("title", "subject"))
    code: Annotated[str, AfterValidator(lambda text: str(int(text)))]
"""
GOOD = {"tree": None, "scores": {}, "by_id": {}, "pet": {"kind": "dog"}, "code": "1"}


@pytest.mark.parametrize(
    ("change", "verdict", "detail"),
    [
        ({}, "ok", None),
        ({"_v": 1, "old": 1}, "ok", None),
        ({"subject": "x", "extra": 1}, "ok", None),
        ({"tree": {"legacy": 1}}, "ok", None),
        ({"pet": {"kind": "dog", "lifes": 1}}, "ok", None),
        ({"heading": SECRET}, "lossy", "'heading' is dropped while 'title'"),
        ({f"{SECRET}@example.com": 1}, "lossy", "'*' is dropped"),
        ({"tree": {"children": [{"label": "x"}]}}, "lossy", "'tree.children[].label'"),
        ({"by_id": {"7": {"label": "x"}}}, "lossy", "'by_id.*.label'"),
        ({"pet": {"kind": "cat", "lifes": 1}}, "lossy", "'pet.lifes'"),
        ({"scores": {SECRET: SECRET}}, "undecodable", "'scores.*' should be integer, found string"),
        ({"by_id": {SECRET: {}}}, "undecodable", "'by_id.*'"),
        ({"pet": {"kind": SECRET}}, "undecodable", "'pet' is not one of"),
        ({"pet": {"kind": "cat", "lives": SECRET}}, "undecodable", "'pet.lives' should be integer"),
        ({"code": SECRET}, "undecodable", "'code' is refused by a validator"),
    ],
)
def test_details_name_fields_and_never_values(change, verdict, detail):
    judge = build_checker(NESTED)
    for body in (GOOD | change, Call((), GOOD | change)):
        ruling = rule(judge, "a", body)
        assert ruling.verdict == verdict
        assert (detail in ruling.detail and SECRET not in ruling.detail) if detail else ruling is OK


def test_a_key_that_a_validator_reads_is_not_lost():
    judge = build_checker("""
        @registry.payload("a")
        class A(BaseModel):
            title: str = ""
            @model_validator(mode="before")
            @classmethod
            def rename(cls, data):
                data.get("heading")
                return {"title": data.get("subject", ""), **data}
    """)
    assert rule(judge, "a", {"subject": "x"}) is OK
    assert rule(judge, "a", {"heading": "x"}).verdict == "lossy"


def test_limits_and_large_numbers():
    judge = build_checker('@registry.payload("a")\nclass A(BaseModel):\n    x: Any\n    y: int = 0')
    for levels, verdict in [(150, "ok"), (200, "ok"), (202, "unchecked"), (100_000, "unchecked")]:
        body = '{"x":' + "[" * (levels - 1) + "]" * (levels - 1) + "}"
        assert rule(judge, "a", body).verdict == verdict, levels
    assert rule(judge, "a", b'{"x": "' + b"x" * MAX_BYTES + b'"}').verdict == "unchecked"
    assert rule(judge, "a", {"x": float("nan"), "y": 10**400}) is OK


def test_a_guard_gets_current_arguments_and_keeps_the_stored_ones(registry):
    contract = registry.contract("welcome-email")
    signature = Signature.of(lambda email, locale: None)
    stored = Call((), {"address": "a", "_v": 1})
    assert upcast_call(contract, stored, 1, signature) == Call((), {"email": "a", "locale": "en"})
    assert stored.kwargs == {"address": "a", "_v": 1}
    surplus = Call(("a",), {"locale": "fr", "legacy_id": 1})
    assert upcast_call(contract, surplus, 3, signature) == Call(("a",), {"locale": "fr"})
    sole = upcast_call(contract, Call(({"email": "a"},), {}), 2, Signature.of(lambda data: None))
    assert sole.args == ({"email": "a", "locale": "en"},)
    with pytest.raises(jobctl.FutureVersion):
        upcast_call(contract, stored, 4, signature)
    with pytest.raises(jobctl.Undecodable, match="takes no argument 'email'"):
        upcast_call(contract, stored, 1, Signature.of(lambda address, locale: None))


def test_a_producer_validates_and_learns_the_version(registry):
    stamp, signature = Gate(registry).stamp, Signature.of(lambda email, locale: None)
    assert stamp("email:welcome", Call(("a", "fr"), {}), signature) == 3
    assert stamp("email:welcome", Call(("fr",), {}, result_at=0), signature) == 3
    with pytest.raises(jobctl.Undecodable, match="'locale' is missing"):
        stamp("email:welcome", Call(("a",), {}), signature)


def test_a_guard_fills_declared_defaults():
    judge = build_checker(
        '@registry.payload("a")\nclass A(BaseModel):\n    at: datetime.datetime\n    n: int = 7'
    )
    now = datetime.now(UTC)
    call = upcast_call(judge.contracts["a"], Call((now,), {}), 1, Signature.of(lambda at, n: None))
    assert call == Call((now,), {"n": 7})


@pytest.mark.parametrize(
    "field", [(pydantic.SecretStr, ...), (str, pydantic.Field("", serialization_alias="y"))]
)
def test_encode_refuses_to_lose_a_value(field):
    registry = jobctl.Registry()
    kind = registry.payload("a")(pydantic.create_model("A", x=field))
    with pytest.raises(jobctl.Undecodable):
        registry.encode(kind(x="value"))


def test_a_field_hidden_from_schemas_reaches_the_handler():
    hidden = (pydantic.json_schema.SkipJsonSchema[int], 0)
    registry = jobctl.Registry()
    registry.payload("a")(pydantic.create_model("A", x=hidden))
    assert upcast_call(registry.contract("a"), Call((), {"x": 5}), 1).kwargs == {"x": 5}


class Sized(typing.TypedDict):
    size: int


class Tree(Sized):
    branches: typing.NotRequired[list["Tree"]]


def test_a_typeddict_may_contain_itself_and_sit_in_a_dataclass():
    registry = jobctl.Registry()
    registry.payload("a")(dataclasses.make_dataclass("Garden", [("tree", Tree)]))
    tree = {"size": 1, "branches": [{"size": 2}]}
    assert registry.decode("a", {"tree": tree}).tree == tree
    with pytest.raises(jobctl.Undecodable, match=r"tree\.branches\[\]\.size"):
        registry.decode("a", {"tree": {"size": 1, "branches": [{"size": "2"}]}})


def test_a_union_behind_a_before_validator_still_reads_json_forms():
    class Card(pydantic.BaseModel):
        expires: date
        number: int

    class Bank(pydantic.BaseModel):
        iban: str

    class Pay(pydantic.BaseModel):
        by: list[Card | Bank]
        _tidy = pydantic.model_validator(mode="before")(lambda stored: stored)

    registry = jobctl.Registry()
    registry.payload("a")(Pay)
    card = {"expires": "2030-01-02", "number": 1}
    assert registry.decode("a", {"by": [card]}).by[0].expires == date(2030, 1, 2)
    with pytest.raises(jobctl.Undecodable):
        registry.decode("a", {"by": [card, card | {"number": "1"}]})


def test_a_type_that_is_never_defined_is_named():
    with pytest.raises(RegistryError, match=r"payload of 'a' .* 'Missing' is not defined"):
        build_checker('@registry.payload("a")\nclass A(BaseModel):\n    x: "Missing"')


Item = typing.TypeVar("Item")


class Box(typing.TypedDict, typing.Generic[Item]):
    item: Item


def test_a_typeddict_may_be_generic_and_name_a_type_that_is_defined_later():
    registry = jobctl.Registry()
    registry.payload("a")(typing.TypedDict("Boxes", {"n": Box[int], "text": Box[str]}))
    assert registry.decode("a", {"n": {"item": 1}, "text": {"item": "a"}})["n"] == {"item": 1}
    with pytest.raises(jobctl.Undecodable, match=r"'n\.item' should be integer"):
        registry.decode("a", {"n": {"item": "a"}, "text": {"item": "a"}})
    judge = build_checker("""
        @registry.payload("a")
        class A(TypedDict, total=False):
            b: "Required[B]"
            c: int
        class B(TypedDict):
            n: int
    """)
    assert rule(judge, "a", {"b": {"n": 1}}) is OK
    assert rule(judge, "a", {"b": {}}).verdict == "undecodable"
    assert rule(judge, "a", {"c": 1}).verdict == "undecodable"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14 on")
@pytest.mark.parametrize(
    "head", ["class A(BaseModel)", "class A(TypedDict)", "@dataclasses.dataclass\nclass A"]
)
def test_a_deferred_annotation_may_name_a_later_type(head):
    judge = build_checker(f'@registry.payload("a")\n{head}:\n b: B\nclass B(BaseModel):\n n: int')
    assert rule(judge, "a", {"b": {"n": 1}}) is OK
    assert rule(judge, "a", {"b": {}}).verdict == "undecodable"
