"""The interface of an adapter. It has one read, `jobs`, and one write, `apply`.

An adapter translates and moves jobs. Filtering, masking, verdicts, plans and the journal are not
its business. It raises only the errors of `jobctl.errors`, and a read never writes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol

from jobctl.backends.address import Address
from jobctl.backends.counting import tally
from jobctl.backends.gaps import Evidence, Gap, KeySearch
from jobctl.backends.liveness import Fleet
from jobctl.backends.receipts import Receipts
from jobctl.backends.recent import Recent, sample_finished
from jobctl.backends.shared_journal import SharedJournalStorage
from jobctl.errors import JobctlError, NotEditable
from jobctl.model import (
    Action,
    AppStore,
    Bundle,
    Call,
    CheckResult,
    Count,
    Edit,
    Job,
    Losses,
    Payload,
    Queue,
    Record,
    Repair,
    Schedule,
    Selection,
    Skip,
    SkipReason,
    State,
    Traffic,
)


@dataclass(frozen=True)
class Options:
    """The settings of a store, other than its URL."""

    # The settings table named after the system, over what the application's registry says.
    table: Mapping[str, Any] = field(default_factory=dict)
    # Workers may be sent a message to learn what the store hides.
    ask_workers: bool = False
    # What this system's own reader has learnt from the application, if that is a registry.
    app: Any = None


@dataclass(frozen=True)
class Traits:
    """The fixed facts about a store and its system that commands depend on."""

    system: str
    namespace: str
    # Completes "Each job gets ...", for a job requeued without --reset-attempts.
    runs_after_requeue: str
    can_reset_attempts: bool = False
    # Set where `expires_at` rests on a default that the store does not confirm.
    expiry_assumed: bool = False
    # False where nothing in the store shows that a running job's worker has gone.
    sees_stalls: bool = True
    # Set where the store can show that a worker lives, and this user lacks this grant to see it.
    grant_for_workers: str | None = None
    reclaims: bool = False  # any worker takes back a stalled job by itself
    frees_stuck: bool = False  # Action.QUEUE takes a stuck job too, and lets it run
    # A job that is due further ahead than this is delivered again meanwhile, and so runs twice.
    redelivers_after: timedelta | None = None
    # A job with no handler is retried, and the store records that error.
    retries_unrouted: bool = False
    # A worker that has no handler for a job throws the job away, unless it is guarded.
    drops_unrouted: bool = False
    repairs: frozenset[Repair] = frozenset()
    can_pause: bool = False  # the store holds each queue's pause
    # Completes "To pause or resume one, ...", where it does not.
    how_to_pause: str = "stop or start the workers that read it"
    can_only_pause: bool = False  # `refuses_writes` does not cover pausing and resuming
    can_unschedule: bool = False  # a discard can remove each schedule that has an `as_job`
    # Completes "To remove one, ...", for any other schedule.
    how_to_unschedule: str = "remove it where it is defined"
    # Counts in a row that must be empty to prove a drain. 1 needs a snapshot, or a scan of
    # the jobs themselves that cannot miss one as it moves.
    drain_passes: int = 1
    # Wire names of the system's own jobs start with one of these. No registry is asked for them.
    internal_names: tuple[str, ...] = ()
    # Why this store can be read but not changed: a replica, a newer schema, a Redis Cluster.
    refuses_writes: str | None = None


class Finding(NamedTuple):
    """One line of `jobctl doctor`."""

    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    fix: str = ""


class Preview(NamedTuple):
    """The skips and notes that a dry run of an edit found."""

    skips: Mapping[str, Skip]  # by job id
    notes: Sequence[str] = ()  # for the plan: a paused queue, children that will not come back


class Memory(NamedTuple):
    """Whether the server may lose jobs for lack of memory."""

    may_evict: bool | None = False  # None if it does not say
    shortage: str | None = None  # why a guard could not keep a job that it refused now


class GuardRecords(Protocol):
    """What guards have written to a store."""

    def traffic(self) -> list[Traffic]:
        """Return the guards' counts of enqueues and deliveries."""

    def manifests(self, releases: Sequence[str]) -> Mapping[str, str]:
        """Return the text of each of these releases' manifests that a worker has published."""


class NoGuardRecords:
    """Stands in on a system that has no guard."""

    def traffic(self) -> list[Traffic]:
        return []

    def manifests(self, releases: Sequence[str]) -> Mapping[str, str]:
        return {}


