"""The tables that the guard writes and the store reads, and which record speaks for a job."""

GUARD_TABLE, TRAFFIC_TABLE, PARKED_TABLE = "jobctl_guard", "jobctl_traffic", "jobctl_parked"
# The guard of jobctl 0.1.0 made neither of these.
WORKERS_TABLE, RELEASES_TABLE = "jobctl_workers", "jobctl_releases"


def recorded(column: str, parked: object, events: object) -> str:
    """SQL for a column of the record of `j`'s present parking. A later run makes a record void."""
    return f"""(
        SELECT p.{column} FROM {parked} p WHERE p.job_id = j.id AND NOT EXISTS (
            SELECT FROM {events} later WHERE later.job_id = p.job_id
            AND later.id > p.after_event AND later.type::text IN ('retried', 'started')))"""
