"""Deletes jobs once they are safely on disk."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.model import DISCARD, PARKED, Edit, Job, ReceiptSlot, Record, Repair, Selection
from jobctl.operations.archive import DELETED, SAVED
from jobctl.operations.archive_before_change import archive_for, save_and_apply, saved_line
from jobctl.operations.change import ChangeRun
from jobctl.operations.journal import Journal
from jobctl.operations.plan import Plan, candidates, note_schedules, require
from jobctl.operations.progress import Progress
from jobctl.registry.checker import Checker


@dataclass
class Discard:
    """The change that archives the selected jobs and then deletes them."""

    selection: Selection
    edit: Edit = DISCARD
    limit: int | None = None
    archive: Path | None = None  # beside the journal, unless it is named
    code: Checker | None = None  # for the schedules that it defines
    action = "discard"

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        plan, selection = Plan(), self.selection
        cancels = not (selection.stalled or selection.states <= PARKED)
        if cancels:
            require(store, Repair.CANCEL)
        for jobs in job_batches(islice(candidates(store, selection, self.edit, plan), self.limit)):
            plan.take(plan.preview(store, jobs, self.edit))
            progress(len(jobs))
        if cancels and plan.size:
            note_schedules(store, self.code, selection, plan)
        plan.archive = self.archive or archive_for(journal)
        return plan

    def carry_out(self, run: ChangeRun) -> None:
        source = run.store.source

        def line(job: Job, record: Record) -> bytes:
            assert job.receipt
            name, number = job.receipt
            return saved_line(SAVED, source, job, record, receipt=name, slot=number)

        save_and_apply(run, _with_receipt_slots(run.paced()), line, DELETED)


def _with_receipt_slots(batches: Iterable[list[Job]]) -> Iterator[list[Job]]:
    """Give each job the next place in a new receipt."""
    name, numbers = os.urandom(12).hex(), count()
    for jobs in batches:
        for job in jobs:
            job.receipt = ReceiptSlot(name, next(numbers))
        yield jobs
