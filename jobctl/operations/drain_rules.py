"""The rules that decide "drained", "not drained" or "cannot tell" from one read of the store."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cached_property

from jobctl.backends.counting import count_nameless, latest, over_queues
from jobctl.backends.gaps import Answer, Gap, Unseen
from jobctl.backends.shared_messages import RECLAIMED
from jobctl.backends.store import Store
from jobctl.common.formatting import format_duration, pluralize
from jobctl.errors import JobctlError
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import UNFINISHED, Dropped, Selection, State
from jobctl.operations.drain_model import SCHEDULES, UNREADABLE, UNSEEN, Drain, Question, Terms
from jobctl.operations.filters import is_pattern, select_dropped, select_schedules
from jobctl.operations.typo_suggestions import meant_instead
from jobctl.registry.checker import Checker

_DROPPED_WITHIN = timedelta(days=30)
_IDLE_PRODUCERS = "Code that still enqueues this name, but has not done so lately."
_NO_PATTERNS = "A drain takes no pattern. Ask about each name, or add --exact if this is one."

# The word of --ignore that makes a kind of gap beside the point.
_WAIVED_BY: dict[Unseen, str] = {
    Unseen.WORKERS: State.RUNNING,
    Unseen.RUNNING_JOBS: State.RUNNING,
    Unseen.FOLLOW_UP_JOBS: State.BLOCKED,
    Unseen.SCHEDULES: SCHEDULES,
    Unseen.STORED_SCHEDULES: SCHEDULES,
}


class StoreSnapshot:
    """One read of the store, from which any number of questions are answered."""

    def __init__(
        self, store: Store, checker: Checker | None, questions: Sequence[Question], terms: Terms
    ) -> None:
        self._store, self._checker, self._terms = store, checker, terms
        self._names = {question: self._with_aliases(question.name) for question in questions}
        wanted = Selection(names=frozenset().union(*self._names.values()))
        store.evidence()  # a replica gets its moment to catch up before anything is read
        # Schedules come first: a job that a since removed schedule made is then still counted.
        self._schedules = []
        if SCHEDULES not in terms.ignore:
            self._schedules = select_schedules(store, checker, wanted)
        counts, gaps = store.evidence(wanted.names)
        self._counts, self._gaps = over_queues(counts), list(gaps)
        self._traffic, self._now = store.guard_records.traffic(), store.now()
        self._dropped: list[Dropped] = []
        try:
            self._dropped = select_dropped(store, wanted, self._now - _DROPPED_WITHIN) or []
        except JobctlError as error:
            what = "Jobs that the queue threw away were not read."
            self._gaps.append(Gap(Unseen.RECENT_ENQUEUES, what, str(error)))

    def answer(self, question: Question) -> Drain:
        """Apply every rule to one question. It is drained if none adds a reason or a doubt."""
        drain = self._collect(question)
        self._check_jobs(drain)
        self._check_schedules(drain)
        self._check_quiet_period(drain)
        self._check_window(drain)
        self._check_gaps(drain)
        self._list_blind_spots(drain)
        self._check_unreadable_names(drain)
        self._check_spelling(drain)
        return drain

    def _with_aliases(self, name: str) -> frozenset[str]:
        """Return the name, its aliases, and any stored import path of the same function."""
        if not (checker := self._checker):
            return frozenset([name])

        def leads_here(other: str) -> bool:
            # A name from the store is imported only if it could be a move or a rename.
            is_near = not set(other.rsplit(".", 1)).isdisjoint(name.rsplit(".", 1))
            return (
                is_near
                and getattr(checker.handler_and_contract(other)[0], "defined_as", None) == name
            )

        stored = filter(leads_here, self._stored_names) if leads_here(name) else ()
        return frozenset([*checker.names_of(name), *stored])

    @cached_property
    def _stored_names(self) -> list[str]:
        counts = self._store.counts(Selection(states=frozenset(State)))
        schedules = select_schedules(self._store, self._checker, Selection(), unread=[])
        names = {each.wire_name for found in (counts, schedules) for each in found}
        return sorted(filter(None, names))

    def _collect(self, question: Question) -> Drain:
        """Start an answer with the jobs, schedules and last enqueue that match the question."""
        names = self._names[question]
        matches = Selection(names=names, versions=question.versions).admits_payload
        counts = [each for each in self._counts if matches(each.wire_name, each.version)]
        enqueues = [each.last_enqueued_at for each in counts]
        for each in self._traffic:
            # Past a guard's limit on names, any of them may be counted among the others.
            if each.wire_name in (*names, OTHER_NAMES) and matches(question.name, each.version):
                enqueues.append(each.last_enqueued_at)
        # A job that was dropped a moment ago shows that producers still send its name.
        enqueues += (each.last_at for each in self._dropped if each.wire_name in names)
        states = UNFINISHED - self._terms.ignore
        return Drain(
            question,
            names=sorted(names),
            as_of=self._now,
            counts=[each for each in counts if each.state in states and each.count],
            schedules=[
                each
                for each in self._schedules
                if matches(each.wire_name, None if each.inferred else each.version)
            ],
            last_enqueued_at=latest(*enqueues),
        )

    def _check_jobs(self, drain: Drain) -> None:
        """Say no while any job is in flight, stalled or parked."""
        if drain.in_flight:
            drain.reasons.append(f"{pluralize(drain.in_flight)} in flight.")
        if stalled := sum(each.stalled for each in drain.counts):
            reason = f"{pluralize(stalled)} stalled under a silent worker."
            if self._store.traits.reclaims:
                reason += f" {RECLAIMED}"
            drain.reasons.append(reason)
        if drain.parked:
            drain.reasons.append(f"{pluralize(drain.parked)} parked: requeue or discard first.")

    def _check_schedules(self, drain: Drain) -> None:
        """Say no to a schedule that is defined, and doubt one that the store only hints at."""
        if defined := sum(not each.inferred for each in drain.schedules):
            drain.reasons.append(f"{pluralize(defined, 'schedule')} will make more jobs.")
        if any(each.inferred for each in drain.schedules):
            code_settles_it = any(gap.is_in_code for gap in self._gaps)
            first = "Give the application as --registry or, once" if code_settles_it else "Once"
            drain.doubts.append(
                "This name has recurred, and its schedule is defined in code. "
                f"{first} the schedule is gone, add --ignore {SCHEDULES}."
            )

    def _check_quiet_period(self, drain: Drain) -> None:
        """Say no if a job was enqueued within --quiet-for."""
        last, quiet_for = drain.last_enqueued_at, self._terms.quiet_for
        if last and quiet_for and drain.as_of - last < quiet_for:
            drain.reasons.append(
                f"A job was enqueued {format_duration(drain.as_of - last)} ago, within the "
                f"quiet period of {format_duration(quiet_for)}: producers may still be writing."
            )

    def _check_window(self, drain: Drain) -> None:
        """Say no while the longest `[window]` is open, and work out `remove_after`."""
        window = self._terms.window
        ends = [(drain.last_due_at, "last due time")] if drain.last_due_at else []
        if window and drain.last_enqueued_at:
            longest = max(window, key=window.__getitem__)
            closes = drain.last_enqueued_at + window[longest]
            ends.append((closes, f"window.{longest}"))
            if closes > drain.as_of:
                drain.reasons.append(
                    f"The {longest} window of {format_duration(window[longest])} from the last "
                    f"enqueue is open for another {format_duration(closes - drain.as_of)}."
                )
        if ends:
            drain.remove_after, drain.decided_by = max(ends)

    def _check_gaps(self, drain: Drain) -> None:
        """Doubt the answer for each gap that a step can settle, and mention the others."""
        for gap in dict.fromkeys(self._open_gaps(drain)):
            if self._terms.is_blocked_by(gap):
                drain.doubts.append(str(gap))
            else:
                drain.cannot_see.append(gap.what)

    def _open_gaps(self, drain: Drain) -> Iterator[Gap]:
        """Yield the gaps that matter to this question, on these terms."""
        yield from (gap for gap in self._gaps if self._matters(gap, drain))
        if self._terms.window and not drain.last_enqueued_at:
            # A guard that counts enqueues would have seen one. Anything else may have forgotten it.
            step = None if self._traffic else f"If it has closed, add --ignore {UNSEEN}."
            what = "The last enqueue has left no trace, so [window] has no start."
            yield Gap(Unseen.RECENT_ENQUEUES, what, step)

    def _matters(self, gap: Gap, drain: Drain) -> bool:
        """Return False for a gap that --ignore, the registry or the quiet period has closed."""
        if not gap.affects(Answer.DRAIN) or _WAIVED_BY.get(gap.unseen) in self._terms.ignore:
            return False
        if gap.is_in_code and self._checker:
            return not all(map(self._checker.has_schedules_of, drain.names))
        if gap.unseen is Unseen.RECENT_ENQUEUES:
            quiet_for = self._terms.quiet_for
            return bool(quiet_for) and (not gap.until or gap.until > self._now - quiet_for)
        return True

    def _list_blind_spots(self, drain: Drain) -> None:
        """Mention what the answer leaves out, without changing it."""
        # `ignore` may be a setting that was made long ago.
        if left_out := self._terms.ignore - {UNSEEN}:
            drain.cannot_see.append(f"What `ignore` leaves out: {', '.join(sorted(left_out))}.")
        drain.cannot_see.append(_IDLE_PRODUCERS)
        for name, number, _ in self._dropped:
            if name in drain.names:
                drain.cannot_see.append(f"{pluralize(number)} named {name} that the queue dropped.")

    def _check_unreadable_names(self, drain: Drain) -> None:
        """Doubt the answer while there are jobs whose wire name cannot be read."""
        ignore = self._terms.ignore
        if UNREADABLE not in ignore and (
            number := count_nameless(self._counts, UNFINISHED - ignore)
        ):
            drain.doubts.append(
                f"The name of {pluralize(number)} cannot be read, and may be this one. "
                f"Look with `jobctl list`, then add --ignore {UNREADABLE}."
            )

    def _check_spelling(self, drain: Drain) -> None:
        """Doubt a name that has left no trace, if it is a pattern or resembles one that has."""
        traces = (self._counts, self._traffic, self._dropped)
        has_trace = any(each.wire_name in drain.names for trace in traces for each in trace)
        if has_trace or drain.schedules or drain.question.exact:
            return
        if is_pattern(drain.question.name):
            drain.doubts.append(_NO_PATTERNS)
        drain.lookalikes = meant_instead(self._store, self._checker, drain.question.name)
        if drain.lookalikes:
            drain.doubts.insert(
                0,
                f"The store has no trace of this name, but has of {', '.join(drain.lookalikes)}. "
                "If the name is right, add --exact.",
            )
        else:
            drain.cannot_see.append("Any trace of this name, so check its spelling.")
