"""How a guard's record is tied to a dead letter: by the letter's score, which is a time."""

from jobctl.formats.guard_records import FailureRecord
from jobctl.model import State
from jobctl.systems.dramatiq.keys import KEPT


def score_of(parking: FailureRecord) -> int:
    """Only a quarantined letter is kept from Dramatiq's sweep."""
    return parking.at + (KEPT if parking.state is State.QUARANTINED else 0)


def parking_of(score: bytes | None, record: bytes | None) -> FailureRecord | None:
    """A guard's record, if it is of this parking and not of an earlier one.

    A `dead` letter that an earlier release of the guard parked has KEPT in its score too.
    """
    parking = FailureRecord.load(record) if score and record else None
    return parking if parking and float(score or 0) % KEPT == parking.at else None
