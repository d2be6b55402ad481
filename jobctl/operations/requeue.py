"""Carries out a requeue's plan, at a pace, and stops if the jobs come back."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import chain, islice

from jobctl.backends.store import BATCH
from jobctl.batches import batched, read_ahead
from jobctl.errors import JobctlError
from jobctl.model import IN_FLIGHT, PARKED, Job, State
from jobctl.operations.change import Change, Stop
from jobctl.operations.plan import Plan
from jobctl.spill import IdTally
from jobctl.values import counted, spoken

_WATCH_EVERY = 0.5  # seconds
SHORTEST_WATCH = 1.0
_WATCHED = 400  # moved jobs, evenly spread
_FEWEST_BOUNCES = 10  # fewer prove nothing about the rest
_CAME_BACK = PARKED | {State.RETRYING}


@dataclass(frozen=True)
class Pace:
    per_second: float | None = None
    canary: int = 0
    canary_wait: timedelta = timedelta(minutes=5)
    reset_attempts: bool = False


def requeue(change: Change, plan: Plan, pace: Pace) -> None:
    store, outcome = change.store, change.outcome
    watch = _BounceWatch(change, plan)
    canaries: list[Job] | None = [] if pace.canary else None
    size = min(BATCH, math.ceil(pace.per_second / 20)) if pace.per_second else BATCH
    due = time.monotonic()
    done = 0

    def next_size() -> int:
        return size if canaries is None else min(size, pace.canary - len(canaries))

    with change.accounted():
        for planned in read_ahead(plan.batches):
            while planned:
                jobs, planned = _cut(planned, next_size())
                change.pause(due - time.monotonic())
                watch.look()
                moved = change.apply(
                    jobs, partial(store.requeue, jobs, reset_attempts=pace.reset_attempts)
                )
                done += len(jobs)
                watch.add(jobs, moved)
                if canaries is not None:
                    canaries += moved
                    if len(canaries) >= pace.canary or done == plan.size:
                        _await_canaries(change, canaries, pace.canary_wait)
                        canaries = None
                if pace.per_second:
                    # Time lost to a slow store is not made up in a burst.
                    due = max(due + len(jobs) / pace.per_second, time.monotonic())
    if outcome.error is None:
        try:
            watch.linger()
            states = Counter(watch.states_of_all())
            outcome.bounced = sum(states[state] for state in PARKED)
            outcome.waiting = sum(states[state] for state in IN_FLIGHT)
        except JobctlError as error:
            outcome.error = error


def _cut(jobs: list[Job], size: int) -> tuple[list[Job], list[Job]]:
    """The first `size` jobs, and more where that would split a bundle."""
    while size < len(jobs) and jobs[size].bundle and jobs[size].bundle == jobs[size - 1].bundle:
        size += 1
    return jobs[:size], jobs[size:]


def _await_canaries(change: Change, canaries: list[Job], limit: timedelta) -> None:
    change.announce(f"Waiting up to {spoken(limit)} for {counted(len(canaries), 'canary job')}.")
    deadline = time.monotonic() + limit.total_seconds()
    # A job can be out of sight for a moment between two states, so gone must be seen to last.
    passes_needed = passes_left = change.store.traits.drain_passes
    while True:
        states = [
            state
            for batch in batched(canaries, BATCH)
            for state in change.store.states(batch).values()
            if state is not State.FINISHED
        ]
        if back := sum(state in _CAME_BACK for state in states):
            raise Stop(f"{back} of {counted(len(canaries), 'canary job')} failed again.")
        passes_left = passes_needed if states else passes_left - 1
        if not passes_left:
            return
        if states and time.monotonic() >= deadline:
            raise Stop(
                f"Workers did not finish {counted(len(states), 'canary job')} in {spoken(limit)}. "
                "Check that one serves the queue, or raise --canary-wait."
            )
        change.pause(0.2)


class _BounceWatch:
    """Follows the moved jobs: a sample of them during the run, and all at its end."""

    def __init__(self, change: Change, plan: Plan) -> None:
        self._store = change.store
        # The moved jobs are the first `_tried` of the plan, but for those that were left.
        self._plan = plan
        self._tried = 0
        self._left = IdTally()
        self._sample: list[Job] = []
        self._stride = 1
        self._seen = 0
        self._began = time.monotonic()
        self._next_look = self._began + _WATCH_EVERY

    def add(self, tried: list[Job], moved: list[Job]) -> None:
        self._tried += len(tried)
        if len(moved) < len(tried):
            self._left.add(list({job.id for job in tried} - {job.id for job in moved}))
        self._sample += moved[-self._seen % self._stride :: self._stride]
        self._seen += len(moved)
        while len(self._sample) > _WATCHED:
            self._sample = self._sample[::2]
            self._stride *= 2

    def look(self) -> None:
        """Stop if most of the jobs that workers have got to are parked again."""
        began = time.monotonic()
        if began < self._next_look or len(self._sample) < _FEWEST_BOUNCES:
            return
        states = list(self._store.states(self._sample).values())
        parked = sum(state in PARKED for state in states)
        finished = len(self._sample) - sum(state is not State.FINISHED for state in states)
        if parked >= _FEWEST_BOUNCES and parked > finished:
            raise Stop(
                "Most of the requeued jobs are parked again. Is an old worker still running?"
            )
        now = time.monotonic()
        self._next_look = now + max(_WATCH_EVERY, 10 * (now - began))

    def linger(self) -> None:
        """A short run would otherwise end before any worker could send a job back."""
        while self._sample and time.monotonic() < self._began + SHORTEST_WATCH:
            if IN_FLIGHT.isdisjoint(self._store.states(self._sample).values()):
                return
            time.sleep(0.1)

    def states_of_all(self) -> Iterator[State]:
        tried = islice(chain.from_iterable(self._plan.batches), self._tried)
        for jobs in read_ahead(batched(tried, BATCH)):
            left = self._left.counts([job.id for job in jobs])
            if moved := [job for job in jobs if job.id not in left] if left else jobs:
                yield from self._store.states(moved).values()
