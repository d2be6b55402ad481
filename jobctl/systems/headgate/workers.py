"""Headgate's records of its workers, which it writes at each heartbeat and leaves at exit."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from jobctl.backends import liveness
from jobctl.backends.liveness import Fleet
from jobctl.formats.worker_records import KEPT_FOR
from jobctl.model import Worker, WorkerState
from jobctl.systems.headgate.job_format import from_ms, integer

FIELDS = ("host", "pid", "queues", "started_at_ms", "heartbeat_at_ms", "status")
# A worker beats three times in its lease, which is not stored. The default lease is 30 seconds.
SILENCE = timedelta(minutes=2)


def fleet_of(records: Iterable[tuple[str, Mapping[str, Any]]], now: datetime) -> Fleet:
    """Return the workers that were heard from in the last day. A record is an id and FIELDS."""
    workers = []
    for worker_id, fields in records:
        seen_at = from_ms(integer(fields.get("heartbeat_at_ms")))
        if not seen_at or (now - seen_at).total_seconds() > KEPT_FOR:
            continue
        takes_jobs = (fields.get("status") or "running") == "running"
        state = WorkerState.LIVE if takes_jobs else WorkerState.STOPPING
        workers.append(
            Worker(
                worker_id,
                host=fields.get("host") or None,
                pid=integer(fields.get("pid")) or None,
                queues=tuple(filter(None, fields.get("queues") or ())) or None,
                state=liveness.state_by_heartbeat(seen_at, now, SILENCE, state),
                started_at=from_ms(integer(fields.get("started_at_ms")) or None),
                seen_at=seen_at,
                guarded=False,
            )
        )
    return Fleet(workers)
