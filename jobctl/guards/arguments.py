"""The arguments that a handler gets: the upcast payload, in the form in which it was sent."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from datetime import date, time
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

from pydantic_core import PydanticSerializationError

from jobctl.contracts import calls, schemas
from jobctl.contracts.contract import Contract
from jobctl.contracts.failures import PayloadError
from jobctl.contracts.models import Model
from jobctl.contracts.registry import Registry
from jobctl.contracts.signatures import Signature
from jobctl.formats.payload import VERSION_KEY
from jobctl.records import Call

# Celery and RQ deliver these as they are. Dramatiq and Procrastinate have only their JSON forms.
RICH_TYPES = (date, time, Decimal, UUID, bytes)


@dataclass(eq=False)
class Parameters(Signature):
    # The handler calls `registry.decode`, which takes a payload with no `_v` for version 1.
    decodes: bool = False

    @classmethod
    def around(cls, signature: Signature | None, handler: Any) -> "Parameters | None":
        if signature is None:
            return None
        known = {each.name: getattr(signature, each.name) for each in fields(Signature)}
        return cls(**known, decodes=_calls_decode(inspect.unwrap(handler)))

    @cached_property
    def reads_version(self) -> bool:
        return VERSION_KEY in self.keywords or (self.decodes and self.more_keywords)

    @cached_property
    def certain(self) -> Signature:
        """What can be held against a call. A decorator may supply arguments, or take its own."""
        if not (self.decorated or VERSION_KEY in self.required):
            return self
        if not self.decorated:
            return replace(self, required=self.required - {VERSION_KEY})
        return replace(self, required=frozenset(), more_keywords=True)

    def prefers_its_own(self, name: str, *, is_plain: bool) -> bool:
        """Whether the payload's default for a field is to be kept from the handler."""
        if name not in self.hints:
            return not self.more_keywords
        return not is_plain and name not in self.required


def signature_of(handler: Callable[..., Any], *, supplied: int = 0) -> Parameters | None:
    """For `Gate`. It is slow, so keep the result."""
    return Parameters.around(Signature.of(handler, supplied=supplied), handler)


def may_read_version(handler: Any) -> bool:
    """A quick test, for where reading the signature costs too much."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    return code is None or VERSION_KEY in code.co_varnames or "decode" in code.co_names


def _calls_decode(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or "decode" not in code.co_names:
        return False
    known = function.__globals__
    names = (*code.co_names, *code.co_freevars, *code.co_varnames)
    return any("registry" in name.lower() or type(known.get(name)) is Registry for name in names)


def naming(contract: Contract, call: Call, signature: Parameters | None) -> Signature | None:
    """The signature, where it can be trusted to name the call's positional arguments."""
    if signature is None or not call.args:
        return signature and signature.certain
    if len(call.args) == 1 and type(call.args[0]) is contract.model.annotation:
        return None  # the payload itself, pickled
    count = len(call.args) + (call.result_at is not None)
    filled, rest = signature.positional[:count], signature.positional[count:]
    has_room = rest and rest[0] not in call.kwargs
    if signature.decorated and has_room and not contract.model.fields.keys() >= set(filled):
        return None  # the decorator may put an argument of its own in front
    return signature.certain


def upcast(
    contract: Contract,
    call: Call,
    version: int | None,
    signature: Parameters | None,
    kept_types: tuple[type, ...],
) -> Call:
    """`call` itself where nothing changes. Raises as `jobctl.contracts.calls` says."""
    contract.admit(version)
    model, names = contract.model, naming(contract, call, signature)
    try:
        bound = calls.bind(contract, call, names)
    except PayloadError as error:
        if type(error) is PayloadError:
            raise PayloadError("its positional arguments cannot be named") from None
        raise
    payload = contract.upcast(bound.payload, version)
    decoded = model.validate(payload)
    # Given no instance, it leaves a None in place of each default.
    result = calls.handler_call(contract, bound, payload, None, names)
    given: dict[str, Any]
    if bound.is_sole_argument:
        given = result.args[0]
    else:
        given = dict(zip(names.positional if names else (), result.args, strict=False))
        given |= result.kwargs
    # A handler that builds the model itself can then tell which fields were set.
    builds_its_own = bool(signature and (signature.decodes or signature.enforced))
    for name, (value, plain) in _take_defaults(model, payload, decoded, given).items():
        if bound.is_sole_argument:
            is_unwanted = builds_its_own
        else:
            # "0" must not stand in for a handler's own Decimal.
            is_plain = type(value) is type(plain) and value == plain
            is_unwanted = bool(signature and signature.prefers_its_own(name, is_plain=is_plain))
        if not is_unwanted:
            given[name] = value if isinstance(value, kept_types) else plain
    if bound.is_sole_argument:
        was_stamped = VERSION_KEY in bound.payload and not (signature and signature.enforced)
        if was_stamped or (signature and signature.decodes):
            given[VERSION_KEY] = contract.version
        is_same = version == contract.version and given.keys() == bound.payload.keys()
        return call if is_same else result
    args = []
    if signature:
        if signature.more_keywords and not signature.drops_keywords:
            unknown = payload.keys() - model.fields.keys() - model.retired - signature.hints.keys()
            given |= {key: payload[key] for key in payload if key in unknown}
        if signature.reads_version:
            given[VERSION_KEY] = contract.version
        # Decorators, hooks and callbacks look for `args[0]`.
        for name in signature.positional[: max(len(call.args), len(result.args))]:
            if name not in given:
                break
            args.append(given.pop(name))
        args += bound.surplus
        if names:
            names.check(Call(args, given))
    is_same = len(args) == len(call.args) and given.keys() == call.kwargs.keys()
    return call if is_same and version == contract.version else Call(tuple(args), given)


def _take_defaults(
    model: Model, payload: dict[str, Any], decoded: Any, given: dict[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Remove from `given` the fields that were not sent. Returns each default and its JSON form."""
    names = [
        name
        for name in given
        if name not in payload and payload.keys().isdisjoint(schemas.spellings(model.schema, name))
    ]
    if not names:
        return {}
    for name in names:
        del given[name]
    try:
        plain = model.plain(decoded)
    except (PydanticSerializationError, UnicodeError):  # binary data, or a pickled object
        plain = model.complete().dump_python(decoded, by_alias=True, warnings=False)
    return {
        name: (getattr(decoded, name, plain[name]), plain[name]) for name in names if name in plain
    }
