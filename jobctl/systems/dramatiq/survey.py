"""The queues that a namespace's keys give away."""

from dataclasses import dataclass, field

from jobctl.backends.redis import RedisServer, glob_escape
from jobctl.systems.dramatiq.keys import CLAIMS, DEAD, DELAYED, HEARTBEATS, MESSAGES, Keys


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
                if name.startswith(CLAIMS):
                    worker, _, consumed = name[len(CLAIMS) :].partition(b".")
                    self.claims.append((key, worker, consumed))
                    found.append(consumed)
                elif name.endswith(b":" + HEARTBEATS):
                    inner.append(name.removesuffix(HEARTBEATS))
                elif name.endswith((MESSAGES, DEAD, DELAYED)):
                    found.append(name.removesuffix(MESSAGES))
        # `shop:eu` is a namespace of its own, and no part of `shop`.
        own = (name for name in found if not name.startswith(tuple(inner)))
        self.queues.update(name[:-3] if name.endswith((DEAD, DELAYED)) else name for name in own)
