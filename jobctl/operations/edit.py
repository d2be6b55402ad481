"""Changes waiting and parked jobs where they are, once their originals are on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jobctl.backends.dispatch_conversion import stored_name
from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.common.formatting import pluralize
from jobctl.errors import NotEditable, UsageError
from jobctl.model import (
    PARKED,
    CheckResult,
    Edit,
    Job,
    Record,
    Repair,
    Selection,
    Skip,
    SkipReason,
    State,
    Verdict,
)
from jobctl.operations.archive import EDITED, ORIGINAL
from jobctl.operations.archive_before_change import archive_for, save_and_apply, saved_line
from jobctl.operations.change import ChangeRun
from jobctl.operations.change_preconditions import Conditions, Preconditions
from jobctl.operations.edit_payload import Revision, digest
from jobctl.operations.journal import Journal
from jobctl.operations.plan import Plan, candidates, note_schedules, require
from jobctl.operations.progress import Progress
from jobctl.operations.unserved_queues import waiting_notes
from jobctl.operations.upcasting import OldVersions
from jobctl.operations.verdicts import ALLOWED_IN_A_CHANGE, check_jobs
from jobctl.operations.wait_for_workers import OldWorkerWatch
from jobctl.registry.checker import Checker

_DATED = frozenset({State.READY, State.SCHEDULED, State.RETRYING})
_NOT_DATED = "Add --state ready,scheduled,retrying. A parked job can be requeued first."


@dataclass
class EditJobs:
    """The change that archives the selected jobs and then rewrites them in place."""

    selection: Selection
    edit: Edit
    revision: Revision
    conditions: Conditions
    per_second: float | None = None
    archive: Path | None = None
    _old_workers: OldWorkerWatch = field(init=False)  # set by `plan`
    action = "edit"

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        edit, revision, plan = self.edit, self.revision, Plan()
        asked = {Repair.NAME: edit.name, Repair.QUEUE: edit.queue, Repair.DUE: edit.due}
        require(store, *(key for key, on in (asked | {Repair.PAYLOAD: revision}).items() if on))
        if revision.upcast and not self.conditions.code:
            raise UsageError("--upcast runs your upcasters, so it needs your code as --registry.")
        # A new queue or due time needs no verdict of the registry.
        is_judged = bool(edit.name or revision)
        preconditions = Preconditions(store, self.conditions, plan, needs_verdicts=is_judged)
        planner = _EditPlanner(self, store, plan, preconditions)
        for jobs in job_batches(candidates(store, self.selection, edit, plan)):
            planner.consider(jobs)
            progress(len(jobs))
            if plan.size == self.conditions.limit:
                break
        self._old_workers = preconditions.watch()
        plan.changes = self._described()
        if planner.unchanged:
            plan.note(f"Left out: {pluralize(planner.unchanged)} that this would not change.")
        if plan.size:
            plan.notes += preconditions.caveats
            note_schedules(store, self.conditions.code, self.selection, plan)
        if plan.size and edit.queue:
            plan.notes += waiting_notes(store, store.fleet(), [edit.queue])
        plan.archive = self.archive or archive_for(journal)
        return plan

    def _described(self) -> list[str]:
        """Return a phrase for each thing that the edit changes."""
        edit = self.edit
        when = (
            "now"
            if edit.is_due_now
            else edit.due and f"{edit.due.astimezone():%A %Y-%m-%d %H:%M:%S %z}"
        )
        fields = {"the wire name": edit.name, "the queue": edit.queue, "the due time": when}
        return [
            *(f"set {key} to {to}" for key, to in fields.items() if to),
            *self.revision.described(),
        ]

    def carry_out(self, run: ChangeRun) -> None:
        def line(job: Job, original: Record) -> bytes:
            assert job.record is not None
            left = {
                "wire_name": self.edit.name or stored_name(job),
                "queue": self.edit.queue or job.queue,
                "due_at": self.edit.due or job.due_at,
                "payload": payload_digest(run.store, job.record),
            }
            return saved_line(
                ORIGINAL, run.store.source, job, original, run=run.journal.run, left=left
            )

        save_and_apply(run, self._batches(run), line, EDITED)

    def _batches(self, run: ChangeRun) -> Iterator[list[Job]]:
        """Yield the plan's batches at the rate, and check for old workers before each."""
        for jobs in run.paced(self.per_second):
            self._old_workers.check()
            yield jobs


def payload_digest(store: Store, record: Record) -> str | None:
    """Return the digest of a record's payload, or None if the payload cannot be edited."""
    try:
        return digest(store.payload_of(record))
    except NotEditable:
        return None


