"""Everything that the guard uses and Procrastinate or a driver does not document.

`install` checks it all, but for the names of an open pool, which a worker checks as it starts.
"""

import inspect
import pkgutil
from functools import partial
from types import SimpleNamespace
from typing import Any

from jobctl.guards.startup_checks import PrivateNames
from jobctl.systems.procrastinate.guard.connectors import is_a

# The methods of a worker that the guard wraps, besides the public `run`.
WORKER_HOOKS = (
    "_run_loop",
    "_shutdown",
    "_process_job",
    "_log_job_outcome",
    "_persist_job_status",
)
_WORKER_STATE = ("_stop_event", "_running_jobs", "_job_ids_to_abort", "worker_id", "delete_jobs")

_names = partial(PrivateNames, "Procrastinate")


def producer_names(app: Any) -> list[PrivateNames]:
    """Return the private names that validating, stamping and counting a defer need."""
    defers = ("batch_defer_jobs", "batch_defer_jobs_async", "defer_periodic_job")
    names = [
        _names(lambda: app.job_manager, defers),
        _names("procrastinate.jobs:Job", ("evolve",)),
    ]
    if is_a(app.connector, "Psycopg2Connector"):
        names.append(PrivateNames("psycopg2", _empty_psycopg2_pool, ("_args", "_kwargs")))
    return names


def worker_names(app: Any) -> list[PrivateNames]:
    """Return the private names that guarding a worker needs."""
    names = [
        _names(lambda: app, ("_worker",)),
        _names(lambda: _worker_class()(app), (*WORKER_HOOKS, *_WORKER_STATE)),
        _names(lambda: _parameters_of("_log_job_outcome"), ("context", "exc_info")),
        _names(lambda: _parameters_of("_persist_job_status"), ("job", "status", "retry_decision")),
        _names("procrastinate.job_context:JobContext", ("evolve",)),
        _names(lambda: SimpleNamespace(**statements()), ("fetch_job", "finish_job", "retry_job")),
    ]
    if is_a(app.connector, "PsycopgConnector"):
        names.append(_names(lambda: app.connector, ("_async_pool", "_pool_args")))
    return names


def open_pool_names(connector: Any) -> list[PrivateNames]:
    """Return the private names from which a worker learns how its pool connects."""
    if is_a(connector, "AiopgConnector"):
        return [PrivateNames("aiopg", lambda: connector.pool, ("_dsn", "_conn_kwargs"))]
    return []


def statements() -> dict[str, str]:
    """Return Procrastinate's own SQL statements, by name."""
    return dict(pkgutil.resolve_name("procrastinate.sql:queries"))


def _worker_class() -> Any:
    return pkgutil.resolve_name("procrastinate.worker:Worker")


def _parameters_of(method: str) -> SimpleNamespace:
    return SimpleNamespace(**inspect.signature(getattr(_worker_class(), method)).parameters)


def _empty_psycopg2_pool() -> Any:
    return pkgutil.resolve_name("psycopg2.pool:SimpleConnectionPool")(0, 1)
