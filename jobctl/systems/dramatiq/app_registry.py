"""Reads a Dramatiq broker's actors, callbacks and schedules, for use as a registry."""

from datetime import timedelta
from functools import partial
from typing import Any

from jobctl.common.supported_releases import DRAMATIQ
from jobctl.model import Call, Schedule
from jobctl.registry.app_handlers import App, Handler
from jobctl.systems.dramatiq.broker_config import CALLBACKS, BrokerConfig, actors_leading_to
from jobctl.systems.dramatiq.signatures import stored_signature

CLASSES = ("Broker",)


def read(broker: Any) -> App:
    """Return the broker's handlers, schedules and settings."""
    import dramatiq

    # Not at the top: the guard imports this module, and must not load what reads a store.
    from jobctl.systems.dramatiq.connection_settings import app_store_of
    from jobctl.systems.dramatiq.django_discovery import import_django_actors

    DRAMATIQ.require(dramatiq.__version__)
    import_django_actors()
    app = App(handlers_of(broker), schedules_of(broker), app_store=app_store_of(broker))
    if milliseconds := getattr(broker, "dead_message_ttl", None):
        app.options = {"dramatiq": {"dead_message_ttl": milliseconds / 1000}}
    timeout = timedelta(milliseconds=getattr(broker, "heartbeat_timeout", 0))
    app.native = {"dramatiq": BrokerConfig(callbacks_of(broker), timeout)}
    return app


def handlers_of(broker: Any) -> list[Handler]:
    """Return a handler for each of the broker's actors."""
    middleware = [type(each) for each in broker.middleware]
    return [
        Handler(name, partial(stored_signature, actor, *middleware))
        for name, actor in broker.actors.items()
    ]


def callbacks_of(broker: Any) -> dict[str, list[str]]:
    """Return the callbacks that are set on each actor that has any, by its wire name."""
    found = {
        name: [each for kind in CALLBACKS if isinstance(each := actor.options.get(kind), str)]
        for name, actor in broker.actors.items()
    }
    # Under the guard, an alias runs the actor of its main name.
    registry = getattr(broker, "jobctl_registry", None)
    if registry is not None:
        for contract in registry.contracts():
            found = dict.fromkeys(contract.aliases, found.get(contract.name, [])) | found
    return {name: own for name, own in found.items() if own}


def schedules_of(broker: Any) -> list[Schedule]:
    """Return periodiq's schedules, and one more for each callback that they can lead to.

    Dramatiq has no schedules of its own. Periodiq keeps them in an actor's options.
    """
    periodic = [
        Schedule(name, name, queue=actor.queue_name, spec=str(spec), body=Call((), {}))
        for name, actor in broker.actors.items()
        if (spec := actor.options.get("periodic"))
    ]
    callbacks = callbacks_of(broker) if periodic else {}
    return periodic + [
        Schedule(each.id, name, spec=each.spec)
        for name in sorted(set[str]().union(*callbacks.values()))
        for each in periodic
        if each.id in actors_leading_to(name, callbacks)
    ]
