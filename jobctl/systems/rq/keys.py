"""RQ's key names, and what its hash fields hold."""

import re
from datetime import UTC, datetime
from os import fsencode
from typing import NamedTuple, cast

from jobctl.model import Job

PARKED_STATUSES = (b"failed", b"stopped")
FAILURE_FIELD = "jobctl_parking"  # the guard's record, in the job's own hash
EDIT_FIELD = "jobctl_edit"  # it differs after each edit
# Every way back to a queue rewrites one of these, so a token of them shows if the job has moved.
PARKED_TOKEN = (b"status", b"enqueued_at", b"ended_at", EDIT_FIELD.encode())
WAITING_TOKEN = (*PARKED_TOKEN[1:], b"created_at", b"last_heartbeat")
PICKLE, JSON = "pickle", "json"
CALLBACK_MARK = "#"  # in the id of a callback, after that of its job
_RUN_ID = re.compile(rb":[0-9a-f]{32}$")
# The word after the prefix in each key of RQ, rq-scheduler and jobctl.
_KINDS = frozenset(
    b"""job results execution executions queue queues wip finished failed deferred ready scheduled
    canceled worker workers suspended clean_registries clean_started_registry clean_groups group
    groups rl rl-keys cron_job cron_jobs cron_scheduler cron_schedulers scheduler scheduler-lock
    scheduler_lock scheduler_instance jobctl""".split()
)


class Keys:
    """The names of the keys under one prefix."""

    def __init__(self, namespace: str) -> None:
        self.prefix = fsencode(namespace) + b":"
        self.queues = self.prefix + b"queues"
        self.job = self.prefix + b"job:"
        self.results = self.prefix + b"results:"
        self.queue = self.prefix + b"queue:"
        self.failed = self.prefix + b"failed:"
        self.worker = self.prefix + b"worker:"

    def of(self, *parts: bytes) -> bytes:
        """Return the key that is made of the prefix and these parts."""
        return self.prefix + b":".join(parts)

    def is_known(self, key: bytes) -> bool:
        """Return whether a key under the prefix is of a kind that jobctl knows."""
        return key[len(self.prefix) :].partition(b":")[0] in _KINDS

    def relatives(self, job_id: bytes) -> tuple[bytes, bytes]:
        """Return the keys of the sets of a job's dependents and of its dependencies."""
        return self.job + job_id + b":dependents", self.job + b":" + job_id + b":dependencies"

    def owned_by(self, job_id: bytes) -> dict[str, bytes]:
        """Return the keys that go when RQ deletes a job, by their names in an archive."""
        owned = (self.job + job_id, self.results + job_id, *self.relatives(job_id))
        return dict(zip(("job", "results", "dependents", "dependencies"), owned, strict=True))


class JobLocation(NamedTuple):
    """Where a job is, and what else a write needs to know of it: `Job.native`."""

    queue: bytes
    status: bytes | None  # None where there is no hash
    score: bytes | None = None  # in the registry of that status, if it is listed there
    ttl: bytes | None = None
    group: bytes | None = None
    limit: tuple[bytes, bytes] | None = None  # a rate limit's key, and its number of slots
    repeats: bool = False
    encoding: str | None = None  # of its data, if that is a call. Set even without details
    worker: str | None = None  # the last that started it
    unreported_run: datetime | None = None  # when that was, if it has not reported the end
    result_ttl: float | None = None  # seconds for which it stays once finished, where it says


def location_of(job: Job) -> JobLocation:
    """Return where a job is. The job must have been read from an RQ store."""
    return cast(JobLocation, job.native)


def rate_limit(key: bytes | None, slots: bytes | None) -> tuple[bytes, bytes] | None:
    """Return a rate limit's key and number of slots, or None if the job has no valid one."""
    return (key, slots) if key and slots and slots.isdigit() and slots.strip(b"0") else None


def host_id(job: Job) -> bytes:
    """Return the id of the hash that holds this job or callback."""
    return (job.id.rpartition(CALLBACK_MARK)[0] if job.host_state else job.id).encode()


def leased_id(member: bytes) -> bytes:
    """Return the job id in an entry of the started registry.

    Since RQ 2.0 an entry ends in the id of the run. Until 2.0 a job's id may have colons.
    """
    return _RUN_ID.sub(b"", member)


def read_time(stamp: bytes | None) -> datetime | None:
    """Parse a time from a hash, or return None if it is empty or invalid."""
    try:
        moment = datetime.fromisoformat(stamp.decode()) if stamp else None
    except ValueError:
        return None
    return moment if moment is None or moment.tzinfo else moment.replace(tzinfo=UTC)


def write_time(moment: datetime) -> str:
    """Format a time as RQ stores it in a hash."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def from_seconds(seconds: bytes | float | None) -> datetime | None:
    """Return the time of a Unix timestamp, or None if it is empty or invalid."""
    try:
        return datetime.fromtimestamp(float(seconds or ""), UTC)
    except (ValueError, OverflowError, OSError):
        return None


def entry_time(entry_id: bytes) -> datetime | None:
    """Return when an entry was added to a stream."""
    return from_seconds(int(entry_id.partition(b"-")[0]) / 1000)
