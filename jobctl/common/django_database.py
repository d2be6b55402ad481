"""Reads a Django project's own database, with a time limit and errors that quote no row."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import datetime
from threading import Thread
from typing import Any, TypeVar

from jobctl.common.redaction import redact, remember
from jobctl.common.stdout_redirect import stdout_to_stderr
from jobctl.errors import JobctlError

Rows = TypeVar("Rows")


@contextmanager
def reading(label: str, what: str) -> Iterator[Any]:
    """Yield a queryset of all rows of the model `app.Model`, and close its connection afterwards.

    Any failure becomes an error that names `what` the rows are. Use it `within` a time limit.
    """
    from django.apps import apps
    from django.db import connections

    model = apps.get_model(label)
    rows = getattr(model, "objects", model._default_manager).all()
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
        raise JobctlError(f"{what} cannot be read: {_safe_message(error)}. {advice}") from error
    finally:
        database.close()


def within(seconds: float, read: Callable[..., Rows]) -> Callable[..., Rows]:
    """Return `read` with a time limit.

    Django has no time limit on a query, so the read gets a thread that can be left behind.
    """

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


def _safe_message(error: Exception) -> str:
    """Return the first line of a connection or SQL error, and only the type of any other."""
    from django.db import InterfaceError, OperationalError, ProgrammingError

    # Other errors can quote a row.
    if isinstance(error, InterfaceError | OperationalError | ProgrammingError):
        return redact(str(error)).strip().partition("\n")[0].rstrip(".")
    return type(error).__name__


def aware(moment: datetime) -> datetime:
    """Return a Django time with its zone, which is TIME_ZONE where USE_TZ is off."""
    from django.utils import timezone

    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.get_default_timezone())


def as_stored(moment: datetime) -> datetime:
    """Return an aware time in the form that Django's queries take, which depends on USE_TZ."""
    from django.conf import settings
    from django.utils import timezone

    return moment if settings.USE_TZ else timezone.make_naive(moment)
