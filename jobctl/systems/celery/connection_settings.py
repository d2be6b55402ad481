"""Works out from a Celery app where its broker, its results and its schedules are."""

import inspect
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from celery.app.backends import by_url
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from kombu.transport.redis import SentinelTransport, Transport
from kombu.utils.url import url_to_parts
from redis import SSLConnection
from redis.connection import parse_url

from jobctl.backends.django_history import with_history
from jobctl.model import AppStore
from jobctl.registry.connection_urls import NoStoreUrl, locate, redis_url
from jobctl.registry.django_project import is_installed
from jobctl.systems.celery.beat_schedulers import unreadable_scheduler
from jobctl.systems.celery.django_results import is_readable, read_dropped, results_table
from jobctl.systems.celery.django_schedules import read_periodic_tasks
from jobctl.systems.celery.keys import AppConfig
from jobctl.systems.celery.result_format import TaskFunctions
from jobctl.systems.celery.serializers import Serializers

_TRANSPORT = (
    "global_keyprefix",
    "priority_steps",
    "sep",
    "unacked_key",
    "unacked_index_key",
    "visibility_timeout",
)


def app_store_of(app: Any) -> AppStore:
    """Return where the app keeps its jobs, schedules and results."""
    app_store = locate(
        "celery",
        partial(_broker_url, app),
        namespace=(app.conf.broker_transport_options or {}).get("global_keyprefix") or "",
        label=str(app.main or ""),
        schedules=partial(read_periodic_tasks, app) if is_installed("django_celery_beat") else None,
    )
    model = _results_model(app)
    if not (model and is_readable(model)):
        return app_store
    dropped = partial(read_dropped, model._meta.label, partial(_load_task_functions, app))
    return with_history(replace(app_store, dropped=dropped), results_table(model))


def settings_of(app: Any) -> tuple[dict[str, Any], AppConfig]:
    """Return the `[celery]` settings that the app implies, and what only the app can tell."""
    transport = app.conf.broker_transport_options or {}
    options = {key: transport[key] for key in _TRANSPORT if key in transport}
    if "priority_steps" in options:
        options["priority_steps"] = list(options["priority_steps"])
    config = AppConfig(Serializers(app.conf), unreadable_scheduler(app), task_functions(app))
    # The message of either error can quote a password.
    try:
        if backend := redis_backend(app):
            options["result_backend"] = backend[0]
            config = config._replace(result_prefix=backend[1])
        else:
            model = unreadable_results_model(app)
            config = config._replace(has_other_backend=has_backend(app), unreadable_model=model)
    except Exception:
        config = config._replace(has_unfollowed_backend=True)
    try:
        if url := redbeat_url(app):
            options["redbeat_redis_url"] = url
    except Exception:
        config = config._replace(has_unfollowed_redbeat=True)
    return options, config


def task_functions(app: Any) -> TaskFunctions:
    """Return the names of the app's tasks, by the name that Python gives each one's function."""
    names = defaultdict(list)
    for name, task in app.tasks.items():
        function = inspect.unwrap(getattr(task, "_orig_run", task.run))
        if not name.startswith("celery.") and hasattr(function, "__code__"):
            names[function.__code__.co_qualname].append(name)
    return {function: own[0] if len(own) == 1 else None for function, own in names.items()}


def _load_task_functions(app: Any) -> TaskFunctions:
    app.loader.import_default_modules()
    return task_functions(app)


def _backend_class(app: Any) -> Any:
    """Return the class of the app's result backend, or `object` if it cannot be imported."""
    try:
        backend = by_url(app.backend_cls or app.conf.result_backend, app.loader)[0]
    except Exception:
        return object
    return backend if isinstance(backend, type) else object


def has_backend(app: Any) -> bool:
    """Return whether the app keeps results anywhere."""
    return not issubclass(_backend_class(app), DisabledBackend)


def _results_model(app: Any) -> Any:
    """Return the Django model that the app's result backend writes to, or None."""
    model = getattr(_backend_class(app), "TaskModel", None)
    return model if hasattr(model, "_meta") else None


def unreadable_results_model(app: Any) -> str | None:
    """Return the label of the app's model of results, if it lacks a column that jobctl reads."""
    model = _results_model(app)
    return model._meta.label if model and not is_readable(model) else None


