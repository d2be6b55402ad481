"""What surrounds a task where it runs: in a child process, a thread or a greenlet of the pool."""

import inspect
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from celery.app.trace import task_has_custom
from celery.exceptions import Ignore
from pydantic import ValidationError

from jobctl.guards.admission import Refusal
from jobctl.model import Call, Verdict
from jobctl.registry.handler_decorators import may_change_arguments, passes_arguments
from jobctl.registry.signatures import Signature
from jobctl.systems.celery.app_registry import run_signature
from jobctl.systems.celery.guard.guard import GUARDS, Guard
from jobctl.systems.celery.guard.returns import Returns

# An attribute of a failure, which goes to the main process: the task has sent its own retry.
HAS_RETRY = "jobctl_has_retry"

_CHANGED_BEYOND_FIT = Refusal(
    Verdict.UNDECODABLE, "the handler does not take the arguments that its decorator gives it"
)


class DoesNotBind(Ignore, TypeError):  # type: ignore[misc]
    """The handler was never entered. As an Ignore, it causes no retry, result or errback."""


@dataclass
class Run:
    """What the main process tells the pool about a job, and what the guard learns there."""

    app_name: str | None
    version: int | None
    may_park: bool
    number: int  # in the guard's Returns
    name: str = ""
    task_id: str = ""
    has_reached_task: bool = False
    has_retry: bool = False
    is_in_handler: bool = False
    has_raised: bool = False


_current: ContextVar[Run | None] = ContextVar("jobctl_celery_run", default=None)


def trace_guarded(
    run: Run, trace: Callable[..., Any], name: str, task_id: str, request: Any, *body: Any
) -> Any:
    """What the pool calls in place of Celery's `trace`, which runs a task and all its hooks."""
    guard, call = GUARDS[run.app_name], Call(request["args"], request["kwargs"])
    run.name, run.task_id = name, task_id
    outer = _current.set(run)
    try:
        with guard.gate.running(name, call, run.version, guard.signature(name)):
            result = trace(name, task_id, request, *body)
    finally:
        _current.reset(outer)
    has_failed, failure, _ = result
    if has_failed and run.has_retry:  # as after `retry(throw=False)`
        setattr(failure, HAS_RETRY, True)
    return result


def note_retry(task_id: str | None) -> None:
    if (run := _current.get()) and run.task_id == task_id:
        run.has_retry = True


def watch_tasks(guard: Guard) -> None:
    """Wrap the function of each task. Call it before the pool forks."""
    for name, task in guard.app.tasks.items():
        if name not in guard.watched_tasks:
            guard.watched_tasks.add(name)
            _watch_binding(guard, name, task)
            _watch_return(guard.returns, name, task)


def _watch_return(returns: Returns, name: str, task: Any) -> None:
    """Wrap what Celery calls to run the task. No signal comes between that and the result."""
    if not task_has_custom(task, "__call__"):  # only in a worker that is embedded in a program
        # The signature is read from here if it is set, so the wrapper is not taken for a decorator.
        task._orig_run = getattr(task, "_orig_run", task.run)
        task.run = _noting_return(returns, name, task.run)
        return
    kind = task.__class__

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(kind, self).__call__(*args, **kwargs)

    own = vars(kind).get("__call__")
    wrapper = _noting_return(returns, name, own or inherited)
    kind.__call__ = wrapper if own and may_change_arguments(own) else passes_arguments(wrapper)


def _noting_return(returns: Returns, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def handler(*args: Any, **kwargs: Any) -> Any:
        run = _current.get()
        if run is None or run.name != name or run.is_in_handler or run.has_raised:
            return function(*args, **kwargs)  # the application's own call
        run.is_in_handler = True
        returns.discard(run.number)  # a hook may have called it first
        try:
            result = function(*args, **kwargs)
        except BaseException:
            run.has_raised = True
            raise
        finally:
            run.is_in_handler = False
        returns.add(run.number)
        return result

    return handler


def _watch_binding(guard: Guard, name: str, task: Any) -> None:
    """Behind a hook or a decorator, only the call itself shows whether the arguments fit."""
    signature = guard.read_signature(task)
    if signature and not signature.is_certain and (own := run_signature(task)):
        guard.signature(name)  # kept now, before the wrapper hides it
        inside_autoretry = "_orig_run" if hasattr(task, "_orig_run") else "run"
        function = getattr(task, inside_autoretry)
        setattr(task, inside_autoretry, _watched(guard, name, function, own))


def _watched(
    guard: Guard, name: str, function: Callable[..., Any], signature: Signature
) -> Callable[..., Any]:
    handler = inspect.unwrap(function)

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        run = _current.get()
        if run is None or run.name != name or run.has_reached_task:  # the application's own call
            return function(*args, **kwargs)
        run.has_reached_task, call = True, Call(args, kwargs)
        try:
            with guard.gate.running(name, call, run.version, signature):  # as hooks have left it
                return function(*args, **kwargs)
        except (TypeError, ValidationError) as error:
            refusal = _why_not_entered(guard, handler, signature, call, error)
            if not (refusal and run.may_park) or guard.broker.ledger.is_nearly_full():
                raise
            raise DoesNotBind(refusal.error) from None

    return watched


def _why_not_entered(
    guard: Guard, handler: Any, signature: Signature, call: Call, error: Exception
) -> Refusal | None:
    """None unless it is certain that the handler did not run, for its arguments."""
    code = getattr(handler, "__code__", None)
    if not code or any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__)):
        return None
    if signature.is_certain:
        return guard.gate.misfit(call, signature)
    # A decorator may fail after the handler has returned. Python names a function that it cannot
    # bind arguments to.
    if isinstance(error, TypeError) and str(error).startswith(f"{handler.__qualname__}() "):
        return guard.gate.misfit(call, signature) or _CHANGED_BEYOND_FIT
    return None
