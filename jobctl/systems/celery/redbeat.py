"""Reads RedBeat's schedules. Its keys ignore the broker's prefix."""

import hashlib
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.formats.payload import load_json
from jobctl.formats.unicode import valid_unicode
from jobctl.model import Job, Schedule, schedule_job
from jobctl.systems.celery.canvas import CanvasStep, mapping
from jobctl.systems.celery.schedules import with_steps

INDEX = b":schedule"


class Entry(NamedTuple):
    """A schedule as RedBeat has it stored."""

    index_key: bytes
    key: bytes
    score: bytes
    definition: bytes


def read_redbeat(server: RedisServer, *, is_removable: bool) -> list[Schedule]:
    """Return every schedule that RedBeat has stored, disabled ones too."""
    alike = sorted({b"redbeat:" + INDEX, *server.keyspace.search(INDEX + b"$")})
    # Unlike another system's sorted set, RedBeat's names keys that have its own prefix.
    indexes = [
        index
        for index, first in zip(alike, server.each("ZRANGE", alike, 0, 9), strict=True)
        if any(key.startswith(index.removesuffix(INDEX)) for key in first or ())
    ]
    schedules = []
    for pages in paging.sorted_sets(server, indexes):
        entries = {
            key: (index, text(key.removeprefix(prefix)), score)
            for index, page in pages.items()
            for key, score in page.items()
            if key.startswith(prefix := index.removesuffix(INDEX))
        }
        for keys, stored in server.stream("HGET", entries, "definition"):
            for key, raw in zip(keys, stored, strict=True):
                definition = load_json(raw or b"")
                if isinstance(definition, dict) and definition.get("task"):
                    step, (index, name, score) = CanvasStep(definition, "nothing"), entries[key]
                    own, *later = with_steps(_schedule(step, name, score), step.options)
                    if is_removable:
                        own = replace(own, as_job=_as_job(own, Entry(index, key, score, raw)))
                    schedules += [own, *later]
    return sorted(schedules, key=lambda each: each.id)


def _as_job(schedule: Schedule, entry: Entry) -> Job:
    """Return what a discard takes to remove a schedule."""
    # A schedule's id is not unique: it has no prefix, and none of an unnamed entry's values.
    digest = hashlib.sha256(entry.key).hexdigest()[:8]
    return schedule_job(schedule, f"redbeat:{schedule.id}:{digest}", entry)


def _schedule(step: CanvasStep, name: str, score: bytes) -> Schedule:
    """Convert a RedBeat definition, whose `score` is the time of its next run."""
    timing = dict(mapping(step.signature.get("schedule")))
    spec = " ".join([str(timing.pop("__type__", "")), *(f"{k}={v}" for k, v in timing.items())])
    queue, due = step.options.get("queue"), float(score)
    return Schedule(
        # An unnamed entry's key is its call, values and all.
        id=valid_unicode(step.name) if name.startswith(f"{step.name}(") else name,
        wire_name=valid_unicode(step.name),
        version=step.version,
        queue=valid_unicode(queue) if queue else None,
        spec=valid_unicode(spec if step.signature.get("enabled", True) else f"{spec} (disabled)"),
        next_at=datetime.fromtimestamp(due, UTC) if 0 < due < 2**35 else None,
        body=step.own_call,
    )
