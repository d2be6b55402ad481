"""The releases of RQ that jobctl works with, and what differs between them.

The command reads this without RQ installed, so only what runs in the application imports it.
"""

import json
import pickle
import re
from typing import Any

from jobctl.errors import UsageError
from jobctl.systems.rq.keys import JSON, PICKLE

OLDEST = (1, 16)
OLDEST_FOR_GUARD = (2, 3)
OLDEST_WITH_CRON = (2, 4)
OLDEST_FOR_SPAWNED_GUARD = (3, 0)  # before it, the work horse is always RQ's own Worker


def require_supported(version: str) -> None:
    """`version` is that of the application's RQ, or the one that a worker has recorded."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})[.\d]{0,8}", version)
    if found and (int(found[1]), int(found[2])) < OLDEST:
        raise UsageError(
            f"jobctl works with RQ {OLDEST[0]}.{OLDEST[1]} and later, "
            f"and this queue runs on RQ {found[0]}."
        )


def require_installed(oldest: tuple[int, int], what: str) -> None:
    if _installed() >= oldest:
        return
    import click
    from rq.version import VERSION

    class UnsupportedRelease(UsageError, click.ClickException):
        """The `rq` command prints this as one line, where it would hide an ImportError."""

    raise UnsupportedRelease(
        f"{what} works with RQ {oldest[0]}.{oldest[1]} and later, and this is RQ {VERSION}."
    )


def _installed() -> tuple[int, ...]:
    from rq.version import VERSION

    return tuple(map(int, re.findall(r"\d+", VERSION)[:2]))


def encoding_of(serializer: Any) -> str | None:
    """Of anything that RQ takes as a serializer. None for one of the application's own."""
    from rq import serializers

    resolved: Any = serializers.resolve_serializer(serializer)
    if resolved in (serializers.DefaultSerializer, pickle):
        return PICKLE
    return JSON if resolved in (serializers.JSONSerializer, json) else None


def end_execution(worker: Any, job: Any, execution: Any, pipeline: Any) -> None:
    """Take a job out of the started registry. It can be called again if the pipeline fails."""
    if _installed() >= (3, 0):
        worker.cleanup_execution(job, pipeline, execution)
    else:
        worker.execution = execution
        worker.cleanup_execution(job, pipeline)


def release_rate_limit(job: Any) -> None:
    if _installed() >= (3, 0):
        from rq.rate_limit import release_slot

        release_slot(job)
