"""SYSTEM URL: streams every unfinished job through orjson and pydantic."""

import json
import sys

import orjson
import sqlalchemy
from payloads import verdicts

QUERIES = {
    "table": "SELECT wire_name, NULL, payload::text FROM jobs WHERE state <> 'done'",
    "procrastinate": """SELECT task_name, NULL, args::text FROM procrastinate_jobs
                        WHERE status IN ('todo', 'doing', 'failed')""",
    "django-tasks": """SELECT task_path, NULL, (args_kwargs -> 'kwargs')::text
                       FROM django_tasks_database_dbtaskresult WHERE status <> 'SUCCESSFUL'""",
    "backwave": "SELECT wire_name, NULL, payload FROM backwave.jobs WHERE state NOT IN (3, 4)",
    "river": """SELECT kind, NULL, args::text FROM river_job
                WHERE state NOT IN ('completed', 'cancelled')""",
    "oban": """SELECT worker, NULL, args::text FROM oban_jobs
               WHERE state NOT IN ('completed', 'cancelled')""",
    "headgate": """SELECT kind, schema_version, payload FROM headgate_job
                   WHERE state NOT IN ('completed', 'cancelled')""",
}


def jobs(rows):
    for name, version, stored in rows:
        payload = orjson.loads(stored)
        yield name, version or payload.get("_v", 1), payload


system, url = sys.argv[1:]
engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
with engine.connect().execution_options(yield_per=5000) as connection:
    print(json.dumps(verdicts(jobs(connection.execute(sqlalchemy.text(QUERIES[system]))))))
