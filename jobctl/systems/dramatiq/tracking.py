"""Where requeued jobs are now, without reading the whole queue."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jobctl.backends.redis import Command
from jobctl.common.batches import BATCH, batched, job_batches
from jobctl.common.disk_collections import IdCounter
from jobctl.model import Job, Selection, State
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.reader import Scan

# So many jobs at once are the tally at the end of a run, which asks batch after batch.
_MANY = BATCH // 2
_MOST_PARKED = 10 * BATCH  # of those that were retried first, and so changed their Redis id


class Tracker:
    """A job keeps its Redis id until it is retried. After that it can only be searched for."""

    def __init__(self, space: Namespace) -> None:
        self._space, self._server, self._keys = space, space.server, space.keys
        self._queues: set[bytes] = set()
        self._parked_since = 0.0
        self._found: dict[State, IdCounter] = {}
        self._good_until = 0.0

    def expect(self, jobs: Sequence[Job]) -> None:
        """Whatever parks these jobs again does so later than any of them was parked."""
        self._queues.update(job.native.queue for job in jobs)
        parked = (float(job.native.score or 0) % KEPT for job in jobs)
        self._parked_since = max([self._parked_since, *parked])

    def states(self, jobs: Sequence[Job]) -> dict[str, State]:
        messages = self._keys.messages
        held = self._server.pipeline(
            [("HEXISTS", messages(job.native.queue, READY), job.native.field) for job in jobs]
        )
        # Waiting or running: either way a worker is not done with it.
        states = {job.id: State.READY for job, is_held in zip(jobs, held, strict=True) if is_held}
        rest = {job.native.field: job for job in jobs if job.id not in states}
        reading = Scan(self._space, Selection(), details=True)
        for queue in {job.native.queue for job in rest.values()}:
            for again in self._fetch(reading, queue, DEAD, list(rest)):
                if not again.host_state:
                    states[rest.pop(again.native.field).id] = again.state
        if rest:
            if len(jobs) <= _MANY or time.monotonic() >= self._good_until:
                self._search()
            for state, ids in self._found.items():
                states |= dict.fromkeys(ids.counts([job.id for job in rest.values()]), state)
        return states

    def _search(self) -> None:
        began, self._found = time.monotonic(), defaultdict(IdCounter)
        for jobs in job_batches(self._retried()):
            for state in {job.state for job in jobs}:
                self._found[state].add([job.id for job in jobs if job.state is state])
        self._good_until = began + 10 * (time.monotonic() - began)

    def _retried(self) -> Iterator[Job]:
        """In the order in which a retry moves: delayed, the end of the line, claimed, parked."""
        keys, queues = self._keys, sorted(self._queues)
        reading = Scan(self._space, Selection(), details=False)
        yield from reading.part(DELAYED, queues)
        workers = self._space.active_within(self._space.heartbeat_timeout)
        lookups: dict[Command, tuple[bytes, bytes]] = {}
        for queue in queues:
            lookups["LRANGE", keys.index(queue, READY), -BATCH, -1] = queue, READY
            lookups |= {("SMEMBERS", keys.claims(w, queue, READY)): (queue, READY) for w in workers}
            for low in (0, KEPT):
                span = (low + KEPT, low + self._parked_since, "LIMIT", 0, _MOST_PARKED)
                lookups["ZREVRANGEBYSCORE", keys.index(queue, DEAD), *span] = queue, DEAD
        for place, ids in zip(lookups.values(), self._server.pipeline(list(lookups)), strict=True):
            for fields in batched(ids or (), BATCH):
                yield from self._fetch(reading, *place, fields)

    def _fetch(
        self, reading: Scan, queue: bytes, part: bytes, fields: list[bytes]
    ) -> Iterator[Job]:
        raws = self._server.call("HMGET", self._keys.messages(queue, part), *fields) or ()
        page = {field: raw for field, raw in zip(fields, raws, strict=False) if raw}
        return reading.read(part, {queue: page} if page else {})
