"""The places that can hold a message or make one, and which of them the store shows."""

from datetime import timedelta

from jobctl.backends.counting import latest
from jobctl.backends.evidence import Gap, Places, back_from_silence, cut_off
from jobctl.model import WorkerState
from jobctl.systems.dramatiq.declared import Callbacks
from jobctl.systems.dramatiq.namespace import Namespace
from jobctl.systems.dramatiq.workers import GUARD_ALL, Census

_IN_USE_FOR = timedelta(days=1)
_OR_IGNORE = "or add --ignore unseen."
_STALE = Gap("Nothing here shows a queue in use.", f"Check --url and --namespace, {_OR_IGNORE}")
_COPIES = Gap("What a silent worker still runs, if it is only paused and has lost its claims.")
_PAUSED = Gap(
    "A silent worker is still connected, and may be running a job that was taken from it.",
    f"Resume or stop it (see `jobctl workers`), {_OR_IGNORE}",
)
_CALLBACKS = Gap(
    "A stored job's actor may have this name as a callback.",
    f"Give the broker as --registry, {_OR_IGNORE}",
)
_DEPLOYED_CALLBACKS = Gap(
    "The live workers have this name as a callback, and the registry does not.",
    f"Deploy that change first, {_OR_IGNORE}",
)
_SCHEDULERS = Gap("Schedulers outside Dramatiq, such as APScheduler.")
_NO_TRACE = Gap(
    "Without the guard, a finished job leaves no trace for the quiet period.",
    f"{GUARD_ALL}, {_OR_IGNORE}",
)


def places(
    space: Namespace, names: frozenset[str], callbacks: Callbacks | None, *, has_jobs: bool
) -> Places:
    census, has_guard = Census(space), bool(space.ledger.last_worker())
    fleet = census.fleet()
    life = _IN_USE_FOR if has_jobs or has_guard else space.heartbeat_timeout
    is_in_use = fleet.live or census.is_within(latest(*census.beats.values()), life)
    is_any_silent = any(each.state is WorkerState.SILENT for each in fleet.workers)

    deployed = {name for each in census.published("callbacks") for name in each} & names
    if callbacks is None:
        hidden = [_CALLBACKS] if deployed or not fleet.is_known else []
    else:
        hidden = [_DEPLOYED_CALLBACKS] if deployed.difference(*callbacks.values()) else []

    # A guard at either end counts a job, so one goes unseen only while there are strangers.
    stranger = census.last_stranger(but=[each.id for each in fleet.workers if each.guarded])
    if not has_guard or fleet.gap or not all(each.guarded for each in fleet.live):
        untraced = [_NO_TRACE]
    else:
        untraced = [_NO_TRACE._replace(until=stranger)] if stranger else []
    copies = back_from_silence(fleet.workers)
    if census.is_any_paused():
        copies.append(_PAUSED)
    elif census.lapsed:
        copies += cut_off(census.lapsed, census.now, space.server.started_at(space.keys.heartbeats))
    return Places(
        queues=[] if is_in_use else [_STALE],
        workers=copies or [_COPIES] * is_any_silent,
        other_jobs=hidden if has_jobs else [],
        schedules=[_SCHEDULERS],
        producers=untraced,
    )
