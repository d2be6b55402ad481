"""`jobctl decode`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from jobctl.backends.gaps import Answer, Unseen
from jobctl.backends.store import Store
from jobctl.cli import output
from jobctl.cli.command_builder import reads_finished
from jobctl.cli.options import Texts, flag
from jobctl.cli.printer import Printer
from jobctl.cli.renames import print_renames
from jobctl.common.formatting import pluralize
from jobctl.common.option_values import choices
from jobctl.common.program import program
from jobctl.config.session import Session
from jobctl.model import Selection, Verdict
from jobctl.operations.decode import Report, VerdictGroup, filter_warnings, open_gaps
from jobctl.operations.decode import decode as decode_store
from jobctl.operations.drain_model import SCHEDULES, UNSEEN, Terms
from jobctl.operations.filters import gaps_in
from jobctl.operations.renames import renames_of
from jobctl.operations.typo_suggestions import other_state_hints, parked_in_other_states

_SHOWN = 50


@reads_finished
def decode(
    session: Session,
    printer: Printer,
    selection: Selection,
    allow: Annotated[Texts, flag("--allow", "VERDICT", "Accept this verdict.")] = None,
    rollback: Annotated[
        Texts, flag("--rollback", "SOURCE", "Also check the previous release's registry.")
    ] = None,
    ignore: Annotated[
        Texts, flag("--ignore", "WHAT", "Accept what cannot be read: schedules or unseen.")
    ] = None,
) -> int:
    """Every job and schedule is checked, and nothing is changed. Parked jobs are reported, but
    count only when --state names them. Exits 0 if all decode, 1 on a finding, and 3 if some jobs
    cannot be judged.

    \b
    Example: jobctl decode --registry app.jobs:registry
    """
    allowed = choices(allow, list(Verdict), "--allow")
    checkers = [session.required_checker()]
    if rollback:
        checkers.append(session.load_checker(rollback, Path.cwd()))
    terms = Terms(ignore=_ignored(session, ignore))
    gaps, mentioned = open_gaps(session.store, Answer.DECODE, selection, terms)
    doubts, unseen = list(map(str, gaps)), [gap.what for gap in mentioned]
    with output.progress("Decoding") as progress:
        reports = decode_store(session.store, checkers, selection, progress, terms.ignore)
    blocking = [
        each.blocking_findings(with_parked=selection.states_named, allowed=allowed)
        for each in reports
    ]
    doubts += filter_warnings(session.store, checkers[0], selection, reports[0])
    code = _exit_code(blocking, doubts)
    hints = _loss_warnings(session.store, blocking[0])
    if not reports[0].matched:
        hints += other_state_hints(parked_in_other_states(session.store, selection))
    renames = renames_of(session.store, checkers[0], reports[0].missing_names, selection=selection)
    if printer.wants_json:
        document = _document(reports[0]) | {
            "caveats": [*checkers[0].caveats, *unseen, *doubts, *hints]
        }
        document["unreadable"] = reports[0].unreadable.count
        document["renames"] = renames
        printer.json(document | ({"rollback": _document(reports[1])} if rollback else {}))
        return code
    printer.heading()
    for title, report, findings in zip(
        ("this code", "the rollback"), reports, blocking, strict=False
    ):
        _print_report(title, report, findings)
        if findings or not doubts:
            _print_answer(report, findings, allowed)
    for doubt in doubts:
        output.say(f"Cannot tell. {doubt}", "yellow")
    for text in unseen:
        output.say(f"Not seen: {text}", "dim")
    for hint in hints:
        output.note(hint)
    printer.caveats()
    if len(renames) > 1 or (renames and not any(each.repair for each in blocking[0])):
        print_renames(printer, renames, selection)
    else:
        _print_next(printer, selection, reports[0], blocking)
    return code


def _ignored(session: Session, flag_values: Texts) -> frozenset[str]:
    """Return the words of --ignore. The `ignore` setting may also have some for other commands."""
    known = (SCHEDULES, UNSEEN)
    if flag_values:
        return choices(flag_values, known, "--ignore")
    words = ",".join(session.settings.ignore).lower().split(",")
    return frozenset(word.strip() for word in words).intersection(known)


def _loss_warnings(store: Store, findings: Collection[VerdictGroup]) -> list[str]:
    """Return a warning if workers would throw the failing jobs away rather than park them."""
    failing = [each for each in findings if each.verdict is not Verdict.UNCHECKED]
    if not (store.traits.drops_unrouted and any(not each.schedule for each in failing)):
        return []
    warning = "Without jobctl's guard, a worker with this code will throw these jobs away."
    for gap in gaps_in(store, Answer.PARKED_LIST):
        if gap.unseen is Unseen.PARKED_JOBS:
            return [f"{warning} {gap.step}"]
    if all(each.guarded for each in store.fleet().live):
        return []
    return [f"{warning} `{program()} workers` shows which workers may lack it."]


def _print_next(
    printer: Printer, selection: Selection, report: Report, blocking: list[list[VerdictGroup]]
) -> None:
    """Print the command to run next."""
    first = next((each for findings in blocking for each in findings if not each.schedule), None)
    # What would suit the rollback may not suit this code.
    if repair := next((each.repair for each in blocking[0] if each.repair), None):
        printer.repair(repair, selection)
    elif first:
        printer.next_step("show", first.sample_ids[0])
    elif not report.verdicts and selection == Selection() and printer.session.code:
        printer.next_step("preflight")  # an empty queue proves little, and this checks its traffic
    else:
        printer.next_step("status")


def _exit_code(blocking: list[list[VerdictGroup]], doubts: list[str]) -> int:
    """Return 1 if a job will not decode, 3 if that cannot be told, and otherwise 0."""
    verdicts = {finding.verdict for findings in blocking for finding in findings}
    if verdicts - {Verdict.UNCHECKED}:
        return 1
    return 3 if verdicts or doubts else 0


def _document(report: Report) -> dict[str, Any]:
    return {
        "checked": report.verdicts.total(),
        "schedules_checked": report.schedules_checked,
        "verdicts": {verdict: report.verdicts[verdict] for verdict in Verdict},
        "findings": report.findings,
        "notes": report.notes,
    }


def _print_report(title: str, report: Report, blocking: Collection[VerdictGroup]) -> None:
    output.say()
    checked = pluralize(report.verdicts.total())
    if report.schedules_checked:
        checked += f" and {pluralize(report.schedules_checked, 'schedule')}"
    tallies = ", ".join(f"{report.verdicts[v]:,} {v}" for v in Verdict if report.verdicts[v])
    output.say(f"Checked {checked} against {title}{': ' if tallies else ''}{tallies}.")
    findings = [*blocking, *(each for each in report.findings if each not in blocking)]
    if findings or report.notes:
        output.say()
    for each in [*findings, *report.notes][:_SHOWN]:
        amount = pluralize(each.count, "schedule" if each.schedule else "job")
        if each.parked:
            amount += f" ({'all' if each.parked == each.count else f'{each.parked:,}'} parked)"
        label = "note" if each.verdict is Verdict.OK else each.verdict
        subject = f"{output.name_of(each.wire_name)} {output.version_of(each.version)}"
        output.say(f"{label:16}{subject}, {amount}", "red" if each in blocking else "", indent=16)
        if each.detail:
            output.say(f"{'':16}{each.detail}", "dim")
    if len(findings) > _SHOWN:
        output.say(f"... and {len(findings) - _SHOWN:,} more findings. --json has them all.")
    output.say()


def _print_answer(
    report: Report, blocking: Collection[VerdictGroup], allowed: Collection[Verdict]
) -> None:
    """Print the conclusion: safe, not safe, or cannot tell."""
    findings = report.findings
    failing = sum(each.verdict is not Verdict.UNCHECKED for each in blocking)
    if failing:
        output.say(f"Not safe: {pluralize(failing, 'finding')} to fix or --allow.", "bold red")
    elif blocking:
        output.say(
            "Cannot tell: some jobs are unchecked. --allow unchecked accepts that.", "yellow"
        )
    elif parked := sum(each.parked for each in findings if each.verdict not in allowed):
        output.say(f"Safe for the jobs in flight, but not for {parked:,} parked.", "bold yellow")
        output.say("Parked jobs count only when --state names them.")
    elif findings:
        output.say("Safe: each finding is allowed.", "bold green")
    elif not (report.verdicts or report.schedules_checked):
        output.say("There was nothing to check.", "bold")
    else:
        output.say("Safe: everything decodes.", "bold green")
