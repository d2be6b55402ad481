"""Finds the queues whose jobs nobody takes: the paused ones, and those with no live worker."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jobctl.backends.liveness import Fleet
from jobctl.backends.store import Finding, Store, Traits
from jobctl.common.program import program
from jobctl.model import EVERY_QUEUE, Count, State, WorkerState

_MOST_NAMED = 5


class QueueCoverage(NamedTuple):
    """The queues whose jobs are not known to be taken."""

    unserved: list[str]  # these certainly have no live worker
    in_doubt: list[str]  # a worker that jobctl cannot see may read these
    paused: Sequence[str] = ()  # these are in neither list

    @property
    def shown(self) -> list[str] | None:
        """The unserved and paused queues for JSON. None where [] might wrongly say "all served"."""
        return sorted([*self.unserved, *self.paused]) or (None if self.in_doubt else [])


def queue_coverage(
    fleet: Fleet, queues: Iterable[str | None], paused: Collection[str] = ()
) -> QueueCoverage:
    """Return those of the queues that are `paused`, or that no live worker is seen to read."""
    asked = {queue for queue in queues if queue is not None}
    held = sorted(asked.intersection(paused))
    live = [worker for worker in fleet.live if worker.state is WorkerState.LIVE]
    read = {queue for worker in live for queue in worker.queues or ()}
    rest = [] if EVERY_QUEUE in read else sorted(asked.difference(read, held))
    if fleet.gap:
        return QueueCoverage([], rest, held)
    # A worker may have unknown queues, or known queues and an unknown state.
    in_doubt = [q for q in rest if any(worker.reads(q) is not False for worker in fleet.live)]
    return QueueCoverage([queue for queue in rest if queue not in in_doubt], in_doubt, held)


def due_queues(counts: Iterable[Count]) -> set[str | None]:
    """Return the queues that have ready jobs."""
    return {each.queue for each in counts if each.state is State.READY and each.count}


def paused_queues(store: Store, among: Collection[str | None] = ()) -> list[str]:
    """Return the names of the paused queues: all of them, or those `among` some."""
    paused = (each.name for each in store.queues() if each.is_paused)
    return sorted(name for name in paused if not among or name in among)


def nobody_reads(queues: Sequence[str]) -> str:
    """Return a sentence that names the queues with no live worker."""
    return f"No live worker reads the {_named(queues)}."


def describe_paused(queues: Sequence[str]) -> str:
    """Return a sentence that names the paused queues."""
    return f"The {_named(queues)} {'are' if len(queues) > 1 else 'is'} paused."


def how_to_resume(traits: Traits, queue: str) -> str:
    """Return a sentence with the command that resumes a queue."""
    if traits.can_pause:
        words = ("--", queue) if queue.startswith("-") else (queue,)
        return f"Run `{program()} resume {shlex.join(words)}`."
    return f"To pause or resume, {traits.how_to_pause}."


def pause_advice(traits: Traits, queues: Sequence[str]) -> str:
    """Return sentences that name the paused queues, and say how to resume the first."""
    return f"{describe_paused(queues)} {how_to_resume(traits, queues[0])}"


def waiting_notes(store: Store, fleet: Fleet, queues: Iterable[str | None]) -> list[str]:
    """Return a plan's notes on why jobs that it puts in these queues will not run yet."""
    coverage, notes = queue_coverage(fleet, queues, paused_queues(store)), []
    if paused := coverage.paused:
        step = how_to_resume(store.traits, paused[0])
        notes.append(f"{describe_paused(paused)} These jobs will wait until it is resumed. {step}")
    if coverage.unserved:
        notes.append(f"{nobody_reads(coverage.unserved)} Its jobs will wait until one does.")
    return notes


def pause_findings(store: Store) -> list[Finding]:
    """Return `doctor`'s note on each paused queue."""
    return [
        Finding("queues", "note", describe_paused([queue]), how_to_resume(store.traits, queue))
        for queue in paused_queues(store)
    ]


def _named(queues: Sequence[str]) -> str:
    noun = "queues" if len(queues) > 1 else "queue"
    names = ", ".join(f"'{queue}'" for queue in queues[:_MOST_NAMED])
    more = f" and {len(queues) - _MOST_NAMED:,} more" if len(queues) > _MOST_NAMED else ""
    return f"{noun} {names}{more}"
