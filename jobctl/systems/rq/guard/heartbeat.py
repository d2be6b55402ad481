"""What a guarded worker publishes of itself: its record, and a manifest of what it can import."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from rq.utils import utcformat

from jobctl.formats.worker_records import WORKERS_KEY, read_worker
from jobctl.guards.heartbeat import Heartbeat
from jobctl.guards.manifest_builder import PendingManifest, manifest_of
from jobctl.guards.redis_heartbeat import RedisHeartbeatStore
from jobctl.registry.app_handlers import App
from jobctl.registry.registry import Registry
from jobctl.systems.rq.guard.private_names import SUPPORT
from jobctl.systems.rq.guard.process_state import (
    KEY_PREFIX,
    configured_modules,
    configured_registries,
    stats_for,
)
from jobctl.systems.rq.keys import leased_id
from jobctl.systems.rq.method_names import split_method_name
from jobctl.systems.rq.module_registry import ModuleHandlers
from jobctl.systems.rq.release_differences import encoding_of


def heartbeat_of(
    worker: Any, manifest: PendingManifest | None, running_ids: Callable[[], set[str]] = set
) -> Heartbeat:
    """Return the Heartbeat that publishes this worker's record.

    Call it once RQ has registered the worker, whose time of birth links the two records.
    """
    client = stats_for(worker.connection).client
    birth = worker.birth_date and utcformat(worker.birth_date)
    native = {"birth": birth, "serializer": encoding_of(worker.serializer)}
    records = RedisHeartbeatStore(client, KEY_PREFIX, lambda name: _holds_jobs(client, name))
    return Heartbeat(
        records,
        worker.name,
        worker.queue_names,
        manifest,
        lambda: native,
        running_ids,
        SUPPORT.library,
    )


def publish_horse_doubt(worker: Any) -> None:
    """Leave a record of what a work horse failed to record, where it cannot tell its worker."""
    records = RedisHeartbeatStore(worker.connection, KEY_PREFIX)
    Heartbeat(records, f"{worker.name}-horse", worker.queue_names, None).leave_doubt()


def _holds_jobs(client: Any, name: str) -> bool:
    """Return whether the worker of this name still has a started job."""
    record = (client.hget(KEY_PREFIX + WORKERS_KEY, name) or b"").partition(b" ")[2]
    pipeline = client.pipeline(transaction=False)
    for queue in read_worker(name, record, None, datetime.now(UTC)).queues or ():
        pipeline.zrange(f"{KEY_PREFIX}wip:{queue}", 0, -1)
    for lease in (each for leases in pipeline.execute() for each in leases):
        pipeline.hmget(f"{KEY_PREFIX}job:".encode() + leased_id(lease), "status", "worker_name")
    return [b"started", name.encode()] in pipeline.execute()


def start_manifest() -> PendingManifest | None:
    """Have a child process import the handlers and describe them, if any are named."""
    modules, registries = configured_modules(), configured_registries()
    if not (modules or registries):
        return None
    return manifest_of(lambda: _app(modules, registries), registries)


def _app(named: Sequence[str], registries: Sequence[Registry]) -> App | None:
    """Import the handlers that the modules and registries name, and return them as an App.

    A package is searched only if it is named. Any other name stays `unchecked`.
    """
    roots = {name: import_module(name) for name in named}
    for contract in (each for registry in registries for each in registry.contracts()):
        for name in (contract.name, *contract.aliases):
            method = split_method_name(name)
            module = method.module if method else name.rpartition(".")[0]
            with suppress(Exception):
                if not hasattr(import_module(module), "__path__"):
                    roots[module] = sys.modules[module]
    names = [contract.name for registry in registries for contract in registry.contracts()]
    handlers = [
        each for root in roots.values() for each in ModuleHandlers(root, ()).importable(names)
    ]
    return App(handlers, modules=list(roots)) if roots else None
