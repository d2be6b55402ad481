"""The one decision on a job, as a verdict reports it and as a guard acts on it."""

import py_compile
import sys
import textwrap
from pathlib import Path

import pytest

from jobctl.guards.admission import RICH_TYPES, Gate, Refusal
from jobctl.model import Call
from jobctl.registry.signatures import Signature
from tests.registry.helpers import build_checker, changes, load, recorded_judge, rule, write
from tests.support.celery_app import HAS_PYDANTIC

APP = """
class Pay(BaseModel):
    cents: int = Field(validation_alias=AliasChoices("cents", "amount"))
    unit: str = "EUR"
    scan: bytes = b""

def contracted(function):
    name = f"app.{function.__name__}"
    registry.payload(name, version=2, retired=["legacy"])(Pay)
    registry.upcaster(name, 1)(lambda old: {**old, "cents": old["cents"] * 100})
    return function

def logged(function):
    @jobctl.passes_arguments
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def in_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)
    return wrapper

def in_unit(function):
    @functools.wraps(function)
    def wrapper(*args, unit=None, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@contracted
def plain(cents, unit, scan=b""): pass
@contracted
def narrow(cents): pass
@contracted
def needy(cents, customer): pass
@contracted
def leading(cents, unit, /, **rest): return rest
@contracted
def versioned(cents, _v): pass
@contracted
def whole(payload): pass
@contracted
def nameless(*args): pass
@contracted
@logged
def passed(cents): pass
@contracted
@in_session
def supplied(session, cents): pass
@contracted
@in_unit
def taken(cents): pass
def tracing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.pop("trace")
        return function(*args, **kwargs)
    return wrapper
@contracted
@tracing
def traced(cents, unit="", scan=b""): pass
@contracted
@jobctl.extra_keywords("trace")
def expecting(cents, **rest): pass
@in_unit
def free(cents): pass
def bare(cents): pass
def reading(cents, _v): pass
"""
BINARY = b"\xff"

# The handler, the version, the stored arguments, the verdict, and whether the guard runs the job.
CALLS = [
    ("plain", 2, [], {"cents": 1}, "ok", True),
    ("plain", 2, [], {"amount": 1}, "ok", True),
    ("plain", 1, [1], {}, "ok", True),
    ("plain", 2, [], {"cents": 1, "legacy": 1, "_v": 2}, "ok", True),
    ("plain", 2, [], {"cents": 1, "currency": "USD"}, "lossy", True),
    ("plain", 2, [], {"cents": 1, "scan": BINARY}, "ok", True),
    ("plain", 1, [1], {"scan": BINARY}, "ok", True),
    ("plain", 2, [], {"cents": "1"}, "undecodable", False),
    ("plain", 2, [1], {"cents": 1}, "undecodable", False),
    ("plain", 2, [1, "EUR", b"", 4], {}, "undecodable", False),
    ("plain", 1, [], {"unit": "EUR"}, "undecodable", False),
    ("plain", 3, [], {"cents": 1}, "future-version", False),
    ("plain", None, [1], {}, "undecodable", False),
    ("narrow", 2, [], {"cents": 1}, "ok", True),
    ("narrow", 2, [], {"cents": 1, "unit": "EUR", "scan": "a"}, "undecodable", False),
    ("needy", 2, [], {"cents": 1}, "undecodable", False),
    ("leading", 1, [], {"cents": 1}, "ok", True),
    ("versioned", 1, [], {"cents": 1}, "ok", True),
    ("versioned", 2, [1], {}, "ok", True),
    ("whole", 1, [{"cents": 1, "scan": BINARY}], {}, "ok", True),
    ("whole", 2, [{"unit": "EUR"}], {}, "undecodable", False),
    ("nameless", 2, [1], {}, "unchecked", True),
    ("nameless", 1, [1], {}, "undecodable", False),
    ("passed", 1, [1], {}, "ok", True),
    ("passed", 2, [], {"cents": 1, "unit": "USD"}, "undecodable", False),
    ("supplied", 1, [], {"cents": 1}, "unchecked", True),
    ("supplied", 2, [1], {}, "unchecked", True),
    ("supplied", 1, [1], {}, "undecodable", False),
    ("supplied", 2, [], {"cents": "1"}, "undecodable", False),
    ("taken", 2, [1], {}, "ok", True),
    ("traced", 2, [], {"cents": 1, "trace": "t"}, "unchecked", True),
    ("traced", 1, [], {"cents": 1, "trace": "t", "legacy": 1}, "unchecked", True),
    ("expecting", 2, [], {"cents": 1, "trace": "t"}, "ok", True),
    ("expecting", 2, [], {"cents": 1, "currency": "USD"}, "lossy", True),
    ("taken", 2, [], {"cents": 1, "unit": "USD"}, "unchecked", True),
    ("free", 1, [], {"cents": 1, "unit": "USD"}, "unchecked", True),
    ("free", 2, [], {"cents": 1}, "future-version", False),
    ("bare", 2, [1], {}, "future-version", False),
    ("bare", 2, [], {"cents": 1, "_v": 2}, "future-version", False),
    ("bare", 1, [], {"cents": 1, "_v": 1}, "ok", True),
    ("bare", None, [], {"cents": 1, "_v": "x"}, "ok", True),
    ("bare", 2, [{"_v": 2}], {}, "ok", True),
    ("reading", 2, [], {"cents": 1, "_v": 2}, "ok", True),
]


