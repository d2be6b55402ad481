"""The types that every layer shares: jobs, states, payloads and verdicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, TypeAlias


class State(StrEnum):
    """A job's state, in the same terms on every system."""

    READY = "ready"
    SCHEDULED = "scheduled"
    RETRYING = "retrying"
    RUNNING = "running"
    BLOCKED = "blocked"
    QUARANTINED = "quarantined"
    DEAD = "dead"
    FAILED = "failed"
    # Done, cancelled or gone. It is read only when asked for, and no change takes it.
    FINISHED = "finished"


PARKED = frozenset({State.QUARANTINED, State.DEAD, State.FAILED})
IN_FLIGHT = frozenset(State) - PARKED - {State.FINISHED}
UNFINISHED = IN_FLIGHT | PARKED


class Failure(NamedTuple):
    """Why a job is parked."""

    state: State
    reason: str | None
    error: str | None


UNRECORDED = Failure(State.FAILED, None, None)


class ErrorOrigin(NamedTuple):
    """The innermost exception of a traceback, without its message, which may quote values."""

    type_name: str
    file: str  # without its folder
    line: str
    function: str
    missing: str | None  # the module or class that could not be loaded


class Verdict(StrEnum):
    """Whether the code can run a stored job."""

    OK = "ok"
    LOSSY = "lossy"
    NO_HANDLER = "no-handler"
    UNDECODABLE = "undecodable"
    FUTURE_VERSION = "future-version"
    UNCHECKED = "unchecked"


class CheckResult(NamedTuple):
    """A verdict and its grounds. Both texts name fields and types, never a payload value."""

    verdict: Verdict
    detail: str | None = None
    # Worth knowing, but no worker will trip on it: a type hint that is not enforced.
    note: str | None = None


OK = CheckResult(Verdict.OK)


@dataclass(frozen=True, slots=True)
class Opaque:
    """Stands in for a stored object that cannot be rebuilt without running code."""

    type_name: str


@dataclass(slots=True)
class Call:
    """A payload that the system stores as arguments, already unpacked to plain values."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # Where a chain will insert its parent's result among `args`: 0 for first, -1 for last.
    result_at: int | None = None
    # Set when a value is an Opaque, at any depth.
    has_opaque: bool = False


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A payload that jobctl cannot open: `undecodable` if corrupt, else `unchecked`."""

    verdict: Verdict
    detail: str
    # The stored bytes, where an application's own decoder might still read them.
    raw: bytes | None = None


# bytes and str are the stored payload itself, JSON unless the application says otherwise.
# None is a bare name whose arguments the system supplies, such as a callback.
Body: TypeAlias = bytes | str | Call | Unreadable | None


class Payload(NamedTuple):
    """What an edit is to store."""

    call: Call
    version: int | None  # to stamp it with. None leaves the stamp as it is


class SkipReason(StrEnum):
    """Why a job was not changed."""

    # From the store.
    CHANGED = "changed"  # no longer as the plan saw it
    CONFLICT = "unique-conflict"
    EXPIRED = "expired"
    MISSING = "missing-body"
    CORRUPT = "corrupt"
    PROTECTED = "protected"  # the system's own rules forbid it
    PRESENT = "already-present"
    RESTORED = "already-restored"
    CLAIMED = "claimed"  # a live worker holds the job or a copy of it, or may
    UNSAFE = "unsafe"  # it would probably lose the job, double it or write a wrong value
    REFUSED = "refused"  # the server would not take the write
    UNSUPPORTED = "unsupported"  # the system, or the job's encoding, does not allow this change
    # From a command's own rules.
    NOT_PARKED = "not-parked"
    NOT_FOUND = "not-found"
    KEEPS_FAILING = "keeps-failing"
    HELD_BACK = "bundle-held-back"
    OLD_WORKER = "old-worker"
    NO_WORKER = "no-worker"
    OUTCOME_UNKNOWN = "outcome-unknown"
    # From the registry: each Verdict but `ok`.
    LOSSY = "lossy"
    NO_HANDLER = "no-handler"
    UNDECODABLE = "undecodable"
    FUTURE_VERSION = "future-version"
    UNCHECKED = "unchecked"


