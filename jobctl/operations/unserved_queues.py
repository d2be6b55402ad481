"""Finds the queues that no live worker reads."""

from collections.abc import Iterable
from typing import NamedTuple

from jobctl.backends.liveness import Fleet
from jobctl.model import EVERY_QUEUE, Count, State, WorkerState


class QueueCoverage(NamedTuple):
    """The queues that are not known to have a live worker."""

    unserved: list[str]  # these certainly have none
    in_doubt: list[str]  # a worker that jobctl cannot see may read these

    @property
    def shown(self) -> list[str] | None:
        """The unserved queues for JSON: None where [] would wrongly say that all are served."""
        return self.unserved or (None if self.in_doubt else [])


def queue_coverage(fleet: Fleet, queues: Iterable[str | None]) -> QueueCoverage:
    """Return those of the queues that no live worker is seen to read."""
    live = [worker for worker in fleet.live if worker.state is WorkerState.LIVE]
    read = {queue for worker in live for queue in worker.queues or ()}
    rest = [] if EVERY_QUEUE in read else sorted({q for q in queues if q is not None} - read)
    if fleet.gap:
        return QueueCoverage([], rest)
    # A worker may have unknown queues, or known queues and an unknown state.
    in_doubt = [q for q in rest if any(worker.reads(q) is not False for worker in fleet.live)]
    return QueueCoverage([queue for queue in rest if queue not in in_doubt], in_doubt)


def due_queues(counts: Iterable[Count]) -> set[str | None]:
    """Return the queues that have ready jobs."""
    return {each.queue for each in counts if each.state is State.READY and each.count}


def nobody_reads(queues: list[str]) -> str:
    """Return a sentence that names the unserved queues."""
    noun = "queues" if len(queues) > 1 else "queue"
    names = ", ".join(f"'{queue}'" for queue in queues[:5])
    more = f" and {len(queues) - 5:,} more" if len(queues) > 5 else ""
    return f"No live worker reads the {noun} {names}{more}."
