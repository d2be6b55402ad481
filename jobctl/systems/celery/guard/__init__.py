"""The guard for Celery on a Redis broker: `jobctl.guards.celery.install(app, registry)`."""

from typing import Any

import celery
from celery.worker.consumer import Consumer
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu.transport import redis, virtual

from jobctl.errors import UsageError
from jobctl.guards.gate import require_hooks
from jobctl.registry.registry import Registry
from jobctl.systems.celery.guard.guard import Guard
from jobctl.systems.celery.guard.receiving import consumer_step
from jobctl.systems.celery.guard.sending import guard_sending, stamp_schedules
from jobctl.systems.celery.releases import require_supported

# What the guard uses beyond the documented interfaces.
HOOKS = (
    ("Celery", Consumer, ("create_task_handler", "update_strategies", "on_invalid_task")),
    ("Celery", Request, ("on_success", "on_failure", "on_timeout", "send_event", "acknowledge")),
    ("Celery", Request, ("_already_revoked", "_already_cancelled")),
    ("Celery", Panel, ("data",)),
    ("Kombu", redis.Channel, ("_brpop_read", "client", "pool", "unacked_key", "ack_emulation")),
    ("Kombu", redis.GlobalKeyPrefixMixin, ("parse_response",)),
    ("Kombu", virtual.QoS, ("ack", "get")),
)


def install(app: Any, registry: Registry | None = None) -> None:
    """Guard the workers of a Celery app, and what it enqueues. Call it where the app is made."""
    require_supported()
    if not isinstance(app, celery.Celery):
        raise UsageError(f"install() takes a Celery app, not a {type(app).__name__}.")
    for library, owner, names in HOOKS:
        require_hooks(library, owner, *names)
    require_hooks("Celery", app, "_tasks")
    if installed := getattr(app, "jobctl_guard", None):
        if installed.registry is not registry:
            raise UsageError("This app already has a guard, with another registry. Install one.")
        return
    app.jobctl_guard = guard = Guard(app, registry)
    app.jobctl_registry = registry
    guard_sending(guard)
    stamp_schedules(guard)
    app.steps["consumer"].add(consumer_step(guard))
