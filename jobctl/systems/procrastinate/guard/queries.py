"""The guard's tables and statements. Names resolve by search_path, as Procrastinate's own do."""

from jobctl.formats.guard_records import FORMAT, MOST_NAMES, OTHER_NAMES
from jobctl.formats.worker_records import KEPT_FOR
from jobctl.model import State
from jobctl.systems.procrastinate.guard_schema import (
    GUARD_TABLE,
    PARKED_TABLE,
    RELEASES_TABLE,
    TRAFFIC_TABLE,
    WORKERS_TABLE,
    failure_record_sql,
)

MOST_DEAD_RECORDS = 10_000
_LOCK_TIMEOUT = "1s"

IS_SET_UP = f"SELECT to_regclass('{PARKED_TABLE}') IS NOT NULL AS is_set_up"

SCHEMA = """
SELECT relnamespace::regnamespace::text AS name FROM pg_class
WHERE oid = 'procrastinate_jobs'::regclass"""


def _grants(*tables: str) -> str:
    """Return PL/pgSQL that lets each role with a grant on the jobs use these tables too.

    INSERT on the jobs also gives SELECT and UPDATE here, and UPDATE gives all four privileges.
    """
    return f"""
    FOR granted IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role,
               CASE privilege_type WHEN 'INSERT' THEN 'SELECT, INSERT, UPDATE'
                    WHEN 'UPDATE' THEN 'SELECT, INSERT, UPDATE, DELETE'
                    ELSE privilege_type END AS rights
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'procrastinate_jobs'::regclass
          AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
    LOOP
        EXECUTE 'GRANT ' || granted.rights || ' ON {", ".join(tables)} TO ' || granted.role;
    END LOOP;"""


# Beside procrastinate_jobs. There is no foreign key: making one waits for every open transaction
# that has deferred a job, and it would refuse the application's own TRUNCATE.
SET_UP = f"""
DO $$
DECLARE
    granted record;
    is_set_up boolean := ({IS_SET_UP});
BEGIN
    IF is_set_up AND to_regclass('{WORKERS_TABLE}') IS NOT NULL THEN RETURN; END IF;
    PERFORM set_config('lock_timeout', '10s', true),
            set_config('search_path', ({SCHEMA}), true),
            pg_advisory_xact_lock(hashtext('{GUARD_TABLE}'));
    IF NOT is_set_up THEN BEGIN
        CREATE TABLE {GUARD_TABLE} (format integer PRIMARY KEY, worker_at timestamptz);
        CREATE TABLE {TRAFFIC_TABLE} (
            wire_name text, version integer, PRIMARY KEY (wire_name, version),
            enqueued bigint NOT NULL, dequeued bigint NOT NULL,
            enqueued_at timestamptz, dequeued_at timestamptz);
        CREATE TABLE {PARKED_TABLE} (
            job_id bigint PRIMARY KEY,
            state text, record text, after_event bigint, put_off_at timestamptz);
        {_grants(GUARD_TABLE, TRAFFIC_TABLE, PARKED_TABLE)}
    EXCEPTION WHEN duplicate_table OR unique_violation THEN
        NULL;  -- another process held the lock first
    END; END IF;
    BEGIN
        CREATE TABLE {WORKERS_TABLE} (
            id bigint PRIMARY KEY, seen_at timestamptz NOT NULL, record text NOT NULL,
            release text, schedules text NOT NULL,
            held bigint[] NOT NULL, held_names text[] NOT NULL, backend integer NOT NULL);
        CREATE TABLE {RELEASES_TABLE} (release text PRIMARY KEY, manifest text NOT NULL);
        {_grants(WORKERS_TABLE, RELEASES_TABLE)}
    EXCEPTION WHEN OTHERS THEN
        NULL;  -- jobs are guarded without these, so a role that may not create them goes on
    END;
END $$"""

# True. From then on the statement gives up on a locked row, and so frees its connection: a process
# that is paused during its own count keeps those rows locked.
_LIMIT_WAITS = f"set_config('lock_timeout', '{_LOCK_TIMEOUT}', true) IS NOT NULL"

