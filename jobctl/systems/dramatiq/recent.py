"""Dramatiq's finished jobs. Redis keeps none, but django-dramatiq's AdminMiddleware does."""

from datetime import datetime
from typing import Any, NamedTuple

from jobctl.backends.django_history import HistoryTable, unread_history
from jobctl.backends.recent import Recent, Sighting, sample_finished
from jobctl.common.django_database import aware
from jobctl.errors import JobctlError
from jobctl.formats.guard_records import storable
from jobctl.model import Job, State, Unreadable
from jobctl.systems.dramatiq.job_format import make_job, make_unreadable_job, parse_message


class FailureDetails(NamedTuple):
    """The `native` of a finished job that had failed."""

    traceback: str


def describe_finished(job: Job) -> dict[str, Any]:
    """Return what `show` adds for a finished job."""
    return job.native._asdict() if isinstance(job.native, FailureDetails) else {}


def _read_jobs(rows: Any) -> list[Job]:
    return [_finished_job(row) for row in rows]


def _finished_job(row: Any) -> Job:
    """Convert a row of django-dramatiq's Task model."""
    raw, job_id = bytes(row.message_data), str(row.pk).encode()
    parsed, has_opaque = parse_message(raw)
    common = (job_id, row.queue_name, State.FINISHED, row.status, len(raw))
    if isinstance(parsed, dict):
        job = make_job(parsed, *common, has_opaque)
        if isinstance(traceback := parsed["options"].get("traceback"), str):
            job.native = FailureDetails(storable(traceback))
    else:
        job = make_unreadable_job(parsed, *common)
        job.wire_name = row.actor_name
    job.enqueued_at = aware(row.created_at)
    return job


ADMIN_TABLE = HistoryTable(
    model="django_dramatiq.Task",
    what="django-dramatiq's tasks",
    id_field="id",
    name_field="actor_name",
    time_field="updated_at",
    finished={"status__in": ("done", "failed", "skipped")},
    read_jobs=_read_jobs,
)


def read_recent(table: HistoryTable, since: datetime, now: datetime, timeout: float) -> Recent:
    """Sample the table. A message in the application's own encoding gives only a sighting."""
    try:
        jobs = table.sample(since, now, timeout)
    except JobctlError as error:
        return Recent(gaps=[unread_history(error)])
    readable = [job for job in jobs if not isinstance(job.body, Unreadable)]
    last_at = {
        (job.wire_name, job.queue): job.enqueued_at
        for job in sorted(jobs, key=lambda job: job.enqueued_at or since)
        if isinstance(job.body, Unreadable) and job.wire_name and job.enqueued_at
    }
    sightings = [
        Sighting(name, None, queue, at) for (name, queue), at in last_at.items() if at >= since
    ]
    return sample_finished(readable, since, now)._replace(sightings=sightings)
