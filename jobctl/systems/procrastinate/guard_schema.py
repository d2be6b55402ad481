"""The names of the guard's tables, and the SQL that the guard and the store share."""

GUARD_TABLE, TRAFFIC_TABLE, PARKED_TABLE = "jobctl_guard", "jobctl_traffic", "jobctl_parked"
# The guard of jobctl 0.1.0 made neither of these.
WORKERS_TABLE, RELEASES_TABLE = "jobctl_workers", "jobctl_releases"


def failure_record_sql(column: str, parked: object, events: object) -> str:
    """Return SQL for a column of job `j`'s failure record. A later run makes a record void."""
    return f"""(
        SELECT p.{column} FROM {parked} p WHERE p.job_id = j.id AND NOT EXISTS (
            SELECT FROM {events} later WHERE later.job_id = p.job_id
            AND later.id > p.after_event AND later.type::text IN ('retried', 'started')))"""
