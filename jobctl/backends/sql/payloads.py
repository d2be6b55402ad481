"""A dumped row's JSON payload as arguments, and back, in the form that its column had."""

import base64
from typing import Any

from jobctl.backends.sql.catalog import Column
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json
from jobctl.model import Call


def stored_bytes(column: Column, stored: Any) -> bytes:
    """Return the bytes of a dumped payload. A null one is a job with no arguments."""
    try:
        if isinstance(stored, dict):
            return base64.b64decode(stored["blob"])
        if column.type == "bytea" and stored is not None:
            return bytes.fromhex(stored.removeprefix("\\x"))
        return b"{}" if stored is None else bytes(stored.encode())
    except (KeyError, TypeError, ValueError, AttributeError):
        raise NotEditable("its payload is not a JSON object") from None


def read_payload(column: Column, stored: Any) -> Call:
    """Parse a dumped payload as a call's arguments."""
    return lossless_json.read_call(stored_bytes(column, stored))


def write_payload(column: Column, stored: Any, call: Call) -> Any:
    """Return `call` as a dumped payload, in the same form as `stored`."""
    text = lossless_json.write_call(stored_bytes(column, stored), call)
    if isinstance(stored, dict) or (stored is None and column.type == "blob"):
        return {"blob": base64.b64encode(text.encode()).decode()}
    return f"\\x{text.encode().hex()}" if column.type == "bytea" else text
