"""BullMQ's key names, and finding its queues.

Every key is PREFIX:QUEUE:NAME, and a job's NAME is its id.
"""

from collections.abc import Iterator
from os import fsencode
from typing import NamedTuple

from jobctl.backends.redis import RedisServer, text
from jobctl.model import State

# The indexes of a queue. A job is in one of them, and its hash does not say which.
WAIT, PAUSED, ACTIVE = b"wait", b"paused", b"active"
PRIORITIZED, DELAYED, PARENTS = b"prioritized", b"delayed", b"waiting-children"
FAILED, COMPLETED = b"failed", b"completed"
FOLLOW_UP = b"dn"  # no index: a deduplicated job that is made once the active job with its id ends
LISTS = (WAIT, PAUSED, ACTIVE)
STATES = {
    FOLLOW_UP: (State.BLOCKED,),
    PARENTS: (State.BLOCKED,),
    DELAYED: (State.SCHEDULED, State.RETRYING),
    PRIORITIZED: (State.READY,),
    WAIT: (State.READY,),
    PAUSED: (State.READY,),
    ACTIVE: (State.RUNNING,),
    FAILED: (State.DEAD, State.QUARANTINED),
    COMPLETED: (State.FINISHED,),
}
TICKS_PER_MS = 4096  # in a delayed job's score
EVENT_LIMIT = "opts.maxLenEvents"  # the one field that every queue's `meta` has


class JobLocation(NamedTuple):
    """Where a job is: its queue, its id and the index that lists it."""

    base: bytes  # PREFIX:QUEUE:
    member: bytes  # BullMQ's id, which is unique only in its queue
    state_key: bytes  # the name of the index that lists it, such as WAIT
    score: bytes | None = None

    @property
    def key(self) -> bytes:
        return self.base + self.member


class Queue(NamedTuple):
    """What a queue's `meta` hash says about it."""

    name: str
    is_paused: bool
    release: str  # of the last Node client to open it, such as "bullmq:6.9.0"


class Namespace:
    """The queues under one key prefix, each by its base, which is `PREFIX:QUEUE:`."""

    def __init__(self, server: RedisServer, name: str) -> None:
        self.server, self.prefix = server, fsencode(name) + b":"
        self.find_queues()

    def find_queues(self) -> None:
        """Find the queues and the follow-up jobs by their key names, since no key lists them."""
        found = [key for key in self.keys() if key.endswith(b":meta") or b":dn:" in key]
        metas = sorted(key for key in found if key[len(self.prefix) :].endswith(b":meta"))
        rows = self.server.each("HMGET", metas, EVENT_LIMIT, "paused", "version")
        self.queues = {
            key[:-4]: Queue(text(key[len(self.prefix) : -5]), bool(row[1]), text(row[2] or b""))
            for key, row in zip(metas, rows, strict=True)
            if row and row[0] is not None
        }
        split = filter(None, (self.split(key) for key in found if b":dn:" in key))
        self.follow_ups = [
            JobLocation(*each, FOLLOW_UP) for each in split if each[1].startswith(b"dn:")
        ]

    def keys(self) -> Iterator[bytes]:
        return self.server.keyspace.starting(self.prefix)

    def split(self, key: bytes) -> tuple[bytes, bytes] | None:
        """Split a key into its queue's base and the rest. Both parts may hold colons."""
        end = len(key)
        while (end := key.rfind(b":", 0, end)) >= 0:
            if key[: end + 1] in self.queues:
                return key[: end + 1], key[end + 1 :]
        return None

    def job_id(self, key: bytes) -> str:
        """Return jobctl's id for the job at a key, which is `QUEUE:ID`."""
        return text(key[len(self.prefix) :])
