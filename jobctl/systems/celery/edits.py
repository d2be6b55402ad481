"""Gives a stored job another name, queue, due time or payload, and leaves the rest as it is."""

import base64
import bz2
import json
import lzma
import zlib
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from jobctl.backends.redis.key_dumps import from_plain, to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, lossless_pickle
from jobctl.formats.payload import VERSION_HEADER, load_json
from jobctl.model import Call, Edit, Payload, Record, Unreadable
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.dead_letters import parked_record, read_parked
from jobctl.systems.celery.job_format import (
    JSON,
    PICKLE,
    decode_tagged_values,
    is_envelope,
    is_json_call,
    read_time,
    unpack_body,
)
from jobctl.systems.celery.keys import AppConfig, Namespace

_LONGEST_REPR = 1024  # as Celery's own
_PACKERS: dict[str, Callable[[bytes], bytes]] = {
    "application/x-gzip": zlib.compress,
    "application/x-bz2": bz2.compress,
    "application/x-lzma": lzma.compress,
}


def payload_of(space: Namespace, record: Record) -> Call:
    """Return the arguments of the job in an archive record."""
    return _editor_for(space, record).call()


def edited_record(space: Namespace, record: Record, edit: Edit, payload: Payload | None) -> Record:
    """Return an archive record with the edit's name, queue and due time, and this payload."""
    editor = _editor_for(space, record)
    editor.apply(edit, payload)
    message = json.dumps(editor.envelope, default=str).encode()
    failure = read_parked(from_plain(record["parked"]))[0] if "parked" in record else None
    key = failure.native.get("list") if failure else record.get("list")
    if not isinstance(key, str):
        raise NotEditable("nothing shows which queue it came from")
    if edit.queue:
        key = space.list_in_queue(key, edit.queue)
    if not failure:
        return {"message": to_plain(message), "list": key}
    failure = replace(failure, native={**failure.native, "list": key})
    return {"parked": to_plain(parked_record(failure, message))}


def _editor_for(space: Namespace, record: Record) -> "MessageEditor":
    if "parked" in record:
        return MessageEditor(from_plain(record["parked"]).partition(b"\n")[2], space.app_config)
    return MessageEditor(from_plain(record.get("message", "")), space.app_config)


def envelope_in(stored: bytes) -> dict[str, Any] | None:
    """Return the parsed envelope of a list's entry or a claim, or None if it has none."""
    value = load_json(stored)
    value = value[0] if value and type(value) is list else value
    return value if is_envelope(value) else None


