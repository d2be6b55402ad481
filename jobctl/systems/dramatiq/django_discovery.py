"""Finds the broker and the actors of a Django project that uses django-dramatiq."""

from importlib import import_module
from io import StringIO

from jobctl.registry.django_project import Installation, is_installed
from jobctl.systems.dramatiq.connection_settings import app_store_of


def discover() -> list[Installation]:
    """Return the project's broker and its store, if django-dramatiq is installed."""
    if not is_installed("django_dramatiq"):
        return []
    from dramatiq import get_broker

    return [Installation(app_store_of(get_broker()), [get_broker()])]


def import_django_actors() -> None:
    """Import the modules that `manage.py rundramatiq` gives its workers."""
    if not is_installed("django_dramatiq"):
        return
    from django.core.management import get_commands, load_command_class

    # A project may have a command of its own under that name.
    command = load_command_class(get_commands()["rundramatiq"], "rundramatiq")
    if not hasattr(command, "discover_tasks_modules"):
        command = load_command_class("django_dramatiq", "rundramatiq")
    for name in type(command)(stdout=StringIO()).discover_tasks_modules():
        # That one only sets Django up.
        if name != "django_dramatiq.setup":
            import_module(name)
