"""The metrics of `check`: one table that defines them, and the code that measures them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import IntEnum

from jobctl.backends.counting import over_queues
from jobctl.backends.gaps import Answer, Gap, Unseen
from jobctl.backends.recent import Sighting
from jobctl.backends.store import Store
from jobctl.common.batches import job_batches
from jobctl.model import (
    IN_FLIGHT,
    PARKED,
    Count,
    Job,
    Selection,
    SkipReason,
    State,
    Traffic,
    Verdict,
)
from jobctl.operations.decode import Report, VerdictGroup, decode
from jobctl.operations.filters import (
    UnreadablePayloads,
    gaps_in,
    sees_stalls,
    select_counts,
    select_dropped,
    select_jobs,
)
from jobctl.operations.recent import RecentTraffic, check_sightings
from jobctl.operations.unserved_queues import due_queues, paused_queues, queue_coverage
from jobctl.operations.verdicts import check_jobs
from jobctl.registry.checker import Checker

OLDEST_READY = "oldest-ready"
OLDEST_RUNNING = "oldest-running"
NEED_A_REGISTRY = ("will-fail", "stranded", "lossy", "unchecked")
RECENT = timedelta(days=1)
_SOON = timedelta(hours=48)
_GRACE = timedelta(minutes=5)
_WAITING = frozenset({State.SCHEDULED, State.RETRYING})
_CANNOT_RUN = frozenset({Verdict.NO_HANDLER, Verdict.UNDECODABLE, Verdict.FUTURE_VERSION})


class Level(IntEnum):
    """The statuses of a Nagios plug-in, and their exit codes."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


@dataclass(frozen=True)
class Metric:
    """All that `check` knows about one metric.

    Give `from_count` or `parked_test` to have it measured. One with neither needs a step of its
    own in `measure`.
    """

    text: str  # the problem, with {} for "2 jobs" or for a duration
    next_step: tuple[str, ...]  # the words of the command to suggest
    default: tuple[Level, float] | None = None  # it alerts at this level above this value
    prometheus: tuple[str, str] | None = None  # the name after `jobctl_`, and the help text
    is_by_name: bool = True  # False for one that is about the whole store
    is_age: bool = False  # it is in seconds, and its total is the greatest of its values
    # How many of the jobs in one row of the store's counts add to it.
    from_count: Callable[[Count], int] | None = None
    # Whether a parked job adds to it, given the store's time.
    parked_test: Callable[[Job, datetime], bool] | None = None


def _state_metric(
    state: State, next_step: tuple[str, ...] = (), default: tuple[Level, float] | None = None
) -> Metric:
    """Return the metric that counts the jobs in one state."""
    return Metric(
        text=f"{{}} {state}",
        next_step=next_step or ("list", "--state", state.value),
        default=default,
        from_count=lambda row: row.count if row.state is state else 0,
    )


def _failed_recently(job: Job, now: datetime) -> bool:
    """Return whether a job failed in the last day. With no time on it, it may have."""
    return job.state is not State.QUARANTINED and now - (job.failed_at or now) < RECENT


def _died_undecodable(job: Job, now: datetime) -> bool:
    """Return whether a job died in the last day of an error that decoding its payload gives."""
    return job.reason == Verdict.UNDECODABLE and _failed_recently(job, now)


