"""Runs the checks of `jobctl preflight`: whether the stored jobs will survive a deploy."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.common.formatting import pluralize
from jobctl.common.redaction import redact
from jobctl.compat.fixtures import check_fixtures
from jobctl.compat.manifest_diff import ManifestDiff, review
from jobctl.errors import JobctlError, UsageError
from jobctl.formats.guard_records import OTHER_NAMES
from jobctl.model import Count, Job, Selection, State, Traffic, Verdict
from jobctl.operations.decode import decode
from jobctl.operations.drain import drain_status
from jobctl.operations.drain_model import UNSEEN, Drain, Question, Terms
from jobctl.operations.filters import gaps_in
from jobctl.operations.verdicts import check_jobs
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker

_NOTHING_TO_COMPARE = (
    "There is no manifest, and what the live workers run is not known, so a removed name would go "
    "unnoticed unless it was enqueued lately. "
)
_RECORD = "Run `jobctl manifest write` on the deployed code, and commit the file."
_ACCEPT = (
    "A decoder lists no names. Add a folder of JSON Schema files as a --registry, or drain each "
    f"name that you remove, and add --ignore {UNSEEN}."
)


class StepFinding(NamedTuple):
    """One reason why a step has not passed."""

    exit: int  # 1 for no, 3 for cannot tell
    detail: str
    wire_name: str | None = None
    version: int | None = None


@dataclass
class PreflightStep:
    """The outcome of one check: manifest, fixtures, decode or drain."""

    step: str  # its name
    checked: str  # what it looked at
    findings: list[StepFinding] = field(default_factory=list)

    @property
    def exit(self) -> int:
        """The step's exit code, in which a no outranks a "cannot tell"."""
        return min((each.exit for each in self.findings), default=0)


def exit_code(steps: Sequence[PreflightStep]) -> int:
    """Return the exit code of all the steps, in which a no outranks a "cannot tell"."""
    return min((step.exit for step in steps if step.exit), default=0)


