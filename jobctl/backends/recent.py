"""Recent traffic: the finished jobs, events and results that show what producers send now."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from jobctl.backends.gaps import Gap
from jobctl.model import Job, State

SAMPLE_SIZE = 100  # finished jobs of each wire name and version
NEWEST_WITHIN = timedelta(days=7)  # how old the newest finished job of a name may be


class Sighting(NamedTuple):
    """A wire name that was sent, of which the store keeps an event or a result but no payload."""

    wire_name: str
    version: int | None
    queue: str | None
    last_at: datetime


class Recent(NamedTuple):
    """What a store shows of the jobs that were enqueued since some time, and are gone."""

    jobs: Sequence[Job] = ()  # finished, with their bodies: up to SAMPLE_SIZE of each kind
    older: Sequence[Job] = ()  # the newest finished job of each name that has none in `jobs`
    sightings: Sequence[Sighting] = ()
    gaps: Sequence[Gap] = ()


def sample_finished(jobs: Iterable[Job], since: datetime, now: datetime) -> Recent:
    """Sample the finished ones of these jobs, which have their details and come in any order."""
    sample: list[Job] = []
    taken: Counter[tuple[str, int | None]] = Counter()
    newest: dict[str, tuple[datetime, Job]] = {}
    for job in jobs:
        name, at = job.wire_name, job.enqueued_at
        if job.state is not State.FINISHED or not name or not at:
            continue
        if at >= since:
            taken[name, job.version] += 1
            if taken[name, job.version] <= SAMPLE_SIZE:
                sample.append(job)
        elif now - at <= NEWEST_WITHIN and (name not in newest or at > newest[name][0]):
            newest[name] = at, job
    sampled = {name for name, _ in taken}
    return Recent(sample, [job for name, (_, job) in newest.items() if name not in sampled])
