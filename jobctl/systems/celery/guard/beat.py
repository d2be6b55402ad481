"""Stamps periodic tasks with their version.

An entry may have been stored long ago, so it is sent with the version that it states, and is
checked when it is delivered. The entries of `beat_schedule` get the code's current version.
"""

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from celery import beat, signals

from jobctl.formats.payload import VERSION_HEADER, VERSION_KEY, call_payload
from jobctl.registry.django_project import is_installed
from jobctl.systems.celery.canvas import CanvasStep, linked_steps, mapping, passed_steps
from jobctl.systems.celery.guard.app_guard import AppGuard

_ROW_NAME = "periodic_task_name"  # django-celery-beat's header, and before its 2.7 an option

_due_task: ContextVar[str | None] = ContextVar("jobctl_due_task", default=None)


def patch_beat(guard: AppGuard) -> None:
    """Patch `app.finalize` to stamp `beat_schedule`, and patch beat's schedulers."""
    original = guard.app.finalize

    # Beat, a worker and jobctl all finalize the app once its tasks are imported. That is before
    # RedBeat and django-celery-beat copy the entries, so the copies have the stamp too.
    @wraps(original)
    def finalize(*args: Any, **options: Any) -> None:
        original(*args, **options)
        if guard.registry is not None:
            for entry in (guard.app.conf.beat_schedule or {}).values():
                _stamp_entry(guard, entry)

    guard.app.finalize = finalize
    _patch_scheduler(beat.Scheduler)
    signals.beat_init.connect(_patch_custom_scheduler)


def _stamp_entry(guard: AppGuard, entry: dict[str, Any]) -> None:
    """Stamp a schedule entry and its steps with the current version, unless they state one."""
    own = CanvasStep(entry, "nothing")
    passed = passed_steps([entry.get("args"), entry.get("kwargs")])
    for step in [own, *linked_steps(own.options), *passed]:
        contract = guard.gate.contract(step.name) if "task" in step.signature else None
        if contract and step.stamp is None and VERSION_KEY not in call_payload(step.own_call):
            step.set_stamp(contract.version)


def _patch_custom_scheduler(sender: Any, **_: Any) -> None:
    """Patch the scheduler class in use, which may override `apply_async`."""
    _patch_scheduler(type(sender.scheduler))


def _patch_scheduler(scheduler_class: Any) -> None:
    """Patch a scheduler's `apply_async` to note which periodic task is being sent.

    Before Celery 5.7, nothing else tells beat's messages from the application's.
    """
    original: Callable[..., Any] = scheduler_class.apply_async
    if hasattr(original, "jobctl_patched"):
        return

    @wraps(original)
    def apply_async(scheduler: Any, entry: Any, *args: Any, **options: Any) -> Any:
        if guard := getattr(scheduler.app, "jobctl_guard", None):
            guard.patch_argument_checks()
        outer = _due_task.set(entry.task)
        try:
            return original(scheduler, entry, *args, **options)
        finally:
            _due_task.reset(outer)

    vars(apply_async)["jobctl_patched"] = True
    scheduler_class.apply_async = apply_async


def entry_headers(guard: AppGuard, name: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the headers to send a periodic task with, or None for any other job."""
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
