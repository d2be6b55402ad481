"""What the queues and workers of a process share: the gate, and a GuardStats for each Redis."""

import os
import re
from functools import cache
from typing import Any

import rq

from jobctl.common.option_values import registry_specs
from jobctl.guards.admission import RICH_TYPES, Gate
from jobctl.guards.configured_registry import registries_in, registry_setting
from jobctl.guards.redis_stats import GuardStats
from jobctl.registry.registry import Registry

KEY_PREFIX = rq.Queue.redis_queues_keys.removesuffix("queues")

_stats_by_address: dict[object, GuardStats] = {}


def configured_gate() -> Gate:
    return _gate_of(registry_setting())


def configured_registries() -> list[Registry]:
    return registries_in(registry_setting())


def configured_modules() -> list[str]:
    """Return the modules that JOBCTL_REGISTRY names."""
    specs, _ = registry_specs(registry_setting())
    paths = (spec for spec in specs if re.fullmatch(r"[\w.]+", spec))
    return [each for each in paths if not (each.endswith(".json") or os.path.isfile(each))]


@cache
def _gate_of(setting: str) -> Gate:
    return Gate(*registries_in(setting), kept_types=RICH_TYPES)


def stats_for(connection: Any) -> GuardStats:
    """Return the one GuardStats of the Redis that this client talks to.

    It is kept by address, since django-rq and others make a new client for each enqueue.
    """
    address = _address(connection)
    return _stats_by_address.get(address) or _stats_by_address.setdefault(
        address, GuardStats(connection, KEY_PREFIX)
    )


def _address(connection: Any) -> tuple[object, ...]:
    """Return what identifies a client's server and database."""
    pool = connection.connection_pool
    where = tuple(map(pool.connection_kwargs.get, ("host", "port", "path", "db", "password")))
    if manager := getattr(pool, "sentinel_manager", None):
        # Sentinel reorders its list.
        return *where, pool.service_name, frozenset(map(_address, manager.sentinels))
    return where
