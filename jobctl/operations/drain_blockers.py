"""Says where the jobs are that hold up a drain: under which names, and in which paused queues."""

from dataclasses import replace

from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.store import Store
from jobctl.model import IN_FLIGHT, Count, Selection
from jobctl.operations.drain_model import Drain
from jobctl.operations.filters import select_counts
from jobctl.operations.unserved_queues import pause_advice, paused_queues


def list_arguments(store: Store, drain: Drain) -> list[str]:
    """Return the arguments with which `list` shows the jobs that the drain has counted."""
    flags = drain.question.flags
    if not drain.names:
        return flags
    if counts := _counted_jobs(store, drain):
        return [*sorted({str(each.wire_name) for each in counts}), *flags]
    states = ",".join(sorted({each.state for each in drain.counts}))
    return ["--state", states, *flags]


def add_paused_queues(store: Store, drain: Drain) -> None:
    """Add a reason if some of the drain's jobs wait in a paused queue."""
    if not (drain.in_flight and (paused := paused_queues(store, drain.question.queues))):
        return
    counts = _counted_jobs(store, drain, frozenset(paused))
    drain.paused = sorted({str(each.queue) for each in counts if each.state in IN_FLIGHT})
    if drain.paused:
        drain.reasons.append(pause_advice(store.traits, drain.paused))


def _counted_jobs(store: Store, drain: Drain, queues: frozenset[str] = frozenset()) -> list[Count]:
    """Count the drain's jobs again, by queue and under the names that a list gives them."""
    question = drain.question
    selection = Selection(
        versions=question.versions,
        queues=queues or question.queues,
        states=frozenset(each.state for each in drain.counts),
        where=question.where,
    )
    own = select_counts(store, replace(selection, names=frozenset(drain.names)), by_queue=True)
    if not drain.names or sum(each.count for each in own) >= drain.in_flight + drain.parked:
        return own
    others = (
        each
        for each in select_counts(store, selection, by_queue=True)
        if each.wire_name not in drain.names and _may_hold(store, each.wire_name, drain.names)
    )
    return [*own, *others]


def _may_hold(store: Store, listed: str | None, names: list[str]) -> bool:
    """Return whether jobs with the name `listed` can count against one of these names.

    A dispatcher's can, if their inner name is unknown. A method's count against its class and its
    bare name.
    """
    if listed is None:
        return False
    if listed in dispatchers_of(store):
        return True
    return any(listed.startswith(f"{name}.") or listed.endswith(f".{name}") for name in names)
