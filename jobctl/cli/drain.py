"""`jobctl drain-status`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from jobctl.cli import output
from jobctl.cli.command_builder import wire_name
from jobctl.cli.options import Text, Texts, Versions, argument, flag
from jobctl.cli.printer import Printer
from jobctl.cli.status import count_table, print_schedules
from jobctl.common.option_values import choices, duration
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.formats import payload_paths
from jobctl.formats.text_files import read_text
from jobctl.operations import drain as draining
from jobctl.operations import suggested_repairs
from jobctl.operations.drain_blockers import list_arguments
from jobctl.operations.drain_model import IGNORABLE, RECENT, Drain, Question, Terms, read_window
from jobctl.operations.json_documents import count_document, schedule_document
from jobctl.operations.trends import Trend, backlog, describe_backlog, pace_document
from jobctl.operations.unserved_queues import pause_advice

_ANSWERS = {0: ("Drained", "green"), 1: ("Not drained", "red"), 3: ("Cannot tell", "yellow")}

QuietFor = Annotated[
    str, flag("--quiet-for", "SPAN", "How long ago the last enqueue must be (5m; 0 for any).")
]
Ignore = Annotated[
    Texts, flag("--ignore", "WHAT", "Leave out a state, schedules, unreadable or unseen.")
]


def drain_terms(
    session: Session, quiet_for: str, ignore: Texts, *, has_recent_step: bool = False
) -> Terms:
    """Return what counts as drained, by the flags and the settings."""
    # The setting is shared with `preflight`, so it may name a step that this command lacks.
    words = (*IGNORABLE, RECENT) if has_recent_step or not ignore else IGNORABLE
    ignored = choices(session.settings.ignore, words, "--ignore" if ignore else "ignore")
    return Terms(
        ignore=ignored if has_recent_step else ignored - {RECENT},
        quiet_for=duration(quiet_for, "--quiet-for"),
        window=read_window(session.settings.tables["window"]),
        is_exact=lambda name: session.settings.rules_for(name).exact,
        is_in_manifest=_is_in_manifest,
    )


def _is_in_manifest(name: str) -> bool:
    """Return whether the manifest in this folder, if there is one, has the name."""
    from jobctl.compat import manifest  # which loads pydantic

    file = Path(manifest.DEFAULT_FILE)
    return file.exists() and name in manifest.parse(read_text(file), file).owners()


def _question(name: Text, versions: Versions, queues: Texts, where: Texts) -> Question:
    """Parse the argument and the flags that say which jobs a drain is about."""
    if name is None and not queues:
        raise UsageError("Missing argument 'NAME'. Give a wire name, or --queue for a whole queue.")
    if not all(queue.strip() for queue in queues or ()):
        raise UsageError("--queue is empty. Is a shell variable unset?")
    return Question(
        None if name is None else wire_name(name),
        frozenset(versions or ()),
        queues=frozenset(queues or ()),
        where=tuple(payload_paths.assignment(each, "--where") for each in where or ()),
    )


def drain_status(
    session: Session,
    printer: Printer,
    name: Annotated[Text, argument("[NAME]", "The wire name. Optional with --queue.")] = None,
    versions: Versions = None,
    queues: Annotated[Texts, flag("--queue", "NAME", "Only this queue.")] = None,
    where: Annotated[
        Texts, flag("--where", "PATH=VALUE", "Only jobs with this payload value: customer.id=42.")
    ] = None,
    wait: Annotated[Text, flag("--wait", "SPAN", "Wait this long for the drain.")] = None,
    quiet_for: QuietFor = "5m",
    ignore: Ignore = None,
    exact: Annotated[bool, flag("--exact", None, "Do not look for the name elsewhere.")] = False,
) -> int:
    """Drained means that no job in flight, no parked job and no schedule has the name, and that
    producers have gone quiet. Exits 0 if so, 1 if not, and 3 if it cannot tell.

    \b
    Example: jobctl drain-status email:welcome --version 1 --wait 10m
    """
    terms = drain_terms(session, quiet_for, ignore)
    if exact:
        terms = replace(terms, is_exact=lambda _name: True)
    question = _question(name, versions, queues, where)
    trend = Trend()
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
                lambda so_far: show(_progress(session, so_far, trend)),
            )
        trend.add(backlog(drain.counts))
    if printer.wants_json:
        _print_json(printer, drain, trend)
    else:
        _print_answer(printer, drain, trend)
        _print_next(session, printer, drain, terms)
    return drain.exit_code


def _progress(session: Session, drain: Drain, trend: Trend) -> str:
    """Add a read to the trend, and return the line that says what --wait is waiting for."""
    trend.add(backlog(drain.counts))
    parts = ["Waiting.", (drain.reasons or drain.doubts)[0]]
    if drain.paused:
        parts.append(pause_advice(session.store.traits, drain.paused))
    elif pace := describe_backlog(trend):
        parts.append(pace)
    return " ".join(parts)


def _print_json(printer: Printer, drain: Drain, trend: Trend) -> None:
    fields = (
        *("drained", "names", "in_flight", "parked", "last_due_at", "last_enqueued_at"),
        *("remove_after", "decided_by", "reasons", "doubts", "lookalikes", "cannot_see"),
        "paused",
    )
    printer.json(
        {name: getattr(drain, name) for name in fields}
        | {
            "counts": list(map(count_document, drain.counts)),
            "schedules": list(map(schedule_document, drain.schedules)),
            "ask_instead": drain.instead and drain.instead.words,
            **pace_document(trend),
        }
    )


def _subject(drain: Drain) -> str:
    """Return what was asked about, such as `send-email v1 in the queue mail`."""
    question = drain.question
    words = [question.name or "every job", *map(output.version_of, sorted(question.versions))]
    if aliases := [name for name in drain.names if name != question.name]:
        words.append(f"(with {', '.join(aliases)})")
    if question.queues:
        words.append(f"in the queue {' or '.join(sorted(question.queues))}")
    if question.where:
        tests = (f"{payload_paths.spelled(path)}={value}" for path, value in question.where)
        words.append(f"where {' and '.join(tests)}")
    return " ".join(words)


def _print_answer(printer: Printer, drain: Drain, trend: Trend) -> None:
    answer, colour = _ANSWERS[drain.exit_code]
    printer.heading()
    output.say()
    output.say(f"{answer}: {_subject(drain)}", f"bold {colour}")
    for text in drain.reasons or drain.doubts:
        output.say(f"- {text}")
    if drain.counts:
        output.say()
        output.print_table(*count_table(drain.counts))
    if pace := describe_backlog(trend):
        output.say()
        output.say(pace)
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
    flags = drain.question.flags
    is_only_unquiet = drain.drained is False and not drain.schedules and not terms.window
    if drain.instead:
        printer.again(*drain.instead.words, without=("name", "versions", "queues", "where"))
    elif drain.lookalikes:
        printer.next_step("drain-status", drain.lookalikes[0], *flags)
    elif drain.paused and backlog(drain.counts) and session.store.traits.can_pause:
        printer.next_step("resume", drain.paused[0])
    elif repair := suggested_repairs.for_drain(session.store, session.code, drain):
        printer.next_step(*repair)
    elif drain.counts:
        printer.next_step("list", *list_arguments(session.store, drain))
    elif is_only_unquiet or (drain.drained is None and drain.wait_settles):
        printer.again("--wait", terms.suggested_wait, without=("wait",))
    elif drain.drained and session.checker:
        printer.next_step("preflight", label="Once the code is deleted")
    else:
        printer.next_step("status")
