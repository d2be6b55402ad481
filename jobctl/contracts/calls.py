"""A contract applied to a handler's arguments. Guards and verdicts share it, and so agree.

    contract = registry.contract(name)          None for an unknown name; .version is the current
    signature = Signature.of(handler)           once per handler; None where it is hidden
    signature.check(call)                       binding alone, with no registry
    version = stamp(contract, call, signature)  on enqueue
    bind, contract.upcast, handler_call         on dequeue

Each raises Undecodable or FutureVersion, whose text holds no payload value. A bare PayloadError
means that the arguments cannot be judged. Any other error is an upcaster's own, and may pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jobctl.contracts import schemas
from jobctl.contracts.contract import Contract
from jobctl.contracts.failures import PayloadError, Undecodable
from jobctl.contracts.signatures import AWAITED, Signature, positional_arguments
from jobctl.formats.payload import VERSION_KEY
from jobctl.records import Call


class Bound(NamedTuple):
    """A call as a payload."""

    payload: dict[str, Any]
    is_sole_argument: bool = False
    awaited: Sequence[str] = ()  # the field that a chain's result will fill
    surplus: Sequence[Any] = ()  # what goes to *args


def stamp(contract: Contract, call: Call, signature: Signature | None = None) -> int:
    """Validate a new job's arguments, and return the version to store with it."""
    try:
        bound = bind(contract, call, signature)
    except Undecodable:
        raise
    except PayloadError:
        # A producer need not have the handler. The worker, which does, will validate.
        return contract.version
    payload = contract.upcast(bound.payload, contract.version)
    contract.model.validate(payload, awaited=bound.awaited)
    return contract.version


def bind(contract: Contract, call: Call, signature: Signature | None) -> Bound:
    args = positional_arguments(call)
    if not args:
        return Bound(dict(call.kwargs))
    first = signature.positional[0] if signature and signature.positional else None
    if len(args) == 1 and not call.kwargs:
        [only] = args
        # In f({...}) the mapping may also be the value of the handler's first field.
        is_field = first in contract.model.fields
        if isinstance(only, dict) and (not is_field or first in only or VERSION_KEY in only):
            return Bound(only, is_sole_argument=True)
        if only is AWAITED and not is_field:
            raise PayloadError("the payload is the result of an earlier step")
    if signature is None:
        raise PayloadError("positional arguments need the handler: add the app as a --registry")
    named = dict(zip(signature.positional, args, strict=False))
    surplus = args[len(named) :]
    if (surplus and not signature.more_positional) or not named.keys().isdisjoint(call.kwargs):
        signature.check(call)
    if surplus and not named:
        raise PayloadError("the handler does not name its positional arguments")
    awaited = [name for name, value in named.items() if value is AWAITED]
    given = {name: value for name, value in named.items() if value is not AWAITED}
    return Bound({**given, **call.kwargs}, awaited=awaited, surplus=surplus)


def handler_call(
    contract: Contract, bound: Bound, payload: Any, decoded: Any, signature: Signature | None
) -> Call:
    """Values stay as the queue delivers them. Defaults are added, and unknown keys left out."""
    model = contract.model
    arguments = {**payload, **dict.fromkeys(bound.awaited, AWAITED)}
    properties = model.schema.get("properties", {})
    if not properties.keys() <= arguments.keys():
        plain = model.plain(decoded)
        for name in properties.keys() - arguments.keys():
            keys = schemas.spellings(model.schema, name)
            if stored := [key for key in keys if key in arguments]:
                # Read from another key: the handler gets it under the one that it takes.
                if not (signature and stored[0] in signature.keywords):
                    arguments[name] = arguments.pop(stored[0])
            elif name in plain and (bound.is_sole_argument or _takes(signature, name)):
                arguments[name] = plain[name]
    if bound.is_sole_argument:
        result = Call((arguments,), {})
    else:
        named = signature.hints if signature else ()
        if not model.schema.get("additionalProperties"):
            arguments = {k: v for k, v in arguments.items() if k in model.fields or k in named}
        leading = []
        if signature:
            count = None if bound.surplus else signature.positional_only
            for name in signature.positional[:count]:
                if name not in arguments:
                    break
                leading.append(arguments.pop(name))
        result = Call((*leading, *bound.surplus), arguments)
    if signature:
        signature.check(result)
    return result


def _takes(signature: Signature | None, name: str) -> bool:
    return signature is None or signature.more_keywords or name in signature.hints
