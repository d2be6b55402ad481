"""Can this handler or upcaster be deleted, and if not, when?"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from jobctl.backends.counting import latest
from jobctl.backends.store import BlindSpot, Store
from jobctl.errors import JobctlError, StoreDown
from jobctl.formats.guard import OTHER_NAMES
from jobctl.model import IN_FLIGHT, PARKED, UNFINISHED, Count, Dropped, Schedule, Selection, State
from jobctl.operations.lookalikes import meant_instead
from jobctl.operations.select import blind_spots, select_dropped, select_schedules
from jobctl.registry.judge import Judge
from jobctl.values import counted, duration, known_keys, spoken

SCHEDULES = "schedules"
UNREADABLE = "unreadable"
IGNORABLE = (*(state for state in State if state in UNFINISHED), SCHEDULES, UNREADABLE)
DEFAULT_QUIET = timedelta(minutes=5)

_EVERY_STATE = frozenset(State)
_WINDOW_SPANS = ("backlog", "scheduled", "retry", "dead", "rollback")
_PAUSE_BETWEEN_PASSES = 0.05
_LONGEST_POLL = 5.0
_LOOK_BACK = timedelta(days=30)  # for dropped jobs


@dataclass(frozen=True)
class Question:
    name: str
    versions: frozenset[int] = frozenset()
    ignore: frozenset[str] = frozenset()
    quiet_for: timedelta = DEFAULT_QUIET
    window: Mapping[str, timedelta] = field(default_factory=dict)
    exact: bool = False


@dataclass
class Drain:
    names: list[str]
    as_of: datetime
    counts: list[Count]
    schedules: list[Schedule]
    last_enqueued_at: datetime | None
    remove_after: datetime | None = None
    decided_by: str | None = None
    lookalikes: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why not
    doubts: list[str] = field(default_factory=list)  # why it cannot be told
    cannot_see: list[str] = field(default_factory=list)

    @property
    def drained(self) -> bool | None:
        return False if self.reasons else None if self.doubts else True

    @property
    def in_flight(self) -> int:
        return sum(each.count for each in self.counts if each.state in IN_FLIGHT)

    @property
    def parked(self) -> int:
        return sum(each.count for each in self.counts if each.state in PARKED)

    @property
    def last_due_at(self) -> datetime | None:
        return latest(*(each.last_due_at for each in self.counts if each.state in IN_FLIGHT))


def read_window(table: object) -> dict[str, timedelta]:
    """The `[window]` settings."""
    spans = known_keys(table, _WINDOW_SPANS, "[window]")
    return {name: duration(span, f"[window] {name}") for name, span in spans.items()}


def drain_status(store: Store, judge: Judge | None, question: Question) -> Drain:
    for _ in range(store.traits.drain_passes - 1):
        if (drain := _look(store, judge, question)).drained is False:
            return drain
        time.sleep(_PAUSE_BETWEEN_PASSES)
    return _look(store, judge, question)


def wait_for_drain(
    store: Store,
    judge: Judge | None,
    question: Question,
    limit: timedelta,
    report: Callable[[Drain], None],
) -> Drain:
    """Ask until the name has been seen idle for the whole quiet period, or time is up."""
    quiet = question.quiet_for.total_seconds()
    idle_since = time.monotonic()
    deadline = idle_since + limit.total_seconds()
    poll = min(_LONGEST_POLL, max(0.2, (quiet or limit.total_seconds()) / 20))
    while True:
        began = time.monotonic()
        try:
            drain = drain_status(store, judge, question)
        except StoreDown:
            # A deploy may restart the store, and what happened meanwhile was not seen.
            if began >= deadline:
                raise
            time.sleep(poll)
            store.renew()
            idle_since = time.monotonic()
            continue
        if drain.counts:
            idle_since = time.monotonic()
        elif drain.drained and began - idle_since < quiet:
            watched = spoken(timedelta(seconds=max(0, began - idle_since)))
            drain.reasons.append(
                f"It has been seen idle for {watched} of the {spoken(question.quiet_for)} "
                "that --quiet-for asks."
            )
        # Waiting settles a lagging replica, but not a mistyped name.
        if drain.drained or (drain.drained is None and drain.lookalikes) or began >= deadline:
            return drain
        report(drain)
        store.renew()
        # Rest at least as long as the count took, to leave a struggling store half its time.
        now = time.monotonic()
        time.sleep(max(0, min(max(poll, now - began), deadline - now)))


def _look(store: Store, judge: Judge | None, question: Question) -> Drain:
    names = frozenset(judge.names_of(question.name) if judge else [question.name])
    wanted = Selection(names=names, versions=question.versions, states=_EVERY_STATE)
    spots = blind_spots(store)
    # Schedules come first: a job that a since removed schedule made is then still counted.
    schedules = [] if SCHEDULES in question.ignore else select_schedules(store, judge, wanted)
    seen, more_spots = store.traces(names)
    # Past a guard's limit on names, any of them may be counted among the others.
    traffic = [each for each in store.traffic() if each.wire_name in (*names, OTHER_NAMES)]
    own = [each for each in seen if wanted.admits_payload(each.wire_name, each.version)]
    states = UNFINISHED - question.ignore
    written = [each for each in traffic if wanted.admits_payload(question.name, each.version)]
    drain = Drain(
        names=sorted(names),
        as_of=store.now(),
        counts=[each for each in own if each.state in states and each.count],
        schedules=schedules,
        last_enqueued_at=latest(
            *(each.last_enqueued_at for each in own), *(each.last_enqueued_at for each in written)
        ),
    )
    _weigh_contents(drain)
    dropped = _weigh_dropped(drain, store, wanted)
    _weigh_time(drain, question)
    _weigh_blind_spots(drain, [*spots, *more_spots], question)
    nameless = sum(e.count - e.orphans for e in seen if e.wire_name is None and e.state in states)
    if nameless and UNREADABLE not in question.ignore:
        drain.doubts.append(
            f"The name of {counted(nameless)} cannot be read, and may be this one. "
            f"Look with `jobctl list`, then add --ignore {UNREADABLE}."
        )
    has_trace = schedules or traffic or dropped or any(each.wire_name in names for each in seen)
    if not has_trace:
        _weigh_lookalikes(drain, store, judge, question)
    return drain


def _weigh_contents(drain: Drain) -> None:
    if drain.in_flight:
        drain.reasons.append(f"{counted(drain.in_flight)} in flight.")
    if stalled := sum(each.stalled for each in drain.counts):
        drain.reasons.append(
            f"{counted(stalled)} stalled under a silent worker: waiting won't help."
        )
    if drain.parked:
        drain.reasons.append(f"{counted(drain.parked)} parked: requeue or discard first.")
    if defined := sum(not each.inferred for each in drain.schedules):
        drain.reasons.append(f"{counted(defined, 'schedule')} will make more jobs.")
    if any(each.inferred for each in drain.schedules):
        drain.doubts.append(
            "This name has recurred, and its schedule is defined in code. Give the application "
            f"as --registry or, once the schedule is gone, add --ignore {SCHEDULES}."
        )


def _weigh_dropped(drain: Drain, store: Store, wanted: Selection) -> list[Dropped]:
    """A job that was dropped a moment ago shows that producers still send its name."""
    try:
        found = select_dropped(store, wanted, drain.as_of - _LOOK_BACK) or []
    except JobctlError as error:
        drain.cannot_see.append(f"Jobs that the queue threw away. {error}")
        return []
    dropped = [each for each in found if each.wire_name]
    for name, number, last in dropped:
        drain.last_enqueued_at = latest(drain.last_enqueued_at, last)
        when = f", the last {spoken(drain.as_of - last)} ago" if last else ""
        what = f"{counted(number)} named {name} that the queue dropped{when}."
        drain.cannot_see.append(f"{what} They cannot be requeued.")
    return dropped


def _weigh_time(drain: Drain, question: Question) -> None:
    last = drain.last_enqueued_at
    if last and question.quiet_for and drain.as_of - last < question.quiet_for:
        drain.reasons.append(
            f"A job was enqueued {spoken(drain.as_of - last)} ago, within the quiet period of "
            f"{spoken(question.quiet_for)}: producers may still be writing."
        )
    ends = [(drain.last_due_at, "last due time")] if drain.last_due_at else []
    if question.window and last:
        longest = max(question.window, key=question.window.__getitem__)
        closes = last + question.window[longest]
        ends.append((closes, f"window.{longest}"))
        if closes > drain.as_of:
            drain.reasons.append(
                f"The {longest} window of {spoken(question.window[longest])} from the last "
                f"enqueue is open for another {spoken(closes - drain.as_of)}."
            )
    elif question.window:
        drain.cannot_see.append("The last enqueue has left no trace, so [window] has no start.")
    if ends:
        drain.remove_after, drain.decided_by = max(ends)


def _weigh_blind_spots(drain: Drain, spots: list[BlindSpot], question: Question) -> None:
    drain.cannot_see.append("Code that still enqueues this name, but has not done so lately.")
    for spot in dict.fromkeys(spots):
        text = str(spot)
        if (
            spot.hides in ("running", SCHEDULES, "recent", "lag")
            and spot.hides not in question.ignore
        ):
            drain.doubts.append(text)
        elif spot.hides in ("other", "parked"):
            drain.cannot_see.append(text)


def _weigh_lookalikes(drain: Drain, store: Store, judge: Judge | None, question: Question) -> None:
    drain.cannot_see.append("Any trace of this name: the store has none, so check its spelling.")
    if question.exact:
        return
    drain.lookalikes = meant_instead(store, judge, question.name)
    if drain.lookalikes:
        drain.doubts.append(
            f"The store has no trace of this name, but has of {', '.join(drain.lookalikes)}. "
            "If the name is right, add --exact."
        )