@pytest.mark.parametrize(("handler", "version", "args", "kwargs", "verdict", "runs"), CALLS)
def test_guard_and_verdict_give_one_answer(handler, version, args, kwargs, verdict, runs):
    judge = build_checker(APP, "app", "app:registry")
    app, name, call = sys.modules["app"], f"app.{handler}", Call(args, kwargs)
    function, gate = getattr(app, handler), Gate(app.registry, kept_types=RICH_TYPES)

    ruling = rule(judge, name, call, version)
    admitted = gate.admit(name, call, version, Signature.of(function))

    assert (ruling.verdict, not isinstance(admitted, Refusal)) == (verdict, runs)
    if runs:
        function(*admitted.args, **admitted.kwargs)
    else:
        assert (admitted.reason, admitted.error) == (ruling.verdict, ruling.detail)
    if version != 1:  # a manifest cannot run an upcaster
        assert rule(recorded_judge(judge), name, call, version).verdict == verdict


@pytest.mark.parametrize("body", [Call([1], {}), {"cents": 1}, None])
def test_only_a_registry_makes_a_name_without_a_contract_version_1(body):
    source = "def bare(cents): pass"

    assert rule(build_checker(source, "app"), "app.bare", body, 2).verdict == "ok"
    assert rule(recorded_judge(build_checker(source, "app")), "app.bare", body, 2).verdict == "ok"
    judge = build_checker(source, "app", "app:registry")
    assert rule(judge, "app.bare", body, 2).verdict == "future-version"
    assert rule(recorded_judge(judge), "app.bare", body, 2).verdict == "future-version"


def test_a_list_of_names_has_no_guard_to_put_a_job_off(tmp_path):
    (tmp_path / "names.manifest").write_text("bare => Shop.Bare")
    judge = build_checker("", str(tmp_path / "names.manifest"), "app:registry")

    assert rule(judge, "bare", {"cents": 1}, 2).verdict == "unchecked"


VALIDATED = """
import celery
app = celery.Celery(broker="memory://", set_as_current=False)

class Order(BaseModel):
    n: int
    note: str = ""

@registry.payload("place", version=2, retired=["order.fax"])
class Place(BaseModel):
    order: dict
registry.upcaster("place", 1)(lambda old: {"order": {"n": old["n"]}})

@app.task(name="place", pydantic=True, shared=False)
def place(order: Order): pass
"""


@pytest.mark.parametrize(
    ("version", "payload", "verdict"),
    [
        (2, {"order": {"n": 1}}, "ok"),
        (2, {"order": {"n": 1, "fax": ""}}, "ok"),
        (2, {"order": {"n": 1, "memo": ""}}, "lossy"),
        (2, {"order": {"n": "many"}}, "undecodable"),
        (1, {"n": 1}, "ok"),
        (1, {"n": "many"}, "undecodable"),
    ],
)
@pytest.mark.skipif(not HAS_PYDANTIC, reason="Celery 5.5 brought pydantic=True")
def test_celery_validates_what_a_contract_lets_through(version, payload, verdict):
    judge = build_checker(VALIDATED, "app:app", "app:registry")
    app, call = sys.modules["app"], Call((), payload)
    admitted = Gate(app.registry).admit("place", call, version, judge.route("place").signature)

    for body in (call, payload):
        assert rule(judge, "place", body, version).verdict == verdict
    assert isinstance(admitted, Refusal) == (verdict == "undecodable")
    if verdict != "undecodable":
        assert app.place.apply(admitted.args, admitted.kwargs).successful()
    assert rule(recorded_judge(judge), "place", call, version).verdict == "unchecked"


HOOKED = """
import celery, dramatiq
from dramatiq.brokers.stub import StubBroker
app, broker = celery.Celery(broker="memory://", set_as_current=False), StubBroker()

def pay(cents, db): pass

def declare(name, *mixins):
    app.task(pay, name=name, base=type(name, (*mixins, celery.Task), {}), shared=False)
    actor_class = type(name, (*mixins, dramatiq.Actor), {})
    dramatiq.actor(pay, actor_name=name, actor_class=actor_class, broker=broker)

class Passing:
    @jobctl.passes_arguments
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)
class Supplying:
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, db=1, **kwargs)
class Taking:
    def __call__(self, *args, trace=None, **kwargs):
        return super().__call__(*args, **kwargs)
class Preparing:
    def before_start(self, task_id, args, kwargs):
        kwargs["db"] = 1

declare("plain")
declare("passing", Passing)
declare("supplying", Supplying)
declare("inheriting", Passing, Supplying)
declare("taking", Taking)
declare("preparing", Preparing)
"""