METRICS: dict[str, Metric] = {
    "ready": _state_metric(State.READY),
    "scheduled": _state_metric(State.SCHEDULED),
    "retrying": _state_metric(State.RETRYING),
    "running": _state_metric(State.RUNNING),
    "blocked": _state_metric(State.BLOCKED),
    "quarantined": _state_metric(State.QUARANTINED, ("quarantine", "list"), (Level.CRITICAL, 0)),
    "dead": _state_metric(State.DEAD, ("dead", "list")),
    "failed": _state_metric(State.FAILED),
    "in-flight": Metric(
        text="{} in flight",
        next_step=("status",),
        from_count=lambda row: row.count if row.state in IN_FLIGHT else 0,
    ),
    "stalled": Metric(
        text="{} stalled",
        next_step=("list", "--stalled"),
        default=(Level.WARNING, 0),
        prometheus=("stalled_jobs", "Running jobs whose worker has gone silent."),
        from_count=lambda row: row.stalled,
    ),
    OLDEST_READY: Metric(
        text="a ready job has waited for {}",
        next_step=("workers",),
        default=(Level.WARNING, 3600),
        prometheus=("oldest_ready_age_seconds", "How long the oldest ready job has waited."),
        is_age=True,
    ),
    OLDEST_RUNNING: Metric(
        text="a job has been running for {}, and its worker may be gone",
        next_step=("list", "--state", "running"),
        default=(Level.WARNING, 86400),
        prometheus=(
            "oldest_running_age_seconds",
            "How long the oldest job has run whose worker the store cannot judge.",
        ),
        is_age=True,
    ),
    "stuck": Metric(
        text="{} stuck until someone acts",
        next_step=("list", "--state", "ready,scheduled,retrying,blocked"),
        default=(Level.WARNING, 0),
        prometheus=("stuck_jobs", "Unfinished jobs that cannot run until someone acts."),
        from_count=lambda row: row.stuck,
    ),
    "unserved": Metric(
        text="{} due in a queue that no live worker reads",
        next_step=("workers",),
        default=(Level.WARNING, 0),
        prometheus=(
            "unserved_jobs",
            "Jobs due in a paused queue, or for 5 minutes in one that no live worker reads.",
        ),
    ),
    "overdue": Metric(
        text="{} over 5 minutes past the due time",
        next_step=("workers",),
        default=(Level.WARNING, 0),
        prometheus=("overdue_jobs", "Scheduled or retrying jobs over 5 minutes past their time."),
    ),
    "will-repeat": Metric(
        text="{} due beyond the visibility timeout, and so to run more than once",
        next_step=("list", "--state", "scheduled,retrying"),
        default=(Level.WARNING, 0),
        prometheus=("will_repeat_jobs", "Jobs due further ahead than the visibility timeout."),
    ),
    "recently-failed": Metric(
        text="{} failed in the last day",
        next_step=("list", "--state", "failed", "--since", "1d"),
        default=(Level.WARNING, 0),
        prometheus=("recently_failed_jobs", "Jobs that became failed in the last day."),
        parked_test=lambda job, now: job.state is State.FAILED and _failed_recently(job, now),
    ),
    "recently-crashed": Metric(
        text="{} crashed in the last day",
        next_step=("dead", "list", "--since", "1d"),
        default=(Level.WARNING, 0),
        prometheus=("recently_crashed_jobs", "Jobs that crashed in the last day."),
        parked_test=lambda job, now: job.reason == "crashed" and _failed_recently(job, now),
    ),
    "recently-dead": Metric(
        text="{} died in the last day",
        next_step=("dead", "list", "--since", "1d"),
        prometheus=("recently_dead_jobs", "Jobs that became dead in the last day."),
        parked_test=lambda job, now: job.state is State.DEAD and _failed_recently(job, now),
    ),
    "expiring": Metric(
        text="{} parked and due to be purged within 48 hours",
        next_step=("list", "--state", "quarantined,dead,failed"),
        default=(Level.WARNING, 0),
        prometheus=("expiring_jobs", "Parked jobs that the store will purge within 48 hours."),
        parked_test=lambda job, now: job.expires_at is not None and job.expires_at - now < _SOON,
    ),
    "dropped": Metric(
        text="{} thrown away by the queue in the last day",
        next_step=("doctor",),
        default=(Level.CRITICAL, 0),
        prometheus=("dropped_jobs", "Jobs that the queue threw away in the last day."),
    ),
    "stranded": Metric(
        text="{} failed in the last day, and will not decode",
        next_step=("decode", "--state", "dead,failed", "--since", "1d"),
        default=(Level.CRITICAL, 0),
        prometheus=(
            "stranded_jobs",
            "Jobs that became dead or failed in the last day, and will not decode.",
        ),
        parked_test=_died_undecodable,  # a registry's verdicts replace this count
    ),
    "evictable": Metric(
        text="the store may evict jobs when its memory is full",
        next_step=("doctor",),
        default=(Level.WARNING, 0),
        prometheus=("evictable", "1 if the store may evict jobs."),
        is_by_name=False,
    ),
    "will-fail": Metric(
        text="{} in flight or scheduled will not decode",
        next_step=("decode",),
        default=(Level.CRITICAL, 0),
        prometheus=("will_fail_jobs", "Jobs in flight and schedules that will not decode."),
    ),
    "lossy": Metric(
        text="{} in flight or scheduled will lose data",
        next_step=("decode",),
        default=(Level.WARNING, 0),
        prometheus=("lossy_jobs", "Jobs in flight and schedules that decode but lose data."),
    ),
    "unchecked": Metric(
        text="{} in flight or scheduled cannot be judged by the registry",
        next_step=("decode",),
    ),
}