class MessageEditor:
    """Changes one message in its `envelope`. Each method raises NotEditable if it cannot."""

    def __init__(self, stored: bytes, app_config: AppConfig) -> None:
        if not (envelope := envelope_in(stored)):
            raise NotEditable("the entry is not a Kombu message")
        self.envelope, self._serializers = envelope, app_config.serializers
        self._headers = envelope["headers"] = dict(mapping(envelope.get("headers")))

    def call(self) -> Call:
        """Return the task's arguments."""
        return _call_in(self._content())

    def apply(self, edit: Edit, payload: Payload | None) -> None:
        """Set the edit's name, queue and due time, and the payload if one is given."""
        headers, fields = self._headers, self._new_fields(edit)
        # Protocol 1 has no header for the name, and keeps such fields in its body.
        has_headers = "task" in headers
        content = self._content() if payload or (fields and not has_headers) else None
        expires = read_time({**mapping(content), **headers}.get("expires"))
        if edit.due and expires and expires <= edit.due:
            raise NotEditable("it expires before that time, and a worker would drop it")
        if payload:
            content = self._with_payload(content, payload)
        if isinstance(content, dict):
            content |= fields
        headers |= {key: each for key, each in fields.items() if has_headers or key in headers}
        if content is not None:
            self._store(content)
        if edit.queue:
            # Kombu goes by this to deliver the job again, and Celery to send a retry.
            properties = self.envelope["properties"]
            route = {"exchange": "", "routing_key": edit.queue}
            properties["delivery_info"] = {**mapping(properties.get("delivery_info")), **route}

    def _new_fields(self, edit: Edit) -> dict[str, Any]:
        """Return the message's fields that a new name or due time changes."""
        headers = self._headers
        fields: dict[str, Any] = {}
        if edit.name:
            fields["task"] = edit.name
            if headers.get("shadow") and headers["shadow"] == headers.get("task"):
                fields["shadow"] = edit.name
        if edit.due:
            fields["eta"] = None if edit.is_due_now else edit.due.astimezone(UTC).isoformat()
        return fields

    def _with_payload(self, content: Any, payload: Payload) -> Any:
        """Return the body with new arguments, and update the headers that describe them."""
        old, new = _call_in(content), payload.call
        args = tuple(new.args) if isinstance(old.args, tuple) else list(new.args)
        for header, was, now in (
            ("argsrepr", old.args, args),
            ("kwargsrepr", old.kwargs, new.kwargs),
        ):
            if header in self._headers and repr(was) != repr(now):
                self._headers[header] = _new_repr(self._headers[header], was, now)
        if payload.version:
            self._headers[VERSION_HEADER] = payload.version
        if isinstance(content, dict):
            return {**content, "args": args, "kwargs": new.kwargs}
        return type(content)((args, new.kwargs, content[2]))

    def _content(self) -> Any:
        """Decode the body in a way that `_store` can encode again without loss."""
        kind, data = self.envelope.get("content-type"), unpack_body(self.envelope)
        if isinstance(data, Unreadable):
            raise NotEditable(data.detail)
        self._data = data
        if self._has_own_serializer():
            if not is_json_call(kind, data):
                raise NotEditable("its body is neither Celery's JSON nor a pickle")
            if not (self._serializers and self._serializers.is_own(str(kind))):
                raise NotEditable("it has the app's own serializer, so give the app as --registry")
            # What the serializer means by a tagged value is unknown, so each stays as it is.
            return lossless_json.loads(data)
        if kind == PICKLE:
            return lossless_pickle.loads(data)
        content = lossless_json.loads(data)
        try:
            return (
                decode_tagged_values(content, lambda tagged: tagged)
                if b'"__type__"' in data
                else content
            )
        except (ValueError, TypeError, AttributeError, ArithmeticError):
            raise NotEditable("a date, decimal or UUID in its body is malformed") from None

    def _has_own_serializer(self) -> bool:
        kind = self.envelope.get("content-type")
        is_replaced = self._serializers is not None and self._serializers.is_own(str(kind))
        return kind not in (JSON, PICKLE) or is_replaced

    def _dump_for_own_serializer(self, content: Any) -> bytes:
        """Return the body as plain JSON, having checked that the app's serializer reads it."""
        assert self._serializers
        data = lossless_json.dumps(content, _refuse_value).encode()
        decoded = self._serializers.decode(self.envelope["content-type"], data)
        if isinstance(decoded, Unreadable):
            raise NotEditable(f"after this change, {decoded.detail}")
        _call_in(decoded)
        return data

    def _store(self, content: Any) -> None:
        """Encode the body into the envelope, with the serializer and compression that it had."""
        envelope = self.envelope
        if self._has_own_serializer():
            data = self._dump_for_own_serializer(content)
        elif envelope["content-type"] == PICKLE:
            data = lossless_pickle.dumps(content, like=self._data)
        else:
            data = lossless_json.dumps(content, _tagged).encode()
        if envelope["properties"].get("body_encoding") == "base64":
            codec = self._headers.get("compression")
            data = base64.b64encode(_PACKERS[codec](data) if codec else data)
        envelope["body"] = data.decode()


def _call_in(content: Any) -> Call:
    """Return the arguments in a decoded body of either protocol."""
    if isinstance(content, dict):
        content = (content.get("args", ()), content.get("kwargs", {}), None)
    match content:
        case [list(args) | tuple(args), dict(kwargs), _]:
            return Call(args, kwargs)
    raise NotEditable("its body is not a task's arguments")


def _new_repr(stored: object, old: Any, new: Any) -> str:
    """Return the new `argsrepr` or `kwargsrepr` header, which workers write to their logs.

    If the producer kept the old values out of it, the new ones are kept out too.
    """
    if stored == repr(old) or (isinstance(old, list) and stored == repr(tuple(old))):
        shown = repr(tuple(new) if str(stored).startswith("(") else new)
    elif isinstance(new, dict):
        shown = "{" + ", ".join(f"{key!r}: ..." for key in new) + "}"
    else:
        shown = "(" + ", ".join("..." for _ in new) + ")"
    return shown if len(shown) <= _LONGEST_REPR else f"{shown[:_LONGEST_REPR]}..."


def _refuse_value(value: object) -> dict[str, Any]:
    raise NotEditable(f"only the app's own serializer can store a {type(value).__name__}")


def _tagged(value: object) -> dict[str, Any]:
    """Return the `__type__` object by which Kombu stores a value that JSON lacks."""
    tagged: tuple[str, Any]
    match value:
        case datetime():
            tagged = "datetime", value.isoformat()
        case date():
            tagged = "date", value.isoformat()
        case time():
            tagged = "time", value.isoformat()
        case Decimal():
            tagged = "decimal", str(value)
        case UUID():
            tagged = "uuid", {"hex": value.hex}
        case bytes():
            tagged = "base64", base64.b64encode(value).decode()
        case _:
            raise NotEditable(f"a {type(value).__name__} cannot be stored in its JSON body")
    return dict(zip(("__type__", "__value__"), tagged, strict=True))
