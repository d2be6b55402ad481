"""Deletes jobs once they are safely on disk."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from jobctl.backends.store import Store
from jobctl.errors import UsageError
from jobctl.model import (
    DISCARD,
    PARKED,
    Edit,
    Job,
    ReceiptSlot,
    Record,
    Repair,
    Schedule,
    Selection,
)
from jobctl.operations.archive import DELETED, FORMAT, FORMAT_WITH_BUNDLES, SAVED
from jobctl.operations.archive_before_change import archive_for, save_and_apply, saved_line
from jobctl.operations.change import ChangeRun
from jobctl.operations.discard_plan import DiscardPlanner
from jobctl.operations.filters import is_about_single_jobs, select_schedules
from jobctl.operations.journal import Journal
from jobctl.operations.plan import Plan, note_schedules, require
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
    cascades: bool = False  # it also takes the jobs that are tied to the selected ones
    takes_schedules: bool = False
    action = "discard"

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        plan, selection = Plan(), self.selection
        cancels = not (selection.stalled or selection.states <= PARKED)
        if cancels:
            require(store, Repair.CANCEL)
        self.edit = replace(self.edit, has_bundles=self.cascades or self.takes_schedules)
        planner = DiscardPlanner(store, self.edit, plan, self.limit)
        if self.takes_schedules:
            planner.add_schedules(self._schedules(store, plan), selection)
        planner.add_jobs(selection, progress, cascades=self.cascades)
        if self.edit.has_bundles:
            planner.note_tied_jobs()
        if cancels and plan.size and not self.takes_schedules:
            note_schedules(store, self.code, selection, plan)
        if not selection.names:  # which --schedules needs
            plan.retry_with = tuple(flag for flag in plan.retry_with if flag != "--schedules")
        plan.archive = self.archive or archive_for(journal)
        return plan

    def _schedules(self, store: Store, plan: Plan) -> list[Schedule]:
        """Return the selected schedules, or raise UsageError if none can be removed so."""
        selection, traits = self.selection, store.traits
        if not traits.can_unschedule:
            raise UsageError(
                f"jobctl cannot remove a schedule on {traits.system}: to remove one, "
                f"{traits.how_to_unschedule}."
            )
        if not selection.names:
            raise UsageError("--schedules needs the wire name whose schedules are to go. Give it.")
        if is_about_single_jobs(selection) or selection.since or selection.until:
            raise UsageError(
                "--schedules goes by name, --queue and --version alone. Leave out the other "
                "filters, or discard their jobs with a command of their own."
            )
        return select_schedules(store, self.code, selection, plan.notes)

    def carry_out(self, run: ChangeRun) -> None:
        source = run.store.source
        # An older jobctl must refuse the archive, since it would put back half of a bundle.
        own_format = FORMAT_WITH_BUNDLES if self.edit.has_bundles else FORMAT

        def line(job: Job, record: Record) -> bytes:
            assert job.receipt
            name, number = job.receipt
            return saved_line(
                SAVED,
                source,
                job,
                record,
                format=own_format,
                run=run.journal.run,
                receipt=name,
                slot=number,
            )

        save_and_apply(run, _with_receipt_slots(run.paced()), line, DELETED)


def _with_receipt_slots(batches: Iterable[list[Job]]) -> Iterator[list[Job]]:
    """Give each job the next place in a new receipt."""
    name, numbers = os.urandom(12).hex(), count()
    for jobs in batches:
        for job in jobs:
            job.receipt = ReceiptSlot(name, next(numbers))
        yield jobs
