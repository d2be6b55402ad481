import json
import sys
from contextlib import closing
from pathlib import Path

import pytest

from jobctl.compat.fixture_capture import FixtureCollector
from jobctl.compat.fixtures import check_fixtures
from jobctl.model import Call, Job, State
from jobctl.testing import check_contracts
from tests.harnesses.table import TableOnSqlite
from tests.registry.helpers import WELCOME, build_checker, write
from tests.support.command import jobctl

FOLDER = Path("tests/payloads")
ORDER = """
class Line(BaseModel):
    sku: str = Field(pattern=r"^sku_[A-Z]{3}\\d+$")
    count: int = Field(ge=100, multiple_of=10)
    share: float = Field(gt=0, lt=1)

@registry.payload("order")
class Order(BaseModel):
    id: uuid.UUID
    at: AwareDatetime
    price: decimal.Decimal
    speed: Literal["fast", "slow"]
    lines: list[Line]
    by_user: dict[str, list[int]]
    by_id: dict[int, str]
    extra: Any
    email: str
    note: str | None = Field(None, min_length=12)
"""
REAL = {
    "id": "7f9c24e5-2f0a-4b1d-9c3e-5a6b7c8d9e0f",
    "at": "2026-03-04T05:06:07+02:00",
    "price": "4817.25",
    "speed": "slow",
    "lines": [{"sku": "sku_QZX4817", "count": 48170, "share": 0.4817}] * 20,
    "by_user": {"marguerite": [4817]},
    "by_id": {"4817": "marguerite"},
    "extra": {"marguerite": {"pin": 4817}},
    "email": "marguerite@corp.test",
}


@pytest.fixture
def table(sqlite_url, monkeypatch):
    monkeypatch.setenv("JOBCTL_URL", sqlite_url)
    with closing(TableOnSqlite(sqlite_url)) as harness:
        yield harness


def fixtures(command, *more):
    return jobctl("fixtures", command, "--registry", "app:registry", "--json", *more)


def save(name, text):
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
    (FOLDER / name).write_bytes(text.encode())


def test_capture_saves_each_shape_once_and_none_of_the_data(table):
    write(ORDER)
    other_data = REAL | {"by_user": {"b": [1], "c": [2]}, "speed": "fast"}
    table.add(State.READY, "order", [REAL, other_data, REAL | {"note": "marguerite was here"}, {}])
    result = fixtures("capture")
    assert result.json["written"] == [f"{FOLDER}/order/v1.json", f"{FOLDER}/order/v1-2.json"]
    assert (result.code, result.json["skipped"][0]["count"]) == (0, 1)
    saved = "".join(Path(each).read_text() for each in result.json["written"])
    assert not [w for w in ("marguerite", "4817", "QZX", "7f9c", "2026", "corp") if w in saved]
    first = json.loads((FOLDER / "order/v1.json").read_text())
    assert first["speed"] == "slow" and first["email"].endswith("@example.com")
    assert fixtures("check").code == 0
    assert fixtures("capture").json["written"] == []


def test_raw_keeps_values_and_a_name_stays_in_the_folder(table):
    names = ["../../out", "..", "/etc/x", "a%2Fb"]
    for name in [*names, "n" * 300]:
        table.add(State.READY, name, [REAL])
    result = jobctl("fixtures", "capture", "--raw", "--json")
    assert (result.code, len(result.json["written"])) == (1, 4)
    for path in map(Path, result.json["written"]):
        assert path.resolve().parent.parent == FOLDER.resolve()
        assert json.loads(path.read_text()) == REAL
    write("")
    assert {each["wire_name"] for each in fixtures("check").json["findings"]} == set(names)


def test_a_payload_with_no_stand_ins_is_reported_and_not_leaked(table):
    write("""
        @registry.payload("pay")
        class Pay(BaseModel):
            card: str
            @field_validator("card")
            def checksum(cls, card):
                assert int(card) % 97 == 64
                return card
    """)
    table.add(State.READY, "pay", [{"card": "4817"}])
    result = jobctl("fixtures", "capture", "--registry", "app:registry")
    assert result.code == 1 and "--raw" in result.text
    assert not FOLDER.exists()


def test_old_versions_keep_the_keys_that_upcasters_read(table):
    write(WELCOME.replace('old["address"]', 'old["user"]["mail"]'))
    table.add(State.DEAD, "welcome-email", [{"user": {"mail": "m@corp.test", "marguerite": 1}}])
    table.add(State.READY, "email:welcome", [{"email": "a"}], version=2)
    assert fixtures("capture").code == 0
    assert "marguerite" not in (FOLDER / "welcome-email/v1.json").read_text()
    assert json.loads((FOLDER / "email:welcome/v2.json").read_text())["_v"] == 2
    [finding] = fixtures("check").json["findings"]
    assert (finding["verdict"], finding["version"]) == ("missing", 3)


