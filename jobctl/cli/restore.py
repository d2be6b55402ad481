"""`jobctl restore`."""

from typing import Annotated

from typer import Argument

from jobctl.cli.change_dialog import run_change
from jobctl.cli.options import DryRun, Note, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.cli.requeue import Allow, conditions_of
from jobctl.common.option_values import expand_path
from jobctl.config.session import Session
from jobctl.model import Selection


def restore(
    session: Session,
    printer: Printer,
    filters: Selection,
    file: Annotated[str, Argument(metavar="FILE", help="An archive that discard or edit wrote.")],
    dry_run: DryRun = False,
    allow: Allow = None,
    force: Annotated[
        bool, flag("--force", None, "Accept another address, jobs in doubt, and any verdict.")
    ] = False,
    yes: Yes = False,
    note: Note = None,
) -> int:
    """The jobs come back as they were, and once only. Filters go by what the archive has saved.
    It shows the plan and asks before it undoes an edit, or puts discarded jobs back in flight. A
    job that has changed since its edit is skipped, and so is a waiting one whose old form is not
    ok by the registry.

    \b
    Example: jobctl restore discarded.jsonl
    """
    from jobctl.operations.restore import Restore, sole_restore  # which loads pydantic

    path = expand_path(file).absolute()
    is_alone = dry_run or session.enter_context(sole_restore(path, session.settings.journal))
    conditions = conditions_of(
        session, allow, force=force, limit=None, dry_run=dry_run, loads_code=False
    )
    change = Restore(
        path, is_alone, force, filters, conditions, lambda: None if force else session.code
    )
    return run_change(session, printer, change, filters, dry_run=dry_run, yes=yes)
