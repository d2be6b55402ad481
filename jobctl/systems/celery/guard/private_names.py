"""Every name of Celery, Kombu, billiard and redis-py that the guard uses and that is undocumented.

Nothing here imports those modules until it is checked, so a missing one is reported by name.
"""

from types import SimpleNamespace
from typing import Any

from jobctl.guards.startup_checks import PrivateNames


def _sample_message() -> object:
    from kombu.transport.redis import Channel

    return Channel.Message({"properties": {"delivery_tag": ""}})  # type: ignore[no-untyped-call]


def _sample_autoretry_task() -> object:
    from celery.app.autoretry import add_autoretry_behaviour

    task = SimpleNamespace(run=lambda: None)
    add_autoretry_behaviour(task, autoretry_for=(Exception,))
    return task


def _sample_connection() -> object:
    from redis import Connection

    return Connection()  # type: ignore[no-untyped-call]


# What `install` checks.
PRIVATE_NAMES = (
    PrivateNames("Celery", "celery.app.task:Task", ("Request", "Strategy")),
    PrivateNames("Celery", "celery.app.task", ("Context",)),
    PrivateNames("Celery", "celery.app.trace", ("task_has_custom",)),
    PrivateNames("Celery", "celery.beat:Scheduler", ("apply_async",)),
    PrivateNames("Celery", "celery.concurrency.base:BasePool", ("apply_async", "is_green")),
    PrivateNames("Celery", "celery.concurrency.solo", ("TaskPool",)),
    PrivateNames("Celery", "celery.concurrency.thread", ("TaskPool",)),
    PrivateNames("Celery", "celery.utils.dispatch:Signal", ("_live_receivers",)),
    PrivateNames("Celery", "celery.utils.functional", ("noop",)),
    PrivateNames("Celery", "celery.utils.imports", ("symbol_by_name",)),
    PrivateNames(
        "Celery",
        "celery.worker.consumer:Consumer",
        ("create_task_handler", "on_invalid_task", "update_strategies"),
    ),
    PrivateNames("Celery", "celery.worker.control:Panel", ("data",)),
    PrivateNames(
        "Celery",
        "celery.worker.request:Request",
        (
            *("_already_cancelled", "_already_revoked", "acknowledge", "acknowledged", "body"),
            *("message", "on_accepted", "on_failure", "on_timeout", "reject", "revoked"),
            *("send_event", "time_start"),
        ),
    ),
    PrivateNames("Celery", "celery.worker.state", ("requests", "reserved_requests", "task_ready")),
    PrivateNames("Celery", _sample_autoretry_task, ("_orig_run",)),
    PrivateNames("billiard", "billiard.einfo", ("ExceptionWithTraceback",)),
    PrivateNames("Kombu", "kombu.asynchronous.timer:Timer", ("queue", "schedule")),
    PrivateNames("Kombu", "kombu.serialization:registry", ("_decoders", "name_to_type")),
    PrivateNames(
        "Kombu",
        "kombu.transport.redis:Channel",
        (
            *("_brpop_read", "_in_poll", "ack_emulation", "client", "conn_or_acquire"),
            *("global_keyprefix", "keyprefix_queue", "pool", "qos", "sep", "unacked_index_key"),
            *("unacked_key", "visibility_timeout"),
        ),
    ),
    PrivateNames("Kombu", "kombu.transport.redis:GlobalKeyPrefixMixin", ("parse_response",)),
    PrivateNames("Kombu", "kombu.transport.virtual:QoS", ("ack", "append", "get")),
    PrivateNames("Kombu", _sample_message, ("_raw",)),
    PrivateNames("redis-py", _sample_connection, ("_sock",)),
)


def names_of_app(app: Any) -> list[PrivateNames]:
    """Return what `install` checks on the app itself."""
    return [PrivateNames("Celery", lambda: app, ("_tasks",))]


def names_of_worker(consumer: Any) -> list[PrivateNames]:
    """Return what only a connected worker has. It is checked before the first job is taken."""
    return [
        PrivateNames(
            "Celery",
            lambda: consumer,
            ("blueprint", "on_task_request", "qos", "strategies", "task_consumer", "timer"),
        ),
        PrivateNames("Celery", lambda: consumer.app.tasks["celery.accumulate"], ("__header__",)),
        PrivateNames("Celery", lambda: consumer.timer.schedule, ("queue",)),
        PrivateNames(
            "Kombu", lambda: consumer.qos, ("decrement_eventually", "increment_eventually")
        ),
        PrivateNames("Kombu", lambda: consumer.task_consumer.channel, ("closed", "handlers")),
    ]
