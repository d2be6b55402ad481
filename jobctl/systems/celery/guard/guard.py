"""What the sending and the receiving side of one app share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from jobctl.errors import UsageError
from jobctl.guards.gate import RICH_TYPES, Gate
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.registry.signatures import Signature
from jobctl.systems.celery.app import task_signature
from jobctl.systems.celery.canvas import Step
from jobctl.systems.celery.guard.broker import Broker

# A header that exists only inside a worker. It takes the stored arguments of a job that was upcast
# to the point where a retry is sent, which is the one way there from every pool.
STORED_CALL = "jobctl_stored_call"
# An option of each step that arrives in a message. A worker sends such a step as it was written,
# and neither validates it nor stamps it with a version of its own.
ARRIVED = "jobctl_arrived"
# An attribute of a running task's request, and then of its failure: it has sent its own retry.
HAS_RETRY = "jobctl_has_retry"


class StoredCall(str):
    """The value of STORED_CALL. It is text to a handler that logs or forwards its headers."""

    stored: Call
    given: Call  # a copy, since a handler may change its arguments in place before it retries


class Guard:
    def __init__(self, app: Any, registry: Registry | None) -> None:
        self.app, self.registry = app, registry
        self.gate = Gate(registry, kept_types=RICH_TYPES)
        self._signatures: dict[str, Signature | None] = {}
        self.argument_checks: dict[str, Callable[..., object]] = {}

    @cached_property
    def broker(self) -> Broker:
        """Not before it is needed: an app is often configured after it is made."""
        self.require_redis()
        return Broker(self.app)

    @cached_property
    def is_in_memory(self) -> bool:
        """As in an application's own tests."""
        with self.app.connection_for_write() as connection:
            return bool(connection.transport.driver_type == "memory")

    def require_redis(self) -> None:
        with self.app.connection_for_write() as connection:
            if (kind := connection.transport.driver_type) != "redis":
                raise UsageError(f"jobctl's guard needs a Redis broker, and this app's is {kind}.")

    def signature(self, name: str) -> Signature | None:
        if name not in self._signatures:
            # `app.tasks` would finalize the app, which sending a task by name must not.
            if (task := self.app._tasks.get(name)) is None:
                return None
            self._signatures[name] = task_signature(task)
        return self._signatures[name]

    def take_over_argument_checks(self) -> None:
        """Celery checks arguments in `apply_async`, where a step of another version would fail
        the task before it, which has run. `send_task` checks all but steps instead."""
        for name, task in self.app.tasks.items():
            if task.typing and (check := getattr(task, "__header__", None)):
                self.argument_checks[name], task.typing = check, False


def set_option(step: Step, name: str, value: object) -> None:
    step.signature["options"] = {**step.options, name: value}
