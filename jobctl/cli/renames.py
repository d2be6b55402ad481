"""Prints the table of renamed tasks, for `preflight`, `decode` and `manifest`."""

import shlex
from collections.abc import Callable, Sequence

from jobctl.cli import output
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.common.program import program
from jobctl.model import Selection
from jobctl.operations.preflight import PreflightStep, StepFinding
from jobctl.operations.renames import Rename

_TITLE = "These tasks look renamed. Their stored jobs would have no handler."
_HEADERS = ("OLD NAME", "NEW NAME", "JOBS")


def print_renames(
    printer: Printer, renames: Sequence[Rename], selection: Selection | None = None
) -> None:
    """Print one row for each rename, and the edit for each that has stored jobs."""
    if not renames:
        return
    output.say()
    output.say(_TITLE, "bold")
    print_rename_table([(each.old, each.new, each.jobs) for each in renames])
    for edit in filter(None, (each.edit for each in renames)):
        if selection:
            printer.repair(edit, selection)
        else:
            printer.next_step(*edit, label="Repair")


def print_rename_table(rows: Sequence[tuple[str, str] | tuple[str, str, int]]) -> None:
    """Print old and new names, with the number of stored jobs if the rows have it."""
    headers = _HEADERS[: len(rows[0])]
    if output.fits(headers, rows):
        output.print_table(headers, rows)
        return
    for old, new, *jobs in rows:
        stored = f" ({jobs[0]:,} stored)" if jobs else ""
        output.say(old, wrap=False)
        output.say(f"{'':2}-> {new}{stored}", wrap=False)


def shortened(step: PreflightStep, renames: Sequence[Rename]) -> list[StepFinding]:
    """Return a step's findings with no repeats: of the table of renames, or of each other."""
    findings = step.findings
    old_names = {each.old for each in renames}
    if step.step == "manifest" and any(each.wire_name in old_names for each in findings):
        others = [each for each in findings if each.wire_name not in old_names]
        number = pluralize(len(findings) - len(others), "name")
        findings = [StepFinding(1, f"{number} renamed, as the table below shows."), *others]
    if step.step != "drain":
        return findings
    alike: dict[StepFinding, list[str]] = {}
    for each in findings:
        names = alike.setdefault(each._replace(wire_name=None), [])
        if each.wire_name:
            names.append(each.wire_name)
    return [each._replace(wire_name=", ".join(names) or None) for each, names in alike.items()]


def print_renames_markdown(renames: Sequence[Rename], escape: Callable[[str], str]) -> None:
    """Print the same table for a pull request."""
    if renames:
        print(f"\n{_TITLE}\n\n| Old name | New name | Jobs | Repair |\n|---|---|---|---|")
    for each in renames:
        command = f"{program()} {shlex.join(each.edit)}" if each.edit else ""
        print(f"| {escape(each.old)} | {escape(each.new)} | {each.jobs:,} | {escape(command)} |")
