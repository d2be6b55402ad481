"""Reads the parents and children of a job, for `show`."""

from typing import Any

from jobctl.backends.redis import RedisServer, text
from jobctl.model import Selection, State
from jobctl.systems.rq.keys import Keys
from jobctl.systems.rq.reader import Scan

_MOST_SHOWN = 100  # of each


def read_relatives(server: RedisServer, keys: Keys, job_id: bytes) -> dict[str, Any]:
    """Return `parents` and `children`, where the job has any. One that is gone has no state."""
    children, parents = (
        sorted(some or ())
        for some in server.each("SRANDMEMBER", keys.relatives(job_id), _MOST_SHOWN)
    )
    scan = Scan(server, keys, Selection(states=frozenset(State)), details=False)
    jobs = {job.id: job for job in scan.read(keys.job + each for each in {*parents, *children})}

    def described(each: str) -> dict[str, Any]:
        job = jobs.get(each)
        return {"id": each, "wire_name": job and job.wire_name, "state": job and job.state}

    found = {
        "parents": [described(each) for each in map(text, parents)],
        # RQ leaves the id of a deleted child in the set.
        "children": [described(each) for each in map(text, children) if each in jobs],
    }
    return {key: relatives for key, relatives in found.items() if relatives}
