"""Reads the Redis URL and the namespace from a Dramatiq broker."""

from typing import Any

from jobctl.model import AppStore
from jobctl.registry.connection_urls import NoStoreUrl, locate, redis_client_url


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

    return locate("dramatiq", url, namespace=getattr(broker, "namespace", None))
