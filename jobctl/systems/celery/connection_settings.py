"""Works out from a Celery app where its broker is, and which Django tables it uses."""

from functools import partial
from typing import Any

from kombu.transport.redis import SentinelTransport, Transport
from kombu.utils.url import url_to_parts

from jobctl.model import AppStore
from jobctl.registry.connection_urls import NoStoreUrl, locate, redis_url
from jobctl.registry.django_project import is_installed
from jobctl.systems.celery.django_tables import read_dropped, read_periodic_tasks


def app_store_of(app: Any) -> AppStore:
    """Return where the app keeps its jobs, schedules and results."""
    has_beat = is_installed("django_celery_beat")
    backend = str(app.backend_cls or app.conf.result_backend)
    has_results = is_installed("django_celery_results") and (
        backend.startswith("django-db") or backend.endswith("DatabaseBackend")
    )
    return locate(
        "celery",
        partial(_broker_url, app),
        namespace=(app.conf.broker_transport_options or {}).get("global_keyprefix") or "",
        label=str(app.main or ""),
        schedules=partial(read_periodic_tasks, app) if has_beat else None,
        dropped=read_dropped if has_results else None,
    )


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
