"""The app of a Django project that uses Procrastinate."""

from jobctl.registry.django_project import Installation, is_installed


def discover() -> list[Installation]:
    """Return the project's Procrastinate app, if it has one."""
    if not is_installed("procrastinate.contrib.django"):
        return []
    from procrastinate.contrib.django import app

    from jobctl.systems.procrastinate.connection_settings import locate_store

    return [Installation(locate_store(app), [app])]
