"""Parses one stored Celery message: Kombu's envelope, and the task call in its body."""

import binascii
import bz2
import lzma
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, time
from decimal import Decimal
from typing import Any, Protocol
from uuid import UUID

from jobctl.formats.payload import (
    BAD_COMPRESSION,
    MAX_BYTES,
    TOO_LARGE,
    VERSION_HEADER,
    inflate,
    load_json,
    version_of,
)
from jobctl.formats.pickles import load_pickle
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Call, Opaque, Unreadable, Verdict
from jobctl.systems.celery.canvas import (
    SIGNATURE_MARK,
    CanvasStep,
    linked_steps,
    mapping,
    passed_steps,
)
from jobctl.systems.celery.dead_letters import made_up_id
from jobctl.systems.celery.inflight_records import MARK, ClaimMark, identity

JSON, PICKLE = "application/json", "application/x-python-serialize"
_RAW_TYPES = (None, "application/data", "application/text")  # which Kombu does not decode
_SEQUENCES = (list, tuple)
_SIGNATURE_MARK = SIGNATURE_MARK.encode()
_NOT_AN_ENVELOPE = Unreadable(Verdict.UNDECODABLE, "the entry is not a Kombu message")
_NOT_BASE64 = Unreadable(Verdict.UNDECODABLE, "the body is not base64")
_NOT_A_CALL = Unreadable(Verdict.UNDECODABLE, "the body is not a task's arguments")
_BAD_VALUE = Unreadable(Verdict.UNDECODABLE, "a date, decimal or UUID in the body is malformed")
NOT_ACCEPTED = Unreadable(Verdict.UNDECODABLE, "accept_content does not allow the content type")
_OTHER_CODEC = Unreadable(Verdict.UNCHECKED, "the body is compressed, but not by zlib, bz2 or lzma")
_OTHER_SERIALIZER = Unreadable(Verdict.UNCHECKED, "the body is neither JSON nor a pickle")

_STREAMS: dict[str, Callable[[], Any]] = {
    "application/x-bz2": bz2.BZ2Decompressor,
    "application/x-lzma": lambda: lzma.LZMADecompressor(memlimit=2 * MAX_BYTES),
}
_TAGGED: dict[str, Callable[[Any], Any]] = {
    "datetime": datetime.fromisoformat,
    "date": lambda value: datetime.fromisoformat(value).date(),
    "time": time.fromisoformat,
    "decimal": Decimal,
    "uuid": lambda value: UUID(**value),
    "bytes": str.encode,
    "base64": binascii.a2b_base64,
}

# A pickled signature is a call of this function on the mapping that JSON would have held.
_SIGNATURE = "celery.canvas.signature"


class BodyDecoder(Protocol):
    """An application's own way to decode bodies. serializers.py has it, since it needs Kombu."""

    def accepts(self, content_type: str) -> bool: ...

    def is_own(self, content_type: str) -> bool: ...

    def decode(self, content_type: str, data: bytes) -> Any: ...


@dataclass(slots=True)
class Message:
    """One parsed entry of a list, a claim or a parked record."""

    id: str
    name: str | None
    version: int | None
    body: Call | Unreadable
    size: int  # as stored, and unpacked
    headers: Mapping[str, Any] = field(default_factory=dict)
    properties: Mapping[str, Any] = field(default_factory=dict)
    # ETA, expiry and retries: the headers in protocol 2, and the body in protocol 1.
    fields: Mapping[str, Any] = field(default_factory=dict)
    links: Mapping[str, Any] = field(default_factory=dict)  # its chain, chord and callbacks
    has_signatures: bool = False  # the body may hold a signature of another task
    is_envelope: bool = True
    mark: object = None  # what a guard wrote into the claim, unparsed
    content_type: str | None = None

    @property
    def identity(self) -> str:
        """The key of this delivery, which stays the same as it moves between Redis keys."""
        return identity(self.id, self.properties.get("delivery_tag"))

    def holder_at(self, claimed_at: float | None) -> ClaimMark | None:
        """Return the guard's mark on the claim made at that time, or None if it has none."""
        mark = ClaimMark.load(self.mark)
        return mark if mark and mark.claimed_at == claimed_at else None

    @property
    def retries(self) -> int:
        retries = self.fields.get("retries")
        return retries if type(retries) is int and 0 < retries < 2**31 else 0

    @property
    def in_chord(self) -> bool:
        return bool(self.links.get("chord"))

    def steps(self) -> Iterator[CanvasStep]:
        """Yield the other tasks that the message names, in its links or its arguments."""
        yield from linked_steps(self.links)
        if self.has_signatures and isinstance(self.body, Call):
            yield from passed_steps([self.body.args, self.body.kwargs])


def read_time(value: object) -> datetime | None:
    """Parse an ISO time, or return None. One with no offset is in UTC, as in Celery."""
    try:
        moment = datetime.fromisoformat(str(value))
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def is_envelope(value: object) -> bool:
    """Return whether parsed JSON has the shape of a Kombu message."""
    return isinstance(value, dict) and "body" in value and type(value.get("properties")) is dict