class _EditPlanner:
    """Decides which jobs an edit takes, and builds their new records."""

    def __init__(
        self, change: EditJobs, store: Store, plan: Plan, preconditions: Preconditions
    ) -> None:
        self._change, self._store, self._plan, self._preconditions = (
            change,
            store,
            plan,
            preconditions,
        )
        self._old_versions = OldVersions(store, preconditions.checker)
        self.unchanged = 0

    def consider(self, jobs: Sequence[Job]) -> None:
        """Take or skip each of `jobs`, by the verdict on its edited form."""
        store, plan, edit = self._store, self._plan, self._change.edit
        checker, pairs = self._preconditions.checker, self._revised_pairs(jobs)
        before, after_all = (
            self._check_results(checker, [pair[at] for pair in pairs]) for at in (0, 1)
        )
        if edit.queue and not (checker or self._change.conditions.force):
            # The workers of the new queue may refuse a job, whatever its handler takes.
            refused = store.objections([after for _, after in pairs])
            found = (refused.get(job.id) for job, _ in pairs)
            after_all = [r if r and r.verdict is Verdict.UNDECODABLE else None for r in found]
        passing, verdicts = [], {}
        for (job, after), was, will_be in zip(pairs, before, after_all, strict=True):
            if self._passes(job, after, will_be):
                passing.append(job)
                verdicts[job.id] = was and will_be and (was.verdict, will_be.verdict)
        limit = self._change.conditions.limit
        taken = plan.preview(store, passing, edit)[: limit and limit - plan.size]
        plan.verdicts.update(filter(None, (verdicts[job.id] for job in taken)))
        plan.take(taken)

    def _revised_pairs(self, jobs: Sequence[Job]) -> list[tuple[Job, Job]]:
        """Return each job that the edit can change, as it is and as it will be."""
        plan, pairs = self._plan, []
        records = self._store.dump([j for j in jobs if j.obstacle in (None, SkipReason.EXPIRED)])
        for job in jobs:
            if job.id not in records:
                plan.skip(job.id, job.wire_name, Skip(job.obstacle or SkipReason.CHANGED))
                continue
            try:
                after = self._revised(job, records[job.id])
            except NotEditable as refusal:
                plan.skip(
                    job.id,
                    job.wire_name,
                    Skip(SkipReason.UNSUPPORTED, str(refusal), refusal.next_step),
                )
                continue
            if not after:
                self.unchanged += 1
            elif reason := self._upcast_risk(job, after):
                plan.skip_unsafe(job, reason)
            else:
                pairs.append((job, after))
        return pairs

    def _upcast_risk(self, job: Job, after: Job) -> str | None:
        """Return why an argument that is meant for today's handler would be converted again."""
        change, version = self._change, job.version
        name = dispatchers_of(self._store).inner(after).wire_name
        if not (change.revision.names_arguments and name) or after.body is job.body:
            return None
        if not (current := self._old_versions.upcast_to(name, version)):
            return None
        upcast = f"what is edited goes through the upcaster to version {current}"
        if version in change.selection.versions:
            self._plan.note(f"Some {name} jobs are version {version}, so {upcast}.")
            return None
        return (
            f"it is version {version}, so {upcast}; run --upcast alone first, or add "
            f"--version {version} and give the arguments as that version has them"
        )

    def _passes(self, job: Job, after: Job, check_result: CheckResult | None) -> bool:
        """Return whether the registry and the workers can take the job in its `after` form."""
        edit, is_waiting = self._change.edit, job.state not in PARKED
        # Postponing a job is allowed even if a worker cannot take it yet, since that is the fix.
        only_waits = not (edit.name or edit.queue or edit.is_due_now or self._change.revision)
        is_rerouted = (after.wire_name, after.queue) != (stored_name(job), job.queue)
        return self._preconditions.passes(
            after,
            check_result,
            is_for_workers=is_waiting and not only_waits,
            # A job that is taken out of one worker's memory may go to any other.
            is_delivered=is_waiting and (is_rerouted or job.holder is not None),
            name=job.wire_name,
        )

    def _check_results(
        self, checker: Checker | None, jobs: list[Job]
    ) -> Sequence[CheckResult | None]:
        if not checker:
            return [None] * len(jobs)
        return check_jobs(self._store, checker, jobs, ALLOWED_IN_A_CHANGE)

    def _revised(self, job: Job, record: Record) -> Job | None:
        """Set `job.record` to the edited record, and return the job as it will be stored.

        Return None if the edit changes nothing in it.
        """
        edit, revision = self._change.edit, self._change.revision
        if edit.due and job.state not in _DATED:
            raise NotEditable(f"a {job.state} job has no due time", _NOT_DATED)
        stored = dispatchers_of(self._store).stored(job)
        name, payload = edit.name or stored.wire_name, None
        if revision:
            call = self._store.payload_of(record)
            payload = revision.apply_to(call, name or "", job.version, self._change.conditions.code)
        is_redated = edit.due and not (edit.is_due_now and job.state is State.READY)
        queue = edit.queue or job.queue
        if not (payload or is_redated or (name, queue) != (stored.wire_name, job.queue)):
            return None
        job.record = self._store.revised(job, record, edit, payload)
        after = replace(stored, wire_name=name, queue=queue, record=job.record)
        if payload:
            after.body, after.version = payload.call, payload.version or job.version
        return after