class Skip(NamedTuple):
    """Why one job is left as it is."""

    reason: SkipReason
    detail: str | None = None  # for the plan. It holds no payload value
    # A sentence on what to do, where the usual step for the reason would not help.
    # `{jobctl}` in it stands for the program's name.
    next_step: str | None = None
    flag: str | None = None  # with which the same command would take the job


HELD_BACK = Skip(SkipReason.HELD_BACK, "it goes only together with a job that was skipped")


def needs_cascade(detail: str) -> Skip:
    """Return the skip of a job that a discard can take only with the jobs that are tied to it."""
    return Skip(
        SkipReason.PROTECTED, detail, "To take the jobs tied to it too, add --cascade.", "--cascade"
    )


def needs_schedules(detail: str) -> Skip:
    """Return the skip of a job that a discard can take only with its schedule."""
    step = "To remove its schedule too, give its name and add --schedules."
    return Skip(SkipReason.PROTECTED, detail, step, "--schedules")


# One job, whole, in the system's own terms and as plain JSON values. It is stored in archives.
Record: TypeAlias = dict[str, Any]


class ReceiptSlot(NamedTuple):
    """Where a job's discard and its restore are recorded."""

    name: str  # of the receipt
    number: int | None  # the job's place in its archive. None in an archive that gives none


# The `native_state` of a Job that stands for a stored schedule.
SCHEDULE = "stored-schedule"


@dataclass(slots=True)
class Job:
    """One stored job. Times carry an offset; None means unknown."""

    id: str
    wire_name: str | None  # None where the envelope is corrupt, opaque or missing
    version: int | None
    queue: str | None
    state: State
    native_state: str
    body: Body = None
    size: int = 0  # about how many bytes it takes in memory, by which batches are bounded
    # For a name inside another job (a chain step, a callback): the state of that job.
    host_state: State | None = None
    # Known on sight to be unmovable. MISSING marks an index entry whose job is gone.
    obstacle: SkipReason | None = None
    stalled: bool | None = False  # None where the store cannot tell

    # The rest, and any obstacle but MISSING, are details: a read gives them when it is asked to.
    attempts: int | None = None
    reason: str | None = None  # no detail where it is a retrying job's `no-handler`
    error: str | None = None  # the whole message, values included, but no stack trace
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    failed_at: datetime | None = None
    expires_at: datetime | None = None
    holder: str | None = None  # the id of the worker that has it
    # The holder's last sign of life, set only as proof that its heartbeat or lease has lapsed.
    silent_since: datetime | None = None
    # It differs once the job has been taken, parked again or edited, and a change is then refused.
    token: str = ""
    # Whatever else the adapter needs to change the job without `body`, such as where it is.
    native: object = None
    # Jobs that share a bundle are changed together. A read sets it where a requeue needs that.
    bundle: str | None = None

    # Filled by operations, not by adapters: `error` with its values masked, and the id of that.
    masked_error: str | None = None
    cause: str | None = None
    record: Record | None = None  # what a restore or an edit is to store
    receipt: ReceiptSlot | None = None

    # A detail: why this unfinished job cannot run until someone acts. It holds no payload value.
    stuck: str | None = None
    started_at: datetime | None = None  # a detail: when a running job's present attempt began
    # The stored name, where `wire_name` is taken from a dispatcher's payload.
    via: str | None = None
    error_origin: ErrorOrigin | None = None  # a detail, where the store has a traceback

    @classmethod
    def bare(cls, wire_name: str | None, version: int | None, body: Body = None) -> "Job":
        """Return a job that is in no store, to ask a registry about."""
        return cls(wire_name or "", wire_name, version, None, State.READY, "", body)

    @property
    def is_in_parked_job(self) -> bool:
        """Whether the job is parked, or is a step inside a parked job."""
        return self.state in PARKED or self.host_state in PARKED

    @property
    def is_schedule(self) -> bool:
        """Whether it stands for a stored schedule, which is discarded and restored as a job is."""
        return self.native_state == SCHEDULE


