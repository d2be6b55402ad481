"""Puts parked or stalled jobs back, at a pace, and stops if they are parked again."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain, islice

from jobctl.backends.store import Store
from jobctl.common.batches import BATCH, job_batches, read_ahead
from jobctl.common.disk_collections import IdCounter
from jobctl.common.formatting import format_duration, pluralize
from jobctl.errors import UsageError
from jobctl.model import IN_FLIGHT, PARKED, REQUEUE, Edit, Job, Selection, State
from jobctl.operations.change import ChangeRun, Stop
from jobctl.operations.change_preconditions import Conditions, Preconditions
from jobctl.operations.journal import Journal
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.requeue_plan import TRIES_A_DAY, RequeuePlanner
from jobctl.operations.unserved_queues import (
    pause_advice,
    paused_queues,
    waiting_notes,
)
from jobctl.operations.wait_for_workers import OldWorkerWatch

_WATCH_EVERY = 0.5  # seconds
SHORTEST_WATCH = 1.0
_WATCHED = 400  # moved jobs, evenly spread
_FEWEST_BOUNCES = 10  # fewer prove nothing about the rest
_CAME_BACK = PARKED | {State.RETRYING}


@dataclass(frozen=True)
class Pace:
    """How fast a requeue goes, and how many canary jobs it tries first."""

    per_second: float | None = None
    canary: int = 0
    canary_wait: timedelta = timedelta(minutes=5)


@dataclass
class Requeue:
    """The change that makes parked or stalled jobs ready to run again."""

    selection: Selection
    conditions: Conditions
    tries_a_day: int = TRIES_A_DAY
    pace: Pace = Pace()
    edit: Edit = REQUEUE
    wait: Callable[[], None] = lambda: None  # comes before the plan
    _old_workers: OldWorkerWatch = field(init=False)  # set by `plan`
    action = "requeue"

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        traits, resets, plan = store.traits, self.edit.reset_attempts, Plan()
        if resets and not traits.can_reset_attempts:
            raise UsageError(
                f"{traits.system} does not allow --reset-attempts. "
                f"Without it, each job gets {traits.runs_after_requeue}."
            )
        self.wait()
        preconditions = Preconditions(store, self.conditions, plan)
        planner = RequeuePlanner(
            store, self.edit, plan, preconditions, journal, self.tries_a_day, self.conditions.limit
        )
        planner.make(self.selection, progress)
        self._old_workers = preconditions.watch()
        if plan.size:
            runs = "a fresh retry budget" if resets else traits.runs_after_requeue
            if resets or not self.edit.takes_back:
                plan.notes.append(f"Each job gets {runs}.")
            plan.notes += preconditions.caveats
            workers = preconditions.deployed if self.conditions.force else preconditions.asked
            for text in waiting_notes(store, workers.fleet, plan.queues):
                plan.note(text)
        return plan

    def carry_out(self, run: ChangeRun) -> None:
        watch = _BounceWatch(run)
        try:
            _move(run, self.pace, watch, self._old_workers)
        except Stop:
            watch.finish()
            raise
        watch.finish()


def _move(run: ChangeRun, pace: Pace, watch: "_BounceWatch", old_workers: OldWorkerWatch) -> None:
    """Requeue the plan's jobs batch by batch, and wait for the canaries after the first few."""
    canaries: list[Job] = []
    wanted, done = pace.canary, 0

    def most() -> int:
        return wanted - len(canaries) if wanted else BATCH

    for jobs in run.paced(pace.per_second, most):
        watch.check()
        old_workers.check()
        watch.add(jobs, moved := run.apply(jobs))
        done += len(jobs)
        if wanted:
            canaries += moved
            if len(canaries) >= wanted or done == run.outcome.plan.size:
                _await_canaries(run, canaries, pace.canary_wait)
                wanted = 0


