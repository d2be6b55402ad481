"""Reads a store through the filters, so that they mean the same on every system."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from jobctl.contracts.judge import Judge
from jobctl.operations.causes import explain
from jobctl.operations.lookalikes import lookalikes
from jobctl.records import OK, Count, Entry, Job, Ruling, Schedule, Selection, State, Verdict
from jobctl.spill import batched
from jobctl.stores.base import BATCH, BlindSpot, Store
from jobctl.stores.counting import tally

# Told how many more jobs have been dealt with.
Progress: TypeAlias = Callable[[int], None]


def unwatched(_: int) -> None:
    pass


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


def select_schedules(store: Store, judge: Judge | None, selection: Selection) -> list[Schedule]:
    """The store's schedules and the code's. The code settles those that the store only hints at."""
    schedules = store.schedules()
    if judge and (defined := judge.schedules()) is not None:
        schedules = [each for each in schedules if not each.inferred]
        stored = {(each.id, each.wire_name) for each in schedules}
        schedules += [each for each in defined if (each.id, each.wire_name) not in stored]
    return [
        each
        for each in schedules
        if selection.admits_payload(each.wire_name, None if each.inferred else each.version)
        and (not selection.queues or each.queue is None or each.queue in selection.queues)
    ]


def meant_instead(store: Store, judge: Judge | None, name: str) -> list[str]:
    """The look-alikes of a name that has left no trace in the store."""
    everything = Selection(states=frozenset(State))
    traces = (store.counts(everything), select_schedules(store, judge, everything), store.traffic())
    known = {each.wire_name for trace in traces for each in trace}
    return [
        other
        for other in lookalikes(name, () if name in known else known)
        # A registered alias is meant to resemble its main name.
        if not (judge and name in judge.names_of(other))
    ]


def mistyped(store: Store, judge: Judge | None, selection: Selection) -> Iterator[str]:
    """Doubts about the names asked for. A gate must not pass because they matched nothing."""
    seen = store.counts(Selection(names=selection.names)) if selection.names else []
    for name in sorted(selection.names - {each.wire_name for each in seen}):
        bare_name = (name, name, 1, State.READY, None)
        routes = judge and rule(store, judge, [bare_name])[0].verdict is Verdict.OK
        if not routes and (others := meant_instead(store, judge, name)):
            yield f"The store has no trace of {name}. Did you mean {' or '.join(others)}?"


def rule(store: Store, judge: Judge, entries: Sequence[Entry]) -> list[Ruling]:
    """The judge's rulings, except that the system's own jobs need no handler of the user's."""
    internal = store.traits.internal_names
    if not internal:
        return judge.rule(entries)
    asked = [not (entry[1] or "").startswith(internal) for entry in entries]
    rulings = iter(judge.rule([entry for entry, ask in zip(entries, asked, strict=True) if ask]))
    return [next(rulings) if ask else OK for ask in asked]


def hidden(store: Store, *kinds: str) -> list[BlindSpot]:
    return [spot for spot in store.blind_spots() if spot.hides in kinds]


def _needs_whole_jobs(selection: Selection) -> bool:
    return bool(selection.ids or selection.causes or selection.since or selection.until)


def _in_period(job: Job, selection: Selection) -> bool:
    at = job.failed_at or job.enqueued_at
    return at is not None and (selection.since or at) <= at <= (selection.until or at)
