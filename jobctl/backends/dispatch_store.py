"""A store that shows each dispatcher's jobs under their inner names.

It wraps an adapter, which reads and writes stored names only.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, cast

from jobctl.backends.counting import latest, merged, tally
from jobctl.backends.dispatch_conversion import Dispatchers, with_stored_name
from jobctl.backends.gaps import Evidence, Gap, Unseen
from jobctl.backends.recent import NEWEST_WITHIN, Recent, sample_finished
from jobctl.backends.store import Preview, Store
from jobctl.common.batches import job_batches
from jobctl.common.name_rules import NO_NAME_RULES, NameRules
from jobctl.errors import JobctlError
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import (
    Action,
    Bundle,
    CheckResult,
    Count,
    Dropped,
    Edit,
    Job,
    Payload,
    Record,
    Selection,
    SkipReason,
    State,
)

_NO_DISPATCHERS = Dispatchers(NO_NAME_RULES)
_EVERY_STATE = frozenset(State)
_FINISHED = frozenset({State.FINISHED})
_DROPPED_WITHIN = timedelta(days=30)
_MOST_READS = 3


def with_name_rules(store: Store, rules: NameRules) -> Store:
    """Return the store as the `[names]` settings show it. Without such settings, that is itself."""
    if rules.names_with("dispatch"):
        return cast(Store, DispatchStore(store, rules))
    if rules.names_with("allow"):
        return cast(Store, _StoreWithRules(store, rules))
    return store


def dispatchers_of(store: Store) -> Dispatchers:
    """Return a store's dispatchers. Their `rules` are all of its `[names]` settings."""
    wrapper: object = store
    return wrapper.dispatchers if isinstance(wrapper, _StoreWithRules) else _NO_DISPATCHERS


class _StoreWithRules:
    """Carries the `[names]` settings, and leaves everything else to the adapter."""

    def __init__(self, adapter: Store, rules: NameRules) -> None:
        self._adapter = adapter
        self.dispatchers = Dispatchers(rules)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)


