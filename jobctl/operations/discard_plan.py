"""Decides which jobs and schedules a discard will take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.common.disk_collections import IdCounter
from jobctl.common.formatting import pluralize
from jobctl.model import Action, Bundle, Edit, Job, Schedule, Selection, Skip, SkipReason, State
from jobctl.operations.bundles import take_bundles
from jobctl.operations.plan import Plan, candidates, running_skip
from jobctl.operations.progress import Progress

_NAMED_IDS = 5


@dataclass
class DiscardPlanner:
    """Fills the plan of a discard."""

    store: Store
    edit: Edit
    plan: Plan
    limit: int | None
    _selected: IdCounter = field(default_factory=IdCounter)
    _decided: IdCounter = field(default_factory=IdCounter)  # taken or skipped

    def add_schedules(self, schedules: Iterable[Schedule], selection: Selection) -> None:
        """Take or skip each of these schedules, with its pending job. Call this first."""
        removable, specs = {}, {}
        for each in schedules:
            job = each.as_job and dispatchers_of(self.store).inner(each.as_job)
            if job and _is_surely_selected(job, selection):
                removable[job.id], specs[job.id] = job, each.spec
            else:
                why = "its name or version cannot be read" if job else "jobctl cannot remove it"
                step = f"To remove it, {self.store.traits.how_to_unschedule}."
                skip = Skip(SkipReason.UNSUPPORTED, f"it is a schedule, and {why}", step)
                self.plan.skip(each.id, each.wire_name, skip)
        for jobs in job_batches(removable.values()):
            self._selected.add([job.id for job in jobs])
            self._add_bundles(self.store.bundles(jobs, Action.DELETE))
            self._add_alone(self._undecided(jobs))
        for job in (job for jobs in self.plan.batches for job in jobs if job.is_schedule):
            spec = f" ({specs[job.id]})" if specs.get(job.id) else ""
            self.plan.note(f"The schedule {job.id}{spec} will make no more {job.wire_name} jobs.")
        if self.plan.schedules:
            self.plan.note(
                "An application that stores its schedules as it starts will add them again."
            )

    def add_jobs(self, selection: Selection, progress: Progress, *, cascades: bool) -> None:
        """Take or skip each selected job, and if the discard cascades, those tied to it."""
        for batch in job_batches(candidates(self.store, selection, self.edit, self.plan)):
            jobs = batch
            if self.edit.has_bundles:
                self._selected.add([job.id for job in jobs])
                jobs = self._undecided(jobs)
            if cascades:
                self._add_bundles(self.store.bundles(jobs, Action.DELETE))
                jobs = self._undecided(jobs)
                self._decided.add([job.id for job in jobs])
            self._add_alone(jobs)
            progress(len(batch))
            if self.plan.size == self.limit:
                break

    def note_tied_jobs(self) -> None:
        """List in the plan the jobs that it takes although the filters did not name them."""
        counts: dict[tuple[str | None, State, str | None], int] = {}
        samples: dict[tuple[str | None, State, str | None], list[str]] = {}
        for jobs in self.plan.batches:
            selected = self._selected.counts([job.id for job in jobs])
            for job in (job for job in jobs if job.id not in selected):
                kind = job.wire_name, job.state, job.queue
                counts[kind] = counts.get(kind, 0) + 1
                if counts[kind] <= _NAMED_IDS:
                    samples.setdefault(kind, []).append(job.id)
        for kind, count in counts.items():
            name, state, queue = kind
            ids = ", ".join(samples[kind]) + (", ..." if count > _NAMED_IDS else "")
            what = pluralize(count, f"{state} {name or 'unnamed'} job")
            self.plan.note(f"Tied to the selection, and taken too: {what} in '{queue}' ({ids}).")

    def _undecided(self, jobs: Sequence[Job]) -> list[Job]:
        decided = self._decided.counts([job.id for job in jobs])
        return [job for job in jobs if job.id not in decided]

    def _add_alone(self, jobs: Sequence[Job]) -> None:
        """Take or skip each of `jobs`. Under a limit, no more are looked at than could be taken."""
        while jobs and self.plan.size != self.limit:
            size = self.limit - self.plan.size if self.limit else len(jobs)
            self.plan.take(self.plan.preview(self.store, jobs[:size], self.edit))
            jobs = jobs[size:]

    def _add_bundles(self, found: Iterable[Bundle]) -> None:
        bundles = []
        for bundle in found:
            # A job that waits for several may have come with an earlier batch.
            fresh = set(self._decided.fresh([job.id for job in bundle.jobs]))
            bundles.append(bundle._replace(jobs=[job for job in bundle.jobs if job.id in fresh]))
        take_bundles(self.plan, bundles, self._passing, self.limit)

    def _passing(self, jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs that can be discarded, and skip the others in the plan."""
        free = []
        for job in jobs:
            if job.state is not State.RUNNING or (self.edit.takes_back and job.silent_since):
                free.append(job)
            else:
                self.plan.skip(job.id, job.wire_name, running_skip(self.store, job))
        return self.plan.preview(self.store, free, self.edit)


def _is_surely_selected(schedule: Job, selection: Selection) -> bool:
    """Return False for a schedule that a drain counts only since it cannot be read."""
    is_named = not selection.names.isdisjoint((schedule.wire_name, schedule.via))
    return is_named and not (selection.versions and schedule.version is None)
