"""Who is there, and which queues nobody reads."""

from collections.abc import Iterable
from typing import NamedTuple

from jobctl.backends.evidence import Fleet
from jobctl.model import EVERY_QUEUE, Count, State


class Service(NamedTuple):
    """Of some queues, those that are not known to have a reader."""

    unserved: list[str]
    in_doubt: list[str]

    @property
    def shown(self) -> list[str] | None:
        """For JSON, where an empty list would say that every queue is served."""
        return self.unserved or (None if self.in_doubt else [])


def service(fleet: Fleet, queues: Iterable[str | None]) -> Service:
    read = {queue for worker in fleet.live for queue in worker.queues or ()}
    rest = [] if EVERY_QUEUE in read else sorted({q for q in queues if q is not None} - read)
    is_certain = not fleet.gap and all(worker.queues is not None for worker in fleet.live)
    return Service(rest, []) if is_certain else Service([], rest)


def due_queues(counts: Iterable[Count]) -> set[str | None]:
    return {each.queue for each in counts if each.state is State.READY and each.count}


def nobody_reads(queues: list[str]) -> str:
    names = ", ".join(f"'{queue}'" for queue in queues[:5])
    more = f" and {len(queues) - 5:,} more" if len(queues) > 5 else ""
    return f"No live worker reads the queue{'s' * (len(queues) > 1)} {names}{more}."
