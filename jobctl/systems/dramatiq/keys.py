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
    def __init__(self, namespace: str | bytes) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.heartbeats = self.prefix + HEARTBEATS

    def index(self, queue: bytes, part: bytes) -> bytes:
        """The list of unclaimed ids or, for dead letters, the sorted set."""
        return self.prefix + queue + part

    def messages(self, queue: bytes, part: bytes) -> bytes:
        return self.prefix + queue + part + MESSAGES

    def claims(self, worker: bytes, queue: bytes, part: bytes) -> bytes:
        return self.prefix + CLAIMS + worker + b"." + queue + part

    def recalled(self, worker: bytes) -> bytes:
        return self.prefix + RECALLED + worker

    def parkings(self, queue: bytes) -> bytes:
        """The guard's own hash, by Redis id."""
        return self.prefix + b"jobctl:parked:" + queue

    def record_sizes(self, queue: bytes) -> bytes:
        """The bytes of each record that goes with its letter, by Redis id, and their `total`."""
        return self.prefix + b"jobctl:sizes:" + queue
