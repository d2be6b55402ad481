"""Registries that say what routes: a queue's app, a module of handlers, or a list of names.

An app is recognised by its class, so that its library is only ever imported by the application.
"""

from importlib import import_module

from jobctl.registry.app import App

_ADAPTERS = {
    ("celery", "Celery"): "celery",
    ("dramatiq", "Broker"): "dramatiq",
    ("procrastinate", "App"): "procrastinate",
}


def system_of(candidate: object) -> str | None:
    # `__class__` sees through a proxy such as Celery's `current_app`.
    return system_of_type(candidate.__class__)


def system_of_type(candidate: type) -> str | None:
    for kind in candidate.__mro__:
        if system := _ADAPTERS.get((str(kind.__module__).partition(".")[0], kind.__name__)):
            return system
    return None


def read_app(candidate: object, system: str) -> App:
    app: App = import_module(f"{__package__}.{system}.app").read(candidate)
    return app
