"""RQ's lists and registries, read for all queues at once. They hold ids, and no more."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import chain
from os import fsdecode

from jobctl.backends.redis import Command, RedisServer, paging, text
from jobctl.common.batches import BATCH, batched
from jobctl.common.disk_collections import IdCounter
from jobctl.model import Job, SkipReason, State, Unreadable, Verdict
from jobctl.systems.rq.keys import JobLocation, Keys, leased_id

_GONE = Unreadable(Verdict.UNCHECKED, "the job has expired or was deleted, and only its id is left")
_REGISTRIES = {
    b"wip": State.RUNNING,
    b"scheduled": State.SCHEDULED,
    b"deferred": State.BLOCKED,
    b"ready": State.BLOCKED,
    b"failed": State.FAILED,
}


def find_prefixes(server: RedisServer) -> list[str]:
    """Search the database, and return every key prefix that RQ uses."""
    found = server.keyspace.search(rb":(?:queues|workers)$")
    prefixes = sorted({fsdecode(key).rpartition(":")[0] for key in found})
    return [prefix for prefix in prefixes if is_in_use(server, prefix)]


def is_in_use(server: RedisServer, prefix: str) -> bool:
    """Return whether RQ lists a queue or a worker here. It lists a queue only at its first job."""
    keys = Keys(prefix)
    if Indexes(server, keys).queues:
        return True
    return any(each.startswith(keys.worker) for each in paging.members(server, keys.of(b"workers")))


class Indexes:
    """The ids in the queues and registries. Each part is read when it is first needed."""

    def __init__(self, server: RedisServer, keys: Keys) -> None:
        self._server, self._keys = server, keys

    @cached_property
    def queues(self) -> list[bytes]:
        """The names of RQ's queues."""
        # Other systems have a set of this name too, but only RQ's members are whole keys.
        start, members = self._keys.queue, paging.members(self._server, self._keys.queues)
        return sorted(key.removeprefix(start) for key in members if key.startswith(start))

    @cached_property
    def claimed(self) -> set[bytes]:
        """The few jobs that a worker has popped and not yet started."""
        lists = [self._keys.of(b"queue", queue, b"intermediate") for queue in self.queues]
        return {each for ids in self._server.each("LRANGE", lists, 0, BATCH) for each in ids or ()}

    @cached_property
    def runs(self) -> dict[bytes, float]:
        """When each run's lease ends. There are about as many as there are workers."""
        rounds = paging.sorted_sets(self._server, [self._keys.of(b"wip", q) for q in self.queues])
        pages = (page for each in rounds for page in each.values())
        return {run: float(end) for page in pages for run, end in page.items()}

    @cached_property
    def leases(self) -> dict[bytes, float]:
        """When each running job's last lease ends."""
        return {
            leased_id(run): self.runs[run] for run in sorted(self.runs, key=self.runs.__getitem__)
        }

    def in_flight(self) -> Iterator[bytes]:
        """Yield the ids of unfinished jobs, in the order of their states. One may come twice."""
        yield from self.waiting(b"deferred", b"scheduled")
        yield from self.leases

    def waiting(self, *registries: bytes) -> Iterator[bytes]:
        """Yield the ids in these registries, then those in a queue, then those just popped."""
        server, keys = self._server, self._keys
        waiting = [keys.of(kind, q) for kind in registries for q in self.queues]
        for pages in paging.sorted_sets(server, waiting):
            yield from chain.from_iterable(pages.values())
        for lists in paging.lists(server, [keys.queue + q for q in self.queues], popped_left=True):
            yield from chain.from_iterable(lists.values())
        yield from self.claimed

    def orphans(
        self, queues: list[bytes], states: Collection[State], accounted: Mapping[bytes, int]
    ) -> Iterator[Job]:
        """Yield a Job for each index entry whose hash is gone.

        `accounted` says, by registry, how many entries are known to have a job.
        """
        keys, seen = self._keys, IdCounter()
        places = {
            keys.of(registry, queue): (registry, queue)
            for registry, state in _REGISTRIES.items()
            if state in states
            for queue in queues
        }

        def id_in(key: bytes, member: bytes) -> bytes:
            return leased_id(member) if places[key][0] == b"wip" else member

        registered = (
            _orphan(id_in(key, member), *places[key], score)
            for key, member, score in paging.orphans(
                self._server,
                {key: accounted.get(key, 0) for key in places},
                lambda key, member: ("EXISTS", keys.job + id_in(key, member)),
            )
        )
        queued = self._queued_orphans(queues if State.READY in states else [])
        for jobs in batched(chain(queued, registered), BATCH):
            by_id = {job.id: job for job in jobs}
            yield from (by_id[each] for each in seen.fresh(list(by_id)))

    def _queued_orphans(self, queues: list[bytes]) -> Iterator[Job]:
        """Yield a Job for each id in these queues whose hash is gone."""
        server, queue_of = self._server, {self._keys.queue + queue: queue for queue in queues}
        start = self._keys.job
        depth: Counter[bytes] = Counter()
        for pages in paging.lists(server, queue_of, popped_left=True):
            job_keys = [start + each for page in pages.values() for each in page]
            gone = {key.removeprefix(start) for key in paging.absent(server, job_keys)}
            # A worker may have popped, run and deleted a job since the page was read. An id that
            # is still in the list is at most a little further from the tail.
            again: dict[bytes, Command] = {
                key: ("LRANGE", key, -depth[key] - len(page) - 2 * BATCH, -depth[key] - 1)
                for key, page in pages.items()
                if not gone.isdisjoint(page)
            }
            for key, left in zip(again, server.pipeline(list(again.values())), strict=True):
                for job_id in sorted(gone.intersection(left or ())):
                    yield _orphan(job_id, b"queued", queue_of[key], None)
            depth.update({key: len(page) for key, page in pages.items()})


def _orphan(job_id: bytes, index: bytes, queue: bytes, score: bytes | None) -> Job:
    """Return the Job that stands for an index entry with no hash."""
    state = _REGISTRIES.get(index, State.READY)
    job = Job(text(job_id), None, None, text(queue), state, text(index), _GONE)
    job.error, job.obstacle = _GONE.detail, SkipReason.MISSING
    job.native = JobLocation(queue, None, score)
    return job
