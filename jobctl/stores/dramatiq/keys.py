"""Dramatiq's key names, and the queues that they give away."""

from dataclasses import dataclass, field
from os import fsencode

from jobctl.formats.guard import DRAMATIQ_KEY
from jobctl.stores.backends.redis import RedisServer, glob_escape

# What follows a queue's name in the keys of its three parts.
READY, DELAYED, DEAD = b"", b".DQ", b".XQ"
_ACKS = b"__acks__."


class Keys:
    def __init__(self, namespace: str) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.heartbeats = self.prefix + b"__heartbeats__"

    def index(self, queue: bytes, part: bytes) -> bytes:
        """The list of unclaimed ids or, for dead letters, the sorted set."""
        return self.prefix + queue + part

    def messages(self, queue: bytes, part: bytes) -> bytes:
        return self.prefix + queue + part + b".msgs"

    def parkings(self, queue: bytes) -> bytes:
        return self.prefix + DRAMATIQ_KEY.encode() + queue


@dataclass
class Survey:
    """The queues of a namespace, and its sets of claims."""

    queues: set[bytes] = field(default_factory=lambda: {b"default"})
    claims: list[tuple[bytes, bytes, bytes]] = field(default_factory=list)  # key, worker, consumed

    def renew(self, server: RedisServer, keys: Keys) -> None:
        """A queue stays known once seen, since its keys vanish whenever they are empty."""
        found, inner = [], []
        self.claims = []
        for page in server.scan(glob_escape(keys.prefix) + b"*"):
            for key in page:
                name = key[len(keys.prefix) :]
                if name.startswith(_ACKS):
                    worker, _, consumed = name[len(_ACKS) :].partition(b".")
                    self.claims.append((key, worker, consumed))
                    found.append(consumed)
                elif name.endswith(b":__heartbeats__"):
                    inner.append(name.removesuffix(b"__heartbeats__"))
                elif name.endswith((b".msgs", DEAD, DELAYED)):
                    found.append(name.removesuffix(b".msgs"))
        # `shop:eu` is a namespace of its own, and no part of `shop`.
        own = (name for name in found if not name.startswith(tuple(inner)))
        self.queues.update(name[:-3] if name.endswith((DEAD, DELAYED)) else name for name in own)
