"""The Python port's workers. Each keeps a producer row fresh for every queue that it reads.

An Elixir node can share their tables, and writes no such row. So a missing row proves a worker
dead only if that worker is known to be Python's.
"""

import re
from itertools import groupby

from jobctl.backends.sql import Database, Table
from jobctl.backends.sql.times import from_unix
from jobctl.model import Queue, Worker, WorkerState

# A row is renewed every 15 seconds, and the leader deletes it after this long.
_LAPSED = "(now() AT TIME ZONE 'UTC' - interval '60 seconds')"
_IS_PAUSED = "coalesce(meta -> 'paused' = 'true', false)"
_IS_STOPPING = "meta ? 'shutdown_started_at'"
_DEFAULT_NODE = r"^(.+)\.([0-9]{1,9})$"  # HOST.PID
_ELIXIR_MODULE = r"^[A-Z]\w*(\.[A-Z]\w*)*$"
_NODE, _PRODUCER = "j.attempted_by[1]", "j.attempted_by[2]"


class Producers:
    """Reads the producer rows, and writes the SQL that relates a job `j` to its producer."""

    def __init__(self, db: Database, table: Table) -> None:
        self._db, self._table = db, table

    @property
    def _has_no_heartbeat(self) -> str:
        """SQL for whether the job has no producer row, and its node may be Elixir's."""
        # Elixir runs only its own modules, and an Erlang node is called NAME@HOST.
        may_be_elixir = (
            f"j.worker ~ {self._db.literal(_ELIXIR_MODULE)} OR strpos({_NODE}, '@') > 0"
            f" OR {_PRODUCER} IS NULL"
        )
        has_row = f"{_PRODUCER} = ANY(ARRAY(SELECT uuid::text FROM {self._table}))"
        return f"(({has_row}) IS NOT TRUE AND ({may_be_elixir}))"

    @property
    def stalled(self) -> str:
        """SQL for whether the job's producer has stopped renewing its row."""
        fresh = f"ARRAY(SELECT uuid::text FROM {self._table} WHERE updated_at >= {_LAPSED})"
        is_lapsed = f"j.attempted_at < {_LAPSED} AND {_PRODUCER} <> ALL({fresh})"
        return f"{is_lapsed} AND NOT {self._has_no_heartbeat}"

    @property
    def last_seen_at(self) -> str:
        """SQL for the last sign of life of a stalled job's producer. Null if it is no proof."""
        table = self._table
        writes_rows = (
            f"{_NODE} ~ {self._db.literal(_DEFAULT_NODE)} OR {_NODE} IN (SELECT node FROM {table})"
        )
        # A crash or failover of Postgres empties the table. So a missing row is proof only once
        # every live worker has had the time to write its own again.
        is_refilled = f"EXISTS (SELECT FROM {table} WHERE started_at < {_LAPSED})"
        return f"""coalesce(
            (SELECT greatest(updated_at, j.attempted_at) FROM {table}
             WHERE uuid::text = {_PRODUCER}),
            CASE WHEN ({writes_rows}) AND {is_refilled} THEN j.attempted_at END
        ) AT TIME ZONE 'UTC'"""

    def nodes_without_heartbeat(self, jobs: Table) -> set[str | None]:
        """Return the nodes that hold running jobs and may be Elixir's."""
        rows = self._db.rows(
            f"""SELECT DISTINCT {_NODE} FROM {jobs} j
                WHERE j.state = 'executing' AND {self._has_no_heartbeat}"""
        )
        return {node for (node,) in rows}

    def workers(self) -> list[Worker]:
        """Return a worker for each node that has producer rows."""
        rows = self._db.rows(
            f"""SELECT node, updated_at >= {_LAPSED}, bool_and({_IS_STOPPING}),
                       array_agg(DISTINCT queue) FILTER (WHERE NOT {_IS_PAUSED}),
                       date_part('epoch', min(started_at)), date_part('epoch', max(updated_at))
                FROM {self._table} GROUP BY 1, 2 ORDER BY 1, 2 DESC"""
        )
        workers = []
        # A node that has restarted under the same name still has its old rows for a while.
        for node, ((_, is_fresh, is_stopping, queues, *times), *_) in groupby(rows, lambda r: r[0]):
            state = WorkerState.STOPPING if is_stopping else WorkerState.LIVE
            worker = Worker(node, queues=tuple(queues or ()), guarded=False)
            worker.state = state if is_fresh else WorkerState.SILENT
            worker.started_at, worker.seen_at = map(from_unix, times)
            if default := re.fullmatch(_DEFAULT_NODE, node):
                worker.host, worker.pid = default[1], int(default[2])
            workers.append(worker)
        return workers

    def queues(self) -> list[Queue]:
        """Return the queues of the live nodes. One is paused if all its nodes have paused it."""
        rows = self._db.rows(
            f"""SELECT queue, bool_and({_IS_PAUSED}) FROM {self._table}
                WHERE updated_at >= {_LAPSED} AND NOT {_IS_STOPPING} GROUP BY 1"""
        )
        return [Queue(*row) for row in rows]
