"""Dumps a BullMQ job whole, as an archive record: its location, its hash and its other keys."""

from collections.abc import Sequence

from jobctl.backends.redis import text
from jobctl.backends.redis.key_dumps import dump_keys, from_plain, to_plain
from jobctl.model import Job, Record
from jobctl.systems.bullmq.job_format import details_of, location_of
from jobctl.systems.bullmq.keys import REPEAT, JobLocation, Namespace

# What follows a job's key in each of its keys.
SUFFIXES = ("", ":logs", ":dependencies", ":processed", ":failed", ":unsuccessful")


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    """Return, by id, the record of each job whose hash still exists, and of each schedule."""
    keys = [key for job in jobs for key in keys_of(location_of(job)).values()]
    found, records = dump_keys(space.server, keys), {}
    for job in jobs:
        location, links = details_of(job)
        # An older repeatable job has no hash.
        if location.key not in found and not job.is_schedule:
            continue
        record: Record = {
            "queue": to_plain(location.base[len(space.prefix) : -1]),
            "id": to_plain(location.member),
            "index": location.state_key.decode(),
            "score": location.score and text(location.score),
            "keys": {s: found[key] for s, key in keys_of(location).items() if key in found},
        }
        if links.in_bundle and links.in_bundle.needs:
            record["needs"] = links.in_bundle.needs
        records[job.id] = record
    return records


def keys_of(location: JobLocation) -> dict[str, bytes]:
    """Return the keys that a job or a schedule may have, by their suffix."""
    suffixes = SUFFIXES[:1] if location.state_key == REPEAT else SUFFIXES
    return {suffix: location.key + suffix.encode() for suffix in suffixes}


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
