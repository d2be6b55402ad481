"""Validates, stamps and counts what an app enqueues.

It wraps `send_task`, since Celery swallows an error that is raised in `before_task_publish`.
"""

import inspect
import time
from collections.abc import Callable
from functools import wraps
from itertools import chain
from typing import Any, NamedTuple

from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.admission import log, version_in
from jobctl.model import Call
from jobctl.systems.celery.canvas import CanvasStep, linked_steps, passed_steps
from jobctl.systems.celery.dead_letters import ENQUEUED_AT
from jobctl.systems.celery.guard.app_guard import ARRIVED, STORED_CALL, AppGuard, StoredCall
from jobctl.systems.celery.guard.beat import entry_headers
from jobctl.systems.celery.guard.task_wrappers import note_retry


class _Outgoing(NamedTuple):
    """A job as it is about to be sent."""

    name: str
    call: Call
    headers: dict[str, Any]


class _StampingRouter(NamedTuple):
    """A router that adds the version header after routing.

    As a caller's header, it would displace those of `task_routes`.
    """

    router: Any
    stamp: object

    def route(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        options = self.router.route(*args, **kwargs)
        return {
            **options,
            "headers": {**(options.get("headers") or {}), VERSION_HEADER: self.stamp},
        }


def patch_send_task(guard: AppGuard) -> None:
    """Patch `app.send_task` to validate, stamp and count each job."""
    own = vars(guard.app).get("send_task")

    @wraps(guard.app.send_task)
    def send_task(
        name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        original, call = own or _send_task_of_class(guard.app), Call(args or (), kwargs or {})
        if not (isinstance(call.args, list | tuple) and isinstance(call.kwargs, dict)):
            return original(name, args, kwargs, *more, **options)  # which says what is wrong
        job = _prepare(guard, name, call, options)
        if job.call is not call:
            args, kwargs = job.call.args, job.call.kwargs
        if (stamp := job.headers.pop(VERSION_HEADER, None)) is not None:
            router = options.get("router") or guard.app.amqp.router
            options["router"] = _StampingRouter(router, stamp)
        if options.get("headers"):
            options["headers"] = job.headers or None
        options[ENQUEUED_AT] = time.time()
        result = original(job.name, args, kwargs, *more, **options)
        if options.get("retries"):
            note_retry(options.get("task_id"))
        else:
            _count(guard, name, version_in(call, stamp))
        return result

    guard.app.send_task = send_task


def _send_task_of_class(app: Any) -> Callable[..., Any]:
    """Return the class's `send_task`, which a tracing library or a test may patch at any time."""
    found = inspect.getattr_static(type(app), "send_task")
    return found.__get__(app) if hasattr(found, "__get__") else found  # type: ignore[no-any-return]


def _prepare(guard: AppGuard, name: str, call: Call, options: dict[str, Any]) -> _Outgoing:
    """Return the job to send. Only a new job is validated and stamped, along with its steps."""
    if (headers := entry_headers(guard, name, options)) is not None:
        return _Outgoing(name, call, headers)
    headers = dict(options.get("headers") or {})
    note, has_arrived = headers.pop(STORED_CALL, None), options.pop(ARRIVED, False)
    check = options.get("task_type") and guard.argument_checks.get(name)
    if check and not has_arrived:
        check(*call.args, **call.kwargs)
    job = _Outgoing(name, call, headers)
    if options.get("retries"):
        return _retry(guard, job, note) if isinstance(note, StoredCall) else job
    if has_arrived or guard.registry is None:
        return job
    if note is not None or _has_forwarded_stamp(guard, name, options.get("headers")):
        headers.pop(VERSION_HEADER, None)
    for step in chain(linked_steps(options), passed_steps([call.args, call.kwargs])):
        _stamp_step(guard, step)
    return _stamped(guard, job)


def _retry(guard: AppGuard, job: _Outgoing, note: StoredCall) -> _Outgoing:
    """Return the job that a retry sends: the stored one, unless the handler changed arguments."""
    if (list(job.call.args), job.call.kwargs) == (list(note.given.args), note.given.kwargs):
        return _Outgoing(note.name, note.stored, job.headers)
    # The handler retries with arguments of its own, which have the shape that it knows.
    job.headers.pop(VERSION_HEADER, None)
    return _stamped(guard, job._replace(name=note.name))


def _has_forwarded_stamp(guard: AppGuard, name: str, headers: dict[str, Any] | None) -> bool:
    """Return whether a handler is passing on its own headers, whose version is not this job's."""
    if not (headers and (parent := guard.app.current_worker_task)):
        return False
    own = parent.request.headers or {}
    is_own_stamp = VERSION_HEADER in own and own[VERSION_HEADER] == headers.get(VERSION_HEADER)
    return headers is own or (is_own_stamp and guard.task(name) is not None)


def _stamp_step(guard: AppGuard, step: CanvasStep) -> None:
    """Stamp a canvas step that has no version yet, and validate it if its arguments are known."""
    contract = guard.gate.contract(step.name)
    if not contract or step.stamp is not None or ARRIVED in step.options:
        return
    if step.gets == "unknown":
        step.set_stamp(contract.version)
    else:
        step.set_stamp(guard.gate.stamp(step.name, step.own_call, guard.signature(step.name)))


def _stamped(guard: AppGuard, job: _Outgoing) -> _Outgoing:
    """Validate a job that has a contract, and return it with its version header."""
    if guard.gate.contract(job.name):
        stated, signature = job.headers.get(VERSION_HEADER), guard.signature(job.name)
        job.headers[VERSION_HEADER] = guard.gate.stamp(job.name, job.call, signature, stated)
    return job


def _count(guard: AppGuard, name: str, version: int | None) -> None:
    """Count an enqueue. A failure is only logged."""
    try:
        if not guard.is_in_memory:
            guard.broker.stats.counters.enqueued(name, version)
    except Exception as error:  # the job has been sent, and an error would have it sent again
        log.warning("The enqueue of '%s' was not counted: %s", name, error)
