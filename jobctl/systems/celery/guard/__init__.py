"""The guard for Celery on a Redis broker: `jobctl.guards.celery.install(app, registry)`.

Each patch is made by a function whose name starts with `patch_` or `_patch_`:

    producer        app.send_task
    beat            app.finalize, Scheduler.apply_async
    app_guard       each task's `typing`
    worker          the consumer's update_strategies and create_task_handler, inspect commands
    delivery        the channel's BRPOP handling, qos.append, qos.ack, on_decode_error,
                    on_invalid_task
    request_hooks   each task's Request class, pool.apply_async
    task_wrappers   each task's __call__, run and _orig_run

`private_names` lists what these use of Celery's internals. The other modules patch nothing.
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
    """Apply the patches that every process needs, and register the worker's bootstep."""
    # Not at the top: these import Celery's internals, which had to be checked first.
    from jobctl.systems.celery.guard.app_guard import GUARDS, AppGuard
    from jobctl.systems.celery.guard.beat import patch_beat
    from jobctl.systems.celery.guard.producer import patch_send_task
    from jobctl.systems.celery.guard.worker import consumer_step

    app.jobctl_guard = guard = AppGuard(app, registry, retention)
    GUARDS.setdefault(app.main, guard)
    patch_send_task(guard)
    patch_beat(guard)
    app.steps["consumer"].add(consumer_step(guard, support))


def _refusing_step(support: Support) -> type:
    """Return a step that keeps a worker from starting, and needs none of Celery's internals."""

    class JobctlRefusal(bootsteps.Step):  # type: ignore[misc]
        def __init__(self, *_: Any, **__: Any) -> None:
            support.require_for_worker()

    return JobctlRefusal
