"""Plans the pause or the resume of a queue."""

from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches

from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.common.formatting import pluralize
from jobctl.common.program import program
from jobctl.errors import JobctlError, UsageError
from jobctl.model import EVERY_QUEUE, IN_FLIGHT, Selection, State
from jobctl.operations.filters import gaps_in
from jobctl.operations.queues import queues_of_workers
from jobctl.operations.unserved_queues import nobody_reads, queue_coverage


@dataclass(frozen=True)
class PausePlan:
    """What pausing or resuming one queue would do."""

    queue: str
    is_needed: bool  # False if the queue already is as it was asked to be
    counts: dict[State, int]  # its jobs in flight
    notes: list[str]


def plan_pause(
    store: Store, queue: str, *, is_paused: bool, dry_run: bool, force: bool = False
) -> PausePlan:
    """Return the plan, or raise JobctlError if it is refused. `force` takes an unknown queue."""
    traits = store.traits
    if not traits.can_pause:
        raise UsageError(
            f"This {traits.system} store holds no pause for each queue, so to pause or resume "
            f"one, {traits.how_to_pause}."
        )
    refusal = None if traits.can_only_pause else traits.refuses_writes
    if refusal and not dry_run:
        raise JobctlError(f"Nothing was changed. {refusal}")
    if gaps := gaps_in(store, Answer.PAUSED_LIST):
        raise JobctlError(str(gaps[0]))
    if not queue.strip():
        raise UsageError("The queue's name is empty. Is a shell variable unset?")
    if queue == EVERY_QUEUE:
        raise UsageError(f"Name one queue at a time. `{program()} queues` lists them.")
    pauses = {each.name: each.is_paused for each in store.queues()}
    counts: Counter[State] = Counter()
    for each in store.counts(Selection(queues=frozenset([queue]), states=IN_FLIGHT)):
        if each.state in IN_FLIGHT and each.count:
            counts[each.state] += each.count
    if not (queue in pauses or counts or force):
        _require_known(store, queue, set(pauses), is_paused=is_paused)
    is_needed = pauses.get(queue, False) != is_paused
    notes = []
    if is_needed:
        notes = _pause_notes(counts) if is_paused else _resume_notes(store, queue)
    if refusal:
        notes.append(refusal)
    return PausePlan(queue, is_needed, {s: counts[s] for s in State if counts[s]}, notes)


def _require_known(store: Store, queue: str, listed: set[str], *, is_paused: bool) -> None:
    """Raise UsageError unless a worker, a schedule or a job in any state names the queue."""
    known = listed | queues_of_workers(store.fleet())
    if queue in known:
        return
    traces = (store.counts(Selection(states=frozenset(State))), store.schedules())
    known.update(each.queue for trace in traces for each in trace if each.queue)
    if queue in known:
        return
    by_letters = {name.casefold(): name for name in sorted(known)}
    close = get_close_matches(queue.casefold(), by_letters, n=1)
    hint = f"Did you mean '{by_letters[close[0]]}'?" if close else f"See: {program()} queues."
    otherwise = " If the name is right, add --force." if is_paused else ""
    raise UsageError(f"The store has no trace of the queue '{queue}'. {hint}{otherwise}")


def _pause_notes(counts: Counter[State]) -> list[str]:
    notes = ["Workers will take no more jobs from it. Producers can still add jobs."]
    if running := counts[State.RUNNING]:
        notes.append(f"{pluralize(running, 'running job')} will not be stopped.")
    return notes


def _resume_notes(store: Store, queue: str) -> list[str]:
    if queue_coverage(store.fleet(), [queue]).unserved:
        return [f"{nobody_reads([queue])} Its jobs will wait until one does."]
    return ["Workers will take its jobs again."]
