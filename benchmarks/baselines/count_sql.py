"""SYSTEM URL [NAME]: jobs by name, version and state. With a name, also when the last is due."""

import json
import sys

import sqlalchemy

# The table, its name column, its due time, a job's version and state, and which are unfinished.
SYSTEMS = {
    "table": (
        *("jobs", "wire_name", "due_at", "coalesce((payload ->> '_v')::int, 1)"),
        """CASE WHEN state <> 'ready' OR due_at IS NULL OR due_at <= now() THEN state
                WHEN attempts > 0 THEN 'retrying' ELSE 'scheduled' END""",
        "state <> 'done'",
    ),
    "procrastinate": (
        *("procrastinate_jobs", "task_name", "scheduled_at", "coalesce((args ->> '_v')::int, 1)"),
        """CASE WHEN status = 'failed' THEN 'failed' WHEN status = 'doing' THEN 'running'
                WHEN scheduled_at IS NULL OR scheduled_at <= now() THEN 'ready'
                WHEN attempts > 0 THEN 'retrying' ELSE 'scheduled' END""",
        "status IN ('todo', 'doing', 'failed')",
    ),
    "django-tasks": (
        *("django_tasks_database_dbtaskresult", "task_path", "run_after"),
        "coalesce((args_kwargs -> 'kwargs' ->> '_v')::int, 1)",
        """CASE WHEN status = 'RUNNING' THEN 'running'
                WHEN status = 'FAILED' AND strpos(traceback, ', in call') > 0 THEN 'dead'
                WHEN status = 'FAILED' THEN 'quarantined'
                WHEN run_after <= now() OR run_after = '9999-01-01Z' THEN 'ready'
                ELSE 'scheduled' END""",
        "status <> 'SUCCESSFUL'",
    ),
    "backwave": (
        *("backwave.jobs", "wire_name", "due_time"),
        "coalesce((convert_from(payload, 'UTF8')::json ->> '_v')::int, 1)",
        """CASE WHEN state = 1 THEN 'blocked' WHEN state = 2 THEN 'running'
                WHEN state = 5 THEN 'dead' WHEN state = 6 THEN 'quarantined'
                WHEN due_time <= now() THEN 'ready'
                WHEN attempt > 0 THEN 'retrying' ELSE 'scheduled' END""",
        "state NOT IN (3, 4)",
    ),
    "river": (
        *("river_job", "kind", "scheduled_at", "coalesce((args ->> '_v')::int, 1)"),
        """CASE WHEN state = 'available' THEN 'ready' WHEN state = 'retryable' THEN 'retrying'
                WHEN state = 'pending' THEN 'blocked' WHEN state <> 'discarded' THEN state::text
                WHEN errors[cardinality(errors)] ->> 'error' LIKE 'job kind is not registered%'
                THEN 'quarantined' ELSE 'dead' END""",
        "state NOT IN ('completed', 'cancelled')",
    ),
    "oban": (
        *("oban_jobs", "worker", "scheduled_at", "coalesce((args ->> '_v')::int, 1)"),
        """CASE WHEN state = 'available' THEN 'ready' WHEN state = 'retryable' THEN 'retrying'
                WHEN state = 'executing' THEN 'running' WHEN state <> 'discarded' THEN state::text
                WHEN errors -> -1 ->> 'error' LIKE '%WorkerResolutionError%'
                THEN 'quarantined' ELSE 'dead' END""",
        "state NOT IN ('completed', 'cancelled')",
    ),
    "headgate": (
        *("headgate_job", "kind", "scheduled_at_ms", "greatest(schema_version, 1)"),
        """CASE WHEN state = 'available' THEN 'ready' WHEN state = 'running' THEN 'running'
                WHEN state = 'undecodable' THEN 'quarantined' WHEN state = 'pending' THEN 'blocked'
                WHEN state IN ('archived', 'quarantined') THEN 'dead'
                WHEN scheduled_at_ms <= (SELECT (extract(epoch FROM now()) * 1000)::bigint)
                THEN 'ready' WHEN state = 'retryable' THEN 'retrying' ELSE 'scheduled' END""",
        "state NOT IN ('completed', 'cancelled')",
    ),
}

system, url, *names = sys.argv[1:]
table, name, due, version, state, unfinished = SYSTEMS[system]
last_due, named = (f", max({due})", f"AND {name} = :name") if names else ("", "")
query = f"""SELECT {name}, {version}, {state}, count(*){last_due} FROM {table}
            WHERE {unfinished} {named} GROUP BY 1, 2, 3"""
engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
with engine.connect() as connection:
    rows = connection.execute(sqlalchemy.text(query), {"name": "".join(names)})
    print(json.dumps([list(row) for row in rows], default=str))
