"""Gets a registry's verdicts on a store's jobs."""

from collections.abc import Sequence

from jobctl.backends.store import Store
from jobctl.model import OK, CheckResult, Job, Verdict
from jobctl.registry.checker import Checker

NEEDS_A_REGISTRY = (
    "This needs your code's registry: --registry app.jobs:registry (a jobctl.Registry or a "
    "queue's app), a module of handlers, a folder of JSON Schema files, a manifest, "
    "or exec:COMMAND."
)


def check_jobs(store: Store, checker: Checker, jobs: Sequence[Job]) -> list[CheckResult]:
    """Return each job's verdict: the checker's, or the store's if the checker finds no fault."""
    check_results = _checker_results(store, checker, jobs)
    if objections := store.objections(jobs):
        for at, job in enumerate(jobs):
            if job.id in objections and check_results[at].verdict in (
                Verdict.OK,
                Verdict.UNCHECKED,
            ):
                check_results[at] = objections[job.id]
    return check_results


def _checker_results(store: Store, checker: Checker, jobs: Sequence[Job]) -> list[CheckResult]:
    """Return the checker's verdicts. The queue system's own jobs are `ok` without a handler."""
    internal = store.traits.internal_names
    if not internal:
        return checker.check(jobs)
    asked = [not (job.wire_name or "").startswith(internal) for job in jobs]
    check_results = iter(checker.check([job for job, ask in zip(jobs, asked, strict=True) if ask]))
    return [next(check_results) if ask else OK for ask in asked]
