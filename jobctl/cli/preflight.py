"""The command `jobctl preflight`, with its output for a terminal and for a pull request."""

import re
from pathlib import Path
from typing import Annotated, Any

from jobctl.cli import output
from jobctl.cli.drain import QuietFor, drain_terms
from jobctl.cli.options import Text, Texts, flag
from jobctl.cli.printer import Printer
from jobctl.cli.renames import print_renames, print_renames_markdown, shortened
from jobctl.common.option_values import choices, expand_path
from jobctl.compat.fixtures import DEFAULT_FOLDER
from jobctl.compat.manifest import DEFAULT_FILE
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.model import State, Verdict
from jobctl.operations.drain_model import RECENT
from jobctl.operations.preflight import Preflight, PreflightStep, StepFinding, exit_code
from jobctl.operations.renames import Rename

# By exit code: the overall answer, the word for one step, and the colour.
_ANSWERS = {
    0: ("Safe to deploy", "passed", "green"),
    1: ("Not safe to deploy", "failed", "red"),
    3: ("Cannot tell whether it is safe to deploy", "cannot tell", "yellow"),
}
_SHOWN = 30  # findings of each step
_RECENT_ADVICE = (
    "What was sent lately counts even if it has run, since its producers may send more. Change "
    f"them first. If you have, run this again once that period is over, or add --ignore {RECENT}."
)


def preflight(
    session: Session,
    printer: Printer,
    markdown: Annotated[bool, flag("--markdown", None, "Print it for a pull request.")] = False,
    manifest: Annotated[Text, flag("--manifest", "FILE", f"The manifest ({DEFAULT_FILE}).")] = None,
    fixtures: Annotated[
        Text, flag("--fixtures", "DIR", f"The fixtures ({DEFAULT_FOLDER}).")
    ] = None,
    allow: Annotated[Texts, flag("--allow", "VERDICT", "Accept this verdict.")] = None,
    quiet_for: QuietFor = "5m",
    ignore: Annotated[
        Texts,
        flag("--ignore", "WHAT", "Leave out a state, schedules, unreadable, unseen or recent."),
    ] = None,
) -> int:
    """Run it with the code that is about to be deployed. It checks the manifest and the fixtures
    where they exist, decodes the stored jobs and those that finished lately, and asks whether each
    name and version that this code drops has drained. Exits 0 if it is safe, 1 if not, and 3 if it
    cannot tell.

    \b
    Example: jobctl preflight --registry shop.celery:app --markdown
    """
    if markdown and printer.wants_json:
        raise UsageError("Give --markdown or --json, not both.")
    terms = drain_terms(session, quiet_for, ignore, has_recent_step=True)
    allowed = choices(allow, list(Verdict), "--allow")
    settings = session.settings
    file = _existing(manifest, settings.manifest) or settings.in_app_folder(DEFAULT_FILE)
    folder = _existing(fixtures, settings.fixtures) or settings.in_app_folder(DEFAULT_FOLDER)
    session.leave_out_registry(file)
    if session.checks_by_workers and not session.code:
        raise UsageError(
            "@workers is what is deployed already. Give the new code, such as --registry app.jobs."
        )
    checker, rules = session.required_checker(), session.settings.names
    gate = Preflight(checker, lambda: session.store, terms, allowed, rules)
    steps = list(gate.steps(session.code, file, folder))
    code = exit_code(steps)
    if printer.wants_json:
        documents = list(map(_document, steps))
        is_safe = None if code == 3 else not code
        printer.json({"safe": is_safe, "steps": documents, "renames": gate.renames})
    elif markdown:
        _print_markdown(steps, code, gate.renames)
    else:
        _print_steps(printer, steps, code, gate.renames)
    return code


def _document(step: PreflightStep) -> dict[str, Any]:
    return {
        "step": step.step,
        "checked": step.checked,
        "findings": [each._asdict() for each in step.findings],
        "notes": [each._asdict() for each in step.notes],
        "exit": step.exit,
    }


def _existing(named: str | None, saved: Path | None) -> Path | None:
    """Return the path that an option or else the settings file names. It must exist."""
    if named is None and saved:
        named = str(saved)
    if named is not None and not (named and expand_path(named).exists()):
        raise UsageError(f"'{named}' does not exist. Check the path.")
    return expand_path(named) if named else None


def _lines(step: PreflightStep, renames: list[Rename]) -> list[str]:
    """Return a line for each of a step's first findings and notes, and one that counts the rest."""
    findings = shortened(step, renames)
    lines = [*map(_line, findings), *(f"Note: {_line(each)}" for each in step.notes)]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"... and {len(lines) - _SHOWN:,} more. --json has them all."]
    return lines


def _line(finding: StepFinding) -> str:
    subject = f"{finding.wire_name} v{finding.version}" if finding.version else finding.wire_name
    return f"{subject}: {finding.detail}" if subject else finding.detail


def _print_steps(
    printer: Printer, steps: list[PreflightStep], code: int, renames: list[Rename]
) -> None:
    if printer.session.opened:
        printer.heading()
        output.say()
    answer, _, colour = _ANSWERS[code]
    output.say(f"{answer}.", f"bold {colour}")
    output.say()
    for step in steps:
        _, word, colour = _ANSWERS[step.exit]
        output.say(f"{word:13}{step.step}: {step.checked}", colour, indent=13)
        for line in _lines(step, renames):
            output.say(f"{'':13}- {line}")
    print_renames(printer, renames)
    if not code:
        return
    worst = next(step for step in steps if step.exit == code)
    if worst.step == RECENT and code == 1:
        output.say()
        output.say(_RECENT_ADVICE)
    _suggest_next_step(printer, worst)


def _suggest_next_step(printer: Printer, worst: PreflightStep) -> None:
    """Print the command that shows more about the step that decided the answer."""
    named = [each for each in worst.findings if each.wire_name and each.exit == worst.exit]
    if worst.step == "manifest" and not named:  # it is only outdated
        printer.next_step("manifest", "write", *filter(None, [printer.flags["manifest"]]))
    elif worst.step in ("manifest", "fixtures"):
        printer.next_step(worst.step, "check")
    elif named:
        name, version = named[0].wire_name, named[0].version
        filters = (name, "--version", version) if version else (name,)
        if name in worst.finished_names:
            printer.next_step("decode", *filters, "--state", State.FINISHED)
        else:
            printer.next_step("decode" if worst.step == "decode" else "drain-status", *filters)


def _print_markdown(steps: list[PreflightStep], code: int, renames: list[Rename]) -> None:
    print(f"### jobctl: {_ANSWERS[code][0]}\n\n| Step | Result | Checked |\n|---|---|---|")
    for step in steps:
        print(f"| {step.step} | {_ANSWERS[step.exit][1]} | {_escape(step.checked)} |")
    for step in (each for each in steps if each.findings or each.notes):
        print(f"\n**{step.step}**\n")
        for line in _lines(step, renames):
            print(f"- {_escape(line)}")
    print_renames_markdown(renames, _escape)


def _escape(text: str) -> str:
    """Escape text for Markdown, so that a stored name cannot become markup, a link or a mention."""
    inert = re.sub(r"(?<=[@#])(?=\w)|(?<=:)(?=//)|(?<=www)(?=\.)", "\u200b", output.plain(text))
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", inert)
