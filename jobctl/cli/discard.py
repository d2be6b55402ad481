"""`jobctl discard`."""

from typing import Annotated

from jobctl.cli.change_dialog import run_change
from jobctl.cli.options import Archive, DryRun, Limit, Note, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.common.option_values import new_file
from jobctl.config.session import Session
from jobctl.model import Action, Edit, Selection
from jobctl.operations.discard import Discard
from jobctl.operations.plan import changeable


def discard(
    session: Session,
    printer: Printer,
    selection: Selection,
    dry_run: DryRun = False,
    yes: Yes = False,
    limit: Limit = None,
    archive: Archive = None,
    force: Annotated[
        bool,
        flag("--force", None, "Take unsafe jobs too. With --stalled and --id: its worker is gone."),
    ] = False,
    cascade: Annotated[
        bool, flag("--cascade", None, "Also take the jobs tied to these, such as their flow.")
    ] = False,
    schedules: Annotated[
        bool, flag("--schedules", None, "Also remove the name's stored schedules.")
    ] = False,
    note: Note = None,
) -> int:
    """Takes quarantined jobs, unless --state, --id or --stalled names others. --state ready,
    scheduled, retrying or blocked cancels waiting jobs. It shows the plan and asks first. A job is
    deleted only once the archive holds it.

    \b
    Example: jobctl discard --state dead --cause 3f2a9c1b
    """
    taken = changeable(selection, cancels=True)
    edit = Edit(Action.DELETE, takes_back=taken.stalled, is_forced=force)
    file = new_file(archive) if archive else None
    change = Discard(taken, edit, limit, file, session.code, cascade, schedules)
    return run_change(session, printer, change, selection, dry_run=dry_run, yes=yes)
