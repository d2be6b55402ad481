"""Runs every change to a store: plans it, asks, and then journals and applies each batch."""

import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from jobctl.backends.receipts import Mark
from jobctl.backends.store import Store
from jobctl.common.batches import BATCH, read_ahead
from jobctl.errors import JobctlError, WriteRefused
from jobctl.model import Action, Edit, Job, Skip, SkipReason
from jobctl.operations.journal import Journal
from jobctl.operations.plan import Plan
from jobctl.operations.progress import Progress
from jobctl.operations.shared_journal import SharedJournal
from jobctl.operations.shared_journal_writer import SharedJournalWriter

STOPPED = "stopped"
UNCHANGED = "unchanged"
_MOST_REFUSALS = 5
_NEED_A_REASON = (SkipReason.UNSUPPORTED, SkipReason.PROTECTED)
_SHORTEST_BATCH, _LONGEST_BATCH = 0.05, 1.5  # in seconds of a --rate
_NO_RECEIPT = (
    "The store is full, or denies this user the key of a receipt. Without one, only the archive "
    "and the journal say which jobs this run changed, so keep them together."
)


class Operator(Protocol):
    """The user interface of a change, which shows progress and gives consent."""

    def progress(
        self, doing: str, total: int | None = None
    ) -> AbstractContextManager[Progress]: ...

    def tell(self, text: str) -> None: ...

    def agrees_to(self, plan: Plan) -> bool:
        """Show the plan, and ask if that is needed."""


class Change(Protocol):
    """One kind of change: which jobs it takes, and what goes with each batch of them."""

    action: str  # its name in the journal
    edit: Edit

    def plan(self, store: Store, journal: Journal, progress: Progress) -> Plan: ...

    def carry_out(self, run: "ChangeRun") -> None:
        """Hand the plan's batches to `run.apply`. It may raise Stop."""


class Stop(Exception):
    """Raised to end a change between two batches. Its message says why."""


@dataclass
class Outcome:
    """What a change did: how many jobs it changed or skipped, and why it stopped."""

    plan: Plan
    changed: int = 0
    schedules: int = 0  # of those changed
    skipped: Counter[str] = field(default_factory=Counter)
    bounced: int = 0
    waiting: int = 0  # requeued, and not yet run
    stopped: str | None = None  # why the rest was left
    error: JobctlError | None = None
    # Why the write refused jobs that the plan had taken, each with one of their ids.
    refusals: dict[Skip, str] = field(default_factory=dict)
    run: str | None = None  # its id, once it is in the journal
    is_shared: bool = False  # the shared journal has it
    is_archive_shared: bool = False

    @property
    def selected(self) -> int:
        return self.plan.size + self.plan.skipped.total()

    @property
    def exit_code(self) -> int:
        if self.error:
            return self.error.exit_code
        return int(
            bool(self.skipped or self.bounced or self.stopped or self.plan.has_suspect_filter)
        )


def require_writable(store: Store) -> None:
    """Raise JobctlError if the store refuses writes."""
    if store.traits.refuses_writes:
        raise JobctlError(f"Nothing was changed. {store.traits.refuses_writes}")


def make_change(
    change: Change,
    store: Store,
    journal_file: Path,
    operator: Operator,
    *,
    dry_run: bool,
    note: str | None = None,
) -> Outcome:
    """Plan a change, ask the operator, and carry it out unless it is a dry run."""
    if not dry_run:
        require_writable(store)
    journal = Journal(journal_file, store.source, change.action, note)
    writer = SharedJournalWriter(SharedJournal(store), journal, operator.tell)
    with operator.progress("Planning") as progress:
        plan = change.plan(store, journal, progress)
    for text in filter(None, [store.traits.refuses_writes, journal.file.warning]):
        plan.note(text)
    outcome = Outcome(plan, skipped=plan.skipped.copy())
    if not operator.agrees_to(plan):
        outcome.skipped["declined"] = plan.size
    elif dry_run:
        outcome.changed, outcome.schedules = plan.size, plan.schedules
    elif plan.size:
        if plan.changes:
            journal.about["changes"] = plan.changes
        with (
            closing(journal),
            _interruption() as interrupt,
            operator.progress(change.action.capitalize(), plan.size) as progress,
        ):
            try:
                change.carry_out(
                    ChangeRun(store, change.edit, journal, outcome, operator, interrupt, progress)
                )
            except Stop as stop:
                outcome.stopped = str(stop)
            except JobctlError as error:
                outcome.error = error
            writer.finish(plan.archive)
        outcome.run = journal.run if journal.has_begun else None
        outcome.is_shared, outcome.is_archive_shared = writer.has_run, writer.has_archive
        if rest := outcome.selected - outcome.changed - outcome.skipped.total():
            outcome.skipped[STOPPED] += rest
    return outcome


def change_queue(
    store: Store,
    journal_file: Path,
    queue: str,
    *,
    is_paused: bool,
    note: str | None,
    tell: Callable[[str], None],
) -> bool:
    """Pause or resume a queue, and journal that. Return False if it already was so."""
    action = "pause" if is_paused else "resume"
    with closing(Journal(journal_file, store.source, action, note)) as journal:
        writer = SharedJournalWriter(SharedJournal(store), journal, tell)
        journal.write_queue_intent(queue)
        try:
            has_changed = store.set_paused(queue, is_paused)
        except WriteRefused:
            journal.write_outcome([], {queue: SkipReason.REFUSED})
            raise
        if has_changed:
            journal.write_outcome([queue], {})
        else:
            journal.write_outcome([], {queue: UNCHANGED})
        writer.finish(None)
    return has_changed


