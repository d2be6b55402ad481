"""Headgate. Its namespace is the schema on Postgres, and the key prefix on Redis."""

from importlib import import_module
from typing import Any, cast

from jobctl.stores.base import Options, Store
from jobctl.values import known_keys


def detect(backend: Any, namespace: str | None, options: Options) -> list[str]:
    return cast(list[str], _adapter(backend).detect(backend, namespace))


def attach(backend: Any, namespace: str, options: Options) -> Store:
    known_keys(options.table, (), "[headgate]")
    return cast(Store, _adapter(backend).HeadgateStore(backend, namespace))


def _adapter(backend: Any) -> Any:
    # Neither loads the other's driver.
    return import_module(f"{__name__}.{'postgres' if hasattr(backend, 'is_postgres') else 'redis'}")
