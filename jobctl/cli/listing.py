"""`jobctl list`, `quarantine list` and `dead list`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from jobctl.backends.gaps import Answer
from jobctl.backends.store import Store
from jobctl.cli import output
from jobctl.cli.command_builder import reads_finished
from jobctl.cli.job_table import print_jobs
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.cli.status import unrouted_notes
from jobctl.common.formatting import pluralize
from jobctl.common.program import program
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, UsageError
from jobctl.model import Selection, State, Verdict
from jobctl.operations.check_metrics import RECENT
from jobctl.operations.filters import gaps_in, select_dropped, unrouted, unseen_stalls
from jobctl.operations.listing import CauseGroup, Listing, list_jobs
from jobctl.operations.typo_suggestions import (
    empty_result_hints,
    other_state_hints,
    parked_in_other_states,
    unmatched_error,
)

_ROWS = 50
_GROUPS = 20

Rows = Annotated[
    int | None, flag("--limit", "N", "Show the newest N jobs (50; with --json, all).", min=0)
]


@reads_finished
def list_all(session: Session, printer: Printer, selection: Selection, limit: Rows = None) -> int:
    """With a registry, each job also gets its verdict as of today.

    \b
    Example: jobctl list send-email --state scheduled
    """
    return _list(session, printer, selection, limit, None)


def list_quarantined(
    session: Session, printer: Printer, selection: Selection, limit: Rows = None
) -> int:
    """Jobs that are parked with no recorded cause are shown apart.

    \b
    Example: jobctl quarantine list --since 2h
    """
    return _list(session, printer, selection, limit, State.QUARANTINED)


def list_dead(session: Session, printer: Printer, selection: Selection, limit: Rows = None) -> int:
    """Jobs that are parked with no recorded cause are shown apart.

    \b
    Example: jobctl dead list send-email
    """
    return _list(session, printer, selection, limit, State.DEAD)


def _list(
    session: Session, printer: Printer, selection: Selection, limit: int | None, only: State | None
) -> int:
    """List the selected jobs, or those in the `only` state, and return the exit code."""
    if only:
        if only not in selection.states:
            raise UsageError(
                f"This lists {only} jobs. For other states: {program()} list --state STATE"
            )
        selection = replace(selection, states=frozenset({only}))
        if gaps := gaps_in(session.store, Answer.PARKED_LIST):
            raise JobctlError(str(gaps[0]))
    with output.progress("Reading") as progress:
        listing = list_jobs(
            session.store,
            session.checker,
            selection,
            limit=_ROWS if limit is None and not printer.wants_json else limit,
            with_unexplained=only is not None,
            progress=progress,
        )
    remedy = " ".join(map(str, gaps_in(session.store, Answer.CAUSES)))
    is_empty = not (listing.listed.total or listing.unexplained.total)
    notes, other_state = _hints(session.store, selection) if is_empty else ([], None)
    notes += unseen_stalls(session.store, selection) + listing.unreadable.doubts
    if only is State.QUARANTINED:
        notes += unrouted_notes(unrouted(session.store, selection))
        notes += _dropped_notes(session.store, selection)
    if printer.wants_json:
        _print_json(printer, listing, notes, remedy, with_unexplained=only is not None)
        return listing.unreadable.exit_code
    jobs = list(listing.jobs)
    printer.heading()
    output.say()
    output.say(f"{pluralize(listing.listed.total, f'{only} job' if only else 'job')}.", "bold")
    print_groups(listing.listed.groups, with_state=not only)
    _print_jobs(jobs, listing.listed.total, with_state=not only)
    if expiries := [job["expires_at"] for job in jobs if job["expires_at"]]:
        assumed = ", assuming the default retention" if session.store.traits.expiry_assumed else ""
        output.say(
            f"The store purges the first of these {output.relative(min(expiries))}{assumed}."
        )
    if listing.unexplained.total:
        output.say()
        failed = pluralize(listing.unexplained.total, "failed job")
        output.say(f"Unexplained: {failed}, parked with no recorded cause.", "bold")
        print_groups(listing.unexplained.groups)
        if remedy:
            output.say()
            output.say(remedy)
    for text in notes:
        output.note(text)
    printer.caveats()
    if other_state:
        printer.next_step("list", "--state", other_state, filters=selection)
    else:
        _print_next(printer, selection, listing, jobs)
    return listing.unreadable.exit_code


def _hints(store: Store, selection: Selection) -> tuple[list[str], State | None]:
    """Return hints on why a list is empty, and the state to list instead, if there is one."""
    hints = empty_result_hints(store, None, selection)
    if elsewhere := parked_in_other_states(store, selection):
        return hints + other_state_hints(elsewhere), elsewhere.most_common(1)[0][0]
    return hints + unmatched_error(store, selection), None


def _dropped_notes(store: Store, selection: Selection) -> list[str]:
    """Return a warning if the queue has lately thrown away jobs, which no list can show."""
    try:
        dropped = select_dropped(store, selection, store.now() - RECENT)
    except JobctlError as error:
        return [f"Jobs that the queue threw away were not read. {redact(str(error))}"]
    if not (dropped and (number := sum(each.number for each in dropped))):
        return []
    names = sorted(output.name_of(each.wire_name) for each in dropped)
    which = ", ".join(names[:3]) + (", …" if len(names) > 3 else "")
    return [
        f"The queue threw away {pluralize(number)} in the last day that failed to route or decode "
        f"({which}). jobctl cannot requeue those: enqueue them again once the code is fixed."
    ]


def _print_json(
    printer: Printer, listing: Listing, notes: list[str], remedy: str, *, with_unexplained: bool
) -> None:
    document: dict[str, Any] = {"total": listing.listed.total, "groups": listing.listed.groups}
    if with_unexplained:
        apart = listing.unexplained
        document["unexplained"] = {"total": apart.total, "groups": apart.groups}
        document["unexplained"]["remedy"] = remedy if apart.total and remedy else None
    document["expiry_assumed"] = printer.session.store.traits.expiry_assumed
    document["unreadable"] = listing.unreadable.count
    printer.json(document | {"notes": notes, "jobs": iter(listing.jobs)})


def print_groups(groups: Sequence[CauseGroup], *, with_state: bool = False) -> None:
    """Print each cause with its count, its masked error and its verdicts."""
    if groups:
        output.say()
    for group in groups[:_GROUPS]:
        labels = [group.state if with_state or not group.reason else None, group.reason]
        heading = [group.cause or " " * 8, pluralize(group.count), output.name_of(group.wire_name)]
        output.say("  ".join([*heading, ": ".join(filter(None, labels))]), wrap=False)
        if group.error:
            output.say(f"{'':10}{group.error}", "dim")
        if group.verdicts:
            tally = ", ".join(f"{count:,} {verdict}" for verdict, count in group.verdicts.items())
            output.say(f"{'':10}with this code: {tally}")
    if len(groups) > _GROUPS:
        output.say(f"... and {len(groups) - _GROUPS:,} more causes. --json has them all.")


def _print_jobs(jobs: Sequence[Mapping[str, Any]], total: int, *, with_state: bool) -> None:
    if not jobs:
        return
    output.say()
    print_jobs(jobs, with_state=with_state)
    if total > len(jobs):
        output.say(f"... and {total - len(jobs):,} more. Use --limit N, or --json for all.")


def _print_next(
    printer: Printer, selection: Selection, listing: Listing, jobs: Sequence[Mapping[str, Any]]
) -> None:
    """Print the command to run next."""
    groups = listing.listed.groups + listing.unexplained.groups
    movable = {group.state for group in groups if group.verdicts.get(Verdict.OK)}
    if movable:
        state = min(movable, key=list(State).index)
        flags = () if state is State.QUARANTINED and not selection.ids else ("--state", state)
        printer.next_step("requeue", *flags, "--dry-run", filters=selection)
    elif listing.repair:
        printer.repair(listing.repair, selection)
    elif jobs:
        printer.next_step("show", next((job for job in jobs if job["stuck"]), jobs[0])["id"])
    elif listing.unexplained.total:
        printer.next_step("list", "--state", State.FAILED, filters=selection)
    else:
        printer.next_step("status")