class Bundle(NamedTuple):
    """Jobs that a change takes all together or not at all, such as a flow."""

    jobs: Sequence[Job]  # in the order in which they can be restored
    obstacle: Skip | None = None  # why it cannot be taken. Some of its jobs may then be left out


class Action(Enum):
    """What an Edit does to a job."""

    QUEUE = auto()  # ready to run, as the system's own retry leaves it
    DELETE = auto()
    RESTORE = auto()  # back in the store, as its `record` has it
    REPLACE = auto()  # it stays, with the name, queue, due time and payload of its `record`


@dataclass(frozen=True, slots=True)
class Edit:
    """What to change about each of some jobs."""

    to: Action
    reset_attempts: bool = False
    # The jobs are stalled. One with a `silent_since` is taken only while its holder is silent.
    takes_back: bool = False
    # The user gave --force: `unsafe` jobs are taken, and so is a stalled one with no such proof.
    is_forced: bool = False
    # A discard was given bundles, and takes each of them whole or not at all.
    has_bundles: bool = False
    # For `Store.revised`.
    name: str | None = None
    queue: str | None = None
    due: datetime | None = None
    is_due_now: bool = False


REQUEUE = Edit(Action.QUEUE)
DISCARD = Edit(Action.DELETE)
RESTORE = Edit(Action.RESTORE)
REPLACE = Edit(Action.REPLACE)


class Repair(StrEnum):
    """The changes that a system may or may not allow. Each completes "jobctl cannot ..."."""

    NAME = "change a job's name"
    QUEUE = "change a job's queue"
    DUE = "change a job's due time"
    PAYLOAD = "change a job's payload"
    CANCEL = "discard a waiting job"
    TAKE_BACK = "take a job back from a silent worker"


@dataclass(frozen=True, slots=True)
class Queue:
    """A queue that the store names."""

    name: str
    is_paused: bool | None = False  # None where the store does not show it


@dataclass(frozen=True, slots=True)
class Schedule:
    """A recurring definition that will make more jobs."""

    id: str
    wire_name: str
    version: int | None = 1
    queue: str | None = None
    spec: str | None = None
    next_at: datetime | None = None
    body: Body = None
    # The store shows only that the name has recurred. Whether it still will is decided in code.
    inferred: bool = False
    via: str | None = None  # the stored name, where `wire_name` is a dispatcher's inner name
    # What a discard takes to remove it, or None where jobctl cannot.
    as_job: Job | None = field(default=None, compare=False)

    def is_copied_by(self, stored: "Schedule") -> bool:
        """Return whether `stored` is this definition, and will make the same job."""
        if (self.id, self.wire_name, self.version) != (stored.id, stored.wire_name, stored.version):
            return False
        own, copy = self.body, stored.body
        if isinstance(own, Call) and isinstance(copy, Call):
            return (list(own.args), own.kwargs) == (list(copy.args), copy.kwargs)
        return own == copy


def schedule_job(schedule: Schedule, job_id: str, native: object, token: str = "") -> Job:
    """Return the Job that stands for a stored schedule. No job of the store may have `job_id`."""
    name, version, queue = schedule.wire_name, schedule.version, schedule.queue
    job = Job(job_id, name, version, queue, State.SCHEDULED, SCHEDULE, schedule.body)
    job.due_at, job.token, job.native = schedule.next_at, token, native
    return job


@dataclass(slots=True)
class Count:
    """How many jobs share a wire name, version, state and queue."""

    wire_name: str | None
    version: int | None
    state: State
    count: int = 0
    orphans: int = 0  # of those, index entries whose job is gone
    stalled: int = 0
    queue: str | None = None
    unrouted: int = 0  # retrying, after an attempt that found no handler
    # The rest is filled only when a timed count is asked for.
    untimed: bool = False  # some have neither a due time nor an enqueue time
    waiting_since: datetime | None = None  # the earliest due time, or else enqueue time
    last_due_at: datetime | None = None
    last_enqueued_at: datetime | None = None
    stuck: int = 0
    undecodable: int = 0  # retrying, after an attempt that could not decode the payload
    running_since: datetime | None = None  # the earliest start among running jobs
    via: str | None = None  # the stored name of some of them, where that is a dispatcher


