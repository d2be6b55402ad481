"""Runs a change that saves each job in an archive before it touches the job."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path

from jobctl.backends.dispatch_conversion import with_stored_name
from jobctl.errors import JobctlError, WriteRefused
from jobctl.model import Job, Record, SkipReason
from jobctl.operations.archive import KEPT, job_line, mark_line
from jobctl.operations.change import STOPPED, ChangeRun
from jobctl.operations.journal import DONE, Journal
from jobctl.operations.jsonl_writer import DurableLines


def archive_for(journal: Journal) -> Path:
    """Return the default path of a run's archive, beside the journal."""
    name = f"{DONE[journal.action]}-{time.strftime('%Y%m%d-%H%M%S')}-{journal.run}.jsonl"
    return journal.file.path.with_name(name)


def saved_line(
    kind: str, source: Mapping[str, str], job: Job, record: Record, **more: object
) -> bytes:
    """Return a job's line in an archive.

    It has the stored name, so that a restore is right with any settings, and in any release.
    """
    if job.via:
        more["inner_name"] = job.wire_name
    return job_line(kind, source, with_stored_name(job), record, **more)


def save_and_apply(
    run: ChangeRun, batches: Iterable[list[Job]], line: Callable[[Job, Record], bytes], mark: str
) -> None:
    """Save each batch in the archive, change it, and record the changed ids under `mark`."""
    assert run.outcome.plan.archive
    with closing(DurableLines(run.outcome.plan.archive, new=True)) as archive:
        for jobs in batches:
            records = run.store.dump(jobs)
            saved = b"".join(line(job, records[job.id]) for job in jobs if job.id in records)
            # The receipt and the journal come first, so that they cover every job in the archive.
            run.begin(jobs, archive.path)
            try:
                archive.append(saved)
            except JobctlError:
                run.journal.write_outcome([], {job.id: STOPPED for job in jobs})
                raise
            left = _unsaved_skips(jobs, records, has_bundles=run.edit.has_bundles)
            try:
                done = [job.id for job in run.finish(jobs, left)]
            except WriteRefused:
                archive.append(mark_line(KEPT, [job.id for job in jobs]))
                raise
            marks = {mark: done, KEPT: sorted({job.id for job in jobs}.difference(done))}
            archive.append(b"".join(mark_line(kind, ids) for kind, ids in marks.items() if ids))


def _unsaved_skips(
    jobs: list[Job], records: Mapping[str, Record], *, has_bundles: bool
) -> dict[str, SkipReason]:
    """Return, by id, the skips of the jobs that have no record and of the rest of their bundles."""
    # An index entry without a body has nothing to save.
    unsaved = [j for j in jobs if j.id not in records and j.obstacle is not SkipReason.MISSING]
    changed = {job.id: SkipReason.CHANGED for job in unsaved}
    if not has_bundles:
        return changed
    broken = {job.bundle for job in unsaved if job.bundle}
    return {job.id: SkipReason.HELD_BACK for job in jobs if job.bundle in broken} | changed
