"""A registry's verdicts on a store's jobs."""

from collections.abc import Sequence

from jobctl.backends.store import Store
from jobctl.model import OK, CheckResult, Job, Verdict
from jobctl.registry.checker import Checker

NEEDS_A_REGISTRY = (
    "This needs your code's registry: --registry app.jobs:registry (a jobctl.Registry or a "
    "queue's app), a module of handlers, a manifest, or exec:COMMAND."
)


def rule(store: Store, checker: Checker, jobs: Sequence[Job]) -> list[CheckResult]:
    """The judge's rulings, and the store's where the judge has found nothing wrong."""
    check_results = _by_judge(store, checker, jobs)
    if objections := store.objections(jobs):
        for at, job in enumerate(jobs):
            if job.id in objections and check_results[at].verdict in (
                Verdict.OK,
                Verdict.UNCHECKED,
            ):
                check_results[at] = objections[job.id]
    return check_results


def _by_judge(store: Store, checker: Checker, jobs: Sequence[Job]) -> list[CheckResult]:
    """The system's own jobs need no handler of the user's."""
    internal = store.traits.internal_names
    if not internal:
        return checker.rule(jobs)
    asked = [not (job.wire_name or "").startswith(internal) for job in jobs]
    check_results = iter(checker.rule([job for job, ask in zip(jobs, asked, strict=True) if ask]))
    return [next(check_results) if ask else OK for ask in asked]
