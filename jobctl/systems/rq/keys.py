"""RQ's key names, and what its hash fields hold."""

import re
from datetime import UTC, datetime
from os import fsencode

PARKED_STATUSES = (b"failed", b"stopped")
PARKING_FIELD = "jobctl_parking"  # the guard's record, in the job's own hash
_RUN_ID = re.compile(rb":[0-9a-f]{32}$")


class Keys:
    def __init__(self, namespace: str) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.queues = self.prefix + b"queues"
        self.job = self.prefix + b"job:"
        self.results = self.prefix + b"results:"
        self.queue = self.prefix + b"queue:"

    def of(self, *parts: bytes) -> bytes:
        return self.prefix + b":".join(parts)

    def owned_by(self, job_id: bytes) -> dict[str, bytes]:
        """The keys that go when RQ deletes a job."""
        return {
            "job": self.job + job_id,
            "results": self.results + job_id,
            "dependents": self.job + job_id + b":dependents",
            "dependencies": self.job + b":" + job_id + b":dependencies",
        }


def leased_id(member: bytes) -> bytes:
    """Since RQ 2.0 a lease ends in the id of the run. Until 2.0 a job's id may have colons."""
    return _RUN_ID.sub(b"", member)


def read_time(stamp: bytes | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat(stamp.decode()) if stamp else None
    except ValueError:
        return None
    return moment if moment is None or moment.tzinfo else moment.replace(tzinfo=UTC)


def write_time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def from_seconds(seconds: bytes | float | None) -> datetime | None:
    try:
        return datetime.fromtimestamp(float(seconds or ""), UTC)
    except (ValueError, OverflowError, OSError):
        return None


def entry_time(entry_id: bytes) -> datetime | None:
    """When an entry was added to a stream."""
    return from_seconds(int(entry_id.partition(b"-")[0]) / 1000)
