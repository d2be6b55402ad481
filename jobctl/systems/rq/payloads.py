"""A job's `data` and `meta`: its function path, arguments and version."""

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
from jobctl.formats.pickles import load_pickle
from jobctl.formats.text import valid_unicode
from jobctl.model import Body, Call, Unreadable, Verdict

_NO_DATA = Unreadable(Verdict.UNDECODABLE, "the job has no data field")
_NOT_A_CALL = Unreadable(Verdict.UNDECODABLE, "data is not a function path with its arguments")
_FOREIGN = Unreadable(Verdict.UNCHECKED, "data is neither a pickle nor JSON")
_METHOD = Unreadable(Verdict.UNCHECKED, "the handler is a method of a pickled object")
_UNKNOWN_VERSION = 0
_LEADING_PATH = re.compile(rb'\["([^"\\]+)"|\x80.\x95.{8}\(?\x8c.([\w.-]+)\x94', re.DOTALL)
_CACHED_BYTES = 1024
# A pickle of one frame, with a tuple that starts with a function path and no instance.
_USUAL_CALL = re.compile(rb"\x80.\x95(.{8})\(\x8c(.)([\w.-]+)\x94N", re.DOTALL).match
_FRAME_HEAD = 11
_VERSION_KEY = b"\x02" + VERSION_KEY.encode()  # as a pickle writes it


def glance(data: bytes | None, meta: bytes | None) -> tuple[str | None, int | None]:
    """Wire name and version, for a count. The usual job shows both without being unpickled."""
    raw = inflate(data) if data and len(data) < _CACHED_BYTES else None
    usual = _USUAL_CALL(raw) if isinstance(raw, bytes) and _VERSION_KEY not in raw else None
    if (
        usual
        and int.from_bytes(usual[1], "little") == len(usual.string) - _FRAME_HEAD
        and usual[2][0] == len(usual[3])
    ):
        header = _stated_version(meta)
        return usual[3].decode(), 1 if header is None else header or None
    return read_call(data, meta)[:2]


def read_call(data: bytes | None, meta: bytes | None) -> tuple[str | None, int | None, Body]:
    """Wire name, version and body."""
    if not data:
        return None, None, _NO_DATA
    raw = inflate(data) if data[0] == 0x78 else data
    if isinstance(raw, Unreadable):
        head = zlib.decompressobj().decompress(data, 512) if raw is TOO_LARGE else b""
        return _leading_path(head), None, raw
    value, has_opaque = deserialize(raw)
    try:
        name, instance, args, kwargs = value
    except (TypeError, ValueError):
        if not isinstance(value, Unreadable):
            return None, None, _NOT_A_CALL
        name = _leading_path(raw) if value.verdict is Verdict.UNCHECKED else None
        return name, None, replace(value, raw=raw) if value is _FOREIGN else value
    if type(name) is not str or type(kwargs) is not dict or type(args) not in (tuple, list):
        return None, None, _NOT_A_CALL
    if not name.isascii():
        name = valid_unicode(name)
    call = Call(args, kwargs, None, has_opaque)
    if (header := _stated_version(meta)) is not None:
        version = header or None
    else:
        version = version_of(call) if args or VERSION_KEY in kwargs else 1
    return name, version, _METHOD if instance else call


def deserialize(raw: bytes) -> tuple[Any, bool]:
    """One queue can hold both of RQ's serializers, and nothing says which was used."""
    first = raw[:1]
    if first in (b"\x80", b"("):
        return load_pickle(raw)
    value = load_json(raw)
    is_foreign = isinstance(value, Unreadable) and first not in b"[{"
    return _FOREIGN if is_foreign else value, False


def _leading_path(raw: bytes) -> str | None:
    """The name of a job whose arguments are past jobctl's limits."""
    found = _LEADING_PATH.match(raw)
    return text(found[1] or found[2]) if found else None


def _stated_version(meta: bytes | None) -> int | None:
    if not meta:
        return None
    return _cached_header(meta) if len(meta) < _CACHED_BYTES else _header(meta)


def _header(meta: bytes) -> int | None:
    """The version that `meta` states, if it states one."""
    value = deserialize(meta)[0]
    if isinstance(value, Unreadable):
        return _UNKNOWN_VERSION
    stamp = value.get(VERSION_HEADER) if isinstance(value, dict) else None
    return None if stamp is None else version_of(None, header=stamp) or _UNKNOWN_VERSION


_cached_header = lru_cache(256)(_header)