@dataclass
class Preflight:
    """Checks the code that is about to be deployed against the files and the store."""

    checker: Checker
    open_store: Callable[[], Store]
    terms: Terms
    allowed: Collection[Verdict]

    def steps(
        self, code: Checker | None, manifest: Path, fixtures: Path
    ) -> Iterator[PreflightStep]:
        """Run each step, and yield its outcome. A store that fails leaves the earlier ones valid.

        `code` is the checker without the live workers.
        """
        reviewed = review(code, manifest) if code and manifest.exists() else None
        if reviewed:
            yield _manifest_step(reviewed, manifest)
        if fixtures.exists():
            yield self._check_fixtures(fixtures)
        name = "decode"
        try:
            store = self.open_store()
            yield self._check_jobs(store)
            name = "drain"
            yield self._check_drains(store, reviewed)
        except UsageError:
            raise
        except JobctlError as error:
            yield PreflightStep(
                name, "the store", [StepFinding(3, " ".join(redact(str(error)).split()))]
            )

    def _check_fixtures(self, folder: Path) -> PreflightStep:
        """Check that each fixture decodes, and that each version has one."""
        checked, problems = check_fixtures(self.checker, folder)
        findings = [
            StepFinding(_exit_code_for(each.verdict), f"{each.verdict}: {each.detail}", *each[:2])
            for each in problems
            if each.verdict not in self.allowed
        ]
        return PreflightStep("fixtures", pluralize(checked, "fixture"), findings)

    def _check_jobs(self, store: Store) -> PreflightStep:
        """Check that each unfinished job and each schedule decodes."""
        gaps = gaps_in(store, Answer.PREFLIGHT)
        findings = [StepFinding(3, str(gap)) for gap in gaps if self.terms.is_blocked_by(gap)]
        [report] = decode(store, [self.checker], Selection())
        for each in report.blocking_findings(with_parked=False, allowed=self.allowed):
            amount = pluralize(each.count - each.parked, "schedule" if each.schedule else "job")
            detail = f"{amount} {each.verdict}: {each.detail}"
            findings.append(
                StepFinding(_exit_code_for(each.verdict), detail, each.wire_name, each.version)
            )
        schedules = pluralize(report.schedules_checked, "schedule")
        return PreflightStep(
            "decode", f"{pluralize(report.verdicts.total())} and {schedules}", findings
        )

    def _check_drains(self, store: Store, reviewed: ManifestDiff | None) -> PreflightStep:
        """Check that each name and version which this code drops has drained."""
        deployed, findings = WorkersChecker(store), []
        recorded = reviewed.recorded if reviewed else None
        is_fleet_known = deployed.is_known and all(m.routes for m in deployed.manifests.values())
        if not (recorded or is_fleet_known or UNSEEN in self.terms.ignore):
            step = _RECORD if self.checker.apps or self.checker.contracts else _ACCEPT
            findings.append(StepFinding(3, _NOTHING_TO_COMPARE + step))
        known = {
            (name, version)
            for manifest in filter(None, [recorded, *deployed.manifests.values()])
            for name, owner in manifest.owners().items()
            for version in manifest.jobs[owner].versions or [1]
        }
        questions = dict.fromkeys([*self._dropped(store, known), *self._still_sent(store, known)])
        drains = drain_status(store, self.checker, list(questions), self.terms)
        findings += [_drain_finding(drain) for drain in drains if not drain.drained]
        dropped = "name or version" if len(questions) == 1 else "names or versions"
        checked = f"{len(questions):,} {dropped} that this code drops"
        if self.terms.ignore:
            checked += f"; ignoring {', '.join(sorted(self.terms.ignore))}"
        return PreflightStep("drain", checked, findings)

    def _dropped(self, store: Store, deployed: Collection[tuple[str, int]]) -> Iterator[Question]:
        """Yield a drain question for each deployed name or version that this code cannot take."""
        jobs = [Job.bare(*each) for each in sorted(deployed)]
        for job, check_result in zip(jobs, check_jobs(store, self.checker, jobs), strict=True):
            verdict = check_result.verdict
            if verdict is Verdict.OK or (verdict is Verdict.UNCHECKED and verdict in self.allowed):
                continue
            # A name that this code may lack is as good as removed, unless it is drained.
            if verdict in (Verdict.NO_HANDLER, Verdict.UNCHECKED):
                yield Question(job.id, exact=True)
            else:
                yield Question(job.id, frozenset([job.version or 1]), exact=True)

    def _still_sent(self, store: Store, known: Collection[tuple[str, int]]) -> Iterator[Question]:
        """Yield a drain question for each name or version that is in use and that this code lacks.

        These were enqueued lately, and are not among the `known` ones of any manifest.
        """
        since = store.now() - self.terms.quiet_for
        counts = store.counts(Selection(states=frozenset(State)), timed=True)
        traces: list[Count | Traffic] = [*counts, *store.guard_records.traffic()]
        sent = {
            (each.wire_name, each.version or 1)
            for each in traces
            if each.wire_name and each.last_enqueued_at and each.last_enqueued_at > since
        }
        jobs = [Job.bare(*each) for each in sorted(sent.difference(known))]
        for job, check_result in zip(jobs, check_jobs(store, self.checker, jobs), strict=True):
            contract = self.checker.handler_and_contract(job.id)[1]
            if check_result.verdict is Verdict.NO_HANDLER and job.id != OTHER_NAMES:
                yield Question(job.id, exact=True)
            elif contract and job.version not in contract.versions:
                yield Question(job.id, frozenset([job.version or 1]), exact=True)


def _drain_finding(drain: Drain) -> StepFinding:
    """Say why a name or version is not known to be drained."""
    answer = "Not drained." if drain.reasons else "Cannot tell if it is drained."
    detail = " ".join([answer, *(drain.reasons or drain.doubts)])
    version = min(drain.question.versions, default=None)
    return StepFinding(drain.exit_code, detail, drain.question.name, version)


def _manifest_step(reviewed: ManifestDiff, file: Path) -> PreflightStep:
    """Report the breaking changes, or else that the manifest is outdated."""
    findings = [
        StepFinding(1, f"{each.detail}. {each.fix}".strip(), each.wire_name, each.version)
        for each in reviewed.changes
        if each.breaking
    ]
    if reviewed.changes and not findings:
        findings = [
            StepFinding(1, f"Nothing breaks, but {file} is outdated. Run `jobctl manifest write`.")
        ]
    return PreflightStep("manifest", str(file), findings)


def _exit_code_for(verdict: object) -> int:
    """Return the exit code for a verdict that is not `ok`."""
    return 3 if verdict is Verdict.UNCHECKED else 1
