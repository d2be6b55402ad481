"""What `check` measures."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from jobctl.backends.counting import over_queues
from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.model import IN_FLIGHT, PARKED, Count, Job, Selection, State, Traffic, Verdict
from jobctl.operations.decode import decode
from jobctl.operations.filters import (
    gaps_in,
    sees_stalls,
    select_counts,
    select_dropped,
    select_jobs,
)
from jobctl.operations.unserved_queues import due_queues, service
from jobctl.registry.checker import Checker

OLDEST_READY = "oldest-ready"
# How each is said, with room for "2 jobs" or for a duration.
METRICS = {
    **{state.value: f"{{}} {state.value}" for state in State if state is not State.FINISHED},
    "in-flight": "{} in flight",
    "stalled": "{} stalled",
    OLDEST_READY: "a ready job has waited for {}",
    "unserved": "{} due in a queue that no live worker reads",
    "overdue": "{} over 5 minutes past the due time",
    "will-repeat": "{} due beyond the visibility timeout, and so to run more than once",
    "recently-failed": "{} failed in the last day",
    "recently-crashed": "{} crashed in the last day",
    "recently-dead": "{} died in the last day",
    "expiring": "{} parked and due to be purged within 48 hours",
    "dropped": "{} thrown away by the queue in the last day",
    "evictable": "the store may evict jobs when its memory is full",
    "will-fail": "{} in flight or scheduled will not decode",
    "lossy": "{} in flight or scheduled will lose data",
    "unchecked": "{} in flight or scheduled cannot be judged by the registry",
}
NEED_A_REGISTRY = ("will-fail", "lossy", "unchecked")
_OF_PARKED = (*PARKED, "recently-failed", "recently-crashed", "recently-dead", "expiring")
_WAITING = frozenset({State.SCHEDULED, State.RETRYING})
_GRACE = timedelta(minutes=5)
RECENT = timedelta(days=1)
_SOON = timedelta(hours=48)


@dataclass
class Metrics:
    as_of: datetime
    counts: list[Count]
    traffic: list[Traffic]
    values: dict[str, Counter[str | None]]  # each metric, by wire name
    # The metrics of which the store hides some or all, so that their values are lower bounds.
    partial: set[str] = field(default_factory=set)
    verdicts: Counter[Verdict] | None = None
    shortage: str | None = None  # why guards cannot keep the jobs that they refuse
    unserved: list[str] = field(default_factory=list)  # queues
    met: set[tuple[str | None, str | None]] = field(default_factory=set)  # wire names and queues

    def total(self, metric: str) -> int | None:
        """None where it could not be measured. What is unknown is never 0."""
        return overall(metric, self.values[metric]) or (None if metric in self.partial else 0)


def overall(metric: str, values: Counter[str | None]) -> int:
    return max(values.values(), default=0) if metric == OLDEST_READY else values.total()


def measure(store: Store, checker: Checker | None, selection: Selection) -> Metrics:
    now, counts = store.now(), select_counts(store, selection, timed=True, by_queue=True)
    values: dict[str, Counter[str | None]] = {metric: Counter() for metric in METRICS}
    found = Metrics(now, over_queues(counts), store.guard_records.traffic(), values)
    found.met = {(each.wire_name, each.queue) for each in counts}
    _add_counts(found, store)
    _add_late(found, store, selection, counts)
    _add_parked(found, store, selection)
    dropped = select_dropped(store, selection, now - RECENT)
    may_evict, found.shortage = store.memory()
    for name, number, _ in dropped or ():
        values["dropped"][name] += number
    values["evictable"][None] = int(bool(may_evict))
    found.partial |= {
        m for m, got in (("dropped", dropped), ("evictable", may_evict)) if got is None
    }
    _add_verdicts(found, store, checker, selection)
    return found


def _add_verdicts(
    found: Metrics, store: Store, checker: Checker | None, selection: Selection
) -> None:
    values = found.values
    if checker:
        [report] = decode(store, [checker], selection)
        found.verdicts = report.verdicts
        if report.verdicts.keys() == {Verdict.UNCHECKED}:
            found.partial |= {"will-fail", "lossy"}
        for finding in report.findings:
            metric = finding.verdict if finding.verdict in NEED_A_REGISTRY else "will-fail"
            values[metric][finding.wire_name] += finding.count - finding.parked
    else:
        found.partial.update(NEED_A_REGISTRY)
    # Where no registry can say whether the handler is back, the last attempt does.
    for each in found.counts:
        if each.unrouted and (not checker or values["unchecked"][each.wire_name]):
            values["will-fail"][each.wire_name] += each.unrouted


def _add_counts(found: Metrics, store: Store) -> None:
    values = found.values
    for each in found.counts:
        values[each.state][each.wire_name] += each.count
        values["stalled"][each.wire_name] += each.stalled
        if each.state in IN_FLIGHT:
            values["in-flight"][each.wire_name] += each.count
        if each.state is State.READY and each.waiting_since:
            age = int((found.as_of - each.waiting_since).total_seconds())
            values[OLDEST_READY][each.wire_name] = max(age, values[OLDEST_READY][each.wire_name])
        if each.state is State.READY and each.untimed:
            found.partial.add(OLDEST_READY)
    if gaps_in(store, Answer.RUNNING_COUNT):
        found.partial.add(State.RUNNING)
    if not sees_stalls(store):
        found.partial.add("stalled")


def _add_late(found: Metrics, store: Store, selection: Selection, counts: list[Count]) -> None:
    """The counts show where such jobs can be, so a healthy queue is not read again."""

    def add(metric: str, suspects: Iterable[Count], test: Callable[[Job], bool]) -> None:
        if suspects := list(suspects):
            narrow = replace(selection, states=frozenset(each.state for each in suspects))
            if all(each.queue is not None for each in suspects):
                narrow = replace(narrow, queues=frozenset(str(each.queue) for each in suspects))
            found.values[metric].update(j.wire_name for j in select_jobs(store, narrow) if test(j))

    late = found.as_of - _GRACE
    queues = due_queues(counts)
    unserved, in_doubt = map(set, service(store.fleet(), queues) if queues else ((), ()))
    # A job with no time on it cannot be shown to be fresh.
    old = [c for c in counts if c.state is State.READY and (c.untimed or _since(c, late) < late)]
    found.unserved = sorted({str(each.queue) for each in old if each.queue in unserved})
    add(
        "unserved",
        (each for each in old if each.queue in unserved),
        lambda job: (job.due_at or job.enqueued_at or late) <= late,
    )
    if any(each.queue in in_doubt for each in counts if each.state is State.READY):
        found.partial.add("unserved")
    waiting = [each for each in counts if each.state in _WAITING]
    add(
        "overdue",
        (each for each in waiting if _since(each, late) < late),
        lambda job: (job.due_at or late) < late,
    )
    if store.traits.redelivers_after:
        far = found.as_of + store.traits.redelivers_after
        add(
            "will-repeat",
            (each for each in waiting if (each.last_due_at or far) > far),
            lambda job: (job.due_at or far) > far,
        )


def _since(count: Count, otherwise: datetime) -> datetime:
    return count.waiting_since or otherwise


def _add_parked(found: Metrics, store: Store, selection: Selection) -> None:
    values, now = found.values, found.as_of
    parked = PARKED & {each.state for each in found.counts}
    for job in select_jobs(store, replace(selection, states=parked)) if parked else ():
        # A failure with no time on it cannot be shown to be old.
        if job.state is not State.QUARANTINED and now - (job.failed_at or now) < RECENT:
            values[f"recently-{job.state}"][job.wire_name] += 1
            values["recently-crashed"][job.wire_name] += job.reason == "crashed"
        if job.expires_at and job.expires_at - now < _SOON:
            values["expiring"][job.wire_name] += 1
    if gaps_in(store, Answer.PARKED_LIST):
        found.partial.update(_OF_PARKED)
    if values["recently-failed"].total():
        found.partial |= {"recently-crashed", "recently-dead"}
