"""What requeue, discard and restore share: the journal around each batch, and the tally."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from jobctl.backends.store import Store
from jobctl.errors import JobctlError
from jobctl.model import Job
from jobctl.operations.journal import Journal
from jobctl.operations.progress import Progress, unwatched

STOPPED = "stopped"
UNKNOWN = "outcome-unknown"


class Stop(Exception):
    """Ends a change between two batches."""


@dataclass
class Outcome:
    selected: int
    changed: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    bounced: int = 0
    waiting: int = 0  # requeued, and not yet run
    stopped: str | None = None  # why the rest was left
    error: JobctlError | None = None


@dataclass
class Change:
    """One run against the store."""

    store: Store
    journal: Journal
    outcome: Outcome
    interrupt: threading.Event = field(default_factory=threading.Event)
    progress: Progress = unwatched
    announce: Callable[[str], None] = lambda _: None

    def apply(
        self, jobs: Sequence[Job], act: Callable[[], Mapping[str, str]], **noted: object
    ) -> list[Job]:
        """Do `act` to a batch, with the journal written first. Returns the jobs that changed."""
        self.journal.intend(jobs, **noted)
        try:
            skipped = act()
        except JobctlError:
            # The store may have committed and lost its reply.
            self.outcome.skipped[UNKNOWN] += len(jobs)
            raise
        changed = [job for job in jobs if job.id not in skipped]
        self.outcome.changed += len(changed)
        self.outcome.skipped.update(skipped.values())
        self.journal.conclude([job.id for job in changed], skipped)
        self.progress(len(jobs))
        return changed

    def pause(self, seconds: float = 0) -> None:
        """Between two batches: the only place where an interrupt takes effect."""
        if self.interrupt.wait(max(0, seconds)):
            raise Stop("Interrupted.")

    @contextmanager
    def accounted(self) -> Iterator[None]:
        """However the run ends, the outcome adds up to what was selected."""
        outcome = self.outcome
        try:
            yield
        except Stop as stop:
            outcome.stopped = str(stop)
        except JobctlError as error:
            outcome.error = error
        finally:
            self.journal.close()
        if rest := outcome.selected - outcome.changed - outcome.skipped.total():
            outcome.skipped[STOPPED] += rest


def require_writable(store: Store) -> None:
    if store.traits.refuses_writes:
        raise JobctlError(f"Nothing was changed. {store.traits.refuses_writes}")
