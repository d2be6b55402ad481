"""`jobctl requeue`."""

from dataclasses import replace
from typing import Annotated

from jobctl.cli import output
from jobctl.cli.change_dialog import run_change
from jobctl.cli.options import DryRun, Limit, Note, Text, Texts, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.common.option_values import choices, duration, per_second
from jobctl.config.session import Session
from jobctl.model import Action, Edit, Selection, SkipReason, Verdict
from jobctl.operations.change_preconditions import Conditions
from jobctl.operations.plan import changeable
from jobctl.operations.requeue import Pace, Requeue
from jobctl.operations.requeue_plan import TRIES_A_DAY
from jobctl.operations.wait_for_workers import await_workers

Allow = Annotated[Texts, flag("--allow", "WORD", "Also take lossy, unchecked or old-worker jobs.")]
Rate = Annotated[Text, flag("--rate", "RATE", "No faster than this: 50/s, 600/m.")]


def conditions_of(
    session: Session,
    allow: Texts,
    *,
    force: bool,
    limit: int | None,
    dry_run: bool,
    loads_code: bool,
) -> Conditions:
    """Return the conditions that a change's flags set. `loads_code` imports the registry."""
    allowed = choices(allow, (Verdict.LOSSY, Verdict.UNCHECKED, SkipReason.OLD_WORKER), "--allow")
    # A dry run sends the workers a message only if it is told to.
    may_ask = session.settings.ask_workers or not dry_run
    code = session.code if loads_code else None
    return Conditions(code, session.checks_by_workers, force, allowed, limit=limit, may_ask=may_ask)


def requeue(
    session: Session,
    printer: Printer,
    selection: Selection,
    dry_run: DryRun = False,
    yes: Yes = False,
    note: Note = None,
    allow: Allow = None,
    force: Annotated[
        bool, flag("--force", None, "Move jobs whatever their verdict, and unsafe ones.")
    ] = False,
    limit: Limit = None,
    rate: Rate = None,
    wait: Annotated[
        Text, flag("--wait", "SPAN", "First wait for workers that can all take the jobs.")
    ] = None,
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
    """Takes quarantined jobs, unless --state, --id or --stalled names others, and moves those that
    the registry says will now decode. With no registry, guarded workers say. It shows the plan and
    asks first. Exits 1 if a job was skipped or came back.

    \b
    Example: jobctl requeue send-email --registry app.jobs:registry --dry-run
    """
    taken = changeable(selection)
    if selection.ids and not (selection.states_named or selection.stalled):
        taken = replace(taken, with_stuck=True)
    pace = Pace(
        per_second=None if rate is None else per_second(rate, "--rate"),
        canary=canary or 0,
        canary_wait=duration(canary_wait or "5m", "--canary-wait"),
    )
    conditions = conditions_of(
        session, allow, force=force, limit=limit, dry_run=dry_run, loads_code=not force
    )
    edit = Edit(Action.QUEUE, reset_attempts, takes_back=taken.stalled, is_forced=force)
    change = Requeue(taken, conditions, tries or TRIES_A_DAY, pace, edit)
    if wait is not None:
        patience = duration(wait, "--wait")

        def wait_for_workers() -> None:
            with output.waiting() as show:
                await_workers(
                    session.store,
                    conditions.code,
                    taken,
                    patience,
                    show,
                    may_ask=conditions.may_ask,
                )

        change.conditions, change.wait = replace(conditions, needs_workers=True), wait_for_workers
    return run_change(session, printer, change, selection, dry_run=dry_run, yes=yes)