@dataclass(frozen=True, slots=True)
class Traffic:
    """What a guard has counted for one wire name and version."""

    wire_name: str
    version: int | None
    enqueued: int
    dequeued: int
    last_enqueued_at: datetime | None
    last_dequeued_at: datetime | None


class WorkerState(StrEnum):
    """Whether a worker is taking jobs, by its heartbeat."""

    LIVE = "live"
    STOPPING = "stopping"  # it takes no more jobs
    SILENT = "silent"  # its heartbeat has lapsed: it is gone, or only paused
    UNKNOWN = "unknown"  # the store names it, and has no heartbeat or connection to judge it by


EVERY_QUEUE = "*"


@dataclass(slots=True)
class Worker:
    """One worker process. None means unknown."""

    id: str
    host: str | None = None
    pid: int | None = None
    queues: tuple[str, ...] | None = None
    state: WorkerState = WorkerState.LIVE
    started_at: datetime | None = None
    seen_at: datetime | None = None
    guarded: bool | None = None
    release: str | None = None  # a short id of the manifest that it has published
    handlers: frozenset[str] | None = None  # the wire names that it has reported, with no manifest
    # What its guard has recorded. Each system parses that into its own `WorkerDetails`.
    native: Mapping[str, object] = field(default_factory=dict)

    def reads(self, queue: str) -> bool | None:
        """Return whether the worker takes jobs from `queue`, or None if that is unknown."""
        return None if self.queues is None else queue in self.queues or EVERY_QUEUE in self.queues


class Dropped(NamedTuple):
    """Jobs of one wire name that the queue threw away."""

    wire_name: str | None
    number: int
    last_at: datetime | None


class Losses(NamedTuple):
    """The jobs that have left a store unfinished, by wire name."""

    # Thrown away since they could not be routed or decoded. None if there may be some, unseen.
    dropped: Sequence[Dropped] | None = ()
    # Deleted after an error of their own. Only a registry can say whether they had a handler.
    failed: Sequence[Dropped] = ()


@dataclass(frozen=True, slots=True)
class AppStore:
    """Where an application keeps its jobs, by its own settings."""

    system: str
    url: str | None = field(repr=False)
    namespace: str | None = None
    # Where there is no URL: why, and what to do.
    obstacle: str | None = None
    label: str = ""  # tells it from the application's other stores of this system
    # What it keeps in a database of its own, which is evidence only about this store.
    # Each raises JobctlError where that database cannot be read.
    schedules: Callable[[], list[Schedule]] | None = None
    dropped: Callable[[datetime], list[Dropped]] | None = None  # since then


@dataclass(frozen=True, slots=True)
class Selection:
    """Which jobs a command is about. An empty set leaves that field open."""

    names: frozenset[str] = frozenset()
    versions: frozenset[int] = frozenset()
    queues: frozenset[str] = frozenset()
    states: frozenset[State] = UNFINISHED
    ids: frozenset[str] = frozenset()
    causes: frozenset[str] = frozenset()
    error: str | None = None  # text that the stored error contains, in any letter case
    since: datetime | None = None
    until: datetime | None = None
    stalled: bool = False
    where: tuple[tuple[tuple[str, ...], str], ...] = ()  # paths in the payload, and their values
    states_named: bool = False  # by the user, and not by default
    with_stuck: bool = False  # a stuck job is selected too, whatever its state

    def admits(self, wire_name: str | None, version: int | None, state: State) -> bool:
        """Return whether a job of this name, version and state is selected."""
        return state in self.states and self.admits_payload(wire_name, version)

    def admits_payload(self, wire_name: str | None, version: int | None) -> bool:
        """Return whether this name and version are selected. An unreadable version is."""
        return (not self.names or wire_name in self.names) and (
            not self.versions or version is None or version in self.versions
        )
