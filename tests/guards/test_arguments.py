"""A job that ran well without a guard reaches its handler as it did."""

import asyncio
import dataclasses
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any, NotRequired, TypedDict

import pydantic
import pytest

import jobctl
from jobctl.errors import RegistryError
from jobctl.guards.admission import RICH_TYPES, Gate, Refusal, version_in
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
    version = version_in(call, version)
    admitted = gate.admit("pay", call, version, signature)
    if isinstance(admitted, Refusal):
        return admitted
    with gate.running("pay", admitted, version, signature):
        return handler(*admitted.args, **admitted.kwargs)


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
    own.payload("pay")(pydantic.create_model("Pay", content=(Any, ...), unit=(str, "EUR")))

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


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize(("cents", "version"), [(3, 1), (300, 2)], ids=["old", "new"])
def test_an_undeclared_decode_of_the_job_s_own_payload_does_not_upcast_again(cents, version):
    for whole in (
        lambda payload: load(payload),
        lambda payload: load(dict(payload)),
        lambda payload: load(json.dumps(payload)),
        lambda payload: in_a_thread(load, dict(payload)),
        lambda payload: asyncio.run(asyncio.to_thread(load, payload)),
        lambda payload: registry.decode("pay", payload, version=version),  # from a header
    ):
        assert run(whole, {"cents": cents}, version=version).cents == 300
    assert run(lambda **payload: load(payload), cents=cents, version=version).cents == 300
    assert run(lambda cents: load({"cents": cents}), cents, version=version).cents == 300


def test_an_undeclared_decode_that_may_be_a_second_upcast_is_loud():
    for altered in (
        lambda **payload: load({**payload, "unit": "USD"}),
        lambda **payload: in_a_thread(load, {**payload, "unit": "USD"}),
    ):
        with pytest.raises(RegistryError, match=r"@jobctl\.decodes"):
            run(altered, cents=3, version=1)
        assert run(jobctl.decodes(altered), cents=3, version=1).cents == 300
    kept = run(lambda **payload: payload, cents=3, version=1)
    with pytest.raises(RegistryError, match=r"@jobctl\.decodes"):
        in_a_thread(load, kept)  # a thread that outlives its job


def test_any_other_payload_is_upcast_as_ever():
    old = {"cents": 7}

    assert run(lambda cents: registry.decode("pay", old, version=1), 3, version=1).cents == 700
    assert run(lambda cents: load({**old, "_v": 1}), 3, version=1).cents == 700
    assert load(old).cents == 700
    with Gate(registry).running("other", Call((), {}), 1, None):
        assert load(old).cents == 700


def test_a_handler_that_builds_the_model_can_tell_which_fields_were_set():
    @jobctl.decodes
    def update(payload):
        return registry.decode("pay", payload).model_fields_set

    assert run(update, {"cents": 3}, version=1) == {"cents"}


def test_any_other_handler_gets_no_stamp():
    @dataclasses.dataclass
    class Strict:
        cents: int
        fee: str
        unit: str

    def measured(**payload):
        metrics_registry = b"".decode()
        return Strict(**payload).cents + len(metrics_registry)

    assert run(measured, cents=1, _v=2) == 1
    assert run(lambda payload: Strict(**payload).cents, {"cents": 3}, version=1) == 300
