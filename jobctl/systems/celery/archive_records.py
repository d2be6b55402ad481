"""Dumps Celery jobs whole, for an archive or an edit.

A record has one of three forms:

- {"parked": the parked record}
- {"message": a list's entry or a claim, "list": the key of its list without the prefix}
- {"held": the job's id}, for a job that is only in a worker's memory
"""

from collections.abc import Sequence

from jobctl.backends.redis.key_dumps import to_plain
from jobctl.model import PARKED, Job, Record
from jobctl.systems.celery.dead_letters import fingerprint
from jobctl.systems.celery.keys import Namespace
from jobctl.systems.celery.reader import location_of


def dump_jobs(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    """Return each job's record by its id. A parked job that has changed is left out."""
    parked = read_unchanged_parked(space, jobs)
    records: dict[str, Record] = {key: {"parked": to_plain(each)} for key, each in parked.items()}
    for job in jobs:
        location = location_of(job)
        if location.message is not None:
            key = location.list_key and to_plain(location.list_key.removeprefix(space.prefix))
            records[job.id] = {"message": to_plain(location.message), "list": key}
        elif job.stalled:
            records[job.id] = {"held": job.id}
    return records


def read_unchanged_parked(space: Namespace, jobs: Sequence[Job]) -> dict[str, bytes]:
    """Return, by id, the stored record of each parked job that is still as the scan saw it."""
    if not (parked := [job for job in jobs if job.state in PARKED]):
        return {}
    stored = space.server.call("HMGET", space.parked, *(location_of(job).field for job in parked))
    return {
        job.id: record
        for job, record in zip(parked, stored or (), strict=False)
        if record is not None and fingerprint(record) == job.token
    }
