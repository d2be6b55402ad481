"""Finds the Celery apps of a Django project."""

import os
import sys
from importlib import import_module
from typing import Any

from django.conf import settings
from django.utils.module_loading import module_has_submodule

from jobctl.model import AppStore
from jobctl.registry.django_project import Installation, is_installed

_NOT_FOUND = (
    "Django's settings use Celery, but the project does not import its app. Set CELERY_APP to "
    "what `celery -A` is given, or give --registry myproject.celery:app."
)


def discover() -> list[Installation]:
    """Return an installation for each app, or one that says why no app was found."""
    if apps := _apps():
        from jobctl.systems.celery.connection_settings import app_store_of

        return [Installation(app_store_of(app), [app]) for app in apps]
    if hasattr(settings, "CELERY_BROKER_URL") or is_installed("django_celery_beat"):
        return [Installation(AppStore("celery", None, obstacle=_NOT_FOUND), [])]
    return []


def _apps() -> list[Any]:
    """Import the project's Celery apps, and return them."""
    # Celery's own variable for `celery -A`.
    if named := os.environ.get("CELERY_APP"):
        from celery.app.utils import find_app

        return [find_app(named)]
    # Where `celery -A package` would look, for each package that holds the settings.
    package = settings.SETTINGS_MODULE or ""
    while package := package.rpartition(".")[0]:
        if module_has_submodule(import_module(package), "celery"):
            import_module(f"{package}.celery")
    if "celery" not in sys.modules:
        return []
    from celery._state import _get_active_apps

    # The stand-in that Celery makes where there is no app yet has no fixups.
    made = (app for app in _get_active_apps() if app.fixups or app.main != "default")
    return sorted(made, key=lambda app: str(app.main))
