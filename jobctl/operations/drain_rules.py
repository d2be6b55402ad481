"""The rules that decide "drained", "not drained" or "cannot tell" from one read of the store."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from jobctl.backends.counting import count_nameless, latest, over_queues
from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.gaps import Answer, Gap, Unseen
from jobctl.backends.shared_messages import RECLAIMED
from jobctl.backends.store import Store
from jobctl.common.formatting import format_duration, pluralize
from jobctl.common.program import program
from jobctl.errors import JobctlError
from jobctl.formats import payload_paths
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import UNFINISHED, Count, Dropped, Selection, State
from jobctl.operations.drain_model import (
    RECENT,
    SCHEDULES,
    UNREADABLE,
    UNSEEN,
    Drain,
    Question,
    Terms,
    Watch,
)
from jobctl.operations.drain_name_checks import NameChecks
from jobctl.operations.drain_where import WhereFilter
from jobctl.operations.filters import select_dropped, select_schedules
from jobctl.registry.checker import Checker

_DROPPED_WITHIN = timedelta(days=30)
_IDLE_PRODUCERS = "Code that still enqueues this name, but has not done so lately."
_LONGEST_WATCH = timedelta(hours=1)  # for a longer quiet period, --wait is not the only step given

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
        self,
        store: Store,
        checker: Checker | None,
        questions: Sequence[Question],
        terms: Terms,
        watch: Watch,
    ) -> None:
        self._store, self._checker, self._terms, self._watch = store, checker, terms, watch
        self._name_checks = NameChecks(store, checker, terms)
        started = time.monotonic()
        store.evidence()  # a replica gets its moment to catch up before anything is read
        self._names = {question: self._names_of(question) for question in questions}
        wanted = Selection(names=frozenset().union(*self._names.values()))
        # Schedules come first: a job that a since removed schedule made is then still counted.
        self._schedules = []
        if SCHEDULES not in terms.ignore:
            self._schedules = select_schedules(store, checker, wanted)
        self._counts, gaps = store.evidence(wanted.names)
        self._gaps = list(gaps)
        self._traffic, self._now = store.guard_records.traffic(), store.now()
        began = self._now - timedelta(seconds=time.monotonic() - started)
        self._dropped: list[Dropped] = []
        try:
            self._dropped = select_dropped(store, wanted, self._now - _DROPPED_WITHIN) or []
        except JobctlError as error:
            what = "Jobs that the queue threw away were not read."
            self._gaps.append(Gap(Unseen.RECENT_ENQUEUES, what, str(error)))
        watch.add_read(began, self._now, self._gaps)

    def answers(self) -> list[Drain]:
        """Answer each question. One is drained if no rule adds a reason or a doubt."""
        drains = list(map(self._apply_rules, self._names))
        # The searches read the whole store, so they are left out where the answer is already no.
        undecided = [each for each in drains if not each.reasons]
        self._name_checks.check_unknown_keys(undecided)
        self._name_checks.check_names([each for each in undecided if not self._has_trace(each)])
        for drain in undecided:
            self._name_checks.check_queues(drain)
        return drains

    def _apply_rules(self, question: Question) -> Drain:
        drain = self._collect(question)
        self._check_jobs(drain)
        self._check_schedules(drain)
        self._check_quiet_period(drain)
        self._check_window(drain)
        self._check_gaps(drain)
        self._list_blind_spots(drain)
        self._check_unreadable_names(drain)
        return drain

    def _names_of(self, question: Question) -> frozenset[str]:
        """Return the wire names to count. For a whole queue, that is every name in use."""
        if question.name:
            return self._with_aliases(question.name)
        found = self._name_checks
        traces = (found.schedules, found.recent.sightings)
        names = found.all_wire_names | {each.wire_name for trace in traces for each in trace}
        # OTHER_NAMES stands for a name that has left no trace, so that its gaps count too.
        return frozenset([*filter(None, names), OTHER_NAMES])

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

        stored = filter(None, self._name_checks.undrained_names()) if leads_here(name) else ()
        return frozenset([*checker.names_of(name), *filter(leads_here, stored)])

    def _collect(self, question: Question) -> Drain:
        """Start an answer with the jobs, schedules and last enqueue that match the question."""
        names = self._names[question] if question.name else frozenset()
        states = UNFINISHED - self._terms.ignore
        selection = Selection(names, question.versions, states=states, where=question.where)
        matches = selection.admits_payload
        all_counts, all_schedules = self._counts, self._schedules
        if not question.name:
            all_counts = self._counts_of_every_job()
            all_schedules = self._name_checks.schedules if self._schedules else []
        counts = [
            each
            for each in all_counts
            if matches(each.wire_name, each.version) and question.admits_queue(each.queue)
        ]
        schedules = [
            each
            for each in all_schedules
            if matches(each.wire_name, None if each.inferred else each.version)
            and question.admits_queue(each.queue)
        ]
        drain = Drain(question, sorted(names), self._now, counts, schedules, None)
        if question.where:
            self._apply_where(drain, selection)
        enqueues = [each.last_enqueued_at for each in drain.counts]
        enqueues += self._enqueues_without_jobs(selection)
        drain.last_enqueued_at = latest(*enqueues, self._watch.last_enqueues.get(question))
        self._watch.last_enqueues[question] = drain.last_enqueued_at
        drain.counts = over_queues(c for c in drain.counts if c.state in states and c.count)
        return drain

    def _counts_of_every_job(self) -> list[Count]:
        """Return counts that have each job once. A search by name may count one under two names."""
        stored = map(_without_orphans, self._store.counts(Selection(), timed=True))
        counts = [each for each in stored if each.count and each.state in UNFINISHED]
        kinds = {(each.state, each.queue, each.version) for each in counts}
        # The search also finds traces of finished jobs, and jobs that moved during a count.
        counts += (
            _without_orphans(each)
            for each in self._counts
            if (each.state, each.queue, each.version) not in kinds and each.wire_name != OTHER_NAMES
        )
        return counts

    def _enqueues_without_jobs(self, selection: Selection) -> Iterator[datetime | None]:
        """Yield the last enqueues by guards' counts and dropped jobs, which show no queue."""
        for each in self._traffic:
            # Past a guard's limit on names, any of them may be counted among the others.
            names = selection.names if each.wire_name == OTHER_NAMES else ()
            if selection.admits_payload(min(names, default=each.wire_name), each.version):
                yield each.last_enqueued_at
        # A job that was dropped a moment ago shows that producers still send its name.
        for name, _, last_at in self._dropped:
            if selection.admits_payload(name, None):
                yield last_at

    def _apply_where(self, drain: Drain, selection: Selection) -> None:
        """Leave out what --where excludes, and doubt the payloads that it cannot judge."""
        terms = self._terms
        where = WhereFilter(self._store, selection, drain.question.admits_queue)
        since = self._now - max([terms.quiet_for, *terms.window.values()])
        drain.schedules = where.schedules(drain.schedules)
        drain.counts = where.counts(drain.counts, since)
        if where.unreadable and UNREADABLE not in terms.ignore:
            drain.doubts.append(
                f"--where could not read {pluralize(where.unreadable, 'payload')}, which may "
                f"match. Look with `{program()} list`, then add --ignore {UNREADABLE}."
            )
        name_path = dispatchers_of(self._store).path_of(drain.question.name)
        drain.doubts += [
            f"`dispatch` takes {payload_paths.spelled(path)} out of the payload, as the wire name. "
            "Ask about that name instead."
            for path, _ in selection.where
            if path == name_path
        ]
        if not terms.is_exact(drain.question.name):
            drain.doubts += [
                f"No payload has {payload_paths.spelled(path)}. If the path is right, add --exact."
                for path in where.absent_paths
            ]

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
            if not self._terms.is_blocked_by(gap):
                drain.cannot_see.append(gap.what)
            elif self._watch.can_close(gap):
                drain.wait_settles = True
                drain.doubts.append(f"{gap.what} {self._watch_step(gap, drain.question)}")
            else:
                drain.doubts.append(str(gap))

    def _watch_step(self, gap: Gap, question: Question) -> str:
        """Return the step for a gap in the store's history that --wait can close."""
        wait = self._terms.suggested_wait
        if question.is_known:  # asked by a command that cannot wait
            return f"{question.command('--wait', wait)} watches for the quiet period. {gap.step}"
        step = f"Add --wait {wait} to watch for the quiet period."
        return step if self._terms.quiet_for <= _LONGEST_WATCH else f"{step} {gap.step}"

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
            return not all(map(self._checker.has_schedules_of, self._names[drain.question]))
        if gap.unseen is Unseen.RECENT_ENQUEUES:
            quiet_for = self._terms.quiet_for
            return bool(quiet_for) and not self._watch.closes(gap, self._now - quiet_for)
        return True

    def _list_blind_spots(self, drain: Drain) -> None:
        """Mention what the answer leaves out, without changing it."""
        # `ignore` may be a setting that was made long ago.
        if left_out := self._terms.ignore - {UNSEEN, RECENT}:
            drain.cannot_see.append(f"What `ignore` leaves out: {', '.join(sorted(left_out))}.")
        drain.cannot_see.append(_IDLE_PRODUCERS)
        for name, number, _ in self._dropped:
            if name in drain.names:
                drain.cannot_see.append(f"{pluralize(number)} named {name} that the queue dropped.")

    def _check_unreadable_names(self, drain: Drain) -> None:
        """Doubt the answer while there are jobs whose wire name cannot be read."""
        ignore = self._terms.ignore
        counts = (each for each in self._counts if drain.question.admits_queue(each.queue))
        number = count_nameless(counts, UNFINISHED - ignore)
        # A question about a whole queue has counted them as jobs.
        if number and drain.names and UNREADABLE not in ignore:
            drain.doubts.append(
                f"The name of {pluralize(number)} cannot be read, and may be this one. "
                f"Look with `{program()} list`, then add --ignore {UNREADABLE}."
            )

    def _has_trace(self, drain: Drain) -> bool:
        """Return whether the store knows the name as a wire name, or none was given."""
        traces = (self._counts, self._schedules, self._traffic, self._dropped)
        is_traced = any(each.wire_name in drain.names for trace in traces for each in trace)
        return is_traced or not drain.names


def _without_orphans(count: Count) -> Count:
    """Leave out of a count the index entries that have neither a job nor a name."""
    if count.wire_name is None:
        return replace(count, count=count.count - count.orphans, orphans=0)
    return count
