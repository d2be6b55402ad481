"""The plan of a change: which jobs it takes, and which it skips and why.

The plan is fixed before the first write, so that a job that fails again is not taken twice.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import orjson

from jobctl.backends.counting import count_nameless
from jobctl.backends.dispatch_store import dispatchers_of
from jobctl.backends.gaps import Answer
from jobctl.backends.liveness import active, may_still_be_paused
from jobctl.backends.store import Store
from jobctl.common.disk_collections import Spool
from jobctl.common.formatting import pluralize
from jobctl.common.program import program
from jobctl.errors import JobctlError, UsageError
from jobctl.model import (
    IN_FLIGHT,
    PARKED,
    Edit,
    Job,
    Repair,
    Selection,
    Skip,
    SkipReason,
    State,
)
from jobctl.operations import next_steps
from jobctl.operations.filters import (
    UnreadablePayloads,
    gaps_in,
    select_counts,
    select_jobs,
    select_schedules,
    unseen_stalls,
)
from jobctl.operations.listing import Causes
from jobctl.operations.typo_suggestions import (
    empty_result_hints,
    lookalikes,
    mistyped,
    unmatched_error,
)
from jobctl.registry.checker import Checker

_MOST_SKIPS = 200
_NOT_PARKED = Skip(SkipReason.NOT_PARKED, "no parked job that the filters take has this id")
_NOT_FOUND = Skip(SkipReason.NOT_FOUND, "no job that the filters take has this id")
_INSIDE_ANOTHER = Skip(
    SkipReason.UNSUPPORTED,
    "it is a step inside another job, and changes only with that job",
    "Change the job that holds it, or let that run.",
)
_ONLY_BY_FORCE = "Only --force says that a worker has gone. If it has not, it goes on with its job."
_as_row = attrgetter(*(each.name for each in fields(Job)))
_TIMES = [at for at, each in enumerate(fields(Job)) if each.type == datetime | None]


class JobSpool:
    """Batches of jobs without their bodies, kept on disk."""

    def __init__(self) -> None:
        self._batches: Spool[tuple[int, list[Any]]] = Spool()

    def append(self, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        # Jobs that are parked together have most of their fields in common.
        columns: list[Any] = [
            column[:1] if column.count(column[0]) == len(column) else column
            for column in zip(*map(_as_row, jobs), strict=True)
        ]
        # Pickling a job's times would take longer than all the rest of it.
        for at in _TIMES:
            columns[at] = orjson.dumps(columns[at])
        self._batches.append((len(jobs), columns))

    def __iter__(self) -> Iterator[list[Job]]:
        read_time = datetime.fromisoformat
        for size, columns in self._batches:
            for at in _TIMES:
                columns[at] = [text and read_time(text) for text in orjson.loads(columns[at])]
            yield list(map(Job, *(column * (size // len(column)) for column in columns)))


@dataclass
class Skipped:
    """The jobs that were skipped with the same reason, wire name and detail."""

    why: str
    wire_name: str | None
    detail: str | None
    next_step: str
    count: int = 0
    sample_ids: list[str] = field(default_factory=list)


class Plan:
    """The jobs that a change will take, those that it skips, and notes for the user."""

    def __init__(self) -> None:
        self.taken = Causes()
        self.in_flight: Counter[tuple[str | None, State]] = Counter()  # of those taken
        self.queues: set[str | None] = set()
        self.changes: list[str] = []  # of an edit
        self.verdicts: Counter[tuple[str, str]] = Counter()  # before and after it
        self.silences: set[datetime | None] = set()  # since when stalled jobs' workers are silent
        self.needs_consent = True
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []
        self.archive: Path | None = None  # where the jobs are saved first
        # A filter matched nothing, and looks like a mistake.
        self.has_suspect_filter = False
        # Parked jobs that the filters would take, but for their state: by wire name and state.
        self.in_other_states: Counter[tuple[str | None, State]] = Counter()
        self.schedules = 0  # of those taken
        self.retry_with: tuple[str, ...] = ()  # flags that would take some of the skipped jobs
        self._skips: dict[tuple[str, str | None, str | None], Skipped] = {}
        self.batches = JobSpool()

    @property
    def size(self) -> int:
        return self.taken.total

    @property
    def summary(self) -> str:
        """What is taken, such as `3 jobs and 1 schedule`."""
        return jobs_and_schedules(self.size, self.schedules)

    @property
    def skips(self) -> list[Skipped]:
        return sorted(self._skips.values(), key=lambda each: -each.count)

    def preview(self, store: Store, jobs: Sequence[Job], edit: Edit) -> list[Job]:
        """Record the store's notes and skips, and return the jobs that it would change.

        With --force, the reason why a job is unsafe becomes a note, and the job is taken.
        """
        if not jobs:
            return []
        preview = store.preview(jobs, edit)
        for note in preview.notes:
            self.note(note)
        taken = []
        for job in jobs:
            skip = preview.skips.get(job.id)
            if skip is None:
                taken.append(job)
            elif skip.reason is SkipReason.UNSAFE and edit.is_forced:
                self.note(f"--force takes a job although {skip.detail}.")
                taken.append(job)
            else:
                step = skip.next_step or next_steps.FOR_ACTION.get((edit.to, skip.reason))
                self.skip(job.id, job.wire_name, skip._replace(next_step=step))
        return taken

    def skip_unsafe(self, job: Job, reason: str) -> None:
        """Skip a job that the change would probably lose, double or give a wrong value."""
        self.skip(job.id, job.wire_name, Skip(SkipReason.UNSAFE, reason))

    def skip_all(self, jobs: Iterable[Job], skip: Skip) -> None:
        """Record that each of these jobs is left as it is, for the same reason."""
        for job in jobs:
            self.skip(job.id, job.wire_name, skip)

    def take(self, jobs: Sequence[Job]) -> None:
        """Add jobs to the change. Their bodies are dropped to save memory."""
        for job in jobs:
            job.body = None
            self.taken.add(job)
            self.queues.add(job.queue)
            if job.is_schedule:
                self.schedules += 1
            elif job.state not in PARKED:
                self.in_flight[job.wire_name, job.state] += 1
        self.batches.append(jobs)

    def skip(self, job_id: str, name: str | None, skip: Skip) -> None:
        """Record that a job is left as it is, and why."""
        why, detail, next_step, flag = skip
        if flag and flag not in self.retry_with:
            self.retry_with += (flag,)
        self.skipped[why] += 1
        key = (why, name, detail)
        if key not in self._skips and len(self._skips) >= _MOST_SKIPS:
            key, next_step = (why, None, "others"), None
        if key not in self._skips:
            self._skips[key] = Skipped(*key, next_steps.for_skip(why, next_step))
        skipped = self._skips[key]
        skipped.count += 1
        if len(skipped.sample_ids) < 5:
            skipped.sample_ids.append(job_id)

    def note(self, text: str) -> None:
        """Add a note for the user, unless the plan has it already."""
        if text not in self.notes and len(self.notes) < _MOST_SKIPS:
            self.notes.append(text)


def jobs_and_schedules(total: int, schedules: int) -> str:
    """Return a phrase for `total` jobs, of which some stand for schedules."""
    if not schedules:
        return pluralize(total)
    return f"{pluralize(total - schedules)} and {pluralize(schedules, 'schedule')}"


def changeable(selection: Selection, *, cancels: bool = False) -> Selection:
    """Narrow a selection to the states that a requeue or discard may take.

    That is quarantined jobs, unless --stalled, --state or --id names others. Waiting jobs are
    allowed only if the change `cancels` them.
    """
    if selection.stalled:
        if not selection.states & IN_FLIGHT:
            raise UsageError("A parked job is not stalled. Give --stalled or --state, not both.")
        return replace(selection, states=selection.states & IN_FLIGHT)
    if not selection.states_named:
        return replace(
            selection, states=PARKED if selection.ids else frozenset({State.QUARANTINED})
        )
    if State.RUNNING in selection.states:
        raise UsageError(
            "--state running: only a silent worker's jobs can be taken. Give --stalled."
        )
    if (waiting := selection.states - PARKED) and not cancels:
        raise UsageError(
            f"--state {min(waiting)}: only parked jobs can be requeued. Give quarantined, dead or "
            f"failed. To run a waiting job now: {program()} edit --set-due now"
        )
    return selection


def require(store: Store, *repairs: Repair) -> None:
    """Raise UsageError unless the queue system allows each of these repairs."""
    for repair in repairs:
        if repair not in store.traits.repairs:
            advice = next_steps.for_refusal(repair, store.traits)
            raise UsageError(
                f"On {store.traits.system}, jobctl cannot {repair}. Nothing was changed. {advice}"
            )


def note_schedules(store: Store, code: Checker | None, selection: Selection, plan: Plan) -> None:
    """Note in the plan each schedule that will make more of the changed jobs."""
    names = frozenset(name for name, _ in plan.in_flight if name) | selection.names
    found = select_schedules(store, code, Selection(names=names), plan.notes) if names else []
    for each in found[:10]:
        step = ""
        if each.as_job and store.traits.can_unschedule:
            step = f" `{program()} discard NAME --schedules` removes it."
        makes = f"will make more {each.wire_name} jobs"
        plan.note(f"The schedule {each.id} is not changed, and {makes}.{step}")


@dataclass
class _TakeBackRule:
    """Decides whether a running job may be taken from its worker."""

    store: Store
    selection: Selection
    edit: Edit

    def skip(self, job: Job) -> Skip | None:
        """Return why the job must stay with its worker, or None if it may be taken."""
        if job.silent_since:
            return None
        is_chosen = bool(self.selection.ids) or self._is_abandoned(job)
        if is_chosen and self.edit.is_forced:
            return None
        flags = "--force" if is_chosen else "--id and --force"
        step = f"If you know that it has, add {flags}."
        if grant := self.store.traits.grant_for_workers:
            step += f" To see whether it lives, this user needs {grant}."
        return Skip(SkipReason.CLAIMED, "nothing proves that its worker has gone", step)

    def _is_abandoned(self, job: Job) -> bool:
        """Return whether a job began before --until and over an hour ago, under no live worker.

        Where this user may not read which workers live, that cannot be said of any job.
        """
        until, began = self.selection.until, job.started_at
        if not (until and began and began <= until) or may_still_be_paused(began, self._now):
            return False
        return job.holder not in self._live_ids and not self.store.traits.grant_for_workers

    @cached_property
    def _now(self) -> datetime:
        return self.store.now()

    @cached_property
    def _live_ids(self) -> set[str]:
        return {worker.id for worker in active(self.store.fleet().workers)}


def running_skip(store: Store, job: Job) -> Skip:
    """Return the skip of a running job, in a change that does not take jobs back."""
    if not job.stalled:
        return Skip(SkipReason.CLAIMED, "a worker has taken it")
    step = "Take it back with `{jobctl} requeue --stalled --id ID`, and run this again."
    if Repair.TAKE_BACK not in store.traits.repairs:
        step = next_steps.for_refusal(Repair.TAKE_BACK, store.traits)
    return Skip(SkipReason.CLAIMED, "it is stalled: the worker that took it is silent", step)


def candidates(store: Store, selection: Selection, edit: Edit, plan: Plan) -> Iterator[Job]:
    """Yield the selected jobs that a change may touch, and skip the others in the plan."""
    if edit.takes_back:
        require(store, Repair.TAKE_BACK)
    take_back = _TakeBackRule(store, selection, edit)
    for job in _selected(store, selection, plan):
        if job.host_state:
            plan.skip(job.id, job.wire_name, _INSIDE_ANOTHER)
        elif edit.takes_back and (skip := take_back.skip(job)):
            plan.skip(job.id, job.wire_name, skip)
        elif job.state is State.RUNNING and not edit.takes_back:
            plan.skip(job.id, job.wire_name, running_skip(store, job))
        else:
            if edit.takes_back:
                plan.note("A stalled job may have done part of its work, or all of it.")
                plan.silences.add(job.silent_since)
                if not job.silent_since:
                    plan.note(_ONLY_BY_FORCE)
            yield job


def _selected(store: Store, selection: Selection, plan: Plan) -> Iterator[Job]:
    """Yield the selected jobs, and then tell the plan which filters matched nothing."""
    is_parked = selection.states <= PARKED
    if is_parked and (gaps := gaps_in(store, Answer.PARKED_LIST)):
        raise JobctlError(str(gaps[0]))
    _note_period(selection, plan)
    plan.notes += unseen_stalls(store, selection)
    missing_ids, missing_names, found = set(selection.ids), set(selection.names), False
    missing_queues = set(selection.queues)
    unreadable = UnreadablePayloads()
    for job in select_jobs(store, selection, unreadable.add):
        # An unreadable version counts against every version, but is not changed on a guess.
        if selection.versions and job.version is None:
            continue
        found = True
        missing_ids.discard(job.id)
        missing_names -= {job.wire_name, job.via}
        missing_queues.discard(job.queue or "")
        yield job
    for job_id in sorted(missing_ids):
        plan.skip(job_id, None, _NOT_PARKED if is_parked else _NOT_FOUND)
    missing = replace(selection, names=frozenset(missing_names))
    _note_typos(store, missing, missing_queues, plan)
    plan.notes += unreadable.doubts
    plan.has_suspect_filter |= bool(unreadable.count)
    if is_parked and (missing_names or not (found or selection.ids)):
        _note_near_matches(store, missing, plan)
        plan.has_suspect_filter |= bool(
            plan.in_other_states and (selection.names or selection.causes or selection.error)
        )
    if not (found or plan.in_other_states) and (doubts := unmatched_error(store, selection)):
        plan.notes += doubts
        plan.has_suspect_filter = True


def _note_period(selection: Selection, plan: Plan) -> None:
    """Note the local times that --since and --until stand for."""
    for word, at in (("since", selection.since), ("until", selection.until)):
        if at:
            plan.note(f"--{word} is {at.astimezone():%A %Y-%m-%d %H:%M:%S %z}.")


def _note_typos(store: Store, missing: Selection, missing_queues: set[str], plan: Plan) -> None:
    """Note what may have been meant by the names and queues that matched no job."""
    if missing.names and not missing.states <= PARKED:
        doubts = empty_result_hints(store, None, missing)  # which takes in the queues
    else:
        doubts = list(mistyped(store, None, Selection(queues=frozenset(missing_queues))))
    plan.notes += doubts
    plan.has_suspect_filter = bool(doubts)


def _note_near_matches(store: Store, selection: Selection, plan: Plan) -> None:
    """Tell the plan of parked jobs that are in another state, or have a similar name."""
    parked = select_counts(store, replace(selection, names=frozenset(), states=PARKED))
    for each in parked:
        named = not selection.names or bool({each.wire_name, each.via} & selection.names)
        if named and each.state not in selection.states:
            plan.in_other_states[each.wire_name, each.state] += each.count
    if selection.names and (number := count_nameless(parked, selection.states)):
        plan.has_suspect_filter = True
        plan.note(
            f"The name of {pluralize(number, 'parked job')} cannot be read. "
            f"`{program()} list` shows them."
        )
    if selection.causes and not parked:
        plan.note(f"No parked job has the cause {' or '.join(sorted(selection.causes))}.")
    others = {each.wire_name for each in parked}
    unparked = selection.names - others
    # A name whose jobs have been requeued already is not a typo.
    known = Selection(names=unparked, states=frozenset(State))
    traced = {each.wire_name for each in store.counts(known)} if unparked and others else set()
    traced |= dispatchers_of(store).names
    for name in sorted(unparked - traced):
        if alike := lookalikes(name, others):
            plan.has_suspect_filter = True
            plan.note(f"No parked job is named {name}. Did you mean {' or '.join(alike)}?")
