"""A module or package of tasks as a registry."""

import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

from jobctl.errors import RegistryError
from jobctl.model import CheckResult
from jobctl.registry import module_handlers
from jobctl.registry.app_handlers import NO_HANDLER, Handler
from jobctl.registry.django_project import is_installed
from jobctl.registry.signatures import Signature

# The second is from when django-tasks had the backend itself.
_APPS = ("django_tasks_db", "django_tasks.backends.database")


def is_in_use() -> bool:
    """Return whether the Django project has the database backend installed."""
    return any(map(is_installed, _APPS))


def claims(module: ModuleType) -> bool:
    """Return whether to read a module as Django Tasks. That depends only on the project."""
    return is_in_use()


def project_settings() -> dict[str, Any]:
    """Return what the store needs to know of the project, as fields of an `App`."""
    from django.conf import settings
    from django.utils.module_loading import import_string

    backends = {
        name: list(each.get("QUEUES", ["default"]))
        for name, each in getattr(settings, "TASKS", {}).items()
        if any(kind.__name__ == "DatabaseBackend" for kind in import_string(each["BACKEND"]).mro())
    }
    return {
        "settings": {"django-tasks": backends},
        "options": {"django-tasks": {"time_zone": database().timezone_name}},
    }


def _model() -> Any:
    from django.apps import apps

    return apps.get_model("django_tasks_database.DBTaskResult")


def database() -> Any:
    """Return Django's connection to the database that holds the jobs."""
    from django.db import connections, router

    return connections[router.db_for_write(_model())]


class ModuleHandlers(module_handlers.ModuleHandlers):
    """Finds the tasks of a module or package."""

    def __init__(self, root: ModuleType, caveats: Sequence[str]) -> None:
        if not is_in_use():
            raise RegistryError(
                f"{root.__name__} is read as Django Tasks, but no project with django_tasks_db is "
                "set up. Use manage.py jobctl, or set DJANGO_SETTINGS_MODULE."
            )
        super().__init__(root, caveats, takes_guard=False, **project_settings())

    @staticmethod
    def handler(name: str, found: Any) -> Handler | CheckResult:
        if not _is_task(found):
            return NO_HANDLER
        supplied = int(getattr(found, "takes_context", False))
        return Handler(name, partial(Signature.of, found.func, supplied=supplied), is_bare=True)

    @staticmethod
    def is_marked(value: Any) -> bool:
        return _is_task(value)

    @staticmethod
    def defining(value: Any) -> str | None:
        return value.func.__module__ if _is_task(value) else None


def _is_task(value: object) -> bool:
    """Return whether the worker would take `value` as a task.

    On Django 6, only some releases take the tasks of django-tasks too.
    """
    models = sys.modules[_model().__module__]
    # By type alone: looking into a lazy proxy would set it up.
    return issubclass(type(value), getattr(models, "TASK_CLASSES", models.Task))
