"""`jobctl export`, `discard` and `restore`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument

from jobctl.cli import output
from jobctl.cli.change_dialog import run_change
from jobctl.cli.command_builder import reads_finished
from jobctl.cli.options import DryRun, Limit, Text, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.cli.requeue import Allow, conditions_of
from jobctl.common.formatting import pluralize
from jobctl.common.option_values import expand_path
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.model import Action, Edit, Selection
from jobctl.operations import archive as archives
from jobctl.operations.discard import Discard
from jobctl.operations.filters import UnreadablePayloads
from jobctl.operations.jsonl_writer import DurableLines
from jobctl.operations.plan import changeable

Archive = Annotated[Text, flag("--archive", "FILE", "Save the jobs here, not beside the journal.")]


@reads_finished
def export(
    session: Session,
    printer: Printer,
    selection: Selection,
    file: Annotated[
        Text, flag("--output -o", "FILE", "Write a new private file, not standard output.")
    ] = None,
) -> int:
    """Each line holds a job's payload and whole error. An export is for reading: it cannot be
    restored.

    \b
    Example: jobctl export send-email --state dead -o dead.jsonl
    """
    store = session.store
    path = new_file(file) if file and file != "-" else None
    lines = path and session.enter_context(closing(DurableLines(path, new=True)))
    total, unreadable = 0, UnreadablePayloads()
    with output.progress("Exporting") as progress:
        for count, text in archives.export(store, selection, progress, unreadable.add):
            if lines:
                lines.append(text)
            else:
                sys.stdout.write(output.safe_json(text))
            total += count
            del text  # or a large job would be held twice while the next is read
    if path and printer.wants_json:
        printer.json({"exported": total, "file": str(path), "unreadable": unreadable.count})
    else:
        output.note(f"Exported {pluralize(total)}{f' to {path}' if path else ''}.")
        for doubt in unreadable.doubts:
            output.note(doubt)
    return unreadable.exit_code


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
) -> int:
    """Takes quarantined jobs, unless --state, --id or --stalled names others. --state ready,
    scheduled, retrying or blocked cancels waiting jobs. It shows the plan and asks first. A job is
    deleted only once the archive holds it.

    \b
    Example: jobctl discard --state dead --cause 3f2a9c1b
    """
    taken = changeable(selection, cancels=True)
    edit = Edit(Action.DELETE, takes_back=taken.stalled, is_forced=force)
    change = Discard(taken, edit, limit, new_file(archive) if archive else None, session.code)
    return run_change(session, printer, change, selection, dry_run=dry_run, yes=yes)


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


def new_file(name: str) -> Path:
    """Return the absolute path of a file to create, or raise UsageError if it exists."""
    path = expand_path(name).absolute()
    if path.exists():
        raise UsageError(f"{path} exists, and is never overwritten. Name a new file.")
    return path
