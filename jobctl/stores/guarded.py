"""What any store says about its guard."""

from datetime import datetime

from jobctl.stores.base import Finding
from jobctl.values import spoken


def guard_finding(last_worker: datetime | None, now: datetime, how_to_install: str) -> Finding:
    """`last_worker` is when a guarded worker last started or took a job."""
    if last_worker is None:
        return Finding("guard", "note", "No worker has run with jobctl's guard.", how_to_install)
    ago = spoken(now - last_worker)
    return Finding("guard", "ok", f"A guard is in use: a worker with it was active {ago} ago.")
