"""What a stored task result says: the task's name and arguments, and whether it was dropped."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from jobctl.formats.guard_records import storable
from jobctl.formats.payload import load_json, version_of
from jobctl.formats.pickles import load_pickle
from jobctl.formats.tracebacks import Frame, ParsedException, read_traceback
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Call, Job, Opaque, State, Unreadable, Verdict
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.job_format import parse_json, read_time

ENDED = ("SUCCESS", "FAILURE", "REVOKED")
# The types of error that a dropped task's result can have.
DROP_ERRORS = ("NotRegistered", "TypeError", "ValidationError", "Undecodable", "FutureVersion")
NO_ARGUMENTS = Unreadable(Verdict.UNCHECKED, "the result does not keep the arguments as sent")

_CELERY_FILE = re.compile(r"(^|/)celery/(app/\w+|utils/\w+|local)\.py$")
_VALIDATING_FILE = re.compile(r"(^|/)(inspect|pydantic/\w+)\.py$")
_REGISTRY_FILE = re.compile(r"(^|/)jobctl/registry/registry\.py$")
_WRAPPERS = frozenset({"__call__", "inner", "_inner", "wrapper", "wrapped"})

# The wire name of each task, by the qualified name of its function. None if several share one.
TaskFunctions = Mapping[str, str | None]


class Result(NamedTuple):
    """One task's result. It is the `native` of a finished job."""

    id: str
    status: str
    done_at: datetime | None
    # These four are stored only with `result_extended`.
    name: str | None = None
    call: Call | None = None
    queue: str | None = None
    worker: str | None = None
    error_type: str | None = None
    error_text: str | None = None  # None unless the result is JSON
    traceback: str | None = None
    has_started: bool = False  # recorded only by django-celery-results, with `task_track_started`

    @property
    def is_unregistered(self) -> bool:
        """Whether a worker had no such task. With a traceback, a task that ran raised the error."""
        return self.error_type == "NotRegistered" and not (self.traceback or self.has_started)

    @property
    def is_passed_on(self) -> bool:
        """Whether the task never reached a worker, and has the failure of a step before it."""
        return bool(self.name) and not self.worker

    def job(self) -> Job:
        """Return the finished job. A result has no enqueue time, so its end stands for that."""
        name = self.error_text if self.is_unregistered and not self.name else self.name
        job = Job(self.id, name, None, self.queue, State.FINISHED, self.status, NO_ARGUMENTS)
        if self.call and not self.is_passed_on:
            job.body, job.version = self.call, version_of(self.call)
        job.enqueued_at, job.native = self.done_at, self._replace(call=None)
        if self.error_type:
            job.error = ": ".join(filter(None, [self.error_type, self.error_text]))
            job.failed_at = self.done_at
        return job


def read_result(job_id: str, stored: bytes) -> Result | None:
    """Parse a result of the Redis backend. Return None unless it is that of a task that ended."""
    meta, has_opaque = load_pickle(stored) if stored.startswith(b"\x80") else parse_json(stored)
    if (status := mapping(meta).get("status")) not in ENDED:
        return None
    args, kwargs, call = meta.get("args"), meta.get("kwargs"), None
    if isinstance(args, list | tuple) and isinstance(kwargs, dict):
        call = Call(args, kwargs, None, has_opaque)
    error = error_in(meta.get("result")) if status == "FAILURE" else (None, None)
    return Result(
        job_id,
        status,
        read_time(meta.get("date_done")),
        _text(meta.get("name")),
        call,
        _text(meta.get("queue")),
        _text(meta.get("worker")),
        *error,
        _text(meta.get("traceback")),
    )


def error_in(result: Any) -> tuple[str | None, str | None]:
    """Return the type and the message of a failure's decoded result."""
    match result:
        case {"exc_type": str(kind), "exc_message": [message]}:
            return valid_unicode(kind), _text(message)
        case {"exc_type": str(kind)}:
            return valid_unicode(kind), None
        case Opaque(type_name):
            return type_name.rpartition(".")[2], None
    return None, None


def decode_error(stored: bytes) -> tuple[str | None, str | None]:
    """Return the type and the message of a failure's result, which may be cut short."""
    decoded = load_pickle(stored)[0] if stored.startswith(b"\x80") else load_json(stored)
    if isinstance(decoded, Unreadable):
        return next((each for each in DROP_ERRORS if each.encode() in stored[:120]), None), None
    return error_in(decoded)


def _text(value: object) -> str | None:
    return storable(value) if isinstance(value, str) and value else None


def dropped_names(result: Result, functions: TaskFunctions) -> list[str | None]:
    """Return the task's name if it failed to route or decode, as a list of one or none.

    The name is None where neither the result nor `functions` gives it.
    """
    if result.is_unregistered:
        return [result.error_text]
    if result.error_type not in DROP_ERRORS or result.is_passed_on:
        return []
    raised = read_traceback(result.traceback or f"{result.error_type}: {result.error_text}")[-1]
    function = raised.message.removeprefix("TypeError: ").partition("()")[0]
    if _did_not_decode(raised):
        tasks = [functions[each.function] for each in raised.frames if each.function in functions]
        return [result.name or next(iter(tasks), None)]
    if _did_not_bind(raised, function, result, functions) or _did_not_validate(raised):
        return [result.name or functions.get(function)]
    return []


def _did_not_bind(
    raised: ParsedException, function: str, result: Result, functions: TaskFunctions
) -> bool:
    """Return whether Python refused the arguments of the task itself, which so never began."""
    if not raised.is_binding_error:
        return False
    own_frames = [each for each in raised.frames if not _is_celerys(each)]
    if raised.frames and not own_frames:
        return True
    # A decorator may stand between Celery and the task, but so may a task that calls another.
    short_name = function.rpartition(".")[2]
    if result.name and function not in functions:
        is_task = result.name.rpartition(".")[2] == short_name
    elif function in functions:
        is_task = not result.name or functions[function] in (result.name, None)
    else:
        is_wrapped = all(each.function in _WRAPPERS for each in own_frames)
        return bool(own_frames) and is_wrapped and not functions
    tasks = {short_name, *(each.rpartition(".")[2] for each in functions)} - _WRAPPERS
    return is_task and not any(each.function in tasks for each in own_frames)


def _did_not_validate(raised: ParsedException) -> bool:
    """Return whether a task with `pydantic=True` refused its arguments before it began."""
    frames = [each for each in raised.frames if not _is_celerys(each)]
    return bool(frames) and all(_VALIDATING_FILE.search(each.path) for each in frames)


def _did_not_decode(raised: ParsedException) -> bool:
    """Return whether a task gave its payload to `Registry.decode`, which refused it."""
    return any(
        each.function == "decode" and _REGISTRY_FILE.search(each.path) for each in raised.frames
    )


def _is_celerys(frame: Frame) -> bool:
    return bool(_CELERY_FILE.search(frame.path))
