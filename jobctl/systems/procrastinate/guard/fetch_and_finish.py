"""Extends the statements with which a worker fetches and ends a job, at no further round trip.

A worker that was paused must not end a job that has been taken from it since. Where an extended
statement is rejected, Procrastinate's own runs in its place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from procrastinate.exceptions import ConnectorException
from procrastinate.jobs import Job

from jobctl.guards.admission import log
from jobctl.systems.procrastinate.guard import connectors, queries
from jobctl.systems.procrastinate.guard.async_waits import with_time_limit
from jobctl.systems.procrastinate.guard.private_names import statements


class Ending(NamedTuple):
    """What goes with the statement that finishes or retries one job."""

    claim: dict[str, Any]
    death_record: dict[str, Any] | None = None


_ending: ContextVar[Ending | None] = ContextVar("jobctl_ending", default=None)
# Where it is set, each fetch adds how many seconds ago its job was deferred, by job id.
job_ages: ContextVar[dict[int, float] | None] = ContextVar("jobctl_job_ages", default=None)


def claim_on(job: Job, worker_id: int) -> dict[str, Any]:
    """Return the arguments of `queries.IS_STILL_HELD`."""
    return {"job_id": job.id, "held_by": worker_id, "held_at_attempt": job.attempts}


@contextmanager
def only_while_held(ending: Ending | None) -> Iterator[None]:
    """Within the block, finish or retry the job only if it is still this worker's."""
    token = _ending.set(ending)
    try:
        yield
    finally:
        _ending.reset(token)


def error_type(error: BaseException) -> str:
    """Return the name of an error's type. Postgres's own message may quote the row."""
    return type(error.__cause__ or error).__name__


def install(connector: Any) -> None:
    """Extend the statements that pass through this connector, unless that has been done."""
    if not getattr(connector, "jobctl_is_fenced", False):
        extended = _ExtendedStatements(connector)
        connector.execute_query_async = extended.execute
        connector.execute_query_one_async = extended.execute_one
        connector.jobctl_is_fenced = True


class _ExtendedStatements:
    """Wraps a connector's query methods, to extend the statements that fetch and end a job."""

    def __init__(self, connector: Any) -> None:
        self._connector, own = connector, statements()
        self._execute = connector.execute_query_async
        self._execute_one = connector.execute_query_one_async
        self._fetch, self._endings = own["fetch_job"], {own["finish_job"], own["retry_job"]}
        self._may_read_ages = True

    async def execute_one(self, query: str, *args: Any, **arguments: Any) -> Any:
        """Run a statement that returns one row. If it fetches a job, note that job's age."""
        ages = job_ages.get()
        if ages is None or query != self._fetch or not self._may_read_ages:
            return await self._execute_one(query, *args, **arguments)
        try:
            row = await self._execute_one(queries.with_age(query), *args, **arguments)
        except Exception as error:
            if not _was_rejected(error):
                raise
            log.warning("Each job will count as just deferred: %s", error_type(error))
            self._may_read_ages = False
            return await self._execute_one(query, *args, **arguments)
        if row.get("jobctl_age") is not None:
            ages[row["id"]] = float(row["jobctl_age"])
        return row

    async def execute(self, query: str, *args: Any, **arguments: Any) -> None:
        """Run a statement. If it ends the current job, do so only while that is still ours."""
        ending = _ending.get()
        if not (
            ending and query in self._endings and arguments["job_id"] == ending.claim["job_id"]
        ):
            await self._execute(query, *args, **arguments)
            return
        job_id, fenced = arguments["job_id"], arguments | ending.claim
        if ending.death_record:
            try:
                statement = queries.if_held_with_death_record(query)
                await with_time_limit(self._end(statement, fenced | ending.death_record))
                return
            except Exception as error:
                log.error("Job %s could not be recorded as dead: %s", job_id, error_type(error))
        try:
            await self._end(queries.if_held(query), fenced)
        except Exception as error:
            if not _was_rejected(error):
                raise
            # Or a job that has run would stay `doing`, and be offered again as stalled.
            log.error("The claim of job %s was not checked: %s", job_id, error_type(error))
            await self._execute(query, *args, **arguments)

    async def _end(self, statement: str, arguments: dict[str, Any]) -> None:
        if not await self._connector.execute_query_all_async(statement, **arguments):
            job_id = arguments["job_id"]
            log.warning("Job %s was taken from this worker, whose outcome is void.", job_id)


def _was_rejected(error: Exception) -> bool:
    """Return whether a statement never ran, because of its own form or a missing grant."""
    if not isinstance(error, ConnectorException):
        return True
    return connectors.sqlstate_of(error.__cause__).startswith(("42", "0A"))
