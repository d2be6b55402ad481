"""Gives a stored message a new name, queue, due time or payload, and leaves the rest as it is."""

import re

from jobctl.backends.redis.key_dumps import from_plain, to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, lossless_pickle
from jobctl.formats.payload import VERSION_HEADER
from jobctl.model import Call, Edit, Payload, Record
from jobctl.systems.dramatiq.job_format import PICKLE, Fields, is_message
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, READY

_QUEUE = re.compile(r"[a-zA-Z_][a-zA-Z0-9._-]*(?<!\.DQ)(?<!\.XQ)(?<!\.msgs)").fullmatch


def payload_of(record: Record) -> Call:
    """Return the arguments of a record's message, read without loss."""
    fields = _fields(from_plain(record["message"]))
    return Call(fields["args"], fields["kwargs"])


def revised(record: Record, edit: Edit, payload: Payload | None) -> Record:
    """Return a copy of the record with the edit applied, in the message's own encoding."""
    stored, record = from_plain(record["message"]), dict(record)
    fields = _fields(stored)
    if edit.name:
        fields["actor_name"] = edit.name
    if payload:
        fields["args"] = type(fields["args"])(payload.call.args)
        fields["kwargs"] = payload.call.kwargs
        if payload.version:
            fields["options"][VERSION_HEADER] = payload.version
    _set_due_time(record, fields, edit)
    if edit.queue:
        if not _QUEUE(edit.queue):
            raise NotEditable(f"Dramatiq allows no queue named '{edit.queue}'")
        record["queue"] = edit.queue
    if edit.queue or edit.due:
        fields["queue_name"] = _queue_name(record, str(fields["queue_name"]))
    if stored.startswith(PICKLE):
        return record | {"message": to_plain(lossless_pickle.dumps(fields, like=stored))}
    return record | {"message": lossless_json.dumps(fields)}


def _set_due_time(record: Record, fields: Fields, edit: Edit) -> None:
    """Set or remove the message's `eta`, and move the record to the matching part of its queue."""
    options = fields["options"]
    if edit.is_due_now:
        record["part"] = READY.decode()
        options.pop("eta", None)
    elif edit.due:
        record["part"], options["eta"] = DELAYED.decode(), int(edit.due.timestamp() * 1000)
        match options.get("max_age"), fields.get("message_timestamp"):
            case int(age) | float(age), int(sent_at) if 0 < age <= options["eta"] - sent_at:
                raise NotEditable("it would be past its max_age by then")


def _queue_name(record: Record, old_name: str) -> str:
    """Return the `queue_name` for the message of a record that has moved."""
    suffix: str = record["part"]
    if suffix == DEAD.decode():
        # A dead letter names the queue or the delay queue that a requeue puts it in.
        suffix = DELAYED.decode() if old_name.endswith(DELAYED.decode()) else ""
    return from_plain(record["queue"]).decode(errors="replace") + suffix


def _fields(stored: bytes) -> Fields:
    """Parse a message so that it can be written back without loss, or raise NotEditable."""
    fields: Fields = (lossless_pickle if stored.startswith(PICKLE) else lossless_json).loads(stored)
    if not is_message(fields):
        raise NotEditable("the message lacks Dramatiq's fields")
    return fields
