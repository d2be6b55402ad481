"""Gives a BullMQ job's record a new name, due time or payload."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from jobctl.backends.redis.key_dumps import to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json
from jobctl.formats.payload import VERSION_HEADER, VERSION_KEY
from jobctl.model import Call, Edit, Payload, Record
from jobctl.systems.bullmq.archive_records import fields_of
from jobctl.systems.bullmq.keys import DELAYED, FAILED, TICKS_PER_MS, WAIT

_NEW_SCHEDULER = (
    "Deploy a new upsertJobScheduler call, or remove the scheduler with "
    "`{jobctl} discard NAME --schedules`."
)


def payload_of(record: Record) -> Call:
    """Return the record's `data`, read without loss."""
    return lossless_json.read_call(_complete_fields(record)["data"])


def revised(record: Record, edit: Edit, payload: Payload | None, now: datetime) -> Record:
    """Return a copy of the record with the edit applied, or raise NotEditable."""
    fields: dict[str, Any] = _complete_fields(record)
    if "rjk" in fields and (edit.name or edit.due):
        raise NotEditable("a job scheduler gave it its name and due time", _NEW_SCHEDULER)
    if "rjk" in fields and record["index"] != FAILED.decode():
        # Release 5 makes each run from the one before, unless the scheduler has data of its own.
        raise NotEditable("its job scheduler may pass its data on", _NEW_SCHEDULER)
    if edit.name:
        fields["name"] = edit.name.encode()
    if payload:
        _set_payload(fields, payload)
    if edit.is_due_now and record["index"] == DELAYED.decode():
        record, fields["delay"] = record | {"index": WAIT.decode(), "score": None}, b"0"
    elif edit.due and not edit.is_due_now:
        score = int(edit.due.timestamp() * 1000) * TICKS_PER_MS
        record = record | {"index": DELAYED.decode(), "score": str(score)}
        fields["delay"] = b"%d" % max(0, (edit.due - now).total_seconds() * 1000)
    words = [word for name, value in fields.items() for word in (name, to_plain(value))]
    return record | {"keys": record["keys"] | {"": record["keys"][""] | {"value": words}}}


def _set_payload(fields: dict[str, bytes], payload: Payload) -> None:
    """Store the payload in `data`, and its version in `opts` unless `data` alone carries it."""
    fields["data"] = lossless_json.write_call(fields["data"], payload.call).encode()
    if payload.version:
        options = lossless_json.loads(fields["opts"])
        if VERSION_HEADER in options or VERSION_KEY not in payload.call.kwargs:
            options = options | {VERSION_HEADER: payload.version}
            fields["opts"] = lossless_json.dumps(options).encode()


def _complete_fields(record: Record) -> dict[str, bytes]:
    """Return the fields of the record's hash, or raise NotEditable if any is missing."""
    with suppress(ValueError, TypeError, KeyError):
        if (fields := fields_of(record)).keys() >= {"name", "data", "opts"}:
            return fields
    raise NotEditable("its hash is damaged")
