"""Periodic tasks. An entry may have been stored long ago, so it is sent with the version that it
states, and is judged when it is delivered. Those of `beat_schedule` are made to state the code's.
"""

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from celery import beat, signals

from jobctl.formats.payload import VERSION_HEADER, VERSION_KEY, call_payload
from jobctl.registry.django_project import is_installed
from jobctl.systems.celery.canvas import Step, linked_steps, mapping, passed_steps
from jobctl.systems.celery.guard.guard import Guard

_ROW_NAME = "periodic_task_name"  # django-celery-beat's header, and before its 2.7 an option

_due_task: ContextVar[str | None] = ContextVar("jobctl_due_task", default=None)


def guard_beat(guard: Guard) -> None:
    native = guard.app.finalize

    # Beat, a worker and jobctl all finalize the app once its tasks are imported. That is before
    # RedBeat and django-celery-beat copy the entries, so the copies have the stamp too.
    @wraps(native)
    def finalize(*args: Any, **options: Any) -> None:
        native(*args, **options)
        if guard.registry is not None:
            for entry in (guard.app.conf.beat_schedule or {}).values():
                _stamp_entry(guard, entry)

    guard.app.finalize = finalize
    _watch(beat.Scheduler)
    signals.beat_init.connect(_watch_own_scheduler)


def _stamp_entry(guard: Guard, entry: dict[str, Any]) -> None:
    own = Step(entry, "nothing")
    passed = passed_steps([entry.get("args"), entry.get("kwargs")])
    for step in [own, *linked_steps(own.options), *passed]:
        contract = guard.gate.contract(step.name) if "task" in step.signature else None
        if contract and step.stamp is None and VERSION_KEY not in call_payload(step.own_call):
            step.set_stamp(contract.version)


def _watch_own_scheduler(sender: Any, **_: Any) -> None:
    """A scheduler's class may send entries in a way of its own."""
    _watch(type(sender.scheduler))


def _watch(scheduler_class: Any) -> None:
    """Before Celery 5.7, nothing else tells beat's messages from the application's."""
    native: Callable[..., Any] = scheduler_class.apply_async
    if hasattr(native, "jobctl_watches"):
        return

    @wraps(native)
    def apply_async(scheduler: Any, entry: Any, *args: Any, **options: Any) -> Any:
        if guard := getattr(scheduler.app, "jobctl_guard", None):
            guard.take_over_argument_checks()
        outer = _due_task.set(entry.task)
        try:
            return native(scheduler, entry, *args, **options)
        finally:
            _due_task.reset(outer)

    vars(apply_async)["jobctl_watches"] = True
    scheduler_class.apply_async = apply_async


def entry_headers(guard: Guard, name: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The headers to send a periodic task with. None for any other job."""
    headers = dict(options.get("headers") or {})
    if _due_task.get() == name:
        return headers
    # "Run selected tasks" in Django's admin sends a row's arguments without the row's headers.
    row_name = headers.get(_ROW_NAME) or options.get(_ROW_NAME)
    if not (row_name and guard.gate.contract(name) and is_installed("django_celery_beat")):
        return None
    if guard.app.current_worker_task:  # a handler that passes its own headers on
        return None
    from django.apps import apps

    rows = apps.get_model("django_celery_beat.PeriodicTask").objects
    if (row := rows.filter(name=row_name, task=name).first()) is None:
        return None
    stamp = mapping(json.loads(row.headers or "{}")).get(VERSION_HEADER)
    return headers if stamp is None else {VERSION_HEADER: stamp, **headers}
