"""Plans the undoing of an edit, for each job that is still as the edit left it."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from jobctl.backends.store import Store
from jobctl.batches import job_batches
from jobctl.model import PARKED, REPLACE, Job, Record, Selection, Skip, State
from jobctl.operations.edit import payload_digest
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.select import select_jobs
from jobctl.spill import Shelf

_MOVED_ON = "it has run, or has been changed, since the edit"
_ROUNDING = timedelta(seconds=1)


def plan_undo(store: Store, originals: Iterable[list[Job]], plan: Plan, progress: Progress) -> None:
    """`originals` are as the archive has them, each with what the edit left in its `native`."""
    shelf: Shelf[Job] = Shelf()
    names: set[str] = set()
    for batch in originals:
        shelf.put({job.id: job for job in batch})
        names.update(filter(None, (job.native["wire_name"] for job in batch)))
    stored = select_jobs(store, Selection(names=frozenset(names))) if names else ()
    for batch in job_batches(stored):
        was = shelf.take([job.id for job in batch])
        jobs = [job for job in batch if job.id in was]
        records, now, taken = store.dump(jobs), store.now(), []
        for job in jobs:
            if job.state is State.RUNNING:
                plan.skip(job.id, job.wire_name, Skip.CLAIMED, "a worker has taken it")
            elif job.id in records and _is_as_left(store, job, records[job.id], was[job.id], now):
                job.record = was[job.id].record
                taken.append(job)
            else:
                plan.skip(job.id, job.wire_name, Skip.CHANGED, _MOVED_ON)
        plan.take(plan.foresee(store, taken, REPLACE))
        progress(len(batch))
    for job in shelf:
        plan.skip(job.id, job.wire_name, Skip.CHANGED, _MOVED_ON)


def _is_as_left(store: Store, job: Job, record: Record, original: Job, now: datetime) -> bool:
    left: dict[str, Any] = original.native
    if job.state is State.READY or job.state in PARKED:
        # A job that has come due may no longer say when it was to.
        is_due_then = job.state in PARKED or not left["due_at"] or left["due_at"] <= now
    else:
        due = (job.due_at, left["due_at"])
        is_due_then = abs(due[0] - due[1]) <= _ROUNDING if all(due) else not any(due)
    return (
        is_due_then
        and (job.wire_name, job.queue) == (left["wire_name"], left["queue"])
        and (job.attempts, job.failed_at) == (original.attempts, original.failed_at)
        and (job.state in PARKED) == (original.state in PARKED)
        and (job.state is State.BLOCKED) == (original.state is State.BLOCKED)
        and payload_digest(store, record) == left["payload"]
    )
