"""`jobctl requeue`."""

from typing import Annotated

from jobctl.cli.changes import run_change
from jobctl.cli.options import DryRun, Limit, Text, Texts, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.model import Destination, Edit, Selection, Verdict
from jobctl.operations.plan import parked_selection
from jobctl.operations.requeue import Pace, Requeue
from jobctl.operations.requeue_plan import TRIES_A_DAY, Conditions
from jobctl.session import Session
from jobctl.values import choices, duration, per_second


def requeue(
    session: Session,
    printer: Printer,
    selection: Selection,
    dry_run: DryRun = False,
    yes: Yes = False,
    allow: Annotated[
        Texts, flag("--allow", "VERDICT", "Also move lossy or unchecked jobs.")
    ] = None,
    force: Annotated[bool, flag("--force", None, "Move jobs whatever their verdict.")] = False,
    limit: Limit = None,
    rate: Annotated[Text, flag("--rate", "RATE", "No faster than this: 50/s, 600/m.")] = None,
    canary: Annotated[
        int | None, flag("--canary", "N", "Move N first, and go on only if they succeed.", min=1)
    ] = None,
    canary_wait: Annotated[
        Text, flag("--canary-wait", "SPAN", "How long workers may take over those (5m).")
    ] = None,
    reset_attempts: Annotated[
        bool, flag("--reset-attempts", None, "Give each job a fresh retry budget.")
    ] = False,
    tries: Annotated[
        int | None, flag("--tries", "N", "Requeue one job at most N times a day (3).", min=1)
    ] = None,
) -> int:
    """Takes quarantined jobs, unless --state or --id names others, and moves those that the
    registry says will now decode. It shows the plan and asks first. Exits 1 if a job was skipped
    or came back.

    \b
    Example: jobctl requeue send-email --registry app.jobs:registry --dry-run
    """
    taken = parked_selection(selection)
    allowed = choices(allow, (Verdict.LOSSY, Verdict.UNCHECKED), "--allow")
    pace = Pace(
        per_second=None if rate is None else per_second(rate, "--rate"),
        canary=canary or 0,
        canary_wait=duration(canary_wait or "5m", "--canary-wait"),
    )
    judge = None if force else session.required_judge("Or add --force to requeue unchecked.")
    conditions = Conditions(judge, allowed, tries or TRIES_A_DAY, limit)
    change = Requeue(taken, conditions, pace, Edit(Destination.QUEUE, reset_attempts))
    return run_change(session, printer, change, selection, dry_run=dry_run, yes=yes)
