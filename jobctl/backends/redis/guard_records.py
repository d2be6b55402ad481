"""Reads the mark, the counters and the workers' records that a guard keeps on Redis."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from jobctl.backends.redis import paging
from jobctl.backends.redis.server import RedisServer, pairs, text
from jobctl.backends.shared_messages import guard_finding
from jobctl.backends.store import Finding
from jobctl.formats.guard_records import (
    DROPPED_KEY,
    MEASURES,
    OTHER_NAMES,
    STATS_KEY,
    from_milliseconds,
    require_known,
)
from jobctl.formats.worker_records import RELEASE_KEY, WORKERS_KEY, read_worker
from jobctl.model import Dropped, Traffic, Worker


class RedisGuardRecords:
    """A guard's records on Redis. Each read raises StoreError if they have a newer format."""

    def __init__(self, server: RedisServer, prefix: bytes) -> None:
        self._server, self._key = server, prefix + STATS_KEY.encode()
        self._prefix = prefix
        self._drops = prefix + DROPPED_KEY.encode()

    def last_worker(self) -> datetime | None:
        """Return when a guarded worker last started or took a job, or None if none has."""
        found, worker = self._server.call("HMGET", self._key, "format", "worker") or (None, None)
        require_known(_number(found))
        return from_milliseconds(worker)

    def examine(self, how_to_install: str) -> Finding:
        """Return `doctor`'s finding on whether a guard is in use."""
        return guard_finding(self.last_worker(), self._server.now(), how_to_install)

    def traffic(self) -> list[Traffic]:
        rows: dict[tuple[str, int], dict[str, bytes]] = defaultdict(dict)
        for pages in paging.hashes(self._server, [self._key]):
            page = pages[self._key]
            require_known(_number(page.get(b"format")))
            for field, value in page.items():
                measure, _, rest = field.partition(b":")
                version, _, name = rest.partition(b":")
                if text(measure) in MEASURES:
                    rows[text(name), _number(version)][text(measure)] = value
        return [
            Traffic(
                name,
                version or None,
                _number(row.get("enqueued")),
                _number(row.get("dequeued")),
                from_milliseconds(row.get("enqueued_at")),
                from_milliseconds(row.get("dequeued_at")),
            )
            for (name, version), row in sorted(rows.items())
        ]

    def workers(self) -> list[Worker]:
        """Return the workers whose guard keeps a record. That of jobctl 0.1.0 keeps none."""
        key, stored = self._prefix + WORKERS_KEY.encode(), dict[bytes, bytes]()
        for pages in paging.hashes(self._server, [key]):
            stored |= pages[key]
        if not stored:
            return []
        now, workers = self._server.now(), []
        for field, value in stored.items():
            seen, _, record = value.partition(b" ")
            workers.append(read_worker(text(field), record, from_milliseconds(seen), now))
        return workers

    def manifests(self, releases: Sequence[str]) -> dict[str, str]:
        keys = [self._prefix + f"{RELEASE_KEY}{release}".encode() for release in releases]
        found = zip(releases, self._server.each("GET", keys), strict=True)
        return {release: text(stored) for release, stored in found if stored}

    def dropped(self, since: datetime) -> list[Dropped]:
        """Return the jobs that guards could not keep. Some may be an hour older than `since`."""
        hours: dict[str, list[tuple[int, datetime]]] = defaultdict(list)
        for field, value in pairs(self._server.call("HGETALL", self._drops)).items():
            number, _, stamp = value.partition(b":")
            if (last := from_milliseconds(stamp)) and last >= since:
                hours[text(field.partition(b":")[2])].append((_number(number), last))
        return [
            Dropped(
                None if name == OTHER_NAMES else name,
                sum(number for number, _ in rows),
                max(last for _, last in rows),
            )
            for name, rows in sorted(hours.items())
        ]


def _number(stored: bytes | None) -> int:
    """Return a stored counter, or 0 if it is missing or damaged."""
    return int(stored) if stored and stored.isdigit() and len(stored) < 19 else 0
