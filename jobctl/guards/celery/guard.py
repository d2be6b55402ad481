"""What the sending and the receiving side of one app share."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from celery.app.trace import task_has_custom

from jobctl.contracts.apps.celery import _signature
from jobctl.contracts.registry import Registry
from jobctl.contracts.signatures import Signature, _passes_through
from jobctl.errors import UsageError
from jobctl.formats.celery_canvas import Step, mapping
from jobctl.formats.payload import VERSION_HEADER
from jobctl.guards.celery.broker import Broker
from jobctl.guards.gate import Gate

# A header that exists only inside a worker. It takes the stored arguments of a job that was upcast
# to the point where a retry is sent, which is the one way there from every pool.
STORED_CALL = "jobctl_stored_call"


class Guard:
    def __init__(self, app: Any, registry: Registry | None) -> None:
        self.app, self.registry, self.gate = app, registry, Gate(registry)
        self._signatures: dict[str, Signature | None] = {}

    @cached_property
    def broker(self) -> Broker:
        """Not before it is needed: an app is often configured after it is made."""
        self.require_redis()
        return Broker(self.app)

    def require_redis(self) -> None:
        with self.app.connection_for_write() as connection:
            if (kind := connection.transport.driver_type) != "redis":
                raise UsageError(f"jobctl's guard needs a Redis broker, and this app's is {kind}.")

    def signature(self, name: str) -> Signature | None:
        if name not in self._signatures:
            # `app.tasks` would finalize the app, which sending a task by name must not.
            if (task := self.app._tasks.get(name)) is None:
                return None
            self._signatures[name] = _signature_of(task)
        return self._signatures[name]

    def unstamped(self, steps: Iterator[Step]) -> Iterator[Step]:
        return (step for step in steps if step.stamp is None and self.gate.contract(step.name))


def stamp_step(step: Step, version: int | None) -> None:
    options = step.signature["options"] = dict(step.options)
    options["headers"] = {**mapping(options.get("headers")), VERSION_HEADER: version}


def _signature_of(task: Any) -> Signature | None:
    signature = _signature(task)
    own_call = getattr(task.__call__, "__code__", None)
    may_change_arguments = task_has_custom(task, "before_start") or (
        task_has_custom(task, "__call__") and not (own_call and _passes_through(own_call))
    )
    if signature and (signature.decorated or may_change_arguments):
        return replace(signature, required=frozenset(), decorated=True)
    return signature
