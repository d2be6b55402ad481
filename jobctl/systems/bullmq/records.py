"""A job, whole: its place, its hash and the keys that hang on it."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from jobctl.backends.redis import text
from jobctl.backends.redis.key_dumps import dump_keys, from_plain, to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json
from jobctl.formats.payload import VERSION_HEADER, VERSION_KEY
from jobctl.model import Call, Edit, Job, Payload, Record
from jobctl.systems.bullmq.keys import DELAYED, FAILED, TICKS_PER_MS, WAIT, Entry, Namespace

# What follows a job's key in each of its keys.
SUFFIXES = ("", ":logs", ":dependencies", ":processed", ":failed", ":unsuccessful")


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    entries: dict[str, Entry] = {job.id: job.native[0] for job in jobs}
    keys = [each.key + suffix.encode() for each in entries.values() for suffix in SUFFIXES]
    found = dump_keys(space.server, keys)
    return {
        job_id: {
            "queue": to_plain(entry.base[len(space.prefix) : -1]),
            "id": to_plain(entry.member),
            "index": entry.place.decode(),
            "score": entry.score and text(entry.score),
            "keys": {s: found[key] for s in SUFFIXES if (key := entry.key + s.encode()) in found},
        }
        for job_id, entry in entries.items()
        if entry.key in found
    }


def entry_of(space: Namespace, record: Record) -> Entry:
    base, score = space.prefix + from_plain(record["queue"]) + b":", record["score"]
    ticks = None if score is None else b"%d" % min(max(float(score), 0), 2**63)
    return Entry(base, from_plain(record["id"]), from_plain(record["index"]), ticks)


def fields_of(record: Record) -> dict[str, bytes]:
    own = record["keys"][""]
    words = [from_plain(each) for each in own["value"]] if own["type"] == "hash" else []
    return dict(zip(map(text, words[::2]), words[1::2], strict=True))


def payload_of(record: Record) -> Call:
    return lossless_json.read_call(_whole(record)["data"])


def revised(record: Record, edit: Edit, payload: Payload | None, now: datetime) -> Record:
    fields: dict[str, Any] = _whole(record)
    if "rjk" in fields and (edit.name or edit.due):
        raise NotEditable("a job scheduler gave it its name and due time; change that in BullMQ")
    if "rjk" in fields and record["index"] != FAILED.decode():
        # Release 5 makes each run from the one before, unless the scheduler has data of its own.
        raise NotEditable("its job scheduler may pass its data on; change that in BullMQ")
    if edit.name:
        fields["name"] = edit.name.encode()
    if payload:
        fields["data"] = lossless_json.write_call(fields["data"], payload.call).encode()
    if payload and payload.version:
        options = lossless_json.loads(fields["opts"])
        if VERSION_HEADER in options or VERSION_KEY not in payload.call.kwargs:
            fields["opts"] = lossless_json.dumps(
                options | {VERSION_HEADER: payload.version}
            ).encode()
    if edit.is_due_now and record["index"] == DELAYED.decode():
        record, fields["delay"] = record | {"index": WAIT.decode(), "score": None}, b"0"
    elif edit.due and not edit.is_due_now:
        score = int(edit.due.timestamp() * 1000) * TICKS_PER_MS
        record = record | {"index": DELAYED.decode(), "score": str(score)}
        fields["delay"] = b"%d" % max(0, (edit.due - now).total_seconds() * 1000)
    words = [word for name, value in fields.items() for word in (name, to_plain(value))]
    return record | {"keys": record["keys"] | {"": record["keys"][""] | {"value": words}}}


def _whole(record: Record) -> dict[str, bytes]:
    with suppress(ValueError, TypeError, KeyError):
        if (fields := fields_of(record)).keys() >= {"name", "data", "opts"}:
            return fields
    raise NotEditable("its hash is damaged")
