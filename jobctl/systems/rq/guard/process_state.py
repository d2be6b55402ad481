"""What the queues and workers of a process share: the gate, and a GuardStats for each Redis."""

import os
import pkgutil
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import rq

from jobctl.common.option_values import registry_specs
from jobctl.errors import RegistryError
from jobctl.guards.admission import RICH_TYPES, Gate
from jobctl.guards.redis_stats import GuardStats
from jobctl.registry.registry import Registry

_SETTING = "JOBCTL_REGISTRY"
KEY_PREFIX = rq.Queue.redis_queues_keys.removesuffix("queues")

_stats_by_address: dict[object, GuardStats] = {}


def configured_gate() -> Gate:
    return _gate_of(_setting())


def configured_registries() -> list[Registry]:
    return _registries_of(_setting())


def configured_modules() -> list[str]:
    """Return the modules that JOBCTL_REGISTRY names."""
    specs, _ = registry_specs(_setting())
    paths = (spec for spec in specs if re.fullmatch(r"[\w.]+", spec))
    return [each for each in paths if not (each.endswith(".json") or os.path.isfile(each))]


def _setting() -> str:
    return os.environ.get(_SETTING) or _django_setting()


def _django_setting() -> str:
    """Return Django's JOBCTL_REGISTRY setting, or "" outside a Django project."""
    loaded = sys.modules.get("django.conf")
    if "DJANGO_SETTINGS_MODULE" in os.environ or (loaded and loaded.settings.configured):
        # A service may have the variable without the project.
        with suppress(ImportError):
            from django.conf import settings

            named = getattr(settings, _SETTING, None) or ""
            return named if isinstance(named, str) else ",".join(named)
    return ""


@cache
def _gate_of(setting: str) -> Gate:
    return Gate(*_registries_of(setting), kept_types=RICH_TYPES)


def _registries_of(setting: str) -> list[Registry]:
    """Import the registries that the setting names. Its other entries are left out."""
    specs, _ = registry_specs(setting)
    found = (_load(spec) for spec in specs if re.fullmatch(r"[\w.]+:[\w.]+", spec))
    return [each for each in found if isinstance(each, Registry)]


def _load(spec: str) -> object:
    try:
        return pkgutil.resolve_name(spec)
    except (ImportError, AttributeError) as error:
        raise RegistryError(
            f"{_SETTING} names '{spec}', which cannot be imported here: {error}."
        ) from error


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
