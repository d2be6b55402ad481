"""SYSTEM URL: makes every parked job ready with one statement, and checks and records nothing."""

import sys

import sqlalchemy

UPDATES = {
    "table": """UPDATE jobs SET state = 'ready', attempts = 0, due_at = now(), failed_at = NULL
                WHERE state = 'quarantined'""",
    "procrastinate": """UPDATE procrastinate_jobs
                        SET status = 'todo', attempts = attempts + 1, scheduled_at = now()
                        WHERE status = 'failed'""",
    "backwave": """UPDATE backwave.jobs SET state = 0, attempt = 0, due_time = now(),
                   terminal_at = NULL, terminal_cause = NULL WHERE state = 6""",
    "headgate": """UPDATE headgate_job SET state = 'available', finalized_at_ms = NULL,
                   scheduled_at_ms = extract(epoch FROM now()) * 1000
                   WHERE state = 'undecodable'""",
}

system, url = sys.argv[1:]
engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
with engine.begin() as connection:
    connection.execute(sqlalchemy.text(UPDATES[system]))
