"""What an adapter owes the rest of jobctl.

An adapter translates and moves jobs. Filtering, masking, verdicts, plans and the journal are not
its business. It raises only the errors of `jobctl.errors`, and a read never writes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from jobctl.backends.counting import tally
from jobctl.batches import batched
from jobctl.model import Count, Entry, Home, Job, Schedule, Selection, Skip, State, Traffic

BATCH = 1000

# One job, whole, in the system's own terms and as plain JSON values. It is stored in archives.
Record = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """What the user said, beyond the URL."""

    # The settings table named after the system, over what the application's registry says.
    table: Mapping[str, Any] = field(default_factory=dict)
    # Workers may be sent a message to learn what the store hides.
    ask_workers: bool = False


@dataclass(frozen=True)
class Traits:
    system: str
    namespace: str
    # Completes "Each job gets ...", for a job requeued without --reset-attempts.
    runs_after_requeue: str
    can_reset_attempts: bool = False
    # Set where `expires_at` rests on a default that the store does not confirm.
    expiry_assumed: bool = False
    # Counts in a row that must be empty to prove a drain. 1 needs a snapshot, or a walk over
    # the jobs themselves that cannot miss one as it moves.
    drain_passes: int = 1
    # Wire names of the system's own jobs start with one of these. No registry is asked for them.
    internal_names: tuple[str, ...] = ()
    # Why this store can be read but not changed: a replica, a newer schema, a Redis Cluster.
    refuses_writes: str | None = None


class BlindSpot(NamedTuple):
    """Something that the store does not show, and how to get to see it.

    running    running jobs: a drain cannot be told
    recent     perhaps the latest writes, on a replica: a drain cannot be told
    lag        the latest writes, on a replica that is known to lag: nothing can be vouched for
    parked     the system keeps no parked jobs: they cannot be listed
    unrouted   a job with no handler is never parked: only a registry finds it
    causes     why `failed` jobs failed
    other      anything else that an answer about a drain should name
    """

    hides: Literal["running", "schedules", "recent", "lag", "parked", "unrouted", "causes", "other"]
    what: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.what} {self.remedy}".strip()


LAGGING = BlindSpot(
    "lag",
    "This server is a replica that is behind its primary, or cut off from it.",
    "Point --url at the primary.",
)


def unproven_replica(otherwise: str) -> BlindSpot:
    what = "This server is a replica, and may lack the latest jobs."
    return BlindSpot("recent", what, f"Point --url at the primary, or {otherwise}.")


class Finding(NamedTuple):
    """One line of `jobctl doctor`."""

    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    fix: str = ""


class Preview(NamedTuple):
    """What a requeue would meet."""

    skips: Mapping[str, Skip]  # by job id
    notes: Sequence[str] = ()  # for the plan: a paused queue, children that will not come back


class Store(Protocol):
    """One queue. Adapters subclass this, and replace a default where the store can do better.

    A read may return more than its Selection asks for, since operations filter again, with one
    exception: `counts` and `entries` must honour `queues`. They are never given `ids`, `causes`,
    `since` or `until`. Jobs with no wire name are returned whichever names are asked for.

    The methods that take jobs get about a batch of them, with distinct ids and whole bundles, as
    `jobs` gave them but with no `body`. Those that change them return the ids that they skipped.
    """

    traits: Traits
    # Set once it is open: the application's own record of this store, if it keeps its jobs here.
    home: Home | None = None
    # Set once it is open: what the application holds that may or may not be about this store.
    unseen_at_home: Sequence[BlindSpot] = ()

    def now(self) -> datetime:
        """The store's clock."""

    def jobs(self, selection: Selection) -> Iterator[Job]:
        """Each job once, in bounded batches and flat memory. A corrupt job is a job too."""

    def counts(self, selection: Selection, *, timed: bool = False) -> list[Count]:
        """Counts that agree with `jobs`. A drain asks for them `timed`, with FINISHED."""
        jobs = self.jobs(selection)
        return tally(job for job in jobs if not selection.queues or job.queue in selection.queues)

    def entries(self, selection: Selection) -> Iterator[list[Entry]]:
        """The same jobs as `jobs`, in batches, with only what a verdict needs.

        Any parked state may stand for another.
        """
        jobs = self.jobs(selection)
        queues = selection.queues
        return batched((job.entry() for job in jobs if not queues or job.queue in queues), BATCH)

    def schedules(self) -> list[Schedule]:
        return []

    def traffic(self) -> list[Traffic]:
        """What a guard has counted."""
        return []

    def blind_spots(self) -> list[BlindSpot]:
        """Asked after the jobs were read, so that it can speak of that read."""
        return []

    def describe(self, job: Job) -> dict[str, Any]:
        """More for `show`: `history` (a list of flat mappings), `traceback`, native fields.

        Fields that repeat payload values go under `private`, which only --payload shows.
        """
        return {}

    def examine(self) -> list[Finding]:
        """The server, the system's version, privileges, unserved queues and missing indexes."""

    def bundle(self, name: str) -> Iterator[Job]:
        """Every job that moves when this bundle does."""
        return iter(())

    def preview(self, jobs: Sequence[Job]) -> Preview:
        """Predict `requeue`'s skips beyond each job's `obstacle`, by reading only.

        One plan's batches come in order, so that twins in different batches can be noticed.
        """
        return Preview({})

    def requeue(self, jobs: Sequence[Job], *, reset_attempts: bool) -> Mapping[str, Skip]:
        """Move each job in one atomic step, if its `token` still holds, and wake the workers."""

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        """Where requeued jobs are now. An id that is left out has finished."""
        ids = frozenset(job.id for job in jobs)
        return {job.id: job.state for job in self.jobs(Selection(ids=ids)) if job.id in ids}

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        """Jobs of any state, whole. One that is gone is left out."""

    def protected(self, jobs: Sequence[Job]) -> Mapping[str, str]:
        """The parked jobs that the system's own rules forbid deleting, each with the reason."""
        return {}

    def discard(self, jobs: Sequence[Job]) -> Mapping[str, Skip]:
        """Delete each parked job in one atomic step, if its `token` still holds."""

    def restore(self, records: Mapping[str, Record]) -> Mapping[str, Skip]:
        """Park dumped jobs again as they were, each atomically, unless the id is in the store."""
