"""A handler's arguments as a payload, and a payload as its arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError

from jobctl.formats.payload import VERSION_KEY
from jobctl.model import Call
from jobctl.registry import schemas
from jobctl.registry.contract import Contract
from jobctl.registry.failures import PayloadError
from jobctl.registry.models import Model
from jobctl.registry.signatures import AWAITED, Signature, positional_arguments


class Bound(NamedTuple):
    """A call as a payload."""

    payload: dict[str, Any]
    is_sole_argument: bool = False
    by_position: int = 0  # how many of its fields came that way
    awaited: Sequence[str] = ()  # the field that a chain's result will fill
    surplus: Sequence[Any] = ()  # what goes to *args


def without_stamp(call: Call) -> Call:
    if VERSION_KEY not in call.kwargs:
        return call
    kwargs = {key: value for key, value in call.kwargs.items() if key != VERSION_KEY}
    return replace(call, kwargs=kwargs)


def bind(model: Model, call: Call, signature: Signature | None) -> Bound | None:
    """None where its positional arguments cannot be named."""
    args = positional_arguments(call)
    if not args:
        return Bound(dict(call.kwargs))
    if len(args) == 1 and not call.kwargs:
        [only] = args
        first = signature.positional[0] if signature and signature.positional else None
        # In f({...}) the mapping may also be the value of the handler's first field.
        is_field = first in model.fields
        if isinstance(only, dict) and (not is_field or first in only or VERSION_KEY in only):
            return Bound(only, is_sole_argument=True)
        if only is AWAITED and not is_field:
            raise PayloadError("the payload is the result of an earlier step")
    if signature is None:
        return None
    named = dict(zip(signature.positional, args, strict=False))
    surplus = args[len(named) :]
    if not _can_name(model, call, signature, named, surplus):
        return None
    awaited = [name for name, value in named.items() if value is AWAITED]
    given = {name: value for name, value in named.items() if value is not AWAITED}
    return Bound({**given, **call.kwargs}, False, len(named), awaited, surplus)


def _can_name(
    model: Model, call: Call, signature: Signature, named: dict[str, Any], surplus: Sequence[Any]
) -> bool:
    """Whether the parameters in `named` are those that the positional arguments will reach."""
    # A manifest's model has no type.
    if len(call.args) == 1 and type(call.args[0]) is getattr(model, "annotation", None):
        return False  # the payload itself, pickled
    if (surplus and not signature.more_positional) or not named.keys().isdisjoint(call.kwargs):
        signature.rule(call)  # which raises, unless a decorator may make it fit
        return False
    if not signature.is_certain and not named.keys() <= model.fields.keys():
        # With a parameter to spare, the decorator may put an argument of its own in front.
        spare = signature.positional[len(named) :]
        if spare and spare[0] not in call.kwargs:
            return False
    return bool(named)


def takes_the_fields(model: Model, signature: Signature | None) -> bool:
    """Whether the fields of any valid payload bind to the handler, with no further check."""
    if signature is None:
        return True
    takes_all = signature.more_keywords or model.fields.keys() <= signature.keywords
    always_given = signature.keywords.intersection(model.schema.get("required", ()))
    return takes_all and signature.required <= always_given and not signature.enforced


def handler_call(
    contract: Contract,
    bound: Bound,
    payload: dict[str, Any],
    decoded: Any,
    signature: Signature | None,
    kept_types: tuple[type, ...],
) -> Call:
    """The upcast `payload` in the form in which it was sent, with defaults and no unknown keys.

    `kept_types` are those that the queue delivers as they are, beyond JSON's own.
    """
    model = contract.model
    given = {**payload, **dict.fromkeys(bound.awaited, AWAITED)}
    absent = _respell(model, given, signature)
    if bound.is_sole_argument:
        # A handler that builds the model itself can then tell which fields were set.
        if not (signature and (signature.decodes or signature.enforced)):
            given |= _defaults(model, decoded, absent, None, kept_types)
        was_stamped = VERSION_KEY in bound.payload and not (signature and signature.enforced)
        if was_stamped or (signature and signature.decodes):
            given[VERSION_KEY] = contract.version
        return Call((given,), {})
    if not model.schema.get("additionalProperties"):
        given = {key: each for key, each in given.items() if _is_wanted(model, signature, key)}
    if signature and not signature.more_keywords:
        absent = [name for name in absent if name in signature.hints]
    given |= _defaults(model, decoded, absent, signature, kept_types)
    if signature is None:
        return Call((), given)
    if signature.reads_version:
        given[VERSION_KEY] = contract.version
    # Decorators, hooks and callbacks look for `args[0]`.
    leading = []
    for name in signature.positional[: max(bound.by_position, signature.positional_only)]:
        if name not in given:
            break
        leading.append(given.pop(name))
    return Call((*leading, *bound.surplus), given)


def _respell(model: Model, given: dict[str, Any], signature: Signature | None) -> list[str]:
    """Put each field under a key that the handler takes. Returns those that were not sent."""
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


def _is_wanted(model: Model, signature: Signature | None, key: str) -> bool:
    if key in model.fields or (signature and key in signature.hints):
        return True
    # A decorator or hook may be waiting for it.
    may_be_taken = signature is None or signature.more_keywords or not signature.is_certain
    return may_be_taken and key not in model.retired


def _defaults(
    model: Model,
    decoded: Any,
    names: Sequence[str],
    signature: Signature | None,
    kept_types: tuple[type, ...],
) -> dict[str, Any]:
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
