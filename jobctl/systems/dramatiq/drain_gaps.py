"""Lists what a drain cannot see on Dramatiq: places that may hold a message, or make one."""

from datetime import timedelta

from jobctl.backends import liveness
from jobctl.backends.counting import latest
from jobctl.backends.gaps import Gap, Unseen
from jobctl.backends.liveness import Fleet
from jobctl.systems.dramatiq.broker_config import Callbacks
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.workers import GUARD_ALL, WorkerSnapshot

_IN_USE_FOR = timedelta(days=1)
_OR_IGNORE = "or add --ignore unseen."
_STALE = Gap(
    Unseen.QUEUES,
    "Nothing here shows a queue in use.",
    f"Check --url and --namespace, {_OR_IGNORE}",
)
_COPIES = Gap(
    Unseen.RUNNING_JOBS,
    "What a silent worker still runs, if it is only paused and has lost its claims.",
)
_CALLBACKS = Gap(
    Unseen.FOLLOW_UP_JOBS,
    "A stored job's actor may have this name as a callback.",
    f"Give the broker as --registry, {_OR_IGNORE}",
)
_DEPLOYED_CALLBACKS = Gap(
    Unseen.FOLLOW_UP_JOBS,
    "The live workers have this name as a callback, and the registry does not.",
    f"Deploy that change first, {_OR_IGNORE}",
)
_SCHEDULERS = Gap(Unseen.SCHEDULES, "Schedulers outside Dramatiq, such as APScheduler.")
_NO_TRACE = Gap(
    Unseen.RECENT_ENQUEUES,
    "Without the guard, a finished job leaves no trace for the quiet period.",
    f"{GUARD_ALL}, {_OR_IGNORE}",
    is_enqueue=True,
)


def drain_gaps(
    space: Namespace, names: frozenset[str], callbacks: Callbacks | None, *, has_jobs: bool
) -> list[Gap]:
    """Return the gaps in what a drain of these names can see."""
    snapshot, has_guard = WorkerSnapshot(space), bool(space.guard_records.last_worker())
    fleet = snapshot.fleet()
    life = _IN_USE_FOR if has_jobs or has_guard else space.heartbeat_timeout
    is_in_use = fleet.live or snapshot.is_within(latest(*snapshot.heartbeats.values()), life)
    gaps = [] if is_in_use else [_STALE]
    if unseen := snapshot.unseen_jobs() + snapshot.guard_failures():
        gaps += unseen
    elif liveness.silent(fleet.workers):
        gaps.append(_COPIES)
    if has_jobs:
        gaps += _hidden_callbacks(snapshot, fleet, names, callbacks)
    return [*gaps, _SCHEDULERS, *_untraced_jobs(snapshot, fleet, has_guard=has_guard)]


def _hidden_callbacks(
    snapshot: WorkerSnapshot, fleet: Fleet, names: frozenset[str], callbacks: Callbacks | None
) -> list[Gap]:
    """Return a gap if an actor may have one of the names as a callback that was not counted."""
    deployed = {name for each in snapshot.details() for name in each.callbacks} & names
    if callbacks is None:
        return [_CALLBACKS] if deployed or not fleet.is_known else []
    return [_DEPLOYED_CALLBACKS] if deployed.difference(*callbacks.values()) else []


def _untraced_jobs(snapshot: WorkerSnapshot, fleet: Fleet, *, has_guard: bool) -> list[Gap]:
    """Return a gap if a job may have come and gone with no guard to count it."""
    if not has_guard or fleet.gap or not all(each.guarded for each in fleet.live):
        return [_NO_TRACE]
    # A guard at either end counts a job, so one goes unseen only while a process has none.
    until = snapshot.last_unguarded_call(but=[each.id for each in fleet.workers if each.guarded])
    return [_NO_TRACE._replace(until=until)] if until else []
