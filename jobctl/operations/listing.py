"""Answers `list` and `show`: finds jobs, and groups the parked ones by cause."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from jobctl.backends.store import Store
from jobctl.common.batches import BATCH, batched, job_batches
from jobctl.common.disk_collections import Spool
from jobctl.errors import UsageError
from jobctl.model import CheckResult, Job, Selection, State, Verdict
from jobctl.operations import suggested_repairs
from jobctl.operations.filters import UnreadablePayloads, select_jobs
from jobctl.operations.json_documents import job_document
from jobctl.operations.progress import Progress, unwatched
from jobctl.operations.verdicts import check_jobs
from jobctl.registry.checker import Checker

MOST_GROUPS = 1000
_SHORTEST_PREFIX = 4


@dataclass
class CauseGroup:
    """The parked jobs that share a cause and a state."""

    cause: str | None
    wire_name: str | None
    state: State
    reason: str | None
    error: str | None
    count: int = 0
    verdicts: dict[Verdict, int] = field(default_factory=dict)


class Causes:
    """Parked jobs, counted by cause."""

    def __init__(self) -> None:
        self.total = 0
        self._groups: dict[tuple[str | None, State], CauseGroup] = {}

    def add(self, job: Job, check_result: CheckResult | None = None) -> None:
        self.total += 1
        if job.cause is None:
            return
        group = self._groups.get((job.cause, job.state))
        if group is None:
            group = CauseGroup(job.cause, job.wire_name, job.state, job.reason, job.masked_error)
            if len(self._groups) >= MOST_GROUPS:
                group = CauseGroup(None, None, job.state, None, "other causes")
            group = self._groups.setdefault((group.cause, job.state), group)
        group.count += 1
        if check_result:
            group.verdicts[check_result.verdict] = group.verdicts.get(check_result.verdict, 0) + 1

    @property
    def groups(self) -> list[CauseGroup]:
        return sorted(self._groups.values(), key=lambda group: (-group.count, group.cause or ""))


@dataclass
class Listing:
    """The result of `list`. `unexplained` has the failed jobs that are shown apart."""

    listed: Causes
    unexplained: Causes
    jobs: Iterable[dict[str, Any]]
    verdicts: Counter[Verdict]
    repair: suggested_repairs.Words | None = None
    unreadable: UnreadablePayloads = field(default_factory=UnreadablePayloads)


def list_jobs(
    store: Store,
    checker: Checker | None,
    selection: Selection,
    *,
    limit: int | None,
    with_unexplained: bool = False,
    progress: Progress = unwatched,
) -> Listing:
    """List the selected jobs in one scan. A `limit` keeps the newest, but totals cover all."""
    listing = Listing(Causes(), Causes(), [], Counter())
    apart = {State.FAILED} - selection.states if with_unexplained else set()
    tried: set[tuple[str | None, Verdict]] = set()
    for_stalled = cache(partial(suggested_repairs.for_stalled_among, store, checker, selection))

    def listed() -> Iterator[tuple[Job, CheckResult | None]]:
        widened = replace(selection, states=selection.states | apart)
        for batch in job_batches(select_jobs(store, widened, listing.unreadable.add)):
            for job, check_result in zip(batch, _check_results(store, checker, batch), strict=True):
                if job.stalled:
                    listing.repair = for_stalled()
                elif (
                    checker
                    and check_result
                    and job.state is not State.FINISHED
                    and not listing.repair
                    and (job.wire_name, check_result.verdict) not in tried
                ):
                    tried.add((job.wire_name, check_result.verdict))
                    listing.repair = suggested_repairs.for_verdict(
                        store, checker, job, check_result.verdict
                    )
                job.body = job.native = None  # either may be as large as the job
                if job.state in apart:
                    listing.unexplained.add(job, check_result)
                    continue
                listing.listed.add(job, check_result)
                if check_result:
                    listing.verdicts[check_result.verdict] += 1
                yield job, check_result
            progress(len(batch))

    if limit is None:
        spool: Spool[list[dict[str, Any]]] = Spool()
        for documents in batched((job_document(*each) for each in listed()), BATCH):
            spool.append(documents)
        listing.jobs = (document for documents in spool for document in documents)
    else:
        newest = heapq.nlargest(max(limit, 1), listed(), key=lambda each: _age_rank(each[0]))
        listing.jobs = [job_document(*each) for each in newest[:limit]]
    return listing


def find_job(
    store: Store, checker: Checker | None, job_id: str
) -> tuple[Job, CheckResult | None] | None:
    """Return a job and its verdict, found by its id or by a prefix that no other id has.

    A finished job is not found by a prefix, since there may be millions.
    """
    jobs = _first_with_id(store, job_id) or _with_id_in_a_queue(store, job_id)
    if not jobs and len(job_id) >= _SHORTEST_PREFIX:
        # The start of a serial number is another job's whole id.
        others = (job for job in select_jobs(store, Selection()) if not job.id.isdecimal())
        alike = (job for job in others if job.id.startswith(job_id) and not job.host_state)
        jobs = list(islice(alike, 2))
    if len(jobs) > 1:
        raise UsageError(
            f"Both {jobs[0].id} and {jobs[1].id} start with {job_id}. Give more of it."
        )
    return (jobs[0], next(iter(_check_results(store, checker, jobs)))) if jobs else None


def _first_with_id(store: Store, job_id: str) -> list[Job]:
    """Return the job that has this id, as a list of one, or an empty list."""
    wanted = Selection(ids=frozenset({job_id}))
    finished = replace(wanted, states=frozenset({State.FINISHED}))
    return list(islice(chain(select_jobs(store, wanted), select_jobs(store, finished)), 1))


def _with_id_in_a_queue(store: Store, own_id: str) -> list[Job]:
    """Return the job whose id is `QUEUE:own_id`, as where each queue numbers its own jobs."""
    ids = frozenset(f"{queue.name}:{own_id}" for queue in store.queues())
    jobs = list(select_jobs(store, Selection(ids=ids, states=frozenset(State)))) if ids else []
    if len(jobs) > 1:
        found = ", ".join(sorted(job.id for job in jobs))
        raise UsageError(f"Several queues have a job {own_id}. Give one of: {found}")
    return jobs


def _check_results(
    store: Store, checker: Checker | None, jobs: list[Job]
) -> Iterable[CheckResult | None]:
    return check_jobs(store, checker, jobs) if checker else [None] * len(jobs)


def _age_rank(job: Job) -> float:
    """Return a sort key that is higher for a newer job."""
    at = job.failed_at or job.enqueued_at
    return at.timestamp() if at else 0.0
