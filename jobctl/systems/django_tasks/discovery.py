"""The database and the tasks of a Django project that uses django-tasks-db."""

import os
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from jobctl.registry import homes
from jobctl.registry.functions import Project
from jobctl.registry.project import Installation
from jobctl.systems.django_tasks.functions import Functions, database, is_in_use, project_settings


def discover() -> list[Installation]:
    if not (is_in_use() and (settings := project_settings())["settings"]["django-tasks"]):
        return []
    keywords: dict[str, Any] = {}

    def url() -> str:
        found = database()
        if found.vendor == "sqlite":
            return f"sqlite:///{quote(os.path.abspath(found.settings_dict['NAME']))}"
        if found.vendor != "postgresql":
            raise homes.NoUrl(
                f"Django's database '{found.alias}' is {found.display_name}, and jobctl reads "
                "Django Tasks only on Postgres and SQLite."
            )
        keywords.update(homes.libpq_keywords(homes.django_arguments(found)))
        return homes.postgres_url(keywords)

    home = replace(homes.locate("django-tasks", url), namespace=homes.schema_in(keywords))
    return [Installation(home, [Project(Functions, takes_guard=False, **settings)])]
