"""`jobctl show`."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any

import orjson
from typer import Argument

from jobctl.cli import output
from jobctl.cli.command_builder import wire_name
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.common.program import program
from jobctl.config.session import Session
from jobctl.errors import NotFound
from jobctl.model import PARKED, Verdict
from jobctl.operations import suggested_repairs
from jobctl.operations.json_documents import whole_job_document
from jobctl.operations.listing import find_job


def show(
    session: Session,
    printer: Printer,
    job_id: Annotated[
        str, Argument(metavar="ID", help="The job's id, or the start of it.", show_default=False)
    ],
    payload: Annotated[bool, flag("--payload", None, "Show the payload's values too.")] = False,
) -> int:
    """A finished job is found too, while the store keeps it. The error and the log are shown whole,
    and may quote values.

    \b
    Example: jobctl show 1042 --payload
    """
    found = find_job(session.store, session.checker, wire_name(job_id.strip()))
    if not found:
        raise NotFound(
            f"The store keeps no job with the id {job_id}. It may have finished and been deleted. "
            f"`{program()} list` shows the ids."
        )
    job, check_result = found
    document = whole_job_document(job, check_result, session.store.describe(job), payload=payload)
    if job.expires_at:
        document["expiry_assumed"] = session.store.traits.expiry_assumed
    if printer.wants_json:
        printer.json({"job": document})
        return 0
    printer.heading()
    output.say()
    _print_job(document)
    printer.caveats()
    is_ok = check_result is not None and check_result.verdict is Verdict.OK
    can_be_freed = bool(job.stuck) and session.store.traits.frees_stuck
    if job.silent_since and (
        repair := suggested_repairs.for_stalled(session.store, session.checker, by_id_or_age=True)
    ):
        printer.next_step(*repair, "--id", job.id)
    elif job.stuck and (parked := _parked_relatives(document)):
        printer.next_step("show", parked[0])
    elif can_be_freed or (job.state in PARKED and is_ok):
        printer.next_step("requeue", "--id", job.id, "--dry-run")
    elif job.cause:
        printer.next_step("list", "--cause", job.cause)
    else:
        printer.next_step(*(("drain-status", job.wire_name) if job.wire_name else ("status",)))
    return 0


def _parked_relatives(document: Mapping[str, Any]) -> list[str]:
    """Return the ids of a job's parents and children that are parked."""
    relatives = [*document["parents"], *document["children"]]
    return [each["id"] for each in relatives if each.get("state") in PARKED]


def _print_job(document: Mapping[str, Any]) -> None:
    """Print a job's short fields in two columns, and then its long ones."""
    fields = {
        key: value
        for key, value in document.items()
        if key == "payload" or not (value is None or value is False or value in ([], {}, ""))
    }
    blocks = {
        key: value
        for key, value in fields.items()
        if key == "payload" or isinstance(value, list | dict) or "\n" in str(value)
    }
    width = max(map(len, fields)) + 2
    for key, value in fields.items():
        if key not in blocks:
            shown = output.when(value) if isinstance(value, datetime) else value
            output.say(f"{key:{width}}{shown}", indent=width)
    for key, value in blocks.items():
        _print_block(key, value)


def _print_block(key: str, value: Any) -> None:
    """Print a field that takes several lines, under its name."""
    output.say()
    output.say(key, "bold")
    if key in ("history", "parents", "children"):
        headers = list(dict.fromkeys(name for event in value for name in event))
        rows = ([event.get(name) for name in headers] for event in value)
        output.print_table([name.upper() for name in headers], rows)
        return
    if key == "log":
        value = "\n".join(map(str, value))
    is_text = isinstance(value, str) and key != "payload"
    text = value if is_text else output.json_text(value, orjson.OPT_INDENT_2)
    for line in text.rstrip("\n").split("\n"):
        output.say(f"  {line}", wrap=False)
