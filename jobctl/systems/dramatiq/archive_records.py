"""Dumps a Dramatiq job whole, as the record that an archive stores."""

from collections.abc import Sequence

from jobctl.backends.redis import Command
from jobctl.backends.redis.key_dumps import from_plain, to_plain
from jobctl.model import Job, Record
from jobctl.systems.dramatiq.dead_letters import failure_record_of
from jobctl.systems.dramatiq.job_format import location_of
from jobctl.systems.dramatiq.keys import DEAD
from jobctl.systems.dramatiq.namespace import Namespace


def dump(space: Namespace, jobs: Sequence[Job]) -> dict[str, Record]:
    """Return the record of each job whose message is still stored, by its id."""
    keys = space.keys
    commands: list[Command] = []
    for queue, part, redis_id in (location_of(job).address for job in jobs):
        commands += [
            ("HGET", keys.messages(queue, part), redis_id),
            ("ZSCORE", keys.index(queue, DEAD), redis_id),
            ("HGET", keys.failure_records(queue), redis_id),
        ]
    replies = iter(space.server.pipeline(commands))
    return {
        job.id: {
            "queue": to_plain(location_of(job).queue),
            "part": location_of(job).part.decode(),
            "redis_id": to_plain(location_of(job).redis_id),
            "message": to_plain(message),
            "score": score and to_plain(score),
            "parking": to_plain(record) if failure_record_of(score, record) else None,
        }
        for job, message, score, record in zip(jobs, replies, replies, replies, strict=True)
        if message is not None
    }


def address_in(record: Record) -> tuple[bytes, bytes, bytes]:
    """Return the queue, the part and the Redis id that a record names."""
    return from_plain(record["queue"]), from_plain(record["part"]), from_plain(record["redis_id"])
