"""Workers' records and manifests on Redis."""

from collections.abc import Callable
from typing import Any

from jobctl.formats.worker_records import KEPT_FOR, RELEASE_KEY, WORKERS_KEY
from jobctl.guards.redis_stats import NOW

# KEYS: the records, and the manifest. ARGV: the id, the record and the manifest's life. A script
# that begins with a removal may still write when Redis is full, and a live worker must not look
# silent then.
_POST = (
    NOW
    + """
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], string.format('%d %s', now, ARGV[2]))
return redis.call('EXPIRE', KEYS[2], ARGV[3])
"""
)


class RedisHeartbeatStore:
    """The HeartbeatStore for Redis. Pass it the client of GuardStats, to share that connection."""

    def __init__(
        self, client: Any, prefix: str, holds_jobs: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._client, self._holds_jobs = client, holds_jobs
        self._key, self._releases = prefix + WORKERS_KEY, prefix + RELEASE_KEY

    def post(self, worker_id: str, record: bytes, release: str | None) -> bool:
        keys = (self._key, f"{self._releases}{release}")
        return bool(self._client.eval(_POST, 2, *keys, worker_id, record, KEPT_FOR))

    def publish(self, release: str, text: str) -> None:
        self._client.set(self._releases + release, text, ex=KEPT_FOR)

    def withdraw(self, worker_id: str) -> None:
        if not self._holds_jobs(worker_id):
            self._client.hdel(self._key, worker_id)

    def sweep(self) -> None:
        oldest = (self._client.time()[0] - KEPT_FOR) * 1000
        for field, value in self._client.hscan_iter(self._key, count=500):
            seen = (value.split(None, 1) or [value])[0]
            if not seen.isdigit() or int(seen) < oldest:
                self.withdraw(field if isinstance(field, str) else field.decode())
