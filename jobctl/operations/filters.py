"""Reads a store through the filters, so that they mean the same on every system."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from jobctl.backends.counting import latest, over_queues, tally
from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.gaps import Answer, Gap
from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.common.formatting import pluralize
from jobctl.common.name_patterns import is_pattern, matching
from jobctl.common.program import program
from jobctl.errors import JobctlError
from jobctl.model import (
    UNFINISHED,
    Count,
    Dropped,
    Job,
    Schedule,
    Selection,
    SkipReason,
    State,
)
from jobctl.operations.causes import explain
from jobctl.operations.where_filter import passes_where
from jobctl.registry.checker import Checker

# Called for each job that passes the other filters, and whose payload --where cannot read.
OnUnreadable = Callable[[Job], None]


class UnreadablePayloads:
    """Counts the jobs that --where could not judge. Pass its `add` as `on_unreadable`."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, job: Job) -> None:
        self.count += 1

    @property
    def doubts(self) -> list[str]:
        """A sentence on those jobs, or an empty list if there are none."""
        if not self.count:
            return []
        return [
            f"--where could not read the payload of {pluralize(self.count)}, which may match. "
            "Leave it out to see them, and choose them with --id."
        ]

    @property
    def exit_code(self) -> int:
        return 3 if self.count else 0


def with_patterns(
    store: Store,
    checker: Checker | None,
    selection: Selection,
    dropped_within: timedelta | None = None,
) -> Selection:
    """Replace each pattern by the names that it matches, unless a job has exactly that name."""
    if not any(map(is_pattern, selection.names)):
        return selection
    everything = Selection()
    dropped = dropped_within and select_dropped(store, everything, store.now() - dropped_within)
    schedules = select_schedules(store, checker, everything, unread=[])
    counts = store.counts(Selection(states=UNFINISHED | selection.states))
    traces = (counts, schedules, dropped or [])
    known = {each.wire_name for trace in traces for each in trace if each.wire_name}
    known.update(each.via for each in counts if each.via)
    # One that matches nothing stays, since no name at all would mean every job.
    found = (
        [n] if n in known or not is_pattern(n) else matching(n, known) or [n]
        for n in selection.names
    )
    return replace(selection, names=frozenset().union(*found))


def select_jobs(
    store: Store, selection: Selection, on_unreadable: OnUnreadable | None = None
) -> Iterator[Job]:
    """Yield the selected jobs, with their details and causes."""
    widened = selection
    if selection.with_stuck and store.traits.frees_stuck:
        widened = replace(selection, states=selection.states | UNFINISHED)
    but_for_payload = replace(selection, where=())
    for job in _admitted(store, widened, details=True):
        if not (job.state in selection.states or job.stuck):
            continue
        if job.state is State.RUNNING and not (job.stalled or store.traits.sees_stalls):
            job.stalled = None
        if not passes_filters(job, but_for_payload):
            continue
        passes = passes_where(job.body, selection.where) if selection.where else True
        if passes is False or not _has_cause(job, selection):
            continue
        if passes:
            if job.attempts and job.attempts.bit_length() > 63:
                job.attempts = None  # damaged, and more than JSON output can hold
            yield job
        elif on_unreadable and job.obstacle is not SkipReason.MISSING:
            on_unreadable(job)


def _has_cause(job: Job, selection: Selection) -> bool:
    """Fill in a job's cause, and return whether it passes --cause."""
    explain(job)
    return not selection.causes or job.cause in selection.causes


def _admitted(store: Store, selection: Selection, *, details: bool) -> Iterator[Job]:
    """Yield the store's jobs that have a selected state, name, version and queue."""
    states, queues = selection.states, selection.queues
    jobs = (job for job in store.jobs(selection, details=details) if job.state in states)
    if selection.names or selection.versions:
        admits = selection.admits_payload
        jobs = (job for job in jobs if admits(_selected_name(job, selection), job.version))
    return (job for job in jobs if job.queue in queues) if queues else jobs


def _selected_name(item: Job | Count, selection: Selection) -> str | None:
    """Return the name to filter by: a dispatcher's own if that is selected, or else the inner."""
    return item.via if item.via and item.via in selection.names else item.wire_name


def select_counts(
    store: Store,
    selection: Selection,
    on_unreadable: OnUnreadable | None = None,
    *,
    timed: bool = False,
    by_queue: bool = False,
) -> list[Count]:
    """Return sorted counts of the selected jobs. Jobs are read only if a filter needs that."""
    if _needs_details(selection):
        counts = tally(select_jobs(store, selection, on_unreadable))
    else:
        counts = store.counts(selection, timed=timed)
    counts = [
        each
        for each in counts
        if selection.admits(_selected_name(each, selection), each.version, each.state)
    ]
    return sorted(
        counts if by_queue else over_queues(counts),
        key=lambda each: (each.wire_name or "", each.version or 0, list(State).index(each.state)),
    )


