"""The guard for Procrastinate: `install(app, registry)`, in workers and producers."""

from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import procrastinate
from procrastinate.jobs import Job

from jobctl.common.supported_releases import PROCRASTINATE
from jobctl.errors import UsageError
from jobctl.formats.payload import VERSION_KEY
from jobctl.guards import recording_failures
from jobctl.guards.admission import Gate
from jobctl.guards.startup_checks import Support, check_support
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.systems.procrastinate.guard.counting import counts_for
from jobctl.systems.procrastinate.guard.private_names import producer_names, worker_names
from jobctl.systems.procrastinate.guard.retention import spare_the_quarantined
from jobctl.systems.procrastinate.guard.worker import WorkerGuard, route
from jobctl.systems.procrastinate.releases import installed_version
from jobctl.systems.procrastinate.tasks import task_signature

__all__ = ["install"]


def install(app: procrastinate.App, registry: Registry | None = None) -> None:
    """Guard an app. Call it once, before the app is opened. It does not touch the database."""
    # Django's `app` is a proxy, and what is set on that does not reach the app.
    real = getattr(getattr(app, "run_worker", None), "__self__", None)
    if not isinstance(real, procrastinate.App):
        raise UsageError(
            "jobctl's guard takes a procrastinate.App. Under Django, install it in the function "
            "that PROCRASTINATE_ON_APP_READY names."
        )
    _install(real, registry)


def _install(app: Any, registry: Registry | None) -> None:
    if hasattr(app, "jobctl_registry"):
        raise UsageError("jobctl's guard is already installed on this app. Install it once.")
    private = [*producer_names(app), *worker_names(app)]
    support, gate = check_support(PROCRASTINATE, installed_version(), private), Gate(registry)
    app.jobctl_registry = registry
    if support.refusal:
        _refuse_workers(app, support)
    # Even where no worker may start, a job must be stamped, or it is read as version 1.
    if not any(each.missing() for each in producer_names(app)):
        _guard_defers(app, gate)
        _flush_counts_on_close(app)
    if support.has_private_names:
        _guard_workers(app, gate, registry, support)


def _refuse_workers(app: Any, support: Support) -> None:
    """Make the public way to start a worker raise, on a release whose insides may be different."""

    async def run_worker_async(*args: Any, **options: Any) -> None:
        support.require_for_worker()

    app.run_worker_async = run_worker_async


def _guard_workers(app: Any, gate: Gate, registry: Registry | None, support: Support) -> None:
    """Guard each worker of the app, and each copy of the app."""
    spare_the_quarantined(app.job_manager)
    new_worker, with_connector = app._worker, app.with_connector
    import_tasks = app.perform_import_paths

    def perform_import_paths() -> None:
        import_tasks()
        _stamp_schedules(app, gate)

    def guarded_worker(**options: Any) -> Any:
        WorkerGuard(worker := new_worker(**options), gate, registry, support)
        return worker

    def guarded_copy(connector: Any) -> Any:
        install(copy := with_connector(connector), registry)
        return copy

    app.perform_import_paths = perform_import_paths
    app._worker, app.with_connector = guarded_worker, guarded_copy


def _flush_counts_on_close(app: Any) -> None:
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


def _stamp_schedules(app: procrastinate.App, gate: Gate) -> None:
    """Give each periodic task's arguments the version of this code, so that jobctl sees it."""
    for periodic in app.periodic_registry.periodic_tasks.values():
        contract, options = gate.contract(periodic.task.name), periodic.configure_kwargs
        if contract and contract.version > 1:
            given = options.get("task_kwargs") or {}
            options["task_kwargs"] = {VERSION_KEY: contract.version, **given}


def _guard_defers(app: Any, gate: Gate) -> None:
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
