"""Parses the fields of a BullMQ job's hash."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, cast

from jobctl.formats.payload import load_json
from jobctl.model import Job
from jobctl.systems.bullmq.keys import JobLocation

# Bull and BullMQ 4 count attempts in `attemptsMade`, and later releases in `atm`.
BASIC_FIELDS = ("name", "data", "opts", "atm", "attemptsMade", "failedReason", "timestamp")
# A token is the digest of these.
TOKEN_FIELDS = (*BASIC_FIELDS, "ats", "processedOn", "finishedOn")
DETAIL_FIELDS = (*TOKEN_FIELDS, "pb", "deid", "rjk", "parentKey")
PARENT, SCHEDULER = "parent", "scheduler"


class BundlePlace(NamedTuple):
    """A job's place in a flow, or beside its scheduler."""

    turn: int  # the bundle's jobs are deleted from the lowest to the highest
    awaited: int = 0  # how many children it waited for when the bundle was read
    needs: str | None = None  # PARENT or SCHEDULER, which must be restored before it


class JobLinks(NamedTuple):
    """The options and links to other keys that a change of a job must respect."""

    is_lifo: bool = False
    deduplication: bytes | None = None
    throttled_until: int = 0  # where its deduplication id is held for a time, not until it ends
    scheduler: bytes | None = None
    parent: bytes | None = None
    latest_run: bytes | None = None  # of a schedule: that job's key
    in_bundle: BundlePlace | None = None  # set for a discard that takes its whole bundle


class JobDetails(NamedTuple):
    """What `Job.native` holds."""

    location: JobLocation
    links: JobLinks


def token_of(row: Sequence[bytes | None]) -> str:
    """Return the token of a hash, from a row that starts with its TOKEN_FIELDS."""
    return hashlib.sha1(b"|".join([each or b"" for each in row[: len(TOKEN_FIELDS)]])).hexdigest()


def details_of(job: Job) -> JobDetails:
    """Return the location and links of a job that was read with its details."""
    return cast(JobDetails, job.native)


def location_of(job: Job) -> JobLocation:
    return details_of(job).location


@lru_cache(maxsize=256)
def options_of(stored: bytes | None) -> dict[str, Any] | None:
    """Return a job's parsed `opts`, or None if they are damaged."""
    return found if isinstance(found := load_json(stored or b"{}"), dict) else None


def links_of(fields: dict[str, Any]) -> JobLinks:
    """Return the links that the fields of a job's hash name."""
    options = options_of(fields.get("opts")) or {}
    terms = options["de"] if isinstance(options.get("de"), dict) else {}
    ttl = 0 if terms.get("keepLastIfActive") else read_number(terms.get("ttl"))
    until = int(ttl and read_number(fields.get("timestamp")) + ttl)
    deduplication, scheduler, parent = map(fields.get, ("deid", "rjk", "parentKey"))
    return JobLinks(bool(options.get("lifo")), deduplication, until, scheduler, parent)


def read_number(value: Any) -> float:
    """Return a positive number, or 0 if the value is absent or damaged."""
    with suppress(ValueError, TypeError, OverflowError):
        if value and 0 < (number := float(value)) < 2**63:
            return number
    return 0
