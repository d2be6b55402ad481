"""The messages that several stores give, in `doctor` and in a plan."""

from collections.abc import Iterable
from datetime import datetime

from jobctl.backends.store import Finding
from jobctl.common.formatting import format_duration
from jobctl.common.supported_releases import LIBRARIES, format_release
from jobctl.formats.worker_records import library_of
from jobctl.model import Worker, WorkerState

RECLAIMED = "Any live worker takes back a stalled job by itself, so see that one is running."


def guard_finding(last_worker: datetime | None, now: datetime, how_to_install: str) -> Finding:
    """Return the finding on whether a guard is in use.

    `last_worker` is when a guarded worker last started or took a job.
    """
    if last_worker is None:
        return Finding("guard", "note", "No worker has run with jobctl's guard.", how_to_install)
    ago = format_duration(now - last_worker)
    return Finding("guard", "ok", f"A guard is in use: a worker with it was active {ago} ago.")


def untested_findings(workers: Iterable[Worker]) -> list[Finding]:
    """Return a note for each release that guarded workers run and that jobctl is not tested on."""
    running = (library_of(each) for each in workers if each.state is not WorkerState.SILENT)
    return [
        Finding(
            "guard",
            "note",
            f"Workers run {name} {version}, which is untested: this jobctl is tested up to "
            f"{name} {format_release(LIBRARIES[name].newest_tested)}.",
            "Upgrade jobctl.",
        )
        for name, version in sorted(set(filter(None, running)))
        if name in LIBRARIES and LIBRARIES[name].is_untested(version)
    ]
