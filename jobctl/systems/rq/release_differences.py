"""The releases of RQ that jobctl works with, and what differs between them.

The command reads this without RQ installed, so only what runs in the application imports it.
"""

import json
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jobctl.common.supported_releases import RQ, Release, format_release, parse_release
from jobctl.errors import UsageError
from jobctl.systems.rq.keys import JSON, PICKLE

OLDEST_WITH_CRON = (2, 4)
OLDEST_FOR_SPAWNED_GUARD = (3, 0)  # before it, the work horse is always RQ's own Worker


def require_supported(recorded: str) -> None:
    """Raise UsageError if the version that a worker has recorded is too old."""
    found = re.match(r"[.\d]{0,17}", recorded)  # the rest is any text from the store
    release = parse_release(recorded)
    if found and release and release < RQ.oldest:
        raise UsageError(
            f"jobctl works with RQ {format_release(RQ.oldest)} and later, "
            f"and this queue runs on RQ {found[0]}."
        )


def installed_version() -> str:
    from rq.version import VERSION

    return VERSION


def _installed() -> Release:
    return parse_release(installed_version()) or RQ.newest_tested


@contextmanager
def one_line_refusal() -> Iterator[None]:
    """Make the `rq` command print a UsageError of the block as one line, with no traceback."""
    try:
        yield
    except UsageError as error:
        import click

        class UnsupportedRelease(UsageError, click.ClickException):
            pass

        raise UnsupportedRelease(str(error)) from None


def require_installed(oldest: Release, who: str) -> None:
    """Raise UsageError if the installed RQ is older than the release that `who` needs."""
    with one_line_refusal():
        RQ.require(installed_version(), oldest, who)


def encoding_of(serializer: Any) -> str | None:
    """Return "pickle" or "json" for an RQ serializer, or None for a custom one."""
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
    """Free the job's slot in its rate limit, on releases that have rate limits."""
    if _installed() >= (3, 0):
        from rq.rate_limit import release_slot

        release_slot(job)