class Store(Protocol):
    """One queue. Adapters subclass this, and replace a default where the store can do better.

    A read may return more than its Selection asks for, since operations filter again. Only
    `counts` must honour `queues`, and it is never given `ids`, `causes`, `since` or `until`. Jobs
    with no wire name are returned whichever names are asked for.

    The methods that take jobs get about a batch of them, with distinct ids and whole bundles, as
    `jobs` gave them with details, but with no `body`.
    """

    traits: Traits
    # Set once it is open: the application's own record of this store, if it keeps its jobs here.
    app_store: AppStore | None = None
    # Set once it is open: what the application holds that may or may not be about this store.
    app_gaps: Sequence[Gap] = ()
    guard_records: GuardRecords = NoGuardRecords()
    receipts: Receipts
    shared_journal: SharedJournalStorage
    address: Address

    @property
    def source(self) -> dict[str, str]:
        """The store, as JSON documents, the journal and archives name it."""
        traits = self.traits
        return {"system": traits.system, "url": self.address.public, "namespace": traits.namespace}

    def now(self) -> datetime:
        """Return the store's clock."""

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        """Yield each job once, corrupt ones too, in constant memory.

        `Job` says which of its fields may be left out unless `details` are asked for.
        """

    def counts(self, selection: Selection, *, timed: bool = False) -> list[Count]:
        """Count the selected jobs. Override this only where the server can count by itself."""
        jobs = self.jobs(selection, details=timed)
        if selection.queues:
            jobs = (job for job in jobs if job.queue in selection.queues)
        return tally(jobs, timed=timed)

    def evidence(self, names: frozenset[str] = frozenset()) -> Evidence:
        """Return what jobctl cannot see of this store. It is the only source of an answer's gaps.

        With `names`, also search the whole store for them, as a drain needs: the result then has
        the count of their every trace, and the gaps that the search met. The first call may wait
        a moment for a replica to catch up.
        """

    def search_unknown_keys(self, names: frozenset[str]) -> KeySearch:
        """Search for the names in what is under the system's prefix, and is not read as jobs."""
        return KeySearch({})

    def fleet(self) -> Fleet:
        """Return the workers as they are now. What the user may not read is a gap, and no error."""

    def queues(self) -> list[Queue]:
        """Return the queues that the store names apart from its jobs, and whether each is paused.

        A queue that only jobs or workers name may be left out. `status` asks, so keep it cheap.
        """
        return []

    def set_paused(self, queue: str, is_paused: bool) -> bool:
        """Pause or resume a queue as the system's own command does, in one atomic step.

        Return False if it already was so. Only a store with `Traits.can_pause` is asked.
        """
        raise JobctlError(f"jobctl cannot pause {self.traits.system} queues.")

    def ask_workers(self) -> Fleet:
        """Return the workers, having asked those with no guard which names they have.

        Only a store that sets `Traits.drops_unrouted` is asked.
        """
        return self.fleet()

    def objections(self, jobs: Sequence[Job]) -> Mapping[str, CheckResult]:
        """Return, by id, a verdict on each job that workers cannot or may not deserialize."""
        return {}

    def memory(self) -> Memory:
        """Return whether the server may evict jobs, or is too full for a guard to keep one."""
        return Memory()

    def renew(self) -> None:
        """Forget cached facts, such as which keys exist. A command calls it between polls."""
        return

    def schedules(self) -> list[Schedule]:
        """Return the recurring definitions that the store holds."""
        return []

    def dropped(self, since: datetime) -> Losses:
        """Return the jobs that the queue has thrown away since then."""
        return Losses()

    def recent(self, since: datetime) -> Recent:
        """Return what the store keeps of the jobs that were enqueued since then, and have gone.

        The read is bounded by time and by a sample of each name. Guards' counts are not part of it.
        Override this where the store has an index by time, events or results.
        """
        finished = self.jobs(Selection(states=frozenset({State.FINISHED})), details=True)
        return sample_finished(finished, since, self.now())

    def describe(self, job: Job) -> dict[str, Any]:
        """Return more for `show`: `history` (a list of flat mappings), `traceback`, native fields.

        `parents` and `children` are lists of mappings with `id`, `wire_name` and `state`.
        Fields that repeat payload values go under `private`, which only --payload shows.
        """
        return {}

    def examine(self) -> list[Finding]:
        """Return `doctor`'s findings: the server, versions, privileges, queues and indexes."""

    def bundles(self, jobs: Sequence[Job], action: Action) -> Iterable[Bundle]:
        """Return each bundle that has one of these jobs, once. A job that is in none is left out.

        A bundle holds all that must take the action together, read anew with details and with
        `Job.bundle` set. For a discard that is a flow, or a schedule with its pending job.
        """
        return ()

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        """Predict `apply`'s skips beyond each job's `obstacle`, by reading only.

        One plan's batches come in order, so that twins in different batches can be noticed.
        """
        return Preview({})

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        """Change each job in one atomic step, and return the ids that were skipped.

        A stored job is changed only if its `token` still holds. One that comes back from its
        `record` must not be in the store. A job that a live worker holds is never touched.
        It raises WriteRefused only if it has changed nothing.
        REPLACE goes by each `record` alone, which is from `revised`, or from an earlier `dump`.
        """

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        """Return the present state of each job by id. One that is left out has finished."""
        ids = frozenset(job.id for job in jobs)
        return {job.id: job.state for job in self.jobs(Selection(ids=ids)) if job.id in ids}

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        """Return each job's whole record by id. One that is gone is left out."""

    def payload_of(self, record: Record) -> Call:
        """Return a record's arguments, as values that `revised` writes back exactly.

        A payload that is one JSON object is its keywords. Raises NotEditable.
        """
        raise NotEditable(f"jobctl cannot edit {self.traits.system} jobs")

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        """Return `record` with the edit's name, queue and due time, and with `payload`.

        Every field that repeats them is changed. It makes no round trip for each job, and raises
        NotEditable.
        """
        raise NotEditable(f"jobctl cannot edit {self.traits.system} jobs")
