"""Reads and writes JSON for an edit, so that each value which is not edited stays as it was."""

import json
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from jobctl.errors import NotEditable
from jobctl.formats.payload import check_limits
from jobctl.model import Call


class Number(float):
    """A float that is written back with the digits that it was read from."""

    digits: str


def loads(stored: bytes | str) -> Any:
    """Parse JSON, or raise Unchangeable if it could not be written back without loss."""
    data = stored.encode(errors="surrogatepass") if isinstance(stored, str) else stored
    if refusal := check_limits(data):
        raise NotEditable(refusal.detail)
    try:
        return _decode(data.decode())
    except ValueError:
        raise NotEditable("its payload is not JSON that can be written back") from None


def _parse_float(digits: str) -> Number:
    number = Number(digits)
    number.digits = digits
    return number


def _parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise NotEditable("its payload repeats a key")
    return found


_decode = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_parse_object).decode


def _refuse(value: object) -> Any:
    raise NotEditable(f"a {type(value).__name__} cannot be stored in its JSON payload")


def dumps(value: Any, default: Callable[[Any], Any] = _refuse) -> str:
    """Return a value as JSON text, with each Number in its original digits.

    `default` gives the JSON form of any other type, or raises Unchangeable.
    """
    if isinstance(value, str):
        return quoted(value)
    if type(value) is int:
        return str(value)
    if isinstance(value, Number):
        return value.digits
    if isinstance(value, dict):
        pairs = [f"{quoted(str(key))}: {dumps(each, default)}" for key, each in value.items()]
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(dumps(each, default) for each in value)}]"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return dumps(default(value), default)


def read_call(stored: bytes | str) -> Call:
    """Parse a payload as a call: a JSON object as keywords, or a list as positional arguments."""
    if not isinstance(value := loads(stored), dict | list):
        raise NotEditable("its payload is not a JSON object")
    return Call((), value) if isinstance(value, dict) else Call(value, {})


def write_call(stored: bytes | str, call: Call) -> str:
    """Return the JSON that replaces `stored`. A list that is left empty stays a list."""
    is_list = call.args or (not call.kwargs and isinstance(loads(stored), list))
    if is_list and call.kwargs:
        raise NotEditable("its payload is a list, which has no place for a name")
    return dumps(call.args if is_list else call.kwargs, _json_form)


def _json_form(value: object) -> Any:
    """Return the JSON form of a value that an upcaster has made, as a guard would pass it on."""
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise NotEditable(f"a {type(value).__name__} has no JSON form") from None
