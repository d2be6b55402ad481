"""A Dramatiq broker as a registry."""

from functools import partial
from typing import Any

from jobctl.model import Call, Schedule
from jobctl.registry.app import App, Handler
from jobctl.systems.dramatiq.discovery import import_django_actors
from jobctl.systems.dramatiq.home import home_of
from jobctl.systems.dramatiq.releases import require_supported
from jobctl.systems.dramatiq.signatures import stored_signature

CLASSES = ("Broker",)


def read(broker: Any) -> App:
    require_supported()
    import_django_actors()
    actors, middleware = broker.actors, [type(each) for each in broker.middleware]
    handlers = [
        Handler(name, partial(stored_signature, actor, *middleware))
        for name, actor in actors.items()
    ]
    # Dramatiq has no schedules of its own. Periodiq keeps them in an actor's options.
    schedules = [
        Schedule(name, name, queue=actor.queue_name, spec=str(spec), body=Call((), {}))
        for name, actor in actors.items()
        if (spec := actor.options.get("periodic"))
    ]
    milliseconds = getattr(broker, "dead_message_ttl", None)
    options = {"dead_message_ttl": milliseconds / 1000} if milliseconds else {}
    return App(handlers, schedules or None, {"dramatiq": options}, home=home_of(broker))
