"""Answers `decode`: checks every stored job and schedule against a registry."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from jobctl.backends.gaps import Answer, Gap, Unseen
from jobctl.backends.store import Store
from jobctl.common.program import program
from jobctl.model import OK, CheckResult, Job, Selection, State, Verdict
from jobctl.operations import suggested_repairs
from jobctl.operations.drain_model import SCHEDULES, UNSEEN, Terms
from jobctl.operations.filters import (
    UnreadablePayloads,
    gaps_in,
    is_about_single_jobs,
    select_payloads,
    select_schedules,
)
from jobctl.operations.progress import Progress, unwatched
from jobctl.operations.typo_suggestions import mistyped
from jobctl.operations.verdicts import check_jobs
from jobctl.registry.checker import Checker

_SAMPLES = 5
_MOST_FINDINGS = 1000
_ABOUT_SCHEDULES = (Unseen.SCHEDULES, Unseen.STORED_SCHEDULES)
_name_and_queue = attrgetter("wire_name", "queue")


@dataclass
class VerdictGroup:
    """The jobs or schedules that share a wire name, version, verdict and detail."""

    wire_name: str | None
    version: int | None
    verdict: Verdict
    detail: str | None
    schedule: bool
    count: int = 0
    parked: int = 0  # of those
    sample_ids: list[str] = field(default_factory=list)
    repair: Sequence[str] | None = None  # the words of a command that would put the first right


class Report:
    """One registry's verdicts."""

    def __init__(
        self, repair: Callable[[Job, Verdict], Sequence[str] | None] | None = None
    ) -> None:
        self._repair = repair
        self.verdicts: Counter[Verdict] = Counter()  # of jobs
        self.schedules_checked = 0
        self.unreadable = UnreadablePayloads()  # the jobs that --where could not judge
        self.matched: set[tuple[str | None, str | None]] = set()  # each wire name, with its queue
        self._findings: dict[tuple[object, ...], VerdictGroup] = {}

    @property
    def findings(self) -> list[VerdictGroup]:
        return [each for each in self._sorted() if each.verdict is not Verdict.OK]

    @property
    def notes(self) -> list[VerdictGroup]:
        return [each for each in self._sorted() if each.verdict is Verdict.OK]

    @property
    def parked_findings(self) -> list[VerdictGroup]:
        """The findings that have parked jobs."""
        return [each for each in self.findings if each.parked]

    @property
    def missing_names(self) -> set[str | None]:
        """The wire names that have no handler."""
        return {each.wire_name for each in self.findings if each.verdict is Verdict.NO_HANDLER}

    def blocking_findings(
        self, *, with_parked: bool, allowed: Collection[Verdict]
    ) -> list[VerdictGroup]:
        """Return the findings that block a deploy, with failures before `unchecked` ones.

        A finding about parked jobs alone counts only `with_parked`.
        """
        counting = (
            each
            for each in self.findings
            if each.verdict not in allowed and (with_parked or each.count > each.parked)
        )
        return sorted(counting, key=lambda each: each.verdict is Verdict.UNCHECKED)

    def add(self, jobs: Sequence[Job], check_results: list[CheckResult], *, schedule: bool) -> None:
        """Count a batch's verdicts, and group those that are not a plain `ok`."""
        self.matched.update(map(_name_and_queue, jobs))
        self.matched.update((job.via, job.queue) for job in jobs if job.via)
        if schedule:
            self.schedules_checked += len(jobs)
        plain = check_results.count(OK)
        if plain and not schedule:
            self.verdicts[Verdict.OK] += plain
        if plain == len(jobs):
            return
        for job, check_result in zip(jobs, check_results, strict=True):
            if check_result == OK:
                continue
            if not schedule:
                self.verdicts[check_result.verdict] += 1
            finding = self._finding(job.wire_name, job.version, check_result, schedule)
            if self._repair and not (finding.count or schedule or job.state is State.FINISHED):
                finding.repair = self._repair(job, check_result.verdict)
            finding.count += 1
            finding.parked += job.is_in_parked_job
            if len(finding.sample_ids) < _SAMPLES:
                finding.sample_ids.append(job.id)

    def _finding(
        self, name: str | None, version: int | None, check_result: CheckResult, schedule: bool
    ) -> VerdictGroup:
        """Return the group for such a result, and create it if it is new."""
        key = (
            name,
            version,
            check_result.verdict,
            check_result.detail or check_result.note,
            schedule,
        )
        if key not in self._findings and len(self._findings) >= _MOST_FINDINGS:
            key = (name, version, check_result.verdict, "other details", schedule)
        return self._findings.get(key) or self._findings.setdefault(key, VerdictGroup(*key))

    def _sorted(self) -> list[VerdictGroup]:
        return sorted(
            self._findings.values(),
            key=lambda each: (each.wire_name or "", each.version or 0, -each.count),
        )


def decode(
    store: Store,
    checkers: Sequence[Checker],
    selection: Selection,
    progress: Progress = unwatched,
    ignore: Collection[str] = (),
) -> list[Report]:
    """Return each checker's report on the selected jobs and schedules, from one scan.

    Schedules that cannot be read raise JobctlError, unless `ignore` waives them.
    """
    reports = [
        Report(partial(suggested_repairs.for_verdict, store, checker)) for checker in checkers
    ]

    def check_all(jobs: list[Job], *, schedule: bool) -> None:
        for checker, report in zip(checkers, reports, strict=True):
            report.add(jobs, check_jobs(store, checker, jobs), schedule=schedule)

    for batch in select_payloads(store, selection, reports[0].unreadable.add):
        check_all(batch, schedule=False)
        progress(len(batch))
    if _takes_schedules(selection):
        is_waived = SCHEDULES in ignore or UNSEEN in ignore
        schedules = select_schedules(store, checkers[0], selection, [] if is_waived else None)
        check_all(
            [
                Job(
                    each.id,
                    each.wire_name,
                    each.version,
                    each.queue,
                    State.SCHEDULED,
                    "",
                    each.body,
                    via=each.via,
                )
                for each in schedules
                if not each.inferred
            ],
            schedule=True,
        )
    return reports


def _takes_schedules(selection: Selection) -> bool:
    return State.SCHEDULED in selection.states and not is_about_single_jobs(selection)


def open_gaps(
    store: Store, answer: Answer, selection: Selection, terms: Terms
) -> tuple[list[Gap], list[Gap]]:
    """Return the gaps that put a decode's answer in doubt, and those that are only mentioned."""
    gaps = gaps_in(store, answer)
    if SCHEDULES in terms.ignore or not _takes_schedules(selection):
        gaps = [gap for gap in gaps if gap.unseen not in _ABOUT_SCHEDULES]
    blocking = [gap for gap in gaps if terms.is_blocked_by(gap)]
    return blocking, [gap for gap in gaps if gap not in blocking]


def filter_warnings(
    store: Store, checker: Checker, selection: Selection, report: Report
) -> list[str]:
    """Return warnings that the filters may have missed the intended jobs."""
    found = [*mistyped(store, checker, selection, report.matched), *report.unreadable.doubts]
    flags = {"--id": selection.ids, "--cause": selection.causes, "--error": selection.error}
    if (given := " and ".join(flag for flag in flags if flags[flag])) and not report.matched:
        found.append(f"No job matches {given}. `{program()} list` shows the jobs that are there.")
    return found
