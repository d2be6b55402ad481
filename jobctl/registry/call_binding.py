"""Converts a handler's arguments into a payload that can be validated, and back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError

from jobctl.formats.payload import VERSION_KEY
from jobctl.model import Call
from jobctl.registry import schemas
from jobctl.registry.contract import Contract
from jobctl.registry.failures import PayloadError
from jobctl.registry.payload_validation import Model
from jobctl.registry.signatures import AWAITED, Signature, positional_arguments


class BoundCall(NamedTuple):
    """A call's arguments as one payload, with what is needed to make a call of them again."""

    payload: dict[str, Any]
    is_sole_argument: bool = False
    by_position: int = 0  # how many of its fields came that way
    awaited: Sequence[str] = ()  # the field that a chain's result will fill
    surplus: Sequence[Any] = ()  # what goes to *args


def without_version(call: Call) -> Call:
    """Return the call without its `_v` keyword."""
    if VERSION_KEY not in call.kwargs:
        return call
    kwargs = {key: value for key, value in call.kwargs.items() if key != VERSION_KEY}
    return replace(call, kwargs=kwargs)


def bind(model: Model, call: Call, signature: Signature | None) -> BoundCall | None:
    """Turn a call into a payload, or return None if its positional arguments cannot be named."""
    args = positional_arguments(call)
    if not args:
        return BoundCall(dict(call.kwargs))
    if len(args) == 1 and not call.kwargs and _is_whole_payload(args[0], model, signature):
        return BoundCall(args[0], is_sole_argument=True)
    if signature is None:
        return None
    named = dict(zip(signature.positional, args, strict=False))
    surplus = args[len(named) :]
    if not _can_name_positions(model, call, signature, named, surplus):
        return None
    awaited = [name for name, value in named.items() if value is AWAITED]
    given = {name: value for name, value in named.items() if value is not AWAITED}
    return BoundCall({**given, **call.kwargs}, False, len(named), awaited, surplus)


def _is_whole_payload(argument: Any, model: Model, signature: Signature | None) -> bool:
    """Whether a call's only argument is the payload, and not the value of its first field.

    Raises PayloadError if the payload is a chain's result, which does not exist yet.
    """
    first = signature.positional[0] if signature and signature.positional else None
    is_field = first in model.fields
    if argument is AWAITED and not is_field:
        raise PayloadError("the payload is the result of an earlier step")
    if not isinstance(argument, dict):
        return False
    return not is_field or first in argument or VERSION_KEY in argument


def _can_name_positions(
    model: Model, call: Call, signature: Signature, named: dict[str, Any], surplus: Sequence[Any]
) -> bool:
    """Whether the parameters in `named` are those that the positional arguments will reach."""
    # A manifest's model has no type.
    if len(call.args) == 1 and type(call.args[0]) is getattr(model, "annotation", None):
        return False  # the payload itself, pickled
    if (surplus and not signature.more_positional) or not named.keys().isdisjoint(call.kwargs):
        signature.check(call)  # which raises, unless a decorator may make it fit
        return False
    if not signature.is_certain and not named.keys() <= model.fields.keys():
        # With a parameter to spare, the decorator may put an argument of its own in front.
        spare = signature.positional[len(named) :]
        if spare and spare[0] not in call.kwargs:
            return False
    return bool(named)


def takes_every_payload(model: Model, signature: Signature | None) -> bool:
    """Whether the fields of any valid payload bind to the handler, with no further check."""
    if signature is None:
        return True
    takes_all = signature.more_keywords or model.fields.keys() <= signature.keywords
    always_given = signature.keywords.intersection(model.schema.get("required", ()))
    return takes_all and signature.required <= always_given and not signature.enforced


def handler_call(
    contract: Contract,
    bound: BoundCall,
    payload: dict[str, Any],
    decoded: Any,
    signature: Signature | None,
    kept_types: tuple[type, ...],
) -> Call:
    """Turn an upcast payload back into a call, with defaults added and unknown keys removed.

    The call has the form in which the job was sent. `kept_types` are those that the queue
    delivers as they are, beyond JSON's own.
    """
    model = contract.model
    given = {**payload, **dict.fromkeys(bound.awaited, AWAITED)}
    absent = _rename_aliased_keys(model, given, signature)
    if bound.is_sole_argument:
        # A handler that builds the model itself can then tell which fields were set.
        if not (signature and (signature.decodes or signature.enforced)):
            given |= _default_values(model, decoded, absent, None, kept_types)
        if _mapping_needs_version(bound, signature):
            given[VERSION_KEY] = contract.version
        return Call((given,), {})
    if not model.schema.get("additionalProperties"):
        given = {key: each for key, each in given.items() if _is_passed_on(model, signature, key)}
    if signature and not signature.more_keywords:
        absent = [name for name in absent if name in signature.hints]
    given |= _default_values(model, decoded, absent, signature, kept_types)
    if signature is None:
        return Call((), given)
    if signature.reads_version:
        given[VERSION_KEY] = contract.version
    return _with_positions_restored(given, bound, signature)


def _mapping_needs_version(bound: BoundCall, signature: Signature | None) -> bool:
    """Whether a payload that is passed as one mapping gets `_v`."""
    if signature and signature.decodes:
        return True
    return VERSION_KEY in bound.payload and not (signature and signature.enforced)


def _with_positions_restored(given: dict[str, Any], bound: BoundCall, signature: Signature) -> Call:
    """Pass by position what came by position, since decorators and hooks look for `args[0]`."""
    leading = []
    for name in signature.positional[: max(bound.by_position, signature.positional_only)]:
        if name not in given:
            break
        leading.append(given.pop(name))
    return Call((*leading, *bound.surplus), given)


def _rename_aliased_keys(
    model: Model, given: dict[str, Any], signature: Signature | None
) -> list[str]:
    """Move each field to a key that the handler takes, and return those that were not sent."""
    absent = []
    for name in model.schema.get("properties", ()):
        if name in given:
            continue
        stored = [key for key in schemas.spellings(model.schema, name) if key in given]
        if not stored:
            absent.append(name)
        elif not (signature and stored[0] in signature.keywords):
            given[name] = given.pop(stored[0])
    return absent


def _is_passed_on(model: Model, signature: Signature | None, key: str) -> bool:
    """Whether a stored keyword is given to the handler."""
    if key in model.fields or (signature and key in signature.hints):
        return True
    # A decorator or hook may be waiting for it.
    may_be_taken = signature is None or signature.more_keywords or not signature.is_certain
    return may_be_taken and key not in model.retired


def _default_values(
    model: Model,
    decoded: Any,
    names: Sequence[str],
    signature: Signature | None,
    kept_types: tuple[type, ...],
) -> dict[str, Any]:
    """Return the payload type's defaults for the fields in `names`, as a queue would send them."""
    if not names:
        return {}
    try:
        plain = model.plain(decoded)
    except (PydanticSerializationError, UnicodeError):  # binary data, or a pickled object
        plain = model.adapter.dump_python(decoded, by_alias=True, warnings=False)
    defaults = {}
    for name in names:
        if name not in plain:
            continue
        value = plain[name] if type(decoded) is dict else getattr(decoded, name, plain[name])
        # "0" must not stand in for a handler's own Decimal.
        has_its_own = signature and name in signature.hints and name not in signature.required
        if not has_its_own or (type(value) is type(plain[name]) and value == plain[name]):
            defaults[name] = value if isinstance(value, kept_types) else plain[name]
    return defaults
