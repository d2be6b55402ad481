"""The guard's state for one Celery app, which its producer and worker sides share."""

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
from jobctl.systems.celery.guard.broker_commands import BrokerCommands
from jobctl.systems.celery.guard.retention import Retention
from jobctl.systems.celery.guard.returned_runs import ReturnedRuns

# A header that exists only inside a worker. It takes the stored name and arguments of a job to the
# point where a retry is sent, which is the one way there from every pool and the main process.
STORED_CALL = "jobctl_stored_call"
# An option of each step that arrives in a message. A worker sends such a step as it was written,
# and neither validates it nor stamps it with a version of its own.
ARRIVED = "jobctl_arrived"

# By the name of their app. A pool's process finds its guard here, whatever a task has made of
# Celery's current app.
GUARDS: dict[str | None, "AppGuard"] = {}


class StoredCall(str):
    """A job's name and arguments as they were stored, so that a retry can store them again.

    It is the value of STORED_CALL, and is text to a handler that logs or forwards its headers.
    """

    name: str
    stored: Call
    given: Call  # the handler gets a copy, which it may change in place before it retries


class AppGuard:
    """Holds one app's registry, task signatures and connection to the broker."""

    def __init__(self, app: Any, registry: Registry | None, retention: Retention) -> None:
        self.app, self.registry, self.retention = app, registry, retention
        self.gate = Gate(registry, kept_types=RICH_TYPES)
        self._signatures: dict[str, Signature | None] = {}
        self.argument_checks: dict[str, Callable[..., object]] = {}
        self.patched_tasks: set[str] = set()

    @cached_property
    def returns(self) -> ReturnedRuns:
        return ReturnedRuns()

    @cached_property
    def broker(self) -> BrokerCommands:
        """Connect to the broker on first use, since an app is often configured after it is made."""
        self.require_redis()
        # Since Python 3.12 threads can be here together, and they must share one connection.
        broker: BrokerCommands = vars(self).setdefault(
            "broker", BrokerCommands(self.app, self.retention)
        )
        return broker

    @cached_property
    def is_in_memory(self) -> bool:
        """Return whether the broker is Kombu's in-memory one, as in an application's own tests."""
        with self.app.connection_for_write() as connection:
            return bool(connection.transport.driver_type == "memory")

    def require_redis(self) -> None:
        """Raise UsageError unless the broker is Redis."""
        with self.app.connection_for_write() as connection:
            if (kind := connection.transport.driver_type) != "redis":
                raise UsageError(f"jobctl's guard needs a Redis broker, and this app's is {kind}.")

    def task(self, name: str) -> Any:
        """Return the task with this name or alias, or None."""
        tasks = self.app._tasks  # `app.tasks` would finalize the app, which sending must not
        return tasks.get(name if name in tasks else self.gate.main_name(name))

    def signature(self, name: str) -> Signature | None:
        """Return the signature of the task with this name, cached. None if it is unknown."""
        if (task := self.task(name)) is None:
            return None
        if task.name not in self._signatures:
            self._signatures[task.name] = self.read_signature(task)
        return self._signatures[task.name]

    def read_signature(self, task: Any) -> Signature | None:
        """Read a task's signature, marked as uncertain if a hook may change the arguments."""
        signature = task_signature(task)
        if signature is None or self.gate.contract(task.name):
            return signature
        # These may connect task_prerun handlers in the pool, where the main process sees none.
        starters = signal_handlers(signals.worker_process_init, None)
        return signature.behind("a worker_process_init handler", *starters)

    def patch_argument_checks(self) -> None:
        """Move Celery's check of arguments from `apply_async` to the guard's `send_task`.

        Celery would refuse a step or a beat entry of an older version. The guard skips those.
        """
        for name, task in self.app.tasks.items():
            if task.typing and (check := getattr(task, "__header__", None)):
                self.argument_checks[name], task.typing = check, False
