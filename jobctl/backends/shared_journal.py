"""Where a store keeps the shared journal: its settings, and numbered parts for each run.

Every value is opaque bytes here. `operations/shared_journal.py` encodes and validates them.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from typing import NamedTuple, Protocol

LARGEST_PART = 1 << 20  # bytes. A larger one is never written, and is read as empty
PART_OVERHEAD = 100  # about the bytes that a store needs for a part, beyond its data


class Part(StrEnum):
    """The kinds of part. Those of one run and kind are numbered from 0."""

    SUMMARY = "summary"  # there is only one, which each write replaces
    LINES = "lines"
    ARCHIVE = "archive"
    RESTORED = "restored"


class StoredRun(NamedTuple):
    """A run's entry in the shared journal."""

    id: str
    at: float  # when it was added, in Unix seconds by the store's clock
    size: int  # in bytes


class Claim(Protocol):
    """The record of which jobs of one run have been restored."""

    def restored_among(self, ids: Sequence[str]) -> Collection[str]:
        """Lock the record until the open transaction ends, and return those of `ids` in it."""

    def add(self, ids: Sequence[str]) -> None:
        """Record that these jobs are restored."""


class SharedJournalStorage(Protocol):
    """One queue's shared journal. No other queue in the same database sees it."""

    place: str  # for a person, such as "the table public.jobctl_journal"
    # Whether `claiming` works. Where it does not, a receipt keeps a job from coming back twice.
    joins_transactions: bool = False

    def settings(self) -> bytes | None:
        """Return the stored settings, or None if there is no shared journal."""

    def create(self, settings: bytes) -> None:
        """Make the shared journal unless it exists, and store its settings."""

    def drop(self) -> None:
        """Remove the shared journal, and all that it holds."""

    def runs(self) -> list[StoredRun]:
        """Return the entry of each run, in any order."""

    def write(self, run: str, parts: Sequence[tuple[Part, bytes]], *, is_new: bool = False) -> bool:
        """Add parts to a run in one atomic step. With `is_new`, make its entry if it has none.

        Return False, and write nothing, if the run or the journal has been removed. In an open
        transaction, the run stays locked until that ends.
        """

    def read(self, runs: Sequence[str], kind: Part, start: int = 0) -> Iterator[tuple[str, bytes]]:
        """Yield each run with each of its parts of a kind, in order from the number `start`."""

    def remove(self, runs: Sequence[str]) -> None:
        """Remove these runs."""

    def has_room(self, size: int) -> bool:
        """Return whether that many more bytes would leave the application enough memory."""
        return True

    def claiming(self, claim: Claim) -> AbstractContextManager[None]:
        """Return a context in which `Store.apply` skips jobs in `claim`, and adds restored ones."""
        return nullcontext()

    def grants(self) -> str:
        """Return what any other user needs in order to use the journal. Empty if nothing."""

    def missing_grants(self) -> str:
        """Return what this user lacks in order to use the journal. Empty if nothing."""
