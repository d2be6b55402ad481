"""The key names of BullMQ and of Bull, which shares most of them, and finding the queues.

Every key is PREFIX:QUEUE:NAME, and a job's NAME is its id.
"""

import re
from collections.abc import Collection, Iterator
from itertools import compress
from os import fsdecode, fsencode
from typing import NamedTuple

from jobctl.backends.redis import Command, RedisServer, paging, text
from jobctl.backends.redis.receipts import KEY as RECEIPT_KEY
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
EVENT_LIMIT = "opts.maxLenEvents"  # the one field that every BullMQ queue's `meta` has
USUAL_EVENT_LIMIT = 10_000
META, ID_COUNTER, EVENTS, REPEAT = b"meta", b"id", b"events", b"repeat"
BULL_INDEXES = (*LISTS, DELAYED, FAILED, COMPLETED)
_BULL_PAUSE, _STALL_CHECK = b"meta-paused", b"stalled-check"
_DEFAULT_PREFIX = b"bull:"
# The names under a queue's base that are no job's.
QUEUE_KEYS = {
    *(*STATES, META, ID_COUNTER, EVENTS, REPEAT, _BULL_PAUSE, _STALL_CHECK),
    *(b"marker", b"pc", b"priority", b"stalled", b"limiter", b"delay"),
}
_TELLING = (META, ID_COUNTER, _BULL_PAUSE, _STALL_CHECK, *BULL_INDEXES)
_TELLING_ENDS = tuple(b":" + name for name in _TELLING)
# The rest of what is known under a base: numbered jobs, a job's other keys, and families of keys.
_KNOWN = re.compile(
    rb"\d+|.+:(?:lock|logs|dependencies|processed|failed|unsuccessful)"
    rb"|(?:de|dn|repeat|metrics|limiter):.*",
    re.DOTALL,
)


class JobLocation(NamedTuple):
    """Where a job is: its queue, its id and the index that lists it."""

    base: bytes  # PREFIX:QUEUE:
    member: bytes  # BullMQ's id, which is unique only in its queue
    state_key: bytes  # the name of the index that lists it, such as WAIT
    score: bytes | None = None

    @property
    def key(self) -> bytes:
        if self.state_key == REPEAT:  # a schedule, whose hash is named after its index
            return b"%b%b:%b" % (self.base, REPEAT, self.member)
        return self.base + self.member


class Queue(NamedTuple):
    """What a queue's `meta` hash says about it."""

    name: str
    is_paused: bool
    release: str  # of the last Node client to open it, such as "bullmq:6.9.0"
    is_bull: bool = False  # no BullMQ has opened it


class Namespace:
    """The queues under one key prefix, each by its base, which is `PREFIX:QUEUE:`."""

    def __init__(self, server: RedisServer, name: str) -> None:
        self.server, self.prefix = server, fsencode(name) + b":"
        self.find_queues()

    def find_queues(self) -> None:
        """Find the queues and the follow-up jobs by their key names, since no key lists them."""
        found = {key for key in self.keys() if key.endswith(_TELLING_ENDS) or b":dn:" in key}
        metas = sorted(key for key in found if key[len(self.prefix) :].endswith(b":meta"))
        rows = self.server.each("HMGET", metas, EVENT_LIMIT, "paused", "version")
        self.queues = {
            key[:-4]: Queue(text(key[len(self.prefix) : -5]), bool(row[1]), text(row[2] or b""))
            for key, row in zip(metas, rows, strict=True)
            if row and row[0] is not None
        }
        for base in self._bull_bases(found):
            name, is_paused = text(base[len(self.prefix) : -1]), base + _BULL_PAUSE in found
            self.queues[base] = Queue(name, is_paused, "", is_bull=True)
        if not self.queues:
            for base in _with_worker(self.server, found):
                self.queues[base] = Queue(text(base[len(self.prefix) : -1]), False, "")
        split = filter(None, (self.split(key) for key in sorted(found) if b":dn:" in key))
        self.follow_ups = [
            JobLocation(*each, FOLLOW_UP) for each in split if each[1].startswith(b"dn:")
        ]

    def _bull_bases(self, found: Collection[bytes]) -> list[bytes]:
        """Return the bases of Bull's queues. An empty one has no key but its counter of ids."""
        bases = [base for base in _with_counter(found) if len(base) > len(self.prefix)]
        bases = _counting(self.server, [base for base in bases if base not in self.queues])
        # Other programs keep counters too, so something else must show that the prefix is Bull's.
        if self.queues or self.prefix == _DEFAULT_PREFIX or _in_use(self.server, bases, found):
            return bases
        return []

    def unknown_keys(self) -> Iterator[bytes]:
        """Yield the keys under the prefix that are neither a queue's nor a job's."""
        others = (key for key in self.keys() if not self._is_known(key))
        for keys, are_jobs in self.server.stream("HEXISTS", others, "timestamp"):
            rest = [
                key
                for key, is_job in zip(keys, are_jobs, strict=True)
                if not (is_job and self.split(key))
            ]
            deleted = paging.absent(self.server, rest)
            yield from (key for key in rest if key not in deleted)

    def _is_known(self, key: bytes) -> bool:
        """Return whether a key's name alone shows what it is."""
        if key.startswith(self.prefix + RECEIPT_KEY):
            return True
        if place := self.split(key):
            return place[1] in QUEUE_KEYS or bool(_KNOWN.fullmatch(place[1]))
        return key.endswith(b":" + _STALL_CHECK)  # of a Bull queue that has never had a job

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