def redis_backend(app: Any) -> tuple[str, bytes] | None:
    """Return the URL of the app's results and their key prefix, or None unless they are on Redis.

    It raises whatever the app's settings make Celery raise.
    """
    if not issubclass(_backend_class(app), RedisBackend):
        return None
    backend = app.backend  # which does not connect until it is used
    settings, options = backend.connparams, app.conf.result_backend_transport_options or {}
    url = redis_url(
        settings,
        tls=_uses_tls(settings),
        sentinels=[(each["host"], each["port"]) for each in settings.get("hosts", ())],
        master_name=options.get("master_name"),
        sentinel_settings=options.get("sentinel_kwargs"),
    )
    return url, backend.task_keyprefix.removesuffix(b"celery-task-meta-")


def redbeat_url(app: Any) -> str | None:
    """Return the URL of RedBeat's Redis, or None if it is the broker. Raises if it is malformed."""

    def setting(name: str) -> Any:
        return app.conf.first(name, name.upper())

    if not (url := setting("redbeat_redis_url")):
        return None
    own_options = setting("redbeat_redis_options")
    options = own_options or app.conf.broker_transport_options or {}
    tls = setting("redbeat_redis_use_ssl") or app.conf.broker_use_ssl
    tls = tls if isinstance(tls, dict) else {}
    if url.startswith("redis-sentinel"):
        return redis_url(
            {**options, **tls},
            tls=bool(tls),
            sentinels=[options["sentinels"][0], *options["sentinels"][1:]],
            master_name=options.get("service_name", "master"),
            sentinel_settings=options.get("sentinel_kwargs"),
        )
    if url.startswith("redis-cluster"):
        return redis_url({**options, **options["startup_nodes"][0]}, tls=bool(options.get("ssl")))
    settings = {**tls, **(own_options or {}), **parse_url(url)}  # type: ignore[no-untyped-call]
    return redis_url(settings, tls=_uses_tls(settings))


def _uses_tls(settings: dict[str, Any]) -> bool:
    return issubclass(settings.get("connection_class", object), SSLConnection)


def _broker_url(app: Any) -> str:
    """Return the URL of the app's one broker, or raise NoStoreUrl."""
    if not (app.conf.broker_read_url or app.conf.broker_transport):
        raise NoStoreUrl(
            "The Celery app sets no broker_url. Set it as for a worker, or give --url."
        )
    # Celery has now merged every spelling of each setting. Neither connects until it is used.
    read, write = _url_of(app.connection_for_read()), _url_of(app.connection_for_write())
    if read != write:
        raise NoStoreUrl(
            "The Celery app reads one broker and writes another. Choose one with --url."
        )
    return read


def _url_of(broker: Any) -> str:
    """Return jobctl's URL for a Kombu connection, or raise NoStoreUrl."""
    transport = broker.get_transport_cls()
    if not issubclass(transport, Transport):
        raise NoStoreUrl(
            f"The Celery app's broker is {transport.driver_type}, and jobctl reads Celery only "
            "on Redis. If its workers use Redis, set broker_url as they do, or give --url."
        )
    tls = broker.ssl if isinstance(broker.ssl, dict) else {}
    settings = {
        "host": broker.hostname or "127.0.0.1",
        "port": broker.port,
        "db": str(broker.virtual_host or "").strip("/"),
        "username": broker.userid,
        "password": broker.password,
        **tls,
    }
    if "://" in settings["host"]:
        socket = url_to_parts(broker.hostname)
        settings |= {"path": socket.path, "username": socket.username, "password": socket.password}
        settings["db"] = socket.query.get("virtual_host", settings["db"]).strip("/")
    if not issubclass(transport, SentinelTransport):
        if len(set(broker.alt)) > 1:
            raise NoStoreUrl(
                "The Celery app fails over between several brokers. Choose one with --url."
            )
        return redis_url(settings, tls=bool(tls))
    places = [(each.hostname, each.port) for each in map(url_to_parts, broker.alt)]
    return redis_url(
        settings,
        tls=bool(tls),
        sentinels=places or [(settings["host"], broker.port)],
        master_name=broker.transport_options.get("master_name"),
        sentinel_settings=broker.transport_options.get("sentinel_kwargs"),
    )
