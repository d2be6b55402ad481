"""Headgate's key names on Redis, and how to find the prefixes that it uses."""

import re
from collections.abc import Iterator
from os import fsdecode, fsencode

from jobctl.backends.redis import RedisServer, paging
from jobctl.backends.redis.receipts import KEY as RECEIPT_KEY
from jobctl.systems.headgate.job_format import NATIVE_STATES

# Deleting a queue unlists it, so the indexes of its jobs may be all that is left. Before the first
# job, there are only workers.
_IDENTIFYING_KEYS = f":(?:queues|workers|schedules|idx:.*:(?:{'|'.join(NATIVE_STATES)}))$".encode()
# The word after the prefix, in each kind of key that Headgate 0.1.10 writes.
_KINDS = {
    *(b"job", b"idx", b"queues", b"paused", b"enqueue", b"tag", b"ret", b"unique", b"uniquet"),
    *(b"pending", b"pending-routes", b"avail", b"parts", b"metricparts", b"sched", b"lease"),
    *(b"running", b"runningp", b"inflight", b"deficit", b"qserved", b"qweights", b"mem"),
    *(b"rate", b"rate_classes", b"climits", b"climitq", b"hist", b"histp", b"op", b"ops"),
    *(b"fpi", b"qjobs", b"qmeta", b"quarantine", b"worker", b"workers", b"duty"),
    *(b"schedule", b"schedules", b"schedule-events", b"schedule-event-seq"),
    *(b"durable-events", b"durable-event-seq", b"durable-event-idem"),
}


class Keys:
    """The names of the keys under one prefix."""

    def __init__(self, namespace: str) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.jobs = self.of("job", "")
        self.queues = self.of("queues")

    def of(self, *parts: bytes | str) -> bytes:
        return self.prefix + b":".join(p if isinstance(p, bytes) else p.encode() for p in parts)

    def job(self, job_id: str) -> bytes:
        return self.jobs + job_id.encode(errors="replace")


def unknown_keys(server: RedisServer, keys: Keys) -> Iterator[bytes]:
    """Yield the keys under the prefix that are neither Headgate's nor jobctl's own."""
    for key in server.keyspace.starting(keys.prefix):
        rest = key[len(keys.prefix) :]
        if rest.partition(b":")[0] not in _KINDS and not rest.startswith(RECEIPT_KEY):
            yield key


def find_prefixes(server: RedisServer) -> set[str]:
    """Search the database, and return every key prefix that Headgate uses."""
    found = set()
    for key in server.keyspace.search(_IDENTIFYING_KEYS):
        # A prefix and a queue's name may both hold colons, so every reading of a key is tried.
        for mark in re.finditer(rb":(?=queues$|workers$|schedules$|idx:)", key):
            prefix = fsdecode(key[: mark.start()])
            if prefix not in found and _confirms(server, Keys(prefix), key):
                found.add(prefix)
    return found


def _confirms(server: RedisServer, keys: Keys, key: bytes) -> bool:
    """Return whether a key that is named like one of Headgate's also has its contents."""
    if key == keys.queues:
        return lists_queues(server, keys)
    if key == keys.of("workers"):
        records = [keys.of("worker", each) for each in paging.members(server, key)]
        return any(server.each("HEXISTS", records, "heartbeat_at_ms"))
    kind, field = ("schedule", "on_missed") if key == keys.of("schedules") else ("job", "fence")
    ids = server.call("ZRANGE", key, -100, -1) or ()
    return any(server.each("HEXISTS", [keys.of(kind, each) for each in ids], field))


def lists_queues(server: RedisServer, keys: Keys) -> bool:
    """Return whether the set of queues under this prefix is Headgate's.

    Other systems have a set of this name too, but no counter for each member.
    """
    counters = [keys.of("enqueue", queue) for queue in paging.members(server, keys.queues)]
    return any(server.each("HEXISTS", counters, "entered"))
