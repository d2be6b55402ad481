"""One stored message as a job, with the jobs that are named inside it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from jobctl.backends.redis import text
from jobctl.formats.guard_records import storable
from jobctl.formats.payload import VERSION_HEADER, load_json, version_of
from jobctl.formats.pickles import load_pickle
from jobctl.formats.tracebacks import read_traceback
from jobctl.model import UNRECORDED, Call, Failure, Job, SkipReason, State, Unreadable, Verdict
from jobctl.systems.dramatiq.declared import CALLBACKS

PICKLE = b"\x80"
_NESTED_MARK = "#"
NESTING_OPTIONS = frozenset({"pipe_target", "group_completion_callbacks", *CALLBACKS})

_FOREIGN = "the message is neither JSON nor a pickle"
_GONE = Unreadable(Verdict.UNDECODABLE, "the dead letter has no message")
_NOT_A_MESSAGE = Unreadable(Verdict.UNDECODABLE, "the message lacks Dramatiq's fields")
_REQUIRED = {"queue_name", "actor_name", "args", "kwargs", "options"}
_FIELDS = {*_REQUIRED, "message_id", "message_timestamp"}
_CACHED_CHARACTERS = 8192
_OWN_FRAME = re.compile(r"(^|/)dramatiq/(worker|actor|generic|asyncio)\.py$").search

Fields = dict[str, Any]


def read_job(
    raw: bytes | None, redis_id: bytes, queue: str, state: State, native: str
) -> tuple[Job, Fields | None]:
    """The job, and the fields of its message if a worker would take that."""
    if raw is None:
        gone = Job(
            text(redis_id), None, None, queue, state, native, _GONE, obstacle=SkipReason.MISSING
        )
        return gone, None
    fields, has_opaque = load_pickle(raw) if raw[:1] == PICKLE else (load_json(raw), False)
    if not is_message(fields):
        body = fields if isinstance(fields, Unreadable) else _NOT_A_MESSAGE
        if body is fields and raw[:1] not in b"{[\x80" and body.verdict is Verdict.UNDECODABLE:
            body = Unreadable(Verdict.UNCHECKED, _FOREIGN, raw)
        return Job(text(redis_id), None, None, queue, state, native, body, len(raw)), None
    name, job_id = fields["actor_name"], fields.get("message_id")
    if not (job_id and type(job_id) is str):
        job_id = text(redis_id)
    if not (name.isascii() and job_id.isascii()):
        name, job_id = storable(name), storable(job_id)
    call = Call(fields["args"], fields["kwargs"], None, has_opaque)
    version = version_of(call, header=fields["options"].get(VERSION_HEADER))
    return Job(job_id, name, version, queue, state, native, call, len(raw)), fields


def is_message(value: Any) -> bool:
    return (
        type(value) is dict
        and (value.keys() == _FIELDS or _REQUIRED <= value.keys() <= _FIELDS)
        and type(value["actor_name"]) is str
        and type(value["args"]) in (list, tuple)
        and type(value["kwargs"]) is type(value["options"]) is dict
    )


def retries(fields: Fields) -> int:
    found = fields["options"].get("retries")
    return found if type(found) is int and 0 < found < 2**31 else 0


def last_failure(fields: Fields) -> Failure:
    """Dramatiq parks the bytes last enqueued, so they tell of the last run but one, if any."""
    stored = fields["options"].get("traceback")
    if type(stored) is str and retries(fields):
        read = _cached_failure if len(stored) < _CACHED_CHARACTERS else _failure
        return read(stored)
    return UNRECORDED


def _failure(stored: str) -> Failure:
    raised = read_traceback(storable(stored))[-1]
    # A handler may call another actor, so every frame must be Dramatiq's own.
    in_dramatiq = all(_OWN_FRAME(frame.path) for frame in raised.frames)
    at_the_call = raised.frames and raised.frames[-1].function == "__call__"
    if raised.is_binding_error and in_dramatiq and at_the_call:
        return Failure(State.QUARANTINED, str(Verdict.UNDECODABLE), raised.message)
    return Failure(State.DEAD, "exhausted", raised.message)


_cached_failure = lru_cache(256)(_failure)


def is_in_group(fields: Fields) -> bool:
    """Whether a group's callbacks wait for it, or for a later step of its pipeline."""
    while is_message(fields):
        if fields["options"].get("group_completion_uuid"):
            return True
        fields = fields["options"].get("pipe_target")
    return False


def nested_jobs(host: Job, fields: Fields) -> Iterator[Job]:
    """Pipeline steps and callbacks, at any depth, numbered in a fixed order."""
    has_opaque = isinstance(host.body, Call) and host.body.has_opaque
    pending, number = [fields], 0
    while pending:
        options = pending.pop(0)["options"]
        found: list[Job] = []
        group = options.get("group_completion_callbacks")
        for kind, inner in (
            ("pipe_target", options.get("pipe_target")),
            *(("group_callback", each) for each in (group if type(group) is list else ())),
        ):
            if is_message(inner):
                gets_result = kind == "pipe_target" and not inner["options"].get("pipe_ignore")
                call = Call(inner["args"], inner["kwargs"], -1 if gets_result else None, has_opaque)
                version = version_of(call, header=inner["options"].get(VERSION_HEADER))
                name, queue = storable(inner["actor_name"]), storable(str(inner["queue_name"]))
                found.append(Job("", name, version, queue, State.BLOCKED, kind, call))
                pending.append(inner)
            elif inner is not None:
                found.append(Job("", None, None, host.queue, State.BLOCKED, kind, _NOT_A_MESSAGE))
        for kind in CALLBACKS:
            if (callback := options.get(kind)) and type(callback) is str:
                found.append(Job("", storable(callback), 1, host.queue, State.BLOCKED, kind))
        for job in found:
            number += 1
            job.id, job.native = f"{host.id}{_NESTED_MARK}{number}", host.native
            job.enqueued_at, job.host_state = host.enqueued_at, host.state
            yield job
