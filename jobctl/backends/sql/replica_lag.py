"""Whether a Postgres standby has all that its primary has."""

import time
from contextlib import closing, suppress
from dataclasses import replace

from jobctl.backends.gaps import LAGGING_REPLICA, Gap, unproven_replica
from jobctl.backends.sql.database import Database
from jobctl.errors import JobctlError, StoreDown, StoreError

_CATCH_UP_SECONDS = 1.0
_UNPROVEN = unproven_replica("grant this role pg_read_all_stats and a login on the primary")
_SILENT = unproven_replica("at the cluster's writer")

# A role outside pg_read_all_stats gets the row, but nulls for all that it would tell.
_RECEIVER = """
    SELECT greatest(latest_end_lsn, pg_last_wal_receive_lsn())::text, sender_host, sender_port,
           status = 'streaming' AND last_msg_receipt_time > now() - interval '2 seconds'
    FROM pg_stat_wal_receiver"""


def replica_gaps(db: Database) -> list[Gap]:
    """Return a gap if this is a standby that may lag. It may wait a moment to catch up."""
    if not db.server.is_standby:
        return []
    try:
        return _lag(db)
    except StoreDown:
        raise
    except StoreError:
        # Aurora's readers share the writer's storage, and refuse any question about WAL.
        return [_SILENT]


def _lag(db: Database) -> list[Gap]:
    """Wait briefly for the standby to replay all that is known, and return any gap."""
    if not (receiver := db.rows(_RECEIVER)):
        return [LAGGING_REPLICA]
    [(position, host, port, is_proven)] = receiver
    # A primary that is idle and one that is out of reach are equally silent.
    if not is_proven and host and (written := _written_by_primary(db, host, port, position)):
        position, is_proven = written, True
    deadline = time.monotonic() + min(_CATCH_UP_SECONDS, db.timeout / 10)
    while not db.value("SELECT pg_last_wal_replay_lsn() >= :position", position=position):
        if time.monotonic() > deadline:
            return [LAGGING_REPLICA]
        time.sleep(0.02)
    return [] if is_proven else [_UNPROVEN]


def _written_by_primary(db: Database, host: str, port: int, received: str) -> str | None:
    """Ask the primary for its WAL position. Return None if it cannot be reached."""
    from jobctl.backends.sql.postgres import at_host

    address = replace(db.address, target=at_host(db.address.target, host, port))
    with suppress(JobctlError), closing(Database(address, _CATCH_UP_SECONDS)) as primary:
        # From here, the address that the standby uses may lead to some other server.
        query = "SELECT at::text FROM pg_current_wal_flush_lsn() at WHERE at >= :received"
        position: str | None = primary.value(query, received=received)
        return position
    return None
