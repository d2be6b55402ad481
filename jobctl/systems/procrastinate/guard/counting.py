"""Counters that are written through the application's own connector, sync or async."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson
import procrastinate
from procrastinate.testing import InMemoryConnector

from jobctl.guards.counters import Counters, Increment
from jobctl.guards.gate import log
from jobctl.systems.procrastinate.guard import queries

_LONGEST_WAIT = 1.0  # seconds for which a count may hold up a job or an enqueue
_LONGEST_WRITE = 60.0
_LOCK_TIMEOUT = "55P03"


class Counting:
    """A write always has a thread of its own, and so is never in the caller's transaction."""

    def __init__(self, app: procrastinate.App) -> None:
        self._app = app
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_set_up = False
        self.counters = Counters(self._write)

    @property
    def has_database(self) -> bool:
        """False under the connector that an application's own tests use."""
        return not isinstance(self._app.connector, InMemoryConnector)

    async def start_worker(self) -> None:
        self._loop = asyncio.get_running_loop()
        if self.has_database:
            execute: Any = self._app.connector.execute_query_async
            while not await self._try_set_up():
                log.warning("The guard's tables wait for a transaction on procrastinate_jobs.")
                await asyncio.sleep(_LONGEST_WAIT)
            await execute(queries.COUNT, is_worker=True, increments="[]")
            self._is_set_up = True

    async def _try_set_up(self) -> bool:
        try:
            await self._app.connector.execute_query_async(queries.SET_UP)
        except procrastinate.exceptions.ConnectorException as error:
            if getattr(error.__cause__, "sqlstate", None) != _LOCK_TIMEOUT:
                raise
            return False
        return True

    def flush(self) -> None:
        with suppress(RuntimeError):  # no thread can be started
            thread = threading.Thread(target=self.counters.flush, name="jobctl")
            thread.start()
            thread.join(_LONGEST_WAIT)

    async def flush_async(self) -> None:
        self._loop = asyncio.get_running_loop()
        # Not in the loop's own executor, where it could wait behind the application's work.
        done = self._loop.create_future()

        def flush() -> None:
            self.counters.flush()
            with suppress(RuntimeError):  # the loop has closed
                done.get_loop().call_soon_threadsafe(done.set_result, None)

        with suppress(RuntimeError):
            threading.Thread(target=flush, name="jobctl").start()
            await asyncio.wait([done], timeout=_LONGEST_WAIT)

    def _write(self, increments: Sequence[Increment]) -> None:
        if not self.has_database:
            return
        if not self._is_set_up:
            self._execute(queries.SET_UP)
            self._is_set_up = True
        self._execute(
            queries.COUNT,
            is_worker=any(each.dequeued for each in increments),
            increments=orjson.dumps([each._asdict() for each in increments]).decode(),
        )

    def _execute(self, query: Any, **arguments: Any) -> None:
        connector, loop = self._app.connector, self._loop
        if loop and loop.is_running():
            write = connector.execute_query_async(query, **arguments)
            asyncio.run_coroutine_threadsafe(write, loop).result(_LONGEST_WRITE)
        else:
            connector.get_sync_connector().execute_query(query, **arguments)
