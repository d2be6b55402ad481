"""Finds what a discard must take together: some jobs, and the deferred jobs that wait for them.

Each job comes after all that wait for it. RQ's state is sound after any step in that order, both in
a discard and in a restore, and a selected job is the last to go.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from jobctl.backends.redis import RedisServer, paging, text
from jobctl.model import Bundle, Job, Selection, Skip, SkipReason
from jobctl.systems.rq.keys import Keys, location_of
from jobctl.systems.rq.reader import Scan

_IN_A_CYCLE = Skip(
    SkipReason.PROTECTED,
    "jobs wait for each other in a circle",
    "Delete one with RQ's job.delete().",
)


def find(server: RedisServer, keys: Keys, selected: Sequence[Job]) -> Iterator[Bundle]:
    """Yield a bundle for each group of these jobs that has dependents in common."""
    jobs, dependents = _with_dependents(server, keys, selected)
    for ids in _connected(dependents):
        try:
            order = list(TopologicalSorter({i: dependents.get(i, ()) for i in ids}).static_order())
        except CycleError:
            yield Bundle([jobs[each] for each in ids], _IN_A_CYCLE)
        else:
            yield Bundle([replace(jobs[each], bundle=order[-1]) for each in order])


def _with_dependents(
    server: RedisServer, keys: Keys, selected: Sequence[Job]
) -> tuple[dict[str, Job], dict[str, list[str]]]:
    """Return these jobs and all that wait for them, and the ids that wait for each, both by id."""
    jobs, dependents = {job.id: job for job in selected}, defaultdict(list)
    level = list(jobs)
    while level:
        owners = {keys.relatives(each.encode())[0]: each for each in level}
        links = [
            (owners[key], text(member))
            for pages in paging.sets(server, owners.keys() - paging.absent(server, list(owners)))
            for key, page in pages.items()
            for member in page
        ]
        unread = sorted({child for _, child in links} - jobs.keys())
        scan = Scan(server, keys, Selection(), details=True)
        # RQ leaves in the set the id of a job that was deleted, cancelled or let go ahead.
        found = filter(_is_deferred, scan.read(keys.job + each.encode() for each in unread))
        below = {job.id: job for job in found}
        jobs |= below
        for parent, child in links:
            if child in jobs and _is_deferred(jobs[child]):
                dependents[parent].append(child)
        level = list(below)
    return jobs, dict(dependents)


def _is_deferred(job: Job) -> bool:
    return not job.host_state and bool(job.native) and location_of(job).status == b"deferred"


def _connected(dependents: dict[str, list[str]]) -> Iterator[list[str]]:
    """Yield the ids of each group of jobs that are linked, in either direction."""
    neighbours: dict[str, list[str]] = defaultdict(list)
    for parent, children in dependents.items():
        neighbours[parent] += children
        for child in children:
            neighbours[child].append(parent)
    seen: set[str] = set()
    for start in neighbours:
        group, waiting = [], [start]
        while waiting:
            if (each := waiting.pop()) not in seen:
                seen.add(each)
                group.append(each)
                waiting += neighbours[each]
        if group:
            yield group
