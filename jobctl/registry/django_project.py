"""Says whether Django is set up, and describes a queue that its project has installed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from jobctl.model import AppStore


@dataclass(frozen=True)
class Installation:
    """One queue system on one store, as the project's settings give it."""

    app_store: AppStore
    # What --registry would name: import paths, or the objects themselves. No task is loaded yet.
    registries: Sequence[object]


def is_set_up() -> bool:
    """Whether Django is imported and its apps are loaded."""
    return "django.apps" in sys.modules and bool(sys.modules["django.apps"].apps.ready)


def is_installed(app: str) -> bool:
    """Whether Django is set up and has this app in INSTALLED_APPS."""
    return is_set_up() and bool(sys.modules["django.apps"].apps.is_installed(app))
