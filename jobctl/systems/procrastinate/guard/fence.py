"""Keeps a worker that was paused from ending a job that has been taken from it since."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from procrastinate import sql
from procrastinate.jobs import Job

from jobctl.guards.gate import log
from jobctl.systems.procrastinate.guard import queries

_ENDINGS = frozenset(sql.queries[name] for name in ("finish_job", "retry_job"))
_claim: ContextVar[dict[str, Any] | None] = ContextVar("jobctl_claim", default=None)


def claim_on(job: Job, worker_id: int) -> dict[str, Any]:
    """The arguments of `queries.IS_STILL_HELD`."""
    return {"job_id": job.id, "held_by": worker_id, "held_at_attempt": job.attempts}


@contextmanager
def only_while_held(claim: dict[str, Any]) -> Iterator[None]:
    token = _claim.set(claim)
    try:
        yield
    finally:
        _claim.reset(token)


def put_up(connector: Any) -> None:
    """The test joins Procrastinate's own statement, so it is atomic and costs no round trip."""
    if getattr(connector, "jobctl_is_fenced", False):
        return
    execute = connector.execute_query_async

    async def execute_query_async(query: str, *args: Any, **arguments: Any) -> None:
        claim = _claim.get()
        if not (claim and query in _ENDINGS and arguments["job_id"] == claim["job_id"]):
            await execute(query, *args, **arguments)
        elif not await connector.execute_query_all_async(
            f"{query.strip().removesuffix(';')} FROM ({queries.HELD}) held", **(arguments | claim)
        ):
            log.warning(
                "Job %s was taken from this worker, whose outcome is void.", claim["job_id"]
            )

    connector.execute_query_async, connector.jobctl_is_fenced = execute_query_async, True
