"""Can this handler or upcaster be deleted, and if not, when?"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from jobctl.backends.counting import latest, nameless, over_queues
from jobctl.backends.evidence import Gap
from jobctl.backends.store import Store, Traits
from jobctl.backends.wording import RECLAIMED
from jobctl.errors import JobctlError, StoreDown
from jobctl.formats.guard import OTHER_NAMES
from jobctl.model import IN_FLIGHT, PARKED, UNFINISHED, Count, Dropped, Schedule, Selection, State
from jobctl.operations.lookalikes import meant_instead
from jobctl.operations.select import hidden, is_pattern, select_dropped, select_schedules
from jobctl.registry.judge import Judge
from jobctl.values import counted, duration, known_keys, spoken

SCHEDULES, UNREADABLE, UNSEEN = "schedules", "unreadable", "unseen"
IGNORABLE = (*(state for state in State if state in UNFINISHED), SCHEDULES, UNREADABLE, UNSEEN)
DEFAULT_QUIET = timedelta(minutes=5)

_WINDOW_SPANS = ("backlog", "scheduled", "retry", "dead", "rollback")
_PAUSE_BETWEEN_PASSES = 0.05
_LONGEST_POLL = 5.0
_LOOK_BACK = timedelta(days=30)  # for dropped jobs
_IDLE_PRODUCERS = "Code that still enqueues this name, but has not done so lately."
_NO_PATTERNS = "A drain takes no pattern. Ask about each name, or add --exact if this is one."


@dataclass(frozen=True)
class Terms:
    """What counts as drained."""

    ignore: frozenset[str] = frozenset()
    quiet_for: timedelta = DEFAULT_QUIET
    window: Mapping[str, timedelta] = field(default_factory=dict)


@dataclass(frozen=True)
class Question:
    name: str
    versions: frozenset[int] = frozenset()
    exact: bool = False  # the name is not mistyped, however like another it is


@dataclass
class Drain:
    question: Question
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
    def exit_code(self) -> int:
        return 1 if self.reasons else 3 if self.doubts else 0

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


def drain_status(
    store: Store, judge: Judge | None, questions: Sequence[Question], terms: Terms
) -> list[Drain]:
    """The answers, in order. Each is the worst of all the looks that the store needs."""
    answers: dict[Question, Drain] = {}
    for number in range(store.traits.drain_passes):
        if not (open_ones := [q for q in questions if not (q in answers and answers[q].reasons)]):
            break
        time.sleep(_PAUSE_BETWEEN_PASSES if number else 0)
        look = _Look(store, judge, open_ones, terms)
        for drain in map(look.answer, open_ones):
            if not drain.drained or answers.setdefault(drain.question, drain).drained:
                answers[drain.question] = drain
    return [answers[each] for each in questions]


def wait_for_drain(
    store: Store,
    judge: Judge | None,
    question: Question,
    terms: Terms,
    limit: timedelta,
    report: Callable[[Drain], None],
) -> Drain:
    """Ask until the name has been seen idle for the whole quiet period, or time is up."""
    quiet = terms.quiet_for.total_seconds()
    idle_since = time.monotonic()
    deadline = idle_since + limit.total_seconds()
    poll = min(_LONGEST_POLL, max(0.2, (quiet or limit.total_seconds()) / 20))
    while True:
        began = time.monotonic()
        try:
            [drain] = drain_status(store, judge, [question], terms)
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
                f"It has been seen idle for {watched} of the {spoken(terms.quiet_for)} "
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


class _Look:
    """One read of the store, for any number of questions."""

    def __init__(
        self, store: Store, judge: Judge | None, questions: Sequence[Question], terms: Terms
    ) -> None:
        self._store, self._judge, self._terms = store, judge, terms
        self._names = {q: self._names_of(q.name) for q in questions}
        wanted = Selection(names=frozenset().union(*self._names.values()))
        self._spots = hidden(store, "lag", "recent", "others", SCHEDULES)
        # Schedules come first: a job that a since removed schedule made is then still counted.
        is_asked = SCHEDULES not in terms.ignore
        self._schedules = select_schedules(store, judge, wanted) if is_asked else []
        seen, self._places = store.traces(wanted.names)
        self._seen, self._traffic, self._now = over_queues(seen), store.traffic(), store.now()
        self._dropped: list[Dropped] = []
        self._unread: list[Gap] = []
        try:
            self._dropped = select_dropped(store, wanted, self._now - _LOOK_BACK) or []
        except JobctlError as error:
            self._unread = [Gap("Jobs that the queue threw away were not read.", str(error))]

    def _names_of(self, name: str) -> Sequence[str]:
        """With its aliases, and any stored import path that leads to the same function."""
        if not (judge := self._judge):
            return [name]

        def leads_here(other: str) -> bool:
            # A name from the store is imported only if it could be a move or a rename.
            is_near = not set(other.rsplit(".", 1)).isdisjoint(name.rsplit(".", 1))
            return is_near and getattr(judge.parts(other)[0], "defined_as", None) == name

        stored = filter(leads_here, self._stored_names) if leads_here(name) else ()
        return list(dict.fromkeys([*judge.names_of(name), *stored]))

    @cached_property
    def _stored_names(self) -> list[str]:
        counts = self._store.counts(Selection(states=frozenset(State)))
        schedules = select_schedules(self._store, self._judge, Selection(), unread=[])
        names = {each.wire_name for found in (counts, schedules) for each in found}
        return sorted(filter(None, names))

    def answer(self, question: Question) -> Drain:
        names, ignore = frozenset(self._names[question]), self._terms.ignore
        admits = Selection(names=names, versions=question.versions).admits_payload
        own = [each for each in self._seen if admits(each.wire_name, each.version)]
        # Past a guard's limit on names, any of them may be counted among the others.
        traffic = [each for each in self._traffic if each.wire_name in (*names, OTHER_NAMES)]
        dropped = [each for each in self._dropped if each.wire_name in names]
        states = UNFINISHED - ignore
        drain = Drain(
            question,
            names=sorted(names),
            as_of=self._now,
            counts=[each for each in own if each.state in states and each.count],
            schedules=[
                each
                for each in self._schedules
                if admits(each.wire_name, None if each.inferred else each.version)
            ],
            # A job that was dropped a moment ago shows that producers still send its name.
            last_enqueued_at=latest(
                *(each.last_enqueued_at for each in own),
                *(each.last_enqueued_at for each in traffic if admits(question.name, each.version)),
                *(each.last_at for each in dropped),
            ),
        )
        takes_code = any(gap.is_in_code for gap in self._places.schedules)
        _weigh_contents(drain, self._store.traits, takes_code=takes_code)
        _weigh_time(drain, self._terms)
        drain.doubts += (str(spot) for spot in self._spots if spot.hides == "lag")
        for gap in dict.fromkeys([*self._gaps(names), *self._window_gaps(drain)]):
            if gap.step and UNSEEN not in ignore:
                drain.doubts.append(str(gap))
            else:
                drain.cannot_see.append(gap.what)
        # It may be a setting that was made long ago.
        if left_out := ignore - {UNSEEN}:
            drain.cannot_see.append(f"What `ignore` leaves out: {', '.join(sorted(left_out))}.")
        drain.cannot_see.append(_IDLE_PRODUCERS)
        drain.cannot_see += (
            f"{counted(number)} named {name} that the queue dropped." for name, number, _ in dropped
        )
        if UNREADABLE not in ignore and (number := nameless(self._seen, states)):
            drain.doubts.append(
                f"The name of {counted(number)} cannot be read, and may be this one. "
                f"Look with `jobctl list`, then add --ignore {UNREADABLE}."
            )
        has_jobs = any(each.wire_name in names for each in self._seen)
        was_counted = any(each.wire_name in names for each in traffic)
        if not (drain.schedules or has_jobs or was_counted or dropped or question.exact):
            if is_pattern(question.name):
                drain.doubts.append(_NO_PATTERNS)
            _weigh_lookalikes(drain, meant_instead(self._store, self._judge, question.name))
        return drain

    def _gaps(self, names: frozenset[str]) -> Iterator[Gap]:
        """Of the places that matter on these terms, those that were not seen into."""
        places, ignore = self._places, self._terms.ignore
        of_spots = {
            kind: [Gap(spot.what, spot.remedy) for spot in self._spots if spot.hides == kind]
            for kind in ("recent", "others", SCHEDULES)
        }
        yield from (*of_spots["recent"], *of_spots["others"], *places.queues)
        if State.RUNNING not in ignore:
            yield from places.workers
        if State.BLOCKED not in ignore:
            yield from places.other_jobs
        if SCHEDULES not in ignore:
            has_code = self._judge and all(map(self._judge.has_schedules_of, names))
            yield from of_spots[SCHEDULES]
            yield from (gap for gap in places.schedules if not (gap.is_in_code and has_code))
        if self._terms.quiet_for:
            began = self._now - self._terms.quiet_for
            yield from (gap for gap in places.producers if not gap.until or gap.until > began)
            yield from self._unread

    def _window_gaps(self, drain: Drain) -> Iterator[Gap]:
        """A guard that counts enqueues would have seen one. Anything else may have forgotten it."""
        if self._terms.window and not drain.last_enqueued_at:
            step = None if self._traffic else f"If it has closed, add --ignore {UNSEEN}."
            yield Gap("The last enqueue has left no trace, so [window] has no start.", step)


def _weigh_contents(drain: Drain, traits: Traits, *, takes_code: bool) -> None:
    if drain.in_flight:
        drain.reasons.append(f"{counted(drain.in_flight)} in flight.")
    if stalled := sum(each.stalled for each in drain.counts):
        advice = f" {RECLAIMED}" * traits.reclaims
        drain.reasons.append(f"{counted(stalled)} stalled under a silent worker.{advice}")
    if drain.parked:
        drain.reasons.append(f"{counted(drain.parked)} parked: requeue or discard first.")
    if defined := sum(not each.inferred for each in drain.schedules):
        drain.reasons.append(f"{counted(defined, 'schedule')} will make more jobs.")
    if any(each.inferred for each in drain.schedules):
        first = "Give the application as --registry or, once" if takes_code else "Once"
        drain.doubts.append(
            "This name has recurred, and its schedule is defined in code. "
            f"{first} the schedule is gone, add --ignore {SCHEDULES}."
        )


def _weigh_time(drain: Drain, terms: Terms) -> None:
    last = drain.last_enqueued_at
    if last and terms.quiet_for and drain.as_of - last < terms.quiet_for:
        drain.reasons.append(
            f"A job was enqueued {spoken(drain.as_of - last)} ago, within the quiet period of "
            f"{spoken(terms.quiet_for)}: producers may still be writing."
        )
    ends = [(drain.last_due_at, "last due time")] if drain.last_due_at else []
    if terms.window and last:
        longest = max(terms.window, key=terms.window.__getitem__)
        closes = last + terms.window[longest]
        ends.append((closes, f"window.{longest}"))
        if closes > drain.as_of:
            drain.reasons.append(
                f"The {longest} window of {spoken(terms.window[longest])} from the last "
                f"enqueue is open for another {spoken(closes - drain.as_of)}."
            )
    if ends:
        drain.remove_after, drain.decided_by = max(ends)


def _weigh_lookalikes(drain: Drain, lookalikes: list[str]) -> None:
    drain.lookalikes = lookalikes
    if lookalikes:
        drain.doubts.insert(
            0,
            f"The store has no trace of this name, but has of {', '.join(lookalikes)}. "
            "If the name is right, add --exact.",
        )
    else:
        drain.cannot_see.append("Any trace of this name, so check its spelling.")
