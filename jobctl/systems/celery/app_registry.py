"""Reads a Celery app as a registry: its tasks, their signatures and its schedules."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import celery
from celery import Task, signals
from pydantic import BaseModel, ValidationError

from jobctl.common.supported_releases import CELERY
from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.model import Call, Schedule
from jobctl.registry.app_handlers import App, Handler
from jobctl.registry.failures import Undecodable
from jobctl.registry.payload_validation import Model
from jobctl.registry.signatures import Signature, overrides
from jobctl.systems.celery.schedules import with_steps

CLASSES = ("Celery",)


def read(app: Any) -> App:
    """Load the app's tasks as a worker does, and return all that jobctl needs of it."""
    # Not at the top: the guard imports this module, and must not load what reads a store.
    from jobctl.systems.celery.connection_settings import app_store_of, settings_of

    CELERY.require(celery.__version__)
    # What a worker does as it starts: `imports`, `include` and autodiscovery.
    app.loader.import_default_modules()
    app.finalize()
    options, config = settings_of(app)
    return replace(
        handlers_of(app),
        schedules=[
            each
            for key, entry in (app.conf.beat_schedule or {}).items()
            for each in with_steps(_schedule(key, entry), entry.get("options") or {})
        ],
        options={"celery": options},
        native={"celery": config},
        app_store=app_store_of(app),
    )


def handlers_of(app: Any) -> App:
    """Return the tasks that the app has registered so far."""
    return App(
        [
            Handler(name, partial(task_signature, task), built_in=name.startswith("celery."))
            for name, task in app.tasks.items()
        ]
    )


def _schedule(key: str, entry: Mapping[str, Any]) -> Schedule:
    """Convert an entry of `beat_schedule`."""
    options = entry.get("options") or {}
    call = Call(tuple(entry.get("args") or ()), dict(entry.get("kwargs") or {}))
    return Schedule(
        # An unnamed entry's key is its call, values and all.
        id=entry["task"] if key.startswith(f"{entry['task']}(") else key,
        wire_name=entry["task"],
        version=version_of(call, header=(options.get("headers") or {}).get(VERSION_HEADER)),
        queue=options.get("queue"),
        spec=str(entry.get("schedule")),
        body=call,
    )


def task_signature(task: Any) -> Signature | None:
    """Return the task's signature, noting the hooks that may first change its arguments."""
    if not (signature := run_signature(task)):
        return None
    kind = task.__class__  # which sees through a proxy
    for hook in ("before_start", "__call__"):
        signature = signature.behind(f"its {hook}", *overrides(kind, Task, hook))
    return signature.behind("a task_prerun handler", *signal_handlers(signals.task_prerun, task))


def signal_handlers(signal: Any, sender: object) -> list[object]:
    """Return the app's receivers of a signal. Celery's own leave the arguments alone."""
    return [
        each
        for each in signal._live_receivers(sender)
        if not str(getattr(each, "__module__", "")).startswith("celery.")
    ]


def run_signature(task: Any) -> Signature | None:
    """Return the signature of the task's function, with Celery's Pydantic validation."""
    if task.Strategy != Task.Strategy:  # as for batches: it makes up the call itself
        return None
    run = getattr(task, "_orig_run", task.run)  # behind autoretry_for
    function = getattr(run, "__func__", run)
    code = getattr(function, "__code__", None)
    if not (code and code.co_qualname.startswith("pydantic_wrapper.")):
        return Signature.of(run)
    signature = Signature.of(function.__wrapped__, supplied=int(inspect.ismethod(run)))
    if signature:
        # pydantic_strict and pydantic_context are kept nowhere but in the wrapper's closure.
        settings = dict(inspect.getclosurevars(function).nonlocals)
        if inner := settings.get("validate_argument"):
            settings |= inspect.getclosurevars(inner).nonlocals
        context = {**settings["context"], "celery_app": task.app, "celery_task_name": task.name}
        signature.enforced = {
            name: partial(
                _validate, name, cache(partial(_model, name, hint)), settings["strict"], context
            )
            for name, hint in signature.hints.items()
            if _is_model(hint)
        }
    return signature


def _is_model(hint: Any) -> bool:
    """Return whether Celery validates this annotation: a model, or an optional one."""
    members = typing.get_args(hint)
    if len(members) == 2 and type(None) in members:
        [hint] = set(members) - {type(None)}
    return isinstance(hint, type) and issubclass(hint, BaseModel)


def _model(name: str, hint: Any, retired: frozenset[str]) -> Model:
    # Where the argument is the whole payload, a retired path lacks the argument's name.
    return Model(hint, retired.union(f"{name}.{path}" for path in retired))


def _validate(
    name: str,
    model_of: Callable[[frozenset[str]], Model],
    strict: bool,
    context: Any,
    value: Any,
    retired: frozenset[str],
) -> str | None:
    """Validate an argument as Celery does. Return what data it would lose, if any."""
    model = model_of(retired)
    try:
        model.validator.validate_python(value, strict=strict, context=context)
    except ValidationError as error:
        raise Undecodable(model.explain(error.errors(), name)) from error
    return model.find_loss(value, name) if model.find_loss else None