@dataclass
class Measurements:
    """The measured value of every metric, and the counts that they came from."""

    as_of: datetime
    counts: list[Count]
    traffic: list[Traffic]
    values: dict[str, Counter[str | None]]  # each metric, by wire name
    # The metrics of which the store hides some or all, so that their values are lower bounds.
    partial: set[str] = field(default_factory=set)
    verdicts: Counter[Verdict] | None = None
    findings: list[VerdictGroup] = field(default_factory=list)  # every verdict but `ok`
    shortage: str | None = None  # why guards cannot keep the jobs that they refuse
    unserved: list[str] = field(default_factory=list)  # queues, each marked if it is paused
    workers_gap: Gap | None = None  # why it is not known whether anybody takes the ready jobs
    failing_parked: int = 0  # parked jobs of any age that do not decode in full
    unreadable: UnreadablePayloads = field(default_factory=UnreadablePayloads)
    # The wire name and queue of the jobs that the filters took.
    matched: set[tuple[str | None, str | None]] = field(default_factory=set)

    def total(self, metric: str) -> int | None:
        """Return a metric's value over all names, or None if it could not be measured."""
        return overall(metric, self.values[metric]) or (None if metric in self.partial else 0)


def overall(metric: str, values: Counter[str | None]) -> int:
    """Combine a metric's values by wire name: the maximum of ages, and the sum of counts."""
    return max(values.values(), default=0) if METRICS[metric].is_age else values.total()


def measure(store: Store, checker: Checker | None, selection: Selection) -> Measurements:
    """Read the store and measure every metric for the selected jobs."""
    now, unreadable = store.now(), UnreadablePayloads()
    counts = select_counts(store, selection, unreadable.add, timed=True, by_queue=True)
    values: dict[str, Counter[str | None]] = {metric: Counter() for metric in METRICS}
    found = Measurements(now, over_queues(counts), store.guard_records.traffic(), values)
    found.matched = {(each.wire_name, each.queue) for each in counts}
    found.unreadable = unreadable
    _add_counts(found, store)
    _add_oldest_running(found, store)
    _add_unserved(found, store, selection, counts)
    _add_mistimed(found, store, selection, counts)
    _add_parked(found, store, selection)
    dropped = select_dropped(store, selection, now - RECENT)
    may_evict, found.shortage = store.memory()
    for name, number, _ in dropped or ():
        values["dropped"][name] += number
    values["evictable"][None] = int(bool(may_evict))
    if dropped is None or any(gap.unseen is Unseen.STORED_RESULTS for gap in store.evidence().gaps):
        found.partial.add("dropped")
    if may_evict is None:
        found.partial.add("evictable")
    _add_verdicts(found, store, checker, selection)
    return found


