"""Finds a namespace's queues and claims from the names of its keys."""

from collections.abc import Callable
from datetime import timedelta

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.systems.dramatiq.keys import CLAIMS, DEAD, DELAYED, HEARTBEATS, MESSAGES, Keys


class Namespace:
    """One Dramatiq namespace on a server: its keys, settings, queues and claims."""

    def __init__(
        self,
        server: RedisServer,
        name: str,
        dead_message_ttl: timedelta,
        heartbeat_timeout: timedelta,
    ) -> None:
        self.server, self.keys = server, Keys(name)
        self.dead_message_ttl, self.heartbeat_timeout = dead_message_ttl, heartbeat_timeout
        self.guard_records = RedisGuardRecords(server, self.keys.prefix)
        # A queue stays known once seen, since its keys vanish whenever they are empty.
        self.queues = {b"default"}
        self._claim_sets: list[bytes] = []

    def scan_keys(self) -> None:
        """Update the known queues and sets of claims from the keys that exist now."""
        prefix, found, inner = self.keys.prefix, [], []
        self._claim_sets = []
        for key in self.server.keyspace.starting(prefix):
            name = key[len(prefix) :]
            if name.startswith(CLAIMS):
                self._claim_sets.append(key)
                found.append(self._split_claims_key(key)[1])
            elif name.endswith(b":" + HEARTBEATS):
                inner.append(name.removesuffix(HEARTBEATS))
            elif name.endswith((MESSAGES, DEAD, DELAYED)):
                found.append(name.removesuffix(MESSAGES))
        # `shop:eu` is a namespace of its own, and no part of `shop`.
        own = (name for name in found if not name.startswith(tuple(inner)))
        self.queues.update(name[:-3] if name.endswith((DEAD, DELAYED)) else name for name in own)

    def unknown_keys(self) -> list[bytes]:
        """Return the namespace's keys that are neither Dramatiq's nor a guard's."""
        self.scan_keys()
        prefix = self.keys.prefix
        names = [key[len(prefix) :] for key in self.server.keyspace.starting(prefix)]
        inner = [
            name.removesuffix(HEARTBEATS) for name in names if name.endswith(b":" + HEARTBEATS)
        ]
        starts, ends = (CLAIMS, b"jobctl:", *inner), (MESSAGES, DEAD, DELAYED, HEARTBEATS)
        return [
            prefix + name
            for name in names
            if not (name in self.queues or name.startswith(starts) or name.endswith(ends))
        ]

    def _split_claims_key(self, key: bytes) -> tuple[bytes, bytes]:
        """Return the worker's id, and the queue or delay queue, that a set of claims is for."""
        worker, _, consumed = key[len(self.keys.prefix + CLAIMS) :].partition(b".")
        return worker, consumed

    def active_within(self, span: timedelta) -> set[bytes]:
        """Return the ids of workers and producers that have called Redis within the span."""
        since = (self.server.now() - span).timestamp() * 1000
        return set(self.server.call("ZRANGEBYSCORE", self.keys.heartbeats, since, "+inf") or ())

    def claim_holders(self) -> list[tuple[str, bytes]]:
        """Return each worker that holds a message, with the queue or delay queue it is from."""
        self.scan_keys()
        return [
            (text(worker), queue) for worker, queue in map(self._split_claims_key, self._claim_sets)
        ]

    def claims(self, part: bytes, is_wanted: Callable[[str], bool]) -> dict[bytes, str]:
        """Return the holder of each Redis id, among the wanted workers that `scan_keys` found."""
        sets = {
            key: worker
            for key in self._claim_sets
            if key.endswith(DELAYED) == (part == DELAYED)
            and is_wanted(worker := text(self._split_claims_key(key)[0]))
        }
        return {
            redis_id: sets[key]
            for pages in paging.sets(self.server, sets)
            for key, redis_ids in pages.items()
            for redis_id in redis_ids
        }
