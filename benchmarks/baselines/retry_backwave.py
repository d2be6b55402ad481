"""URL: the writes of BackWave's operator requeue, one transaction for each quarantined job."""

import sys

import psycopg

MOVE = """
    UPDATE backwave.jobs SET state = 0, attempt = 0, due_time = now(), cancel_requested = false,
        lease_owner = NULL, lease_expiry = NULL, terminal_at = NULL, terminal_cause = NULL,
        retry_cause = NULL
    WHERE job_id = %s AND state IN (5, 6)"""
RECORD = """
    INSERT INTO backwave.job_transitions (job_id, ordinal, recorded_at, state, attempt)
    SELECT %(id)s, coalesce(max(ordinal) + 1, 0), now(), 0, 0
    FROM backwave.job_transitions WHERE job_id = %(id)s RETURNING ordinal"""
TRIM = "DELETE FROM backwave.job_transitions WHERE job_id = %s AND ordinal <= %s"
AUDIT = """
    INSERT INTO backwave.operator_audit (actor, action, target, recorded_at)
    VALUES ('operator', 1, %s, now())"""

with psycopg.connect(sys.argv[1], options="-c search_path=backwave") as connection:
    for (job_id,) in connection.execute("SELECT job_id FROM backwave.jobs WHERE state = 6"):
        if connection.execute(MOVE, [job_id]).rowcount:
            (ordinal,) = connection.execute(RECORD, {"id": job_id}).fetchone()
            connection.execute(TRIM, [job_id, ordinal - 64])
            connection.execute(AUDIT, [str(job_id)])
        connection.commit()