def _add_verdicts(
    found: Measurements, store: Store, checker: Checker | None, selection: Selection
) -> None:
    """Measure `will-fail`, `stranded`, `lossy` and `unchecked` by decoding the jobs."""
    values = found.values
    if checker:
        [report] = decode(store, [checker], selection)
        found.verdicts, found.findings = report.verdicts, report.findings
        if report.verdicts.keys() == {Verdict.UNCHECKED}:
            found.partial |= {"will-fail", "lossy"}
        for finding in report.findings:
            metric = finding.verdict if finding.verdict in NEED_A_REGISTRY else "will-fail"
            values[metric][finding.wire_name] += finding.count - finding.parked
            if finding.verdict is not Verdict.UNCHECKED:
                found.failing_parked += finding.parked
        _add_stranded(found, store, checker, selection, report)
        _add_deleted_failures(found, store, checker, selection)
    else:
        found.partial.update(NEED_A_REGISTRY)
    # Where no registry can say whether a job will run now, its last attempt does.
    for each in found.counts:
        failing = each.unrouted + each.undecodable
        if failing and (not checker or values["unchecked"][each.wire_name]):
            values["will-fail"][each.wire_name] += failing


def _add_stranded(
    found: Measurements, store: Store, checker: Checker, selection: Selection, report: Report
) -> None:
    """Measure `stranded`: recent failures that the registry cannot route or decode.

    Only the names that have a finding in `report` are read again, to learn when they failed.
    """
    found.values["stranded"].clear()
    suspects = {each.wire_name for each in report.parked_findings}
    states = {State.DEAD, State.FAILED} & {each.state for each in found.counts}
    if not (suspects and states):
        return
    narrow = replace(selection, states=frozenset(states))
    if None not in suspects:
        narrow = replace(narrow, names=frozenset(filter(None, suspects)))
    recent = (
        job
        for job in select_jobs(store, narrow)
        if _failed_recently(job, found.as_of) and job.obstacle is not SkipReason.MISSING
    )
    for jobs in job_batches(recent):
        for job, result in zip(jobs, check_jobs(store, checker, jobs), strict=True):
            if result.verdict in _CANNOT_RUN:
                found.values["stranded"][job.wire_name] += 1
            elif result.verdict is Verdict.UNCHECKED:
                found.partial.add("stranded")
                if _died_undecodable(job, found.as_of):
                    found.values["stranded"][job.wire_name] += 1


def _add_deleted_failures(
    found: Measurements, store: Store, checker: Checker, selection: Selection
) -> None:
    """Add to `dropped` the jobs that failed and were deleted, and whose name has no handler."""
    numbers = {
        name: number
        for name, number, _ in store.dropped(found.as_of - RECENT).failed
        if name and (not selection.names or name in selection.names)
    }
    if not numbers:
        return
    sightings = [Sighting(name, None, None, found.as_of) for name in numbers]
    for sighting, result in check_sightings(store, checker, RecentTraffic((), (), sightings, ())):
        if result.verdict is Verdict.NO_HANDLER:
            found.values["dropped"][sighting.wire_name] += numbers[sighting.wire_name]


def _add_oldest_running(found: Measurements, store: Store) -> None:
    """Measure `oldest-running`. Where the store shows every stalled job, no job counts."""
    if sees_stalls(store):
        return
    ages = found.values[OLDEST_RUNNING]
    if State.RUNNING in found.partial:
        found.partial.add(OLDEST_RUNNING)
    for each in found.counts:
        if each.state is not State.RUNNING:
            continue
        if each.running_since:
            age = int((found.as_of - each.running_since).total_seconds())
            ages[each.wire_name] = max(age, ages[each.wire_name])
        else:
            found.partial.add(OLDEST_RUNNING)


def _add_counts(found: Measurements, store: Store) -> None:
    """Measure `oldest-ready`, and each metric that has a `from_count`."""
    values = found.values
    for each in found.counts:
        for name, metric in METRICS.items():
            if metric.from_count and (number := metric.from_count(each)):
                values[name][each.wire_name] += number
        # Prometheus gets a 0 for each name that has no stalled job.
        values["stalled"].setdefault(each.wire_name, 0)
        if each.state is State.READY and each.waiting_since:
            age = int((found.as_of - each.waiting_since).total_seconds())
            values[OLDEST_READY][each.wire_name] = max(age, values[OLDEST_READY][each.wire_name])
        if each.state is State.READY and each.untimed:
            found.partial.add(OLDEST_READY)
    if gaps_in(store, Answer.RUNNING_COUNT):
        found.partial.add(State.RUNNING)
    if gaps_in(store, Answer.STUCK_COUNT):
        found.partial.add("stuck")
    if not sees_stalls(store):
        found.partial.add("stalled")


