"""A job that ran well without a guard reaches its handler as it did."""

import dataclasses
import functools
from decimal import Decimal
from types import ModuleType
from typing import Any, NotRequired, TypedDict

import pydantic
import pytest

import jobctl
from jobctl.guards.gate import RICH_TYPES, Gate, Refusal, version_in
from jobctl.model import Call
from jobctl.registry.signatures import Signature

registry = jobctl.Registry()


@registry.payload("pay", version=2, retired=["legacy"])
class Pay(pydantic.BaseModel):
    cents: int
    fee: Decimal = Decimal(0)
    unit: str = "EUR"


@registry.upcaster("pay", 1)
def _(old):
    return {**old, "cents": old["cents"] * 100}


def run(handler, *args, version=None, gate=None, **kwargs):
    """With no `version` it is a new job, which is validated and stamped first."""
    gate, call, signature = gate or Gate(registry), Call(args, kwargs), Signature.of(handler)
    version = version or gate.stamp("pay", call, signature)
    admitted = gate.admit("pay", call, version_in(call, version), signature)
    return admitted if isinstance(admitted, Refusal) else handler(*admitted.args, **admitted.kwargs)


def test_positional_arguments_stay_positional():
    def pay(cents, unit):
        pass

    @functools.wraps(pay)
    def locked(*args, **kwargs):
        return args[0], kwargs

    assert run(locked, 300) == (300, {"unit": "EUR"})
    assert run(locked, 3, version=1) == (300, {"unit": "EUR"})
    assert run(lambda cents, unit, /: (cents, unit), 3, version=1) == (300, "EUR")
    assert run(lambda cents, *rest: (cents, rest), 3, "x", version=1) == (300, ("x",))


def test_a_default_keeps_its_type():
    def own(cents, fee=Decimal(0), unit=None):
        return fee, unit

    assert run(own, cents=1) == (Decimal(0), "EUR")
    rich = Gate(registry, kept_types=RICH_TYPES)
    assert run(lambda cents, fee: fee, cents=1, gate=rich) == Decimal(0)
    assert run(lambda payload: payload["fee"], {"cents": 1}, gate=rich) == Decimal(0)
    assert run(lambda cents, fee: fee, cents=1) == "0"


def test_a_handler_that_reads_further_keywords_gets_them():
    found = run(lambda cents, fee=0, unit="", **more: more, cents=1, tag="a", legacy=1)

    assert found == {"tag": "a"}


def test_a_decorator_may_put_an_argument_in_front_or_take_one():
    def pay(session, cents):
        return cents

    @functools.wraps(pay)
    def with_session(*args, unit="", **kwargs):
        return pay("session", *args, **kwargs), unit

    assert run(with_session, 300) == (300, "")
    assert run(with_session, cents=300, unit="USD") == (300, "USD")
    assert run(with_session, cents=3, version=1) == (300, "")
    assert "cannot be named" in run(with_session, 3, version=1).error


def test_a_decorated_step_may_take_a_result_that_is_no_field():
    @functools.wraps(lambda result, cents: None)
    def logged(*args, **kwargs):
        return args, kwargs

    assert run(logged, "result", cents=3, version=1) == (("result",), {"cents": 300})
    assert run(logged, "result", 3, version=1) == (("result", 300), {})


@pytest.mark.parametrize("content", [b"\xff", object()])
def test_defaults_are_filled_beside_a_value_that_has_no_json_form(content):
    own = jobctl.Registry()
    own.payload("pay")(pydantic.create_model("Pay", content=Any, unit=(str, "EUR")))

    found = run(lambda content, unit: (content, unit), content=content, gate=Gate(own))

    assert found == (content, "EUR")


def test_an_optional_key_with_no_default_stays_out():
    own = jobctl.Registry()

    @own.payload("pay")
    class Partial(TypedDict):
        unit: NotRequired[str]

    assert run(lambda **given: given, gate=Gate(own)) == {}
    assert run(lambda unit: unit, gate=Gate(own)).reason == "undecodable"


def test_a_pickled_payload_may_be_the_sole_argument():
    assert run(lambda payment: payment.cents, Pay(cents=300)) == 300


@pytest.mark.parametrize("gate", [Gate(registry), Gate(None)], ids=["registry", "none"])
@pytest.mark.parametrize("stored", [{"cents": 3}, {"cents": 300, "_v": 2}], ids=["old", "new"])
def test_a_handler_that_decodes_for_itself_does_not_upcast_again(gate, stored):
    version = stored.get("_v", 1)

    def whole(payload):
        return registry.decode("pay", payload).cents

    def spread(**payload):
        return registry.decode("pay", payload).cents

    def by_hand(cents, _v=1):
        return cents * (100 if _v == 1 else 1)

    assert run(whole, stored, version=version, gate=gate) == 300
    assert run(spread, **stored, version=version, gate=gate) == 300
    assert run(by_hand, **stored, version=version, gate=gate) == 300


def load(payload):
    return registry.decode("pay", payload)


class Loader:
    @staticmethod
    def load_all(*payloads):
        return [load(each) for each in payloads]

    def perform(self, payload):
        return self.load_all(payload)[0].cents


@pytest.mark.parametrize(("cents", "version"), [(3, 1), (300, 2)], ids=["old", "new"])
def test_a_handler_that_decodes_through_a_helper_does_not_upcast_again(cents, version):
    shared = ModuleType("shared.payloads")
    shared.known = registry
    exec("def load(payload): return known.decode('pay', payload)", vars(shared))
    read = registry.decode

    for whole in (
        lambda payload: load(payload).cents,
        lambda payload: Loader.load_all(payload)[0].cents,
        lambda payload: shared.load(payload).cents,
        lambda payload: read("pay", payload).cents,
        Loader().perform,
    ):
        assert run(whole, {"cents": cents}, version=version) == 300
    assert run(lambda **payload: load(payload).cents, cents=cents, version=version) == 300


def follow_up(raw):
    return registry.contract(raw.decode())


def test_a_helper_costs_a_handler_none_of_its_defaults():
    def decodes_bytes(payload):
        return follow_up(b"pay") and payload

    def decodes_another(payload):
        return load({"cents": 1}) and payload

    plain = run(lambda payload: payload, {"cents": 3}, version=2)

    assert len(plain) > 1
    assert run(decodes_bytes, {"cents": 3}, version=2) == plain
    assert run(decodes_another, {"cents": 3}, version=2) == {**plain, "_v": 2}


def test_a_handler_that_builds_the_model_can_tell_which_fields_were_set():
    def update(payload):
        return registry.decode("pay", payload).model_fields_set

    assert run(update, {"cents": 3}, version=1) == {"cents"}


def test_any_other_handler_gets_no_stamp():
    @dataclasses.dataclass
    class Strict:
        cents: int
        fee: str
        unit: str

    assert run(lambda **payload: Strict(**payload).cents + len(b"".decode()), cents=1, _v=2) == 1
    assert run(lambda payload: Strict(**payload).cents, {"cents": 3}, version=1) == 300
