"""The guard for Celery on a Redis broker: `jobctl.guards.celery.install(app, registry)`.

sending, beat   validate and stamp what is enqueued
consumer        hooks into a worker as it starts
receiving       judges each message, in the worker's main process
requests        follows an admitted job to its end, also there
running         surrounds the task itself, in the pool
holdings        records which jobs the worker has
keeper, broker  park jobs, within the limits of `retention`
returns         knows which handlers have returned
private_names   lists what all these use of Celery's internals
"""

from datetime import timedelta
from typing import Any

import celery
from celery import bootsteps

from jobctl.common.supported_releases import CELERY
from jobctl.errors import UsageError
from jobctl.guards.startup_checks import Support, check_support
from jobctl.registry.registry import Registry
from jobctl.systems.celery.guard.private_names import PRIVATE_NAMES, names_of_app
from jobctl.systems.celery.guard.retention import KEEP_DEAD_FOR, MAX_DEAD_BYTES, Retention


def install(
    app: Any,
    registry: Registry | None = None,
    *,
    keep_dead_for: timedelta | float = KEEP_DEAD_FOR,
    max_dead_bytes: int = MAX_DEAD_BYTES,
) -> None:
    """Guard the workers of a Celery app, and what it enqueues. Call it where the app is made.

    A dead job is kept for `keep_dead_for`, a timedelta or seconds. Once dead jobs take
    `max_dead_bytes`, further ones are only counted.
    """
    if not isinstance(app, celery.Celery):
        raise UsageError(f"install() takes a Celery app, not a {type(app).__name__}.")
    support = check_support(CELERY, celery.__version__, [*PRIVATE_NAMES, *names_of_app(app)])
    retention = Retention.of(keep_dead_for, max_dead_bytes)
    if installed := getattr(app, "jobctl_guard", None):
        if installed.registry is not registry or installed.retention != retention:
            raise UsageError(
                "This app already has a guard, with another registry or other limits. Install one."
            )
        return
    app.jobctl_registry = registry
    if support.has_private_names:
        _patch(app, registry, retention, support)
    else:
        app.steps["consumer"].add(_refusing_step(support))


def _patch(app: Any, registry: Registry | None, retention: Retention, support: Support) -> None:
    # Not at the top: these import Celery's internals, which had to be checked first.
    from jobctl.systems.celery.guard.beat import guard_beat
    from jobctl.systems.celery.guard.consumer import consumer_step
    from jobctl.systems.celery.guard.guard import GUARDS, Guard
    from jobctl.systems.celery.guard.sending import guard_sending

    app.jobctl_guard = guard = Guard(app, registry, retention)
    GUARDS.setdefault(app.main, guard)
    guard_sending(guard)
    guard_beat(guard)
    app.steps["consumer"].add(consumer_step(guard, support))


def _refusing_step(support: Support) -> type:
    """Return a step that keeps a worker from starting, and needs none of Celery's internals."""

    class JobctlRefusal(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, *_: Any, **__: Any) -> None:
            support.require_for_worker()

    return JobctlRefusal
