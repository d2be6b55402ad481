"""A worker's record and manifest, in the guard's tables."""

import os
import threading
from contextlib import suppress
from typing import Any

import orjson

from jobctl.systems.procrastinate.app_registry import schedules_of
from jobctl.systems.procrastinate.guard import connectors, queries

# Postgres's codes for a constraint or a lock, and for a missing table or grant.
_REFUSED, _MISSING = ("23", "55P03"), "42"


class NoTables(Exception):
    """No role that may create them has run this release of the guard yet."""


class PostgresWorkerRecords:
    """Writes a worker's record and counts, on a connection of its own.

    The pool stands still whenever a job blocks the event loop, and the worker must not look silent
    then.
    """

    def __init__(self, worker: Any, schema: str) -> None:
        self._worker, self._connector, self._schema = worker, worker.app.connector, schema
        self._connection: Any = None
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._has_tables = self._is_posted = self._is_closed = False
        # Without their arguments, which are payload values.
        self._schedules = orjson.dumps(
            [[s.id, s.wire_name, s.version, s.queue, s.spec] for s in schedules_of(worker.app)]
        ).decode()

    def post(self, worker_id: str, record: bytes, release: str | None) -> bool:
        # Asked first, or the server would log an error at every beat.
        self._has_tables = self._has_tables or self._run(queries.HAS_BOARD)[0][0]
        if not self._has_tables:
            raise NoTables
        jobs = [context.job for context in list(self._worker._running_jobs.values())]
        [(is_published,)] = self._run(
            queries.POST,
            id=int(worker_id),
            record=record.decode(),
            release=release,
            schedules=self._schedules,
            held=[job.id for job in jobs],
            held_names=[job.task_name for job in jobs],
        )
        self._is_posted = True
        return bool(is_published)

    def publish(self, release: str, text: str) -> None:
        self._run(queries.PUBLISH, release=release, manifest=text)

    def withdraw(self, worker_id: str) -> None:
        if self._is_posted:
            self._run(queries.WITHDRAW, id=int(worker_id))

    def sweep(self) -> None:
        if self._has_tables:
            self._run(queries.SWEEP_BOARD)

    def run_if_connected(self, query: str, **arguments: Any) -> list[Any] | None:
        """Return a statement's rows, or None if the connection is not open in this process."""
        if os.getpid() != self._pid:
            return None
        with self._lock:
            if not (self._connection and self._has_tables):
                return None
            return self._run(query, **arguments)

    def _run(self, query: str, **arguments: Any) -> list[Any]:
        with self._lock:
            try:
                self._connection = self._connection or connectors.connect_beside(self._connector)
                script = queries.on_own_connection(self._schema, query)
                return connectors.run_script(self._connection, script, arguments)
            except Exception as error:
                code = connectors.sqlstate_of(error)
                if not code.startswith(_REFUSED):
                    self._has_tables = False
                # A connection that is kept shows that this worker has not been killed.
                if not code.startswith((*_REFUSED, _MISSING)):
                    self._disconnect()
                raise
            finally:
                if self._is_closed:
                    self._disconnect()

    def close(self) -> None:
        """Close the connection now, or as soon as the statement that has it ends."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            try:
                self._disconnect()
            finally:
                self._lock.release()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                connection.close()
