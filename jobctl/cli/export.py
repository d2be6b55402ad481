"""`jobctl export`."""

import sys
from contextlib import closing
from typing import Annotated

from jobctl.cli import output
from jobctl.cli.command_builder import reads_finished
from jobctl.cli.options import Text, flag
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.common.option_values import new_file
from jobctl.config.session import Session
from jobctl.model import Selection
from jobctl.operations import archive as archives
from jobctl.operations.filters import UnreadablePayloads
from jobctl.operations.jsonl_writer import DurableLines
from jobctl.operations.typo_suggestions import state_and_error_hints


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
        hints = [] if total else state_and_error_hints(store, selection)
        for note in (*unreadable.doubts, *hints):
            output.note(note)
    return unreadable.exit_code
