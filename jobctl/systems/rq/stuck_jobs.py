"""Finds the jobs that cannot run until someone acts."""

import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from jobctl.backends.redis import Command, RedisServer, paging, text
from jobctl.common.batches import BATCH
from jobctl.systems.rq.indexes import Indexes
from jobctl.systems.rq.keys import FAILURE_FIELD, PARKED_STATUSES, Keys, read_time

# Longer queues are not searched, since their ids are held in memory and LPOS walks the list.
_LONGEST_QUEUE = 10_000
_MOST_IDS = 100_000
_FEW = 3  # jobs that are looked up one by one
_TO_START = 0.5  # seconds in which a worker that has popped a job gets to say so
_TO_RELEASE = timedelta(seconds=10)  # in which a worker releases the children of a failed job

_LOST = (
    "It is queued but in no queue, as after a worker's crash. Enqueue it with Queue.enqueue_job."
)
_NO_PARENT = "It waits for jobs that have finished or are gone, so nothing will release it."


class _Parent(NamedTuple):
    """Fields of a parent's hash. All are None if it is gone."""

    status: bytes | None
    ended_at: bytes | None
    guard_record: bytes | None


class StuckJobs:
    """Tells which of one read's jobs are stuck. Each finding is confirmed, since jobs move."""

    def __init__(self, server: RedisServer, keys: Keys, indexes: Indexes) -> None:
        self._server, self._keys, self._indexes = server, keys, indexes

    def among_deferred(self, ids: list[bytes]) -> dict[bytes, str]:
        """Return, by id, why each of these deferred jobs will not be released, if it will not."""
        if not ids:
            return {}
        parents_of = self._parents(ids)
        # After the parents, so that a job which one has just released is seen to have moved.
        own = self._fields(ids, "status", "allow_dependency_failures")
        reasons = {
            job_id: self._why_deferred(parents_of[job_id], may_fail=may_fail == b"1")
            for job_id, (status, may_fail) in own.items()
            if status == b"deferred"
        }
        return {job_id: reason for job_id, reason in reasons.items() if reason}

    def _parents(self, ids: list[bytes]) -> dict[bytes, dict[bytes, _Parent]]:
        """Return the parents of each job, by their ids."""
        child_of = {self._keys.relatives(each)[1]: each for each in ids}
        parent_ids: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for pages in paging.sets(self._server, child_of):
            for key, page in pages.items():
                parent_ids[child_of[key]] += page
        distinct = list({each for some in parent_ids.values() for each in some})
        rows = self._fields(distinct, "status", "ended_at", FAILURE_FIELD)
        return {i: {each: _Parent(*rows[each]) for each in sorted(parent_ids[i])} for i in ids}

    def _why_deferred(self, parents: Mapping[bytes, _Parent], *, may_fail: bool) -> str | None:
        """Return why a job with these parents stays deferred, or None if it is only waiting."""
        ended = {None, b"finished", *PARKED_STATUSES}
        for parent_id, parent in parents.items():
            if parent.status == b"canceled":
                return f"It waits for the job {text(parent_id)}, which was cancelled."
            if parent.status == b"stopped" or (parent.status == b"failed" and not may_fail):
                return f"It waits for the job {text(parent_id)}, which is parked."
        if any(parent.status not in ended for parent in parents.values()):
            return None
        # A job that a guard has quarantined has not failed, and releases no child.
        for parent_id, parent in parents.items():
            if parent.status == b"failed" and parent.guard_record:
                return f"It waits for the job {text(parent_id)}, which is parked."
        last = max(filter(None, (read_time(p.ended_at) for p in parents.values())), default=None)
        return None if last and last > self._releasing_since else _NO_PARENT

    @cached_property
    def _releasing_since(self) -> datetime:
        return self._server.now() - _TO_RELEASE

    def among_queued(self, queue_of: Mapping[bytes, bytes]) -> dict[bytes, str]:
        """Return, by id, a reason for each of these queued jobs that its queue does not list."""
        short = {i: queue for i, queue in queue_of.items() if queue not in self._long_queues}
        if len(short) > _FEW:
            short = {i: q for i, q in short.items() if i not in self._listed}
        lost = self._unlisted(short)
        # A worker of several queues pops a job before it records it anywhere.
        if lost and len(lost) <= self._server.call("SCARD", self._keys.of(b"workers")):
            time.sleep(_TO_START)
            lost = self._unlisted(lost)
        return dict.fromkeys(lost, _LOST)

    @cached_property
    def _lengths(self) -> dict[bytes, int]:
        queues = self._indexes.queues
        lengths = self._server.each("LLEN", [self._keys.queue + queue for queue in queues])
        return {queue: length or 0 for queue, length in zip(queues, lengths, strict=True)}

    @cached_property
    def _long_queues(self) -> set[bytes]:
        """The queues that are not searched."""
        total, long = 0, set()
        for queue in sorted(self._lengths, key=self._lengths.__getitem__):
            total += self._lengths[queue]
            if self._lengths[queue] > _LONGEST_QUEUE or total > _MOST_IDS:
                long.add(queue)
        return long

    @cached_property
    def _listed(self) -> set[bytes]:
        """The ids that the short queues held at about one moment."""
        commands: list[Command] = [
            ("LRANGE", self._keys.queue + queue, start, start + BATCH - 1)
            for queue, length in self._lengths.items()
            if queue not in self._long_queues
            for start in range(0, length, BATCH)
        ]
        return {each for page in self._server.pipeline(commands) for each in page or ()}

    def _unlisted(self, queue_of: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        """Return those of the jobs that are still queued, and in no list now."""
        keys = self._keys
        commands: list[Command] = []
        for job_id, queue in queue_of.items():
            # In the order in which a job moves.
            commands += (
                ("LPOS", keys.queue + queue, job_id, "RANK", -1, "MAXLEN", _MOST_IDS),
                ("LPOS", keys.of(b"queue", queue, b"intermediate"), job_id),
                ("HMGET", keys.job + job_id, "status", "origin"),
            )
        replies = iter(self._server.pipeline(commands))
        found = zip(queue_of.items(), replies, replies, replies, strict=True)
        return {
            job_id: queue
            for (job_id, queue), place, claim, fields in found
            if place is None and claim is None and fields == [b"queued", queue]
        }

    def _fields(self, ids: list[bytes], *names: str) -> dict[bytes, list[bytes | None]]:
        """Return these fields of each job's hash, by id."""
        batches = self._server.stream("HMGET", (self._keys.job + each for each in ids), *names)
        rows = (row or [None] * len(names) for _, some in batches for row in some)
        return dict(zip(ids, rows, strict=True))
