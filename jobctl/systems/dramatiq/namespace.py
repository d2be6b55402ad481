"""The queues and the claims that a namespace's keys give away."""

from collections.abc import Callable
from datetime import timedelta

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.backends.redis.guard_records import RedisGuardRecords
from jobctl.systems.dramatiq.keys import CLAIMS, DEAD, DELAYED, HEARTBEATS, MESSAGES, Keys


class Namespace:
    def __init__(
        self,
        server: RedisServer,
        name: str,
        dead_message_ttl: timedelta,
        heartbeat_timeout: timedelta,
    ) -> None:
        self.server, self.keys = server, Keys(name)
        self.dead_message_ttl, self.heartbeat_timeout = dead_message_ttl, heartbeat_timeout
        self.ledger = RedisGuardRecords(server, self.keys.prefix)
        # A queue stays known once seen, since its keys vanish whenever they are empty.
        self.queues = {b"default"}
        self._claim_sets: list[bytes] = []

    def survey(self) -> None:
        prefix, found, inner = self.keys.prefix, [], []
        self._claim_sets = []
        for key in self.server.keyspace.starting(prefix):
            name = key[len(prefix) :]
            if name.startswith(CLAIMS):
                self._claim_sets.append(key)
                found.append(self._holder(key)[1])
            elif name.endswith(b":" + HEARTBEATS):
                inner.append(name.removesuffix(HEARTBEATS))
            elif name.endswith((MESSAGES, DEAD, DELAYED)):
                found.append(name.removesuffix(MESSAGES))
        # `shop:eu` is a namespace of its own, and no part of `shop`.
        own = (name for name in found if not name.startswith(tuple(inner)))
        self.queues.update(name[:-3] if name.endswith((DEAD, DELAYED)) else name for name in own)

    def _holder(self, key: bytes) -> tuple[bytes, bytes]:
        worker, _, consumed = key[len(self.keys.prefix + CLAIMS) :].partition(b".")
        return worker, consumed

    def active_within(self, span: timedelta) -> set[bytes]:
        """The workers and producers that have made any call, each of which is a heartbeat."""
        since = (self.server.now() - span).timestamp() * 1000
        return set(self.server.call("ZRANGEBYSCORE", self.keys.heartbeats, since, "+inf") or ())

    def holdings(self) -> list[tuple[str, bytes]]:
        """Each worker that holds a message, with the queue or delay queue that it is from."""
        self.survey()
        return [(text(worker), queue) for worker, queue in map(self._holder, self._claim_sets)]

    def claims(self, part: bytes, is_wanted: Callable[[str], bool]) -> dict[bytes, str]:
        """The holder of each Redis id, among the wanted workers that the last survey met."""
        sets = {
            key: worker
            for key in self._claim_sets
            if key.endswith(DELAYED) == (part == DELAYED)
            and is_wanted(worker := text(self._holder(key)[0]))
        }
        return {
            field: sets[key]
            for pages in paging.sets(self.server, sets)
            for key, fields in pages.items()
            for field in fields
        }
