"""What a store shows of its workers, and of the places that can hold a job or make one."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from jobctl.model import Count, Worker, WorkerState


class Gap(NamedTuple):
    """A place that was not seen into. Both texts are short sentences."""

    what: str
    # The one step that settles it. Until then a drain cannot be told. Without a step the place is
    # unknowable, which is said and blocks nothing.
    step: str | None = None
    # It is closed by a registry that gives the schedules which the code defines.
    is_in_code: bool = False
    # Of producers: the latest enqueue that it can hide. A quiet period since then closes it.
    until: datetime | None = None

    def __str__(self) -> str:
        return f"{self.what} {self.step or ''}".strip()


class Places(NamedTuple):
    """Every place that can hold a job or make one. A place with no gap was read."""

    queues: Sequence[Gap]  # the store itself, and whether it is the live one
    workers: Sequence[Gap]  # their memory: jobs that are running or were fetched ahead
    other_jobs: Sequence[Gap]  # chain steps, callbacks and children that are not stored yet
    schedules: Sequence[Gap]
    producers: Sequence[Gap]  # the trace of a recent enqueue, on which the quiet period rests


class Traces(NamedTuple):
    """What one look for a drain has found."""

    counts: list[Count]  # timed, and of finished jobs too
    places: Places


class Fleet(NamedTuple):
    workers: Sequence[Worker]
    gap: Gap | None = None  # why there may be more workers than these

    @property
    def live(self) -> list[Worker]:
        return [each for each in self.workers if each.state is WorkerState.LIVE]

    @property
    def is_known(self) -> bool:
        """Whether there are live workers, and what each of them can take is published."""
        return not self.gap and bool(self.live) and all(each.release for each in self.live)
