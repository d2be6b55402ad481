"""Finds where recent jobs begin. A job's row has no time, and no index covers those of events."""

from datetime import datetime

from jobctl.backends.sql import Database
from jobctl.systems.procrastinate.schema import Schema

# An event has the time at which its transaction began, so ids are only roughly in order of time.
_MARGIN = 500


def first_id_since(db: Database, schema: Schema, since: datetime) -> int:
    """Return an id at or below those of the jobs that were deferred since then.

    It is a binary search over the events' index of job ids, in one statement.
    """
    is_old = f"""SELECT at < {db.instant(since)} FROM {schema.events}
        WHERE job_id >= (low + high) / 2 AND type = 'deferred' ORDER BY job_id LIMIT 1"""
    first = db.value(
        f"""WITH RECURSIVE bounds (low, high) AS (
                SELECT min(id), max(id) + 1 FROM {schema.jobs}
                UNION ALL
                SELECT CASE WHEN is_old THEN (low + high) / 2 + 1 ELSE low END,
                       CASE WHEN is_old THEN high ELSE (low + high) / 2 END
                FROM bounds LEFT JOIN LATERAL ({is_old}) middle (is_old) ON true
                WHERE low < high)
            SELECT max(low) FROM bounds"""
    )
    return int(first or 0) - _MARGIN
