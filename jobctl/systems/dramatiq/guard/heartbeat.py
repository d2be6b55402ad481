"""Keeps a worker's record, and marks the heartbeats of a process that is only a producer."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from jobctl.formats.worker_records import WORKERS_KEY
from jobctl.guards import recording_failures
from jobctl.guards.heartbeat import Heartbeat, manifest_of
from jobctl.guards.redis_heartbeat import RedisHeartbeatStore
from jobctl.guards.redis_stats import GuardStats
from jobctl.registry.app_handlers import App
from jobctl.registry.registry import Registry
from jobctl.systems.dramatiq.app_registry import callbacks_of, handlers_of, schedules_of
from jobctl.systems.dramatiq.guard.middleware_base import GuardMiddleware
from jobctl.systems.dramatiq.keys import DELAYED, PRODUCER, READY, RECALLED, Keys

_GENERATED = re.compile(r"[0-9a-f-]{36}").fullmatch
_LAST_COUNT = 1.0  # seconds that an exit waits for its counts

# The heartbeat is renamed, since the last one is what shows that the queue is here.
# KEYS: the heartbeats. ARGV: the worker's id, and the producer's.
_RETIRE = """
local beat = redis.call('ZSCORE', KEYS[1], ARGV[1])
redis.call('ZREM', KEYS[1], ARGV[1])
if beat then redis.call('ZADD', KEYS[1], beat, ARGV[2]) end
"""


class _HeartbeatStore(RedisHeartbeatStore):
    """Also tidies up Dramatiq's side of a worker whose record is removed."""

    def __init__(
        self,
        client: Any,
        prefix: str,
        holds_jobs: Callable[[str], bool],
        retire: Callable[[str], None],
    ) -> None:
        super().__init__(client, prefix, holds_jobs)
        self._retire = retire

    def withdraw(self, worker_id: str) -> None:
        try:
            self._retire(worker_id)
        finally:
            super().withdraw(worker_id)
        if not self._client.hexists(self._key, worker_id):
            self._client.delete(self._key.removesuffix(WORKERS_KEY) + RECALLED.decode() + worker_id)


class WorkerHeartbeat(GuardMiddleware):
    """Gives the broker a worker's id and record while a worker runs, and else a producer's id."""

    def __init__(
        self, broker: Any, stats: GuardStats, registry: Registry | None, library: tuple[str, str]
    ) -> None:
        super().__init__()
        self._broker, self._client, self._registry = broker, stats.client, registry
        self._library, self._counters = library, stats.counters
        self._encode = broker.client.get_encoder().encode
        self._keys = Keys(self._encode(broker.namespace))
        self._store = _HeartbeatStore(
            stats.client, f"{broker.namespace}:", self._holds_jobs, self._retire
        )
        self._producer_id = f"{PRODUCER}{broker.broker_id}"
        self._own_id: str | None = None  # as a worker, unless the application chose one
        self._leaving_id: str | None = None
        self._retired_id: str | None = None
        self._heartbeat: Heartbeat | None = None
        self._workers: list[Any] = []
        self._running: set[int] = set()  # each message's identity
        if _GENERATED(str(broker.broker_id)):
            broker.broker_id = self._producer_id

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        self._workers.append(worker)
        if len(self._workers) > 1:
            return
        self._leaving_id = self._retired_id = None
        if broker.broker_id == self._producer_id:
            broker.broker_id = self._own_id = str(uuid4())
        self._facts = {
            "poll": worker.worker_timeout,
            "callbacks": sorted({name for own in callbacks_of(broker).values() for name in own}),
            "periodic": sorted({each.wire_name for each in schedules_of(broker)}),
        }
        manifest = manifest_of(lambda: App(handlers_of(broker)), [self._registry])
        self._heartbeat = Heartbeat(
            self._store,
            broker.broker_id,
            self._queues,
            manifest,
            self._native,
            self._in_memory,
            self._library,
        )
        self._heartbeat.start()

    def before_process_message(self, broker: Any, message: Any) -> None:
        self._running.add(id(message))

    def before_ack(self, broker: Any, message: Any) -> None:
        self._running.discard(id(message))

    before_nack = before_ack

    def before_worker_shutdown(self, broker: Any, worker: Any) -> None:
        if self._heartbeat and self._workers == [worker]:
            self._heartbeat.stopping()

    def after_worker_shutdown(self, broker: Any, worker: Any) -> None:
        if self._heartbeat and self._workers == [worker]:
            self._leaving_id = self._own_id
            self._flush_or_doubt()
            self._heartbeat.leave()
            if broker.broker_id == self._retired_id:
                broker.broker_id = self._producer_id
        self._workers = [each for each in self._workers if each is not worker]

    def _flush_or_doubt(self) -> None:
        """Write the last counts while the record can still tell if that fails or hangs."""
        writer = threading.Thread(target=self._counters.flush, name="jobctl", daemon=True)
        with suppress(RuntimeError):  # Python is exiting, and flushes by itself
            writer.start()
            writer.join(_LAST_COUNT)
        if writer.is_alive():
            # Under the counters' own key, so that a write which does succeed settles it.
            recording_failures.report(self._counters, "its counts of jobs", wait=False)

    def _retire(self, worker_id: str) -> None:
        """Turn the heartbeat of this worker, which is leaving, into a producer's.

        It runs in the record's thread, so a Redis that does not answer cannot hold up the exit.
        """
        if worker_id == self._leaving_id and not self._holds_jobs(worker_id):
            self._client.eval(_RETIRE, 1, self._keys.heartbeats, worker_id, self._producer_id)
            self._retired_id = worker_id

    def _native(self) -> dict[str, Any]:
        """Return the record's details. Its connection tells a paused worker from a killed one."""
        try:
            client = self._client.client_info()
            return {**self._facts, "connection": [client["id"], client["addr"]]}
        except Exception:  # denied, or hidden by a proxy
            return self._facts

    def _in_memory(self) -> list[int]:
        """Return the identity of each message that is running or waits for a thread."""
        fetched = [item for worker in self._workers for item in list(worker.work_queue.queue)]
        # Before Dramatiq 2, an item is a priority and a message.
        messages = (item[1] if type(item) is tuple else item.message for item in fetched)
        return [*map(id, messages), *self._running.copy()]

    def _queues(self) -> set[str]:
        queues = self._broker.get_declared_queues()
        return {q for each in self._workers for q in queues & (each.consumer_whitelist or queues)}

    def _holds_jobs(self, worker_id: str) -> bool:
        """Return whether that worker may still have claims."""
        if not self._heartbeat or worker_id != self._heartbeat.worker_id:
            # Dramatiq removes a dead worker's heartbeat once it holds nothing.
            return self._client.zscore(self._keys.heartbeats, worker_id) is not None
        claims = [
            self._keys.claims(self._encode(worker_id), self._encode(queue), part)
            for queue in self._queues()
            for part in (READY, DELAYED)
        ]
        return bool(claims and self._client.exists(*claims))
