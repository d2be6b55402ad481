"""Counts jobs, and adds counts together."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime
from operator import attrgetter
from typing import Any

from jobctl.model import Count, Job, SkipReason, State, Verdict

_kind = attrgetter("wire_name", "version", "state", "queue", "obstacle", "stalled", "reason")
_Key = tuple[str | None, int | None, State, str | None]


def tally(jobs: Iterable[Job], *, timed: bool = True) -> list[Count]:
    """Count jobs by wire name, version, state and queue.

    If `timed`, they must have their details.
    """
    if not timed:
        return merged(_count(number, *kind) for kind, number in Counter(map(_kind, jobs)).items())
    counts: dict[_Key, Count] = {}
    for job in jobs:
        key = (job.wire_name, job.version, job.state, job.queue)
        count = counts.get(key) or counts.setdefault(
            key, Count(*key[:3], queue=job.queue, via=job.via)
        )
        count.count += 1
        if job.obstacle or job.stalled or job.stuck or job.reason:
            _add_problems(count, job)
        if job.started_at and job.state is State.RUNNING:
            count.running_since = earliest(count.running_since, job.started_at)
        if since := job.due_at or job.enqueued_at:
            count.waiting_since = min(since, count.waiting_since or since)
        else:
            count.untimed = True
        if job.due_at:
            count.last_due_at = max(job.due_at, count.last_due_at or job.due_at)
        if job.enqueued_at:
            count.last_enqueued_at = max(job.enqueued_at, count.last_enqueued_at or job.enqueued_at)
    return list(counts.values())


def _add_problems(count: Count, job: Job) -> None:
    """Add a job to its count's totals of orphans, and of stalled, stuck and failing jobs."""
    count.orphans += job.obstacle is SkipReason.MISSING
    count.stalled += bool(job.stalled)
    count.stuck += bool(job.stuck)
    if job.state is State.RETRYING:
        count.unrouted += job.reason == Verdict.NO_HANDLER
        count.undecodable += job.reason == Verdict.UNDECODABLE


def _count(number: int, *kind: Any) -> Count:
    """Return the Count of `number` jobs that share the fields which `_kind` reads."""
    name, version, state, queue, obstacle, stalled, reason = kind
    count = Count(name, version, state, number, queue=queue)
    if obstacle is SkipReason.MISSING:
        count.orphans = number
    if stalled:
        count.stalled = number
    if state is State.RETRYING and reason == Verdict.NO_HANDLER:
        count.unrouted = number
    return count


def merged(counts: Iterable[Count]) -> list[Count]:
    """Return one count for each wire name, version, state and queue, by adding to the first."""
    totals: dict[_Key, Count] = {}
    for count in counts:
        total = totals.setdefault((count.wire_name, count.version, count.state, count.queue), count)
        if total is not count:
            total.count += count.count
            total.orphans += count.orphans
            total.stalled += count.stalled
            total.unrouted += count.unrouted
            total.undecodable += count.undecodable
            total.stuck += count.stuck
            total.running_since = earliest(total.running_since, count.running_since)
            total.untimed |= count.untimed
            total.waiting_since = earliest(total.waiting_since, count.waiting_since)
            total.last_due_at = latest(total.last_due_at, count.last_due_at)
            total.last_enqueued_at = latest(total.last_enqueued_at, count.last_enqueued_at)
    return list(totals.values())


def over_queues(counts: Iterable[Count]) -> list[Count]:
    """Return the counts with all queues added together."""
    return merged(replace(each, queue=None) for each in counts)


def count_nameless(counts: Iterable[Count], states: Collection[State]) -> int:
    """Return how many jobs in those states have a name that cannot be read. An orphan is no job."""
    unnamed = (each for each in counts if each.wire_name is None and each.state in states)
    return sum(each.count - each.orphans for each in unnamed)


def earliest(*times: datetime | None) -> datetime | None:
    return min(filter(None, times), default=None)


def latest(*times: datetime | None) -> datetime | None:
    return max(filter(None, times), default=None)
