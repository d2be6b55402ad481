"""The format of what guards store: counts, dropped jobs and the failure record of a parked job."""

import time
import traceback as tracebacks
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import orjson

from jobctl.errors import StoreError
from jobctl.formats.tracebacks import error_origin
from jobctl.formats.unicode import valid_unicode
from jobctl.model import ErrorOrigin, Job, State

FORMAT = 1
NEARLY_FULL = 0.9  # of maxmemory: past it, a guard keeps nothing more on Redis

# On Redis, after the queue's own key prefix. The hash has the fields `format`, `worker` (when a
# guarded worker was last heard from) and `MEASURE:VERSION:NAME`. Times are Unix milliseconds, and
# a version that cannot be read is 0.
STATS_KEY = "jobctl:guard"
MEASURES = ("enqueued", "dequeued", "enqueued_at", "dequeued_at")
# A hash of the jobs that a guard could not keep. `HOUR:NAME` holds `NUMBER:TIME`, with the hour
# since 1970 and the time of the last one.
DROPPED_KEY = "jobctl:dropped"

# Names come from the wire, so there may be no end to them. Past this many, or where a name cannot
# be read, jobs are counted under OTHER_NAMES, which may therefore stand for any name.
MOST_NAMES, OTHER_NAMES = 10_000, "(other names)"

_LONGEST_TEXT = 16_000


def require_known(found: int) -> None:
    """Raise StoreError if a guard wrote a newer format than this release reads."""
    if found > FORMAT:
        raise StoreError(
            f"A guard wrote format {found} to this store, and this jobctl reads format {FORMAT}. "
            "Upgrade jobctl to the release that the workers have."
        )


def storable(text: str) -> str:
    """Return `text` with whatever JSON or Postgres would refuse escaped."""
    return valid_unicode(text).replace("\0", "\\x00")


def from_milliseconds(stamp: Any) -> datetime | None:
    """Return the time for a number of Unix milliseconds, or None if it is not valid."""
    try:
        return datetime.fromtimestamp(float(stamp) / 1000, UTC)
    except (TypeError, ValueError, OverflowError, OSError):
        return None


@dataclass(frozen=True, slots=True)
class FailureRecord:
    """Why a guard parked a job."""

    state: State
    reason: str
    error: str
    traceback: str | None = None
    at: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
    # What one system needs beyond that, as plain JSON values.
    native: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def dead(cls, error: BaseException, reason: str = "exhausted") -> "FailureRecord":
        """Return the record of a job that failed for good with `error`."""
        message = "".join(tracebacks.format_exception_only(error)).strip()
        return cls(State.DEAD, reason, message, "".join(tracebacks.format_exception(error)))

    @property
    def origin(self) -> ErrorOrigin | None:
        """The innermost exception of the traceback, if the record has one."""
        return error_origin(self.traceback) if isinstance(self.traceback, str) else None

    def dump(self) -> bytes:
        return orjson.dumps(
            {
                "format": FORMAT,
                "state": self.state,
                "reason": self.reason,
                "error": storable(self.error[:_LONGEST_TEXT]),
                "traceback": self.traceback and storable(self.traceback[-_LONGEST_TEXT:]),
                "at": self.at,
                "native": self.native,
            }
        )

    @classmethod
    def load(cls, stored: bytes | str | None) -> "FailureRecord | None":
        """Parse a record. None if it is absent or damaged. Raises StoreError for a newer format."""
        try:
            record = orjson.loads(stored or b"")
            require_known(record["format"])
            state, reason, error = State(record["state"]), record["reason"], record["error"]
            at, native = int(record["at"]), dict(record["native"])
            failure_record = cls(state, str(reason), str(error), record["traceback"], at, native)
        except (ValueError, TypeError, KeyError):
            return None
        return failure_record if state in (State.QUARANTINED, State.DEAD) else None

    def explain(self, job: Job) -> None:
        """Copy the state, reason, error and time of the failure onto `job`."""
        job.state, job.reason, job.error = self.state, self.reason, self.error
        job.failed_at = from_milliseconds(self.at)
        job.error_origin = self.origin
