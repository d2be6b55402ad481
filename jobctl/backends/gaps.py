"""Gaps: what jobctl could not see in a store, and which answers each one puts in doubt."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from jobctl.model import Count


class Answer(Enum):
    """Something that a command tells the user, and that a gap can make wrong."""

    STATUS = auto()
    PARKED_LIST = auto()  # the parked jobs, for a list or a change
    CAUSES = auto()  # why each `failed` job failed
    RUNNING_COUNT = auto()  # how many jobs are running or stalled
    STUCK_COUNT = auto()
    PAUSED_LIST = auto()  # which queues are paused
    DRAIN = auto()
    DECODE = auto()
    PREFLIGHT = auto()
    CHECK = auto()
    CHECK_WITHOUT_REGISTRY = auto()


class Unseen(Enum):
    """What a gap keeps jobctl from seeing. `AFFECTED_ANSWERS` says where that matters."""

    LATEST_WRITES = auto()  # the server is a replica that is known to lag
    REPLICA_LAG = auto()  # the server is a replica, and may or may not lag
    OTHER_STORES = auto()  # the application also keeps such jobs elsewhere
    QUEUES = auto()  # the store itself: whether it is the live one, and is understood
    WORKERS = auto()  # which workers there are
    GUARD_RECORDS = auto()  # a job or a count that a guard failed to record
    RUNNING_JOBS = auto()  # jobs in workers' memory, running or fetched ahead
    FOLLOW_UP_JOBS = auto()  # chain steps, callbacks and children that are not stored yet
    SCHEDULES = auto()  # definitions that will make more jobs
    STORED_SCHEDULES = auto()  # a scheduler is known to store some, and they could not be read
    STORED_RESULTS = auto()  # results or events are kept, and they could not be read
    RECENT_ENQUEUES = auto()  # the traces on which a drain's quiet period rests
    PARKED_JOBS = auto()  # the system keeps none
    UNROUTED_JOBS = auto()  # a job with no handler is never parked, so only a registry finds it
    FAILURE_CAUSES = auto()
    DEPENDENCIES = auto()  # which jobs wait for which
    PAUSES = auto()  # which queues are paused


_EVERY_GATE = {
    Answer.DRAIN,
    Answer.DECODE,
    Answer.PREFLIGHT,
    Answer.CHECK,
    Answer.CHECK_WITHOUT_REGISTRY,
}

AFFECTED_ANSWERS: dict[Unseen, set[Answer]] = {
    Unseen.LATEST_WRITES: {Answer.STATUS, *_EVERY_GATE},
    Unseen.REPLICA_LAG: {Answer.STATUS, Answer.DRAIN},
    Unseen.OTHER_STORES: {Answer.DRAIN, Answer.PREFLIGHT},
    Unseen.QUEUES: {Answer.DRAIN},
    Unseen.WORKERS: {Answer.STATUS, Answer.RUNNING_COUNT, Answer.DRAIN},
    Unseen.GUARD_RECORDS: {Answer.STATUS, Answer.RUNNING_COUNT, Answer.DRAIN},
    Unseen.RUNNING_JOBS: {Answer.STATUS, Answer.RUNNING_COUNT, Answer.DRAIN},
    Unseen.FOLLOW_UP_JOBS: {Answer.DRAIN},
    Unseen.SCHEDULES: {Answer.STATUS, Answer.DRAIN},
    Unseen.STORED_SCHEDULES: {Answer.STATUS, Answer.DRAIN, Answer.DECODE, Answer.PREFLIGHT},
    Unseen.STORED_RESULTS: _EVERY_GATE - {Answer.DECODE},
    Unseen.RECENT_ENQUEUES: {Answer.DRAIN},
    Unseen.PARKED_JOBS: {Answer.STATUS, Answer.PARKED_LIST, Answer.CHECK_WITHOUT_REGISTRY},
    Unseen.UNROUTED_JOBS: {Answer.CHECK_WITHOUT_REGISTRY},
    Unseen.DEPENDENCIES: {Answer.STUCK_COUNT},
    Unseen.PAUSES: {Answer.PAUSED_LIST},
    Unseen.FAILURE_CAUSES: {Answer.CAUSES},
}


class Gap(NamedTuple):
    """Something that jobctl could not see. Both texts are short sentences."""

    unseen: Unseen
    what: str
    # The one step that settles it. A gap with no step is one that no store can show, so it is
    # mentioned, and blocks nothing.
    step: str | None = None
    # A registry that gives the schedules which the code defines closes it.
    is_in_code: bool = False
    # For RECENT_ENQUEUES: the latest enqueue that it can hide. A quiet period since then closes it.
    until: datetime | None = None
    # For RECENT_ENQUEUES: `until` is the time of a job that left no trace, and not the start of the
    # history that the store keeps. `drain-status --wait` then cannot close the gap by watching.
    is_enqueue: bool = False

    def affects(self, answer: Answer) -> bool:
        return answer in AFFECTED_ANSWERS[self.unseen]

    def __str__(self) -> str:
        return f"{self.what} {self.step or ''}".strip()


class Evidence(NamedTuple):
    """What a store shows of some wire names, and what it does not show."""

    counts: Sequence[Count]  # with their times, and of finished jobs too
    gaps: Sequence[Gap]


class KeySearch(NamedTuple):
    """What a search found in the keys that an adapter does not know."""

    hits: Mapping[str, str]  # for each name that was found, a key that holds it
    is_whole: bool = True  # False if the keys hold more than one search reads


LAGGING_REPLICA = Gap(
    Unseen.LATEST_WRITES,
    "This server is a replica that is behind its primary, or cut off from it.",
    "Point --url at the primary.",
)


def unproven_replica(otherwise: str) -> Gap:
    """Return the gap of a replica that cannot be shown to be up to date."""
    return Gap(
        Unseen.REPLICA_LAG,
        "This server is a replica, and may lack the latest jobs.",
        f"Point --url at the primary, or {otherwise}.",
    )


def newer_schema(doubt: str | None) -> list[Gap]:
    """Return a gap if `doubt` says that the store's schema is newer than jobctl knows."""
    return [Gap(Unseen.QUEUES, doubt, "Or add --ignore unseen.")] if doubt else []
