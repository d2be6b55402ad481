"""Parses a job's `data` and `meta`: its function path, arguments and version."""

import re
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jobctl.backends.redis import text
from jobctl.formats.payload import (
    TOO_LARGE,
    VERSION_HEADER,
    VERSION_KEY,
    inflate,
    load_json,
    version_of,
)
from jobctl.formats.pickled_objects import MethodCall, PickledObject, opaques_in
from jobctl.formats.pickles import load_pickle
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Body, Call, Unreadable, Verdict
from jobctl.systems.rq.keys import JSON, PICKLE
from jobctl.systems.rq.method_names import stored_method

_NO_DATA = Unreadable(Verdict.UNDECODABLE, "the job has no data field")
_NOT_A_CALL = Unreadable(Verdict.UNDECODABLE, "data is not a function path with its arguments")
_FOREIGN = Unreadable(Verdict.UNCHECKED, "data is neither a pickle nor JSON")
_METHOD = Unreadable(Verdict.UNCHECKED, "it calls a method of an object whose class is not stored")
_UNKNOWN_VERSION = 0
_LEADING_PATH = re.compile(rb'\["([^"\\]+)"|\x80.\x95.{8}\(?\x8c.([\w.-]+)\x94', re.DOTALL)
_CACHED_BYTES = 1024


def read_call(
    data: bytes | None, meta: bytes | None
) -> tuple[str | None, int | None, Body, int, str | None]:
    """Parse a job's data and meta into its wire name, version, body, size and encoding."""
    if not data:
        return None, None, _NO_DATA, 0, None
    raw = inflate(data) if is_zipped(data) else data
    if isinstance(raw, Unreadable):
        head = zlib.decompressobj().decompress(data, 512) if raw is TOO_LARGE else b""
        return _leading_path(head), None, raw, len(data), None
    (value, has_opaque), size = deserialize(raw), len(raw)
    try:
        name, instance, args, kwargs = value
    except (TypeError, ValueError):
        name, unread = _not_a_call(value, raw)
        return name, None, unread, size, None
    if type(name) is not str or type(kwargs) is not dict or type(args) not in (tuple, list):
        return None, None, _NOT_A_CALL, size, None
    if not name.isascii():
        name = valid_unicode(name)
    call, header = Call(args, kwargs, None, has_opaque), None
    if meta:
        header = _cached_header(meta) if len(meta) < _CACHED_BYTES else _header(meta)
    if header is not None:
        version = header or None
    else:
        version = version_of(call) if args or VERSION_KEY in kwargs else 1
    name, body = _method_call(name, instance, call, raw) if instance else (name, call)
    return name, version, body, size, PICKLE if is_pickle(raw) else JSON


def _method_call(name: str, instance: object, call: Call, raw: bytes) -> tuple[str, Body]:
    """Return the wire name and the body of a job that calls the method `name` on `instance`."""
    if not (method := stored_method(raw)):
        return name, _METHOD
    if not isinstance(instance, PickledObject):  # a type that jobctl rebuilds, such as a Decimal
        return str(method), Unreadable(Verdict.UNCHECKED, "it calls a method of a plain value")
    has_opaque = instance.is_instance or any(opaques_in((call.args, call.kwargs)))
    return str(method), MethodCall(call.args, call.kwargs, None, has_opaque, owner=instance)


def _not_a_call(value: object, raw: bytes) -> tuple[str | None, Unreadable]:
    """Return the name, if it can be found, and the body of data that did not decode to a call."""
    if not isinstance(value, Unreadable):
        return None, _NOT_A_CALL
    name = _leading_path(raw) if value.verdict is Verdict.UNCHECKED else None
    return name, replace(value, raw=raw) if value is _FOREIGN else value


def is_zipped(data: bytes) -> bool:
    """Return whether the data starts with a zlib header."""
    return data[0] == 0x78


def is_pickle(raw: bytes) -> bool:
    return raw.startswith((b"\x80", b"("))


def stamp_in(meta: bytes | None) -> object:
    """Return the version stamp in a job's `meta` as it is stored, or None."""
    entries = deserialize(meta)[0] if meta else None
    return entries.get(VERSION_HEADER) if isinstance(entries, dict) else None


def deserialize(raw: bytes) -> tuple[Any, bool]:
    """Decode a pickle or JSON, and return the value and whether it has opaque objects.

    One queue can hold both of RQ's serializers, and nothing says which was used.
    """
    if is_pickle(raw):
        return load_pickle(raw)
    value = load_json(raw)
    is_foreign = isinstance(value, Unreadable) and raw[:1] not in b"[{"
    return _FOREIGN if is_foreign else value, False


def _leading_path(raw: bytes) -> str | None:
    """Return the function path at the start of data that is too large or deep to decode."""
    if method := stored_method(raw):
        return str(method)
    found = _LEADING_PATH.match(raw)
    return text(found[1] or found[2]) if found else None


def _header(meta: bytes) -> int | None:
    """Return the version that `meta` states: None if it states none, and 0 if it is unreadable."""
    value = deserialize(meta)[0]
    if isinstance(value, Unreadable):
        return _UNKNOWN_VERSION
    stamp = value.get(VERSION_HEADER) if isinstance(value, dict) else None
    return None if stamp is None else version_of(None, header=stamp) or _UNKNOWN_VERSION


_cached_header = lru_cache(256)(_header)
