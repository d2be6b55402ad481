"""A worker's record and manifest, in the guard's tables."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson

from jobctl.guards.presence import Presence, manifest_of
from jobctl.model import EVERY_QUEUE
from jobctl.registry.registry import Registry
from jobctl.systems.procrastinate.app import read, schedules_of
from jobctl.systems.procrastinate.guard import connectors, queries


def presence_of(worker: Any, schema: str, manifest: str | None) -> Presence:
    """For a worker that has its id."""
    queues = list(worker.queues or [EVERY_QUEUE])
    return Presence(PostgresBoard(worker, schema), str(worker.worker_id), lambda: queues, manifest)


def manifest_for(app: Any, registry: Registry | None) -> str | None:
    return manifest_of(lambda: read(app), [registry])


class NoTables(Exception):
    """No role that may create them has run this release of the guard yet."""


class PostgresBoard:
    """It has a connection of its own. The pool stands still whenever a job blocks the event loop,
    and the worker must not look silent then."""

    def __init__(self, worker: Any, schema: str) -> None:
        self._worker, self._connector, self._schema = worker, worker.app.connector, schema
        self._connection: Any = None
        self._has_tables = False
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
        return bool(is_published)

    def publish(self, release: str, text: str) -> None:
        self._run(queries.PUBLISH, release=release, manifest=text)

    def withdraw(self, worker_id: str) -> None:
        try:
            if self._has_tables:
                self._run(queries.WITHDRAW, id=int(worker_id))
        finally:
            self._disconnect()

    def sweep(self) -> None:
        if self._has_tables:
            self._run(queries.SWEEP_BOARD)

    def _run(self, query: str, **arguments: Any) -> Sequence[Any]:
        try:
            self._connection = self._connection or connectors.connect_beside(self._connector)
            with self._connection.cursor() as cursor:
                # By its schema, since the pool may set its search path after it has connected.
                cursor.execute(query.format(schema=self._schema.replace("%", "%%")), arguments)
                return list(cursor.fetchall()) if cursor.description else []
        except Exception:
            self._has_tables = False
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                connection.close()
