"""A stored message with another name, queue, due time or payload, and all else as it was."""

import re

from jobctl.backends.redis.key_dumps import from_plain, to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, lossless_pickle
from jobctl.formats.payload import VERSION_HEADER
from jobctl.model import Call, Edit, Payload, Record
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, READY
from jobctl.systems.dramatiq.messages import PICKLE, Fields, is_message

_QUEUE = re.compile(r"[a-zA-Z_][a-zA-Z0-9._-]*(?<!\.DQ)(?<!\.XQ)(?<!\.msgs)").fullmatch


def payload_of(record: Record) -> Call:
    fields = _fields(from_plain(record["message"]))
    return Call(fields["args"], fields["kwargs"])


def revised(record: Record, edit: Edit, payload: Payload | None) -> Record:
    stored, record = from_plain(record["message"]), dict(record)
    fields, delayed = _fields(stored), DELAYED.decode()
    options = fields["options"]
    if edit.name:
        fields["actor_name"] = edit.name
    if payload:
        fields["args"] = type(fields["args"])(payload.call.args)
        fields["kwargs"] = payload.call.kwargs
        options |= {VERSION_HEADER: payload.version} if payload.version else {}
    if edit.is_due_now:
        record["part"] = READY.decode()
        options.pop("eta", None)
    elif edit.due:
        record["part"], options["eta"] = delayed, int(edit.due.timestamp() * 1000)
        match options.get("max_age"), fields.get("message_timestamp"):
            case int(age) | float(age), int(sent_at) if 0 < age <= options["eta"] - sent_at:
                raise NotEditable("it would be past its max_age by then")
    if edit.queue:
        if not _QUEUE(edit.queue):
            raise NotEditable(f"Dramatiq allows no queue named '{edit.queue}'")
        record["queue"] = edit.queue
    if edit.queue or edit.due:
        # A dead letter names the queue or the delay queue that a requeue puts it in.
        is_dead = record["part"] == DEAD.decode()
        part = delayed * str(fields["queue_name"]).endswith(delayed) if is_dead else record["part"]
        fields["queue_name"] = from_plain(record["queue"]).decode(errors="replace") + part
    if stored.startswith(PICKLE):
        return record | {"message": to_plain(lossless_pickle.dumps(fields, like=stored))}
    return record | {"message": lossless_json.dumps(fields)}


def _fields(stored: bytes) -> Fields:
    fields: Fields = (lossless_pickle if stored.startswith(PICKLE) else lossless_json).loads(stored)
    if not is_message(fields):
        raise NotEditable("the message lacks Dramatiq's fields")
    return fields