def select_payloads(
    store: Store, selection: Selection, on_unreadable: OnUnreadable | None = None
) -> Iterator[list[Job]]:
    """Yield the selected jobs in batches, without the details that verdicts do not need."""
    if _needs_details(selection):
        jobs = select_jobs(store, selection, on_unreadable)
    else:
        jobs = _admitted(store, selection, details=False)
    return job_batches(jobs)


def select_dropped(store: Store, selection: Selection, since: datetime) -> list[Dropped] | None:
    """Count by name the jobs that the queue threw away. Return None if nothing records that."""
    found = store.dropped(since).dropped
    if store.app_store and store.app_store.dropped:
        found = [*(found or ()), *store.app_store.dropped(since)]
    if found is None:
        return None
    # One job may show in several places, so each name gets the highest of its counts.
    by_name: dict[str | None, Dropped] = {}
    for name, number, last_at in found:
        other = by_name.get(name, Dropped(name, 0, None))
        by_name[name] = Dropped(name, max(number, other.number), latest(last_at, other.last_at))
    names = selection.names
    return [each for name, each in by_name.items() if not names or name is None or name in names]


def select_schedules(
    store: Store, checker: Checker | None, selection: Selection, unread: list[str] | None = None
) -> list[Schedule]:
    """Return the selected schedules of the store, the application's database and the code.

    The code's schedules replace those that are only inferred from the store. If the database cannot
    be read, the reason is appended to `unread`, or raised if that is None.
    """
    schedules = store.schedules()
    try:
        schedules += (
            store.app_store.schedules() if store.app_store and store.app_store.schedules else []
        )
    except JobctlError as error:
        if unread is None:
            raise
        unread.append(str(error))
    if checker and (defined := checker.schedules()) is not None:
        schedules = [
            s for s in schedules if not (s.inferred and checker.has_schedules_of(s.wire_name))
        ]
        # A stored copy that differs goes on firing until its scheduler restarts, so both count.
        schedules += [each for each in defined if not any(map(each.is_copied_by, schedules))]
    return [
        each
        for each in dispatchers_of(store).schedules(schedules, selection.names)
        if selection.admits_payload(each.wire_name, None if each.inferred else each.version)
        and (not selection.queues or each.queue is None or each.queue in selection.queues)
    ]


def gaps_in(store: Store, answer: Answer) -> list[Gap]:
    """Return the store's gaps that affect this answer."""
    return [gap for gap in store.evidence().gaps if gap.affects(answer)]


def unrouted(store: Store, selection: Selection) -> list[Count]:
    """Return the counts of retrying jobs whose last attempt found no handler."""
    if not store.traits.retries_unrouted:
        return []
    counts = select_counts(store, replace(selection, states=frozenset({State.RETRYING})))
    return [each for each in counts if each.unrouted]


def sees_stalls(store: Store) -> bool:
    """Return whether the store shows every stalled job."""
    return store.traits.sees_stalls and not gaps_in(store, Answer.RUNNING_COUNT)


def unseen_stalls(store: Store, selection: Selection) -> list[str]:
    """Return a warning if --stalled may miss jobs in this store, or else an empty list."""
    if not selection.stalled or selection.ids or sees_stalls(store):
        return []
    return [
        f"This store does not show every stalled job. Look with: {program()} list --state running"
    ]


def _needs_details(selection: Selection) -> bool:
    return is_about_single_jobs(selection) or bool(selection.since or selection.until)


def is_about_single_jobs(selection: Selection) -> bool:
    """Return whether a filter is given that only a job can pass, and no count or schedule."""
    return any(
        (selection.ids, selection.causes, selection.error, selection.stalled, selection.where)
    )


def passes_error(error: str | None, selection: Selection) -> bool:
    """Return whether a stored error passes --error."""
    return not selection.error or _comparable(selection.error) in _comparable(error or "")


def _comparable(text: str) -> str:
    """Return `text` without letter case, and with one space for each run, as lists show it."""
    return re.sub(r"\s+", " ", text).casefold()


def _counts_as_stalled(job: Job, selection: Selection) -> bool:
    """Return whether a job passes --stalled.

    Where the store cannot tell, the user says so: with the job's id, or with a time that it has
    been running since.
    """
    if job.stalled is not None:
        return job.stalled
    if selection.ids:
        return True
    return bool(selection.until and job.started_at and job.started_at <= selection.until)


def passes_filters(job: Job, selection: Selection) -> bool:
    """Return whether a job passes --id, --error, --stalled, --where, --since and --until."""
    if selection.ids and job.id not in selection.ids:
        return False
    if selection.stalled and not _counts_as_stalled(job, selection):
        return False
    if not passes_error(job.error, selection):
        return False
    if selection.where and not passes_where(job.body, selection.where):
        return False
    if not (selection.since or selection.until):
        return True
    at = job.failed_at or job.enqueued_at
    return at is not None and (selection.since or at) <= at <= (selection.until or at)
