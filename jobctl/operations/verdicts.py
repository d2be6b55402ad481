"""A registry's verdicts on a store's jobs."""

from collections.abc import Sequence

from jobctl.backends.store import Store
from jobctl.model import OK, Job, Ruling, Verdict
from jobctl.registry.judge import Judge

NEEDS_A_REGISTRY = (
    "This needs your code's registry: --registry app.jobs:registry (a jobctl.Registry or a "
    "queue's app), a module of handlers, a manifest, or exec:COMMAND."
)


def rule(store: Store, judge: Judge, jobs: Sequence[Job]) -> list[Ruling]:
    """The judge's rulings, and the store's where the judge has found nothing wrong."""
    rulings = _by_judge(store, judge, jobs)
    if objections := store.objections(jobs):
        for at, job in enumerate(jobs):
            if job.id in objections and rulings[at].verdict in (Verdict.OK, Verdict.UNCHECKED):
                rulings[at] = objections[job.id]
    return rulings


def _by_judge(store: Store, judge: Judge, jobs: Sequence[Job]) -> list[Ruling]:
    """The system's own jobs need no handler of the user's."""
    internal = store.traits.internal_names
    if not internal:
        return judge.rule(jobs)
    asked = [not (job.wire_name or "").startswith(internal) for job in jobs]
    rulings = iter(judge.rule([job for job, ask in zip(jobs, asked, strict=True) if ask]))
    return [next(rulings) if ask else OK for ask in asked]
