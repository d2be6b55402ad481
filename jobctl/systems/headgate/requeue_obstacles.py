"""Decides which parked jobs cannot be requeued, on either store."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jobctl.common.disk_collections import IdCounter
from jobctl.model import Job, SkipReason
from jobctl.systems.headgate.job_format import CRASHED

NAMED_JOBS = 10


class RequeueObstacles(NamedTuple):
    """What may keep one job from a requeue. At least one of the first three fields is set."""

    is_overdue: bool
    is_blocked: bool  # its fingerprint is on the quarantine list
    unique_key: bytes | None  # that it needs while it is live
    key_is_held: bool


def skips(
    jobs: Sequence[Job], job_obstacles: Mapping[str, RequeueObstacles], claimed: IdCounter
) -> dict[str, SkipReason]:
    """Return, by id, why each job that cannot be requeued is skipped.

    `claimed` holds the unique keys of the jobs that come before these.
    """
    found = {}
    for job in jobs:
        if not (each := job_obstacles.get(job.id)):
            continue
        if each.is_overdue:
            found[job.id] = SkipReason.EXPIRED
        elif each.is_blocked and job.native_state != CRASHED:
            # No worker would claim it, and the next sweep would park it as a crash.
            found[job.id] = SkipReason.PROTECTED
        elif each.unique_key and (each.key_is_held or not claimed.fresh([each.unique_key.hex()])):
            found[job.id] = SkipReason.CONFLICT
    return found


def bundles(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """Return the crashed jobs by fingerprint. Headgate releases each such group as a whole."""
    found = defaultdict(list)
    for job in jobs:
        if job.bundle:
            found[job.bundle].append(job)
    return found


def incomplete_bundle_skips(
    planned: Mapping[str, Sequence[Job]],
    crashed: Mapping[str, Sequence[str]],
    skipped: Collection[str],
) -> dict[str, SkipReason]:
    """Return skips for the rest of each bundle that has a skipped job, or has changed."""
    found: dict[str, SkipReason] = {}
    for fingerprint, jobs in planned.items():
        free = {job.id for job in jobs if job.id not in skipped}
        if len(free) < len(jobs) or free != set(crashed.get(fingerprint, ())):
            found |= dict.fromkeys(free, SkipReason.CHANGED)
    return found


def requeue_notes(
    jobs: Sequence[Job],
    skipped: Mapping[str, SkipReason],
    freed: Sequence[str],
) -> list[str]:
    """Return the notes that the plan of a requeue shows. The arguments are those of `preview`."""
    notes = []
    if SkipReason.PROTECTED in skipped.values():
        notes.append(
            "A job that shares its fingerprint with a crashed one cannot run until that is "
            "released. Requeue the crashed jobs first (--state dead), or release it in Headgate."
        )
    if any("checkpoint records step" in (job.error or "") for job in jobs):
        notes.append(
            "Some jobs were parked because their steps changed since a checkpoint. "
            "They run only on a worker that has the earlier steps."
        )
    if freed:
        named = ", ".join(freed[:NAMED_JOBS]) + (" and more" if freed[NAMED_JOBS:] else "")
        notes.append(f"The release also lets waiting jobs with that fingerprint run: {named}.")
    return notes
