"""Checks that the workers can take some jobs: before a change, and while it runs."""

import time
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import NamedTuple

from jobctl.backends.store import Store
from jobctl.errors import StoreDown
from jobctl.model import Job, Selection, Skip, SkipReason, Verdict
from jobctl.operations.change import Stop
from jobctl.operations.filters import select_counts
from jobctl.operations.verdicts import check_jobs
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker

_POLL = 1.0
ASK_AGAIN_AFTER = 10.0  # seconds


class JobKind(NamedTuple):
    """All that decides whether a worker can take a job."""

    queue: str | None
    wire_name: str | None
    version: int | None


def missing_worker(deployed: WorkersChecker, queue: str | None) -> Skip | None:
    """Return a skip if no live worker is seen to read the queue."""
    if deployed.readers(queue):
        return None
    unseen = f". {deployed.fleet.gap}" if deployed.fleet.gap else ""
    return Skip(SkipReason.NO_WORKER, f"no live worker is seen to read '{queue}'{unseen}")


def worker_skip(deployed: WorkersChecker, kind: JobKind, *, needs_workers: bool) -> Skip | None:
    """Return why such a job should not move yet. With `needs_workers`, a doubt is reason enough."""
    if needs_workers and (missing := missing_worker(deployed, kind.queue)):
        return missing
    if reason := deployed.dropping(kind.queue, kind.wire_name) or deployed.lacking(*kind):
        return Skip(SkipReason.OLD_WORKER, reason)
    if not needs_workers:
        return None
    for worker in deployed.starting:
        if kind.queue is None or worker.reads(kind.queue):
            return Skip(SkipReason.OLD_WORKER, f"{worker.id} has not published its manifest yet")
    # Where no worker publishes, being live is all that any can show.
    publishing = [deployed.publishes(each) for each in deployed.readers(kind.queue)]
    if any(publishing) and (deployed.fleet.gap or not all(publishing)):
        return Skip(
            SkipReason.OLD_WORKER, f"a worker that may read '{kind.queue}' publishes no manifest"
        )
    return None


def await_workers(
    store: Store,
    code: Checker | None,
    selection: Selection,
    limit: timedelta,
    report: Callable[[str], None],
    *,
    may_ask: bool,
) -> None:
    """Wait until the live workers can all take the selected jobs, or time is up."""
    deadline = time.monotonic() + limit.total_seconds()
    counts = select_counts(store, selection, by_queue=True)
    named = (each for each in counts if each.wire_name)
    kinds = [JobKind(each.queue, each.via or each.wire_name, each.version) for each in named]
    if code:  # no deploy of this code will take the jobs that it refuses itself
        check_results = check_jobs(store, code, [Job.bare(*kind[1:]) for kind in kinds])
        hopeful = (Verdict.OK, Verdict.UNCHECKED)
        kinds = [
            kind for kind, got in zip(kinds, check_results, strict=True) if got.verdict in hopeful
        ]
    # A worker is seen a moment before its guard's first record, so one clear look is not enough.
    clear_looks = 0
    while kinds and time.monotonic() < deadline:
        try:
            deployed = WorkersChecker(store, may_ask=may_ask)
            skips = (worker_skip(deployed, kind, needs_workers=True) for kind in kinds)
            first = next(filter(None, skips), None)
            clear_looks = 0 if first else clear_looks + 1
            if first:
                report(f"Waiting: {str(first.detail).rstrip('.')}.")
        except StoreDown as error:  # a deploy may restart the store
            clear_looks = 0
            report(f"Waiting. {error}")
        if clear_looks == 2:
            break
        time.sleep(max(0, min(_POLL, deadline - time.monotonic())))
        store.renew()


class OldWorkerWatch:
    """Stops a slow change if a worker that would throw its jobs away has started since the plan."""

    def __init__(self, store: Store, kinds: Collection[JobKind], asked_at: float) -> None:
        self._store, self._kinds = store, kinds
        self._next_check = asked_at + ASK_AGAIN_AFTER

    def check(self) -> None:
        """Raise Stop if a worker says that it lacks a name. One that is too busy to say passes."""
        began = time.monotonic()
        if not self._kinds or began < self._next_check:
            return
        deployed = WorkersChecker(self._store, may_ask=True)
        for queue, name, _ in self._kinds:
            # With no version, only what the workers have answered counts.
            if reason := deployed.lacking(queue, name, None):
                raise Stop(f"An old worker now reads '{queue}', and lacks {name}: {reason}.")
        now = time.monotonic()
        self._next_check = now + max(ASK_AGAIN_AFTER, 5 * (now - began))
