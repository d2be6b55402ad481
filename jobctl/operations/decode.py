"""Will the stored jobs and schedules work with this code?"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from jobctl.backends.store import Store
from jobctl.model import OK, PARKED, Entry, Ruling, Selection, State, Verdict
from jobctl.operations.progress import Progress, unwatched
from jobctl.operations.select import select_entries, select_schedules
from jobctl.operations.verdicts import rule
from jobctl.registry.judge import Judge

_SAMPLES = 5
_MOST_FINDINGS = 1000


@dataclass
class VerdictGroup:
    wire_name: str | None
    version: int | None
    verdict: Verdict
    detail: str | None
    schedule: bool
    count: int = 0
    parked: int = 0  # of those
    sample_ids: list[str] = field(default_factory=list)


class Report:
    """One registry's verdicts."""

    def __init__(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()  # of jobs
        self.schedules_checked = 0
        self._findings: dict[tuple[object, ...], VerdictGroup] = {}

    @property
    def findings(self) -> list[VerdictGroup]:
        return [each for each in self._sorted() if each.verdict is not Verdict.OK]

    @property
    def notes(self) -> list[VerdictGroup]:
        return [each for each in self._sorted() if each.verdict is Verdict.OK]

    def standing(self, *, with_parked: bool, allowed: Collection[Verdict]) -> list[VerdictGroup]:
        """The findings that count. An old failure does not block a deploy unless asked about."""
        return [
            each
            for each in self.findings
            if each.verdict not in allowed and (with_parked or each.count > each.parked)
        ]

    def add(self, entries: Sequence[Entry], rulings: list[Ruling], *, schedule: bool) -> None:
        if schedule:
            self.schedules_checked += len(entries)
        plain = rulings.count(OK)
        if plain and not schedule:
            self.verdicts[Verdict.OK] += plain
        if plain == len(entries):
            return
        for (job_id, name, version, state, _), ruling in zip(entries, rulings, strict=True):
            if ruling == OK:
                continue
            if not schedule:
                self.verdicts[ruling.verdict] += 1
            finding = self._finding(name, version, ruling, schedule)
            finding.count += 1
            finding.parked += state in PARKED
            if len(finding.sample_ids) < _SAMPLES:
                finding.sample_ids.append(job_id)

    def _finding(
        self, name: str | None, version: int | None, ruling: Ruling, schedule: bool
    ) -> VerdictGroup:
        key = (name, version, ruling.verdict, ruling.detail or ruling.note, schedule)
        if key not in self._findings and len(self._findings) >= _MOST_FINDINGS:
            key = (name, version, ruling.verdict, "other details", schedule)
        return self._findings.get(key) or self._findings.setdefault(key, VerdictGroup(*key))

    def _sorted(self) -> list[VerdictGroup]:
        return sorted(
            self._findings.values(),
            key=lambda each: (each.wire_name or "", each.version or 0, -each.count),
        )


def decode(
    store: Store, judges: Sequence[Judge], selection: Selection, progress: Progress = unwatched
) -> list[Report]:
    """Each judge's report on every selected job and schedule, from one pass over the store."""
    reports = [Report() for _ in judges]

    def judge_all(entries: list[Entry], *, schedule: bool) -> None:
        for judge, report in zip(judges, reports, strict=True):
            report.add(entries, rule(store, judge, entries), schedule=schedule)

    for batch in select_entries(store, selection):
        judge_all(batch, schedule=False)
        progress(len(batch))
    if State.SCHEDULED in selection.states and not (selection.ids or selection.causes):
        schedules = select_schedules(store, judges[0], selection)
        judge_all(
            [
                (each.id, each.wire_name, each.version, State.SCHEDULED, each.body)
                for each in schedules
                if not each.inferred
            ],
            schedule=True,
        )
    return reports
