"""Reads a store through the filters, so that they mean the same on every system."""

from collections.abc import Iterator

from jobctl.backends.counting import tally
from jobctl.backends.store import BATCH, BlindSpot, Store
from jobctl.batches import batched
from jobctl.errors import JobctlError
from jobctl.model import Count, Entry, Job, Schedule, Selection, State
from jobctl.operations.causes import explain
from jobctl.registry.judge import Judge


def select_jobs(store: Store, selection: Selection) -> Iterator[Job]:
    """The selected jobs, with their causes."""
    for job in store.jobs(selection):
        if (
            selection.admits(job.wire_name, job.version, job.state)
            and (not selection.queues or job.queue in selection.queues)
            and (not selection.ids or job.id in selection.ids)
            and (not (selection.since or selection.until) or _in_period(job, selection))
        ):
            explain(job)
            if job.attempts and job.attempts.bit_length() > 63:
                job.attempts = None  # damaged, and more than JSON output can hold
            if not selection.causes or job.cause in selection.causes:
                yield job


def select_counts(store: Store, selection: Selection, *, timed: bool = False) -> list[Count]:
    if _needs_whole_jobs(selection):
        counts = tally(select_jobs(store, selection))
    else:
        counts = store.counts(selection, timed=timed)
    return sorted(
        (each for each in counts if selection.admits(each.wire_name, each.version, each.state)),
        key=lambda each: (each.wire_name or "", each.version or 0, list(State).index(each.state)),
    )


def select_entries(store: Store, selection: Selection) -> Iterator[list[Entry]]:
    if _needs_whole_jobs(selection) or selection.states != Selection().states:
        # An entry of a nested name carries its host's state, which the filter must not see.
        yield from batched((job.entry() for job in select_jobs(store, selection)), BATCH)
    elif selection.names or selection.versions:
        for batch in store.entries(selection):
            yield [entry for entry in batch if selection.admits(*entry[1:4])]
    else:
        finished = State.FINISHED
        for batch in store.entries(selection):
            yield [entry for entry in batch if entry[3] is not finished]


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


def _needs_whole_jobs(selection: Selection) -> bool:
    return bool(selection.ids or selection.causes or selection.since or selection.until)


def _in_period(job: Job, selection: Selection) -> bool:
    at = job.failed_at or job.enqueued_at
    return at is not None and (selection.since or at) <= at <= (selection.until or at)
