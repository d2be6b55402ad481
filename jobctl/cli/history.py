"""`jobctl history`."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from jobctl.cli import output
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.model import Selection
from jobctl.operations.history import UNKNOWN
from jobctl.operations.history import history as read_history
from jobctl.operations.journal import JournalFile

_ROWS = 50


def history(
    session: Session,
    printer: Printer,
    filters: Selection,
    limit: Annotated[
        int | None, flag("--limit", "N", "Show the last N runs (50; with --json, all).", min=1)
    ] = None,
) -> int:
    """Reads the journal, and needs no store. Here --since and --until go by the time of the change.

    \b
    Example: jobctl history --id 1042
    """
    if filters.where or filters.stalled:
        raise UsageError(
            "The journal holds no payloads or workers. Leave out --where and --stalled."
        )
    path = session.settings.journal
    file = JournalFile(path)
    shown, has_earlier, jobs = read_history(
        file, filters, limit if printer.wants_json else limit or _ROWS
    )
    if file.warning:
        output.note(file.warning)
    if printer.wants_json:
        printer.json({"journal": str(path), "runs": shown, "jobs": jobs})
        return 0
    output.say(f"Journal: {path}", "dim", wrap=False)
    output.say()
    if not shown:
        output.say("No changes are recorded.")
    if has_earlier:
        output.say("... and earlier runs. Use --limit N, or --json.")
    for run in shown:
        output.say(f"{output.when(run.at)}  {run.action} by {run.who}", "bold", indent=2)
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in run.outcomes.items())
        output.say(f"  {outcomes}: {', '.join(map(output.name_of, run.wire_names))}")
        output.say(f"  {run.store['system']} at {run.store['url']}", "dim", wrap=False)
        if run.archive:
            output.say(f"  archive: {run.archive}", "dim", wrap=False)
        if UNKNOWN in run.outcomes:
            output.say("  It was cut off, or is still running. Running it again is safe.", "yellow")
        if UNKNOWN in run.outcomes and run.action in ("discard", "restore"):
            output.say("  A restore of its archive with --dry-run shows which jobs are out.", "dim")
    if shown and (filters.ids or filters.causes):
        _print_jobs(sorted(deque(jobs, maxlen=_ROWS), key=lambda job: job["at"]))
    printer.next_step("status")
    return 0


def _print_jobs(jobs: Sequence[Mapping[str, Any]]) -> None:
    keys = ("id", "at", "outcome", "cause")
    output.say()
    output.print_table([key.upper() for key in keys], ([job[key] for key in keys] for job in jobs))
    # Beside a long id, a column would leave an error a few letters to a line.
    if errors := {job["cause"]: job["error"] for job in jobs if job["error"]}:
        output.say()
        for cause, error in errors.items():
            output.say(f"{cause or '-' * 8}  {error}", indent=10)
