"""Entries of RQ's lists and registries whose job has expired or was deleted."""

from collections.abc import Iterable, Iterator, Mapping

from jobctl.backends.redis import text
from jobctl.backends.redis.legacy import RedisServer
from jobctl.batches import BATCH
from jobctl.model import Job, Skip, State, Unreadable, Verdict
from jobctl.spill import IdTally
from jobctl.systems.rq.keys import Keys, leased_id

_GONE = Unreadable(Verdict.UNCHECKED, "the job has expired or was deleted, and only its id is left")
_REGISTRIES = {
    b"wip": State.RUNNING,
    b"scheduled": State.SCHEDULED,
    b"deferred": State.BLOCKED,
    b"ready": State.BLOCKED,
    b"failed": State.FAILED,
}


class Orphans:
    def __init__(self, server: RedisServer, keys: Keys, queue_names: list[bytes]) -> None:
        self._server, self._keys, self._queue_names = server, keys, queue_names

    def everywhere(
        self, queues: set[bytes], states: set[State], with_hash: Mapping[bytes, int]
    ) -> Iterator[Job]:
        """In the indexes of `states`, and of `queues` unless that is empty.

        A registry is passed over if `with_hash` has already accounted for all its entries.
        """
        seen = IdTally()
        for name in self._queue_names:
            if queues and name not in queues:
                continue
            found = [self._queued_orphans(name)] if State.READY in states else []
            found += [
                self._registry_orphans(name, registry, state)
                for registry, state in _REGISTRIES.items()
                if state in states and self._has_more(self._keys.of(registry, name), with_hash)
            ]
            for jobs in (batch for source in found for batch in source if batch):
                by_id = {job.id: job for job in jobs}
                yield from (by_id[each] for each in seen.fresh(list(by_id)))

    def _has_more(self, key: bytes, with_hash: Mapping[bytes, int]) -> bool:
        return (self._server.call("ZCARD", key) or 0) != with_hash.get(key, 0)

    def _without_hash(self, ids: Iterable[bytes]) -> list[bytes]:
        prefix = self._keys.job
        return [key[len(prefix) :] for key in self._server.absent([prefix + each for each in ids])]

    def _queued_orphans(self, name: bytes) -> Iterator[list[Job]]:
        key = self._keys.queue + name
        for number, page in enumerate(self._server.elements(key, popped_left=True)):
            gone = self._without_hash(page)
            # A worker may have popped, run and deleted a job since the page was read. The rest
            # of the page is still there, at most a little further from the tail.
            span = (-(number + 3) * BATCH, -number * BATCH - 1)
            left = set(self._server.call("LRANGE", key, *span) or ()) if gone else set()
            yield [_orphan(each, name, State.READY, b"queued") for each in gone if each in left]

    def _registry_orphans(self, name: bytes, registry: bytes, state: State) -> Iterator[list[Job]]:
        key = self._keys.of(registry, name)
        for page in self._server.items("ZSCAN", key):
            members = {leased_id(m) if registry == b"wip" else m: m for m in page}
            if gone := self._without_hash(members):
                scores = self._server.call("ZMSCORE", key, *(members[each] for each in gone))
                left = (each for each, score in zip(gone, scores, strict=True) if score)
                yield [_orphan(each, name, state, registry) for each in left]

    def parked(self, job_keys: list[bytes]) -> Iterator[Job]:
        """Those of the absent `job_keys` that a failed registry still lists."""
        ids = [key.removeprefix(self._keys.job) for key in job_keys]
        for name in self._queue_names:
            if not ids:
                return
            scores = self._server.call("ZMSCORE", self._keys.of(b"failed", name), *ids) or ()
            found = {each for each, score in zip(ids, scores, strict=False) if score}
            yield from (_orphan(each, name, State.FAILED, b"failed") for each in sorted(found))
            ids = [each for each in ids if each not in found]


def _orphan(job_id: bytes, queue: bytes, state: State, index: bytes) -> Job:
    job = Job(text(job_id), None, None, text(queue), state, text(index), _GONE)
    job.error, job.obstacle = _GONE.detail, Skip.MISSING
    return job
