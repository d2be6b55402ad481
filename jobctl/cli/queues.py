"""`jobctl queues`, and the lines on waiting queues that other commands print too."""

from collections.abc import Sequence

from jobctl.backends.store import Traits
from jobctl.cli import output
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.config.session import Session
from jobctl.model import State
from jobctl.operations.queues import STATES, QueueRow, list_queues
from jobctl.operations.unserved_queues import (
    QueueCoverage,
    describe_paused,
    how_to_resume,
    nobody_reads,
)

_ALWAYS_SHOWN = (State.READY, State.RUNNING)


def queues(session: Session, printer: Printer) -> int:
    """Lists each queue that a job, a worker or the store names, empty ones too. WORKERS is how many
    live workers are seen to read it, and OLDEST is since when a ready job has waited. A question
    mark means that the store does not show it.

    \b
    Example: jobctl queues
    """
    overview = list_queues(session.store)
    rows, coverage = overview.rows, overview.coverage
    if printer.wants_json:
        printer.json(
            {
                "queues": [each.document for each in rows],
                "unserved": coverage.shown,
                "cannot_see": overview.cannot_see,
            }
        )
        return 0
    printer.heading()
    output.say()
    if rows:
        _print_table(rows)
        output.say()
    output.say(f"{pluralize(len(rows), 'queue')}." if rows else "No job or worker names a queue.")
    paused = [str(each.name) for each in rows if each.is_paused]
    print_waiting(session.store.traits, paused, coverage)
    if overview.cannot_see:
        output.say()
    for text in overview.cannot_see:
        output.note(text)
    step = resume_step(session.store.traits, coverage)
    printer.next_step(*(step or ["workers" if coverage.unserved else "status"]))
    return 0


def print_waiting(traits: Traits, paused: Sequence[str], coverage: QueueCoverage) -> None:
    """Print which queues are paused, and in which nobody takes the jobs that are due."""
    if paused:
        due = " Jobs are due there." if coverage.paused else ""
        step = how_to_resume(traits, (coverage.paused or paused)[0])
        output.say(f"{describe_paused(paused)}{due} {step}", "red" if due else "yellow")
    if coverage.unserved:
        output.say(f"Jobs are due. {nobody_reads(coverage.unserved)}", "red")


def resume_step(traits: Traits, coverage: QueueCoverage) -> tuple[str, ...]:
    """Return the command that resumes a paused queue with due jobs, or an empty tuple."""
    return ("resume", coverage.paused[0]) if coverage.paused and traits.can_pause else ()


def _print_table(rows: Sequence[QueueRow]) -> None:
    """Print a column for each state in use. On a narrow screen, name the rarer states in words."""
    states = [s for s in STATES if s in _ALWAYS_SHOWN or any(row.counts[s] for row in rows)]
    columns = _columns(rows, states)
    if not output.fits(*output.as_rows(columns)):
        columns = _columns(rows, _ALWAYS_SHOWN)
        columns["OTHER JOBS"] = [_other_jobs(row) for row in rows]
    output.print_table(*output.as_rows(columns))


def _columns(rows: Sequence[QueueRow], states: Sequence[State]) -> output.Columns:
    columns: output.Columns = {"QUEUE": [row.name or "(unknown)" for row in rows]}
    if any(row.is_paused is not False for row in rows):
        words = {True: "yes", False: "no", None: "?"}
        columns["PAUSED"] = [words[row.is_paused] for row in rows]
    columns["WORKERS"] = [_number(row.workers) for row in rows]
    for state in states:
        columns[state.upper()] = [_number(row.counts[state]) for row in rows]
    columns["OLDEST"] = [
        row.oldest_ready_at or ("?" if row.counts[State.READY] else None) for row in rows
    ]
    return columns


def _number(value: int | None) -> int | str:
    return "?" if value is None else value


def _other_jobs(row: QueueRow) -> str | None:
    others = [state for state in STATES if state not in _ALWAYS_SHOWN and row.counts[state]]
    return ", ".join(f"{row.counts[state]:,} {state}" for state in others) or None
