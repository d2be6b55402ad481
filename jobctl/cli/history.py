"""`jobctl history`."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from jobctl.backends.store import Store
from jobctl.cli import output
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, RegistryError, UsageError
from jobctl.model import Selection
from jobctl.operations.history import History, PastRun, filters_jobs
from jobctl.operations.history import history as read_history
from jobctl.operations.journal import UNKNOWN, JournalFile
from jobctl.operations.shared_history import SharedHistory
from jobctl.operations.shared_journal import SharedJournal

_ROWS = 50


@dataclass
class _SharedState:
    """What became of the attempt to read the shared journal."""

    place: str | None = None  # None if there is none, or no store is named
    problems: list[str] = field(default_factory=list)

    def report(self, problem: str) -> None:
        self.problems.append(redact(" ".join(problem.split())))
        output.note(self.problems[-1])


def history(
    session: Session,
    printer: Printer,
    filters: Selection,
    limit: Annotated[
        int | None, flag("--limit", "N", "Show the last N runs (50; with --json, all).", min=1)
    ] = None,
    local: Annotated[
        bool, flag("--local", None, "Read only this machine's journal, and open no store.")
    ] = False,
) -> int:
    """Reads the local journal, and the store's shared one if it has one. It needs no store. Here
    --since and --until go by the time of the change.

    \b
    Example: jobctl history --id 1042
    """
    if filters.where or filters.stalled:
        raise UsageError(
            "The journal holds no payloads or workers. Leave out --where and --stalled."
        )
    path, shared = session.settings.journal, _SharedState()
    file = JournalFile(path)
    limit = limit if printer.wants_json else limit or _ROWS
    found = read_history(file, filters, limit)
    if file.warning:
        output.note(file.warning)
    if not local:
        found = _with_shared(session, found, filters, limit, shared)
    _link_restores(found.runs)
    if printer.wants_json:
        # The state comes last, since reading the jobs may add a problem to it.
        document = {"runs": found.runs, "jobs": found.jobs, "shared_journal": shared}
        printer.json({"journal": str(path), **document})
        return 0
    output.say(f"Journal: {path}", "dim", wrap=False)
    if shared.place:
        output.say(f"Shared:  {shared.place}", "dim", wrap=False)
    output.say()
    if not found.runs:
        output.say("No changes are recorded.")
    if found.has_earlier:
        output.say("... and earlier runs. Use --limit N, or --json.")
    for run in found.runs:
        _print_run(run, has_shared_journal=bool(shared.place))
    if found.runs and (filters.ids or filters.causes or filters.error):
        _print_jobs(found.jobs)
    printer.next_step("status")
    return 0


def _with_shared(
    session: Session, local: History, filters: Selection, limit: int | None, state: _SharedState
) -> History:
    """Add the shared journal's runs, if a store is named and has one. Trouble is only reported."""
    try:
        store = _named_store(session)
        if not store:
            _report_no_store(session, local, state)
        if not (store and (shared := SharedJournal(store)).limits):
            return local
        reader = SharedHistory(shared, filters)
        found = reader.added_to(local, limit)
    except JobctlError as error:
        state.report(f"Only the local journal is shown, as no shared one could be read. {error}")
        return local
    state.place = f"{shared.storage.place} at {store.source['url']}"
    if shared.damaged:
        state.report(
            f"Passed over {pluralize(shared.damaged, 'damaged record')} of the shared journal."
        )
    if reader.unlisted and (filters_jobs(filters) or limit is None):
        runs = ", ".join(reader.unlisted[:10])
        state.report(f"The shared journal lists only the first jobs of these large runs: {runs}.")
    if filters.error:
        state.report("The shared journal has no errors, so --error searches only the local one.")
    return found._replace(jobs=_until_trouble(found.jobs, state))


def _report_no_store(session: Session, local: History, state: _SharedState) -> None:
    """Say that no shared journal was read, where the user may well expect the team's runs."""
    settings = session.settings
    if settings.profiles and not settings.profile:
        names = ", ".join(settings.profiles)
        state.report(f"No shared journal was read. For a team's runs, add --profile: {names}.")
    elif not local.runs:
        state.report("No store is named, so no shared journal was read. Add --url to read one.")


def _named_store(session: Session) -> Store | None:
    """Open the store that the settings or the application name, if they name one."""
    try:
        if not (session.settings.url or session.app_stores):
            return None
        return session.store
    except RegistryError:
        if not session.settings.url:
            raise
        session.code = None  # the history needs no code
        return session.store


def _until_trouble(jobs: Iterator[dict[str, Any]], state: _SharedState) -> Iterator[dict[str, Any]]:
    try:
        yield from jobs
    except JobctlError as error:
        state.report(f"Some jobs are left out. {error}")


def _link_restores(runs: Sequence[PastRun]) -> None:
    """Give each run the later ones that restored any of its jobs."""
    by_id = {run.run: run for run in runs}
    for run in runs:
        if run.undoes in by_id and run.outcomes.get("restored"):
            by_id[run.undoes].undone_by.append(run.run)


def _print_run(run: PastRun, *, has_shared_journal: bool) -> None:
    output.say(f"{run.run}  {output.when(run.at)}  {run.action} by {run.who}", "bold", indent=2)
    if run.queue is None:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in run.outcomes.items())
        output.say(f"  {outcomes}: {', '.join(map(output.name_of, run.wire_names))}")
    else:
        output.say(f"  {', '.join(run.outcomes)}: the queue {run.queue}")
    details = {
        "note": run.note,
        "change": "; ".join(run.changes),
        "undoes": run.undoes,
        "undone by": ", ".join(run.undone_by),
    }
    for label, text in details.items():
        if text:
            output.say(f"  {label}: {text}", indent=4)
    if run.local:
        only_here = " (not shared)" if has_shared_journal and not run.shared else ""
        output.say(f"  {run.store['system']} at {run.store['url']}{only_here}", "dim", wrap=False)
    if run.archive and not run.undoes:
        output.say(f"  archive: {_archive_place(run)}", "dim", wrap=False)
    if UNKNOWN in run.outcomes:
        output.say("  It was cut off, or is still running. Running it again is safe.", "yellow")
    if UNKNOWN in run.outcomes and run.action in ("discard", "restore"):
        output.say("  A restore of its archive with --dry-run shows which jobs are out.", "dim")


def _archive_place(run: PastRun) -> str:
    """Say where a run's archive is, and so who can undo the run."""
    if run.archive_shared:
        return f"shared, and in {run.archive}" if run.local else "shared"
    return f"not shared; {run.who} has it in {run.archive}" if run.shared else str(run.archive)


def _print_jobs(found: Iterator[Mapping[str, Any]]) -> None:
    """Print the last few jobs, and the error of each of their causes."""
    last = heapq.nlargest(_ROWS, enumerate(found), key=lambda each: (each[1]["at"], each[0]))
    if not (jobs := [job for _, job in reversed(last)]):
        return
    keys = ("id", "at", "outcome", "cause")
    output.say()
    output.print_table([key.upper() for key in keys], ([job[key] for key in keys] for job in jobs))
    # Beside a long id, a column would leave an error a few letters to a line.
    if errors := {job["cause"]: job["error"] for job in jobs if job["error"]}:
        output.say()
        for cause, error in errors.items():
            output.say(f"{cause or 'no cause'}  {error}", indent=10)
