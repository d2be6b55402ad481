"""The Python port's workers. Each keeps a row fresh for every queue that it reads."""

import re
from itertools import groupby

from jobctl.backends.sql import Database, Table
from jobctl.backends.sql.times import from_unix
from jobctl.model import Worker, WorkerState

# A row is renewed every 15 seconds, and the leader deletes it after this long.
_LAPSED = "(now() AT TIME ZONE 'UTC' - interval '60 seconds')"
_IS_PAUSED = "coalesce(meta -> 'paused' = 'true', false)"
_IS_STOPPING = "meta ? 'shutdown_started_at'"


class Producers:
    def __init__(self, db: Database, table: Table) -> None:
        self._db, self._table = db, table
        fresh = f"ARRAY(SELECT uuid::text FROM {table} WHERE updated_at >= {_LAPSED})"
        self.stalled = f"j.attempted_at < {_LAPSED} AND j.attempted_by[2] <> ALL({fresh})"
        # A crash or failover of Postgres empties the table. So a missing row is proof only once
        # every live worker has had the time to write its own again.
        self.heard_at = f"""coalesce(
            (SELECT greatest(updated_at, j.attempted_at) FROM {table}
             WHERE uuid::text = j.attempted_by[2]),
            (SELECT j.attempted_at FROM {table} WHERE started_at < {_LAPSED} LIMIT 1)
        ) AT TIME ZONE 'UTC'"""

    def workers(self) -> list[Worker]:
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
            if default := re.fullmatch(r"(.+)\.([0-9]{1,9})", node):
                worker.host, worker.pid = default[1], int(default[2])
            workers.append(worker)
        return workers

    def paused_queues(self) -> list[str]:
        rows = self._db.rows(
            f"""SELECT queue FROM {self._table} WHERE updated_at >= {_LAPSED} AND NOT {_IS_STOPPING}
                GROUP BY 1 HAVING bool_and({_IS_PAUSED}) ORDER BY 1"""
        )
        return [queue for (queue,) in rows]
