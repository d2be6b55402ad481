"""Counts the jobs of a method against a drain of its class, or of its bare name.

A job can also have only the bare name: where its pickle does not show the class, and in the counts
of earlier guards. Such a job may be any class's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from jobctl.backends.gaps import Gap, Unseen
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import UNFINISHED, Count, State, Traffic
from jobctl.systems.rq.method_names import is_class_path, split_method_name


@lru_cache(4096)
def wider_names(wire_name: str | None) -> set[str]:
    """Return the other names that a method's job counts against: its classes and its bare name."""
    if not (method := split_method_name(wire_name or "")):
        return set()
    nested = method.owner.split(".")
    classes = {".".join((method.module, *nested[: at + 1])) for at in range(len(nested))}
    return {method.method, *classes}


def may_concern_methods(name: str) -> bool:
    """Return whether a drained name is that of a method or a class, or is bare."""
    return "." not in name or is_class_path(name) or split_method_name(name) is not None


def method_evidence(
    names: frozenset[str], counts: Sequence[Count], traffic: Sequence[Traffic]
) -> tuple[list[Count], list[Gap]]:
    """Return further counts under the drained `names`, and the gaps that bare names leave."""
    counted = [
        Count(each.wire_name, each.version, State.FINISHED, last_enqueued_at=each.last_enqueued_at)
        for each in traffic
        if each.wire_name != OTHER_NAMES
    ]
    more: list[Count] = []
    gaps: list[Gap] = []
    for count in (*counts, *counted):
        for name in sorted(names & wider_names(count.wire_name)):
            more.append(replace(count, wire_name=name))
            if count.state in UNFINISHED:
                what = f"The jobs of {name} are listed as {count.wire_name}."
                gaps.append(Gap(Unseen.QUEUES, what))
        if count.wire_name and "." not in count.wire_name and count.wire_name not in names:
            gaps += _bare_name_gaps(names, count)
    return more, gaps


def _bare_name_gaps(names: frozenset[str], count: Count) -> Iterator[Gap]:
    """Yield a gap if jobs with a bare name may call a method that is being drained."""
    bare = count.wire_name
    if not any(is_class_path(name) or bare in wider_names(name) for name in names):
        return
    if count.state in UNFINISHED:
        what = f"Jobs call the method '{bare}' of a class that the store does not name."
        step = f"Drain '{bare}' too, or add --ignore unseen if it is another class's."
        yield Gap(Unseen.QUEUES, what, step)
    elif count.last_enqueued_at:
        what = f"The method '{bare}' was enqueued lately, and its class was not recorded."
        step = "Give every worker and producer this release's guard, and wait out the quiet period."
        yield Gap(Unseen.RECENT_ENQUEUES, what, step, until=count.last_enqueued_at, is_enqueue=True)
