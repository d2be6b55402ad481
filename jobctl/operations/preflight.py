"""The one gate before a deploy."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.common.option_values import pluralize
from jobctl.common.redaction import redact
from jobctl.compat.fixtures import check_fixtures
from jobctl.compat.manifest_diff import ManifestDiff, review
from jobctl.errors import JobctlError, UsageError
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import Count, Job, Selection, State, Traffic, Verdict
from jobctl.operations.decode import decode
from jobctl.operations.drain import drain_status
from jobctl.operations.drain_model import UNSEEN, Question, Terms
from jobctl.operations.filters import gaps_in
from jobctl.operations.verdicts import rule
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker

_NOTHING_TO_COMPARE = (
    "There is no manifest, and what the live workers run is not known, so a removed name would go "
    "unnoticed unless it was enqueued lately. "
)
_RECORD = "Run `jobctl manifest write` on the deployed code, and commit the file."
_ACCEPT = f"A decoder lists no names, so drain each that you remove, and add --ignore {UNSEEN}."


class StepFinding(NamedTuple):
    exit: int  # 1 for no, 3 for cannot tell
    detail: str
    wire_name: str | None = None
    version: int | None = None


@dataclass
class Step:
    step: str
    checked: str  # what it looked at
    findings: list[StepFinding] = field(default_factory=list)

    @property
    def exit(self) -> int:
        return min((each.exit for each in self.findings), default=0)


def exit_code(steps: Sequence[Step]) -> int:
    """A no outranks a doubt."""
    return min((step.exit for step in steps if step.exit), default=0)


@dataclass
class Preflight:
    checker: Checker
    open_store: Callable[[], Store]
    terms: Terms
    allowed: Collection[Verdict]

    def steps(self, code: Checker | None, manifest: Path, fixtures: Path) -> Iterator[Step]:
        """`code` is the judge without the workers. A store that fails leaves the other steps."""
        reviewed = review(code, manifest) if code and manifest.exists() else None
        if reviewed:
            yield _manifest(reviewed, manifest)
        if fixtures.exists():
            yield self._fixtures(fixtures)
        name = "decode"
        try:
            store = self.open_store()
            yield self._decode(store)
            name = "drain"
            yield self._drain(store, reviewed)
        except UsageError:
            raise
        except JobctlError as error:
            yield Step(name, "the store", [StepFinding(3, " ".join(redact(str(error)).split()))])

    def _fixtures(self, folder: Path) -> Step:
        checked, problems = check_fixtures(self.checker, folder)
        findings = [
            StepFinding(_exit(each.verdict), f"{each.verdict}: {each.detail}", *each[:2])
            for each in problems
            if each.verdict not in self.allowed
        ]
        return Step("fixtures", pluralize(checked, "fixture"), findings)

    def _decode(self, store: Store) -> Step:
        gaps = gaps_in(store, Answer.PREFLIGHT)
        findings = [StepFinding(3, str(gap)) for gap in gaps if self.terms.is_blocked_by(gap)]
        [report] = decode(store, [self.checker], Selection())
        for each in report.standing(with_parked=False, allowed=self.allowed):
            amount = pluralize(each.count - each.parked, "schedule" if each.schedule else "job")
            detail = f"{amount} {each.verdict}: {each.detail}"
            findings.append(StepFinding(_exit(each.verdict), detail, each.wire_name, each.version))
        schedules = pluralize(report.schedules_checked, "schedule")
        return Step("decode", f"{pluralize(report.verdicts.total())} and {schedules}", findings)

    def _drain(self, store: Store, reviewed: ManifestDiff | None) -> Step:
        deployed, findings = WorkersChecker(store), []
        recorded = reviewed.recorded if reviewed else None
        is_fleet_known = deployed.is_known and all(m.routes for m in deployed.manifests.values())
        if not (recorded or is_fleet_known or UNSEEN in self.terms.ignore):
            step = _RECORD if self.checker.apps or self.checker.contracts else _ACCEPT
            findings.append(StepFinding(3, _NOTHING_TO_COMPARE + step))
        had = {
            (name, version)
            for manifest in filter(None, [recorded, *deployed.manifests.values()])
            for name, owner in manifest.owners().items()
            for version in manifest.jobs[owner].versions or [1]
        }
        jobs = [Job.bare(*each) for each in sorted(had)]
        questions: dict[Question, None] = {}
        for job, check_result in zip(jobs, rule(store, self.checker, jobs), strict=True):
            # A name that this code may lack is as good as removed, unless it is drained.
            is_gone = check_result.verdict in (Verdict.NO_HANDLER, Verdict.UNCHECKED)
            is_allowed = (
                check_result.verdict is Verdict.UNCHECKED and check_result.verdict in self.allowed
            )
            if check_result.verdict is not Verdict.OK and not is_allowed:
                versions = frozenset(() if is_gone else [job.version or 1])
                questions[Question(job.id, versions, exact=True)] = None
        questions |= dict.fromkeys(self._still_sent(store, had))
        for drain in drain_status(store, self.checker, list(questions), self.terms):
            if not drain.drained:
                answer = "Not drained." if drain.reasons else "Cannot tell if it is drained."
                detail = " ".join([answer, *(drain.reasons or drain.doubts)])
                name, versions = drain.question.name, drain.question.versions
                findings.append(
                    StepFinding(drain.exit_code, detail, name, min(versions, default=None))
                )
        dropped = "name or version" if len(questions) == 1 else "names or versions"
        checked = f"{len(questions):,} {dropped} that this code drops"
        if self.terms.ignore:
            checked += f"; ignoring {', '.join(sorted(self.terms.ignore))}"
        return Step("drain", checked, findings)

    def _still_sent(self, store: Store, known: Collection[tuple[str, int]]) -> Iterator[Question]:
        """What this code lacks and producers have lately sent, though no manifest has it."""
        since = store.now() - self.terms.quiet_for
        counts = store.counts(Selection(states=frozenset(State)), timed=True)
        traces: list[Count | Traffic] = [*counts, *store.guard_records.traffic()]
        sent = {
            (each.wire_name, each.version or 1)
            for each in traces
            if each.wire_name and each.last_enqueued_at and each.last_enqueued_at > since
        }
        jobs = [Job.bare(*each) for each in sorted(sent.difference(known))]
        for job, check_result in zip(jobs, rule(store, self.checker, jobs), strict=True):
            if check_result.verdict is Verdict.NO_HANDLER and job.id != OTHER_NAMES:
                yield Question(job.id, exact=True)
            elif (
                contract := self.checker.parts(job.id)[1]
            ) and job.version not in contract.versions:
                yield Question(job.id, frozenset([job.version or 1]), exact=True)


def _manifest(reviewed: ManifestDiff, file: Path) -> Step:
    findings = [
        StepFinding(1, f"{each.detail}. {each.fix}".strip(), each.wire_name, each.version)
        for each in reviewed.changes
        if each.breaking
    ]
    if reviewed.changes and not findings:
        findings = [
            StepFinding(1, f"Nothing breaks, but {file} is outdated. Run `jobctl manifest write`.")
        ]
    return Step("manifest", str(file), findings)


def _exit(verdict: object) -> int:
    return 3 if verdict is Verdict.UNCHECKED else 1
