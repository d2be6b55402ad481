"""Matches a guard's failure record to its dead letter, whose score holds the record's time."""

from jobctl.formats.guard_records import FailureRecord
from jobctl.model import State
from jobctl.systems.dramatiq.keys import KEPT


def score_of(record: FailureRecord) -> int:
    """Return the score for a dead letter. A quarantined one gets a score that is never swept."""
    return record.at + (KEPT if record.state is State.QUARANTINED else 0)


def failure_record_of(score: bytes | None, stored: bytes | None) -> FailureRecord | None:
    """Return the guard's record of a dead letter, unless it is left from an earlier failure.

    A `dead` letter that an earlier release of the guard parked has KEPT in its score too.
    """
    record = FailureRecord.load(stored) if score and stored else None
    return record if record and float(score or 0) % KEPT == record.at else None
