"""Decides which parked jobs a requeue will move."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.common.disk_collections import IdCounter
from jobctl.common.formatting import pluralize
from jobctl.model import OK, Action, Edit, Job, Selection, Skip, SkipReason
from jobctl.operations.bundles import take_bundles
from jobctl.operations.change_preconditions import Preconditions
from jobctl.operations.journal import Journal
from jobctl.operations.plan import Plan, candidates
from jobctl.operations.progress import Progress
from jobctl.operations.verdicts import ALLOWED_IN_A_CHANGE, check_jobs

TRIES_A_DAY = 3


@dataclass
class RequeuePlanner:
    """Fills the plan of a requeue."""

    store: Store
    edit: Edit
    plan: Plan
    preconditions: Preconditions
    journal: Journal
    tries_a_day: int
    limit: int | None
    _bundles: IdCounter = field(default_factory=IdCounter)

    def make(self, selection: Selection, progress: Progress) -> None:
        """Take or skip each selected job, until the limit is reached."""
        for batch in job_batches(candidates(self.store, selection, self.edit, self.plan)):
            self.consider([job for job in batch if job.bundle is None])
            self.consider_bundles(batch)
            progress(len(batch))
            if self.room == 0:
                break

    @cached_property
    def tries(self) -> IdCounter:
        """How often each job has been requeued in the last day."""
        return self.journal.requeues_since(datetime.now(UTC) - timedelta(days=1))

    @property
    def room(self) -> int | None:
        """How many more jobs --limit allows, or None without a limit."""
        return None if self.limit is None else self.limit - self.plan.size

    def consider(self, jobs: Sequence[Job]) -> None:
        """Take or skip each of `jobs`, which belong to no bundle."""
        # Under a limit, no more jobs are looked at than could still be taken.
        while jobs and self.room != 0:
            size = self.room or len(jobs)
            self.plan.take(self._passing(jobs[:size]))
            jobs = jobs[size:]

    def consider_bundles(self, jobs: Sequence[Job]) -> None:
        """Take or skip each job's bundle whole, with its jobs that the filters did not name."""
        names = set(self._bundles.fresh([job.bundle for job in jobs if job.bundle]))
        if not names or self.room == 0:
            return
        found = self.store.bundles([job for job in jobs if job.bundle in names], Action.QUEUE)
        for bundle in take_bundles(self.plan, found, self._passing, self.limit):
            if len(bundle.jobs) > 1:
                count, ids = pluralize(len(bundle.jobs)), ", ".join(job.id for job in bundle.jobs)
                self.plan.note(f"These {count} can only move together: {ids}.")

    def _passing(self, jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs that can be requeued, and skip the others in the plan."""
        checker, plan = self.preconditions.checker, self.plan
        check_results = [OK] * len(jobs)
        if checker:
            check_results = check_jobs(self.store, checker, jobs, ALLOWED_IN_A_CHANGE)
        tries = self.tries.counts([job.id for job in jobs])
        passing = []
        for job, check_result in zip(jobs, check_results, strict=True):
            job.body = None
            if job.obstacle:
                plan.skip(job.id, job.wire_name, Skip(job.obstacle))
            elif not self.preconditions.passes(job, check_result):
                continue
            elif tries.get(job.id, 0) >= self.tries_a_day:
                detail = f"requeued {pluralize(tries[job.id], 'time')} in a day"
                plan.skip(job.id, job.wire_name, Skip(SkipReason.KEEPS_FAILING, detail))
            else:
                passing.append(job)
        return self.plan.preview(self.store, passing, self.edit)
