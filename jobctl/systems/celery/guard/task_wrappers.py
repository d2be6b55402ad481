"""Wraps a task where it runs: in a child process, a thread or a greenlet of the pool."""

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
from jobctl.systems.celery.guard.app_guard import GUARDS, AppGuard
from jobctl.systems.celery.guard.returned_runs import ReturnedRuns

# An attribute of a failure, which goes to the main process: the task has sent its own retry.
HAS_RETRY = "jobctl_has_retry"

_DECORATOR_MISMATCH = Refusal(
    Verdict.UNDECODABLE, "the handler does not take the arguments that its decorator gives it"
)


class DoesNotBind(Ignore, TypeError):  # type: ignore[misc]
    """The arguments did not fit the handler. As an Ignore, it causes no retry or errback."""


@dataclass
class TaskRun:
    """What the main process tells the pool about a job, and what the guard learns there."""

    app_name: str | None
    version: int | None
    may_park: bool
    number: int  # in the guard's ReturnedRuns
    name: str = ""
    task_id: str = ""
    has_reached_task: bool = False
    has_retry: bool = False
    is_in_handler: bool = False
    has_raised: bool = False


_current: ContextVar[TaskRun | None] = ContextVar("jobctl_celery_run", default=None)


def trace_guarded(
    run: TaskRun, trace: Callable[..., Any], name: str, task_id: str, request: Any, *body: Any
) -> Any:
    """Call Celery's `trace`, which runs a task and its hooks, with the guard's context set."""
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
    """Note that the running task has sent its own retry."""
    if (run := _current.get()) and run.task_id == task_id:
        run.has_retry = True


def patch_tasks(guard: AppGuard) -> None:
    """Wrap the function of each task. Call it before the pool forks."""
    for name, task in guard.app.tasks.items():
        if name not in guard.patched_tasks:
            guard.patched_tasks.add(name)
            _patch_task_function(guard, name, task)
            _patch_task_call(guard.returns, name, task)


def _patch_task_call(returns: ReturnedRuns, name: str, task: Any) -> None:
    """Patch the task's `__call__` or `run`, to record that its handler has returned.

    Celery sends no signal between that and storing the result.
    """
    if not task_has_custom(task, "__call__"):  # only in a worker that is embedded in a program
        # The signature is read from here if it is set, so the wrapper is not taken for a decorator.
        task._orig_run = getattr(task, "_orig_run", task.run)
        task.run = _with_return_recorded(returns, name, task.run)
        return
    kind = task.__class__

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(kind, self).__call__(*args, **kwargs)

    own = vars(kind).get("__call__")
    wrapper = _with_return_recorded(returns, name, own or inherited)
    kind.__call__ = wrapper if own and may_change_arguments(own) else passes_arguments(wrapper)


def _with_return_recorded(
    returns: ReturnedRuns, name: str, function: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap `function` to add the current run to `returns` when it returns."""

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


def _patch_task_function(guard: AppGuard, name: str, task: Any) -> None:
    """Patch the function of a task whose arguments a hook or a decorator may change.

    Only the call itself then shows whether they fit.
    """
    signature = guard.read_signature(task)
    if signature and not signature.is_certain and (own := run_signature(task)):
        guard.signature(name)  # kept now, before the wrapper hides it
        inside_autoretry = "_orig_run" if hasattr(task, "_orig_run") else "run"
        function = getattr(task, inside_autoretry)
        setattr(task, inside_autoretry, _with_binding_checked(guard, name, function, own))


def _with_binding_checked(
    guard: AppGuard, name: str, function: Callable[..., Any], signature: Signature
) -> Callable[..., Any]:
    """Wrap `function` to raise DoesNotBind when the arguments do not fit it."""
    handler = inspect.unwrap(function)

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        run = _current.get()
        if run is None or run.name != name or run.has_reached_task:  # the application's own call
            return function(*args, **kwargs)
        run.has_reached_task, call = True, Call(args, kwargs)
        try:
            with guard.gate.running(name, call, run.version, signature):  # as hooks have left it
                return function(*args, **kwargs)
        except (TypeError, ValidationError) as error:
            refusal = _binding_refusal(guard, handler, signature, call, error)
            if not (refusal and run.may_park) or guard.broker.stats.is_nearly_full():
                raise
            raise DoesNotBind(refusal.error) from None

    return checked


def _binding_refusal(
    guard: AppGuard, handler: Any, signature: Signature, call: Call, error: Exception
) -> Refusal | None:
    """Return a Refusal if it is certain that the arguments kept the handler from running."""
    code = getattr(handler, "__code__", None)
    if not code or any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__)):
        return None
    if signature.is_certain:
        return guard.gate.signature_mismatch(call, signature)
    # A decorator may fail after the handler has returned. Python names a function that it cannot
    # bind arguments to.
    if isinstance(error, TypeError) and str(error).startswith(f"{handler.__qualname__}() "):
        return guard.gate.signature_mismatch(call, signature) or _DECORATOR_MISMATCH
    return None
