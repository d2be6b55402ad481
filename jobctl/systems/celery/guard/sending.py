"""Validates, stamps and counts what an app enqueues.

It wraps `send_task`, since Celery swallows an error that is raised in `before_task_publish`.
"""

import time
from functools import wraps
from itertools import chain
from typing import Any

from jobctl.formats.payload import VERSION_HEADER, VERSION_KEY, call_payload
from jobctl.guards.gate import log, version_in
from jobctl.model import Call
from jobctl.systems.celery.canvas import Step, linked_steps, mapping, passed_steps
from jobctl.systems.celery.guard.guard import (
    ARRIVED,
    HAS_RETRY,
    STORED_CALL,
    Guard,
    StoredCall,
    set_option,
)
from jobctl.systems.celery.parked import ENQUEUED_AT

_FROM_BEAT = "celery_beat_task"  # a header of Celery's own


def guard_sending(guard: Guard) -> None:
    native = guard.app.send_task

    @wraps(native)
    def send_task(
        name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        call = Call(args or (), kwargs or {})
        if not (isinstance(call.args, list | tuple) and isinstance(call.kwargs, dict)):
            return native(name, args, kwargs, *more, **options)  # which says what is wrong
        check = options.get("task_type") and guard.argument_checks.get(name)
        if check and ARRIVED not in options:
            check(*call.args, **call.kwargs)
        is_retry = bool(options.get("retries"))
        prepare = _prepare_retry if is_retry else _prepare_new
        call, headers = prepare(guard, name, call, options)
        options |= {"headers": headers, ENQUEUED_AT: time.time()}
        result = native(name, call.args, call.kwargs, *more, **options)
        if not is_retry:
            _count(guard, name, version_in(call, headers.get(VERSION_HEADER)))
        elif (task := guard.app.current_worker_task) and task.request.id == options.get("task_id"):
            setattr(task.request, HAS_RETRY, True)
        return result

    guard.app.send_task = send_task


def stamp_schedules(guard: Guard) -> None:
    """Entries of `beat_schedule` are written in this code, and so are of its version.

    Beat, a worker and jobctl all finalize the app once its tasks are imported.
    """
    native = guard.app.finalize

    @wraps(native)
    def finalize(*args: Any, **options: Any) -> None:
        native(*args, **options)
        for entry in (guard.app.conf.beat_schedule or {}).values() if guard.registry else ():
            own = Step(entry, "nothing")
            passed = passed_steps([entry.get("args"), entry.get("kwargs")])
            for step in [own, *linked_steps(own.options), *passed]:
                contract = guard.gate.contract(step.name) if "task" in step.signature else None
                if (
                    contract
                    and step.stamp is None
                    and VERSION_KEY not in call_payload(step.own_call)
                ):
                    _set_stamp(step, contract.version)

    guard.app.finalize = finalize


def _prepare_retry(
    guard: Guard, name: str, call: Call, options: dict[str, Any]
) -> tuple[Call, dict[str, Any]]:
    headers = dict(options.get("headers") or {})
    note = headers.pop(STORED_CALL, None)
    if not isinstance(note, StoredCall):
        return call, headers
    if (list(call.args), call.kwargs) == (note.given.args, note.given.kwargs):
        return note.stored, headers
    # The handler retries with arguments of its own, which have the shape that it knows.
    headers.pop(VERSION_HEADER, None)
    return call, _stamped(guard, name, call, headers)


def _prepare_new(
    guard: Guard, name: str, call: Call, options: dict[str, Any]
) -> tuple[Call, dict[str, Any]]:
    given, parent = options.get("headers"), guard.app.current_worker_task
    headers = dict(given or {})
    is_forwarded = headers.pop(STORED_CALL, None) is not None
    if options.pop(ARRIVED, False):
        return call, headers
    if parent and headers:
        own = parent.request.headers or {}
        is_own_stamp = VERSION_HEADER in own and own[VERSION_HEADER] == headers.get(VERSION_HEADER)
        if is_forwarded or given is own or (is_own_stamp and name in guard.app._tasks):
            # A handler passes its own headers on, and their version is not this job's.
            headers.pop(VERSION_HEADER, None)
    elif headers.get(_FROM_BEAT):
        # An entry that is kept in a store may be an old payload. Beat would only log a refusal.
        return call, headers
    if guard.registry is not None:
        for step in chain(linked_steps(options), passed_steps([call.args, call.kwargs])):
            _stamp_step(guard, step)
    return call, _stamped(guard, name, call, headers)


def _stamp_step(guard: Guard, step: Step) -> None:
    contract = guard.gate.contract(step.name)
    if not contract or step.stamp is not None or ARRIVED in step.options:
        return
    version: int | None = contract.version
    if step.gets != "unknown":
        version = guard.gate.stamp(step.name, step.own_call, guard.signature(step.name))
    _set_stamp(step, version)


def _set_stamp(step: Step, version: int | None) -> None:
    set_option(step, "headers", {**mapping(step.options.get("headers")), VERSION_HEADER: version})


def _stamped(guard: Guard, name: str, call: Call, headers: dict[str, Any]) -> dict[str, Any]:
    signature = guard.signature(name) if guard.gate.contract(name) else None
    version = guard.gate.stamp(name, call, signature, headers.get(VERSION_HEADER))
    return headers if version is None else {**headers, VERSION_HEADER: version}


def _count(guard: Guard, name: str, version: int | None) -> None:
    try:
        if not guard.is_in_memory:
            guard.broker.ledger.counters.enqueued(name, version)
    except Exception as error:  # the job has been sent, and an error would have it sent again
        log.warning("The enqueue of '%s' was not counted: %s", name, error)
