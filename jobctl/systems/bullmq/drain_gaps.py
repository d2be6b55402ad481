"""Finds, for a drain, the BullMQ jobs that came and went, and what stays unseen."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from jobctl.backends import liveness
from jobctl.backends.counting import earliest, latest
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.redis import server_info, text
from jobctl.common.program import program
from jobctl.model import Count, State
from jobctl.systems.bullmq.bull_queues import BullHistory, read_histories
from jobctl.systems.bullmq.events import QueueEvents, Stall
from jobctl.systems.bullmq.keys import Namespace
from jobctl.systems.bullmq.recent import sightings
from jobctl.systems.bullmq.workers import fleet, is_listed

_IN_USE_FOR = timedelta(days=1)
_ROUNDING = timedelta(seconds=1)  # of the times in CLIENT LIST
_STALE = Gap(
    Unseen.QUEUES,
    "Nothing here shows a queue in use: no worker, and no event in the last day.",
    "Check --url and --namespace, or add --ignore unseen.",
)
_TRIMMED = Gap(
    Unseen.RECENT_ENQUEUES,
    "A queue's events do not reach back over the quiet period.",
    "Add --wait, raise the queue's streams.events.maxLen, or add --ignore unseen.",
)
_DELETED_BY_BULL = Gap(
    Unseen.RECENT_ENQUEUES,
    "A Bull queue has deleted jobs, and keeps no event to say when they came or what they were.",
    "Stop its producers and add --wait, keep its completed jobs, or add --ignore unseen.",
    is_enqueue=True,
)
_UNNAMED_DUPLICATE = Gap(
    Unseen.RECENT_ENQUEUES,
    "A producer has lately added a duplicate of a job that is gone, so its name is not known.",
    "Shorten --quiet-for, or add --ignore unseen.",
    is_enqueue=True,
)
_COPY = Gap(Unseen.RUNNING_JOBS, "Whether a worker that lost a stalled job is still running it.")
_FROZEN = (
    "A job was taken from a stalled worker, and one that is still connected has been idle since."
)


class Counters:
    """Remembers since when each queue's counter of ids has stood still, from poll to poll."""

    def __init__(self) -> None:
        self._seen: dict[bytes, tuple[int, datetime]] = {}

    def still_since(self, base: bytes, issued: int, now: datetime) -> datetime:
        """Return when this count was first seen. Nothing has been added to the queue since."""
        if base not in self._seen or self._seen[base][0] != issued:
            self._seen[base] = issued, now
        return self._seen[base][1]


def find_traces(
    space: Namespace,
    events: Mapping[bytes, QueueEvents],
    counters: Counters,
    names: frozenset[str],
    stored: list[Count],
) -> Evidence:
    """Return each name's last enqueue among the jobs that are gone, and what events do not show."""
    histories, now = read_histories(space), space.server.now()
    counts = [
        Count(name, version, State.FINISHED, queue=queue, last_enqueued_at=at)
        for name, version, queue, at in sightings(space, events, names=names)
    ]
    newest = latest(
        *(own.newest for own in events.values()), *(h.newest for h in histories.values())
    )
    is_in_use = (newest and now - newest < _IN_USE_FOR) or fleet(space).workers
    gaps = [] if is_in_use else [_STALE]
    gaps += _lost_job_gaps(space, _stalls(space, events, names, stored))
    gaps += _enqueue_gaps(events, histories, counters, now)
    return Evidence(counts, gaps)


def _enqueue_gaps(
    events: Mapping[bytes, QueueEvents],
    histories: Mapping[bytes, BullHistory],
    counters: Counters,
    now: datetime,
) -> list[Gap]:
    """Return a gap for each way in which enqueues are hidden, with the latest that it can hide."""
    hidden: dict[Gap, list[datetime | None]] = {
        _TRIMMED: [
            earliest(own.oldest, counters.still_since(base, own.issued, now))
            for base, own in events.items()
            if own.is_trimmed
        ],
        _DELETED_BY_BULL: [
            earliest(own.whole_since, counters.still_since(base, own.issued, now))
            for base, own in histories.items()
            if not own.is_whole
        ],
        _UNNAMED_DUPLICATE: [
            event.at
            for own in events.values()
            for event in own.duplicated.values()
            if not event.name
        ],
    }
    return [gap._replace(until=latest(*times)) for gap, times in hidden.items() if times]


def _stalls(
    space: Namespace,
    events: Mapping[bytes, QueueEvents],
    names: frozenset[str],
    stored: list[Count],
) -> dict[str, Stall]:
    """Return the last stall in each queue that has had a job of these names."""
    with_jobs, found = {each.queue for each in stored}, {}
    for base, own in events.items():
        if not own.last_stall:
            continue
        queue, added = space.queues[base].name, [*own.added.values(), *own.added_earlier]
        if queue in with_jobs or any(text(event.name or b"") in names for event in added):
            found[queue] = own.last_stall
    return found


def _lost_job_gaps(space: Namespace, stalls: dict[str, Stall]) -> list[Gap]:
    """Return a gap if a worker may go on with a job that it lost. BullMQ does not stop it."""
    if not stalls:
        return []
    found = fleet(space)
    for worker in found.workers:
        for queue in stalls.keys() & (worker.queues or ()):
            if worker.seen_at and worker.seen_at - _ROUNDING <= stalls[queue].at:
                step = f"Resume or stop it (see `{program()} workers`), or add --ignore unseen."
                return [Gap(Unseen.RUNNING_JOBS, _FROZEN, step)]
    now, node = space.server.now(), server_info.NodeStatus(space.server, space.prefix)
    # No connection of a frozen worker is open, so each stall stands for a silent worker.
    for stall in stalls.values():
        if not liveness.may_still_be_paused(stall.at, now):
            continue
        reason = liveness.other_cause_of_disconnect(node.facts(), stall.started_at + _ROUNDING)
        if not is_listed(found):
            reason = liveness.connection_hidden(server_info.CLIENT_LIST_ACCESS)
        if reason:
            return [liveness.may_be_paused("A worker that lost a stalled job", reason)]
    return [_COPY]
