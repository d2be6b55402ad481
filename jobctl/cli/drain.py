"""`jobctl drain-status`."""

from typing import Annotated

from jobctl.cli import output
from jobctl.cli.command_builder import wire_name
from jobctl.cli.options import Text, Texts, Versions, argument, flag
from jobctl.cli.printer import Printer
from jobctl.cli.status import count_table, print_schedules
from jobctl.common.formatting import format_duration
from jobctl.common.option_values import choices, duration
from jobctl.config.session import Session
from jobctl.operations import drain as draining
from jobctl.operations import suggested_repairs
from jobctl.operations.drain_model import IGNORABLE, Drain, Question, Terms, read_window
from jobctl.operations.json_documents import count_document, schedule_document

_ANSWERS = {0: ("Drained", "green"), 1: ("Not drained", "red"), 3: ("Cannot tell", "yellow")}

QuietFor = Annotated[
    str, flag("--quiet-for", "SPAN", "How long ago the last enqueue must be (5m; 0 for any).")
]
Ignore = Annotated[
    Texts, flag("--ignore", "WHAT", "Leave out a state, schedules, unreadable or unseen.")
]


def drain_terms(session: Session, quiet_for: str, ignore: Texts) -> Terms:
    """Return what counts as drained, by the flags and the settings."""
    return Terms(
        ignore=choices(session.settings.ignore, IGNORABLE, "--ignore" if ignore else "ignore"),
        quiet_for=duration(quiet_for, "--quiet-for"),
        window=read_window(session.settings.tables["window"]),
    )


def drain_status(
    session: Session,
    printer: Printer,
    name: Annotated[str, argument("NAME", "The wire name.")],
    versions: Versions = None,
    wait: Annotated[Text, flag("--wait", "SPAN", "Wait this long for the drain.")] = None,
    quiet_for: QuietFor = "5m",
    ignore: Ignore = None,
    exact: Annotated[bool, flag("--exact", None, "Do not suspect a mistyped name.")] = False,
) -> int:
    """Drained means that no job in flight, no parked job and no schedule has the name, and that
    producers have gone quiet. Exits 0 if so, 1 if not, and 3 if it cannot tell.

    \b
    Example: jobctl drain-status email:welcome --version 1 --wait 10m
    """
    terms = drain_terms(session, quiet_for, ignore)
    question = Question(wire_name(name), frozenset(versions or ()), exact)
    if wait is None:
        [drain] = draining.drain_status(session.store, session.checker, [question], terms)
    else:
        limit = duration(wait, "--wait")
        if limit < terms.quiet_for:
            output.note("--wait is shorter than --quiet-for, so it cannot end in a drain.")
        with output.waiting() as show:
            drain = draining.wait_for_drain(
                session.store,
                session.checker,
                question,
                terms,
                limit,
                lambda so_far: show(f"Waiting. {(so_far.reasons or so_far.doubts)[0]}"),
            )
    if printer.wants_json:
        _print_json(printer, drain)
    else:
        _print_answer(printer, drain)
        _print_next(session, printer, drain, terms)
    return drain.exit_code


def _print_json(printer: Printer, drain: Drain) -> None:
    fields = (
        *("drained", "names", "in_flight", "parked", "last_due_at", "last_enqueued_at"),
        *("remove_after", "decided_by", "reasons", "doubts", "lookalikes", "cannot_see"),
    )
    printer.json(
        {name: getattr(drain, name) for name in fields}
        | {
            "counts": list(map(count_document, drain.counts)),
            "schedules": list(map(schedule_document, drain.schedules)),
        }
    )


def _print_answer(printer: Printer, drain: Drain) -> None:
    (answer, colour), question = _ANSWERS[drain.exit_code], drain.question
    subject = " ".join([question.name, *map(output.version_of, sorted(question.versions))])
    if aliases := [name for name in drain.names if name != question.name]:
        subject += f" (with {', '.join(aliases)})"
    printer.heading()
    output.say()
    output.say(f"{answer}: {subject}", f"bold {colour}")
    for text in drain.reasons or drain.doubts:
        output.say(f"- {text}")
    if drain.counts:
        output.say()
        output.print_table(*count_table(drain.counts))
    print_schedules(drain.schedules)
    if not drain.drained and drain.remove_after and drain.remove_after > drain.as_of:
        output.say()
        if drain.last_due_at and drain.last_due_at != drain.remove_after:
            output.say(f"Last job due: {output.when(drain.last_due_at)}.")
        rule, _, window = str(drain.decided_by).partition(".")
        rule = f"{window} {rule}" if window else rule
        output.say(f"Not before {output.when(drain.remove_after)}, by the {rule}.")
    if drain.drained:
        output.say()
        output.say("Not seen by this answer:", "dim")
        for text in drain.cannot_see:
            output.say(f"- {text}", "dim")


def _print_next(session: Session, printer: Printer, drain: Drain, terms: Terms) -> None:
    """Print the command to run next."""
    question = drain.question
    versions = [word for each in sorted(question.versions) for word in ("--version", each)]
    if drain.lookalikes:
        printer.next_step("drain-status", drain.lookalikes[0], *versions)
    elif repair := suggested_repairs.for_drain(session.store, session.code, drain):
        printer.next_step(*repair)
    elif drain.counts:
        printer.next_step("list", *drain.names, *versions)
    elif drain.drained is False and not drain.schedules and not terms.window:
        wait = format_duration(terms.quiet_for * 3).replace(" ", "")
        printer.again("--wait", wait, without=("wait",))
    else:
        printer.next_step("decode" if drain.drained and session.checker else "status")
