"""The rules for whether a worker is alive, and for what a drain must doubt because of it.

Each adapter gathers the facts about its workers, and passes them to these functions.

A worker whose heartbeat has lapsed is silent: it was killed, or it is only paused. A paused one
goes on with its jobs when it wakes, even those that were given to another worker meanwhile. Its
connection tells the two apart, but only where nothing else can have closed that connection.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from jobctl.backends.gaps import Gap, Unseen
from jobctl.formats.worker_records import DOUBT_STEP, HAS_COPIES, doubt_of
from jobctl.model import Worker, WorkerState

# After this long, a silent worker that is not seen to be connected is taken to have ended.
LONGEST_PAUSE = timedelta(hours=1)

_CONFIRM_ENDED = "Make sure that it has ended, then add --ignore unseen."


class Fleet(NamedTuple):
    """The workers that a store shows."""

    workers: Sequence[Worker]
    gap: Gap | None = None  # why there may be more workers than these

    @property
    def live(self) -> list[Worker]:
        """The workers that take jobs, or may: one in the state `unknown` cannot be ruled out."""
        taking = (WorkerState.LIVE, WorkerState.UNKNOWN)
        return [each for each in self.workers if each.state in taking]

    @property
    def is_known(self) -> bool:
        """Whether there are live workers, and what each of them can take is published."""
        return not self.gap and bool(self.live) and all(each.release for each in self.live)


@dataclass(frozen=True, slots=True)
class ServerFacts:
    """What may have closed the connection of a worker that still lives. None means unknown."""

    started_at: datetime | None
    closes_idle_connections: bool | None
    has_failed_over: bool = False
    grants: str = ""  # that would show the unknown facts


def state_by_heartbeat(
    seen_at: datetime | None,
    now: datetime,
    silent_after: timedelta,
    reported: WorkerState = WorkerState.LIVE,
) -> WorkerState:
    """Return the state that a worker has reported, or SILENT if its heartbeat has lapsed."""
    if seen_at is None or now - seen_at > silent_after:
        return WorkerState.SILENT
    return reported


def silent(workers: Iterable[Worker]) -> list[Worker]:
    """Return the workers whose heartbeat has lapsed."""
    return [each for each in workers if each.state is WorkerState.SILENT]


def active(workers: Iterable[Worker]) -> list[Worker]:
    """Return the workers that are known to be running: the live and the stopping ones."""
    return [each for each in workers if each.state in (WorkerState.LIVE, WorkerState.STOPPING)]


def may_still_be_paused(since: datetime | None, now: datetime) -> bool:
    """Return whether a worker that has been silent since then may yet wake."""
    return since is not None and now - since < LONGEST_PAUSE


def other_cause_of_disconnect(server: ServerFacts, connected_at: datetime) -> str | None:
    """Return what else than its end may have closed a connection that was open at that time.

    None means that the closed connection proves that the worker has ended.
    """
    if server.started_at and connected_at < server.started_at:
        return "the store has restarted since"
    if server.has_failed_over:
        return "a failover may have closed its connection"
    if server.closes_idle_connections:
        return "the store closes idle connections"
    if server.started_at is None or server.closes_idle_connections is None:
        return f"without {server.grants} its closed connection proves nothing"
    return None


def paused_worker_gaps(
    workers: Iterable[Worker],
    now: datetime,
    is_connected: Callable[[Worker], bool | None],
    read_server: Callable[[], ServerFacts],
    *,
    needs: str = "",
) -> list[Gap]:
    """Return a gap if any silent worker among these may only be paused.

    `is_connected` gives None where that cannot be seen, and `needs` says what would show it.
    `read_server` is called only if the answer depends on it.
    """
    connections = [(worker, is_connected(worker)) for worker in silent(workers)]
    for worker, is_open in connections:
        if is_open:
            return [_still_connected(worker)]
    server = None
    for worker, is_open in connections:
        if worker.seen_at is None or not may_still_be_paused(worker.seen_at, now):
            continue
        server = server or read_server()
        connected_at = max(worker.seen_at, worker.started_at or worker.seen_at)
        reason = other_cause_of_disconnect(server, connected_at)
        if is_open is None:
            reason = connection_hidden(needs)
        if reason:
            return [may_be_paused(f"The silent worker {worker.id}", reason)]
    return []


def connection_hidden(needs: str) -> str:
    """Return the reason to give where jobctl lacks the access that shows a worker's connection."""
    return f"its connection cannot be seen without {needs}"


def may_be_paused(who: str, reason: str) -> Gap:
    """Return the gap for a worker that is neither seen to be connected nor proven dead."""
    return Gap(Unseen.RUNNING_JOBS, f"{who} may only be paused: {reason}.", _CONFIRM_ENDED)


def _still_connected(worker: Worker) -> Gap:
    return Gap(
        Unseen.RUNNING_JOBS,
        f"The silent worker {worker.id} is still connected, and may be running a job.",
        "Resume it or end its processes, or add --ignore unseen.",
    )


def resumed_worker_gaps(workers: Iterable[Worker]) -> list[Gap]:
    """Return a gap if a guarded worker is back from a silence, and has jobs from before it."""
    for worker in active(workers):
        if worker.native.get(HAS_COPIES):
            what = f"The worker {worker.id} was silent, and may run jobs that were taken from it."
            return [Gap(Unseen.RUNNING_JOBS, what, "Let it finish them, or add --ignore unseen.")]
    return []


def guard_failure_gaps(
    records: Iterable[Worker], now: datetime, running: Collection[str] = ()
) -> list[Gap]:
    """Return a gap if a guard failed to record a job or a count, or could not have said so.

    `records` are the workers as their guards wrote them. `running` has the ids of those that the
    system's own heartbeat shows to be alive: if such a record has lapsed, its guard cannot write.
    """
    for record in records:
        worker = replace(record, state=WorkerState.LIVE) if record.id in running else record
        if doubt := doubt_of(worker, now):
            return [Gap(Unseen.GUARD_RECORDS, doubt, DOUBT_STEP)]
    return []
