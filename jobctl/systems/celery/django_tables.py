"""Reads django-celery-beat's schedules, and the dropped tasks in django-celery-results."""

import base64
from collections import Counter
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

from kombu.utils.json import loads

from jobctl.formats.payload import VERSION_HEADER, load_json, version_of
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Call, Dropped, Schedule, Unreadable, Verdict
from jobctl.registry.django_project import as_stored, aware, reading
from jobctl.systems.celery.schedules import with_steps

_TIMINGS = ("interval", "crontab", "solar", "clocked")
# A result can be huge, and the type of its error is near its start. Base64 can be cut here.
_HEAD = 1000


def read_periodic_tasks(app: Any) -> list[Schedule]:
    """Return the schedules that beat will still send.

    Beat's own reader is not used, since that saves rows.
    """
    named_in_code = (app.conf.beat_schedule or {}).keys()
    with reading("django_celery_beat.PeriodicTask", "django-celery-beat's schedules") as rows:
        enabled = rows.filter(enabled=True).select_related(*_TIMINGS).order_by("name")
        own = (_schedule(row, named_in_code) for row in enabled if not _is_spent(row))
        return [each for schedule in own for each in with_steps(schedule, {})]


def _is_spent(row: Any) -> bool:
    """Return whether a periodic task has expired, or was to run once and has."""
    has_expired = row.expires is not None and aware(row.expires) <= datetime.now(UTC)
    return has_expired or bool(row.one_off and row.total_run_count)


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


def read_dropped(since: datetime) -> list[Dropped]:
    """Count by name the tasks that workers have dropped as unregistered since then."""
    from django.db.models import Q
    from django.db.models.functions import Left

    numbers: Counter[str | None] = Counter()
    last_at: dict[str | None, datetime] = {}
    with reading("django_celery_results.TaskResult", "django-celery-results' rows") as rows:
        failures = (
            rows.filter(status="FAILURE", date_done__gte=as_stored(since))
            .annotate(head=Left("result", _HEAD))
            .filter(Q(head__contains="NotRegistered") | Q(content_encoding="binary"))
            .order_by("date_done")
        )
        for head, encoding, at in failures.values_list("head", "content_encoding", "date_done"):
            for name in _unregistered(head or "", encoding):
                numbers[name] += 1
                last_at[name] = aware(at)
    return [Dropped(name, number, last_at[name]) for name, number in numbers.items()]


def _unregistered(head: str, encoding: str) -> list[str | None]:
    """Return the task name that a result says was unregistered, as a list of one or none.

    The name is None unless the result is JSON.
    """
    if encoding == "binary":
        return [None] if b"NotRegistered" in base64.b64decode(head) else []
    match load_json(head):
        case {"exc_type": "NotRegistered", "exc_message": [name]}:
            return [valid_unicode(name)]
    return [None] if "exc_type: NotRegistered" in head.replace('"', "") else []
