"""The records that the guard keeps of the jobs in a worker's memory. They hold no payload.

Kombu's claim names no worker, and is gone once a task begins unless that is acknowledged late.
"""

from typing import Any, NamedTuple

import orjson

from jobctl.formats.unicode import valid_unicode

# With a worker's id after it. A hash: each delivery's identity to WAITING or STARTED and its Held.
HELD_KEY = "jobctl:celery:held:"
WAITING, STARTED = b"w", b"s"
# With a worker's id after it. A set of the deliveries that this worker must no longer start.
WITHDRAWN_KEY = "jobctl:celery:withdrawn:"
# A key of the envelope in a claim, which holds a Mark.
MARK = "jobctl_claim"
# Fields of the guard's stats: when a worker that records its jobs was last seen, in Unix
# milliseconds, and its visibility timeout in seconds.
TRACKED_AT, VISIBILITY = "watched", "visibility_timeout"
# In a worker's own record: the content types that it takes, or null for all, and those among
# Celery's own for which it has another decoder.
ACCEPTS, OWN_DECODERS = "accepts", "own_decoders"
# When jobctl sends one of these inspect commands, a guarded worker replies with its id under
# ON_RECORD.
INSPECT_COMMANDS = ("stats", "registered", "scheduled", "reserved", "active")
WORKER_ID_FIELD = "jobctl_worker"


def identity(job_id: object, tag: object) -> str:
    """Return the key of one delivery of a job.

    It needs both parts: a retry has the same id, and some clients give every message one tag.
    """
    return valid_unicode(f"{job_id!s} {tag!s}")


def node_of(worker_id: str) -> str:
    """Return Celery's name for a worker. The guard's id adds a suffix, to make it unique."""
    return worker_id.rpartition("/")[0]


class ClaimMark(NamedTuple):
    """What a guard writes into Kombu's claim, to say which worker made it.

    Kombu keeps the mark when it delivers the message again, so it counts only for the claim that
    was made at `claimed_at`.
    """

    worker: str
    claimed_at: float
    list_key: str  # without the prefix

    @classmethod
    def load(cls, stored: object) -> "ClaimMark | None":
        """Return the mark in a parsed JSON value, or None if it is damaged."""
        if not isinstance(stored, (list, tuple)) or len(stored) != 3:
            return None
        worker, claimed_at, list_key = stored
        if type(worker) is str and type(claimed_at) is float and type(list_key) is str:
            return cls(valid_unicode(worker), claimed_at, valid_unicode(list_key))
        return None


class TaskSummary(NamedTuple):
    """The id, name, version and queue of a job, or of a step that follows one."""

    id: str
    name: str | None
    version: int | None
    queue: str | None


class InflightRecord(NamedTuple):
    """One delivery in a worker's memory, with the steps that follow it."""

    tag: str
    job: TaskSummary  # whose queue is the key of its list, without the prefix
    steps: list[TaskSummary]

    def dump(self) -> bytes:
        return orjson.dumps(self, default=tuple)

    @classmethod
    def load(cls, stored: bytes) -> "InflightRecord | None":
        try:
            tag, job, steps = orjson.loads(stored[len(WAITING) :])
            return cls(str(tag), _named(*job), [_named(*each) for each in steps])
        except (ValueError, TypeError):
            return None


def _named(job_id: Any, name: Any, version: Any, queue: Any) -> TaskSummary:
    version = version if type(version) is int else None
    return TaskSummary(str(job_id), name and str(name), version, queue and str(queue))
