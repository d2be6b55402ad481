"""The cost of a schema follows the number of its types, and not of the paths between them.

Each command runs in a process of its own, with limits that exponential work would pass.
"""

import json
import resource
from contextlib import closing
from pathlib import Path

import pytest

from jobctl.model import State
from tests.harnesses.table import TableOnSqlite
from tests.registry.helpers import write
from tests.support.command import installed

MANIFEST = Path("jobs.manifest.json")
CODE = ("--registry", "app:registry")
RECORD = ("--registry", MANIFEST)


def limited(*arguments):
    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # so that a failure ends

    return installed(*arguments, preexec_fn=set_limits)


def union_of_ten(head="class T{n}(BaseModel)", member="Union[{names}]"):
    """Ten types, each with a list of any of the ten."""
    names = ", ".join(f"'T{n}'" for n in range(10))
    template = (
        f"{head}:\n    kind: Literal['t{{n}}']\n    children: list[{member}]\n"
        "    note{n}: str = ''\n"
    )
    return "".join(template.format(n=n, names=names) for n in range(10))


def fields_of_ten():
    """Ten types, each with a field for each of the ten."""
    fields = "".join(f"    f{n}: Optional['T{n}'] = None\n" for n in range(10))
    return "".join(f"class T{n}(BaseModel):\n{fields}    note{n}: str = ''\n" for n in range(10))


def doubled():
    """Forty types, each with two fields of the next."""
    source = "class T40(BaseModel):\n    note7: str = ''\n"
    for n in reversed(range(40)):
        source += f"class T{n}(BaseModel):\n    a: list['T{n + 1}']\n    b: list['T{n + 1}']\n"
    return source


