"""The guard for Procrastinate: `install(app, registry)`, in workers and producers."""

from collections.abc import Sequence
from typing import Any

import procrastinate
from procrastinate.jobs import Job
from procrastinate.worker import Worker

from jobctl.errors import UsageError
from jobctl.formats.payload import VERSION_KEY
from jobctl.guards.gate import Gate, require_hooks, version_in
from jobctl.model import Call
from jobctl.registry.registry import Registry
from jobctl.systems.procrastinate.guard.counting import Counting
from jobctl.systems.procrastinate.guard.worker import (
    HOOKS,
    GuardedWorker,
    contract_name,
    signature_of_task,
)

__all__ = ["install"]


def install(app: procrastinate.App, registry: Registry | None = None) -> None:
    """Guard an app. Call it once, before the app is opened. It does not touch the database."""
    require_hooks("Procrastinate", app, "_worker")
    require_hooks("Procrastinate", Worker(app), *HOOKS, "_stop_event", "_job_ids_to_abort")
    if "_worker" in vars(app):
        raise UsageError("jobctl's guard is already installed on this app. Install it once.")
    gate, counting = Gate(registry), Counting(app)
    _guard_defers(app, gate, counting)
    patched: Any = app
    patched.jobctl_registry = registry
    connector: Any = app.connector
    close, close_async, with_connector = app.close, connector.close_async, app.with_connector
    import_tasks = patched.perform_import_paths

    def perform_import_paths() -> None:
        import_tasks()
        _stamp_schedules(app, gate)

    def worker(**options: Any) -> Worker:
        return GuardedWorker(gate, counting, app=app, **{**app.worker_defaults, **options})

    def flush_and_close() -> None:
        counting.flush()
        close()

    async def flush_and_close_async() -> None:
        await counting.flush_async()
        await close_async()

    def guarded_copy(connector: Any) -> procrastinate.App:
        install(copy := with_connector(connector), registry)
        return copy

    patched._worker, patched.with_connector = worker, guarded_copy
    patched.perform_import_paths = perform_import_paths
    patched.close, connector.close_async = flush_and_close, flush_and_close_async


def _stamp_schedules(app: procrastinate.App, gate: Gate) -> None:
    """They are written in this code, so jobctl must see that they are of its version."""
    for periodic in app.periodic_registry.periodic_tasks.values():
        contract, options = gate.contract(periodic.task.name), periodic.configure_kwargs
        if contract and contract.version > 1:
            given = options.get("task_kwargs") or {}
            options["task_kwargs"] = {VERSION_KEY: contract.version, **given}


def _guard_defers(app: procrastinate.App, gate: Gate, counting: Counting) -> None:
    manager: Any = app.job_manager
    defer, defer_async = manager.batch_defer_jobs, manager.batch_defer_jobs_async
    defer_periodic = manager.defer_periodic_job

    def stamped(job: Job, *, validate: bool = True) -> Job:
        task = app.tasks.get(job.task_name)
        name, call = contract_name(gate, job.task_name, task), Call((), job.task_kwargs)
        if not (contract := gate.contract(name)):
            return job
        version = job.task_kwargs.get(VERSION_KEY, contract.version)
        if validate:
            version = gate.stamp(name, call, signature_of_task(task) if task else None)
        # An unguarded handler refuses `_v`, so version 1 goes without.
        kwargs = {key: value for key, value in job.task_kwargs.items() if key != VERSION_KEY}
        return job.evolve(task_kwargs=kwargs if version == 1 else {**kwargs, VERSION_KEY: version})

    def must_flush(jobs: Sequence[Job]) -> bool:
        note = counting.counters.note_enqueue
        return sum(note(job.task_name, version_in(Call((), job.task_kwargs))) for job in jobs) > 0

    def batch_defer_jobs(jobs: list[Job], *args: Any, **kwargs: Any) -> Any:
        deferred = defer([stamped(job) for job in jobs], *args, **kwargs)
        if must_flush(deferred):
            counting.flush()
        return deferred

    async def batch_defer_jobs_async(jobs: list[Job], *args: Any, **kwargs: Any) -> Any:
        deferred = await defer_async([stamped(job) for job in jobs], *args, **kwargs)
        if must_flush(deferred):
            await counting.flush_async()
        return deferred

    async def defer_periodic_job(job: Job, *args: Any, **kwargs: Any) -> Any:
        # An error here would stop the worker. A bad payload is quarantined when it is delivered.
        job = stamped(job, validate=False)
        job_id = await defer_periodic(job, *args, **kwargs)
        if job_id and must_flush([job]):
            await counting.flush_async()
        return job_id

    manager.batch_defer_jobs = batch_defer_jobs
    manager.batch_defer_jobs_async = batch_defer_jobs_async
    manager.defer_periodic_job = defer_periodic_job
