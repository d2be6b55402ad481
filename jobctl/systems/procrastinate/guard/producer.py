"""The enqueue side of the guard: it validates, stamps and counts each job that is deferred."""

from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import procrastinate
from procrastinate.jobs import Job

from jobctl.formats.payload import VERSION_KEY
from jobctl.guards import recording_failures
from jobctl.guards.admission import Gate
from jobctl.model import Call
from jobctl.systems.procrastinate.app_registry import task_signature
from jobctl.systems.procrastinate.guard.traffic_counts import counts_for
from jobctl.systems.procrastinate.guard.worker import route


def flush_counts_on_close(app: Any) -> None:
    """Make closing the app write the counts that are still in memory."""
    open_async, close = app.open_async, app.close

    def watch_and_open(*args: Any, **kwargs: Any) -> Any:
        with _counting():
            counts_for(app.connector)
        return open_async(*args, **kwargs)

    def flush_and_close() -> None:
        try:
            with _counting():
                counts_for(app.connector).flush()
        finally:
            close()

    app.open_async, app.close = watch_and_open, flush_and_close


def _counting() -> AbstractContextManager[None]:
    """Keep an error in counting from the caller, who would defer a stored job again."""
    return recording_failures.on_failure("count", "an enqueue", wait=False)


def stamp_schedules(app: procrastinate.App, gate: Gate) -> None:
    """Give each periodic task's arguments the version of this code, so that jobctl sees it."""
    for periodic in app.periodic_registry.periodic_tasks.values():
        contract, options = gate.contract(periodic.task.name), periodic.configure_kwargs
        if contract and contract.version > 1:
            given = options.get("task_kwargs") or {}
            options["task_kwargs"] = {VERSION_KEY: contract.version, **given}


def guard_defers(app: Any, gate: Gate) -> None:
    """Validate, stamp and count each job that the app defers."""
    manager = app.job_manager
    defer, defer_async = manager.batch_defer_jobs, manager.batch_defer_jobs_async
    defer_periodic = manager.defer_periodic_job
    signature = cache(partial(task_signature, worker_options=app.worker_defaults))

    def stamped(job: Job, *, validate: bool = True) -> Job:
        name, task = route(app, gate, job.task_name)
        if not (contract := gate.contract(name)):
            return job
        version = job.task_kwargs.get(VERSION_KEY, contract.version)
        if validate:
            version = gate.stamp(name, Call((), job.task_kwargs), task and signature(task))
        # An unguarded handler refuses `_v`, so version 1 goes without.
        kwargs = {key: value for key, value in job.task_kwargs.items() if key != VERSION_KEY}
        return job.evolve(task_kwargs=kwargs if version == 1 else {**kwargs, VERSION_KEY: version})

    def batch_defer_jobs(jobs: list[Job], *connection: Any, **options: Any) -> Any:
        deferred = defer([stamped(job) for job in jobs], *connection, **options)
        has_connection = any((*connection, *options.values()))
        with _counting():
            counts_for(manager.connector).enqueued(deferred, has_connection)
        return deferred

    async def batch_defer_jobs_async(jobs: list[Job], *connection: Any, **options: Any) -> Any:
        deferred = await defer_async([stamped(job) for job in jobs], *connection, **options)
        has_connection = any((*connection, *options.values()))
        with _counting():
            await counts_for(manager.connector).enqueued_async(deferred, has_connection)
        return deferred

    async def defer_periodic_job(job: Job, *args: Any, **kwargs: Any) -> Any:
        # An error here would stop the worker. A bad payload is quarantined when it is delivered.
        job = stamped(job, validate=False)
        if job_id := await defer_periodic(job, *args, **kwargs):
            with _counting():
                await counts_for(manager.connector).enqueued_async([job], False)
        return job_id

    manager.batch_defer_jobs = batch_defer_jobs
    manager.batch_defer_jobs_async = batch_defer_jobs_async
    manager.defer_periodic_job = defer_periodic_job
