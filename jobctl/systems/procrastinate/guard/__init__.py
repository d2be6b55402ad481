"""The guard for Procrastinate: `install(app, registry)`, in workers and producers."""

from typing import Any

import procrastinate

from jobctl.common.supported_releases import PROCRASTINATE
from jobctl.errors import UsageError
from jobctl.guards.admission import Gate
from jobctl.guards.startup_checks import Support, check_support
from jobctl.registry.registry import Registry
from jobctl.systems.procrastinate.guard.private_names import producer_names, worker_names
from jobctl.systems.procrastinate.guard.producer import (
    flush_counts_on_close,
    guard_defers,
    stamp_schedules,
)
from jobctl.systems.procrastinate.guard.retention import keep_quarantined_jobs
from jobctl.systems.procrastinate.guard.worker import WorkerGuard
from jobctl.systems.procrastinate.release_differences import installed_version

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
        guard_defers(app, gate)
        flush_counts_on_close(app)
    if support.has_private_names:
        _guard_workers(app, gate, registry, support)


def _refuse_workers(app: Any, support: Support) -> None:
    """Make the public way to start a worker raise, on a release whose insides may be different."""

    async def run_worker_async(*args: Any, **options: Any) -> None:
        support.require_for_worker()

    app.run_worker_async = run_worker_async


def _guard_workers(app: Any, gate: Gate, registry: Registry | None, support: Support) -> None:
    """Guard each worker of the app, and each copy of the app."""
    keep_quarantined_jobs(app.job_manager)
    new_worker, with_connector = app._worker, app.with_connector
    import_tasks = app.perform_import_paths

    def perform_import_paths() -> None:
        import_tasks()
        stamp_schedules(app, gate)

    def guarded_worker(**options: Any) -> Any:
        WorkerGuard(worker := new_worker(**options), gate, registry, support)
        return worker

    def guarded_copy(connector: Any) -> Any:
        copy = with_connector(connector)
        if not hasattr(copy, "jobctl_registry"):  # as it has under procrastinate_auto
            install(copy, registry)
        return copy

    app.perform_import_paths = perform_import_paths
    app._worker, app.with_connector = guarded_worker, guarded_copy
