"""The guard for Procrastinate: `install(app, registry)`, in workers and producers."""

from functools import cache, partial
from typing import Any

import procrastinate
from procrastinate.jobs import Job

from jobctl.errors import UsageError
from jobctl.formats.payload import VERSION_KEY
from jobctl.guards.gate import Gate, require_hooks
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.systems.procrastinate.guard.counting import counting_for
from jobctl.systems.procrastinate.guard.retention import spare_the_quarantined
from jobctl.systems.procrastinate.guard.worker import HOOKS, WorkerGuard, route
from jobctl.systems.procrastinate.releases import OLDEST_GUARDED, require_supported
from jobctl.systems.procrastinate.tasks import task_signature

__all__ = ["install"]


def install(app: procrastinate.App, registry: Registry | None = None) -> None:
    """Guard an app. Call it once, before the app is opened. It does not touch the database."""
    require_supported(OLDEST_GUARDED, "jobctl's guard")
    # Django's `app` is a proxy, and what is set on that does not reach the app.
    real = getattr(getattr(app, "run_worker", None), "__self__", None)
    if not isinstance(real, procrastinate.App):
        raise UsageError(
            "jobctl's guard takes a procrastinate.App. Under Django, install it in the function "
            "that PROCRASTINATE_ON_APP_READY names."
        )
    _install(real, registry)


def _install(app: Any, registry: Registry | None) -> None:
    from procrastinate.worker import Worker

    require_hooks("Procrastinate", app, "_worker")
    require_hooks("Procrastinate", Worker(app), *HOOKS)
    if hasattr(app, "jobctl_registry"):
        raise UsageError("jobctl's guard is already installed on this app. Install it once.")
    gate = Gate(registry)
    _guard_defers(app, gate)
    spare_the_quarantined(app.job_manager)
    new_worker, with_connector = app._worker, app.with_connector
    import_tasks, open_async, close = app.perform_import_paths, app.open_async, app.close

    def perform_import_paths() -> None:
        import_tasks()
        _stamp_schedules(app, gate)

    def guarded_worker(**options: Any) -> Any:
        WorkerGuard(worker := new_worker(**options), gate, registry)
        return worker

    def guarded_copy(connector: Any) -> Any:
        install(copy := with_connector(connector), registry)
        return copy

    def watch_and_open(*args: Any, **kwargs: Any) -> Any:
        counting_for(app.connector)
        return open_async(*args, **kwargs)

    def flush_and_close() -> None:
        counting_for(app.connector).flush()
        close()

    app.jobctl_registry, app.perform_import_paths = registry, perform_import_paths
    app._worker, app.with_connector = guarded_worker, guarded_copy
    app.open_async, app.close = watch_and_open, flush_and_close


def _stamp_schedules(app: procrastinate.App, gate: Gate) -> None:
    """They are written in this code, so jobctl must see that they are of its version."""
    for periodic in app.periodic_registry.periodic_tasks.values():
        contract, options = gate.contract(periodic.task.name), periodic.configure_kwargs
        if contract and contract.version > 1:
            given = options.get("task_kwargs") or {}
            options["task_kwargs"] = {VERSION_KEY: contract.version, **given}


def _guard_defers(app: Any, gate: Gate) -> None:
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
        counting_for(manager.connector).enqueued(deferred, any((*connection, *options.values())))
        return deferred

    async def batch_defer_jobs_async(jobs: list[Job], *connection: Any, **options: Any) -> Any:
        deferred = await defer_async([stamped(job) for job in jobs], *connection, **options)
        is_given = any((*connection, *options.values()))
        await counting_for(manager.connector).enqueued_async(deferred, is_given)
        return deferred

    async def defer_periodic_job(job: Job, *args: Any, **kwargs: Any) -> Any:
        # An error here would stop the worker. A bad payload is quarantined when it is delivered.
        job = stamped(job, validate=False)
        if job_id := await defer_periodic(job, *args, **kwargs):
            await counting_for(manager.connector).enqueued_async([job], False)
        return job_id

    manager.batch_defer_jobs = batch_defer_jobs
    manager.batch_defer_jobs_async = batch_defer_jobs_async
    manager.defer_periodic_job = defer_periodic_job
