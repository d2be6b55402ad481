"""What the guard keeps and for how long: a record goes with its job, and a quarantine stays."""

import asyncio
from typing import Any

from jobctl.guards.admission import log
from jobctl.systems.procrastinate.guard import connectors, queries
from jobctl.systems.procrastinate.guard.async_waits import with_time_limit
from jobctl.systems.procrastinate.guard.fetch_and_finish import error_type

_SWEEP_EVERY = 600.0  # seconds


def keep_quarantined_jobs(manager: Any) -> None:
    """Make Procrastinate's clean-up skip quarantined jobs, which it takes for failed ones."""
    delete = manager.delete_old_jobs

    async def delete_old_jobs(
        nb_hours: int,
        queue: str | None = None,
        include_failed: bool | None = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        connector = manager.connector
        if not (include_failed and await _has_records(connector)):
            await delete(nb_hours, queue, include_failed, *args, **kwargs)
            return
        await delete(nb_hours, queue, False, *args, **kwargs)
        await connector.execute_query_async(queries.DELETE_OLD_FAILED, hours=nb_hours, queue=queue)
        await sweep(connector)

    manager.delete_old_jobs = delete_old_jobs


async def _has_records(connector: Any) -> bool:
    if not connectors.has_database(connector):
        return False
    return bool((await connector.execute_query_one_async(queries.IS_SET_UP))["is_set_up"])


async def sweep(connector: Any) -> None:
    """Remove the records of jobs that have finished or been deleted. It never raises."""
    try:
        await with_time_limit(connector.execute_query_async(queries.SWEEP), is_upkeep=True)
    except Exception as error:
        log.warning("The records of jobs that are gone were not removed: %s", error_type(error))


async def keep_sweeping(connector: Any) -> None:
    while True:
        await asyncio.sleep(_SWEEP_EVERY)
        await sweep(connector)
