"""The record that a guarded worker keeps of itself."""

from datetime import datetime, timedelta

import orjson

from jobctl.formats.guard_records import from_milliseconds
from jobctl.model import Worker, WorkerState

FORMAT = 1
BEAT = 5.0  # seconds between two writes
SILENCE = timedelta(seconds=30)
KEPT_FOR = 86400  # seconds, after a worker has gone silent

# In `native`: the worker is back from a silence, with jobs that another may have been given since.
HAS_COPIES = "has_copies"
# In `native`: what its guard has failed to record, as in "a job that it took".
DOUBT = "doubt"
# In `native`: the name and the version of its queue library.
LIBRARY = "library"
# In `native`: its manifest is still being built, so its lack of a release says nothing yet.
BUILDING = "building"

DOUBT_LASTS = timedelta(hours=1)  # after the last sign of the process that had it
DOUBT_STEP = "See that worker's log and ask again, or add --ignore unseen."
_LATE = timedelta(seconds=3 * BEAT)

# On Redis, after the queue's own key prefix. The hash holds `TIME RECORD` by worker id, and each
# release's manifest is a string under its id.
WORKERS_KEY = "jobctl:workers"
RELEASE_KEY = "jobctl:release:"


def read_worker(
    worker_id: str, record: bytes | str, seen_at: datetime | None, now: datetime
) -> Worker:
    """Parse a worker's record. One that is damaged or newer shows only that the worker exists."""
    is_silent = seen_at is None or now - seen_at > SILENCE
    worker = Worker(worker_id, state=WorkerState.SILENT if is_silent else WorkerState.LIVE)
    worker.seen_at = seen_at
    try:
        facts = orjson.loads(record)
        if facts["format"] != FORMAT:
            return worker
        return Worker(
            worker_id,
            host=str(facts["host"]),
            pid=int(facts["pid"]),
            queues=tuple(map(str, facts["queues"])),
            state=worker.state if is_silent else WorkerState(facts["state"]),
            started_at=from_milliseconds(facts["started_at"]),
            seen_at=seen_at,
            guarded=True,
            release=str(facts["release"]) if facts["release"] else None,
            native=dict(facts["native"]),
        )
    except (ValueError, TypeError, KeyError):
        return worker


def doubt_of(worker: Worker, now: datetime) -> str | None:
    """Return a sentence on why this worker's guard may have missed a job or a count, if it may."""
    if not (worker.guarded and worker.seen_at):
        return None
    age = now - worker.seen_at
    if (what := worker.native.get(DOUBT)) and age < DOUBT_LASTS:
        return f"The guard of the worker {worker.id} failed to record {what}."
    # A guard that cannot write its record cannot tell of its other failures either.
    if worker.state is not WorkerState.SILENT and age > _LATE:
        return f"The guard of the worker {worker.id} has missed its last heartbeats."
    return None


def is_building_manifest(worker: Worker) -> bool:
    """Return whether the worker has just started, and is yet to publish its manifest."""
    return bool(worker.native.get(BUILDING))


def library_of(worker: Worker) -> tuple[str, str] | None:
    """Return the name and version of the worker's queue library, if its guard has published it."""
    match worker.native.get(LIBRARY):
        case [str(name), str(version)]:
            return name, version
    return None
