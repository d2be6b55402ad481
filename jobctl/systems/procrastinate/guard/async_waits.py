"""Ways to wait for the guard's own work on the application's event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Seconds that the guard gives a statement on the pool, with the wait for a connection.
_LIMIT_FOR_A_JOB, _LIMIT_FOR_UPKEEP = 10.0, 2.0
_TICK = 0.1


async def with_time_limit(statement: Awaitable[T], *, is_upkeep: bool = False) -> T:
    """Await a statement, but cancel it and raise TimeoutError if it takes too long.

    The limit is counted in ticks, so the time for which a job blocks the loop is left out.
    """
    running = asyncio.ensure_future(statement)
    limit = _LIMIT_FOR_UPKEEP if is_upkeep else _LIMIT_FOR_A_JOB
    try:
        for _ in range(round(limit / _TICK)):
            await asyncio.wait([running], timeout=_TICK)
            if running.done():
                return running.result()
        raise TimeoutError
    finally:
        if running.cancel():
            await asyncio.gather(running, return_exceptions=True)  # it frees its connection


async def in_own_thread(step: Callable[[], T]) -> T:
    """Run `step` in a new thread. In the loop's executor it could wait behind the application."""
    executor = ThreadPoolExecutor(1, "jobctl")
    try:
        return await asyncio.wrap_future(executor.submit(step))
    except RuntimeError:  # Python is exiting, or has no more threads
        return step()
    finally:
        executor.shutdown(wait=False)


async def uninterrupted(step: Awaitable[T]) -> T:
    """Await `step` to its end, and deliver a cancellation only afterwards."""
    running, is_cancelled = asyncio.ensure_future(step), False
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            is_cancelled = True
    if is_cancelled and (current := asyncio.current_task()):
        current.uncancel()
        current.cancel()
    return running.result()
