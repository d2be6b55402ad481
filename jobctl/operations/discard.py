"""Deletes parked jobs once they are safely on disk."""

from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path

from jobctl.backends.store import BATCH, Store
from jobctl.batches import batched
from jobctl.model import Job, Selection, Skip
from jobctl.operations.archive import DELETED, KEPT, SAVED, job_line, mark_line
from jobctl.operations.change import Change
from jobctl.operations.lines import DurableLines
from jobctl.operations.plan import Plan, candidates
from jobctl.operations.progress import Progress, unwatched


def plan_discard(
    store: Store, selection: Selection, limit: int | None, progress: Progress = unwatched
) -> Plan:
    plan = Plan()
    for jobs in batched(islice(candidates(store, selection, plan), limit), BATCH):
        protected = store.protected(jobs)
        for job in jobs:
            if job.id in protected:
                plan.skip(job.id, job.wire_name, Skip.PROTECTED, protected[job.id])
        plan.take([job for job in jobs if job.id not in protected])
        progress(len(jobs))
    return plan


def discard(change: Change, plan: Plan, path: Path) -> None:
    with change.accounted(), closing(DurableLines(path, new=True)) as archive:
        for jobs in plan.batches:
            change.pause()
            _discard_batch(change, jobs, archive)


def _discard_batch(change: Change, jobs: list[Job], archive: DurableLines) -> None:
    records = change.store.dump(jobs)
    source = change.journal.store
    archive.append(
        b"".join(job_line(SAVED, source, job, records[job.id]) for job in jobs if job.id in records)
    )
    # An index entry without a body has nothing to save.
    saved = [job for job in jobs if job.id in records or job.obstacle is Skip.MISSING]
    skipped = dict.fromkeys({job.id for job in jobs} - {job.id for job in saved}, Skip.CHANGED)

    def delete() -> Mapping[str, Skip]:
        skipped.update(change.store.discard(saved) if saved else {})
        return skipped

    deleted = change.apply(jobs, delete, archive=str(archive.path))
    marks = ((DELETED, [job.id for job in deleted]), (KEPT, list(skipped)))
    archive.append(b"".join(mark_line(kind, ids) for kind, ids in marks if ids))
