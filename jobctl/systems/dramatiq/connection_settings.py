"""Reads the Redis URL and the namespace from a Dramatiq broker."""

from importlib import import_module
from typing import Any

from jobctl.backends.django_history import with_history
from jobctl.model import AppStore
from jobctl.registry.connection_urls import NoStoreUrl, locate, redis_client_url
from jobctl.registry.django_project import is_installed
from jobctl.systems.dramatiq.recent import ADMIN_TABLE


def app_store_of(broker: Any) -> AppStore:
    """Return the store in which the broker keeps its messages."""
    from dramatiq.brokers.redis import RedisBroker

    def url() -> str:
        if not isinstance(broker, RedisBroker):
            raise NoStoreUrl(
                f"The Dramatiq broker is a {type(broker).__name__}, and jobctl reads Dramatiq only "
                "on Redis. If its workers use Redis, set the broker as they do, or give --url."
            )
        return redis_client_url(broker.client)

    app_store = locate("dramatiq", url, namespace=getattr(broker, "namespace", None))
    classes = {kind.__name__ for each in broker.middleware for kind in type(each).__mro__}
    if not (is_installed("django_dramatiq") and "AdminMiddleware" in classes):
        return app_store
    models = import_module("django_dramatiq.models")
    # jobctl reads a model through `objects`, which this one lacks.
    models.Task.objects = models.Task.tasks.db_manager(models.DATABASE_LABEL)
    return with_history(app_store, ADMIN_TABLE)
