"""Decides which jobs of a discard's archive left the store, and have not come back."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from enum import Enum, auto
from pathlib import Path

from jobctl.backends.dispatch_conversion import stored_name
from jobctl.backends.receipts import IN_JOURNAL, Mark, ReceiptEntry, Receipts
from jobctl.common.disk_collections import IdCounter
from jobctl.model import PARKED, Job
from jobctl.operations.history import JournalBatch, journal_batches
from jobctl.operations.journal import Journal, Line

# A discard journals its first batch before it saves it, but not by more than this.
_HEAD_START = timedelta(hours=1)


class DiscardStatus(Enum):
    """What became of a job that a discard saved."""

    DISCARDED = auto()  # and not restored
    NEVER_DISCARDED = auto()
    RESTORED = auto()
    # The rest are doubts.
    DISCARD_CUT_OFF = auto()
    RESTORE_CUT_OFF = auto()
    NOT_IN_JOURNAL = auto()
    NOT_IN_RECEIPT = auto()
    NO_LONGER_SHARED = auto()


class Claims(Enum):
    """How well the shared journal knows which jobs of the discard have been restored."""

    UNKNOWN = auto()  # there is none, or it has not had the run from its start
    AFTER_EACH_BATCH = auto()  # so it may lack the last batch of a restore that was cut off
    EXACT = auto()  # each job is claimed in the transaction that restores it


class _Fact(Enum):
    """What the journal can say of a job."""

    DELETED_BY_THIS = auto()  # by the discard that wrote the archive
    KEPT_BY_THIS = auto()
    DISCARDED = auto()  # by any discard
    REVIVED = auto()  # restored or requeued
    CUT_OFF = auto()  # a restore of it has no known outcome
    COVERED = auto()  # such a restore wrote to a receipt


class DiscardEvidence:
    """Combines the store's receipt, the journal and the archive's own marks."""

    def __init__(
        self,
        receipts: Receipts,
        journal: Journal,
        archive: Path,
        first: Line,
        deleted: IdCounter,
        claims: Claims,
    ) -> None:
        """`first` is the archive's first line, and `deleted` has the ids that it marks so."""
        self._receipts, self._deleted, self._claims = receipts, deleted, claims
        self._was_shared = False
        self._facts: dict[_Fact, IdCounter] = defaultdict(IdCounter)
        for batch in journal_batches(journal.file.forwards(since=first["at"] - _HEAD_START)):
            intent = batch.intent
            is_own = first.get("receipt") in intent.get("receipts", ())
            if is_own and batch.outcome and batch.outcome.get("shared"):
                self._was_shared = True
            if intent["at"] < first["at"] and not is_own:
                continue
            # The archive may have been restored through another address.
            if intent.get("archive") == str(archive) or journal.is_about(intent["store"]):
                self._record_facts(batch)

    def _record_facts(self, batch: JournalBatch) -> None:
        """Record what one batch of the journal says of its jobs."""
        intent, facts = batch.intent, self._facts
        keys = {j["id"]: _key(j["id"], j["wire_name"], j["failed_at"]) for j in intent["jobs"]}
        changed, unknown = self._outcome(batch, set(keys))
        if intent["action"] == "discard":
            facts[_Fact.DISCARDED].add([keys[each] for each in changed])
        if intent["action"] in ("restore", "requeue"):
            facts[_Fact.REVIVED].add([keys[each] for each in changed])
        is_settled = intent.get("claimed") and self._claims is Claims.EXACT
        if intent["action"] == "restore" and not is_settled:
            facts[_Fact.CUT_OFF].add([keys[each] for each in unknown])
        for name, receipt_id in intent.get("receipts", {}).items():
            if intent["action"] == "discard":
                kept = keys.keys() - changed - unknown
                facts[_Fact.DELETED_BY_THIS].add([f"{name} {keys[each]}" for each in changed])
                facts[_Fact.KEPT_BY_THIS].add([f"{name} {keys[each]}" for each in kept])
            else:
                facts[_Fact.COVERED].add([f"{receipt_id} {keys[each]}" for each in unknown])

    def _outcome(self, batch: JournalBatch, ids: set[str]) -> tuple[set[str], set[str]]:
        """Return which of a batch's `ids` it changed, and which it may have."""
        if batch.outcome:
            return ids - batch.outcome["skipped"].keys(), set()
        if IN_JOURNAL not in batch.intent.get("receipts", {}).values():
            return set(), ids
        changed, unknown = set(), set()
        for commit in batch.commits:
            was_committed = self._receipts.was_committed(commit["transaction"])
            if was_committed is None:
                unknown.update(commit["changed"])
            elif was_committed:
                changed.update(commit["changed"])
        return ids & changed, ids & unknown - changed

    def statuses(self, jobs: Sequence[Job]) -> Iterable[DiscardStatus]:
        """Yield the status of each job, in order."""
        entries = self._receipts.read(jobs)
        marked = self._deleted.counts([job.id for job in jobs])
        keys = [_keys_by_fact(job, entries.get(job.id)) for job in jobs]
        found = {
            fact: self._facts[fact].counts([each[fact] for each in keys]) for fact in self._facts
        }
        for job, own in zip(jobs, keys, strict=True):
            facts = defaultdict(int, {fact: found[fact].get(own[fact], 0) for fact in found})
            facts[_Fact.DELETED_BY_THIS] += marked.get(job.id, 0)
            yield _status(job, entries.get(job.id), facts) or self._status_of_deleted(
                job, entries.get(job.id), facts
            )

    def _status_of_deleted(
        self, job: Job, entry: ReceiptEntry | None, facts: dict[_Fact, int]
    ) -> DiscardStatus:
        """Return the status of a job that is known to have been deleted.

        A job in flight needs more proof, since it may have been restored, run and left no trace.
        """
        if job.state in PARKED:
            return DiscardStatus.DISCARDED
        if not ((entry and entry.is_complete) or self._claims is Claims.EXACT):
            if not facts[_Fact.DISCARDED]:
                return DiscardStatus.NOT_IN_JOURNAL
            if self._was_shared and self._claims is Claims.UNKNOWN:
                return DiscardStatus.NO_LONGER_SHARED
        if facts[_Fact.CUT_OFF] > facts[_Fact.COVERED]:
            return DiscardStatus.RESTORE_CUT_OFF
        return DiscardStatus.DISCARDED


