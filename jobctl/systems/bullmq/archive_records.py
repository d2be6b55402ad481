"""Dumps a BullMQ job whole, as an archive record: its location, its hash and its other keys."""

from collections.abc import Sequence

from jobctl.backends.redis import text
from jobctl.backends.redis.key_dumps import dump_keys, from_plain, to_plain
from jobctl.model import Job, Record
from jobctl.systems.bullmq.job_format import location_of
from jobctl.systems.bullmq.keys import JobLocation, Namespace

# What follows a job's key in each of its keys.
SUFFIXES = ("", ":logs", ":dependencies", ":processed", ":failed", ":unsuccessful")


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    """Return the record of each job whose hash still exists, by its id."""
    locations: dict[str, JobLocation] = {job.id: location_of(job) for job in jobs}
    keys = [each.key + suffix.encode() for each in locations.values() for suffix in SUFFIXES]
    found = dump_keys(space.server, keys)
    return {
        job_id: {
            "queue": to_plain(location.base[len(space.prefix) : -1]),
            "id": to_plain(location.member),
            "index": location.state_key.decode(),
            "score": location.score and text(location.score),
            "keys": {
                s: found[key] for s in SUFFIXES if (key := location.key + s.encode()) in found
            },
        }
        for job_id, location in locations.items()
        if location.key in found
    }


def location_in(space: Namespace, record: Record) -> JobLocation:
    """Return the location that a record names."""
    base, score = space.prefix + from_plain(record["queue"]) + b":", record["score"]
    ticks = None if score is None else b"%d" % min(max(float(score), 0), 2**63)
    return JobLocation(base, from_plain(record["id"]), from_plain(record["index"]), ticks)


def fields_of(record: Record) -> dict[str, bytes]:
    """Return the fields of the job's hash in a record."""
    own = record["keys"][""]
    words = [from_plain(each) for each in own["value"]] if own["type"] == "hash" else []
    return dict(zip(map(text, words[::2]), words[1::2], strict=True))
