"""Counts of the jobs that pass through one connector, written to that connector's database."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import orjson
from procrastinate.jobs import Job

from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.guards import recording_failures
from jobctl.guards.admission import log, version_in
from jobctl.guards.counters import Counters, Increment
from jobctl.model import Call
from jobctl.systems.procrastinate.guard import connectors, queries
from jobctl.systems.procrastinate.guard.async_waits import with_time_limit
from jobctl.systems.procrastinate.guard.heartbeat import PostgresWorkerRecords

_LONGEST_WAIT = 1.0  # seconds for which a count may hold up an enqueue


def counts_for(connector: Any) -> "ConnectorCounts":
    """Return the counts of a connector. They must not follow an app to another database."""
    known: ConnectorCounts | None = getattr(connector, "jobctl_counts", None)
    if not (known and known.is_current):
        connector.jobctl_counts = known = ConnectorCounts(connector)
    return known


def version_of_job(job: Job) -> int | None:
    return version_in(Call((), job.task_kwargs)) if isinstance(job.task_kwargs, dict) else None


class ConnectorCounts:
    """Buffers counts, and writes them from a thread, which a caller can leave behind."""

    def __init__(self, connector: Any) -> None:
        self._connector, self._database = connector, connectors.database_of(connector)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_set_up = False
        self._records: PostgresWorkerRecords | None = None
        self._counters = Counters(self._write)
        self._is_django = connectors.is_django(connector)
        if not self._is_django:
            self._follow_the_pool()

    @property
    def is_current(self) -> bool:
        return self._database == connectors.database_of(self._connector)

    def use_connection_of(self, records: PostgresWorkerRecords) -> None:
        """Write on a worker's own connection while that is open, and leave the pool to its jobs."""
        self._records = records

    def _follow_the_pool(self) -> None:
        """Note the loop that opens the async pool, and flush before the pool is closed."""
        open_pool, close_pool = self._connector.open_async, self._connector.close_async

        async def open_async(*args: Any, **kwargs: Any) -> None:
            await open_pool(*args, **kwargs)
            self._note_the_loop()

        async def close_async() -> None:
            try:
                await self.flush_async()
            finally:
                await close_pool()

        self._connector.open_async, self._connector.close_async = open_async, close_async

    def _note_the_loop(self) -> None:
        if not (self._loop and self._loop.is_running()):
            self._loop = asyncio.get_running_loop()

    def enqueued(self, jobs: Sequence[Job], has_own_connection: bool) -> None:
        """Count deferred jobs, and wait a moment for a write that is due."""
        # A caller in a transaction is not held up: the write may be waiting for its connection.
        if self._note_enqueues(jobs):
            if has_own_connection or connectors.is_in_transaction(self._connector):
                self._start_flush()
            else:
                self.flush()

    async def enqueued_async(self, jobs: Sequence[Job], has_own_connection: bool) -> None:
        self._note_the_loop()
        if self._note_enqueues(jobs):
            if has_own_connection:
                self._start_flush()
            else:
                await self.flush_async()

    def _note_enqueues(self, jobs: Sequence[Job]) -> bool:
        """Count the jobs, and return whether a write is due now."""
        due = [self._counters.note_enqueue(job.task_name, version_of_job(job)) for job in jobs]
        return any(due)

    def dequeued(self, job: Job, enqueued_at: float | None) -> None:
        """Count a delivery, without waiting for the write."""
        self._note_the_loop()
        try:
            name, version = job.task_name, version_of_job(job)
        except Exception as error:
            log.warning("Job %s is counted under no name: %r", job.id, error)
            name, version, enqueued_at = OTHER_NAMES, None, time.time()
        if self._counters.note_dequeue(name, version, enqueued_at):
            self._start_flush()

    def flush(self) -> None:
        """Write what is buffered, and wait a moment for that."""
        done = threading.Event()
        self._start_flush(done.set)
        done.wait(_LONGEST_WAIT)

    async def flush_async(self) -> bool:
        """Do as `flush`, and return whether the write has ended."""
        # Not in the loop's own executor, where it could wait behind the application's work.
        done = asyncio.get_running_loop().create_future()
        self._start_flush(lambda: done.get_loop().call_soon_threadsafe(done.set_result, None))
        await asyncio.wait([done], timeout=_LONGEST_WAIT)
        return done.done()

    async def flush_or_doubt(self) -> None:
        """Flush before a worker leaves. If that is slow, have its last record say so."""
        if not await self.flush_async():
            # Under the counters' own key, so that a write which does succeed settles it.
            recording_failures.report(self._counters, "its counts of jobs", wait=False)

    def _start_flush(self, then: Callable[[], object] = lambda: None) -> None:
        def flush() -> None:
            self._counters.flush()
            with suppress(RuntimeError):  # the caller's loop has closed
                then()

        try:
            threading.Thread(target=flush, name="jobctl").start()
        except RuntimeError:  # Python is exiting, or has no more threads
            then()

    def _write(self, increments: Sequence[Increment]) -> None:
        if not (connectors.has_database(self._connector) and self.is_current):
            return
        counts = {
            "is_worker": any(each.dequeued for each in increments),
            "increments": orjson.dumps([each._asdict() for each in increments]).decode(),
        }
        was_set_up, self._is_set_up = self._is_set_up, False  # after a failure, tables may be gone
        if not self._records or self._records.run_if_connected(queries.COUNT, **counts) is None:
            count = (queries.COUNT, counts)
            self._execute([count] if was_set_up else [(queries.SET_UP, {}), count])
        self._is_set_up = True

    def _execute(self, statements: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Run statements through the connector, from a thread that is not the loop's."""
        if self._loop and self._loop.is_running() and not self._is_django:
            for query, arguments in statements:
                _run_on(self._loop, self._connector, query, arguments)
            return
        with connectors.for_one_write(self._connector) as connector:
            for query, arguments in statements:
                connector.execute_query(query, **arguments)


def _run_on(
    loop: asyncio.AbstractEventLoop, connector: Any, query: str, arguments: dict[str, Any]
) -> None:
    """Run a statement on the loop and wait for it, but no longer than the loop runs."""

    async def execute() -> None:
        await with_time_limit(connector.execute_query_async(query, **arguments), is_upkeep=True)

    running = asyncio.run_coroutine_threadsafe(execute(), loop)
    while loop.is_running() and not running.done():
        concurrent.futures.wait([running], timeout=0.1)
    running.cancel()
    running.result()
