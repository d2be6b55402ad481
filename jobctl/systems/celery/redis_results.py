"""Reads the results in a Redis backend. Redis has no index of them, by name or by time."""

import heapq
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from jobctl.backends.redis import text
from jobctl.common.batches import batched
from jobctl.model import Job
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.result_format import Result, read_result

MARK = b"celery-task-meta-"
MOST_RESULTS = 200_000  # some 100 round trips
_OLDER_RESULTS = 20_000  # how many are read even if they ended before the period
_MOST_BYTES = 256 * 2**20
_PROBED = 200  # results that show whether the application has `result_extended`
_EXPIRIES = 20_000  # keys for each round trip


class RedisResults:
    """The results of one application."""

    def __init__(self, space: Namespace) -> None:
        self._space, self._server = space, space.server_for("result_backend")
        # Once `newest` has ended: whether it read every result of its period.
        self.is_period_whole = True

    def keys(self) -> Iterator[bytes]:
        """Yield the key of each result, but for those that are known to be another app's."""
        keys = (key for key in self._server.keyspace.starting(b"") if MARK in key)
        if (prefix := self._space.app_config.result_prefix) is not None:
            return (key for key in keys if key.startswith(prefix + MARK))
        foreign = self._space.foreign_prefixes()
        return (key for key in keys if not key.startswith(foreign))

    def jobs(self, ids: frozenset[str]) -> Iterator[Job]:
        """Yield the finished jobs with these ids, or else all whose name is known."""
        keys = self.keys()
        if ids:
            keys = (key for key in keys if _id_in(key) in ids)
        for result, size in self._read(keys):
            job = result.job()
            job.size = size
            if ids or job.wire_name:
                yield job

    def newest(self, since: datetime) -> Iterator[Job]:
        """Yield the jobs that ended since then and some before, within fixed limits."""
        keys = list(islice(self.keys(), _OLDER_RESULTS + 1))
        if len(keys) <= _OLDER_RESULTS:
            ranking = _Ranking(keys, is_whole=True, is_by_time=False)
        elif any(result.name for result, _ in self._read(keys[:_PROBED])):
            ranking = self._rank_by_expiry()
        else:
            return
        total = 0
        for number, (result, size) in enumerate(self._read(ranking.keys)):
            is_older = result.done_at is not None and result.done_at < since
            total += size
            if (
                is_older
                and ranking.is_by_time
                and (number >= _OLDER_RESULTS or total > _MOST_BYTES)
            ):
                return
            if total > _MOST_BYTES:
                self.is_period_whole = False
                return
            yield result.job()
        self.is_period_whole = ranking.is_whole

    def _rank_by_expiry(self) -> "_Ranking":
        """Return the keys that expire last. Results all live equally long, so those are newest."""
        newest: list[tuple[int, bytes]] = []
        count, all_expire = 0, True
        for keys in batched(self.keys(), _EXPIRIES):
            expiries = self._server.ask_expiries(keys)()
            count, all_expire = count + len(keys), all_expire and -1 not in expiries
            for entry in zip(expiries, keys, strict=True):
                if len(newest) < MOST_RESULTS:
                    heapq.heappush(newest, entry)
                elif entry > newest[0]:
                    heapq.heapreplace(newest, entry)
        ordered = [key for _, key in sorted(newest, reverse=True)]
        return _Ranking(ordered, is_whole=count <= MOST_RESULTS, is_by_time=all_expire)

    def _read(self, keys: Iterable[bytes]) -> Iterator[tuple[Result, int]]:
        """Yield the result of each task that has ended, with its size."""
        for some, replies in self._server.stream("GET", keys):
            for key, stored in zip(some, replies, strict=True):
                if stored and (result := read_result(_id_in(key), stored)):
                    yield result, len(stored)


class _Ranking(NamedTuple):
    """The keys of the results to read."""

    keys: list[bytes]
    is_whole: bool  # there are no others
    is_by_time: bool  # the newest comes first


def _id_in(key: bytes) -> str:
    return text(key.partition(MARK)[2])
