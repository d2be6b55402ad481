"""Validates, stamps and counts what an app enqueues.

It wraps `send_task`, since Celery swallows an error that is raised in `before_task_publish`.
"""

import time
from functools import wraps
from itertools import chain
from typing import Any

from jobctl.formats.celery_canvas import Step, linked_steps, mapping, passed_steps
from jobctl.formats.celery_guard import ENQUEUED_AT
from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.celery.guard import ARRIVED, STORED_CALL, Guard, set_option
from jobctl.guards.gate import log, version_in
from jobctl.records import Call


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
        return result

    guard.app.send_task = send_task


def _prepare_retry(
    guard: Guard, name: str, call: Call, options: dict[str, Any]
) -> tuple[Call, dict[str, Any]]:
    headers = dict(options.get("headers") or {})
    if STORED_CALL not in headers:
        return call, headers
    stored, given = headers.pop(STORED_CALL)
    if (list(call.args), call.kwargs) == (list(given.args), given.kwargs):
        return stored, headers
    # The handler retries with arguments of its own, which have the shape that it knows.
    headers.pop(VERSION_HEADER, None)
    return call, _stamped(guard, name, call, headers)


def _prepare_new(
    guard: Guard, name: str, call: Call, options: dict[str, Any]
) -> tuple[Call, dict[str, Any]]:
    given, parent = options.get("headers"), guard.app.current_worker_task
    headers = dict(given or {})
    if headers.pop(STORED_CALL, None) or (parent and given is parent.request.headers):
        # A handler passes its own headers on, and their version is not this job's.
        headers.pop(VERSION_HEADER, None)
    if options.pop(ARRIVED, False):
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
    set_option(step, "headers", {**mapping(step.options.get("headers")), VERSION_HEADER: version})


def _stamped(guard: Guard, name: str, call: Call, headers: dict[str, Any]) -> dict[str, Any]:
    signature = guard.signature(name) if guard.gate.contract(name) else None
    version = guard.gate.stamp(name, call, signature, headers.get(VERSION_HEADER))
    return headers if version is None else {**headers, VERSION_HEADER: version}


def _count(guard: Guard, name: str, version: int | None) -> None:
    try:
        guard.broker.ledger.counters.enqueued(name, version)
    except Exception as error:  # the job has been sent, and an error would have it sent again
        log.warning("The enqueue of '%s' was not counted: %s", name, error)
