"""Runs the checks of `jobctl preflight`: whether the stored jobs will survive a deploy."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.common.formatting import format_duration, pluralize
from jobctl.common.name_rules import NO_NAME_RULES, NameRules
from jobctl.common.program import program
from jobctl.common.redaction import redact
from jobctl.compat.deployed_changes import breaking_changes
from jobctl.compat.fixtures import check_fixtures
from jobctl.compat.manifest import Manifest
from jobctl.compat.manifest_diff import ManifestDiff, review
from jobctl.errors import JobctlError, UsageError
from jobctl.model import Job, Selection, Verdict
from jobctl.operations.decode import VerdictGroup, decode, open_gaps
from jobctl.operations.drain import drain_status
from jobctl.operations.drain_model import RECENT, UNSEEN, Drain, Question, Terms
from jobctl.operations.recent import (
    HIDES_TRAFFIC,
    SHORTEST_PERIOD,
    RecentTraffic,
    check_finished,
    check_sightings,
    read_recent,
)
from jobctl.operations.renames import Rename, renames_of
from jobctl.operations.verdicts import check_jobs
from jobctl.operations.worker_verdicts import WorkersChecker
from jobctl.registry.checker import Checker

_NOTHING_TO_COMPARE = (
    "There is no manifest, and what the live workers run is not known, so a removed name would go "
    "unnoticed unless it was enqueued lately. "
)
_RECORD = "Run `{} manifest write` on the deployed code, and commit the file."
_ACCEPT_CHANGE = "If no job is affected, run `{} manifest write` and commit the file."
_ACCEPT = (
    "A decoder lists no names. Add a folder of JSON Schema files as a --registry, or drain each "
    f"name that you remove, and add --ignore {UNSEEN}."
)
_NO_INNER_NAMES = (
    "No manifest lists the names that the dispatcher calls, so a removed one would go unnoticed. "
    "Add their modules as a --registry, and run `{} manifest write` on the deployed code. If "
    f"they are all tasks of the app, add --ignore {UNSEEN}."
)


class StepFinding(NamedTuple):
    """One reason why a step has not passed, or a note on it."""

    exit: int  # 1 for no, 3 for cannot tell, 0 for a note
    detail: str
    wire_name: str | None = None
    version: int | None = None


@dataclass
class PreflightStep:
    """The outcome of one check: manifest, fixtures, decode, recent or drain."""

    step: str  # its name
    checked: str  # what it looked at
    findings: list[StepFinding] = field(default_factory=list)
    notes: list[StepFinding] = field(default_factory=list)  # these do not change the answer
    finished_names: set[str | None] = field(default_factory=set)  # whose finished jobs it failed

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
    rules: NameRules = NO_NAME_RULES
    renames: list[Rename] = field(default_factory=list)  # set by `steps`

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
            yield self._check_jobs(store, reviewed)
            if RECENT not in self.terms.ignore:
                name = RECENT
                yield self._check_recent(store)
            name = "drain"
            yield self._check_drains(store, code, reviewed)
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
            if each.verdict not in (*self.allowed, *self.rules.rules_for(each.wire_name).allow)
        ]
        return PreflightStep("fixtures", pluralize(checked, "fixture"), findings)

    def _check_jobs(self, store: Store, reviewed: ManifestDiff | None) -> PreflightStep:
        """Check that each unfinished job and each schedule decodes."""
        doubts, mentioned = open_gaps(store, Answer.PREFLIGHT, Selection(), self.terms)
        # The step `recent` reports the gaps that hide recent traffic.
        findings = [StepFinding(3, str(gap)) for gap in doubts if gap.unseen not in HIDES_TRAFFIC]
        notes = [StepFinding(0, gap.what) for gap in mentioned if gap.unseen not in HIDES_TRAFFIC]
        [report] = decode(store, [self.checker], Selection(), ignore=self.terms.ignore)
        changes = reviewed.changes if reviewed else ()
        self.renames = renames_of(store, self.checker, report.missing_names, changes)
        for each in report.blocking_findings(with_parked=False, allowed=self.allowed):
            amount = pluralize(each.count - each.parked, "schedule" if each.schedule else "job")
            findings.append(_finding(_exit_code_for(each.verdict), amount, each))
        parked = [each for each in report.parked_findings if each.verdict not in self.allowed]
        notes += [_finding(0, pluralize(each.parked, "parked job"), each) for each in parked]
        left_out = sum(each.parked for each in parked)
        jobs, schedules = report.verdicts.total() - left_out, report.schedules_checked
        checked = f"{pluralize(jobs)} and {pluralize(schedules, 'schedule')}"
        if not (jobs or schedules):
            checked = "no job in flight and no schedule to check"
        if left_out:
            checked += f"; the findings on {pluralize(left_out, 'parked job')} do not count"
        return PreflightStep("decode", checked, findings, notes)

    @cached_property
    def _recent_traffic(self) -> RecentTraffic:
        """The traffic of the last --quiet-for, or five minutes. It is read once for two steps."""
        store = self.open_store()
        return read_recent(store, store.now() - max(self.terms.quiet_for, SHORTEST_PERIOD))

    def _check_recent(self, store: Store) -> PreflightStep:
        """Check that this code can take what producers have sent lately."""
        traffic, step = self._recent_traffic, PreflightStep(RECENT, "")
        for gap in traffic.gaps:
            if self.terms.is_blocked_by(gap):
                step.findings.append(StepFinding(3, str(gap)))
            else:
                step.notes.append(StepFinding(0, gap.what))
        for each in self._findings_on(store, traffic.jobs):
            amount = pluralize(each.count, "finished job")
            step.findings.append(_finding(_exit_code_for(each.verdict), amount, each))
            step.finished_names.add(each.wire_name)
        sightings = check_sightings(store, self.checker, traffic)
        for (name, version, *_), (verdict, detail, _) in sightings:
            if verdict is not Verdict.OK and verdict not in self.allowed:
                text = f"sent lately, and {verdict}: {detail}"
                step.findings.append(StepFinding(_exit_code_for(verdict), text, name, version))
        for each in self._findings_on(store, traffic.older):
            step.notes.append(_finding(0, "an older finished job is", each))
        period = format_duration(max(self.terms.quiet_for, SHORTEST_PERIOD))
        step.checked = _describe_traffic(traffic, len(sightings), period)
        return step

    def _findings_on(self, store: Store, finished: Sequence[Job]) -> list[VerdictGroup]:
        """Return the findings on some finished jobs, but for those that are allowed."""
        report = check_finished(store, self.checker, finished)
        return report.blocking_findings(with_parked=True, allowed=self.allowed)

    def _check_drains(
        self, store: Store, code: Checker | None, reviewed: ManifestDiff | None
    ) -> PreflightStep:
        """Check that each name and version which this code drops has drained.

        With no manifest file, so must each name whose payloads it takes less of than the workers.
        """
        deployed, findings = WorkersChecker(store), []
        recorded = reviewed.recorded if reviewed else None
        is_fleet_known = deployed.is_known and all(m.routes for m in deployed.manifests.values())
        if not (recorded or is_fleet_known or UNSEEN in self.terms.ignore):
            lists_names = self.checker.apps or self.checker.contracts
            step = _RECORD.format(program()) if lists_names else _ACCEPT
            findings.append(StepFinding(3, _NOTHING_TO_COMPARE + step))
        elif code and code.has_code and self._may_lack_inner_names(recorded):
            findings.append(StepFinding(3, _NO_INNER_NAMES.format(program())))
        known = _names_and_versions([recorded, *deployed.manifests.values()])
        questions = dict.fromkeys([*self._dropped(store, known), *self._still_sent(store, known)])
        changed: dict[str, str] = {}
        if code and not recorded:
            changed = breaking_changes(code, deployed.manifests.values())
        questions |= dict.fromkeys(Question(name, is_known=True) for name in changed)
        drains = drain_status(store, self.checker, list(questions), self.terms)
        findings += [_drain_finding(drain, changed) for drain in drains if not drain.drained]
        dropped = "name or version" if len(questions) == 1 else "names or versions"
        checked = f"{len(questions):,} {dropped} that this code drops"
        if changed:
            checked += " or breaks"
        if self.terms.ignore:
            checked += f"; ignoring {', '.join(sorted(self.terms.ignore))}"
        return PreflightStep("drain", checked, findings)

    def _may_lack_inner_names(self, recorded: Manifest | None) -> bool:
        """Return whether a name that a dispatcher calls could go without a manifest showing it.

        An app, and so a worker's manifest, lists only its tasks.
        """
        if UNSEEN in self.terms.ignore or not self.rules.names_with("dispatch"):
            return False
        return not (recorded and recorded.modules)

    def _dropped(self, store: Store, deployed: Collection[tuple[str, int]]) -> Iterator[Question]:
        """Yield a drain question for each deployed name or version that this code cannot take."""
        jobs = [Job.bare(*each) for each in sorted(deployed)]
        for job, check_result in zip(jobs, check_jobs(store, self.checker, jobs), strict=True):
            verdict = check_result.verdict
            if verdict is Verdict.OK or (verdict is Verdict.UNCHECKED and verdict in self.allowed):
                continue
            # A name that this code may lack is as good as removed, unless it is drained.
            if verdict in (Verdict.NO_HANDLER, Verdict.UNCHECKED):
                yield Question(job.id, is_known=True)
            else:
                yield Question(job.id, frozenset([job.version or 1]), is_known=True)

    def _still_sent(self, store: Store, known: Collection[tuple[str, int]]) -> Iterator[Question]:
        """Yield a drain question for each name or version that is in use and that this code lacks.

        These were enqueued lately, and are not among the `known` ones of any manifest.
        """
        since = store.now() - self.terms.quiet_for
        sent = self._recent_traffic.names_sent_since(since) if self.terms.quiet_for else set()
        sent |= {
            (each.wire_name, each.version or 1)
            for each in store.counts(Selection(), timed=True)
            if each.wire_name and each.last_enqueued_at and each.last_enqueued_at > since
        }
        jobs = [Job.bare(*each) for each in sorted(sent.difference(known))]
        for job, check_result in zip(jobs, check_jobs(store, self.checker, jobs), strict=True):
            contract = self.checker.handler_and_contract(job.id)[1]
            if check_result.verdict is Verdict.NO_HANDLER:
                yield Question(job.id, is_known=True)
            elif contract and job.version not in contract.versions:
                yield Question(job.id, frozenset([job.version or 1]), is_known=True)


def _finding(code: int, subject: str, group: VerdictGroup) -> StepFinding:
    """Turn the verdict on a group of jobs into a finding. `subject` says which jobs they are."""
    detail = f"{subject} {group.verdict}: {group.detail}"
    return StepFinding(code, detail, group.wire_name, group.version)


def _describe_traffic(traffic: RecentTraffic, names: int, period: str) -> str:
    """Say how much recent traffic was checked. `names` counts those that came with no payload."""
    parts = []
    if traffic.jobs:
        parts.append(pluralize(len(traffic.jobs), "finished job"))
    if names:
        parts.append(f"{pluralize(names, 'name')} with no payload")
    text = f"{' and '.join(parts) or 'no traffic to check'} from the last {period}"
    if traffic.older:
        text += f"; {pluralize(len(traffic.older), 'older finished job')}"
    return text


def _drain_finding(drain: Drain, changed: Mapping[str, str]) -> StepFinding:
    """Say why a name or version is not known to be drained, and what change makes that matter."""
    answer = "Not drained." if drain.reasons else "Cannot tell if it is drained."
    detail = " ".join([answer, *(drain.reasons or drain.doubts)])
    if change := changed.get(drain.question.name or ""):
        advice = _ACCEPT_CHANGE.format(program())
        detail = f"Compared with the live workers, {change}. {detail} {advice}"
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
        advice = f"Run `{program()} manifest write`."
        findings = [StepFinding(1, f"Nothing breaks, but {file} is outdated. {advice}")]
    return PreflightStep("manifest", str(file), findings)


def _exit_code_for(verdict: object) -> int:
    """Return the exit code for a verdict that is not `ok`."""
    return 3 if verdict is Verdict.UNCHECKED else 1


def _names_and_versions(manifests: Sequence[Manifest | None]) -> set[tuple[str, int]]:
    """Return each wire name and version that any of these manifests can take."""
    return {
        (name, version)
        for manifest in filter(None, manifests)
        for name, owner in manifest.owners().items()
        for version in manifest.jobs[owner].versions or [1]
    }