def read_message(
    raw: bytes, serializers: BodyDecoder | None = None, *, is_claimed: bool = False
) -> Message:
    """Parse a stored message. One that is damaged gets an Unreadable as its body.

    Kombu stores a claimed message in a JSON array, with its exchange and routing key.
    """
    envelope = load_json(raw)
    if is_claimed and envelope and type(envelope) is list:
        envelope = envelope[0]
    if not is_envelope(envelope):
        is_too_much = isinstance(envelope, Unreadable) and envelope.verdict is Verdict.UNCHECKED
        why = envelope if is_too_much else _NOT_AN_ENVELOPE
        return Message(made_up_id(raw), None, None, why, len(raw), is_envelope=False)
    data = unpack_body(envelope)
    kind = str(envelope.get("content-type") or "application/data")
    is_accepted = not serializers or serializers.accepts(kind)
    content, has_opaque = _deserialize(kind, data, serializers if is_accepted else None)
    fields = headers = mapping(envelope.get("headers"))
    if isinstance(content, dict):
        fields = {**content, **headers}
        content = (content.get("args", ()), content.get("kwargs", {}), content)
    body, links = _call(content, has_opaque)
    name, properties = fields.get("task"), envelope["properties"]
    plain = data if isinstance(data, bytes) else b""
    return Message(
        valid_unicode(fields.get("id") or properties.get("correlation_id") or made_up_id(raw)),
        valid_unicode(name) if isinstance(name, str) else None,
        version_of(body, header=headers.get(VERSION_HEADER)),
        body if is_accepted else NOT_ACCEPTED,
        len(raw) + len(plain),
        headers,
        properties,
        fields,
        links,
        plain.find(_SIGNATURE_MARK) >= 0 or bool(serializers and serializers.is_own(kind)),
        True,
        envelope.get(MARK),
        kind,
    )


def _call(content: Any, has_opaque: bool) -> tuple[Call | Unreadable, Mapping[str, Any]]:
    """Split a decoded body into its arguments and its links to other tasks."""
    if isinstance(content, _SEQUENCES) and len(content) == 3:
        args, kwargs, links = content
        are_links = isinstance(links, dict) or links is None
        if isinstance(args, _SEQUENCES) and isinstance(kwargs, dict) and are_links:
            return Call(args, kwargs, None, has_opaque), links or {}
    return content if isinstance(content, Unreadable) else _NOT_A_CALL, {}


def read_content(envelope: Mapping[str, Any]) -> Any:
    """Return the decoded body of any Kombu message, or an Unreadable."""
    return _deserialize(envelope.get("content-type"), unpack_body(envelope), None)[0]


def unpack_body(envelope: Mapping[str, Any]) -> bytes | Unreadable:
    """Return the body's bytes, with base64 and compression undone."""
    body = envelope["body"]
    if not isinstance(body, str):
        return _NOT_A_CALL
    if envelope["properties"].get("body_encoding") != "base64":
        return body.encode(errors="surrogatepass")
    try:
        data = binascii.a2b_base64(body)
    except ValueError:
        return _NOT_BASE64
    headers = envelope.get("headers")
    codec = headers.get("compression") if isinstance(headers, dict) else None
    return _decompressed(data, str(codec)) if codec else data


def _decompressed(data: bytes, codec: str) -> bytes | Unreadable:
    if codec == "application/x-gzip":  # which is a zlib stream
        return inflate(data)
    if codec not in _STREAMS:
        return _OTHER_CODEC
    stream = _STREAMS[codec]()
    try:
        content: bytes = stream.decompress(data, MAX_BYTES + 1)
    except (OSError, lzma.LZMAError):
        return BAD_COMPRESSION
    if len(content) > MAX_BYTES:
        return TOO_LARGE
    return content if stream.eof else BAD_COMPRESSION


def _deserialize(
    kind: Any, data: bytes | Unreadable, serializers: BodyDecoder | None
) -> tuple[Any, bool]:
    """Deserialize a body of this content type. Return it, and whether it holds an Opaque."""
    if isinstance(data, Unreadable):
        return data, False
    if serializers and serializers.is_own(kind):
        return serializers.decode(kind, data), False
    if kind == PICKLE:
        return load_pickle(data, [_SIGNATURE])
    # Where the app is known, it has no decoder for this type, so its workers cannot read the body.
    if kind != JSON and (serializers or not is_json_call(kind, data)):
        return replace(_OTHER_SERIALIZER, raw=data), False
    value, has_opaque = parse_json(data)
    if has_opaque and serializers:  # the app may have registered these types
        return serializers.decode(kind, data), False
    return value, has_opaque


def is_json_call(kind: Any, data: bytes) -> bool:
    """Return whether a body of the application's own content type is a task's call in JSON."""
    if kind in _RAW_TYPES or not data.startswith((b"[", b"{")):
        return False
    match load_json(data):
        case [list(), dict(), dict() | None] | {"task": str(), "args": list()}:
            return True
    return False


def parse_json(data: bytes) -> tuple[Any, bool]:
    """Parse JSON as Kombu does. Return the value, and whether it holds an Opaque."""
    value = load_json(data)
    if data.find(b'"__type__"') < 0:  # faster than `in`
        return value, False
    opaque: list[Opaque] = []

    def stand_in(tagged: dict[str, Any]) -> Opaque:
        opaque.append(Opaque(valid_unicode(tagged["__type__"])[:200]))
        return opaque[-1]

    try:
        value = decode_tagged_values(value, stand_in)
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        return _BAD_VALUE, False
    return value, bool(opaque)


def decode_tagged_values(value: Any, unknown: Callable[[dict[str, Any]], Any]) -> Any:
    """Replace Kombu's `__type__` objects by their values, calling `unknown` for other types."""
    if isinstance(value, list):
        return [decode_tagged_values(each, unknown) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"__type__", "__value__"}:
        return {key: decode_tagged_values(each, unknown) for key, each in value.items()}
    if make := _TAGGED.get(value["__type__"]):
        return make(value["__value__"])
    return unknown(value)
