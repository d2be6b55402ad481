"""`jobctl pause` and `jobctl resume`."""

from functools import partial
from typing import Annotated

from jobctl.cli import output
from jobctl.cli.change_dialog import note_of
from jobctl.cli.consent import confirm
from jobctl.cli.options import DryRun, Note, Yes, argument, flag
from jobctl.cli.printer import Printer
from jobctl.config.session import Session
from jobctl.operations.change import change_queue
from jobctl.operations.journal import DONE
from jobctl.operations.pause import PausePlan, plan_pause

QueueName = Annotated[str, argument("QUEUE", "The queue's name, as `queues` lists it.")]


def pause(
    session: Session,
    printer: Printer,
    queue: QueueName,
    dry_run: DryRun = False,
    yes: Yes = False,
    note: Note = None,
    force: Annotated[
        bool, flag("--force", None, "Pause a queue of which the store has no trace yet.")
    ] = False,
) -> int:
    """Workers finish the jobs that they have, and take no more from this queue until it is resumed.
    Producers can still add jobs. It shows the plan and asks first. A system that keeps no pause in
    its store is refused, and told its own way.

    \b
    Example: jobctl pause mail --note "The mail provider is down"
    """
    return _run(session, printer, "pause", queue, dry_run=dry_run, yes=yes, force=force)


def resume(
    session: Session,
    printer: Printer,
    queue: QueueName,
    dry_run: DryRun = False,
    yes: Yes = False,
    note: Note = None,
) -> int:
    """Undoes a pause, whether jobctl or the queue system made it. It shows the plan and asks first.

    \b
    Example: jobctl resume mail
    """
    return _run(session, printer, "resume", queue, dry_run=dry_run, yes=yes, force=False)


def _run(
    session: Session,
    printer: Printer,
    action: str,
    queue: str,
    *,
    dry_run: bool,
    yes: bool,
    force: bool,
) -> int:
    """Plan the change, ask, make it, and print the outcome. Return the exit code."""
    store, note, is_paused = session.store, note_of(printer), action == "pause"
    plan = plan_pause(store, queue, is_paused=is_paused, dry_run=dry_run, force=force)
    asks = plan.is_needed and not (dry_run or yes)
    print_plan = partial(_print_plan, printer, action, plan)
    question = f"{action.capitalize()} the queue '{output.plain(queue)}'?"
    is_declined = not confirm(printer, print_plan, question, asks=asks)
    has_changed = plan.is_needed and not is_declined
    if has_changed and not dry_run:
        journal = session.settings.journal
        has_changed = change_queue(
            store, journal, queue, is_paused=is_paused, note=note, tell=output.note
        )
    if printer.wants_json:
        printer.json(
            {
                "dry_run": dry_run,
                "queue": queue,
                "paused": is_paused != is_declined,
                "changed": has_changed,
                "counts": plan.counts,
                "notes": plan.notes,
            }
        )
    elif is_declined:
        output.say("Nothing was changed.", "bold")
    else:
        _print_outcome(printer, action, queue, dry_run=dry_run, has_changed=has_changed)
    return int(is_declined)


def _print_plan(printer: Printer, action: str, plan: PausePlan) -> None:
    printer.heading()
    if not plan.is_needed:
        return
    output.say()
    output.say(f"Plan: {action} the queue '{plan.queue}'.", "bold")
    output.say()
    jobs = ", ".join(f"{number:,} {state}" for state, number in plan.counts.items())
    output.say(f"- Its jobs: {jobs}." if jobs else "- It has no jobs in flight.")
    for text in plan.notes:
        output.say(f"- {text}")


def _print_outcome(
    printer: Printer, action: str, queue: str, *, dry_run: bool, has_changed: bool
) -> None:
    output.say()
    if not has_changed:
        state = "is already paused" if action == "pause" else "is not paused"
        output.say(f"The queue '{queue}' {state}. Nothing was changed.", "bold")
        printer.next_step("queues")
    elif dry_run:
        output.say(f"Dry run: the queue '{queue}' would be {DONE[action]}.", "bold")
        printer.again(without=("dry_run",))
    else:
        output.say(f"{DONE[action].capitalize()} the queue '{queue}'.", "bold")
        if action == "pause":
            printer.next_step("resume", queue, label="To undo")
        else:
            printer.next_step("status", "--queue", queue, "--watch")
