"""Where requeued jobs are now, without reading the whole queue."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jobctl.backends.store import BATCH
from jobctl.model import Job, Selection, State
from jobctl.spill import IdTally
from jobctl.systems.dramatiq.keys import DEAD, DELAYED, KEPT, READY
from jobctl.systems.dramatiq.reading import Page, Place, Reading, Source

# So many jobs at once are the tally at the end of a run, which asks batch after batch.
_MANY = BATCH // 2


class Tracker:
    """A job keeps its Redis id until it is retried. After that it can only be searched for."""

    def __init__(self, source: Source) -> None:
        self._source, self._server, self._keys = source, source.server, source.keys
        self._parked_since: dict[bytes, float] = defaultdict(float)
        self._searches: dict[bytes, tuple[float, dict[State, IdTally]]] = {}

    def expect(self, jobs: Sequence[Job]) -> None:
        """Whatever parks these jobs again does so later than any of them was parked."""
        for place in map(Place.of, jobs):
            queue, parked_at = place.raw[0], float(place.score or 0) % KEPT
            self._parked_since[queue] = max(self._parked_since[queue], parked_at)

    def states(self, jobs: Sequence[Job]) -> dict[str, State]:
        by_queue: dict[bytes, dict[bytes, str]] = defaultdict(dict)
        for job in jobs:
            queue, _, field = Place.of(job).raw
            by_queue[queue][field] = job.id
        states: dict[str, State] = {}
        for queue, ids in by_queue.items():
            live = self._keys.messages(queue, READY)
            held = self._server.pipeline([("HEXISTS", live, field) for field in ids])
            rest = {f: ids[f] for f, is_held in zip(ids, held, strict=True) if not is_held}
            # Waiting or running: either way a worker is not done with it.
            states |= {ids[field]: State.READY for field in ids.keys() - rest.keys()}
            if not rest:
                continue
            _, _, parked = self._fetch(queue, DEAD, list(rest))
            read = Reading(self._source, Selection()).read(queue, DEAD, parked)
            states |= {rest.pop(f): job.state for f, (job, _, _) in zip(parked, read, strict=True)}
            if rest:
                for state, found in self._search(queue, reuse=len(jobs) > _MANY).items():
                    states |= dict.fromkeys(found.counts(list(rest.values())), state)
        return states

    def _search(self, queue: bytes, *, reuse: bool) -> dict[State, IdTally]:
        """The ids of the queue's jobs that may have been retried, by state."""
        good_until, found = self._searches.get(queue, (0, {}))
        began = time.monotonic()
        if not reuse or began >= good_until:
            found, reading = defaultdict(IdTally), Reading(self._source, Selection())
            for page in self._retried(queue):
                ids = defaultdict(list)
                for job, _, _ in reading.read(*page):
                    ids[job.state].append(job.id)
                for state, some in ids.items():
                    found[state].add(some)
            self._searches[queue] = began + 10 * (time.monotonic() - began), found
        return found

    def _retried(self, queue: bytes) -> Iterator[Page]:
        """In the order in which a retry moves: delayed, the end of the line, claimed, parked."""
        server, keys, survey = self._server, self._keys, self._source.survey
        for stored in server.items("HSCAN", keys.messages(queue, DELAYED)):
            yield queue, DELAYED, stored
        yield self._fetch(queue, READY, server.call("LRANGE", keys.index(queue, READY), -BATCH, -1))
        survey.renew(server, keys)
        for key in (key for key, _, consumed in survey.claims if consumed == queue):
            for fields in server.members(key):
                yield self._fetch(queue, READY, fields)
        since, index = self._parked_since[queue], keys.index(queue, DEAD)
        for low, high in ((since, KEPT), (since + KEPT, "+inf")):
            done = 0
            while fields := server.call("ZRANGEBYSCORE", index, low, high, "LIMIT", done, BATCH):
                yield self._fetch(queue, DEAD, fields)
                done += len(fields)

    def _fetch(self, queue: bytes, part: bytes, fields: list[bytes] | None) -> Page:
        found = fields and self._server.call("HMGET", self._keys.messages(queue, part), *fields)
        both = zip(fields or (), found or (), strict=False)
        return queue, part, {field: raw for field, raw in both if raw is not None}
