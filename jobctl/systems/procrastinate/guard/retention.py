"""What the guard keeps and for how long: a record goes with its job, and a quarantine stays."""

import asyncio
from typing import Any

from procrastinate.exceptions import ConnectorException

from jobctl.guards.gate import log
from jobctl.systems.procrastinate.guard import connectors, queries

_SWEEP_EVERY = 600.0  # seconds


def spare_the_quarantined(manager: Any) -> None:
    """To Procrastinate's clean-up, a quarantined job looks like any other that failed."""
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
    try:
        await connector.execute_query_async(queries.SWEEP)
    except ConnectorException as error:
        log.warning("The records of jobs that are gone were not removed: %s", error.__cause__)


async def keep_sweeping(connector: Any) -> None:
    while True:
        await asyncio.sleep(_SWEEP_EVERY)
        await sweep(connector)
