"""Counts each job that a worker takes, in the worker's own process.

A work horse lives for one job. It leaves the job's name in memory that it shares with the worker,
whose counts are buffered, and are written again after a failure.
"""

import marshal
import mmap
import os
import time
from collections.abc import Callable
from datetime import UTC
from typing import NamedTuple

from rq.exceptions import DeserializationError
from rq.job import Job

from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.guards.admission import log
from jobctl.guards.counters import LONGEST_NAME
from jobctl.systems.rq.guard.jobs import version_of_job, wire_name_of


class Dequeue(NamedTuple):
    """The arguments of `Counters.dequeued`."""

    name: str
    version: int | None
    enqueued_at: float


def dequeue_of(job: Job) -> Dequeue | None:
    """Return what to count for a job, or None if RQ cannot unpack it and so will not run it."""
    try:
        name, version = wire_name_of(job), version_of_job(job)
    except DeserializationError:
        return None
    except Exception as error:
        log.warning("Job %s is counted under no name: %r", job.id, error)
        return nameless_dequeue(job)
    if len(name) > LONGEST_NAME:
        return nameless_dequeue(job)
    return Dequeue(name, version, _made_at(job))


def nameless_dequeue(job: Job) -> Dequeue:
    """Return a count that every drain takes for its own name's, until its quiet period is over."""
    return Dequeue(OTHER_NAMES, None, _made_at(job))


def _made_at(job: Job) -> float:
    made_at = getattr(job, "created_at", None)
    return made_at.replace(tzinfo=UTC).timestamp() if made_at else time.time()


class JobReport:
    """What the process that runs one job tells the worker. Make it before the fork."""

    # The shared memory has three flags of a byte each, and then the marshalled Dequeue.
    _SEEN, _HAS_COUNT, _CLOSED, _DATA = range(4)

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 8 * LONGEST_NAME)
        self._worker_pid = os.getpid()

    @property
    def has_worker(self) -> bool:
        """Whether this process is a child of the worker, and that is still going to read this."""
        return os.getppid() == self._worker_pid and not self._shared[self._CLOSED]

    @property
    def was_seen(self) -> bool:
        """Whether the job has passed through the guard's `perform_job`."""
        return bool(self._shared[self._SEEN])

    def mark_seen(self) -> None:
        self._shared[self._SEEN] = True

    def close(self) -> None:
        """Tell a work horse that outlives a cold shutdown to write its own count."""
        self._shared[self._CLOSED] = True

    def put(self, dequeue: Dequeue) -> None:
        data = marshal.dumps(tuple(dequeue))
        self._shared[self._DATA : self._DATA + len(data)] = data
        self._shared[self._HAS_COUNT] = True

    def hand_to(self, count: Callable[[Dequeue], None]) -> Dequeue | None:
        """Count what was put here, and return it. An interrupt may repeat it, but not lose it."""
        if not self._shared[self._HAS_COUNT]:
            return None
        dequeue = Dequeue(*marshal.loads(self._shared[self._DATA :]))
        count(dequeue)
        self._shared[self._HAS_COUNT] = False
        return dequeue
