"""A dumped row's JSON payload as arguments, and back, in the form that its column had."""

import base64
from typing import Any

from jobctl.backends.sql.catalog import Column
from jobctl.errors import Unchangeable
from jobctl.formats import exact_json
from jobctl.model import Call


def read_payload(column: Column, stored: Any) -> Call:
    if stored is None:
        return Call((), {})
    try:
        if isinstance(stored, dict):
            stored = base64.b64decode(stored["blob"])
        elif column.type == "bytea":
            stored = bytes.fromhex(stored.removeprefix("\\x"))
        value = exact_json.loads(stored)
    except (KeyError, TypeError, ValueError, AttributeError):
        value = None
    if not isinstance(value, dict | list):
        raise Unchangeable("its payload is not a JSON object")
    return Call((), value) if isinstance(value, dict) else Call(value, {})


def write_payload(column: Column, stored: Any, call: Call) -> Any:
    # An empty list, and an empty object, stay what they were.
    is_list = call.args or (not call.kwargs and type(read_payload(column, stored).args) is list)
    if is_list and call.kwargs:
        raise Unchangeable("its payload is a list, which has no place for a name")
    text = exact_json.dumps(call.args if is_list else call.kwargs, _json_form)
    if isinstance(stored, dict) or (stored is None and column.type == "blob"):
        return {"blob": base64.b64encode(text.encode()).decode()}
    return f"\\x{text.encode().hex()}" if column.type == "bytea" else text


def _json_form(value: object) -> Any:
    """Of what an upcaster has made, as a guard would hand it over."""
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise Unchangeable(f"a {type(value).__name__} has no JSON form") from None
