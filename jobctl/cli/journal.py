"""`jobctl journal init` and `jobctl journal drop`."""

from datetime import timedelta
from typing import Annotated

from jobctl.cli import output
from jobctl.cli.consent import confirm
from jobctl.cli.options import DryRun, Text, Yes, flag
from jobctl.cli.printer import Printer
from jobctl.common.formatting import format_duration, format_size, pluralize
from jobctl.common.option_values import byte_size, duration
from jobctl.config.session import Session
from jobctl.errors import UsageError
from jobctl.operations.change import require_writable
from jobctl.operations.shared_journal import (
    LARGEST_SIZE,
    SMALLEST_SIZE,
    DamagedSettings,
    Limits,
    SharedJournal,
)

# Requeue counts a day's tries, so the journal must keep at least that.
_SHORTEST_KEEP = timedelta(days=1)


def journal_init(
    session: Session,
    printer: Printer,
    keep: Annotated[Text, flag("--keep", "SPAN", "Remove runs older than this (30d).")] = None,
    max_size: Annotated[
        Text, flag("--max-size", "SIZE", "Remove the oldest runs beyond this (32MB).")
    ] = None,
) -> int:
    """Every jobctl that opens this store then records its changes there too, so that anyone can
    see them and undo them. It is one table, or two Redis keys, and holds the archives of discards
    and edits, with their payloads. Run it again to change the limits.

    \b
    Example: jobctl journal init --keep 14d
    """
    span, size = _parsed_limits(keep, max_size)
    require_writable(session.store)
    shared = SharedJournal(session.store)
    try:
        before = shared.limits
    except DamagedSettings:
        before = None
    kept = before or Limits()
    limits = Limits(span or kept.keep, size or kept.max_bytes)
    if limits != before:
        shared.create(limits)
        shared.prune()
    place, grants = shared.storage.place, shared.storage.grants()
    if printer.wants_json:
        seconds = int(limits.keep.total_seconds())
        stored = {"keep_seconds": seconds, "max_bytes": limits.max_bytes}
        printer.json({"created": not before, "place": place, **stored, "grants": grants or None})
        return 0
    printer.heading()
    output.say()
    made = "The shared journal exists" if before else "Made the shared journal"
    output.say(f"{made}: {place}.", "bold")
    output.say(describe_limits(limits))
    if grants:
        output.say()
        output.say("Each user that changes jobs needs this. `doctor` says who lacks what.")
        output.say(f"  {grants}", wrap=False)
    printer.next_step("history")
    return 0


def journal_drop(
    session: Session, printer: Printer, dry_run: DryRun = False, yes: Yes = False
) -> int:
    """It asks first. Each machine keeps its local journal and archives, and no job is changed.

    \b
    Example: jobctl journal drop
    """
    if not dry_run:
        require_writable(session.store)
    storage = session.store.shared_journal
    exists = storage.settings() is not None
    runs = storage.runs() if exists else []
    asks = exists and not (dry_run or yes)

    def print_plan() -> None:
        printer.heading()
        output.say()
        if exists:
            held = f"{pluralize(len(runs), 'run')} in {format_size(sum(run.size for run in runs))}"
            output.say(f"Plan: remove the shared journal from {storage.place}, with {held}.")
            output.say("- A run can then be seen and undone only where it was made.")

    is_declined = not confirm(printer, print_plan, "Remove it, for everyone?", asks=asks)
    is_dropped = exists and not (dry_run or is_declined)
    if is_dropped:
        storage.drop()
    if printer.wants_json:
        printer.json({"dry_run": dry_run, "dropped": is_dropped, "runs": len(runs)})
    elif exists:
        output.say()
        output.say("Removed the shared journal." if is_dropped else "Nothing was removed.", "bold")
    else:
        output.say("This store has no shared journal.")
    return int(is_declined)


def describe_limits(limits: Limits) -> str:
    return (
        f"It keeps {format_duration(limits.keep)} of runs, up to {format_size(limits.max_bytes)}, "
        f"and archives of up to {format_size(limits.per_run)} compressed."
    )


def _parsed_limits(keep: Text, max_size: Text) -> tuple[timedelta | None, int | None]:
    """Parse --keep and --max-size. One that is not given is None."""
    span = None if keep is None else duration(keep, "--keep")
    size = None if max_size is None else byte_size(max_size, "--max-size")
    if span is not None and span < _SHORTEST_KEEP:
        raise UsageError("--keep must be 1d or more, since requeue counts the tries of a day.")
    if size is not None and not SMALLEST_SIZE <= size <= LARGEST_SIZE:
        raise UsageError(
            f"--max-size must be from {format_size(SMALLEST_SIZE)} to "
            f"{format_size(LARGEST_SIZE)}. Write it like 32MB."
        )
    return span, size
