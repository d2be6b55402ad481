"""Answers `jobctl queues`: each queue with its jobs, its workers and whether it is paused."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jobctl.backends.counting import earliest
from jobctl.backends.gaps import Answer, Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.store import Store
from jobctl.model import EVERY_QUEUE, PARKED, UNFINISHED, Count, Selection, State, WorkerState
from jobctl.operations.filters import gaps_in
from jobctl.operations.unserved_queues import QueueCoverage, due_queues, queue_coverage

STATES = tuple(state for state in State if state in UNFINISHED)
_ABOUT_SCHEDULES = (Unseen.SCHEDULES, Unseen.STORED_SCHEDULES)


@dataclass(frozen=True)
class QueueRow:
    """One queue. None means unknown."""

    name: str | None  # None gathers the jobs whose queue the store does not show
    is_paused: bool | None
    workers: int | None  # the live ones that read it
    counts: dict[State, int | None]  # of every unfinished state
    oldest_ready_at: datetime | None  # None too if no job is ready

    @property
    def document(self) -> dict[str, Any]:
        """The row as `--json` prints it."""
        return {
            "name": self.name,
            "paused": self.is_paused,
            "workers": self.workers,
            "counts": {state.value: number for state, number in self.counts.items()},
            "oldest_ready_at": self.oldest_ready_at,
        }


@dataclass(frozen=True)
class QueueOverview:
    """Every queue of a store."""

    rows: list[QueueRow]  # by name
    coverage: QueueCoverage  # of the queues that have ready jobs
    cannot_see: list[str]


def list_queues(
    store: Store, counts: list[Count] | None = None, fleet: Fleet | None = None
) -> QueueOverview:
    """Return each queue that a job, a worker or the store itself names.

    A caller that has read the fleet, or timed counts of all unfinished jobs by queue, passes them.
    """
    if counts is None:
        counts = store.counts(Selection(), timed=True)
    if fleet is None:
        fleet = store.fleet()
    by_queue: dict[str | None, list[Count]] = defaultdict(list)
    for each in counts:
        if each.count and each.state in UNFINISHED:
            by_queue[each.queue].append(each)
    pauses: dict[str | None, bool | None] = {each.name: each.is_paused for each in store.queues()}
    names = {*by_queue, *pauses, *queues_of_workers(fleet)}
    hidden, unseen_pauses = _hidden_states(store), gaps_in(store, Answer.PAUSED_LIST)
    rows = [
        QueueRow(
            name,
            pauses.get(name, None if unseen_pauses else False),
            _live_workers(fleet, name),
            _counts_by_state(by_queue[name], hidden),
            _oldest_ready(by_queue[name]),
        )
        for name in sorted(names, key=lambda name: (name is None, name))
    ]
    gaps = [*gaps_in(store, Answer.STATUS), *unseen_pauses, *([fleet.gap] if fleet.gap else [])]
    notes = [note_on(gap) for gap in gaps if gap.unseen not in _ABOUT_SCHEDULES]
    paused = [str(row.name) for row in rows if row.is_paused]
    coverage = queue_coverage(fleet, due_queues(counts), paused)
    return QueueOverview(rows, coverage, list(dict.fromkeys(notes)))


def note_on(gap: Gap) -> str:
    """Return a gap's text, to print under a count of all jobs.

    A system that keeps no parked jobs hides none now, so the step to make it keep them is left out.
    """
    return gap.what if gap.unseen is Unseen.PARKED_JOBS else str(gap)


def queues_of_workers(fleet: Fleet) -> set[str]:
    """Return the queues that workers name."""
    return {queue for worker in fleet.workers for queue in worker.queues or ()} - {EVERY_QUEUE}


def _hidden_states(store: Store) -> set[State]:
    """Return the states in which the store may have more jobs than it shows."""
    hidden = set()
    if gaps_in(store, Answer.RUNNING_COUNT):
        hidden.add(State.RUNNING)
    if gaps_in(store, Answer.PARKED_LIST):
        hidden |= PARKED
    return hidden


def _counts_by_state(counts: list[Count], hidden: set[State]) -> dict[State, int | None]:
    totals: Counter[State] = Counter()
    for each in counts:
        totals[each.state] += each.count
    return {state: totals[state] or (None if state in hidden else 0) for state in STATES}


def _oldest_ready(counts: list[Count]) -> datetime | None:
    ready = [each for each in counts if each.state is State.READY]
    if any(each.untimed for each in ready):
        return None
    return earliest(*(each.waiting_since for each in ready))


def _live_workers(fleet: Fleet, queue: str | None) -> int | None:
    """Return how many live workers read the queue, or None if none is seen and one may."""
    if queue is None:
        return None
    readers = [each for each in fleet.live if each.reads(queue) is not False]
    certain = sum(each.state is WorkerState.LIVE and bool(each.reads(queue)) for each in readers)
    return certain or (None if readers or fleet.gap else 0)
