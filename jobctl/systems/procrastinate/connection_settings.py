"""The database of a Procrastinate app, from its connector's settings."""

import os
from dataclasses import replace
from typing import Any

from jobctl.model import AppStore
from jobctl.registry.connection_urls import (
    NoStoreUrl,
    django_arguments,
    libpq_keywords,
    locate,
    postgres_url,
    schema_in,
)

_NAMING = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "dbname": "PGDATABASE",
    "service": "PGSERVICE",
}


def locate_store(app: Any) -> AppStore:
    """Return the database and schema in which the app keeps its jobs."""
    settings: dict[str, Any] = {}

    def url() -> str:
        settings.update(libpq_settings(app.connector))
        # With none of these, the application may hand over a pool later, and libpq would guess.
        if not any(key in settings or os.environ.get(name) for key, name in _NAMING.items()):
            raise NoStoreUrl(
                "The Procrastinate app's connector names no database. Set PGHOST and PGDATABASE "
                "as for a worker, or give --url."
            )
        return postgres_url(settings)

    return replace(locate("procrastinate", url), namespace=schema_in(settings))


def libpq_settings(connector: Any) -> dict[str, Any]:
    """Return a connector's connection settings as libpq keywords."""
    return libpq_keywords(_arguments(connector))


def _arguments(connector: Any) -> dict[str, Any]:
    """Return what a connector was given, from private attributes: it has no public way."""
    if alias := getattr(connector, "alias", None):
        return _django_arguments(alias)
    if engine := getattr(connector, "_engine", None):
        return {"dsn": engine.url.render_as_string(hide_password=False)}
    if dsn := getattr(connector, "_engine_dsn", None):
        return {"dsn": dsn, **connector._engine_kwargs.get("connect_args", {})}
    pool: Any = getattr(connector, "_async_pool", None) or getattr(connector, "_pool", None)
    if hasattr(pool, "conninfo"):
        return {"conninfo": pool.conninfo, "kwargs": pool.kwargs}
    if hasattr(connector, "_pool_args"):
        return dict(connector._pool_args)
    raise NoStoreUrl(
        f"The Procrastinate app's connector, {type(connector).__name__}, names no database. "
        "Give --url."
    )


def _django_arguments(alias: str) -> dict[str, Any]:
    """Return the connection arguments of one of Django's databases, which must be Postgres."""
    from django.db import connections

    database = connections[alias]
    if database.vendor != "postgresql":
        raise NoStoreUrl(
            f"Django's database '{alias}' is {database.display_name}, but Procrastinate keeps its "
            "jobs in Postgres. Use the settings that its workers use, or give --url."
        )
    return django_arguments(database)
