"""A BackWave store in each schema version, written from its documented layout.

BackWave's licence does not allow copying its migrations, and its worker needs .NET.
"""

TYPES = {
    True: {
        "id": "uuid",
        "time": "timestamptz",
        "bytes": "bytea",
        "json": "jsonb",
        "bool": "boolean",
        "serial": "bigint GENERATED ALWAYS AS IDENTITY",
    },
    False: {
        "id": "text",
        "time": "integer",
        "bytes": "blob",
        "json": "text",
        "bool": "integer",
        "serial": "integer PRIMARY KEY AUTOINCREMENT",
    },
}

# `@name` is a table of the store, and `!` is NOT NULL.
FIRST = """
CREATE TABLE @schema_version (version integer!);
CREATE TABLE @jobs (
    job_id {id}! {identity}, sequence {serial}, wire_name text!, payload {bytes}!,
    trace_context text, queue text!, state integer!, due_time {time}!, attempt integer! DEFAULT 0,
    lease_owner text, lease_expiry {time}, cancel_requested {bool}! DEFAULT false,
    terminal_at {time}, terminal_cause text, schedule_id text, parents_remaining integer! DEFAULT 0,
    mode integer! DEFAULT 0, workflow_id {id}, output {bytes});
CREATE TABLE @job_transitions (
    job_id {id}! REFERENCES @jobs (job_id) ON DELETE CASCADE, ordinal bigint!, recorded_at {time}!,
    state integer!, attempt integer!, failure_detail text, position bigint! {next_position},
    PRIMARY KEY (job_id, ordinal));
CREATE TABLE @operator_audit (
    sequence {serial}, actor text!, action integer!, target text!, recorded_at {time}!);
CREATE TABLE @queue_limits (
    queue text PRIMARY KEY, max_concurrent integer, paused {bool}! DEFAULT false);
CREATE TABLE @schedules (
    schedule_id text PRIMARY KEY, cron text!, wire_name text!, payload {bytes}!, queue text!,
    cursor {time}!, time_zone_id text, catch_up integer! DEFAULT 0,
    no_overlap {bool}! DEFAULT false, skipped_ticks {json}! DEFAULT '[]');
CREATE TABLE @job_parents (
    parent_id {id}! REFERENCES @jobs (job_id), child_id {id}! REFERENCES @jobs (job_id),
    PRIMARY KEY (parent_id, child_id));
CREATE TABLE @job_tags (
    job_id {id}! REFERENCES @jobs (job_id) ON DELETE CASCADE, key text!, value text!,
    PRIMARY KEY (job_id, key, value));
CREATE TABLE @workflows (
    workflow_id {id} PRIMARY KEY, name text, created_at {time}!, retention integer! DEFAULT 0,
    restarted_from {id});
CREATE TABLE @workflow_edges (
    workflow_id {id}! REFERENCES @workflows ON DELETE CASCADE, parent_id {id}!, child_id {id}!,
    PRIMARY KEY (workflow_id, parent_id, child_id));
CREATE INDEX {ix}claim ON @jobs (queue, due_time, sequence) WHERE state = 0;
CREATE INDEX {ix}leased ON @jobs (queue, lease_expiry) WHERE state = 2;
CREATE INDEX {ix}terminal ON @jobs (state, terminal_at, sequence) WHERE terminal_at IS NOT NULL;
CREATE INDEX {ix}workflow ON @jobs (workflow_id) WHERE workflow_id IS NOT NULL;
CREATE INDEX {ix}position ON @job_transitions (position);
CREATE INDEX {ix}child ON @job_parents (child_id);
CREATE INDEX {ix}target ON @operator_audit (target, sequence)"""
COUNTER = """
CREATE TABLE @transition_position (position bigint!);
INSERT INTO @transition_position VALUES (0)"""
RETRY_CAUSE = "ALTER TABLE @jobs ADD COLUMN retry_cause integer"
AUDIT_DETAIL = "ALTER TABLE @operator_audit ADD COLUMN detail text"
PUMPS = """
CREATE TABLE @pumps (
    worker_id text PRIMARY KEY, worker_group text!, state integer!, fault_type text,
    invariant_trigger text, reported_at {time}!, report_interval_ms integer!)"""
HORIZON = """
CREATE TABLE @observer_log_horizon (
    id integer PRIMARY KEY, epoch bigint!, candidate_pos bigint!, horizon_pos bigint!);
CREATE FUNCTION hold_observers() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
CREATE TRIGGER observer_log_register BEFORE INSERT ON @job_transitions
    FOR EACH STATEMENT EXECUTE FUNCTION hold_observers()"""


def statements(is_postgres, name, version):
    first = FIRST
    later = [COUNTER, RETRY_CAUSE, AUDIT_DETAIL, PUMPS]
    if is_postgres:
        first = f"CREATE SEQUENCE observer_log_position;{FIRST};\nCREATE INDEX ON @jobs (sequence)"
        later = [RETRY_CAUSE, AUDIT_DETAIL, PUMPS, HORIZON]
    steps = [first, *later[: version - 1], f"INSERT INTO @schema_version VALUES ({version})"]
    script = ";\n".join(steps).format(
        **TYPES[is_postgres],
        identity="PRIMARY KEY" if is_postgres else "UNIQUE",
        next_position="DEFAULT nextval('observer_log_position')" if is_postgres else "",
        ix=f"ix_{name}_",
    )
    return script.replace("!", " NOT NULL").split(";\n")
