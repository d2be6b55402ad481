"""A Dramatiq broker as a registry."""

import inspect
from functools import partial
from typing import Any

import dramatiq.asyncio
from dramatiq import Actor, GenericActor

from jobctl.model import Call, Schedule
from jobctl.registry.app import App, Handler
from jobctl.registry.signatures import Signature, overrides
from jobctl.systems.dramatiq.discovery import import_django_actors
from jobctl.systems.dramatiq.home import home_of
from jobctl.systems.dramatiq.releases import require_supported

CLASSES = ("Broker",)


def read(broker: Any) -> App:
    require_supported()
    import_django_actors()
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
    return App(handlers, schedules or None, {"dramatiq": options}, home=home_of(broker))


def actor_signature(actor: Any) -> Signature | None:
    function, hooks = actor.fn, overrides(type(actor), Actor, "__call__")
    # Dramatiq's own wrapper of an async actor passes its arguments on.
    if getattr(function, "__globals__", None) is vars(dramatiq.asyncio):
        function = function.__wrapped__
    # A GenericActor is an object that hands its arguments to `perform`.
    if not inspect.isroutine(function) and hasattr(function, "perform"):
        hooks += overrides(type(function), GenericActor, "__call__")
        function = function.perform
    signature = Signature.of(function)
    return signature and signature.behind("its __call__", *hooks)
