"""Reads a store through the filters, so that they mean the same on every system."""

from collections.abc import Iterator
from datetime import datetime

from jobctl.backends.counting import latest, tally
from jobctl.backends.store import BlindSpot, Store
from jobctl.batches import job_batches
from jobctl.errors import JobctlError
from jobctl.model import Count, Dropped, Entry, Job, Schedule, Selection, State
from jobctl.operations.causes import explain
from jobctl.registry.judge import Judge


def select_jobs(store: Store, selection: Selection) -> Iterator[Job]:
    """The selected jobs, with their details and causes."""
    for job in _admitted(store, selection, details=True):
        if (not selection.ids or job.id in selection.ids) and _in_period(job, selection):
            explain(job)
            if job.state is State.RUNNING and not store.traits.sees_stalls:
                job.stalled = None
            if job.attempts and job.attempts.bit_length() > 63:
                job.attempts = None  # damaged, and more than JSON output can hold
            if not selection.causes or job.cause in selection.causes:
                yield job


def _admitted(store: Store, selection: Selection, *, details: bool) -> Iterator[Job]:
    states, queues = selection.states, selection.queues
    jobs = (job for job in store.jobs(selection, details=details) if job.state in states)
    if selection.names or selection.versions:
        jobs = (job for job in jobs if selection.admits_payload(job.wire_name, job.version))
    return (job for job in jobs if job.queue in queues) if queues else jobs


def select_counts(store: Store, selection: Selection, *, timed: bool = False) -> list[Count]:
    if _needs_details(selection):
        counts = tally(select_jobs(store, selection))
    else:
        counts = store.counts(selection, timed=timed)
    return sorted(
        (each for each in counts if selection.admits(each.wire_name, each.version, each.state)),
        key=lambda each: (each.wire_name or "", each.version or 0, list(State).index(each.state)),
    )


def select_entries(store: Store, selection: Selection) -> Iterator[list[Entry]]:
    """What verdicts need of the selected jobs, a batch at a time."""
    if _needs_details(selection):
        jobs = select_jobs(store, selection)
    else:
        jobs = _admitted(store, selection, details=False)
    return (list(map(Job.entry, batch)) for batch in job_batches(jobs))


def select_dropped(store: Store, selection: Selection, since: datetime) -> list[Dropped] | None:
    """None where the queue may have thrown jobs away, and nothing shows them."""
    found = store.dropped(since)
    if store.home and store.home.dropped:
        found = [*(found or ()), *store.home.dropped(since)]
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
    store: Store, judge: Judge | None, selection: Selection, unread: list[str] | None = None
) -> list[Schedule]:
    """The store's schedules, the application's database's and the code's.

    The code settles those that the store only hints at. A database that cannot be read is an
    error, unless the caller takes the reason in `unread`.
    """
    schedules = store.schedules()
    try:
        schedules += store.home.schedules() if store.home and store.home.schedules else []
    except JobctlError as error:
        if unread is None:
            raise
        unread.append(str(error))
    if judge and (defined := judge.schedules()) is not None:
        schedules = [each for each in schedules if not each.inferred]
        # A stored copy that differs goes on firing until its scheduler restarts, so both count.
        schedules += [each for each in defined if not any(map(each.is_copied_by, schedules))]
    return [
        each
        for each in schedules
        if selection.admits_payload(each.wire_name, None if each.inferred else each.version)
        and (not selection.queues or each.queue is None or each.queue in selection.queues)
    ]


def blind_spots(store: Store) -> list[BlindSpot]:
    return [*store.blind_spots(), *store.unseen_at_home]


def hidden(store: Store, *kinds: str) -> list[BlindSpot]:
    return [spot for spot in blind_spots(store) if spot.hides in kinds]


def _needs_details(selection: Selection) -> bool:
    return bool(selection.ids or selection.causes or selection.since or selection.until)


def _in_period(job: Job, selection: Selection) -> bool:
    if not (selection.since or selection.until):
        return True
    at = job.failed_at or job.enqueued_at
    return at is not None and (selection.since or at) <= at <= (selection.until or at)
