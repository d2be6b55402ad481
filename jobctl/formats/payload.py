"""Parses JSON payloads within jobctl's size and depth limits, and finds their versions."""

import json
import re
import zlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import orjson

from jobctl.model import Body, Call, Unreadable, Verdict

MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 200
MAX_VERSION = 2**31 - 1
VERSION_KEY = "_v"
VERSION_HEADER = "payload_version"

TOO_LARGE = Unreadable(Verdict.UNCHECKED, "payload is over the limit of 64 MiB")
TOO_DEEP = Unreadable(Verdict.UNCHECKED, f"payload is nested over the limit of {MAX_DEPTH} levels")
NOT_JSON = Unreadable(Verdict.UNDECODABLE, "payload is not valid JSON")
BAD_COMPRESSION = Unreadable(Verdict.UNDECODABLE, "payload does not decompress")

_SURELY_INFLATES = MAX_BYTES // 2048  # zlib shrinks nothing by more than 1,032 times
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def load_json(raw: bytes | str) -> Any:
    """Return the parsed value, with every integer exact, or an Unreadable. Never raises."""
    data = raw.encode(errors="surrogatepass") if isinstance(raw, str) else raw
    if len(data) > 2 * MAX_DEPTH and (refusal := check_limits(data)):
        return refusal
    # orjson turns an integer beyond 64 bits into a float. On bytes, `find` is faster than `in`.
    if data.translate(_DIGITS_TO_ZERO).find(_LONG_NUMBER) < 0:
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass  # it refuses the NaN that Python writes
    try:
        return json.loads(data.decode(errors="surrogatepass"), parse_int=_exact_integer)
    except ValueError:
        return NOT_JSON


def _exact_integer(digits: str) -> int | Decimal:
    # int() refuses more than 4,300 digits, because it would take quadratic time.
    return int(digits) if len(digits) <= 4000 else Decimal(digits)


def check_limits(data: bytes) -> Unreadable | None:
    """Return an Unreadable if JSON text is too large or too deep to parse, and else None."""
    if len(data) > MAX_BYTES:
        return TOO_LARGE
    # Three times as fast as `count`.
    if len(data) - len(data.replace(b"[", b"").replace(b"{", b"")) <= MAX_DEPTH:
        return None
    structure = _ESCAPE.sub(b"", data).translate(_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    depth = 0
    for bracket in b"".join(structure.split(b'"')[::2]):
        depth += 1 if bracket == ord("[") else -1
        if depth > MAX_DEPTH:
            return TOO_DEEP
    return None


def inflate(data: bytes) -> bytes | Unreadable:
    """Decompress a zlib stream, without ever holding more than the limit for payloads."""
    try:
        if len(data) < _SURELY_INFLATES:
            return zlib.decompress(data)
        stream = zlib.decompressobj()
        content = stream.decompress(data, MAX_BYTES + 1)
    except zlib.error:
        return BAD_COMPRESSION
    if len(content) > MAX_BYTES:
        return TOO_LARGE
    return content if stream.eof else BAD_COMPRESSION


def as_version(stamp: object) -> int | None:
    """Return a value as a version, or None if it is not a positive integer."""
    return stamp if type(stamp) is int and 0 < stamp <= MAX_VERSION else None


def call_payload(call: Call) -> Mapping[str, Any]:
    """Return a call's payload: its keyword arguments, or its sole mapping argument."""
    if not call.kwargs and len(call.args) == 1 and isinstance(call.args[0], dict):
        return call.args[0]
    return call.kwargs


def stamped(call: Call, version: int) -> Call:
    """Return the call with `_v` set where `call_payload` looks for it."""
    payload = {**call_payload(call), VERSION_KEY: version}
    return Call(call.args, payload) if call_payload(call) is call.kwargs else Call([payload], {})


def version_of(body: Body, *, envelope: object = None, header: object = None) -> int | None:
    """Return a job's version, or None if that is unreadable or no positive integer.

    It is the envelope's own field, else the header, else the payload's `_v`, else 1.
    """
    if envelope is not None:
        return as_version(1 if type(envelope) is int and envelope == 0 else envelope)
    if header is not None:
        # Many clients can only send headers as text.
        is_digits = isinstance(header, str) and re.fullmatch(r"[0-9]{1,10}", header)
        return as_version(int(str(header)) if is_digits else header)
    if body is None:
        return 1
    if isinstance(body, Call):
        fields = body.kwargs or call_payload(body)
        return as_version(fields[VERSION_KEY]) if VERSION_KEY in fields else 1
    payload = body if isinstance(body, Unreadable) else load_json(body)
    if isinstance(payload, Unreadable):
        return None
    return as_version(payload.get(VERSION_KEY, 1)) if isinstance(payload, dict) else 1
