"""URL: Procrastinate's own retry of each failed job."""

import sys
from datetime import UTC, datetime

import procrastinate

connector = procrastinate.SyncPsycopgConnector(conninfo=sys.argv[1])
with procrastinate.App(connector=connector).open() as app:
    for job in app.job_manager.list_jobs(status="failed"):
        app.job_manager.retry_job_by_id(job.id, retry_at=datetime.now(UTC))
