"""Celery, on a Redis broker. Its namespace is `global_keyprefix`, which is usually empty."""

from os import fsdecode

from jobctl.stores.backends.redis import RedisServer
from jobctl.stores.base import Options, Store
from jobctl.stores.celery.layout import Layout, Settings, prefixes
from jobctl.stores.celery.store import CeleryStore


def detect(server: RedisServer, namespace: str | None, options: Options) -> list[str]:
    settings = Settings.read(options.table)
    found = sorted(map(fsdecode, prefixes(server)))
    wanted = settings.global_keyprefix if namespace is None else namespace
    if wanted is not None:
        # People also type the prefix without the colon that ends it.
        found = [each for each in (wanted, f"{wanted}:") if each in found][:1]
    return [each for each in found if Layout(server, each, settings).holds_celery()]


def attach(server: RedisServer, namespace: str, options: Options) -> Store:
    layout = Layout(server, namespace, Settings.read(options.table))
    return CeleryStore(layout, namespace, asks_workers=options.ask_workers)
