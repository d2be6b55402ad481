"""Receipts: the evidence of which jobs a discard or a restore changed, even if it was cut off.

Redis keeps a receipt in a key, and marks each job there in the step that changes it. A SQL store
has the journal name each transaction before its commit, and is later asked whether it committed.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

from jobctl.model import Job

# The id of every receipt of a SQL store.
IN_JOURNAL = "journal"

# What identifies a transaction later, as JSON values. None where nothing does.
Transaction: TypeAlias = Mapping[str, Any] | None
# Called with the ids that an open transaction has changed. It returns once they are on disk.
BeforeCommit: TypeAlias = Callable[[Sequence[str], Transaction], None]


class Mark(StrEnum):
    """The last thing that was done to a job."""

    DISCARDED = "D"
    RESTORED = "R"


class ReceiptEntry(NamedTuple):
    """What a stored receipt says of one job."""

    receipt_id: str  # a receipt that was lost and made again has another
    is_complete: bool  # it has existed since before the discard's first write
    mark: Mark | None


class Receipts(Protocol):
    """One store's receipts. A job's place in one is its `receipt`."""

    def open(self, name: str, mark: Mark) -> str | None:
        """Make the receipt unless it exists, and return its id. None if the store refuses."""

    def recording(
        self, jobs: Sequence[Job], mark: Mark, before_commit: BeforeCommit
    ) -> AbstractContextManager[None]:
        """Return a context in which `Store.apply` records each of `jobs` that it changes."""

    def read(self, jobs: Sequence[Job]) -> Mapping[str, ReceiptEntry]:
        """Return, by job id, the entry of each job whose receipt the store has."""
        return {}

    def was_committed(self, transaction: Transaction) -> bool | None:
        """Return whether a transaction was committed, or None if the store cannot tell."""
        return None
