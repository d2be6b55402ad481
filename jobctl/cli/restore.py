"""`jobctl restore`."""

from typing import Annotated

from typer import Argument

from jobctl.cli.change_dialog import run_change
from jobctl.cli.options import DryRun, Note, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.cli.requeue import Allow, conditions_of
from jobctl.config.session import Session
from jobctl.model import Selection
from jobctl.operations.journal import JournalFile
from jobctl.operations.restore_source import archive_file, archive_of_run, run_id_in


def restore(
    session: Session,
    printer: Printer,
    filters: Selection,
    file: Annotated[
        str,
        Argument(metavar="RUN|FILE", help="A run's id from history, or the archive that it wrote."),
    ],
    dry_run: DryRun = False,
    allow: Allow = None,
    force: Annotated[
        bool,
        flag("--force", None, "Accept another address, jobs in doubt, any verdict, and no claim."),
    ] = False,
    yes: Yes = False,
    note: Note = None,
) -> int:
    """The jobs come back as they were, and once only. Filters go by what the archive has saved.
    It shows the plan and asks before it undoes an edit, puts discarded jobs back in flight, or
    takes an archive from the shared journal. A job that has changed since its edit is skipped, and
    so is a waiting one whose old form is not ok by the registry.

    \b
    Example: jobctl restore 9c41e07b
    """
    from jobctl.operations.restore import Restore, sole_restore  # which loads pydantic

    journal = session.settings.journal
    if run := run_id_in(file):
        source = session.enter_context(archive_of_run(run, JournalFile(journal), session.store))
    else:
        source = archive_file(file)
    is_alone = dry_run or session.enter_context(sole_restore(source.path, journal))
    conditions = conditions_of(
        session, allow, force=force, limit=None, dry_run=dry_run, loads_code=False
    )
    change = Restore(
        source, is_alone, force, filters, conditions, lambda: None if force else session.code
    )
    return run_change(session, printer, change, filters, dry_run=dry_run, yes=yes)
