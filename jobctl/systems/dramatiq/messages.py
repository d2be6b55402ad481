"""One stored message as a job, with the jobs that are named inside it."""

from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any

import orjson

from jobctl.formats.guard import from_milliseconds, storable
from jobctl.formats.payload import (
    MAX_DEPTH,
    MAX_VERSION,
    VERSION_HEADER,
    VERSION_KEY,
    beyond_limits,
    load_json,
    version_of,
)
from jobctl.formats.pickles import load_pickle
from jobctl.formats.tracebacks import read_traceback
from jobctl.model import UNRECORDED, Call, Failure, Job, State, Unreadable, Verdict

NESTED_MARK = "#"
_CALLBACKS = ("on_success", "on_failure", "on_retry_exhausted")
NESTING_OPTIONS = frozenset({"pipe_target", "group_completion_callbacks", *_CALLBACKS})

_FOREIGN = "the message is neither JSON nor a pickle"
_NOT_A_MESSAGE = Unreadable(Verdict.UNDECODABLE, "the message lacks Dramatiq's fields")
_REQUIRED = {"queue_name", "actor_name", "args", "kwargs", "options"}
_FIELDS = {*_REQUIRED, "message_id", "message_timestamp"}
_all_fields = itemgetter(
    "actor_name", "queue_name", "args", "kwargs", "options", "message_id", "message_timestamp"
)
_SURELY_SHALLOW = 2 * MAX_DEPTH  # bytes
_CACHED_CHARACTERS = 8192

Fields = dict[str, Any]


def read_fields(raw: bytes) -> tuple[Fields | Unreadable, bool]:
    """A message that a worker would take, and whether it holds an Opaque."""
    value, has_opaque = load_pickle(raw) if raw[:1] == b"\x80" else (load_json(raw), False)
    if isinstance(value, Unreadable):
        is_foreign = raw[:1] not in b"{[\x80" and value.verdict is Verdict.UNDECODABLE
        return Unreadable(Verdict.UNCHECKED, _FOREIGN, raw) if is_foreign else value, False
    return value if is_message(value) else _NOT_A_MESSAGE, has_opaque


def is_message(value: Any) -> bool:
    return (
        type(value) is dict
        and (value.keys() == _FIELDS or _REQUIRED <= value.keys() <= _FIELDS)
        and type(value["actor_name"]) is str
        and type(value["args"]) in (list, tuple)
        and type(value["kwargs"]) is type(value["options"]) is dict
    )


def skim(
    stored: dict[bytes, Any], kept: list[Fields] | None = None
) -> tuple[list[tuple[str, int, bool]], dict[bytes, Any]]:
    """The name and version of each usual message, in order, and whether it is a retry.

    Any other is returned as it is, for `read_fields`. This loop sets the speed of a count.
    `kept` gets the usual messages themselves.
    """
    found, others = [], {}
    loads, has_no_nesting = orjson.loads, NESTING_OPTIONS.isdisjoint
    for field, raw in stored.items():
        try:
            if len(raw) < _SURELY_SHALLOW or not beyond_limits(raw):
                message = loads(raw)
                name, _, args, kwargs, options, _, _ = _all_fields(message)
                if (
                    len(message) == 7
                    and type(name) is str
                    and type(args) is list
                    and type(kwargs) is type(options) is dict
                    and has_no_nesting(options)
                ):
                    version = options.get(VERSION_HEADER)
                    if version is None:
                        payload = args[0] if len(args) == 1 and not kwargs else kwargs
                        version = payload.get(VERSION_KEY, 1) if type(payload) is dict else 1
                    if type(version) is int and 0 < version <= MAX_VERSION:
                        found.append((name, version, "retries" in options and retries(options) > 0))
                        if kept is not None:
                            kept.append(message)
                        continue
        except (ValueError, TypeError, KeyError):
            pass
        others[field] = raw
    return found, others


def as_job(fields: Fields, job_id: str, state: State, native: str, call: Call) -> Job:
    version = version_of(call, header=fields["options"].get(VERSION_HEADER))
    job = Job(job_id, plain(fields["actor_name"]), version, None, state, native, call)
    job.enqueued_at = from_milliseconds(fields.get("message_timestamp"))
    return job


def plain(value: str) -> str:
    return value if value.isascii() else storable(value)


def retries(options: Fields) -> int:
    found = options.get("retries")
    return found if type(found) is int and 0 < found < 2**31 else 0


def last_failure(options: Fields) -> Failure:
    """Dramatiq parks the bytes last enqueued, so they tell of the last run but one, if any."""
    stored = options.get("traceback")
    if type(stored) is str and retries(options):
        read = _cached_failure if len(stored) < _CACHED_CHARACTERS else _failure
        return read(stored)
    return UNRECORDED


def _failure(stored: str) -> Failure:
    raised = read_traceback(plain(stored))[-1]
    # A handler may call another actor, so every frame must be Dramatiq's own.
    in_dramatiq = all("/dramatiq/" in f"/{frame.path}" for frame in raised.frames)
    at_the_call = raised.frames and raised.frames[-1].function == "__call__"
    if raised.is_binding_error and in_dramatiq and at_the_call:
        return Failure(State.QUARANTINED, str(Verdict.UNDECODABLE), raised.message)
    return Failure(State.DEAD, "exhausted", raised.message)


_cached_failure = lru_cache(256)(_failure)


def nested_jobs(host: Job, fields: Fields, has_opaque: bool) -> Iterator[Job]:
    """Pipeline steps and callbacks, at any depth, numbered in a fixed order."""
    pending, number = [fields], 0
    while pending:
        options = pending.pop(0)["options"]
        found: list[Job] = []
        group = options.get("group_completion_callbacks")
        for kind, inner in (
            ("pipe_target", options.get("pipe_target")),
            *(("group_callback", each) for each in (group if type(group) is list else ())),
        ):
            if inner is None:
                continue
            if not is_message(inner):
                found.append(Job("", None, None, host.queue, State.BLOCKED, kind, _NOT_A_MESSAGE))
                continue
            gets_result = kind == "pipe_target" and not inner["options"].get("pipe_ignore")
            call = Call(inner["args"], inner["kwargs"], -1 if gets_result else None, has_opaque)
            found.append(as_job(inner, "", State.BLOCKED, kind, call))
            found[-1].queue = plain(str(inner["queue_name"]))
            pending.append(inner)
        for kind in _CALLBACKS:
            if (name := options.get(kind)) and type(name) is str:
                found.append(Job("", plain(name), 1, host.queue, State.BLOCKED, kind))
        for job in found:
            number += 1
            job.id, job.token = f"{host.id}{NESTED_MARK}{number}", host.token
            job.enqueued_at, job.host_state = host.enqueued_at, host.state
            yield job
