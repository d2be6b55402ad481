"""Reads the rows of django-celery-results: finished jobs, and the tasks that were dropped.

An application may give that backend a model of its own, with JSON columns in place of text.
"""

import ast
import base64
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from typing import Any

from jobctl.backends.django_history import HistoryTable
from jobctl.common.django_database import as_stored, aware, reading
from jobctl.formats.guard_records import storable
from jobctl.formats.payload import load_json
from jobctl.formats.pickles import load_pickle
from jobctl.model import Call, Dropped, Job
from jobctl.systems.celery.result_format import (
    DROP_ERRORS,
    ENDED,
    Result,
    TaskFunctions,
    decode_error,
    dropped_names,
)

_WHAT = "django-celery-results' rows"
# A result can be huge, and the type of its error is near its start. Base64 can be cut here.
_HEAD = 1000
_MOST_FAILURES = 50_000
_MASK = "***"
# Celery shortens long arguments and escapes no backslash, and a producer may mask a value.
_NOT_AS_SENT = ("...", "\\", _MASK)
_REQUIRED_COLUMNS = (
    *("status", "result", "traceback", "date_done"),
    *("task_name", "task_args", "task_kwargs", "worker"),
)
_OPTIONAL_COLUMNS = ("content_encoding", "date_started")


def is_readable(model: Any) -> bool:
    """Return whether a model has the columns that django-celery-results writes a result to."""
    return _column_names(model).issuperset(_REQUIRED_COLUMNS)


def _column_names(model: Any) -> set[str]:
    return {field.name for field in model._meta.concrete_fields}


def _id_column(model: Any) -> str:
    """Return the column of the task's id, which is the primary key unless it has its own."""
    return "task_id" if "task_id" in _column_names(model) else str(model._meta.pk.name)


def results_table(model: Any) -> HistoryTable:
    """Describe the table of a model like TaskResult."""
    label, id_column = model._meta.label, _id_column(model)
    finished = {"status__in": ENDED}
    return HistoryTable(label, _WHAT, id_column, "task_name", "date_done", finished, _read_jobs)


def _read_jobs(rows: Any) -> list[Job]:
    return [each.job() for each in _read_results(_with_head(rows))]


def read_dropped(
    model: str, load_functions: Callable[[], TaskFunctions], since: datetime
) -> list[Dropped]:
    """Count by name the tasks that have failed to route or decode since then."""
    from django.db.models import Q

    may_be_dropped = Q()
    for error in DROP_ERRORS:
        may_be_dropped |= Q(head__contains=error)
    functions = cache(load_functions)
    numbers: Counter[str | None] = Counter()
    last_at: dict[str | None, datetime | None] = {}
    with reading(model, _WHAT) as rows:
        if "content_encoding" in _column_names(rows.model):
            may_be_dropped |= Q(content_encoding="binary")
        failures = _with_head(rows.filter(status="FAILURE", date_done__gte=as_stored(since)))
        newest = failures.filter(may_be_dropped).order_by("-date_done")[:_MOST_FAILURES]
        for result in _read_results(newest):
            for name in dropped_names(
                result, functions() if result.error_type == "TypeError" else {}
            ):
                numbers[name] += 1
                last_at.setdefault(name, result.done_at)
    return [Dropped(name, number, last_at[name]) for name, number in numbers.items()]


def _with_head(rows: Any) -> Any:
    """Add to a queryset the start of each result, as text."""
    from django.db.models import TextField
    from django.db.models.functions import Cast, Left

    return rows.annotate(head=Left(Cast("result", TextField()), _HEAD))


def _read_results(rows: Any) -> Iterator[Result]:
    """Yield the result in each row of a queryset from `_with_head`."""
    id_column = _id_column(rows.model)
    columns = _column_names(rows.model) & {id_column, *_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS}
    for row in rows.values("head", *sorted(columns - {"result"})).iterator():
        encoding = row.get("content_encoding")
        head = _stored_bytes(row["head"], encoding)
        error = decode_error(head) if row["status"] == "FAILURE" else (None, None)
        yield Result(
            str(row[id_column]),
            row["status"],
            row["date_done"] and aware(row["date_done"]),
            row["task_name"] or None,
            _read_call(row["task_args"], row["task_kwargs"], encoding),
            None,
            row["worker"],
            *error,
            storable(row["traceback"]) if row["traceback"] else None,
            has_started=row.get("date_started") is not None,
        )


def _read_call(args: Any, kwargs: Any, encoding: str | None) -> Call | None:
    """Return the arguments in a row's two columns, or None unless they show them as sent."""
    if isinstance(args, str) and isinstance(kwargs, str):
        args, kwargs = (_value_shown(_stored_bytes(each, encoding)) for each in (args, kwargs))
    elif not (args or kwargs) or _MASK in repr([args, kwargs]):
        return None  # a model with JSON columns leaves them empty to keep a job's values secret
    return Call(args, kwargs) if isinstance(args, list) and isinstance(kwargs, dict) else None


def _stored_bytes(column: str | None, encoding: str | None) -> bytes:
    """Return what the serializer wrote. It is empty where the column is empty or damaged."""
    if encoding != "binary":
        return (column or "").encode(errors="replace")
    try:
        return base64.b64decode(column or "")
    except ValueError:
        return b""


def _value_shown(stored: bytes) -> Any:
    """Return the value whose `repr` is stored, or None unless that shows it in full."""
    shown = load_pickle(stored)[0] if stored.startswith(b"\x80") else load_json(stored)
    if not isinstance(shown, str) or any(mark in shown for mark in _NOT_AS_SENT):
        return None
    try:
        return _as_json(ast.literal_eval(shown))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _as_json(value: Any) -> Any:
    """Return a literal as JSON delivers it. Raise TypeError if JSON would change it further."""
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(each) for key, each in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(type(value).__name__)
