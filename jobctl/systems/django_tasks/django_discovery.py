"""The database and the tasks of a Django project that uses django-tasks-db."""

import os
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from jobctl.registry import connection_urls
from jobctl.registry.django_project import Installation
from jobctl.registry.module_handlers import DjangoHandlers
from jobctl.systems.django_tasks.module_registry import (
    ModuleHandlers,
    database,
    is_in_use,
    project_settings,
)


def discover() -> list[Installation]:
    """Return the project's queue, if it has a database backend for Django Tasks."""
    if not (is_in_use() and (settings := project_settings())["settings"]["django-tasks"]):
        return []
    keywords: dict[str, Any] = {}

    def url() -> str:
        found = database()
        if found.vendor == "sqlite":
            return f"sqlite:///{quote(os.path.abspath(found.settings_dict['NAME']))}"
        if found.vendor != "postgresql":
            raise connection_urls.NoStoreUrl(
                f"Django's database '{found.alias}' is {found.display_name}, and jobctl reads "
                "Django Tasks only on Postgres and SQLite."
            )
        keywords.update(connection_urls.libpq_keywords(connection_urls.django_arguments(found)))
        return connection_urls.postgres_url(keywords)

    app_store = replace(
        connection_urls.locate("django-tasks", url), namespace=connection_urls.schema_in(keywords)
    )
    return [
        Installation(app_store, [DjangoHandlers(ModuleHandlers, takes_guard=False, **settings)])
    ]
