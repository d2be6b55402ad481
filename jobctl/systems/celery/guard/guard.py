"""What the sending and the receiving side of one app share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from celery import signals

from jobctl.errors import UsageError
from jobctl.guards.admission import RICH_TYPES, Gate
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.registry.signatures import Signature
from jobctl.systems.celery.app_registry import signal_handlers, task_signature
from jobctl.systems.celery.guard.broker import Broker
from jobctl.systems.celery.guard.retention import Retention
from jobctl.systems.celery.guard.returns import Returns

# A header that exists only inside a worker. It takes the stored name and arguments of a job to the
# point where a retry is sent, which is the one way there from every pool and the main process.
STORED_CALL = "jobctl_stored_call"
# An option of each step that arrives in a message. A worker sends such a step as it was written,
# and neither validates it nor stamps it with a version of its own.
ARRIVED = "jobctl_arrived"

# By the name of their app. A pool's process finds its guard here, whatever a task has made of
# Celery's current app.
GUARDS: dict[str | None, "Guard"] = {}


class StoredCall(str):
    """The value of STORED_CALL. It is text to a handler that logs or forwards its headers."""

    name: str
    stored: Call
    given: Call  # the handler gets a copy, which it may change in place before it retries


class Guard:
    def __init__(self, app: Any, registry: Registry | None, retention: Retention) -> None:
        self.app, self.registry, self.retention = app, registry, retention
        self.gate = Gate(registry, kept_types=RICH_TYPES)
        self._signatures: dict[str, Signature | None] = {}
        self.argument_checks: dict[str, Callable[..., object]] = {}
        self.watched_tasks: set[str] = set()

    @cached_property
    def returns(self) -> Returns:
        return Returns()

    @cached_property
    def broker(self) -> Broker:
        """Not before it is needed: an app is often configured after it is made."""
        self.require_redis()
        # Since Python 3.12 threads can be here together, and they must share one connection.
        broker: Broker = vars(self).setdefault("broker", Broker(self.app, self.retention))
        return broker

    @cached_property
    def is_in_memory(self) -> bool:
        """As in an application's own tests."""
        with self.app.connection_for_write() as connection:
            return bool(connection.transport.driver_type == "memory")

    def require_redis(self) -> None:
        with self.app.connection_for_write() as connection:
            if (kind := connection.transport.driver_type) != "redis":
                raise UsageError(f"jobctl's guard needs a Redis broker, and this app's is {kind}.")

    def task(self, name: str) -> Any:
        """The task of this name, or else of the name that it is an alias for, or else None."""
        tasks = self.app._tasks  # `app.tasks` would finalize the app, which sending must not
        return tasks.get(name if name in tasks else self.gate.main_name(name))

    def signature(self, name: str) -> Signature | None:
        if (task := self.task(name)) is None:
            return None
        if task.name not in self._signatures:
            self._signatures[task.name] = self.read_signature(task)
        return self._signatures[task.name]

    def read_signature(self, task: Any) -> Signature | None:
        signature = task_signature(task)
        if signature is None or self.gate.contract(task.name):
            return signature
        # These may connect task_prerun handlers in the pool, where the main process sees none.
        starters = signal_handlers(signals.worker_process_init, None)
        return signature.behind("a worker_process_init handler", *starters)

    def take_over_argument_checks(self) -> None:
        """Celery checks arguments in `apply_async`, and so would refuse a step or a beat entry of
        an older version. `send_task` checks all but those instead."""
        for name, task in self.app.tasks.items():
            if task.typing and (check := getattr(task, "__header__", None)):
                self.argument_checks[name], task.typing = check, False