class DispatchStore(_StoreWithRules):
    """Gives jobs in their inner form, and hands them back to the adapter under the stored name.

    Schedules also come from the code, so `Dispatchers.schedules` converts them all later.
    """

    def jobs(self, selection: Selection, *, details: bool = False) -> Iterator[Job]:
        stored = self._adapter.jobs(self._widened(selection), details=details)
        return map(self.dispatchers.inner, stored)

    def bundles(self, jobs: Sequence[Job], action: Action) -> Iterator[Bundle]:
        for bundle in self._adapter.bundles([with_stored_name(job) for job in jobs], action):
            yield bundle._replace(jobs=[self.dispatchers.inner(job) for job in bundle.jobs])

    def counts(self, selection: Selection, *, timed: bool = False) -> list[Count]:
        stored = self._adapter.counts(self._widened(selection), timed=timed)
        counts = [each for each in stored if each.wire_name not in self.dispatchers]
        hidden = [each for each in stored if each.wire_name in self.dispatchers]
        inner = self._count_inner(hidden, selection, timed=timed)
        # An event or a result may be counted, although no job is left to read.
        inner += (each for each in _unread(hidden, inner) if each.state is State.FINISHED)
        names = selection.names
        return counts + [each for each in inner if not names or {each.wire_name, each.via} & names]

    def evidence(self, names: frozenset[str] = frozenset()) -> Evidence:
        """Return the evidence on stored and inner names, each counted under the name asked for."""
        inner_names = frozenset(name for name in names if name not in self.dispatchers)
        if not inner_names:
            return self._adapter.evidence(names)
        stored_names = self._stored_names()
        if OTHER_NAMES in names:  # every job is asked about, so each must be counted only once
            return self._adapter.evidence(names | stored_names)
        stored, inner, unread = self._search(names, stored_names)
        counts = [each for each in stored.counts if each.wire_name in (None, *names)]
        counts += (each for each in inner if each.via and each.wire_name in inner_names)
        nameless = [*unread, *(each for each in inner if not each.via)]
        nameless += self._enqueues(stored_names)
        return self._charge_nameless(stored, counts, nameless, inner_names)

    @staticmethod
    def _charge_nameless(
        stored: Evidence, counts: list[Count], nameless: list[Count], inner_names: frozenset[str]
    ) -> Evidence:
        """Count the evidence whose inner name is unknown against each name that may be one."""
        # A name that the store shows only as a task of its own is not an inner name.
        seen_inside = {each.wire_name for each in counts if each.via}
        direct = {each.wire_name for each in stored.counts} - seen_inside
        gaps = list(stored.gaps)
        for name in sorted(inner_names - direct):
            if name in seen_inside:
                counts += (replace(each, wire_name=name, version=None) for each in nameless)
            else:
                # A finished count would be a trace of this name, and so hide that it is mistyped.
                waiting = (each for each in nameless if each.state is not State.FINISHED)
                counts += (replace(each, wire_name=name, version=None) for each in waiting)
                gaps += _enqueue_gaps(nameless)
        return stored._replace(counts=counts, gaps=gaps)

    def recent(self, since: datetime) -> Recent:
        """Return recent traffic with a sample of each inner name, however busy the others are."""
        stored, dispatchers = self._adapter.recent(since), self.dispatchers
        hidden = [job for job in (*stored.jobs, *stored.older) if job.wire_name in dispatchers]
        if not hidden:
            return stored
        now = self._adapter.now()
        sample = sample_finished(
            self._finished(hidden, min(since, now - NEWEST_WITHIN)), since, now
        )
        return stored._replace(
            jobs=[*(job for job in stored.jobs if job.wire_name not in dispatchers), *sample.jobs],
            older=[*(j for j in stored.older if j.wire_name not in dispatchers), *sample.older],
        )

    def objections(self, jobs: Sequence[Job]) -> Mapping[str, CheckResult]:
        return self._adapter.objections([self.dispatchers.stored(job) for job in jobs])

    def describe(self, job: Job) -> dict[str, Any]:
        return self._adapter.describe(self.dispatchers.stored(job))

    def preview(self, jobs: Sequence[Job], edit: Edit) -> Preview:
        return self._adapter.preview([self.dispatchers.stored(job) for job in jobs], edit)

    def apply(self, jobs: Sequence[Job], edit: Edit) -> Mapping[str, SkipReason]:
        return self._adapter.apply([with_stored_name(job) for job in jobs], edit)

    def states(self, jobs: Sequence[Job]) -> Mapping[str, State]:
        return self._adapter.states([with_stored_name(job) for job in jobs])

    def dump(self, jobs: Sequence[Job]) -> Mapping[str, Record]:
        return self._adapter.dump([with_stored_name(job) for job in jobs])

    def revised(self, job: Job, record: Record, edit: Edit, payload: Payload | None) -> Record:
        return self._adapter.revised(self.dispatchers.stored(job), record, edit, payload)

    def _widened(self, selection: Selection) -> Selection:
        """Return a selection of stored jobs that has all those whose inner form is selected."""
        names = selection.names
        if names:
            names = frozenset() if self.dispatchers.has_patterns else names | self.dispatchers.names
        return replace(selection, names=names, where=())

    def _stored_names(self) -> frozenset[str]:
        """Return the dispatchers' names, and the stored names that their patterns match."""
        if not self.dispatchers.has_patterns:
            return self.dispatchers.names
        counts = self._adapter.counts(Selection(states=_EVERY_STATE))
        names = {each.wire_name for each in counts if each.wire_name}
        names.update(each.wire_name for each in self._adapter.guard_records.traffic())
        return frozenset(
            name for name in names | self.dispatchers.names if name in self.dispatchers
        )

    def _count_inner(
        self, stored: Sequence[Count], selection: Selection, *, timed: bool
    ) -> list[Count]:
        """Read the dispatchers' jobs that `stored` counts, and count them by inner name."""
        names = frozenset(each.wire_name for each in stored if each.wire_name)
        if not names:
            return []
        jobs = (
            self.dispatchers.inner(job)
            for job in self._adapter.jobs(replace(selection, names=names, where=()), details=timed)
            if job.wire_name in names
            and job.state in selection.states
            and (not selection.queues or job.queue in selection.queues)
        )
        by_via: dict[str | None, list[Count]] = {}
        for batch in job_batches(jobs):
            for via in {job.via for job in batch}:
                counts = tally((job for job in batch if job.via == via), timed=timed)
                by_via[via] = merged([*by_via.get(via, ()), *counts])
        return [replace(each, via=via) for via, counts in by_via.items() for each in counts]

    def _search(
        self, names: frozenset[str], stored_names: frozenset[str]
    ) -> tuple[Evidence, list[Count], list[Count]]:
        """Return the adapter's evidence, the counts by inner name, and what those leave out.

        A job that moves between the two reads seems to be left out, so they are then made again.
        """
        for _ in range(_MOST_READS):
            stored = self._adapter.evidence(names | stored_names)
            hidden = [each for each in stored.counts if each.wire_name in self.dispatchers]
            inner = self._count_inner(hidden, Selection(states=_EVERY_STATE), timed=True)
            unread = _unread(hidden, inner)
            if all(each.state is State.FINISHED for each in unread):
                break
        return stored, inner, unread

    def _enqueues(self, stored_names: frozenset[str]) -> list[Count]:
        """Return when guards last counted each dispatcher, and when the queue last dropped one."""
        adapter = self._adapter
        times = [
            (each.wire_name, each.last_enqueued_at) for each in adapter.guard_records.traffic()
        ]
        since = adapter.now() - _DROPPED_WITHIN
        readers: list[Callable[[datetime], Sequence[Dropped] | None]] = [
            lambda at: adapter.dropped(at).dropped
        ]
        if adapter.app_store and adapter.app_store.dropped:
            readers.append(adapter.app_store.dropped)
        for read in readers:
            with suppress(JobctlError):  # a drain makes the same read, and reports that
                times += ((each.wire_name or "", each.last_at) for each in read(since) or ())
        return [
            Count(name, None, State.FINISHED, last_enqueued_at=at)
            for name, at in times
            if name in stored_names and at
        ]

    def _finished(self, sampled: Sequence[Job], since: datetime) -> Iterator[Job]:
        """Yield the inner form of these jobs, and of their dispatchers' other finished ones."""
        names = frozenset(job.wire_name for job in sampled if job.wire_name)
        ids = {job.id for job in sampled}
        yield from map(self.dispatchers.inner, sampled)
        selection = Selection(names=names, states=_FINISHED, since=since)
        for job in self._adapter.jobs(selection, details=True):
            if job.wire_name in names and job.id not in ids:
                yield self.dispatchers.inner(job)


