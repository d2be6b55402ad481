"""The keys and records of the jobs that the guard has quarantined or dead-lettered.

Each key comes after the broker's `global_keyprefix`.
"""

import hashlib
from datetime import datetime

from jobctl.formats.guard_records import FailureRecord, from_milliseconds

# A hash: job id to a FailureRecord, a line break and the message as it stood in its list. The
# record's native `list` is that list's key, without the prefix.
# A dead job's record also has EXPIRES_AT.
PARKED_KEY = "jobctl:celery:parked"
EXPIRES_AT = "expires_at"  # Unix milliseconds. A record without it stays until someone acts.
# A hash: how many bytes the dead jobs take, and how far the guard's sweep is.
SWEEP_KEY = "jobctl:celery:sweep"
# With a delivery's digest after it: how many of its runs began and have not ended.
RUNS_KEY = "jobctl:celery:runs:"
# A hash: the id of each requeued job that has not finished, to `ready` or `retrying`. A running
# task is in no other key, and a canary has to be followed to its end.
FOLLOWED_KEY = "jobctl:celery:followed"
# A hash: a digest of each message that `jobctl restore` has lately put back in a list.
RESTORED_KEY = "jobctl:celery:restored"

# Properties of a message, which unlike its headers are not passed on to a retry.
ENQUEUED_AT = "jobctl_enqueued_at"  # Unix seconds
REQUEUED_AS = "jobctl_requeued_as"  # its field in FOLLOWED_KEY


def parked_record(failure: FailureRecord, message: bytes) -> bytes:
    """Return what is stored for a parked job: why it failed, and its message."""
    return failure.dump() + b"\n" + message


def read_parked(record: bytes) -> tuple[FailureRecord | None, bytes]:
    """Split a parked record into its failure, or None if that is damaged, and its message."""
    head, _, message = record.partition(b"\n")
    return FailureRecord.load(head), message


def expiry(failure: FailureRecord) -> datetime | None:
    """Return when the guard may delete a dead job, or None if it stays."""
    return from_milliseconds(failure.native.get(EXPIRES_AT))


def fingerprint(record: bytes) -> str:
    """Return a digest that shows whether a stored record has changed."""
    return hashlib.sha1(record, usedforsecurity=False).hexdigest()


def made_up_id(message: bytes) -> str:
    """Return a stable id for an entry that has no task id."""
    return f"corrupt-{hashlib.sha256(message).hexdigest()[:16]}"
