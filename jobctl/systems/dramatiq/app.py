"""A Dramatiq broker as a registry."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from dramatiq import Actor, GenericActor

from jobctl.model import Call, Schedule
from jobctl.registry.app import App, Handler
from jobctl.registry.signatures import Signature, intercepts_call


def read(broker: Any) -> App:
    actors = broker.actors
    handlers = [Handler(name, partial(actor_signature, actor)) for name, actor in actors.items()]
    # Dramatiq has no schedules of its own. Periodiq keeps them in an actor's options.
    schedules = [
        Schedule(name, name, queue=actor.queue_name, spec=str(spec), body=Call((), {}))
        for name, actor in actors.items()
        if (spec := actor.options.get("periodic"))
    ]
    milliseconds = getattr(broker, "dead_message_ttl", None)
    options = {"dead_message_ttl": milliseconds / 1000} if milliseconds else {}
    return App(handlers, schedules or None, {"dramatiq": options})


def actor_signature(actor: Any) -> Signature | None:
    function, is_intercepted = actor.fn, intercepts_call(type(actor), Actor)
    # A GenericActor is an object that hands its arguments to `perform`.
    if not inspect.isroutine(function) and hasattr(function, "perform"):
        is_intercepted |= intercepts_call(type(function), GenericActor)
        function = function.perform
    signature = Signature.of(function)
    return replace(signature, shares_arguments=True) if signature and is_intercepted else signature