def _unread(stored: Iterable[Count], inner: Iterable[Count]) -> list[Count]:
    """Return the part of the `stored` counts for which no job was read."""
    read: Counter[tuple[str | None, State]] = Counter()
    last_read: dict[str | None, datetime | None] = {}
    for each in inner:
        name = each.via or each.wire_name
        read[name, each.state] += each.count
        last_read[name] = latest(last_read.get(name), each.last_enqueued_at)
    unread = []
    for each in stored:
        key, last = (each.wire_name, each.state), last_read.get(each.wire_name)
        missing = max(each.count - read[key], 0)
        read[key] -= each.count - missing
        if missing:
            unread.append(replace(each, count=missing))
        elif latest(last, each.last_enqueued_at) != last:
            enqueue = Count(each.wire_name, each.version, State.FINISHED, queue=each.queue)
            unread.append(replace(enqueue, last_enqueued_at=each.last_enqueued_at))
    return unread


def _enqueue_gaps(nameless: Sequence[Count]) -> list[Gap]:
    """Return a gap for each dispatcher that was sent a job whose inner name is not known."""
    gaps = []
    for name in sorted({each.wire_name for each in nameless if each.wire_name}):
        if last := latest(*(each.last_enqueued_at for each in nameless if each.wire_name == name)):
            what = f"{name} was enqueued lately, and the store does not show what it was to call."
            step = "Ask again once it has been quiet, or add --ignore unseen."
            gaps.append(Gap(Unseen.RECENT_ENQUEUES, what, step, until=last, is_enqueue=True))
    return gaps
