"""`jobctl export`, `discard` and `restore`."""

import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument

from jobctl.cli import output
from jobctl.cli.changes import Procedure
from jobctl.cli.options import DryRun, Limit, Text, Yes, flag
from jobctl.cli.session import Session
from jobctl.errors import UsageError
from jobctl.model import Selection
from jobctl.operations import archive as archives
from jobctl.operations import discard as discarding
from jobctl.operations import restore as restoring
from jobctl.operations.lines import DurableLines
from jobctl.operations.plan import parked_selection
from jobctl.values import counted


def export(
    session: Session,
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
    path = _new_file(file) if file and file != "-" else None
    lines = path and session.enter_context(closing(DurableLines(path, new=True)))
    total = 0
    with output.progress("Exporting") as progress:
        for count, text in archives.export(store, session.source, selection, progress):
            if lines:
                lines.append(text)
            else:
                sys.stdout.write(output.safe_json(text))
            total += count
    if path and session.wants_json:
        session.print_json({"exported": total, "file": str(path)})
    else:
        output.note(f"Exported {counted(total)}{f' to {path}' if path else ''}.")
    return 0


def discard(
    session: Session,
    selection: Selection,
    dry_run: DryRun = False,
    yes: Yes = False,
    limit: Limit = None,
    archive: Annotated[
        Text, flag("--archive", "FILE", "Save the jobs here, not beside the journal.")
    ] = None,
) -> int:
    """Takes quarantined jobs, unless --state or --id names other parked ones. It shows the plan
    and asks first. A job is deleted only once the archive holds it.

    \b
    Example: jobctl discard --state dead --cause 3f2a9c1b
    """
    taken = parked_selection(selection, states_named=session.states_named)
    procedure = Procedure(session, "discard", dry_run, yes, selection)
    journal = procedure.begin()
    name = f"discarded-{time.strftime('%Y%m%d-%H%M%S')}-{journal.run}.jsonl"
    path = _new_file(archive) if archive else journal.path.with_name(name)
    with output.progress("Planning") as progress:
        plan = discarding.plan_discard(session.store, taken, limit, progress)
    if plan.size and not dry_run:
        plan.note(f"They are saved first, in {path}")
    outcome = procedure.carry_out(
        plan, journal, lambda change: discarding.discard(change, plan, path)
    )
    procedure.undo = ("restore", path)
    return procedure.finish(plan, outcome, {"archive": str(path) if path.exists() else None})


def restore(
    session: Session,
    file: Annotated[str, Argument(metavar="FILE", help="An archive that discard wrote.")],
    dry_run: DryRun = False,
    force: Annotated[
        bool, flag("--force", None, "Accept another address, and jobs whose discard was cut off.")
    ] = False,
    yes: Annotated[bool, flag("--yes -y", None, "Accepted: a restore never asks.")] = False,
) -> int:
    """The jobs come back parked, as they were, and once only: the archive records each restore.

    \b
    Example: jobctl restore discarded.jsonl
    """
    procedure = Procedure(session, "restore", dry_run, yes=True)
    journal = procedure.begin()
    restoration = restoring.plan_restore(Path(file).expanduser().absolute(), journal, force=force)
    outcome = procedure.carry_out(
        restoration.plan, journal, lambda change: restoring.restore(change, restoration)
    )
    return procedure.finish(restoration.plan, outcome, {})


def _new_file(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if path.exists():
        raise UsageError(f"{path} exists, and is never overwritten. Name a new file.")
    return path
