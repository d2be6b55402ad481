"""A Django project: the queues that it uses, and what it keeps in its own database."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from threading import Thread
from typing import Any, TypeVar

from jobctl.errors import JobctlError
from jobctl.model import Home
from jobctl.redaction import redact, remember
from jobctl.registry.importing import stdout_to_stderr

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Installation:
    """One queue system on one store, as the project's settings give it."""

    home: Home
    # What --registry would name: import paths, or the objects themselves. No task is loaded yet.
    registries: Sequence[object]


def is_set_up() -> bool:
    return "django.apps" in sys.modules and bool(sys.modules["django.apps"].apps.ready)


def is_installed(app: str) -> bool:
    return is_set_up() and bool(sys.modules["django.apps"].apps.is_installed(app))


@contextmanager
def reading(label: str, what: str) -> Iterator[Any]:
    """The rows of the model `app.Model`, for a read that runs `within` a time limit.

    Any failure is an error that names `what` they are.
    """
    from django.apps import apps
    from django.db import connections

    rows = apps.get_model(label).objects.all()
    database = connections[rows.db]
    remember(str(database.settings_dict["PASSWORD"] or ""))
    advice = f"Check Django's database '{rows.db}', and that its migrations have run."
    name = str(database.settings_dict["NAME"])
    # Connecting would create the file.
    if database.vendor == "sqlite" and not (name.startswith("file:") or os.path.isfile(name)):
        raise JobctlError(f"{what} cannot be read: {name} does not exist. {advice}")
    try:
        yield rows
    except Exception as error:
        raise JobctlError(f"{what} cannot be read: {_reason(error)}. {advice}") from error
    finally:
        database.close()


def within(seconds: float, read: Callable[..., Rows]) -> Callable[..., Rows]:
    """Django has no time limit on a query, so a read gets a thread that can be left behind."""

    def bounded(*arguments: Any) -> Rows:
        outcome: Future[Rows] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(read(*arguments))
            except BaseException as error:
                outcome.set_exception(error)

        with stdout_to_stderr():
            Thread(target=attempt, daemon=True).start()
            if not wait([outcome], seconds).done:
                raise JobctlError(
                    f"Django's database did not answer within {seconds:g}s. Check it, or give a "
                    "longer --timeout."
                )
        return outcome.result()

    return bounded


def _reason(error: Exception) -> str:
    from django.db import InterfaceError, OperationalError, ProgrammingError

    # Other errors can quote a row.
    if isinstance(error, InterfaceError | OperationalError | ProgrammingError):
        return redact(str(error)).strip().partition("\n")[0].rstrip(".")
    return type(error).__name__


def aware(moment: datetime) -> datetime:
    """With USE_TZ off, Django's times are in TIME_ZONE and do not say so."""
    from django.utils import timezone

    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.get_default_timezone())


def as_stored(moment: datetime) -> datetime:
    from django.conf import settings
    from django.utils import timezone

    return moment if settings.USE_TZ else timezone.make_naive(moment)