def save_fixture(payload):
    path = Path("tests/payloads/tree/v1.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(payload))
    return path


def nested(levels, leaf):
    for _ in range(levels):
        leaf = {"kind": "t0", "children": [leaf]}
    return leaf


CONTRACT = "registry.payload('tree')(T0)\n"
TAGGED = "Annotated[Union[{names}], Field(discriminator='kind')]"
TYPES = {
    "models": union_of_ten(),
    "tagged": union_of_ten(member=TAGGED),
    "dataclasses": union_of_ten("@dataclasses.dataclass\nclass T{n}"),
    "typeddicts": union_of_ten("class T{n}(TypedDict)").replace(" = ''", ""),
    "fields": fields_of_ten(),
}


@pytest.mark.parametrize("kind", TYPES)
def test_types_that_contain_each_other_are_recorded_and_compared(kind):
    write(TYPES[kind] + CONTRACT)
    assert limited("manifest", "write", *CODE).code == 0
    assert MANIFEST.stat().st_size < 20_000

    write(TYPES[kind].replace("note7: str", "note7: int") + CONTRACT)
    findings = limited("manifest", "check", *CODE, "--json").json["findings"]

    assert 1 <= len(findings) <= 200
    assert all(each["breaking"] and each["field"].endswith(".note7") for each in findings)


def test_a_celery_task_that_validates_such_a_type_is_recorded():
    task = (
        "import celery\napp = celery.Celery()\n"
        "@app.task(name='tree', pydantic=True)\ndef tree(root: T0): pass\n"
    )
    write(TYPES["models"] + task)

    assert limited("manifest", "write", "--registry", "app:app").code == 0

    assert MANIFEST.stat().st_size < 20_000
    assert "note7" in MANIFEST.read_text()


def test_a_field_that_leaves_a_much_used_type_is_remembered():
    write(TYPES["fields"] + CONTRACT)
    limited("manifest", "write", *CODE)
    write(TYPES["fields"].replace("    note7: str = ''\n", "") + CONTRACT)
    assert limited("manifest", "write", *CODE).code == 0
    assert MANIFEST.stat().st_size < 20_000

    write(TYPES["fields"].replace("note7: str = ''", "note7: int = 0") + CONTRACT)

    assert "returns with another type" in limited("manifest", "check", *CODE).text


@pytest.mark.parametrize("registry", [CODE, RECORD], ids=["code", "manifest"])
@pytest.mark.parametrize(
    ("leaf", "verdict"), [({"title": "a"}, "lossy"), ({"note9": 1}, "undecodable")]
)
def test_a_deep_payload_of_a_tagged_union_is_judged(registry, leaf, verdict):
    write(TYPES["tagged"] + CONTRACT)
    limited("manifest", "write", *CODE)
    save_fixture(nested(30, {"kind": "t9", "children": [], **leaf}))

    [finding] = limited("fixtures", "check", *registry, "--json").json["findings"]

    assert finding["verdict"] == verdict


def test_a_manifest_tells_the_members_of_an_untagged_union_apart_by_a_literal():
    write(TYPES["models"] + CONTRACT)
    limited("manifest", "write", *CODE)
    save_fixture(nested(30, {"kind": "t9", "children": [], "note9": 1}))

    [finding] = limited("fixtures", "check", *RECORD, "--json").json["findings"]

    assert finding["detail"].endswith("note9' should be string, found integer")


def test_a_deep_payload_of_types_that_contain_each_other_is_captured(sqlite_url):
    write(TYPES["tagged"] + CONTRACT)
    limited("manifest", "write", *CODE)
    with closing(TableOnSqlite(sqlite_url)) as table:
        table.add(State.READY, "tree", [nested(30, {"kind": "t9", "children": []})])

    captured = limited("fixtures", "capture", *RECORD, "--url", sqlite_url, "--json")

    assert captured.json["written"] == ["tests/payloads/tree/v1.json"]


def save_doubled_manifest(level):
    """Forty levels, where `level` makes each from a reference to the next."""
    levels = {f"d{n}": level({"$ref": f"#/$defs/d{n + 1}"}) for n in range(40)}
    levels["d40"] = {"type": "object", "properties": {"note": {"type": "string"}}}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": levels}
    MANIFEST.write_text(json.dumps({"format": 1, "jobs": {"tree": {"versions": {"1": schema}}}}))


def object_with(**properties):
    return {"type": "object", "properties": properties}


DOUBLINGS = {
    "fields": lambda inner: object_with(a=inner, b=inner),
    "union": lambda inner: {"anyOf": [inner, inner]},
    "tuple": lambda inner: {"type": "array", "prefixItems": [inner, inner]},
    "union of objects": lambda inner: {"anyOf": [object_with(a=inner), object_with(a=inner, b={})]},
}


@pytest.mark.parametrize("kind", DOUBLINGS)
def test_a_manifest_with_forty_levels_of_doubled_references_is_used(kind):
    save_doubled_manifest(DOUBLINGS[kind])
    save_fixture({"a": 5})
    write("@registry.payload('tree')\nclass Tree(BaseModel):\n    other: int = 0")

    [finding] = limited("fixtures", "check", *RECORD, "--json").json["findings"]
    written = limited("manifest", "write", *CODE, "--accept", "tree")

    assert finding["verdict"] == "undecodable"
    assert "'a' looks renamed to 'other'" in written.text
    assert MANIFEST.stat().st_size < 50_000


def test_a_loss_is_found_below_forty_unions_whose_members_all_fit():
    save_doubled_manifest(DOUBLINGS["union of objects"])
    payload = {"title": "a"}
    for _ in range(41):
        payload = {"a": payload}
    save_fixture(payload)

    [finding] = limited("fixtures", "check", *RECORD, "--json").json["findings"]

    assert finding["verdict"] == "lossy"


def test_a_change_below_forty_doubled_types_is_found():
    write(doubled() + CONTRACT)
    assert limited("manifest", "write", *CODE).code == 0
    assert MANIFEST.stat().st_size < 50_000

    write(doubled().replace("note7: str", "note7: int") + CONTRACT)
    findings = limited("manifest", "check", *CODE, "--json").json["findings"]

    assert 1 <= len(findings) <= 200
    assert all(each["breaking"] and each["field"].endswith(".note7") for each in findings)


@pytest.mark.parametrize(
    "level", [lambda inner: {"$ref": "#/$defs/d0"}, lambda inner: {"items": [inner]}]
)
def test_a_reference_that_leads_to_no_schema_is_refused(level):
    save_doubled_manifest(level)

    result = limited("fixtures", "check", *RECORD)

    assert result.code == 3 and "not a schema" in result.text


def make_huge(path, size=2 * 2**30):
    with Path(path).open("wb") as file:
        file.truncate(size)  # sparse, so it takes no room


@pytest.mark.parametrize(
    ("file", "command", "code"),
    [
        (MANIFEST, ("manifest", "check", *CODE), 2),
        (MANIFEST, ("fixtures", "check", *RECORD), 3),
        ("jobctl.toml", ("manifest", "check", *CODE), 2),
    ],
)
def test_a_huge_file_is_refused(file, command, code):
    write(TYPES["models"] + CONTRACT)
    make_huge(file)

    result = limited(*command)

    assert result.code == code
    assert f"{file} is over the limit of" in result.text


def test_a_manifest_that_does_not_fit_in_memory_is_refused():
    make_huge(MANIFEST, 512 * 2**20)

    result = limited("fixtures", "check", *RECORD)

    assert result.code == 3 and "too large for the memory" in result.text


def test_a_huge_fixture_is_unchecked():
    write(TYPES["models"] + CONTRACT)
    make_huge(save_fixture({}))

    result = limited("fixtures", "check", *CODE, "--json")

    assert result.code == 3
    assert result.json["findings"][0]["detail"] == "payload is over the limit of 64 MiB"
