"""Reads BullMQ's recent past: completed jobs, names that only events show, and dropped jobs."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from jobctl.backends.counting import latest
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.recent import Recent, Sighting, sample_finished
from jobctl.backends.redis import paging, text
from jobctl.backends.redis.finished_sample import sample_keys
from jobctl.common.batches import BATCH, batched
from jobctl.model import Dropped
from jobctl.systems.bullmq.bull_queues import read_histories
from jobctl.systems.bullmq.events import Event, QueueEvents
from jobctl.systems.bullmq.keys import COMPLETED, Namespace
from jobctl.systems.bullmq.reader import Scan

_UNTRACED = Gap(Unseen.RECENT_ENQUEUES, "Some recent jobs may have left no event, and be gone.")


def read_recent(space: Namespace, events: Mapping[bytes, QueueEvents], since: datetime) -> Recent:
    """Return a sample of the completed jobs, and the names of the jobs that were not kept."""
    server = space.server
    indexes = {base + COMPLETED: base for base in space.queues}
    keys, gaps = sample_keys(server, indexes, ("name", "timestamp"), since)
    sample = sample_finished(Scan(space, details=True).jobs_at(keys), since, server.now())
    if not _shows_every_job(space, events, since):
        gaps.append(_UNTRACED)
    return sample._replace(sightings=sightings(space, events, since), gaps=gaps)


def sightings(
    space: Namespace,
    events: Mapping[bytes, QueueEvents],
    since: datetime | None = None,
    names: frozenset[str] = frozenset(),
) -> list[Sighting]:
    """Return the last enqueue of each name in each queue, among those that left no stored job."""

    def is_wanted(event: Event) -> bool:
        if not event.name or (names and text(event.name) not in names):
            return False
        return not since or _is_since(event, since)

    added = (
        (base, member, event)
        for base, own in events.items()
        for member, event in own.added.items()
        if is_wanted(event)
    )
    unstored = list(_gone(space, added))
    for base, own in events.items():
        others = filter(is_wanted, [*own.duplicated.values(), *own.added_earlier])
        unstored += [(base, event) for event in others]
    last: dict[tuple[str, str], datetime | None] = {}
    for base, event in unstored:
        kind = text(event.name or b""), space.queues[base].name
        last[kind] = latest(last.get(kind), event.at)
    # An event has no version, so it counts against every version.
    return [Sighting(name, None, queue, at) for (name, queue), at in last.items() if at]


def dropped(
    space: Namespace, events: Mapping[bytes, QueueEvents], since: datetime
) -> list[Dropped] | None:
    """Count by name the jobs that failed to route or decode, and that `removeOnFail` deleted.

    Return None if none is seen, but some may have left no event.
    """
    rejected = (
        (base, member, event)
        for base, own in events.items()
        for member, event in own.rejected.items()
        if _is_since(event, since)
    )
    lost = [event for _, event in _gone(space, rejected)]
    lost += [e for own in events.values() for e in own.rejected_earlier if _is_since(e, since)]
    if lost or _shows_every_job(space, events, since):
        return _count_by_name(lost)
    return None


def deleted_failures(
    space: Namespace, events: Mapping[bytes, QueueEvents], since: datetime
) -> list[Dropped]:
    """Count by name the jobs that failed with any other error, and that `removeOnFail` deleted."""
    failed = (
        (base, member, event)
        for base, own in events.items()
        for member, event in own.failed.items()
        if _is_since(event, since)
    )
    return _count_by_name(event for _, event in _gone(space, failed))


def _count_by_name(events: Iterable[Event]) -> list[Dropped]:
    by_name: dict[str | None, Dropped] = {}
    for event in events:
        name = text(event.name) if event.name else None
        _, number, last_at = by_name.get(name, Dropped(name, 0, None))
        by_name[name] = Dropped(name, number + 1, latest(last_at, event.at))
    return list(by_name.values())


def _shows_every_job(
    space: Namespace, events: Mapping[bytes, QueueEvents], since: datetime
) -> bool:
    """Return whether every job that was added since then has an event or is still stored."""
    starts = [own.oldest for own in events.values() if own.is_trimmed]
    starts += [own.whole_since for own in read_histories(space).values() if not own.is_whole]
    return all(start and start <= since for start in starts)


def _gone(
    space: Namespace, jobs: Iterable[tuple[bytes, bytes, Event]]
) -> Iterator[tuple[bytes, Event]]:
    """Yield the base and the event of each job that is no longer stored."""
    for some in batched(jobs, 5 * BATCH):
        absent = paging.absent(space.server, [base + member for base, member, _ in some])
        yield from ((base, event) for base, member, event in some if base + member in absent)


def _is_since(event: Event, since: datetime) -> bool:
    return (event.at or since) >= since
