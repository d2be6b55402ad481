"""Adds bundles to a plan, each of them whole or not at all."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from jobctl.common.batches import BATCH, BATCH_BYTES
from jobctl.model import HELD_BACK, Bundle, Job, Skip, SkipReason
from jobctl.operations.causes import explain
from jobctl.operations.plan import Plan

_OVER_THE_LIMIT = Skip(
    SkipReason.HELD_BACK,
    "it goes only together with more jobs than --limit leaves room for",
    "Raise --limit, or leave it out.",
)


def take_bundles(
    plan: Plan,
    bundles: Iterable[Bundle],
    passing: Callable[[Sequence[Job]], list[Job]],
    limit: int | None,
) -> list[Bundle]:
    """Take each bundle whose jobs all pass and fit under `limit`, and return those bundles.

    `passing` returns the jobs that can be changed, and skips the others in the plan.
    """
    taken = []
    for batch in _batches(plan, bundles):
        jobs = [job for bundle in batch for job in bundle.jobs]
        for job in jobs:
            explain(job)
        passed = {job.id for job in passing(jobs)}
        fitting: list[Job] = []
        for bundle in batch:
            own = [job for job in bundle.jobs if job.id in passed]
            size = plan.size + len(fitting)
            if size == limit:
                break
            if len(own) < len(bundle.jobs):
                plan.skip_all(own, HELD_BACK)
            elif limit is not None and size + len(own) > limit:
                plan.skip_all(own, _OVER_THE_LIMIT)
            else:
                fitting += own
                taken.append(bundle)
        plan.take(fitting)
        if plan.size == limit:
            break
    return taken


def _batches(plan: Plan, bundles: Iterable[Bundle]) -> Iterator[list[Bundle]]:
    """Yield whole bundles, about a batch of jobs at a time. Skip those that have an obstacle."""
    batch, count, weight = [], 0, 0
    for bundle in bundles:
        if bundle.obstacle:
            plan.skip_all(bundle.jobs, bundle.obstacle)
            continue
        batch.append(bundle)
        count += len(bundle.jobs)
        weight += sum(job.size for job in bundle.jobs)
        if count >= BATCH or weight >= BATCH_BYTES:
            yield batch
            batch, count, weight = [], 0, 0
    if batch:
        yield batch
