"""A verdict predicts the guarded worker."""

import sys

import pytest

from jobctl.contracts.signatures import Signature
from jobctl.guards.gate import RICH_TYPES, Gate, Refusal
from jobctl.records import Call
from tests.registry.helpers import judge_of, recorded_judge, rule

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
@in_unit
def free(cents): pass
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
    ("taken", 2, [], {"cents": 1, "unit": "USD"}, "unchecked", True),
    ("free", 1, [], {"cents": 1, "unit": "USD"}, "unchecked", True),
]


@pytest.mark.parametrize(("handler", "version", "args", "kwargs", "verdict", "runs"), CALLS)
def test_guard_and_verdict_give_one_answer(handler, version, args, kwargs, verdict, runs):
    judge = judge_of(APP, "app", "app:registry")
    app, name, call = sys.modules["app"], f"app.{handler}", Call(args, kwargs)
    function, gate = getattr(app, handler), Gate(app.registry, kept_types=RICH_TYPES)

    ruling = rule(judge, name, call, version)
    admitted = gate.admit(name, call, version, Signature.of(function))

    assert (ruling.verdict, not isinstance(admitted, Refusal)) == (verdict, runs)
    if runs:
        function(*admitted.args, **admitted.kwargs)
    else:
        assert (admitted.reason, admitted.error) == (ruling.verdict, ruling.detail)
    # A manifest cannot run an upcaster, and does not record a decorator's own parameters.
    if version != 1 and handler != "taken":
        assert rule(recorded_judge(judge), name, call, version).verdict == verdict
