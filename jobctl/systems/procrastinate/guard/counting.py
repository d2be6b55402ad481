"""Counts of the jobs that pass through one connector, written to that connector's database."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import orjson
from procrastinate.jobs import Job

from jobctl.guards.counters import Counters, Increment
from jobctl.guards.gate import version_in
from jobctl.model import Call
from jobctl.systems.procrastinate.guard import connectors, queries

_LONGEST_WAIT = 1.0  # seconds for which a count may hold up an enqueue
_LONGEST_WRITE = 60.0


def counting_for(connector: Any) -> "Counting":
    """An app's connector can be replaced, and a count must not follow it to another database."""
    known: Counting | None = getattr(connector, "jobctl_counting", None)
    if not (known and known.is_current):
        connector.jobctl_counting = known = Counting(connector)
    return known


def version_of_job(job: Job) -> int | None:
    return version_in(Call((), job.task_kwargs)) if isinstance(job.task_kwargs, dict) else None


class Counting:
    """A write has a thread of its own, so that it can be left behind when it is slow."""

    def __init__(self, connector: Any) -> None:
        self._connector, self._database = connector, connectors.database_of(connector)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_set_up = False
        self._counters = Counters(self._write)
        self._is_django = connectors.is_django(connector)
        if not self._is_django:
            self._follow_the_pool()

    @property
    def is_current(self) -> bool:
        return self._database == connectors.database_of(self._connector)

    def _follow_the_pool(self) -> None:
        """An async pool belongs to the loop that opened it, and takes no count once closed."""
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
        return sum(self._counters.note_enqueue(j.task_name, version_of_job(j)) for j in jobs) > 0

    def dequeued(self, job: Job) -> None:
        self._note_the_loop()
        if self._counters.note_dequeue(job.task_name, version_of_job(job)):
            self._start_flush()

    def flush(self) -> None:
        done = threading.Event()
        self._start_flush(done.set)
        done.wait(_LONGEST_WAIT)

    async def flush_async(self) -> None:
        # Not in the loop's own executor, where it could wait behind the application's work.
        done = asyncio.get_running_loop().create_future()
        self._start_flush(lambda: done.get_loop().call_soon_threadsafe(done.set_result, None))
        await asyncio.wait([done], timeout=_LONGEST_WAIT)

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
        count = (queries.COUNT, counts)
        self._execute([count] if was_set_up else [(queries.SET_UP, {}), count])
        self._is_set_up = True

    def _execute(self, statements: Sequence[tuple[str, dict[str, Any]]]) -> None:
        if self._loop and self._loop.is_running() and not self._is_django:
            for query, arguments in statements:
                write = self._connector.execute_query_async(query, **arguments)
                asyncio.run_coroutine_threadsafe(write, self._loop).result(_LONGEST_WRITE)
            return
        with connectors.set_apart(self._connector) as connector:
            for query, arguments in statements:
                connector.execute_query(query, **arguments)
