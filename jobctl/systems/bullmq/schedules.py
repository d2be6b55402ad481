"""Reads BullMQ's job schedulers and older repeatable jobs."""

from itertools import chain

from jobctl.backends.redis import paging, text
from jobctl.formats.guard_records import from_milliseconds
from jobctl.formats.payload import VERSION_HEADER, version_of
from jobctl.model import Schedule
from jobctl.systems.bullmq.job_format import options_of
from jobctl.systems.bullmq.keys import Namespace


def read_schedules(space: Namespace) -> list[Schedule]:
    """Return the schedules of every queue."""
    queues = {base + b"repeat": each.name for base, each in space.queues.items()}
    pages = chain.from_iterable(map(dict.items, paging.sorted_sets(space.server, queues)))
    listed = sorted((key, *each) for key, page in pages for each in page.items())
    keys = [key + b":" + member for key, member, _ in listed]
    rows = space.server.each("HMGET", keys, "name", "data", "opts", "pattern", "every", "ic")
    found = []
    for (key, member, score), row in zip(listed, rows, strict=True):
        name, data, options, pattern, every, is_scheduler = row or [None] * 6
        # An older repeatable job has its data in its next run alone, and maybe no hash.
        body = (data or b"{}") if is_scheduler else None
        header = (options_of(options) or {}).get(VERSION_HEADER)
        found.append(
            Schedule(
                f"{queues[key]}:{text(member)}",
                text(name or member.partition(b":")[0]),
                version_of(body, header=header) if body else None,
                queues[key],
                f"every {text(every)} ms" if every else pattern and text(pattern),
                from_milliseconds(score),
                body,
            )
        )
    return found