def _await_canaries(run: ChangeRun, canaries: list[Job], limit: timedelta) -> None:
    """Wait until the canary jobs have finished. Raise Stop if one fails, or time is up."""
    run.operator.tell(
        f"Waiting up to {format_duration(limit)} for {pluralize(len(canaries), 'canary job')}."
    )
    deadline = time.monotonic() + limit.total_seconds()
    # A job can be out of sight for a moment between two states, so gone must be seen to last.
    passes_needed = passes_left = run.store.traits.drain_passes
    while True:
        states = [
            state
            for batch in job_batches(canaries)
            for state in run.store.states(batch).values()
            if state is not State.FINISHED
        ]
        if back := sum(state in _CAME_BACK for state in states):
            raise Stop(f"{back} of {pluralize(len(canaries), 'canary job')} failed again.")
        passes_left = passes_needed if states else passes_left - 1
        if not passes_left:
            return
        if states and time.monotonic() >= deadline:
            advice = "Check that one serves the queue, or raise --canary-wait."
            if paused := paused_queues(run.store, {job.queue for job in canaries}):
                advice = pause_advice(run.store.traits, paused)
            raise Stop(
                f"Workers did not finish {pluralize(len(states), 'canary job')} in "
                f"{format_duration(limit)}. {advice}"
            )
        run.pause(0.2)


class _BounceWatch:
    """Detects requeued jobs that are parked again: in a sample during the run, then in all."""

    def __init__(self, run: ChangeRun) -> None:
        self._store, self._outcome = run.store, run.outcome
        # The moved jobs are the first `_tried` of the plan, but for those that were left.
        self._tried = 0
        self._left = IdCounter()
        self._sample: list[Job] = []
        self._stride = 1
        self._seen = 0
        self._began = time.monotonic()
        self._next_check = self._began + _WATCH_EVERY

    def add(self, tried: list[Job], moved: list[Job]) -> None:
        """Record a batch, and keep an evenly spread sample of the moved jobs."""
        self._tried += len(tried)
        if len(moved) < len(tried):
            self._left.add(list({job.id for job in tried} - {job.id for job in moved}))
        self._sample += moved[-self._seen % self._stride :: self._stride]
        self._seen += len(moved)
        while len(self._sample) > _WATCHED:
            self._sample = self._sample[::2]
            self._stride *= 2

    def check(self) -> None:
        """Raise Stop if most of the sampled jobs that workers have tried are parked again."""
        began = time.monotonic()
        if began < self._next_check or len(self._sample) < _FEWEST_BOUNCES:
            return
        states = list(self._store.states(self._sample).values())
        parked = sum(state in PARKED for state in states)
        finished = len(self._sample) - sum(state is not State.FINISHED for state in states)
        if parked >= _FEWEST_BOUNCES and parked > finished:
            raise Stop(
                "Most of the requeued jobs are parked again. Is an old worker still running?"
            )
        now = time.monotonic()
        self._next_check = now + max(_WATCH_EVERY, 10 * (now - began))

    def finish(self) -> None:
        """Count in the outcome the moved jobs that are parked again, or still waiting."""
        self._wait_for_bounces()
        states = Counter(self._states_of_all())
        self._outcome.bounced = sum(states[state] for state in PARKED)
        self._outcome.waiting = sum(states[state] for state in IN_FLIGHT)

    def _wait_for_bounces(self) -> None:
        """Wait briefly after a short run, so that workers have time to park a job again."""
        while self._sample and time.monotonic() < self._began + SHORTEST_WATCH:
            if IN_FLIGHT.isdisjoint(self._store.states(self._sample).values()):
                return
            time.sleep(0.1)

    def _states_of_all(self) -> Iterator[State]:
        """Yield the present state of each moved job that is still in the store."""
        tried = islice(chain.from_iterable(self._outcome.plan.batches), self._tried)
        for jobs in read_ahead(job_batches(tried)):
            left = self._left.counts([job.id for job in jobs])
            if moved := [job for job in jobs if job.id not in left] if left else jobs:
                yield from self._store.states(moved).values()
