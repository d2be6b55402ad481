"""Dumps a job whole, as a record for an archive."""

from collections.abc import Sequence

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.backends.redis.key_dumps import dump_keys, from_plain
from jobctl.model import PARKED, Job, Record
from jobctl.systems.rq.keys import Keys, host_id, location_of


def dump(server: RedisServer, keys: Keys, jobs: Sequence[Job]) -> dict[str, Record]:
    """Return each job's keys and position as an archive record, by id. A deleted job has none."""
    owned = [keys.owned_by(host_id(job)) for job in jobs]
    stored: list[bytes] = []
    for some in zip(*(roles.values() for roles in owned), strict=True):
        stored += set(some) - paging.absent(server, some)
    found = dump_keys(server, stored)
    return {
        job.id: {"keys": {role: found[key] for role, key in roles.items() if key in found}}
        | position_of(job)
        for job, roles in zip(jobs, owned, strict=True)
        if roles["job"] in found
    }


def position_of(job: Job) -> Record:
    """Return the part of a record that says where the job is.

    It comes from the job as it was read, which every write checks, because a hash may not have the
    true status.
    """
    at = location_of(job)
    score = at.score and text(at.score)
    if job.state in PARKED:
        return {"failed_score": score}
    return {"waiting": {"status": text(at.status or b""), "score": score}}


def fields_of(record: Record, *names: str) -> list[bytes | None]:
    """Return these fields of the job's hash in a record, with None for each that is absent."""
    stored = record["keys"]["job"]["value"]
    fields = dict(zip(stored[::2], stored[1::2], strict=True))
    return [from_plain(fields[name]) if name in fields else None for name in names]