# `increments` is JSON, a list of Increments. Every writer takes its row locks in the same order.
COUNT = f"""
WITH mark AS (
    INSERT INTO {GUARD_TABLE} AS g
    SELECT {FORMAT}, CASE WHEN %(is_worker)s THEN now() END WHERE {_LIMIT_WAITS}
    ON CONFLICT (format) DO UPDATE SET worker_at = greatest(g.worker_at, excluded.worker_at))
INSERT INTO {TRAFFIC_TABLE} AS t
SELECT CASE WHEN has_room THEN name ELSE '{OTHER_NAMES}' END,
       CASE WHEN has_room THEN version ELSE 0 END, sum(enqueued), sum(dequeued),
       now() - min(enqueued_ago) * interval '1 second',
       now() - min(dequeued_ago) * interval '1 second'
FROM json_to_recordset(%(increments)s::json) AS given (
    name text, version integer, enqueued bigint, dequeued bigint,
    enqueued_ago float8, dequeued_ago float8),
LATERAL (
    SELECT EXISTS (SELECT FROM {TRAFFIC_TABLE} WHERE (wire_name, version) = (name, given.version))
        OR NOT EXISTS (SELECT FROM {TRAFFIC_TABLE} OFFSET {MOST_NAMES - 1}) AS has_room) room
WHERE {_LIMIT_WAITS}
GROUP BY 1, 2 ORDER BY 1, 2
ON CONFLICT (wire_name, version) DO UPDATE SET
    enqueued = t.enqueued + excluded.enqueued, dequeued = t.dequeued + excluded.dequeued,
    enqueued_at = greatest(t.enqueued_at, excluded.enqueued_at),
    dequeued_at = greatest(t.dequeued_at, excluded.dequeued_at)"""

# Whether a job is still the worker's that fetched it. `requeue --stalled` unlinks the job, and so
# does the pruning of a silent worker, which leaves it running. Procrastinate's own retry keeps the
# link until another fetch, and until then the worker may end the job, as it would with no guard.
IS_STILL_HELD = """id = %(job_id)s AND CASE WHEN status = 'doing'
    THEN coalesce(worker_id = %(held_by)s, true) AND attempts = %(held_at_attempt)s
    ELSE worker_id = %(held_by)s END"""

_HELD = f"SELECT id FROM procrastinate_jobs WHERE {IS_STILL_HELD} FOR NO KEY UPDATE"

# The record of why the job in `parked` is. It holds only until the job has an event of a new run,
# later than `after_event`.
_RECORD = f"""
INSERT INTO {PARKED_TABLE} (job_id, state, record, after_event)
SELECT id, %(state)s, %(record)s,
       (SELECT coalesce(max(e.id), 0) FROM procrastinate_events e WHERE e.job_id = parked.id)
FROM parked
ON CONFLICT (job_id) DO UPDATE SET
    state = excluded.state, record = excluded.record, after_event = excluded.after_event,
    put_off_at = NULL"""

# As procrastinate_finish_job_v1 (3.10), but it spends no attempt.
QUARANTINE = f"""
WITH parked AS (
    UPDATE procrastinate_jobs SET status = 'failed', abort_requested = false
    WHERE {IS_STILL_HELD} AND status = 'doing' RETURNING id) {_RECORD}"""


def if_held(ending: str) -> str:
    """Make Procrastinate's SELECT that ends a job do nothing and give no row unless it is held."""
    return f"{_without_semicolon(ending)} FROM ({_HELD}) held"


def if_held_with_death_record(ending: str) -> str:
    """Do as `if_held`, and store why the job is dead if there is room."""
    return f"""
WITH held AS ({_HELD}),
parked AS (
    SELECT id FROM held WHERE NOT EXISTS (
        SELECT FROM {PARKED_TABLE} WHERE state = '{State.DEAD}' AND job_id <> %(job_id)s
        OFFSET {MOST_DEAD_RECORDS - 1})),
recorded AS ({_RECORD})
{_without_semicolon(ending)} FROM held"""


def with_age(fetch: str) -> str:
    """Add to Procrastinate's fetch how many seconds ago its job was deferred."""
    return f"""
SELECT fetched.*, (
    SELECT date_part('epoch', now() - max(at)) FROM procrastinate_events
    WHERE job_id = fetched.id AND type = 'deferred') AS jobctl_age
FROM ({_without_semicolon(fetch)}) fetched"""


