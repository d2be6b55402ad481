"""What a guarded worker publishes of itself: its record, and a manifest of what it can import."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from rq.utils import utcformat

from jobctl.formats.workers import WORKERS_KEY, read_worker
from jobctl.guards.board import RedisBoard
from jobctl.guards.gate import log
from jobctl.guards.presence import Presence, manifest_of
from jobctl.registry.app import App
from jobctl.registry.registry import Registry
from jobctl.systems.rq.functions import Functions
from jobctl.systems.rq.guard.process import (
    KEY_PREFIX,
    configured_modules,
    configured_registries,
    ledger_for,
)
from jobctl.systems.rq.keys import leased_id
from jobctl.systems.rq.releases import encoding_of

_PATIENCE = 30.0  # seconds that a worker's start waits for its manifest


def presence_of(
    worker: Any, manifest: str | None, in_hand: Callable[[], set[str]] = set
) -> Presence:
    """Call once RQ has registered the worker, whose time of birth ties the two records."""
    client = ledger_for(worker.connection).client
    birth = worker.birth_date and utcformat(worker.birth_date)
    native = {"birth": birth, "serializer": encoding_of(worker.serializer)}
    board = RedisBoard(client, KEY_PREFIX, lambda name: _holds_jobs(client, name))
    return Presence(board, worker.name, worker.queue_names, manifest, lambda: native, in_hand)


def _holds_jobs(client: Any, name: str) -> bool:
    record = (client.hget(KEY_PREFIX + WORKERS_KEY, name) or b"").partition(b" ")[2]
    pipeline = client.pipeline(transaction=False)
    for queue in read_worker(name, record, None, datetime.now(UTC)).queues or ():
        pipeline.zrange(f"{KEY_PREFIX}wip:{queue}", 0, -1)
    for lease in (each for leases in pipeline.execute() for each in leases):
        pipeline.hmget(f"{KEY_PREFIX}job:".encode() + leased_id(lease), "status", "worker_name")
    return [b"started", name.encode()] in pipeline.execute()


def read_manifest() -> str | None:
    """A child process imports the handlers, as a work horse does, so the worker stays as it is."""
    modules, registries = configured_modules(), configured_registries()
    if not ((modules or registries) and hasattr(os, "fork")):
        return None
    try:
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as pipe:
            try:
                if not (child := os.fork()):
                    _write_manifest(writer, modules, registries)
            finally:
                os.close(writer)
            return _collect(pipe, child)
    except OSError as error:
        log.info("This worker publishes no manifest: %s.", type(error).__name__)
        return None


def _write_manifest(pipe: int, modules: Sequence[str], registries: Sequence[Registry]) -> None:
    try:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):
            os.dup2(nowhere, stream)
        text = manifest_of(lambda: _app(modules, registries), registries)
        with open(pipe, "wb") as out:
            out.write((text or "").encode() + b"\0")
    finally:
        os._exit(0)


def _collect(pipe: Any, child: int) -> str | None:
    """Up to the end mark, since a process that an import has started may hold the pipe open."""
    received, deadline = bytearray(), time.monotonic() + _PATIENCE
    try:
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
            received += (chunk := pipe.read(1 << 16))
            if not chunk or received.endswith(b"\0"):
                break
    finally:
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if len(received) > 1 and received.endswith(b"\0"):
        return received[:-1].decode()
    log.info("This worker publishes no manifest. `jobctl manifest write` can show why.")
    return None


def _app(named: Sequence[str], registries: Sequence[Registry]) -> App | None:
    """A package is searched only if it is named. Any other name stays `unchecked`."""
    roots = {name: import_module(name) for name in named}
    for contract in (each for registry in registries for each in registry.contracts()):
        for name in (contract.name, *contract.aliases):
            home = name.rpartition(".")[0]
            with suppress(Exception):
                if not hasattr(import_module(home), "__path__"):
                    roots[home] = sys.modules[home]
    names = [contract.name for registry in registries for contract in registry.contracts()]
    handlers = [each for root in roots.values() for each in Functions(root, ()).importable(names)]
    return App(handlers, modules=list(roots)) if roots else None
