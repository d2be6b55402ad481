"""The database of a Procrastinate app, from its connector's settings."""

import os
import re
from dataclasses import replace
from typing import Any

from jobctl.model import Home
from jobctl.registry.homes import NoUrl, build_url, host_and_port, locate

_NAMING = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "dbname": "PGDATABASE",
    "service": "PGSERVICE",
}
_ONE_SCHEMA = re.compile(r"search_path=(\w+)(?:,public)?(?:\s|$)")


def home_of(app: Any) -> Home:
    settings: dict[str, Any] = {}

    def url() -> str:
        settings.update(libpq_settings(app.connector))
        # With none of these, the application may hand over a pool later, and libpq would guess.
        if not any(key in settings or os.environ.get(name) for key, name in _NAMING.items()):
            raise NoUrl(
                "The Procrastinate app's connector names no database. Set PGHOST and PGDATABASE "
                "as for a worker, or give --url."
            )
        return _url(dict(settings))

    home = locate("procrastinate", url)
    schema = _ONE_SCHEMA.search(settings.get("options", ""))
    return replace(home, namespace=schema[1].lower()) if schema else home


def libpq_settings(connector: Any) -> dict[str, Any]:
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import Conninfo

    given = _arguments(connector)
    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    keywords = {"dbname": given.get("database"), **given, **(given.get("kwargs") or {})}
    # SQLAlchemy puts its driver's name in the scheme.
    text = re.sub(r"^(\w+)\+\w+://", r"\1://", given.get("conninfo") or given.get("dsn") or "")
    return conninfo_to_dict(text, **{k: v for k, v in keywords.items() if k in known and v})


def _arguments(connector: Any) -> dict[str, Any]:
    """A connector has no public way to tell what it was given."""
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
    raise NoUrl(
        f"The Procrastinate app's connector, {type(connector).__name__}, names no database. "
        "Give --url."
    )


def _django_arguments(alias: str) -> dict[str, Any]:
    from django.db import connections

    database = connections[alias]
    if database.vendor != "postgresql":
        raise NoUrl(
            f"Django's database '{alias}' is {database.display_name}, but Procrastinate keeps its "
            "jobs in Postgres. Use the settings that its workers use, or give --url."
        )
    arguments: dict[str, Any] = database.get_connection_params()
    if role := database.settings_dict["OPTIONS"].get("assume_role"):
        arguments["options"] = f"{arguments.get('options', '')} -c role={role}".strip()
    return arguments


def _url(settings: dict[str, Any]) -> str:
    login = settings.pop("user", None), settings.pop("password", None)
    # jobctl reads UTF-8, whatever the application does.
    settings.pop("client_encoding", None)
    # A socket's folder, or a list of hosts, stays among the options.
    is_plain = re.fullmatch(r"[\w.:-]+", settings.get("host", ""))
    hosts = host_and_port(settings.pop("host"), settings.pop("port", None)) if is_plain else ""
    return build_url("postgresql", *login, hosts, settings.pop("dbname", ""), settings)