def _without_semicolon(statement: str) -> str:
    return statement.strip().removesuffix(";")


WAITED = f"""
INSERT INTO {PARKED_TABLE} AS p (job_id, put_off_at) VALUES (%(job_id)s, now())
ON CONFLICT (job_id) DO UPDATE SET put_off_at = coalesce(p.put_off_at, now())
RETURNING date_part('epoch', now() - put_off_at) AS seconds"""

# A retry that spends no attempt. A job that someone has asked to abort is not tried again.
PUT_OFF = f"""
UPDATE procrastinate_jobs
SET status = (CASE WHEN abort_requested THEN 'aborted' ELSE 'todo' END)::procrastinate_job_status,
    abort_requested = false, scheduled_at = now() + %(seconds)s * interval '1 second'
WHERE {IS_STILL_HELD} AND status = 'doing'"""

# Procrastinate's delete_old_jobs (3.10), for the failed jobs that are not quarantined.
DELETE_OLD_FAILED = f"""
DELETE FROM procrastinate_jobs j
WHERE status = 'failed' AND queue_name = coalesce(%(queue)s::varchar, queue_name)
  AND (SELECT max(at) FROM procrastinate_events WHERE job_id = j.id)
      < now() - (%(hours)s || 'HOUR')::interval
  AND {failure_record_sql("state", PARKED_TABLE, "procrastinate_events")}
      IS DISTINCT FROM '{State.QUARANTINED}'"""

# The records of jobs that have finished or been deleted.
SWEEP = f"""
DELETE FROM {PARKED_TABLE} WHERE job_id IN (
    SELECT job_id FROM {PARKED_TABLE} p WHERE NOT EXISTS (
        SELECT FROM procrastinate_jobs
        WHERE id = p.job_id AND status NOT IN ('succeeded', 'cancelled', 'aborted'))
    FOR UPDATE SKIP LOCKED)"""


def on_own_connection(schema: str, statement: str) -> str:
    """Put the settings that a statement needs on the worker's own connection in front of it.

    The pool may set its search path after it has connected. Each setting lasts for this call only,
    since a pooler may hand the server's connection to another client.
    """
    return (
        f"SET LOCAL search_path = {schema.replace('%', '%%')};"
        f" SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'; {statement}"
    )


HAS_BOARD = f"SELECT to_regclass('{WORKERS_TABLE}') IS NOT NULL"

POST = f"""
INSERT INTO {WORKERS_TABLE} (id, seen_at, record, release, schedules, held, held_names, backend)
VALUES (%(id)s, now(), %(record)s, %(release)s, %(schedules)s,
        %(held)s::bigint[], %(held_names)s::text[], pg_backend_pid())
ON CONFLICT (id) DO UPDATE SET
    seen_at = excluded.seen_at, record = excluded.record, release = excluded.release,
    schedules = excluded.schedules, held = excluded.held, held_names = excluded.held_names,
    backend = excluded.backend
RETURNING EXISTS (SELECT FROM {RELEASES_TABLE} r WHERE r.release = {WORKERS_TABLE}.release)"""

PUBLISH = f"""
INSERT INTO {RELEASES_TABLE} VALUES (%(release)s, %(manifest)s) ON CONFLICT DO NOTHING"""

WITHDRAW = f"DELETE FROM {WORKERS_TABLE} WHERE id = %(id)s"

# A worker that finds its manifest gone publishes it again.
SWEEP_BOARD = f"""
WITH gone AS (
    DELETE FROM {WORKERS_TABLE} w
    WHERE seen_at < now() - interval '{KEPT_FOR} seconds' AND NOT EXISTS (
        SELECT FROM procrastinate_jobs j WHERE j.status = 'doing'
        AND (j.worker_id = w.id OR j.worker_id IS NULL AND j.id = ANY(w.held)))
    RETURNING id)
DELETE FROM {RELEASES_TABLE} r WHERE NOT EXISTS (
    SELECT FROM {WORKERS_TABLE} WHERE release = r.release AND id NOT IN (SELECT id FROM gone))"""
