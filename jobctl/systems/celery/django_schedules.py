"""Reads django-celery-beat's schedules, and those of a scheduler that inherits from its own."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from kombu.utils.json import loads

from jobctl.common.django_database import aware, reading
from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.model import Call, Schedule, Unreadable, Verdict
from jobctl.systems.celery.beat_schedulers import scheduler_of
from jobctl.systems.celery.canvas import mapping
from jobctl.systems.celery.schedules import timing_text, with_steps

_TIMINGS = ("interval", "crontab", "solar", "clocked")


def read_periodic_tasks(app: Any) -> list[Schedule]:
    """Return the schedules that beat will still send."""
    usual = import_module("django_celery_beat.schedulers").DatabaseScheduler
    scheduler = scheduler_of(app)
    is_subclass = scheduler and issubclass(scheduler, usual)
    if is_subclass and (scheduler.Model, scheduler.Entry) != (usual.Model, usual.Entry):
        return _read_own_model(app, scheduler)
    return _read_usual_model(app)


def _read_usual_model(app: Any) -> list[Schedule]:
    """Return the PeriodicTask rows. Beat's own reader is not used, since that saves rows."""
    named_in_code = (app.conf.beat_schedule or {}).keys()
    with reading("django_celery_beat.PeriodicTask", "django-celery-beat's schedules") as rows:
        enabled = rows.filter(enabled=True).select_related(*_TIMINGS).order_by("name")
        own = (_schedule(row, named_in_code) for row in enabled if not _is_spent(row))
        return [each for schedule in own for each in with_steps(schedule, {})]


def _is_spent(row: Any) -> bool:
    """Return whether a periodic task has expired, or was to run once and has."""
    expires = getattr(row, "expires", None)
    has_expired = expires is not None and aware(expires) <= datetime.now(UTC)
    return has_expired or bool(getattr(row, "one_off", False) and row.total_run_count)


def _schedule(row: Any, named_in_code: Collection[str]) -> Schedule:
    """Convert a PeriodicTask row. A name that may show a payload value is replaced."""
    body: Call | Unreadable
    try:
        body = Call(tuple(_field(row, "args", list)), _field(row, "kwargs", dict))
        version = version_of(body, header=_field(row, "headers", dict).get(VERSION_HEADER))
        holds_value = any(value in row.name for value in _values([body.args, body.kwargs]))
    except _BadField as error:
        body, version, holds_value = Unreadable(Verdict.UNDECODABLE, str(error)), None, True
    if row.name.startswith(f"{row.task}("):
        # An unnamed entry of beat_schedule, whose key is its call.
        name = row.task
    elif holds_value and row.name not in named_in_code:
        name = f"PeriodicTask {row.pk}"
    else:
        name = row.name
    timing = next(filter(None, (getattr(row, each) for each in _TIMINGS)), None)
    return Schedule(
        id=name,
        wire_name=row.task,
        version=version,
        queue=row.queue or None,
        spec=timing and f"{'once, ' if row.one_off else ''}{timing}",
        next_at=aware(row.clocked.clocked_time) if timing and timing is row.clocked else None,
        body=body,
    )


class _BadField(Exception):
    """A JSON column of a periodic task is malformed."""


def _field(row: Any, name: str, kind: type) -> Any:
    """Parse a JSON column of the row, which must hold a `kind`."""
    try:
        value = loads(getattr(row, name) or "null") or kind()  # type: ignore[no-untyped-call]
    except Exception:
        value = None
    if not isinstance(value, kind):
        shape = "array" if kind is list else "object"
        raise _BadField(f"the periodic task's {name} are not a JSON {shape}")
    return value


def _values(payload: Any) -> Iterator[str]:
    """Yield each value in a payload as text, however deeply it is nested."""
    if isinstance(payload, dict | list | tuple):
        members = payload.values() if isinstance(payload, dict) else payload
        for each in members:
            yield from _values(each)
    elif payload not in (None, ""):
        yield str(payload)


def _read_own_model(app: Any, scheduler: Any) -> list[Schedule]:
    """Return the schedules of a subclass of the scheduler that has a model or entries of its own.

    Only its entry class knows which task a row sends. That class saves a row that it finds wrong,
    so it runs with every write refused, and such a row fails the whole read.
    """
    from django.db import connections

    model = scheduler.Model
    with (
        reading(model._meta.label, f"The schedules in {model._meta.label}") as rows,
        ExitStack() as stack,
    ):
        for database in connections.all():
            stack.enter_context(database.execute_wrapper(_refuse_writes))
        enabled = model.objects.enabled() if hasattr(model.objects, "enabled") else rows
        found = []
        for row in enabled.order_by("pk"):
            if getattr(row, "enabled", True) and not _is_spent(row):
                row.save = row.delete = _refuse_save
                entry = scheduler.Entry(row, app=app)
                found += with_steps(_entry_schedule(row, entry), entry.options)
        return found


class WouldChangeARow(Exception):
    """The application's scheduler tried to write. The error that the user sees has this name."""


def _refuse_writes(execute: Callable[..., Any], sql: str, *more: Any) -> Any:
    if not sql.lstrip().upper().startswith("SELECT") or "FOR UPDATE" in sql.upper():
        raise WouldChangeARow
    return execute(sql, *more)


def _refuse_save(*_: Any, **__: Any) -> None:
    raise WouldChangeARow


def _entry_schedule(row: Any, entry: Any) -> Schedule:
    """Convert a scheduler's entry. It is named by its row's key, since a name may hold a value."""
    body = Call(tuple(entry.args or ()), dict(entry.kwargs or {}))
    header = mapping(entry.options.get("headers")).get(VERSION_HEADER)
    return Schedule(
        id=f"{type(row).__name__} {row.pk}",
        wire_name=str(entry.task),
        version=version_of(body, header=header),
        queue=entry.options.get("queue") or None,
        spec=timing_text(entry.schedule),
        body=body,
    )
