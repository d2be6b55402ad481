"""Finds what a discard must take together: a whole flow, or a schedule and its next run.

Deleting a job leaves its parent waiting for it, and restoring it lets the parent go on. So a flow
is deleted from the bottom up and restored from the top down, and is sound after any step of either.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from jobctl.backends.redis import Command, list_removal, paging
from jobctl.model import Bundle, Job, Skip, SkipReason, State
from jobctl.systems.bullmq.job_format import (
    PARENT,
    SCHEDULER,
    BundlePlace,
    JobDetails,
    details_of,
    location_of,
)
from jobctl.systems.bullmq.keys import LISTS, Namespace
from jobctl.systems.bullmq.reader import Scan

_AWAITED, _FATAL = b":dependencies", b":unsuccessful"
_LARGEST_FLOW = 20_000  # jobs, which are in memory together
_OWN_WAY = "Call BullMQ's job.remove() on the job at the top of the flow."
_SPANS_PREFIXES = Skip(SkipReason.PROTECTED, "its flow reaches under another key prefix", _OWN_WAY)
_TOO_LARGE = Skip(SkipReason.PROTECTED, f"its flow has over {_LARGEST_FLOW:,} jobs", _OWN_WAY)


def find(space: Namespace, jobs: Sequence[Job]) -> Iterator[Bundle]:
    """Yield the bundles that have these jobs or schedules."""
    yield from _with_next_runs(space, [job for job in jobs if job.is_schedule])
    yield from _Flows(space).bundles([job for job in jobs if not job.is_schedule])


def _with_next_runs(space: Namespace, schedules: Sequence[Job]) -> Iterator[Bundle]:
    """Yield each schedule with the run that would add the next, unless that has ended."""
    run_keys = [details_of(each).links.latest_run for each in schedules]
    runs = _unfinished(space, filter(None, run_keys))
    for schedule, key in zip(schedules, run_keys, strict=True):
        jobs = [_placed(schedule, schedule.id, BundlePlace(1))]
        if key in runs and not runs[key].is_in_parked_job:
            jobs.append(_placed(runs[key], schedule.id, BundlePlace(0, needs=SCHEDULER)))
        yield Bundle(jobs)


class _Flows:
    """Reads the flows of one batch of jobs, a level of all of them at a time. Jobs go by key."""

    def __init__(self, space: Namespace) -> None:
        self._space = space
        self._parent: dict[bytes, bytes] = {}  # where that waits for the job, or has failed by it
        self._children: dict[bytes, list[bytes]] = defaultdict(list)
        self._awaited: dict[bytes, int] = {}
        self._obstacles: dict[bytes, Skip] = {}  # by the top of the flow

    def bundles(self, selected: Sequence[Job]) -> Iterator[Bundle]:
        """Yield the flow of each of these jobs that is in one."""
        self._climb({location_of(job).key: details_of(job).links.parent for job in selected})
        first_selected: dict[bytes, bytes] = {}  # by the top of its flow
        for key in (location_of(job).key for job in selected):
            first_selected.setdefault(self._path_up(key)[-1], key)
        members = self._descend(list(first_selected))
        is_blocked = {location_of(job).key for job in selected if job.state is State.BLOCKED}
        flows = {
            top: keys
            for top, keys in members.items()
            if len(keys) > 1 or top in self._obstacles or top in is_blocked
        }
        jobs = _unfinished(self._space, (key for keys in flows.values() for key in keys))
        positions = self._positions(jobs.values())
        for top, keys in flows.items():
            if top in self._obstacles:
                own = [j for j in selected if self._path_up(location_of(j).key)[-1] == top]
                yield Bundle(own, self._obstacles[top])
            else:
                found = {key: jobs[key] for key in keys if key in jobs}
                yield Bundle(self._in_order(top, found, first_selected[top], positions))

    def _climb(self, named_parents: Mapping[bytes, bytes | None]) -> None:
        """Note the parent of each of these jobs, and of all above them."""
        server, foreign = self._space.server, []
        level = {key: parent for key, parent in named_parents.items() if parent}
        while level:
            reads: list[Command] = []
            for key, parent in level.items():
                reads += [("SISMEMBER", parent + _AWAITED, key), ("ZSCORE", parent + _FATAL, key)]
                reads.append(("HGET", parent, "parentKey"))
            replies, above = iter(server.pipeline(reads)), {}
            for key, parent in level.items():
                is_awaited, is_fatal, grandparent = next(replies), next(replies), next(replies)
                if not (is_awaited or is_fatal):
                    continue
                if not self._space.split(parent):
                    foreign.append(key)
                    continue
                self._parent[key] = parent
                if grandparent:
                    above[parent] = grandparent
            level = {key: parent for key, parent in above.items() if key not in self._parent}
        self._obstacles |= dict.fromkeys(foreign, _SPANS_PREFIXES)

    def _path_up(self, key: bytes) -> list[bytes]:
        """Return the job and those above it, up to the top of its flow."""
        path = {key: None}
        while (parent := self._parent.get(key)) and parent not in path:
            path[key := parent] = None
        return list(path)

    def _descend(self, tops: Sequence[bytes]) -> dict[bytes, list[bytes]]:
        """Return the keys of each flow by its top, each after its parent's."""
        members, top_of = {top: [top] for top in tops}, {top: top for top in tops}
        level = list(tops)
        while level := [key for key in level if top_of[key] not in self._obstacles]:
            below = []
            for parent, child in self._links_down(level):
                top = top_of[parent]
                if not self._space.split(child):
                    self._obstacles[top] = _SPANS_PREFIXES
                elif len(members[top]) == _LARGEST_FLOW:
                    self._obstacles[top] = _TOO_LARGE
                elif child not in top_of:
                    top_of[child] = top
                    members[top].append(child)
                    self._children[parent].append(child)
                    below.append(child)
            level = below
        return members

    def _links_down(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Yield (parent, child) for each child that these jobs wait for, or have failed by."""
        server = self._space.server
        # Counted first, so that a child which is added during the read changes the count.
        sizes = server.each("SCARD", [key + _AWAITED for key in keys])
        self._awaited |= {key: size for key, size in zip(keys, sizes, strict=True) if size}
        for pages in paging.sets(server, [key + _AWAITED for key in keys if key in self._awaited]):
            for key, page in pages.items():
                yield from ((key.removesuffix(_AWAITED), child) for child in page)
        for scored in paging.sorted_sets(server, [key + _FATAL for key in keys]):
            for key, scores in scored.items():
                yield from ((key.removesuffix(_FATAL), child) for child in scores)

    def _positions(self, jobs: Iterable[Job]) -> dict[bytes, int]:
        """Return, by key, where each of these jobs that is in a list stands in it."""
        listed = (each for each in map(location_of, jobs) if each.state_key in LISTS)
        keys = {(each.base + each.state_key, each.member): each.key for each in listed}
        found = list_removal.locate(self._space.server, keys)
        return {keys[entry]: position for entry, position in found.items()}

    def _in_order(
        self, top: bytes, jobs: Mapping[bytes, Job], selected: bytes, positions: Mapping[bytes, int]
    ) -> list[Job]:
        """Return a flow's jobs in the order of a restore, each with its turn in the discard."""
        # One selected job goes in the last step, so that the same command finds what is left.
        last = self._path_up(selected)
        others = [key for key in reversed(list(jobs)) if key not in last]
        turns = {key: turn for turn, key in enumerate([*others, *last])}
        parents = [key for key in jobs if key in self._children]
        # Restored in this order, the waiting ones line up as they were.
        leaves = sorted(jobs.keys() - parents, key=lambda key: (positions.get(key, 0), key))
        needs = {child: PARENT for key in parents for child in self._children[key]}
        name = self._space.job_id(top)
        return [
            _placed(
                jobs[key], name, BundlePlace(turns[key], self._awaited.get(key, 0), needs.get(key))
            )
            for key in (*parents, *leaves)
        ]


def _unfinished(space: Namespace, keys: Iterable[bytes]) -> dict[bytes, Job]:
    """Return the unfinished jobs that have these keys, by key."""
    jobs = Scan(space, details=True).jobs_at(keys)
    return {location_of(job).key: job for job in jobs if job.state is not State.FINISHED}


def _placed(job: Job, bundle: str, place: BundlePlace) -> Job:
    """Return the job as a member of a bundle."""
    location, links = details_of(job)
    return replace(job, bundle=bundle, native=JobDetails(location, links._replace(in_bundle=place)))
