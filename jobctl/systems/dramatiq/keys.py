"""The Redis keys of a Dramatiq namespace, which its guard writes and its store reads."""

from os import fsencode

# What follows a queue's name in the keys of its three parts.
READY, DELAYED, DEAD = b"", b".DQ", b".XQ"
MESSAGES, CLAIMS, HEARTBEATS = b".msgs", b"__acks__.", b"__heartbeats__"
# By worker, the Redis ids that jobctl has taken from it.
RECALLED = b"jobctl:recalled:"
# A guard adds this to a quarantined letter's score, to keep it from the sweep for 3,000 years.
KEPT = 10**14
# A guard puts this before the id of a broker that runs no worker.
PRODUCER = "producer-"


class Keys:
    """Builds the key names of one namespace. A `part` is READY, DELAYED or DEAD."""

    def __init__(self, namespace: str | bytes) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.heartbeats = self.prefix + HEARTBEATS

    def index(self, queue: bytes, part: bytes) -> bytes:
        """Return the key of the list of unclaimed ids or, for dead letters, the sorted set."""
        return self.prefix + queue + part

    def messages(self, queue: bytes, part: bytes) -> bytes:
        """Return the key of the hash of messages, by Redis id."""
        return self.prefix + queue + part + MESSAGES

    def claims(self, worker: bytes, queue: bytes, part: bytes) -> bytes:
        """Return the key of the set of Redis ids that a worker has fetched and not acknowledged."""
        return self.prefix + CLAIMS + worker + b"." + queue + part

    def recalled(self, worker: bytes) -> bytes:
        """Return the key of the set of Redis ids that jobctl has taken from a worker."""
        return self.prefix + RECALLED + worker

    def failure_records(self, queue: bytes) -> bytes:
        """Return the key of the guard's hash of failure records, by Redis id."""
        return self.prefix + b"jobctl:parked:" + queue

    def record_sizes(self, queue: bytes) -> bytes:
        """Return the key of the hash of each expiring failure record's size, and their `total`."""
        return self.prefix + b"jobctl:sizes:" + queue