@dataclass
class ChangeRun:
    """A change in progress. It paces, journals and applies the batches of a plan."""

    store: Store
    edit: Edit
    journal: Journal
    outcome: Outcome
    operator: Operator
    interrupt: threading.Event
    progress: Progress
    _receipt_ids: dict[str, str | None] = field(default_factory=dict)  # by name

    def apply(
        self,
        jobs: Sequence[Job],
        *,
        left: Mapping[str, SkipReason] = {},
        archive: Path | None = None,
    ) -> list[Job]:
        """Journal a batch, change all but the jobs that are `left`, and return the changed."""
        self.begin(jobs, archive)
        return self.finish(jobs, left)

    def begin(self, jobs: Sequence[Job], archive: Path | None) -> None:
        """Open a batch's receipts, and journal its intent."""
        self.journal.write_intent(jobs, archive, self.open_receipts(jobs))

    def finish(self, jobs: Sequence[Job], left: Mapping[str, SkipReason]) -> list[Job]:
        """Change the jobs of the batch that was begun, and journal the outcome."""
        try:
            with self._recording(jobs):
                wanted = [job for job in jobs if job.id not in left]
                skipped = {**left, **self.store.apply(wanted, self.edit)}
        except WriteRefused:
            self.outcome.skipped[SkipReason.REFUSED] += len(jobs)
            refused = dict.fromkeys((job.id for job in jobs), SkipReason.REFUSED)
            self.journal.write_outcome([], refused)
            raise
        except JobctlError:
            # The store may have made part of it, or all of it and lost its reply.
            self.outcome.skipped[SkipReason.OUTCOME_UNKNOWN] += len(jobs)
            raise
        changed = [job for job in jobs if job.id not in skipped]
        self.outcome.changed += len(changed)
        self.outcome.schedules += sum(job.is_schedule for job in changed)
        self.outcome.skipped.update(skipped.values())
        self.journal.write_outcome([job.id for job in changed], skipped)
        self._explain([job for job in jobs if skipped.get(job.id) in _NEED_A_REASON])
        self.progress(len(jobs))
        return changed

    def _explain(self, refused: Sequence[Job]) -> None:
        """Ask the store why it refused jobs that the plan had taken, and keep a few reasons."""
        if refused and len(self.outcome.refusals) < _MOST_REFUSALS:
            for job_id, skip in self.store.preview(
                refused[:_MOST_REFUSALS], self.edit
            ).skips.items():
                if skip.detail:
                    self.outcome.refusals.setdefault(skip, job_id)

    @property
    def _mark(self) -> Mark:
        return Mark.DISCARDED if self.edit.to is Action.DELETE else Mark.RESTORED

    def open_receipts(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Open the receipts of `jobs`, and return the id of each that the store keeps, by name."""
        names = {job.receipt.name for job in jobs if job.receipt}
        for name in names - self._receipt_ids.keys():
            self._receipt_ids[name] = self.store.receipts.open(name, self._mark)
            if not self._receipt_ids[name]:
                self.operator.tell(_NO_RECEIPT)
        return {name: found for name in names if (found := self._receipt_ids[name])}

    def _recording(self, jobs: Sequence[Job]) -> AbstractContextManager[None]:
        """Return a context in which the store's writes to `jobs` also go to their receipts."""
        if not any(job.receipt for job in jobs):
            return nullcontext()
        return self.store.receipts.recording(jobs, self._mark, self.journal.before_commit)

    def paced(
        self, per_second: float | None = None, most: Callable[[], int] = lambda: BATCH
    ) -> Iterator[list[Job]]:
        """Yield the plan's jobs at up to `per_second`, in batches of at most `most()` jobs."""
        due, batch_takes = time.monotonic(), _SHORTEST_BATCH
        for planned in read_ahead(self.outcome.plan.batches):
            while planned:
                # Over a slow link a batch takes longer, and must be larger to keep the rate up.
                size = math.ceil(per_second * batch_takes) if per_second else BATCH
                jobs, planned = _split_batch(planned, min(size, most()))
                self.pause(due - time.monotonic())
                began = time.monotonic()
                yield jobs
                took = time.monotonic() - began
                batch_takes = min(max(1.5 * took, _SHORTEST_BATCH), _LONGEST_BATCH)
                if per_second:
                    # Time lost to a slow store is not made up in a burst.
                    due = max(due, began) + len(jobs) / per_second

    def pause(self, seconds: float = 0) -> None:
        """Sleep between two batches, and raise Stop on an interrupt. Nothing else heeds one."""
        if self.interrupt.wait(max(0, seconds)):
            raise Stop("Interrupted.")


def _split_batch(jobs: list[Job], size: int) -> tuple[list[Job], list[Job]]:
    """Split `jobs` after the first `size`, or later where that would divide a bundle."""
    while size < len(jobs) and jobs[size].bundle and jobs[size].bundle == jobs[size - 1].bundle:
        size += 1
    return jobs[:size], jobs[size:]


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set, instead of ending the process."""
    interrupt = threading.Event()
    before = {
        number: signal.signal(number, lambda *_: interrupt.set())
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield interrupt
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
