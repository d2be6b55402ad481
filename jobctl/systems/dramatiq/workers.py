"""Dramatiq's workers, from its heartbeats, its claims and the guards' records.

Every call of a broker is a heartbeat, so producers have them as workers do.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

from jobctl.backends import liveness
from jobctl.backends.counting import latest
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.backends.redis import paging, server_info, text
from jobctl.formats import worker_records as records
from jobctl.formats.guard_records import from_milliseconds
from jobctl.model import Worker, WorkerState
from jobctl.systems.dramatiq.keys import PRODUCER
from jobctl.systems.dramatiq.namespace import Namespace

GUARD_ALL = "Install this jobctl's guard in every worker and producer"
# A worker that holds nothing polls, by default every second. What misses this many is not polling.
_MISSED_POLLS = 10
_DEFAULT_POLL = timedelta(seconds=1)
_UNGUARDED = Gap(
    Unseen.WORKERS, "A process without the guard may be a producer or a worker.", f"{GUARD_ALL}."
)


@dataclass(frozen=True, slots=True)
class WorkerDetails:
    """What Dramatiq's guard records in `Worker.native`."""

    poll: timedelta  # between two calls, while it is idle
    callbacks: frozenset[str]  # the actors that its actors name as callbacks
    periodic: frozenset[str]
    connection: tuple[int, str] | None  # the id and address of the guard's, as Redis shows them

    @classmethod
    def of(cls, worker: Worker) -> "WorkerDetails":
        """Read the details from a worker's record, with defaults for any that are damaged."""
        native, poll, connection = worker.native, _DEFAULT_POLL, None
        match native.get("poll"):
            case int(milliseconds) | float(milliseconds) if 0 <= milliseconds < 2**31:
                poll = timedelta(milliseconds=milliseconds)
        match native.get("connection"):
            case [int(number) | str(number), str(address)] if str(number).isdecimal():
                connection = (int(number), address)
        return cls(
            poll, _names(native.get("callbacks")), _names(native.get("periodic")), connection
        )


def _names(stored: object) -> frozenset[str]:
    return frozenset(map(str, stored)) if isinstance(stored, list) else frozenset()


class WorkerSnapshot:
    """The workers at about one moment."""

    def __init__(self, space: Namespace) -> None:
        self._space, server = space, space.server
        self.heartbeats = {
            text(broker_id): from_milliseconds(score)
            for pages in paging.sorted_sets(server, [space.keys.heartbeats])
            for page in pages.values()
            for broker_id, score in page.items()
        }
        self._records = space.guard_records.workers()
        self.now = server.now()
        self.workers = {
            each.id: self._with_heartbeat(each, records.SILENCE) for each in self._records
        }

    def holder(self, broker_id: str) -> Worker:
        """Return the worker that holds a message under this id, with a guard or without."""
        if broker_id not in self.workers:
            worker = Worker(broker_id, state=WorkerState.SILENT)
            self.workers[broker_id] = self._with_heartbeat(worker, self._space.heartbeat_timeout)
        return self.workers[broker_id]

    def is_silent(self, broker_id: str) -> bool:
        return self.holder(broker_id).state is WorkerState.SILENT

    def _with_heartbeat(self, worker: Worker, silent_after: timedelta) -> Worker:
        """Return the worker, as live again if Dramatiq's own heartbeat is recent."""
        seen_at, state = latest(worker.seen_at, self.heartbeats.get(worker.id)), worker.state
        if state is WorkerState.SILENT:
            state = liveness.state_by_heartbeat(seen_at, self.now, silent_after)
        return replace(worker, seen_at=seen_at, state=state)

    def is_within(self, moment: datetime | None, span: timedelta) -> bool:
        """Return whether that moment is no longer ago than the span."""
        return moment is not None and self.now - moment <= span

    def details(self) -> list[WorkerDetails]:
        """Return what each worker that is still running says of itself."""
        return [WorkerDetails.of(each) for each in liveness.active(self.workers.values())]

    @cached_property
    def _polling_span(self) -> timedelta:
        """The time within which every idle worker calls Redis."""
        slowest = max([_DEFAULT_POLL, *(each.poll for each in self.details())])
        return min(_MISSED_POLLS * slowest, self._space.heartbeat_timeout)

    def last_unguarded_call(self, but: Iterable[str]) -> datetime | None:
        """Return the latest call of any process that is not in `but` or a guarded producer."""
        others = self.heartbeats.keys() - but
        return latest(*(self.heartbeats[each] for each in others if not each.startswith(PRODUCER)))

    def fleet(self) -> Fleet:
        """Return the guarded workers and all holders of messages, with a gap if more may exist."""
        for broker_id, _ in self._space.claim_holders():
            self.holder(broker_id)
        may_poll = self.is_within(self.last_unguarded_call(but=self.workers), self._polling_span)
        return Fleet(list(self.workers.values()), _UNGUARDED if may_poll else None)

    def unseen_jobs(self) -> list[Gap]:
        """Return why a guarded worker may be running a job that was taken from it."""
        # By the records alone, since a worker that wakes may call before it writes its record.
        connected = self._connected(liveness.silent(self._records))
        paused = liveness.paused_worker_gaps(
            self._records,
            self.now,
            is_connected=lambda worker: connected.get(worker.id),
            read_server=server_info.NodeStatus(
                self._space.server, self._space.keys.heartbeats
            ).facts,
            needs=f"{server_info.CLIENT_LIST_ACCESS}, and +client|info for the worker",
        )
        return [*liveness.resumed_worker_gaps(self.workers.values()), *paused]

    def guard_failures(self) -> list[Gap]:
        """Return a gap if a guard may have missed a job or a count."""
        running = {each.id for each in liveness.active(self.workers.values())}
        return liveness.guard_failure_gaps(self._records, self.now, running)

    def _connected(self, workers: Iterable[Worker]) -> dict[str, bool]:
        """Return whether each worker's connection is open, by id. Unknown ones are left out."""
        recorded = {w.id: at for w in workers if (at := WorkerDetails.of(w).connection)}
        if not recorded:
            return {}
        numbers = [number for number, _ in recorded.values()]
        if (found := server_info.list_clients(self._space.server, "ID", *numbers)) is None:
            return {}
        still_open = {(each.id, each.address) for each in found}
        return {worker_id: at in still_open for worker_id, at in recorded.items()}
