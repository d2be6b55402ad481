"""Finds the current state of requeued jobs, without reading the whole queue."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jobctl.backends.redis import Command
from jobctl.common.batches import BATCH, batched, job_batches
from jobctl.common.disk_collections import IdCounter
from jobctl.model import Job, Selection, State
from jobctl.systems.dramatiq.job_format import location_of
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.reader import Scan

# A larger request is part of a run's final count, whose batches can share one search.
_MANY = BATCH // 2
_MOST_PARKED = 10 * BATCH  # of those that were retried first, and so changed their Redis id


class RequeueTracker:
    """Looks jobs up by Redis id, and searches for those that a retry has given a new one."""

    def __init__(self, space: Namespace) -> None:
        self._space, self._server, self._keys = space, space.server, space.keys
        self._queues: set[bytes] = set()
        self._parked_since = 0.0
        self._found: dict[State, IdCounter] = {}
        self._good_until = 0.0

    def note_requeue(self, jobs: Sequence[Job]) -> None:
        """Note the jobs' queues and latest failure time, which narrow the later searches."""
        self._queues.update(location_of(job).queue for job in jobs)
        parked = (float(location_of(job).score or 0) % KEPT for job in jobs)
        self._parked_since = max([self._parked_since, *parked])

    def states(self, jobs: Sequence[Job]) -> dict[str, State]:
        """Return the state of each job that is still stored, by its id."""
        messages = self._keys.messages
        held = self._server.pipeline(
            [
                ("HEXISTS", messages(location_of(job).queue, READY), location_of(job).redis_id)
                for job in jobs
            ]
        )
        # Waiting or running: either way a worker is not done with it.
        states = {job.id: State.READY for job, is_held in zip(jobs, held, strict=True) if is_held}
        rest = {location_of(job).redis_id: job for job in jobs if job.id not in states}
        scan = Scan(self._space, Selection(), details=True)
        for queue in {location_of(job).queue for job in rest.values()}:
            for again in self._fetch(scan, queue, DEAD, list(rest)):
                if not again.host_state:
                    states[rest.pop(location_of(again).redis_id).id] = again.state
        if rest:
            if len(jobs) <= _MANY or time.monotonic() >= self._good_until:
                self._search()
            for state, ids in self._found.items():
                states |= dict.fromkeys(ids.counts([job.id for job in rest.values()]), state)
        return states

    def _search(self) -> None:
        """Collect the ids of jobs that may have been retried, by state, and cache them briefly."""
        began, self._found = time.monotonic(), defaultdict(IdCounter)
        for jobs in job_batches(self._retried()):
            for state in {job.state for job in jobs}:
                self._found[state].add([job.id for job in jobs if job.state is state])
        self._good_until = began + 10 * (time.monotonic() - began)

    def _retried(self) -> Iterator[Job]:
        """Yield jobs from where a retry goes, in order: delayed, end of queue, claimed, parked."""
        keys, queues = self._keys, sorted(self._queues)
        scan = Scan(self._space, Selection(), details=False)
        yield from scan.read_part(DELAYED, queues)
        workers = self._space.active_within(self._space.heartbeat_timeout)
        lookups: dict[Command, tuple[bytes, bytes]] = {}
        for queue in queues:
            lookups["LRANGE", keys.index(queue, READY), -BATCH, -1] = queue, READY
            lookups |= {("SMEMBERS", keys.claims(w, queue, READY)): (queue, READY) for w in workers}
            for low in (0, KEPT):
                span = (low + KEPT, low + self._parked_since, "LIMIT", 0, _MOST_PARKED)
                lookups["ZREVRANGEBYSCORE", keys.index(queue, DEAD), *span] = queue, DEAD
        for place, ids in zip(lookups.values(), self._server.pipeline(list(lookups)), strict=True):
            for redis_ids in batched(ids or (), BATCH):
                yield from self._fetch(scan, *place, redis_ids)

    def _fetch(
        self, scan: Scan, queue: bytes, part: bytes, redis_ids: list[bytes]
    ) -> Iterator[Job]:
        """Return the jobs that are stored under these Redis ids in one part of a queue."""
        raws = self._server.call("HMGET", self._keys.messages(queue, part), *redis_ids) or ()
        page = {redis_id: raw for redis_id, raw in zip(redis_ids, raws, strict=False) if raw}
        return scan.read_pages(part, {queue: page} if page else {})
