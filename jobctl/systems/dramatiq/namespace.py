"""The queues and the claims that a namespace's keys give away."""

from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from jobctl.backends.redis import RedisServer, walks
from jobctl.systems.dramatiq.keys import CLAIMS, DEAD, DELAYED, HEARTBEATS, MESSAGES, Keys

_SILENCE = timedelta(seconds=60)  # Dramatiq's default heartbeat_timeout


class Claim(NamedTuple):
    field: bytes  # the message's Redis id
    consumed: bytes  # a queue, or its delay queue
    is_silent: bool  # its worker


class Namespace:
    def __init__(self, server: RedisServer, name: str, dead_message_ttl: timedelta) -> None:
        self.server, self.keys, self.dead_message_ttl = server, Keys(name), dead_message_ttl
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

    def active_within(self, span: timedelta = _SILENCE) -> set[bytes]:
        """The workers and producers that have made any call, each of which is a heartbeat."""
        since = (self.server.now() - span).timestamp() * 1000
        return set(self.server.call("ZRANGEBYSCORE", self.keys.heartbeats, since, "+inf") or ())

    def claims(self, *, of_delayed: bool) -> Iterator[Claim]:
        sets = [key for key in self._claim_sets if of_delayed or not key.endswith(DELAYED)]
        active = self.active_within() if sets else ()
        for pages in walks.sets(self.server, sets):
            for key, fields in pages.items():
                worker, consumed = self._holder(key)
                yield from (Claim(field, consumed, worker not in active) for field in fields)