def _status(job: Job, entry: ReceiptEntry | None, facts: dict[_Fact, int]) -> DiscardStatus | None:
    """Return what became of a saved job, or None if it was deleted and is not known to be back."""
    mark, is_complete = (entry.mark, entry.is_complete) if entry else (None, False)
    is_unmarked = is_complete and mark is None
    was_deleted = mark or facts[_Fact.DELETED_BY_THIS]
    if not was_deleted and (is_unmarked or facts[_Fact.KEPT_BY_THIS]):
        return DiscardStatus.NEVER_DISCARDED
    if mark is Mark.RESTORED or facts[_Fact.REVIVED]:
        return DiscardStatus.RESTORED
    if is_unmarked:
        return DiscardStatus.NOT_IN_RECEIPT
    if not was_deleted:
        return DiscardStatus.DISCARD_CUT_OFF
    return None


def _keys_by_fact(job: Job, entry: ReceiptEntry | None) -> dict[_Fact, str]:
    """Return the key under which each kind of fact is counted for this job."""
    key = _key(job.id, stored_name(job), job.failed_at)
    in_this_discard = f"{job.receipt and job.receipt.name} {key}"
    return dict.fromkeys(_Fact, key) | {
        _Fact.DELETED_BY_THIS: in_this_discard,
        _Fact.KEPT_BY_THIS: in_this_discard,
        _Fact.COVERED: f"{entry and entry.receipt_id} {key}",
    }


def _key(job_id: str, wire_name: str | None, failed_at: datetime | None) -> str:
    # A table may give a deleted job's id to a new one.
    return repr((job_id, wire_name, failed_at and failed_at.timestamp()))
