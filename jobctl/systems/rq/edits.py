"""Gives a job's record its new name, queue, due time or payload."""

import hashlib
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from jobctl.backends.redis import text
from jobctl.backends.redis.key_dumps import to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, lossless_pickle
from jobctl.formats.payload import VERSION_HEADER, inflate
from jobctl.formats.pickled_objects import PickledObject
from jobctl.model import Call, Edit, Job, Payload, Record, Unreadable
from jobctl.systems.rq.archive_records import fields_of, position_of
from jobctl.systems.rq.job_format import is_pickle, is_zipped
from jobctl.systems.rq.keys import EDIT_FIELD
from jobctl.systems.rq.method_names import MethodName, split_method_name, stored_method

_DESCRIBED = 75  # characters of each argument, as in RQ's `get_call_string`


def payload_of(record: Record) -> Call:
    """Return the arguments in a record, or raise NotEditable."""
    _, _, args, kwargs = _call(_unzipped(*fields_of(record, "data")))
    return Call(args, kwargs)


def revised(job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
    """Return the record with the edit's name, queue and due time, and with the new payload."""
    changes = _rewritten(record, edit.name, payload) if edit.name or payload else {}
    if edit.queue:
        changes["origin"] = edit.queue.encode()
    place = position_of(job)
    if edit.is_due_now:
        place = {"waiting": {"status": "queued", "score": None}}
    elif edit.due:
        place = {"waiting": {"status": "scheduled", "score": str(int(edit.due.timestamp()))}}
    made_of = repr((fields_of(record, EDIT_FIELD), changes, place)).encode()
    changes[EDIT_FIELD] = hashlib.sha256(made_of).hexdigest()[:12].encode()
    stored = record["keys"]["job"]
    fields = dict(zip(stored["value"][::2], stored["value"][1::2], strict=True))
    fields |= {name: to_plain(value) for name, value in changes.items()}
    flat = [word for pair in fields.items() for word in pair]
    return {"keys": {"job": {**stored, "value": flat}}, **place}


def _rewritten(record: Record, name: str | None, payload: Payload | None) -> dict[str, bytes]:
    """Return the hash fields that change when a job gets a new name or payload."""
    data, meta, description = fields_of(record, "data", "meta", "description")
    raw = _unzipped(data)
    call = old_name, owner, args, kwargs = _call(raw)
    if payload:
        args, kwargs = type(args)(payload.call.args), dict(payload.call.kwargs)
    # A class method's job stays one, unless its new name is a function's.
    method = owner and (split_method_name(name) if name else stored_method(raw))
    if method:
        name, written = method.method, _pickled_method_call(method, args, kwargs, raw)
    else:
        name = name or old_name
        written = _dumps(type(call)((name, None, args, kwargs)), raw)
    changes = {"data": written if raw is data else zlib.compress(written)}
    # A description that the producer gave is its own.
    if description and text(description).startswith(f"{old_name}(") and description[-1:] == b")":
        changes["description"] = _described(name, args, kwargs).encode(errors="backslashreplace")
    if payload and payload.version:
        changes["meta"] = stamped(meta, payload.version, raw)
    return changes


def stamped(meta: bytes | None, version: object, data: bytes | None) -> bytes:
    """Return `meta` with that version, or with none. It is empty if nothing is left of it."""
    entries = _loads(meta) if meta else {}
    if not isinstance(entries, dict):
        raise NotEditable("its meta is not a mapping")
    entries[VERSION_HEADER] = version
    if version is None:
        del entries[VERSION_HEADER]
    return _dumps(entries, meta or _unzipped(data)) if entries else b""


def _unzipped(data: bytes | None) -> bytes:
    """Decompress a job's data if it is compressed, or raise NotEditable."""
    raw = inflate(data) if data and is_zipped(data) else data or b""
    if isinstance(raw, Unreadable):
        raise NotEditable(raw.detail)
    return raw


def _call(raw: bytes) -> Any:
    """Decode a job's data to its function path, instance, args and kwargs."""
    call = lossless_pickle.loads(raw, spare_opaques=1) if stored_method(raw) else _loads(raw)
    match call:
        case [str(), None | PickledObject(is_instance=False), tuple() | list(), dict()]:
            return call
        case [str(), PickledObject(), _, _]:
            raise NotEditable("it calls a method of an instance that jobctl cannot write back")
    raise NotEditable("its data is not a function's path with its arguments")


def _pickled_method_call(method: MethodName, args: Any, kwargs: Any, like: bytes) -> bytes:
    """Pickle the call of a class method as RQ does, without importing the class."""
    if not (str(method).isascii() and all(map(str.isidentifier, str(method).split(".")))):
        raise NotEditable("jobctl writes a method's name only if it is an import path in ASCII")
    data = lossless_pickle.dumps((None, None, args, kwargs), like)
    # The two placeholders are replaced. The first frame would have the wrong length, and a pickle
    # needs none. Neither new item is memoized, so the references in the rest still hold.
    start = 11 if data[2:3] == pickle.FRAME else 2
    name = method.method.encode()
    return b"".join(
        (
            *(data[:2], pickle.MARK),
            *(pickle.BINUNICODE, len(name).to_bytes(4, "little"), name),
            *(pickle.GLOBAL, f"{method.module}\n{method.owner}\n".encode()),
            data[start:].removeprefix(pickle.MARK + pickle.NONE + pickle.NONE),
        )
    )


def _loads(raw: bytes) -> Any:
    return lossless_pickle.loads(raw) if is_pickle(raw) else lossless_json.loads(raw)


def _dumps(value: Any, like: bytes) -> bytes:
    """Encode a value with the serializer that wrote `like`."""
    return (
        lossless_pickle.dumps(value, like)
        if is_pickle(like)
        else lossless_json.dumps(value).encode()
    )


def _described(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Return the description that RQ would give this call."""
    keywords = sorted(f"{key}={_brief(value)}" for key, value in kwargs.items())
    return f"{name}({', '.join([*map(_brief, args), *keywords])})"


def _brief(value: object) -> str:
    """Return an argument's repr, shortened as RQ does in a description."""
    try:
        whole = repr(value)
    except ValueError:  # an integer of thousands of digits
        return "..."
    return whole if len(whole) <= _DESCRIBED else f"{whole[:_DESCRIBED]}..."
