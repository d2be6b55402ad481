"""`jobctl edit`."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from jobctl.cli.change_dialog import run_change
from jobctl.cli.command_builder import wire_name
from jobctl.cli.options import Archive, DryRun, Limit, Note, Text, Texts, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.cli.requeue import Allow, Rate, conditions_of
from jobctl.common.name_patterns import is_pattern
from jobctl.common.option_values import new_file, per_second
from jobctl.common.times import moment
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.formats import payload_paths
from jobctl.formats.payload import VERSION_KEY
from jobctl.model import Action, Edit, Selection
from jobctl.operations.edit import EditJobs
from jobctl.operations.edit_payload import Revision

_MEANT_AS_JSON = re.compile(r"""True|False|None|[\[{][\s\[{]*["'].*""", re.DOTALL)


def edit(
    session: Session,
    printer: Printer,
    selection: Selection,
    set_name: Annotated[Text, flag("--set-name", "NAME", "A new wire name.")] = None,
    set_queue: Annotated[Text, flag("--set-queue", "NAME", "A new queue.")] = None,
    set_due: Annotated[Text, flag("--set-due", "WHEN", "now, a span ahead, or a time.")] = None,
    rename_arg: Annotated[Texts, flag("--rename-arg", "OLD=NEW", "Rename an argument.")] = None,
    set_arg: Annotated[
        Texts, flag("--set-arg", "PATH=VALUE", "Set an argument, as JSON or else as text.")
    ] = None,
    drop_arg: Annotated[Texts, flag("--drop-arg", "PATH", "Remove an argument.")] = None,
    upcast: Annotated[bool, flag("--upcast", None, "Upcast the payload, and store that.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    note: Note = None,
    allow: Allow = None,
    force: Annotated[
        bool, flag("--force", None, "Edit jobs whatever their verdict, and unsafe ones.")
    ] = False,
    limit: Limit = None,
    rate: Rate = None,
    archive: Archive = None,
) -> int:
    """Takes waiting and parked jobs, and needs a name, --id, --queue, --cause, --error or --where.
    With a new name or payload, a job must be ok by the registry. It shows the plan and asks first,
    and saves the originals, so that restore can undo it.

    \b
    Example: jobctl edit old.send_email --set-name new.send_email --dry-run
    """
    _check_selection(selection)
    if set_queue is not None and not set_queue.strip():
        raise UsageError("--set-queue is empty. Is a shell variable unset?")
    revision = _revision(rename_arg or (), drop_arg or (), set_arg or (), upcast)
    if not revision and (set_name, set_queue, set_due) == (None, None, None):
        raise UsageError(
            "Say what to change: --set-name, --set-queue, --set-due, --rename-arg, --set-arg, "
            "--drop-arg or --upcast."
        )
    name = None if set_name is None else wire_name(set_name).strip()
    if name and is_pattern(name) and any(map(is_pattern, printer.flags["names"] or ())):
        raise UsageError("--set-name takes no pattern. Give each name an edit of its own.")
    due: datetime | None = None
    is_due_now = False
    if set_due is not None:
        now = session.store.now()
        due = moment(set_due, "--set-due", now.astimezone(), ahead=True)
        is_due_now = due <= now
    change = EditJobs(
        selection,
        Edit(
            Action.REPLACE,
            is_forced=force,
            name=name,
            queue=set_queue and set_queue.strip(),
            due=due,
            is_due_now=is_due_now,
        ),
        revision,
        conditions_of(
            session,
            allow,
            force=force,
            limit=limit,
            dry_run=dry_run,
            loads_code=upcast or not force,
        ),
        None if rate is None else per_second(rate, "--rate"),
        new_file(archive) if archive else None,
    )
    return run_change(session, printer, change, selection, dry_run=dry_run, yes=yes)


def _check_selection(selection: Selection) -> None:
    """Raise UsageError if the filters do not say which jobs to edit, or ask for stalled ones."""
    names_jobs = selection.names or selection.ids or selection.queues
    if not (names_jobs or selection.causes or selection.error or selection.where):
        raise UsageError(
            "Say which jobs to edit: a wire name, --id, --queue, --cause, --error or --where."
        )
    if selection.stalled:
        raise UsageError("A stalled job is still claimed. Run requeue --stalled, and then edit it.")


def _revision(
    renames: Iterable[str], drops: Iterable[str], sets: Iterable[str], upcast: bool
) -> Revision:
    """Parse the flags that change a payload, and refuse those that are unsafe to repeat."""
    pairs = [payload_paths.assignment(each, "--rename-arg", "NEW") for each in renames]
    values = [payload_paths.assignment(each, "--set-arg") for each in sets]
    for path, text in values:
        # As text, False would be true.
        if _MEANT_AS_JSON.fullmatch(text.strip()) and isinstance(
            payload_paths.typed_value(text), str
        ):
            raise UsageError(
                f"--set-arg {payload_paths.spelled(path)}: the value is not JSON, which has "
                "true, false, null and double quotes. If it is text, write it as a JSON string."
            )
    revision = Revision(
        [(old, payload_paths.typed(new, "--rename-arg")) for old, new in pairs],
        [payload_paths.typed(each, "--drop-arg") for each in drops],
        [(path, payload_paths.typed_value(text)) for path, text in values],
        upcast,
    )
    named = [*revision.drops, *(path for pair in revision.renames for path in pair)]
    named += (path for path, _ in revision.sets)
    if any(path in ((VERSION_KEY,), ("0", VERSION_KEY)) for path in named):
        raise UsageError(f"{VERSION_KEY} is the payload's version, which only --upcast changes.")
    # Otherwise a second run, as after a crash, would change the same jobs again.
    for at, path in enumerate(named):
        if any(path[: len(other)] == other[: len(path)] for other in named[:at]):
            raise UsageError(
                f"{payload_paths.spelled(path)} is changed twice. Make that two edits."
            )
    return revision
