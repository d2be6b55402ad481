"""Undoes a discard or an edit, once only."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jobctl.backends.dispatch_conversion import Dispatchers
from jobctl.backends.store import Store
from jobctl.common.batches import BATCH, job_batches
from jobctl.common.disk_collections import IdCounter
from jobctl.common.formatting import pluralize
from jobctl.common.redaction import redact
from jobctl.errors import JobctlError, UsageError
from jobctl.model import (
    PARKED,
    RESTORE,
    Action,
    Edit,
    Job,
    ReceiptSlot,
    Selection,
    Skip,
    SkipReason,
)
from jobctl.operations.archive import (
    DELETED,
    EDITED,
    KEPT,
    ORIGINAL,
    RESTORED,
    SAVED,
    mark_line,
    read_archive,
)
from jobctl.operations.archive_filter import ArchiveFilter
from jobctl.operations.change import ChangeRun
from jobctl.operations.change_preconditions import Conditions, Preconditions
from jobctl.operations.journal import Journal
from jobctl.operations.journal_and_archive_schemas import JobShape
from jobctl.operations.jsonl_writer import DurableLines
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.restore_claim import RestoreClaim
from jobctl.operations.restore_discard import Claims, DiscardEvidence, DiscardStatus
from jobctl.operations.restore_edit import plan_undo
from jobctl.operations.restore_source import ArchiveSource
from jobctl.operations.shared_journal import SharedJournal
from jobctl.operations.wait_for_workers import OldWorkerWatch
from jobctl.registry.checker import Checker

_ALSO_SAVED = ("native_state", "record", "size")
_DOUBTS = {
    DiscardStatus.DISCARD_CUT_OFF: "the discard was cut off, so they may have stayed and run since",
    DiscardStatus.RESTORE_CUT_OFF: (
        "a restore of it was cut off, so it may be back, or have run since"
    ),
    DiscardStatus.NOT_IN_JOURNAL: (
        "it was in flight, and this journal lacks its discard, so another copy of the archive may "
        "have been restored"
    ),
    DiscardStatus.NO_LONGER_SHARED: (
        "it was in flight, and the shared journal no longer has its discard, so someone else may "
        "have restored it"
    ),
    DiscardStatus.NOT_IN_RECEIPT: (
        "the store has lost its discard, as after a failover, so it may be there, or have run since"
    ),
}
_SETTLE_A_DOUBT = "Look with `{jobctl} show ID`. If it is gone and has not run, add --force."
_DAMAGED_LINE = Skip(
    SkipReason.CORRUPT,
    "the line is damaged or cut short",
    "Restore it from another copy of the archive. The other lines are not affected.",
)


@contextmanager
def sole_restore(archive: Path, journal: Path) -> Iterator[bool]:
    """Lock the folders of the archive and journal, and yield False if another restore has one.

    A restored job in flight may run and leave the store at once. A second restore that was planned
    meanwhile would then put it back again.
    """
    with ExitStack() as stack:
        try:
            for folder in {path.resolve().parent for path in (archive, journal)}:
                with suppress(FileNotFoundError, PermissionError):
                    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems lock no folder
            is_alone = not isinstance(error, BlockingIOError)
        else:
            is_alone = True
        yield is_alone


@dataclass
class Restore:
    """The change that puts back the jobs of an archive, as they were saved."""

    source: ArchiveSource
    is_alone: bool  # from `sole_restore`
    force: bool = False
    selection: Selection = field(default_factory=Selection)
    conditions: Conditions = field(default_factory=Conditions)  # without their `code`
    # Called only for the archive of an edit, so that a discard is undone without the registry.
    load_code: Callable[[], Checker | None] = lambda: None
    edit: Edit = RESTORE
    _old_workers: OldWorkerWatch | None = None  # set by `plan`
    _other_address: dict[str, str] | None = None  # of the store, where the archive gives one
    _claim: RestoreClaim | None = None  # likewise, where there is a shared journal
    action = "restore"

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan:
        plan = Plan()
        marks = {kind: IdCounter() for kind in (DELETED, EDITED, KEPT, RESTORED)}
        if not (first := self._read_marks(journal, marks, plan)):
            return plan
        run = self.source.run or first.get("run")
        if run:
            journal.about["undoes"] = run
        self._claim = self._read_claim(store, run or _derived_receipt_name(first), plan)
        # A store that has the run in its own shared journal is the same one, at any address.
        is_same_store = bool(self.source.run and self._claim and self._claim.is_complete)
        if self._other_address and not (self.force or is_same_store):
            raise UsageError(
                f"The archive came from {self._other_address['url']}, namespace "
                f"'{self._other_address['namespace']}'. "
                "If this is the same queue at another address, add --force."
            )
        if self.source.is_shared:
            plan.note(f"The archive is the shared journal's, of {run} by {self.source.made_by}.")
        batches = self._unrestored(first, marks, ArchiveFilter(store, self.selection, plan), plan)
        if first["kind"] == ORIGINAL:
            self.edit = Edit(Action.REPLACE, is_forced=self.force)
            conditions = replace(self.conditions, code=self.load_code())
            self._old_workers = plan_undo(store, batches, self.edit, conditions, plan, progress)
            return plan
        self.edit = Edit(Action.RESTORE, is_forced=self.force)
        evidence = DiscardEvidence(
            store.receipts, journal, self.path, first, marks[DELETED], self._claims(store)
        )
        preconditions = Preconditions(store, self.conditions, plan, needs_verdicts=False)
        for jobs in self._discarded(batches, evidence, plan):
            # A job that goes back in flight must not reach a worker that would throw it away.
            passing = [
                job
                for job in jobs
                if job.state in PARKED or preconditions.passes(job, None, is_for_workers=False)
            ]
            plan.take(plan.preview(store, passing, self.edit))
            progress(len(jobs))
        self._old_workers = preconditions.watch()
        plan.needs_consent = bool(plan.in_flight or plan.schedules or self.source.is_shared)
        return plan

    @property
    def path(self) -> Path:
        return self.source.path

    def _read_claim(self, store: Store, run: str, plan: Plan) -> RestoreClaim | None:
        """Return the shared journal's record of the run's restores, or None if there is none."""
        shared = SharedJournal(store)
        try:
            return RestoreClaim(shared, run) if shared.limits else None
        except JobctlError as error:
            plan.note(self._without_claim(error))
            return None

    def _without_claim(self, error: JobctlError) -> str:
        """Refuse to go on without a claim on the run. With --force, return a warning instead."""
        problem = f"The run cannot be claimed in the shared journal. {redact(str(error))}"
        if not self.force:
            raise JobctlError(
                f"{problem} If nobody else has restored it or will, add --force."
            ) from None
        return f"{problem} Tell the others that you have restored it."

    def _claims(self, store: Store) -> Claims:
        if not (self._claim and self._claim.is_complete):
            return Claims.UNKNOWN
        return Claims.EXACT if store.shared_journal.joins_transactions else Claims.AFTER_EACH_BATCH

    def _read_marks(
        self, journal: Journal, marks: dict[str, IdCounter], plan: Plan
    ) -> dict[str, Any] | None:
        """Check each line of the archive, fill `marks`, and return the first job's line."""
        first = None
        for number, line in read_archive(self.path):
            if line is None:
                plan.skip(f"line {number}", None, _DAMAGED_LINE)
            elif line["kind"] in marks:
                marks[line["kind"]].add(line["ids"])
            else:
                first = first or line
                _require_same_system(line["store"], journal)
                if not journal.is_about(line["store"]):
                    self._other_address = line["store"]
                if line["kind"] == SAVED and line["state"] not in PARKED and not self.is_alone:
                    raise JobctlError("Another restore is running. Run this one once it has ended.")
        if first is None and plan.skipped:
            raise UsageError(
                f"{self.path} holds no job. Give an archive that discard or edit wrote."
            )
        return first

    def _unrestored(
        self, first: dict[str, Any], marks: dict[str, IdCounter], wanted: ArchiveFilter, plan: Plan
    ) -> Iterator[list[Job]]:
        """Yield the selected jobs that the archive does not mark as kept or restored."""
        seen, receipt = IdCounter(), _derived_receipt_name(first)
        lines = (line for _, line in read_archive(self.path) if line)
        selected = wanted.select(line for line in lines if line["kind"] == first["kind"])
        for batch in job_batches(_job(line, receipt, wanted.dispatchers) for line in selected):
            # Each job once, even where two copies of an archive were joined.
            by_id = {job.id: job for job in batch}
            ids = seen.fresh(list(by_id))
            kept, restored = marks[KEPT].counts(ids), marks[RESTORED].counts(ids)
            if self._claim:
                restored |= self._claim.restored.counts(ids)
            for job_id in restored.keys() - kept.keys():
                plan.skip(job_id, by_id[job_id].wire_name, Skip(SkipReason.RESTORED))
            yield [by_id[each] for each in ids if each not in kept and each not in restored]

    def _discarded(
        self, batches: Iterable[list[Job]], evidence: DiscardEvidence, plan: Plan
    ) -> Iterator[list[Job]]:
        """Yield the jobs that left the store and have not come back. --force adds any in doubt."""
        named: list[str] = []
        in_doubt = never_discarded = 0
        for jobs in batches:
            taken = []
            for job, status in zip(jobs, evidence.statuses(jobs), strict=True):
                if status in _DOUBTS:
                    in_doubt += 1
                    if len(named) < BATCH:
                        named.append(job.id)
                if status is DiscardStatus.NEVER_DISCARDED:
                    never_discarded += 1
                elif status is DiscardStatus.RESTORED:
                    plan.skip(job.id, job.wire_name, Skip(SkipReason.RESTORED))
                elif status is DiscardStatus.DISCARDED or self.force:
                    taken.append(job)
                else:
                    doubt = Skip(SkipReason.OUTCOME_UNKNOWN, _DOUBTS[status], _SETTLE_A_DOUBT)
                    plan.skip(job.id, job.wire_name, doubt)
            yield taken
        if never_discarded:
            plan.note(f"The discard did not delete {pluralize(never_discarded)} that it had saved.")
        if in_doubt:
            more = f", and {in_doubt - len(named):,} more" if in_doubt > len(named) else ""
            plan.note(f"In doubt: {', '.join(named)}{more}. Choose among them with --id.")

    def carry_out(self, run: ChangeRun) -> None:
        storage, claim = run.store.shared_journal, self._take_claim(run)
        with ExitStack() as stack:
            archive = stack.enter_context(closing(DurableLines(self.path)))
            if claim and storage.joins_transactions:
                run.journal.about["claimed"] = True
                stack.enter_context(storage.claiming(claim))
            for jobs in run.paced():
                if self._old_workers:
                    self._old_workers.check()
                if claim and jobs[0].receipt and not run.open_receipts(jobs):
                    self._without_claim(JobctlError("The store keeps no receipt for it."))
                restored = run.apply(jobs, archive=None if self.source.is_shared else self.path)
                if ids := [job.id for job in restored]:
                    archive.append(mark_line(RESTORED, ids))
                if claim and not storage.joins_transactions:
                    claim = _added_to(claim, ids, run)

    def _take_claim(self, run: ChangeRun) -> RestoreClaim | None:
        """Return the claim to add the restored jobs to, or None to go on without one."""
        try:
            if self._claim:
                self._claim.take()
        except JobctlError as error:
            run.operator.tell(self._without_claim(error))
            return None
        return self._claim