def test_positional_arguments_stay_positional():
    judge = build_checker("def add(a, b: Literal['x', 'y'], c): pass", "app")
    call = Call(["marguerite", "y"], {}, result_at=-1)
    FixtureCollector(judge, FOLDER, raw=False).add([Job.bare("app.add", 1, call)])
    assert json.loads((FOLDER / "app.add/v1.json").read_text())["args"] == ["text 1", "y"]
    assert check_fixtures(judge, FOLDER) == (1, [])
    assert check_fixtures(build_checker("def add(a, b): pass", "app"), FOLDER).breaking


@pytest.mark.parametrize(
    ("name", "text", "code", "message"),
    [
        ("a/v1.json", '\ufeff{\r\n"title": "x"}\r\n', 0, "all decode"),
        ("a/v1.json", '{"subject": "x"}', 1, "lossy"),
        ("a/v1.json", '{"title": ', 1, "undecodable"),
        ("a/v1.json", '{"_jobctl": 1, "args": [1]}', 3, "unchecked"),
        ("a/v1.json", '{"_jobctl": 2}', 2, "Upgrade"),
        ("a/first.json", "{}", 2, "not named like a fixture"),
        ("a/README.md", "", 1, "no fixture covers"),
    ],
)
def test_check(name, text, code, message):
    write('@registry.payload("a")\nclass A(BaseModel):\n    title: str = ""')
    save(name, text)
    result = jobctl("fixtures", "check", "--registry", "app:registry")
    assert result.code == code and message in result.text


def test_no_fixtures_is_no_pass():
    write("")
    assert fixtures("check").code == 1


def test_one_line_runs_both_gates():
    source = '@registry.payload("a")\nclass A(BaseModel):\n    subject: str = ""'
    build_checker(source)
    with pytest.raises(AssertionError, match=r"(?s)does not exist.*no fixture covers"):
        check_contracts(sys.modules["app"].registry)
    jobctl("manifest", "write", "--registry", "app:registry")
    save("a/v1.json", '{"subject": "x"}')
    check_contracts(sys.modules["app"].registry)
    build_checker(source.replace("subject", "title"))
    with pytest.raises(AssertionError, match=r"(?s)looks renamed.*lossy"):
        check_contracts(sys.modules["app"].registry)


@pytest.mark.parametrize(
    "kind", ["A(RootModel[dict[str, int]]): pass", "A(BaseModel, extra='allow'): n: int = 0"]
)
def test_keys_at_the_top_can_be_data_too(kind):
    judge = build_checker(f'@registry.payload("a")\nclass {kind}')
    FixtureCollector(judge, FOLDER, raw=False).add([Job.bare("a", 1, '{"marguerite": 4817}')])
    assert json.loads((FOLDER / "a/v1.json").read_text()) == {"key 1": 2}


def test_capture_needs_no_registry_and_one_given_later_makes_up_for_it(table):
    table.add(State.READY, "a", [{"to": "marguerite@corp.test", "speed": "slow"}])
    result = jobctl("fixtures", "capture")
    assert result.code == 0 and "--registry" in result.err
    saved = json.loads((FOLDER / "a/v1.json").read_text())
    assert saved == {"to": "user1@example.com", "speed": "text 2"}
    write('@registry.payload("a")\nclass A(BaseModel):\n    to: str\n    speed: Literal["slow"]')
    assert fixtures("capture").json["written"] == [f"{FOLDER}/a/v1-2.json"]
    assert [each["file"] for each in fixtures("check").json["findings"]] == [f"{FOLDER}/a/v1.json"]


@pytest.mark.parametrize("kind", ["Limits", "dict[Literal['total'], int]"])
def test_keys_that_were_data_in_an_older_version_are_replaced(kind):
    judge = build_checker(f"""
        class Limits(BaseModel):
            total: int
        @registry.payload("a", version=2)
        class A(BaseModel):
            limits: {kind}
        @registry.upcaster("a", 1)
        def _(old):
            return {{"limits": {{"total": sum(old["limits"].values())}}}}
    """)
    stored = '{"limits": {"marguerite": 4817}}'
    FixtureCollector(judge, FOLDER, raw=False).add([Job.bare("a", 1, stored)])
    assert json.loads((FOLDER / "a/v1.json").read_text()) == {"limits": {"key 1": 2}}


@pytest.mark.parametrize("text", ['{"n": 1}', '{"_jobctl": 1, "kwargs": {"n": 1}}'])
def test_a_fixture_may_state_its_format_and_its_name_may_end_in_json(text):
    judge = build_checker('@registry.payload("export.json")\nclass A(BaseModel):\n    n: int')
    save("export.json/v1.json", text)
    assert check_fixtures(judge, FOLDER) == (1, [])
