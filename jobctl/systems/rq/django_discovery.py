"""The queues of a Django project that uses django-rq, and the functions that they can run."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from django.conf import settings

from jobctl.common.option_values import registry_specs
from jobctl.registry.connection_urls import locate, redis_client_url
from jobctl.registry.django_project import Installation
from jobctl.registry.module_handlers import DjangoHandlers
from jobctl.systems.rq.module_registry import ModuleHandlers
from jobctl.systems.rq.release_differences import encoding_of


def discover() -> list[Installation]:
    """Return an Installation for each queue in the RQ_QUEUES setting."""
    if not (queues := getattr(settings, "RQ_QUEUES", None)):
        return []
    from django_rq import get_connection
    from rq import Queue

    def url(queue: str) -> str:
        return redis_client_url(get_connection(queue))

    # As the guard reads it.
    guards = os.environ.get("JOBCTL_REGISTRY") or getattr(settings, "JOBCTL_REGISTRY", None) or ""
    specs, decoder = registry_specs(guards if isinstance(guards, str) else ",".join(guards))
    encodings = {name: _encoding(each) for name, each in queues.items()}
    registries = [
        DjangoHandlers(ModuleHandlers, native={"rq": encodings}),
        *filter(None, [*specs, decoder]),
    ]
    prefix = Queue.redis_queues_keys.removesuffix(":queues")
    locations = (locate("rq", partial(url, name), namespace=prefix, label=name) for name in queues)
    return [Installation(location, registries) for location in locations]


def _encoding(queue: Mapping[str, Any]) -> str | None:
    """Return the encoding of a queue's SERIALIZER, or None if it is custom or cannot be loaded."""
    with suppress(Exception):  # django-rq meets that only when the queue is used
        return encoding_of(queue.get("SERIALIZER"))
    return None