@pytest.mark.parametrize("source", ["app", "broker"])
@pytest.mark.parametrize(
    ("name", "kwargs", "runs_on"),
    [
        ("plain", {"cents": 1}, ()),
        ("passing", {"cents": 1}, ()),
        ("supplying", {"cents": 1}, ("app", "broker")),
        ("inheriting", {"cents": 1}, ("app", "broker")),
        ("taking", {"cents": 1, "db": 1, "trace": 1}, ("app", "broker")),
        ("preparing", {"cents": 1}, ("app",)),
    ],
)
def test_a_handler_s_own_class_may_change_its_arguments(source, name, kwargs, runs_on):
    judge = build_checker(HOOKED, f"app:{source}")
    app, call, runs = sys.modules["app"], Call((), kwargs), source in runs_on

    admitted = Gate().admit(name, call, 1, judge.route(name).signature)

    assert rule(judge, name, call).verdict == ("unchecked" if runs else "undecodable")
    assert (admitted is call) == runs
    if runs and source == "app":
        assert app.app.tasks[name].apply(kwargs=dict(kwargs)).successful()
    elif runs:
        app.broker.actors[name](**kwargs)
    assert rule(recorded_judge(judge), name, call).verdict == rule(judge, name, call).verdict


@pytest.mark.parametrize("version", [1, 2])
def test_nan_does_not_pass_for_none(version):
    source = """
    @registry.payload("note", version=2)
    class Note(BaseModel):
        text: str | None
    registry.upcaster("note", 1)(lambda old: old)
    """
    judge = build_checker(textwrap.dedent(source), "app:registry")
    call = Call([], {"text": float("nan")})

    assert rule(judge, "note", call, version).verdict == "undecodable"
    assert isinstance(Gate(sys.modules["app"].registry).admit("note", call, version, None), Refusal)


MOVED = """
import celery
from jobctl.guards.celery import install
app = celery.Celery(broker="memory://", set_as_current=False)

@registry.payload("{name}", aliases={aliases})
class Pay(BaseModel):
    cents: int

@app.task(name="{name}", shared=False)
def pay(cents): pass
"""


def test_a_guarded_celery_app_routes_an_alias_to_its_main_name():
    guarded = "\ninstall(app, registry)"
    before = build_checker(MOVED.format(name="old.pay", aliases=[]) + guarded, "app:app")
    moved = MOVED.format(name="new.pay", aliases=["old.pay"])
    after = build_checker(moved + guarded, "app:app")

    for judge in (after, recorded_judge(after)):
        assert rule(judge, "old.pay", Call([1], {})).verdict == "ok"
        assert rule(judge, "old.pay", Call([1, 2], {})).verdict == "undecodable"
    assert [(each.wire_name, each.breaking) for each in changes(before, after)] == [
        ("new.pay", False)
    ]
    bare = rule(build_checker(moved, "app:app", "app:registry"), "old.pay", Call([1], {}))
    assert (bare.verdict, "no guard" in bare.detail) == ("no-handler", True)


def test_an_alias_with_a_handler_of_its_own_keeps_it():
    source = """
    @registry.payload("app.pay", aliases=["app.gone", "other.pay", "app.kept"])
    class Pay(BaseModel):
        cents: int
    def pay(cents): pass
    def kept(cents, customer): pass
    """
    judge = build_checker(source, "app", "app:registry")

    for each in (judge, recorded_judge(judge)):
        names = ["app.gone", "other.pay", "app.kept"]
        verdicts = [rule(each, name, {"cents": 1}).verdict for name in names]
        assert verdicts == ["ok", "ok", "undecodable"]


def test_a_decorated_handler_is_judged_the_same_without_its_source():
    write(APP.replace("    @jobctl.passes_arguments\n", ""))
    call, found = Call((), {"cents": 1, "unit": "USD"}), []
    for _ in range(2):
        ruling = rule(load("app", "app:registry"), "app.passed", call, 2)
        app = sys.modules.pop("app")
        admitted = Gate(app.registry).admit("app.passed", call, 2, Signature.of(app.passed))
        found.append((ruling.verdict, ruling.detail, admitted))
        if (source := Path("app.py")).exists():
            py_compile.compile("app.py", "app.pyc")
            source.unlink()

    detail = "handler takes no argument 'unit', unless its decorator changes that"
    assert found == [("unchecked", detail, call)] * 2
