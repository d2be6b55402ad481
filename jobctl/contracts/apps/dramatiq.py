"""A Dramatiq broker as a registry."""

import inspect
from functools import partial
from typing import Any

from jobctl.contracts.apps.base import App, Handler
from jobctl.contracts.signatures import Signature
from jobctl.records import Call, Schedule


def read(broker: Any) -> App:
    actors = broker.actors
    handlers = [Handler(name, partial(_signature, actor.fn)) for name, actor in actors.items()]
    # Dramatiq has no schedules of its own. Periodiq keeps them in an actor's options.
    schedules = [
        Schedule(name, name, queue=actor.queue_name, spec=str(spec), body=Call((), {}))
        for name, actor in actors.items()
        if (spec := actor.options.get("periodic"))
    ]
    milliseconds = getattr(broker, "dead_message_ttl", None)
    options = {"dead_message_ttl": milliseconds / 1000} if milliseconds else {}
    return App(handlers, schedules or None, {"dramatiq": options})


def _signature(function: Any) -> Signature | None:
    # A GenericActor is an object that hands its arguments to `perform`.
    is_function = inspect.isroutine(function)
    return Signature.of(function if is_function else getattr(function, "perform", function))