def _added_to(claim: RestoreClaim, ids: list[str], run: ChangeRun) -> RestoreClaim | None:
    """Add restored jobs to the claim, and return it. If that fails, say so and return None."""
    try:
        claim.add(ids)
    except JobctlError as error:
        run.operator.tell(f"The shared journal lacks some restored jobs. {redact(str(error))}")
        return None
    return claim


def _require_same_system(source: dict[str, str], journal: Journal) -> None:
    if source["system"] != journal.store["system"]:
        raise UsageError(
            f"The archive holds {source['system']} jobs, and this store is "
            f"{journal.store['system']}. Check --url."
        )


def _derived_receipt_name(first: dict[str, Any]) -> str:
    """Return a name for the receipt of an archive that gives none. Its copies get the same."""
    return hashlib.sha256(repr((first["at"].isoformat(), first["id"])).encode()).hexdigest()[:24]


def _job(line: dict[str, Any], default_receipt: str, dispatchers: Dispatchers) -> Job:
    """Return the job that a line of an archive holds."""
    fields = {key: line[key] for key in (*JobShape.__required_keys__, *_ALSO_SAVED)}
    if line["kind"] == ORIGINAL:
        return Job(**fields, due_at=line.get("due_at"), native=line["left"])
    if "inner_name" in line and line["wire_name"] in dispatchers:
        fields |= {"wire_name": line["inner_name"], "via": line["wire_name"]}
    if "receipt" in line and "slot" in line:
        return Job(**fields, receipt=ReceiptSlot(line["receipt"], line["slot"]))
    return Job(**fields, receipt=ReceiptSlot(default_receipt, None))
