"""Keeps a worker's record, and marks the heartbeats of a process that is only a producer."""

import re
from contextlib import suppress
from typing import Any
from uuid import uuid4

from dramatiq.middleware import Middleware
from redis import RedisError

from jobctl.formats.workers import WORKERS_KEY
from jobctl.guards.board import RedisBoard
from jobctl.guards.ledger import Ledger
from jobctl.guards.presence import Presence, manifest_of
from jobctl.registry.app import App
from jobctl.registry.registry import Registry
from jobctl.systems.dramatiq.app import callbacks_of, handlers_of, schedules_of
from jobctl.systems.dramatiq.keys import DELAYED, PRODUCER, READY, RECALLED, Keys

_GENERATED = re.compile(r"[0-9a-f-]{36}").fullmatch

# The heartbeat is renamed, since the last one is what shows that the queue is here.
# KEYS: the heartbeats. ARGV: the worker's id, and the producer's.
_RETIRE = """
local beat = redis.call('ZSCORE', KEYS[1], ARGV[1])
redis.call('ZREM', KEYS[1], ARGV[1])
if beat then redis.call('ZADD', KEYS[1], beat, ARGV[2]) end
"""


class _Board(RedisBoard):
    def withdraw(self, worker_id: str) -> None:
        super().withdraw(worker_id)
        if not self._client.hexists(self._key, worker_id):
            self._client.delete(self._key.removesuffix(WORKERS_KEY) + RECALLED.decode() + worker_id)


class Attendance(Middleware):
    def __init__(self, broker: Any, ledger: Ledger, registry: Registry | None) -> None:
        self._broker, self._client, self._registry = broker, ledger.client, registry
        self._encode = broker.client.get_encoder().encode
        self._keys = Keys(self._encode(broker.namespace))
        self._board = _Board(ledger.client, f"{broker.namespace}:", self._holds_jobs)
        self._producer_id = f"{PRODUCER}{broker.broker_id}"
        self._own_id: str | None = None  # as a worker, unless the application chose one
        self._workers: list[Any] = []
        self._running: set[int] = set()  # each message's identity
        if _GENERATED(str(broker.broker_id)):
            broker.broker_id = self._producer_id

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        self._workers.append(worker)
        if len(self._workers) > 1:
            return
        if broker.broker_id == self._producer_id:
            broker.broker_id = self._own_id = str(uuid4())
        self._facts = {
            "poll": worker.worker_timeout,
            "callbacks": sorted({name for own in callbacks_of(broker).values() for name in own}),
            "periodic": sorted({each.wire_name for each in schedules_of(broker)}),
        }
        manifest = manifest_of(lambda: App(handlers_of(broker)), [self._registry])
        self._presence = Presence(
            self._board, broker.broker_id, self._queues, manifest, self._native, self._in_hand
        )
        self._presence.start()

    def before_process_message(self, broker: Any, message: Any) -> None:
        self._running.add(id(message))

    def before_ack(self, broker: Any, message: Any) -> None:
        self._running.discard(id(message))

    before_nack = before_ack

    def before_worker_shutdown(self, broker: Any, worker: Any) -> None:
        if self._workers == [worker]:
            self._presence.stopping()

    def after_worker_shutdown(self, broker: Any, worker: Any) -> None:
        if self._workers == [worker]:
            with suppress(RedisError):
                self._retire()
            self._presence.leave()
        self._workers = [each for each in self._workers if each is not worker]

    def _retire(self) -> None:
        own = self._broker.broker_id
        if own == self._own_id and not self._holds_jobs(own):
            self._client.eval(_RETIRE, 1, self._keys.heartbeats, own, self._producer_id)
            self._broker.broker_id = self._producer_id

    def _native(self) -> dict[str, Any]:
        """By its connection, a worker that is paused can be told from one that was killed."""
        try:
            client = self._client.client_info()
            return {**self._facts, "connection": [client["id"], client["addr"]]}
        except Exception:  # denied, or hidden by a proxy
            return self._facts

    def _in_hand(self) -> list[int]:
        fetched = [item for worker in self._workers for item in list(worker.work_queue.queue)]
        # Before Dramatiq 2, an item is a priority and a message.
        messages = (item[1] if type(item) is tuple else item.message for item in fetched)
        return [*map(id, messages), *self._running.copy()]

    def _queues(self) -> set[str]:
        queues = self._broker.get_declared_queues()
        return {q for each in self._workers for q in queues & (each.consumer_whitelist or queues)}

    def _holds_jobs(self, worker_id: str) -> bool:
        if worker_id != self._presence.worker_id:
            # Dramatiq removes a dead worker's heartbeat once it holds nothing.
            return self._client.zscore(self._keys.heartbeats, worker_id) is not None
        claims = [
            self._keys.claims(self._encode(worker_id), self._encode(queue), part)
            for queue in self._queues()
            for part in (READY, DELAYED)
        ]
        return bool(claims and self._client.exists(*claims))
