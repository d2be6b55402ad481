"""The guard's tables and statements. Names resolve by search_path, as Procrastinate's own do."""

from jobctl.formats.guard import FORMAT
from jobctl.systems.procrastinate.guard_names import GUARD_TABLE, PARKED_TABLE, TRAFFIC_TABLE

# Beside procrastinate_jobs. Whoever may read or change jobs may do the same here, so that neither
# producers nor jobctl need a new grant.
SET_UP = f"""
DO $$
DECLARE
    granted record;
BEGIN
    IF to_regclass('{PARKED_TABLE}') IS NOT NULL THEN RETURN; END IF;
    PERFORM set_config('lock_timeout', '10s', true),
            set_config('search_path', relnamespace::regnamespace::text, true),
            pg_advisory_xact_lock(hashtext('{GUARD_TABLE}'))
    FROM pg_class WHERE oid = 'procrastinate_jobs'::regclass;
    -- The foreign key waits for open transactions, and every enqueue and fetch waits behind it.
    PERFORM set_config('lock_timeout', '100ms', true);
    BEGIN
        CREATE TABLE {GUARD_TABLE} (format integer PRIMARY KEY, worker_at timestamptz);
    EXCEPTION WHEN duplicate_table OR unique_violation THEN
        RETURN;  -- another process held the lock first
    END;
    CREATE TABLE {TRAFFIC_TABLE} (
        wire_name text, version integer, PRIMARY KEY (wire_name, version),
        enqueued bigint NOT NULL, dequeued bigint NOT NULL,
        enqueued_at timestamptz, dequeued_at timestamptz);
    CREATE TABLE {PARKED_TABLE} (
        job_id bigint PRIMARY KEY REFERENCES procrastinate_jobs ON DELETE CASCADE,
        state text, record text, after_event bigint, put_off_at timestamptz);
    FOR granted IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role,
               CASE WHEN privilege_type IN ('INSERT', 'UPDATE') THEN 'SELECT, INSERT, UPDATE'
                    ELSE privilege_type END AS rights
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'procrastinate_jobs'::regclass
          AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
    LOOP
        EXECUTE 'GRANT ' || granted.rights
            || ' ON {GUARD_TABLE}, {TRAFFIC_TABLE}, {PARKED_TABLE} TO ' || granted.role;
    END LOOP;
END $$"""

# `increments` is JSON, a list of Increments. Every writer takes its row locks in the same order.
COUNT = f"""
WITH mark AS (
    INSERT INTO {GUARD_TABLE} AS g VALUES ({FORMAT}, CASE WHEN %(is_worker)s THEN now() END)
    ON CONFLICT (format) DO UPDATE SET worker_at = greatest(g.worker_at, excluded.worker_at))
INSERT INTO {TRAFFIC_TABLE} AS t
SELECT name, version, enqueued, dequeued,
       now() - enqueued_ago * interval '1 second', now() - dequeued_ago * interval '1 second'
FROM json_to_recordset(%(increments)s::json) AS given (
    name text, version integer, enqueued bigint, dequeued bigint,
    enqueued_ago float8, dequeued_ago float8)
ORDER BY 1, 2
ON CONFLICT (wire_name, version) DO UPDATE SET
    enqueued = t.enqueued + excluded.enqueued, dequeued = t.dequeued + excluded.dequeued,
    enqueued_at = greatest(t.enqueued_at, excluded.enqueued_at),
    dequeued_at = greatest(t.dequeued_at, excluded.dequeued_at)"""

# procrastinate_finish_job_v1 (3.10) and the record of why, in one statement. The record holds
# only until the job has an event of a new run, later than `after_event`.
PARK = f"""
WITH parked AS (
    UPDATE procrastinate_jobs
    SET status = 'failed', abort_requested = false, attempts = attempts + %(runs)s
    WHERE id = %(job_id)s AND status = 'doing' RETURNING id)
INSERT INTO {PARKED_TABLE} (job_id, state, record, after_event)
SELECT id, %(state)s, %(record)s,
       (SELECT coalesce(max(e.id), 0) FROM procrastinate_events e WHERE e.job_id = parked.id)
FROM parked
ON CONFLICT (job_id) DO UPDATE SET
    state = excluded.state, record = excluded.record, after_event = excluded.after_event,
    put_off_at = NULL"""

WAITED = f"""
INSERT INTO {PARKED_TABLE} AS p (job_id, put_off_at) VALUES (%(job_id)s, now())
ON CONFLICT (job_id) DO UPDATE SET put_off_at = coalesce(p.put_off_at, now())
RETURNING date_part('epoch', now() - put_off_at) AS seconds"""

# A retry that spends no attempt. A job that someone has asked to abort is not tried again.
PUT_OFF = """
UPDATE procrastinate_jobs
SET status = (CASE WHEN abort_requested THEN 'aborted' ELSE 'todo' END)::procrastinate_job_status,
    abort_requested = false, scheduled_at = now() + %(seconds)s * interval '1 second'
WHERE id = %(job_id)s AND status = 'doing'"""
