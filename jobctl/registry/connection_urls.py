"""Builds the URL of a store from an application's own connection settings."""

import inspect
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from jobctl.common.redaction import remember
from jobctl.model import AppStore

_TLS_TEXTS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_password")
_ONE_SCHEMA = re.compile(r"search_path=(\w+)(?:,public)?(?:\s|$)")


class NoStoreUrl(Exception):
    """The settings name no store that jobctl can read. The message says why, and what to do."""


def locate(system: str, url: Callable[[], str], **rest: Any) -> AppStore:
    """Return the Home whose URL `url()` builds, or one that says why it has none.

    It never raises, since a user who gives --url needs none of the application's settings.
    """
    try:
        return AppStore(system, url(), **rest)
    except NoStoreUrl as error:
        obstacle = str(error)
    except Exception as error:
        # Its message can quote any part of a password.
        obstacle = (
            f"The application's connection settings for {system} cannot be read "
            f"({type(error).__name__}). Correct them, or give --url."
        )
    return AppStore(system, None, obstacle=obstacle, **rest)


def build_url(
    scheme: str, user: Any, password: Any, hosts: str, path: Any, options: Mapping[str, Any]
) -> str:
    """Return a URL with its parts escaped, and register its passwords for masking."""
    query = {key: _text(value) for key, value in options.items() if value not in (None, "")}
    for secret in (password, *(value for key, value in query.items() if "password" in key)):
        remember(_text(secret or ""))
    login = quote(_text(user or ""), safe="")
    if password:
        login += f":{quote(_text(password), safe='')}"
    url = f"{scheme}://{login}{'@' if login else ''}{hosts}/{quote(_text(path))}"
    return f"{url}?{urlencode(query, quote_via=quote, safe='/')}" if query else url


def host_and_port(host: str, port: Any) -> str:
    """Return `host:port`, with an IPv6 address in brackets."""
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def redis_url(
    settings: Mapping[str, Any],
    *,
    tls: bool,
    sentinels: Iterable[tuple[str, Any]] = (),
    master_name: str | None = None,
    sentinel_settings: Mapping[str, Any] | None = None,
) -> str:
    """Return the URL for `settings`, which are the arguments of a redis-py connection."""
    login = settings.get("username"), settings.get("password")
    database = settings.get("db") or 0
    if path := settings.get("path"):
        return build_url("unix", *login, "", str(path).lstrip("/"), {"db": database})
    options = _tls_options(settings) if tls else {}
    if hosts := ",".join(host_and_port(*each) for each in sentinels):
        options["master_name"] = master_name
        for key in ("username", "password"):
            options[f"sentinel_{key}"] = (sentinel_settings or {}).get(key)
        return build_url("sentinel", *login, hosts, database, options)
    hosts = host_and_port(settings.get("host") or "localhost", settings.get("port") or 6379)
    return build_url("rediss" if tls else "redis", *login, hosts, database, options)


def _tls_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return URL options as strict as the application's client, whose defaults vary by release."""
    from redis import SSLConnection

    defaults = inspect.signature(SSLConnection).parameters
    required, checks_name = (
        settings.get(key, defaults[key].default) for key in ("ssl_cert_reqs", "ssl_check_hostname")
    )
    if not isinstance(required, str):
        required = ssl.VerifyMode(required or 0).name
    return {
        **{key: settings.get(key) for key in (*_TLS_TEXTS, "ssl_ciphers")},
        "ssl_cert_reqs": required.lower().removeprefix("cert_"),
        "ssl_check_hostname": None if checks_name else "false",
    }


def redis_client_url(client: Any) -> str:
    """Return the URL of a redis-py client, without making it connect."""
    from redis import RedisCluster, SSLConnection
    from redis.sentinel import SentinelConnectionPool

    if isinstance(client, RedisCluster):
        cluster: Any = client
        client = cluster.get_redis_connection(cluster.get_default_node())
    pool = client.connection_pool
    tls = issubclass(pool.connection_class, SSLConnection)
    if not isinstance(pool, SentinelConnectionPool):
        return redis_url(pool.connection_kwargs, tls=tls)
    watchers = [each.connection_pool.connection_kwargs for each in pool.sentinel_manager.sentinels]
    return redis_url(
        pool.connection_kwargs,
        tls=tls,
        sentinels=[(each["host"], each["port"]) for each in watchers],
        master_name=pool.service_name,
        sentinel_settings=watchers[0],
    )


def django_arguments(database: Any) -> dict[str, Any]:
    """Return the arguments that one of Django's connections to Postgres gives its driver."""
    arguments: dict[str, Any] = database.get_connection_params()
    if role := database.settings_dict["OPTIONS"].get("assume_role"):
        arguments["options"] = f"{arguments.get('options', '')} -c role={role}".strip()
    return arguments


def libpq_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the libpq keywords among the arguments of a driver's connection or pool."""
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import Conninfo

    known = {option.keyword.decode() for option in Conninfo.get_defaults()}
    keywords = {"dbname": given.get("database"), **given, **(given.get("kwargs") or {})}
    # SQLAlchemy puts its driver's name in the scheme.
    text = re.sub(r"^(\w+)\+\w+://", r"\1://", given.get("conninfo") or given.get("dsn") or "")
    return conninfo_to_dict(text, **{k: v for k, v in keywords.items() if k in known and v})


def postgres_url(keywords: Mapping[str, Any]) -> str:
    """Return the URL for a set of libpq keywords."""
    settings = dict(keywords)
    login = settings.pop("user", None), settings.pop("password", None)
    # jobctl reads UTF-8, whatever the application does.
    settings.pop("client_encoding", None)
    # A socket's folder, or a list of hosts, stays among the options.
    is_plain = re.fullmatch(r"[\w.:-]+", settings.get("host", ""))
    hosts = host_and_port(settings.pop("host"), settings.pop("port", None)) if is_plain else ""
    return build_url("postgresql", *login, hosts, settings.pop("dbname", ""), settings)


def schema_in(keywords: Mapping[str, Any]) -> str | None:
    """Return the one schema that the keywords' `search_path` option names, if there is one."""
    schema = _ONE_SCHEMA.search(keywords.get("options", ""))
    return schema[1].lower() if schema else None
