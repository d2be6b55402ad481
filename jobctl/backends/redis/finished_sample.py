"""Picks a sample of finished jobs from sorted sets that list them by the time they finished."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.recent import NEWEST_WITHIN, SAMPLE_SIZE
from jobctl.backends.redis.server import RedisServer
from jobctl.common.batches import BATCH, batched

# How many jobs have their name read, over all the sets: those of the period, and older ones.
_MOST_RECENT, _MOST_OLDER = 200_000, 20_000
_PER_NAME = 10 * SAMPLE_SIZE  # more than is needed, since a name may have several versions
_CUT_SHORT = Gap(Unseen.RECENT_ENQUEUES, "So many jobs have finished that only the last were read.")


class FinishedSample(NamedTuple):
    """The keys of the jobs to read whole, and what the sample left out."""

    keys: list[bytes]
    gaps: list[Gap]


def sample_keys(
    server: RedisServer, indexes: Mapping[bytes, bytes], fields: tuple[str, str], since: datetime
) -> FinishedSample:
    """Pick some jobs of each name that were enqueued since then, and its newest older one.

    `indexes` gives, for each sorted set, what precedes a member in the key of its job's hash.
    `fields` are those of the hash that hold the name and the enqueue time. Times are Unix ms.
    """
    since_ms = int(since.timestamp() * 1000)
    oldest_ms = min(since_ms, int((server.now() - NEWEST_WITHIN).timestamp() * 1000))
    lengths, is_cut_short = _lengths(server, list(indexes), since_ms, oldest_ms)
    picked: set[bytes] = set()
    taken: Counter[bytes] = Counter()
    newest_older: dict[bytes, tuple[int, bytes]] = {}
    for keys, rows in server.stream("HMGET", _newest_keys(server, indexes, lengths), *fields):
        for key, row in zip(keys, rows, strict=True):
            name, enqueued = row or (None, None)
            if not (name and enqueued and enqueued.isdigit()):
                continue
            if int(enqueued) < since_ms:
                newest_older[name] = max((int(enqueued), key), newest_older.get(name, (0, b"")))
            elif taken[name] < _PER_NAME:
                taken[name] += 1
                picked.add(key)
    picked.update(key for name, (_, key) in newest_older.items() if name not in taken)
    return FinishedSample(sorted(picked), [_CUT_SHORT] if is_cut_short else [])


def _lengths(
    server: RedisServer, indexes: list[bytes], since_ms: int, oldest_ms: int
) -> tuple[dict[bytes, int], bool]:
    """Return how many of each set's last members to read, and whether recent ones are left out."""
    ask_recent = server.ask_each("ZCOUNT", indexes, since_ms, "+inf")
    ask_older = server.ask_each("ZCOUNT", indexes, oldest_ms, f"({since_ms}")
    recent, older = [n or 0 for n in ask_recent()], [n or 0 for n in ask_older()]
    most_recent, most_older = _share(_MOST_RECENT, recent), _share(_MOST_OLDER, older)
    lengths = {
        index: min(new, most_recent) + min(old, most_older)
        for index, new, old in zip(indexes, recent, older, strict=True)
    }
    return lengths, max(recent, default=0) > most_recent


def _share(budget: int, sizes: list[int]) -> int:
    """Return how many members each set may give, if all the sets that have any share a budget."""
    return max(SAMPLE_SIZE, budget // max(1, sum(map(bool, sizes))))


def _newest_keys(
    server: RedisServer, indexes: Mapping[bytes, bytes], lengths: Mapping[bytes, int]
) -> Iterator[bytes]:
    """Yield the job keys of each set's last members, the newest first."""
    pages = [
        (index, start, min(start + SAMPLE_SIZE, length) - 1)
        for index, length in lengths.items()
        for start in range(0, length, SAMPLE_SIZE)
    ]
    for some in batched(pages, BATCH // 5):
        replies = server.pipeline([("ZREVRANGE", *page) for page in some])
        yield from chain.from_iterable(
            [indexes[index] + member for member in members or ()]
            for (index, _, _), members in zip(some, replies, strict=True)
        )