def find_prefixes(server: RedisServer) -> list[str]:
    """Search the database, and return every key prefix that has queues of BullMQ or Bull."""
    pattern = b":(?:%b)$" % b"|".join(_TELLING)
    found = {key for key in server.keyspace.search(pattern) if key.count(b":") > 1}
    metas = [key for key in found if key.endswith(b":" + META)]
    marked = compress(metas, server.each("HEXISTS", metas, EVENT_LIMIT))
    bases = {key.removesuffix(META) for key in marked}
    others = [base for base in _with_counter(found) if base not in bases]
    bases.update(_in_use(server, others, found))
    prefixes = {base.rsplit(b":", 2)[0] for base in bases or _with_worker(server, found)}
    if _counting(server, [base for base in others if base.startswith(_DEFAULT_PREFIX)]):
        # Bull allows colons in a queue's name, and its default prefix takes in all of those.
        prefixes -= {base.rsplit(b":", 2)[0] for base in others if base.startswith(_DEFAULT_PREFIX)}
        prefixes.add(_DEFAULT_PREFIX[:-1])
    return sorted(map(fsdecode, prefixes))


def _with_worker(server: RedisServer, found: Collection[bytes]) -> list[bytes]:
    """Return the bases that a worker has lately checked for stalled jobs.

    Until its first job, a queue of Bull or BullMQ 4 has no other key.
    """
    keys = sorted(key for key in found if key.endswith(b":" + _STALL_CHECK))
    times = zip(keys, server.each("GET", keys), strict=True)
    return [key.removesuffix(_STALL_CHECK) for key, at in times if at and at.isdigit()]


def _with_counter(found: Collection[bytes]) -> list[bytes]:
    """Return what precedes each key that is named like a counter, and is no deduplication id."""
    bases = {key.removesuffix(ID_COUNTER) for key in found if key.endswith(b":" + ID_COUNTER)}

    def is_deduplication(base: bytes) -> bool:
        return any(base[: mark.start()] in bases for mark in re.finditer(rb"(?<=:)de:", base))

    return sorted(base for base in bases if not is_deduplication(base))


def _counting(server: RedisServer, bases: list[bytes]) -> list[bytes]:
    """Return the bases whose counter holds a number."""
    counters = server.each("GET", [base + ID_COUNTER for base in bases])
    return [base for base, n in zip(bases, counters, strict=True) if n and n.isdigit()]


def _in_use(server: RedisServer, bases: list[bytes], found: Collection[bytes]) -> set[bytes]:
    """Return the bases that have a job of Bull's, or a sign of its worker."""
    indexes = [(base, index) for base in bases for index in BULL_INDEXES if base + index in found]
    reads: list[Command] = [
        ("LRANGE" if index in LISTS else "ZRANGE", base + index, 0, 0) for base, index in indexes
    ]
    firsts = zip(indexes, server.pipeline(reads), strict=True)
    jobs = [(base, base + members[0]) for (base, _), members in firsts if members]
    rows = server.each("HMGET", [key for _, key in jobs], "opts", "timestamp")
    with_jobs = {base for (base, _), row in zip(jobs, rows, strict=True) if row and all(row)}
    return with_jobs | {base for base in bases if base + _STALL_CHECK in found}
