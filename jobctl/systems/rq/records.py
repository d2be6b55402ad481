"""A job as an archive holds it, and what an edit makes of that."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.backends.redis.key_dumps import dump_keys, from_plain, to_plain
from jobctl.errors import NotEditable
from jobctl.formats import lossless_json, lossless_pickle
from jobctl.formats.payload import VERSION_HEADER, inflate
from jobctl.model import PARKED, Call, Edit, Job, Payload, Record, Unreadable
from jobctl.systems.rq.keys import EDIT_FIELD, Keys, host_id
from jobctl.systems.rq.payloads import is_pickle, is_zipped

_DESCRIBED = 75  # characters of each argument, as in RQ's `get_call_string`


def dump(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Record]:
    owned = [keys.owned_by(host_id(job)) for job in jobs]
    stored: list[bytes] = []
    for some in zip(*(roles.values() for roles in owned), strict=True):
        stored += set(some) - paging.absent(server, some)
    found = dump_keys(server, stored)
    return {
        job.id: {"keys": {role: found[key] for role, key in roles.items() if key in found}}
        | _place(job)
        for job, roles in zip(jobs, owned, strict=True)
        if roles["job"] in found
    }


def _place(job: Job) -> Record:
    """It is as the job was read, which any write checks. A hash may not have the true status."""
    at = job.native
    score = at.score and text(at.score)
    if job.state in PARKED:
        return {"failed_score": score}
    return {"waiting": {"status": text(at.status or b""), "score": score}}


def fields_of(record: Record, *names: str) -> list[bytes | None]:
    stored = record["keys"]["job"]["value"]
    fields = dict(zip(stored[::2], stored[1::2], strict=True))
    return [from_plain(fields[name]) if name in fields else None for name in names]


def payload_of(record: Record) -> Call:
    _, _, args, kwargs = _call(_unzipped(*fields_of(record, "data")))
    return Call(args, kwargs)


def revised(job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
    changes = _rewritten(record, edit.name, payload) if edit.name or payload else {}
    if edit.queue:
        changes["origin"] = edit.queue.encode()
    place = _place(job)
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
    data, meta, description = fields_of(record, "data", "meta", "description")
    raw = _unzipped(data)
    call = old_name, _, args, kwargs = _call(raw)
    if payload:
        args, kwargs = type(args)(payload.call.args), dict(payload.call.kwargs)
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
    """`meta` with that stamp, or with none. It is empty where nothing is left of it."""
    entries = _loads(meta) if meta else {}
    if not isinstance(entries, dict):
        raise NotEditable("its meta is not a mapping")
    entries[VERSION_HEADER] = version
    if version is None:
        del entries[VERSION_HEADER]
    return _dumps(entries, meta or _unzipped(data)) if entries else b""


def _unzipped(data: bytes | None) -> bytes:
    raw = inflate(data) if data and is_zipped(data) else data or b""
    if isinstance(raw, Unreadable):
        raise NotEditable(raw.detail)
    return raw


def _call(raw: bytes) -> Any:
    match call := _loads(raw):
        case [str(), None, tuple() | list(), dict()]:
            return call
    raise NotEditable("its data is not a function's path with its arguments")


def _loads(raw: bytes) -> Any:
    return lossless_pickle.loads(raw) if is_pickle(raw) else lossless_json.loads(raw)


def _dumps(value: Any, like: bytes) -> bytes:
    return (
        lossless_pickle.dumps(value, like)
        if is_pickle(like)
        else lossless_json.dumps(value).encode()
    )


def _described(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    keywords = sorted(f"{key}={_brief(value)}" for key, value in kwargs.items())
    return f"{name}({', '.join([*map(_brief, args), *keywords])})"


def _brief(value: object) -> str:
    try:
        whole = repr(value)
    except ValueError:  # an integer of thousands of digits
        return "..."
    return whole if len(whole) <= _DESCRIBED else f"{whole[:_DESCRIBED]}..."
