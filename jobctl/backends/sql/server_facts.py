"""What a Postgres server says about the ways in which it ends sessions."""

from jobctl.backends.liveness import ServerFacts
from jobctl.backends.sql.database import Database
from jobctl.backends.sql.times import from_unix

# The postmaster outlives a crash, which resets the statistics. A primary that has taken over
# keeps the time of the last transaction that it replayed.
_SERVING_SINCE = """greatest(pg_postmaster_start_time(), pg_last_xact_replay_timestamp(),
    (SELECT stats_reset FROM pg_stat_bgwriter))"""
# The workers may log in as another role, so the settings of every role count.
_CLOSES_IDLE = """coalesce(current_setting('idle_session_timeout', true), '0') <> '0' OR EXISTS (
    SELECT FROM pg_db_role_setting, unnest(setconfig) setting
    WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
      AND split_part(setting, '=', 1) = 'idle_session_timeout')"""


def server_facts(db: Database) -> ServerFacts:
    """Return what may have closed a worker's connection to this primary."""
    [(since, closes_idle)] = db.rows(f"SELECT {db.unix(_SERVING_SINCE)}, {_CLOSES_IDLE}")
    return ServerFacts(from_unix(since), closes_idle)
