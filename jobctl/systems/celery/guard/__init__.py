"""The guard for Celery on a Redis broker: `jobctl.guards.celery.install(app, registry)`.

sending, beat   validate and stamp what is enqueued
consumer        hooks into a worker as it starts
receiving       judges each message, in the worker's main process
requests        follows an admitted job to its end, also there
running         surrounds the task itself, in the pool
holdings        records which jobs the worker has
keeper, broker  park jobs, within the limits of `retention`
"""

from datetime import timedelta
from typing import Any

import celery
from celery.utils.dispatch import Signal
from celery.worker.consumer import Consumer
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu.transport import redis, virtual

from jobctl.errors import UsageError
from jobctl.guards.gate import require_hooks
from jobctl.registry.registry import Registry
from jobctl.systems.celery.guard.beat import guard_beat
from jobctl.systems.celery.guard.consumer import consumer_step
from jobctl.systems.celery.guard.guard import GUARDS, Guard
from jobctl.systems.celery.guard.retention import KEEP_DEAD_FOR, MAX_DEAD_BYTES, Retention
from jobctl.systems.celery.guard.sending import guard_sending
from jobctl.systems.celery.releases import require_supported

# What the guard uses beyond the documented interfaces.
HOOKS = (
    ("Celery", Consumer, ("create_task_handler", "update_strategies", "on_invalid_task")),
    ("Celery", Request, ("on_accepted", "on_failure", "on_timeout", "send_event", "acknowledge")),
    ("Celery", Request, ("revoked", "_already_revoked", "_already_cancelled")),
    ("Celery", Panel, ("data",)),
    ("Celery", Signal, ("_live_receivers",)),
    ("Kombu", redis.Channel, ("_brpop_read", "client", "pool", "unacked_key", "ack_emulation")),
    ("Kombu", redis.Channel, ("_in_poll",)),
    ("Kombu", redis.GlobalKeyPrefixMixin, ("parse_response",)),
    ("Kombu", virtual.QoS, ("append", "ack", "get")),
)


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
    require_supported()
    if not isinstance(app, celery.Celery):
        raise UsageError(f"install() takes a Celery app, not a {type(app).__name__}.")
    for library, owner, names in HOOKS:
        require_hooks(library, owner, *names)
    require_hooks("Celery", app, "_tasks")
    retention = Retention.of(keep_dead_for, max_dead_bytes)
    if installed := getattr(app, "jobctl_guard", None):
        if installed.registry is not registry or installed.retention != retention:
            raise UsageError(
                "This app already has a guard, with another registry or other limits. Install one."
            )
        return
    app.jobctl_guard = guard = Guard(app, registry, retention)
    app.jobctl_registry = registry
    GUARDS.setdefault(app.main, guard)
    guard_sending(guard)
    guard_beat(guard)
    app.steps["consumer"].add(consumer_step(guard))
