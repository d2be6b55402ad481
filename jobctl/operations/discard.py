"""Deletes parked jobs once they are safely on disk."""

import time
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from jobctl.backends.store import Store
from jobctl.batches import job_batches
from jobctl.model import DISCARD, Selection, Skip
from jobctl.operations.archive import DELETED, KEPT, SAVED, job_line, mark_line
from jobctl.operations.change import Run
from jobctl.operations.journal import Journal
from jobctl.operations.lines import DurableLines
from jobctl.operations.plan import Plan, candidates
from jobctl.operations.progress import Progress


@dataclass
class Discard:
    selection: Selection
    limit: int | None = None
    archive: Path | None = None  # beside the journal, unless it is named
    action = "discard"
    edit = DISCARD

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        plan = Plan()
        for jobs in job_batches(islice(candidates(store, self.selection, plan), self.limit)):
            plan.take(plan.foresee(store, jobs, self.edit))
            progress(len(jobs))
        name = f"discarded-{time.strftime('%Y%m%d-%H%M%S')}-{journal.run}.jsonl"
        plan.archive = self.archive or journal.file.path.with_name(name)
        return plan

    def carry_out(self, run: Run) -> None:
        plan, source = run.outcome.plan, run.store.source
        assert plan.archive
        with closing(DurableLines(plan.archive, new=True)) as archive:
            for jobs in plan.batches:
                run.pause()
                records = run.store.dump(jobs)
                saved = [job for job in jobs if job.id in records]
                archive.append(b"".join(job_line(SAVED, source, j, records[j.id]) for j in saved))
                # An index entry without a body has nothing to save.
                unsaved = [
                    j for j in jobs if j.id not in records and j.obstacle is not Skip.MISSING
                ]
                left = {job.id: Skip.CHANGED for job in unsaved}
                deleted = [job.id for job in run.apply(jobs, left=left, archive=archive.path)]
                marks = {DELETED: deleted, KEPT: sorted({j.id for j in jobs}.difference(deleted))}
                archive.append(b"".join(mark_line(kind, ids) for kind, ids in marks.items() if ids))