def _count_matching(
    store: Store, selection: Selection, suspects: list[Count], test: Callable[[Job], bool]
) -> Counter[str | None]:
    """Count by wire name the jobs that pass `test`, in the states and queues of `suspects`.

    With no suspects nothing is read, so a healthy queue is not read twice.
    """
    if not suspects:
        return Counter()
    narrow = replace(selection, states=frozenset(each.state for each in suspects))
    if all(each.queue is not None for each in suspects):
        narrow = replace(narrow, queues=frozenset(str(each.queue) for each in suspects))
    return Counter(job.wire_name for job in select_jobs(store, narrow) if test(job))


def _add_unserved(
    found: Measurements, store: Store, selection: Selection, counts: list[Count]
) -> None:
    """Measure `unserved`: jobs due in a paused queue, or for a while in one with no live worker."""
    if not (queues := due_queues(counts)):
        return
    late = found.as_of - _GRACE
    fleet = store.fleet()
    unserved, in_doubt, paused = map(set, queue_coverage(fleet, queues, paused_queues(store)))
    ready = [each for each in counts if each.state is State.READY]
    # A job with no time on it cannot be shown to be fresh.
    old = [each for each in ready if each.untimed or _has_waited_since(each, late)]
    suspects = [each for each in old if each.queue in unserved]
    found.unserved = [f"{queue} is paused" for queue in sorted(paused)]
    found.unserved += sorted({str(each.queue) for each in suspects})
    found.values["unserved"] = _count_matching(
        store, selection, suspects, lambda job: (job.due_at or job.enqueued_at or late) <= late
    )
    # The grace is for workers that restart. A pause does not end by itself.
    for each in ready:
        if each.queue in paused:
            found.values["unserved"][each.wire_name] += each.count
    if any(each.queue in in_doubt for each in ready):
        found.partial.add("unserved")
        found.workers_gap = fleet.gap
    if gaps_in(store, Answer.PAUSED_LIST):
        found.partial.add("unserved")


def _add_mistimed(
    found: Measurements, store: Store, selection: Selection, counts: list[Count]
) -> None:
    """Measure `overdue` and `will-repeat`: jobs whose due time is long past, or too far ahead."""
    late = found.as_of - _GRACE
    waiting = [each for each in counts if each.state in _WAITING]
    suspects = [each for each in waiting if _has_waited_since(each, late)]
    found.values["overdue"] = _count_matching(
        store, selection, suspects, lambda job: (job.due_at or late) < late
    )
    if store.traits.redelivers_after:
        far = found.as_of + store.traits.redelivers_after
        suspects = [each for each in waiting if (each.last_due_at or far) > far]
        found.values["will-repeat"] = _count_matching(
            store, selection, suspects, lambda job: (job.due_at or far) > far
        )


def _has_waited_since(count: Count, time: datetime) -> bool:
    return count.waiting_since is not None and count.waiting_since < time


def _add_parked(found: Measurements, store: Store, selection: Selection) -> None:
    """Measure each metric that has a `parked_test`, in one pass over the parked jobs."""
    values, now = found.values, found.as_of
    tests = {name: metric.parked_test for name, metric in METRICS.items() if metric.parked_test}
    if states := PARKED & {each.state for each in found.counts}:
        for job in select_jobs(store, replace(selection, states=states)):
            for name, test in tests.items():
                if test(job, now):
                    values[name][job.wire_name] += 1
    # Prometheus gets a 0 for each name whose recent failures were not crashes.
    for wire_name in (*values["recently-failed"], *values["recently-dead"]):
        values["recently-crashed"].setdefault(wire_name, 0)
    if gaps_in(store, Answer.PARKED_LIST):
        found.partial.update(PARKED, tests, ["stranded"])
    if values["recently-failed"].total():
        found.partial |= {"recently-crashed", "recently-dead"}
