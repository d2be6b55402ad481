"""Plans the undoing of an edit, for each job that is still as the edit left it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, cast

from jobctl.backends.dispatch_conversion import stored_name
from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.common.disk_collections import Shelf
from jobctl.model import (
    PARKED,
    Call,
    CheckResult,
    Edit,
    Job,
    Record,
    Selection,
    Skip,
    SkipReason,
    State,
)
from jobctl.operations.archive_filter import archived_payload
from jobctl.operations.change_preconditions import Conditions, Preconditions
from jobctl.operations.edit import payload_digest
from jobctl.operations.edit_payload import digest
from jobctl.operations.filters import select_jobs
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.verdicts import ALLOWED_IN_A_CHANGE, check_jobs
from jobctl.operations.wait_for_workers import OldWorkerWatch
from jobctl.operations.worker_verdicts import WorkersChecker

_MOVED_ON = Skip(
    SkipReason.CHANGED,
    "it has run, or has been changed, since the edit",
    "See it with `{jobctl} show ID`, and change it with `{jobctl} edit` if need be.",
)
_UNCHECKED = "Payloads and handlers were not checked."
_JUDGED = frozenset({"wire name", "payload"})  # a queue or a due time needs no verdict
_ROUNDING = timedelta(seconds=1)


def plan_undo(
    store: Store,
    originals: Iterable[list[Job]],
    edit: Edit,
    conditions: Conditions,
    plan: Plan,
    progress: Progress,
) -> OldWorkerWatch:
    """Fill the plan, and return the check to make before each batch.

    `originals` are as the archive has them, each with what the edit left in its `native`.
    """
    shelf: Shelf[Job] = Shelf()
    names: set[str] = set()
    for batch in originals:
        shelf.put({job.id: job for job in batch})
        names.update(filter(None, (_left_by_edit(job)["wire_name"] for job in batch)))
    planner = _UndoPlanner(store, edit, conditions, plan)
    stored = select_jobs(store, Selection(names=frozenset(names))) if names else ()
    for batch in job_batches(stored):
        was = shelf.take([job.id for job in batch])
        planner.consider([job for job in batch if job.id in was], was)
        progress(len(batch))
    for job in shelf:
        plan.skip(job.id, job.wire_name, _MOVED_ON)
    planner.describe()
    return planner.preconditions.watch()


class _UndoPlanner:
    """Judges each job in the form that it would go back to, as `edit` judges a new form."""

    def __init__(self, store: Store, edit: Edit, conditions: Conditions, plan: Plan) -> None:
        self._store, self._edit, self._plan = store, edit, plan
        # Unlike a new form, the old one is the application's own, so a registry is optional.
        can_judge = conditions.code or conditions.by_workers or WorkersChecker(store).manifests
        self.preconditions = Preconditions(store, conditions, plan, needs_verdicts=bool(can_judge))
        self._parts: set[str] = set()  # what goes back, in the jobs that are taken

    def consider(self, jobs: Sequence[Job], originals: Mapping[str, Job]) -> None:
        """Take or skip each of `jobs`."""
        jobs = self._still_as_left(jobs, originals)
        undone = {job.id: self._undone(job, originals[job.id]) for job in jobs}
        judged = [job for job in jobs if undone[job.id][1] & _JUDGED]
        before = self._check_results(judged)
        after = self._check_results([undone[job.id][0] for job in judged])
        # A parked job is judged again when it is requeued.
        passing = [
            job
            for job in jobs
            if job.state in PARKED
            or self._passes(job, originals[job.id], *undone[job.id], after.get(job.id))
        ]
        taken = self._plan.preview(self._store, passing, self._edit)
        for job in taken:
            self._parts |= undone[job.id][1]
            if job.id in after:
                self._plan.verdicts[before[job.id].verdict, after[job.id].verdict] += 1
        self._plan.take(taken)

    def describe(self) -> None:
        """Tell the plan what goes back, and what was not checked."""
        self._plan.changes = [f"put back the {part}" for part in sorted(self._parts)]
        if self._parts & _JUDGED and not self.preconditions.checker:
            self._plan.note(_UNCHECKED)
        if self._parts:
            for caveat in self.preconditions.caveats:
                self._plan.note(caveat)

    def _still_as_left(self, jobs: Sequence[Job], originals: Mapping[str, Job]) -> list[Job]:
        """Return the jobs that have not changed since the edit, each with its original record."""
        store, found = self._store, []
        records, now = store.dump(jobs), store.now()
        for job in jobs:
            original = originals[job.id]
            if job.state is State.RUNNING:
                self._plan.skip(
                    job.id, job.wire_name, Skip(SkipReason.CLAIMED, "a worker has taken it")
                )
            elif job.id in records and _is_as_left(store, job, records[job.id], original, now):
                job.record = original.record
                found.append(job)
            else:
                self._plan.skip(job.id, job.wire_name, _MOVED_ON)
        return found

    def _undone(self, job: Job, original: Job) -> tuple[Job, set[str]]:
        """Return the job as it will be, and the names of the parts that will differ."""
        job = dispatchers_of(self._store).stored(job)
        after = replace(
            job, wire_name=original.wire_name, queue=original.queue, version=original.version
        )
        payload = archived_payload(self._store, original.record or {})
        was = digest(payload) if isinstance(payload, Call) else None
        differs = {
            "wire name": after.wire_name != job.wire_name,
            "queue": after.queue != job.queue,
            "payload": was != _left_by_edit(original)["payload"] or after.version != job.version,
            "due time": original.due_at != _left_by_edit(original)["due_at"],
        }
        if differs["payload"]:
            after.body = payload
        return after, {part for part, is_different in differs.items() if is_different}

    def _passes(
        self, job: Job, original: Job, after: Job, parts: set[str], check_result: CheckResult | None
    ) -> bool:
        """Return whether the registry and the workers can take the job in its `after` form."""
        # A job may always be postponed. One that is brought forward needs workers that can take it.
        was_due, is_due = original.due_at, _left_by_edit(original)["due_at"]
        is_sooner = "due time" in parts and is_due and (was_due is None or was_due < is_due)
        return self.preconditions.passes(
            after,
            check_result,
            is_for_workers=bool(is_sooner or parts - {"due time"}),
            # A job that is taken out of one worker's memory may go to any other.
            is_delivered=bool(parts & {"wire name", "queue"}) or job.holder is not None,
            name=job.wire_name,
        )

    def _check_results(self, jobs: Sequence[Job]) -> dict[str, CheckResult]:
        if not (jobs and (checker := self.preconditions.checker)):
            return {}
        check_results = check_jobs(self._store, checker, jobs, ALLOWED_IN_A_CHANGE)
        return {job.id: check_result for job, check_result in zip(jobs, check_results, strict=True)}


def _left_by_edit(original: Job) -> dict[str, Any]:
    """Return what the archive says that the edit left in the place of this original."""
    return cast(dict[str, Any], original.native)


def _is_as_left(store: Store, job: Job, record: Record, original: Job, now: datetime) -> bool:
    """Return whether a stored job is still exactly as the edit left it."""
    left = _left_by_edit(original)
    if job.state is State.READY or job.state in PARKED:
        # A job that has come due may no longer say when it was to.
        has_same_due_time = job.state in PARKED or not left["due_at"] or left["due_at"] <= now
    else:
        due = (job.due_at, left["due_at"])
        has_same_due_time = abs(due[0] - due[1]) <= _ROUNDING if all(due) else not any(due)
    return (
        has_same_due_time
        and (stored_name(job), job.queue) == (left["wire_name"], left["queue"])
        and (job.attempts, job.failed_at) == (original.attempts, original.failed_at)
        and (job.state in PARKED) == (original.state in PARKED)
        and (job.state is State.BLOCKED) == (original.state is State.BLOCKED)
        and payload_digest(store, record) == left["payload"]
    )
