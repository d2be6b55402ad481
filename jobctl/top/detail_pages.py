"""Reads the pages of causes, queues, workers, history and jobs. It runs in a reader process."""

import io
import os
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from itertools import islice

from jobctl.backends.gaps import Answer
from jobctl.cli import output
from jobctl.cli.printer import Printer
from jobctl.cli.show import show
from jobctl.common.batches import job_batches
from jobctl.common.formatting import pluralize
from jobctl.common.redaction import redact
from jobctl.config.session import Session
from jobctl.errors import JobctlError, NotFound
from jobctl.model import IN_FLIGHT, PARKED, CheckResult, Job, Selection, State, WorkerState
from jobctl.operations.filters import gaps_in, select_jobs
from jobctl.operations.history import PastRun
from jobctl.operations.history import history as read_history
from jobctl.operations.journal import JournalFile
from jobctl.operations.listing import list_jobs
from jobctl.operations.queues import list_queues
from jobctl.operations.shared_history import SharedHistory
from jobctl.operations.shared_journal import SharedJournal
from jobctl.operations.unserved_queues import nobody_reads
from jobctl.operations.verdicts import check_jobs
from jobctl.top import row_commands
from jobctl.top.cells import UNKNOWN, cell, coloured, known, verdicts_cell
from jobctl.top.pages import Cell, Column, Page, Request, Row, Topic

PAGE_SIZE = 200
_MOST_TEXT = 200_000  # characters of one job
_LONGEST_ERROR = 500


def causes(session: Session) -> Page:
    store, checker = session.store, session.checker_or_workers()
    listing = list_jobs(store, checker, Selection(states=PARKED), limit=0)
    rows = []
    for group in listing.listed.groups:
        error = _why(group.reason, group.error)[:_LONGEST_ERROR]
        name = output.name_of(group.wire_name) if group.cause else None
        cells = [
            *map(cell, (group.cause, group.count, name)),
            coloured(group.state),
            verdicts_cell(group.verdicts),
            cell(error or None),
        ]
        jobs = None
        if group.cause:
            selection = Selection(causes=frozenset([group.cause]), states=frozenset([group.state]))
            jobs = Request(Topic.JOBS, f"cause {group.cause}", selection)
        key = (group.cause, group.state)
        rows.append(Row(key, cells, error, jobs, row_commands.for_cause(group)))
    columns = (
        Column("CAUSE"),
        Column("JOBS", is_number=True),
        Column("WIRE NAME", shortest=16, keeps_end=True),
        Column("STATE"),
        Column("WITH THIS CODE", shortest=14),
        Column("ERROR", shortest=10, spare=1),
    )
    gaps = [*gaps_in(store, Answer.PARKED_LIST), *gaps_in(store, Answer.CAUSES)]
    return Page(columns, rows, empty="The store shows no parked job.", notes=list(map(str, gaps)))


def _why(reason: str | None, error: str | None) -> str:
    """Return the reason and the masked error. Some errors start with their reason."""
    if reason and error and not error.startswith(reason):
        return f"{reason}: {error}"
    return error or reason or ""


def queues(session: Session) -> Page:
    store = session.store
    overview = list_queues(store)
    rows = []
    for queue in overview.rows:
        counts = queue.counts
        parked = [counts[state] for state in PARKED]
        is_unserved = queue.name in overview.coverage.unserved
        cells = [
            cell("(unknown)" if queue.name is None else queue.name),
            {True: Cell("paused", "red"), False: Cell("no"), None: UNKNOWN}[queue.is_paused],
            Cell("0", "red") if is_unserved else known(queue.workers),
            known(counts[State.READY]),
            known(counts[State.RUNNING]),
            known(None if None in parked else sum(filter(None, parked))),
            known(queue.oldest_ready_at) if counts[State.READY] else cell(None),
        ]
        detail = ", ".join(f"{number:,} {state}" for state, number in counts.items() if number)
        selection = Selection(queues=frozenset([] if queue.name is None else [queue.name]))
        jobs = Request(Topic.JOBS, f"queue {cells[0].text}", selection, (("queue", queue.name),))
        commands: row_commands.Commands = {}
        if queue.name is not None and store.traits.can_pause:
            commands = row_commands.for_queue(queue.name, queue.is_paused)
        rows.append(Row(queue.name, cells, detail, jobs, commands))
    numbers = (Column(each, is_number=True) for each in ("WORKERS", "READY", "RUNNING", "PARKED"))
    columns = (Column("QUEUE", shortest=16), Column("PAUSED"), *numbers, Column("OLDEST READY"))
    notes = [nobody_reads(overview.coverage.unserved)] if overview.coverage.unserved else []
    notes += overview.cannot_see
    return Page(columns, rows, empty="The store shows no queue.", notes=notes)


def workers(session: Session) -> Page:
    fleet = session.store.fleet()
    rows = []
    for each in sorted(fleet.workers, key=lambda each: (each.state is WorkerState.LIVE, each.id)):
        read = None if each.queues is None else ", ".join(each.queues)
        cells = [
            cell(each.id),
            coloured(each.state),
            known(read),
            cell(each.release),
            *map(known, (each.seen_at, each.started_at, each.host)),
        ]
        held = Selection(states=IN_FLIGHT)
        jobs = Request(Topic.JOBS, f"held by {each.id}", held, (("holder", each.id),))
        rows.append(Row(each.id, cells, each.id, jobs))
    columns = (
        Column("WORKER", shortest=20),
        Column("STATE"),
        Column("QUEUES", shortest=12),
        Column("RELEASE"),
        Column("SEEN"),
        Column("STARTED", spare=1),
        Column("HOST", spare=2),
    )
    if fleet.gap:
        empty = "Cannot tell which workers there are."
        return Page(columns, rows, empty=empty, notes=[str(fleet.gap)])
    return Page(columns, rows, empty="No workers.")


def history(session: Session, request: Request) -> Page:
    """Return one page of the runs in the local journal and the shared one, newest first."""
    file, limit = JournalFile(session.settings.journal), (request.page + 1) * PAGE_SIZE
    found = read_history(file, Selection(), limit)
    notes = [file.warning] if file.warning else []
    try:
        if (shared := SharedJournal(session.store)).limits:
            found = SharedHistory(shared, Selection()).added_to(found, limit)
        if shared.damaged:
            notes.append(f"The shared journal has {pluralize(shared.damaged, 'damaged record')}.")
    except JobctlError as error:
        notes.append(f"Only the local journal is shown. {redact(str(error))}")
    rows = list(map(_run_row, found.runs[::-1][request.page * PAGE_SIZE :]))
    columns = (
        Column("RUN"),
        Column("WHEN"),
        Column("CHANGE"),
        Column("OUTCOME", shortest=14),
        Column("OF", shortest=14),
        Column("WHO", shortest=8),
    )
    empty = "No changes are recorded."
    return Page(columns, rows, empty=empty, notes=notes, has_more=found.has_earlier)


def _run_row(run: PastRun) -> Row:
    if run.queue is None:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in run.outcomes.items())
        subject = ", ".join(map(output.name_of, run.wire_names))
    else:
        outcomes, subject = ", ".join(run.outcomes), f"the queue {run.queue}"
    cells = list(map(cell, (run.run, run.at, run.action, outcomes, subject, run.who)))
    undoes = run.undoes and f"undoes {run.undoes}"
    facts = (run.note, undoes, *run.changes, f"{run.store['system']} at {run.store['url']}")
    can_be_undone = run.archive and run.action != "restore"
    commands = row_commands.for_run(run.run) if can_be_undone else {}
    return Row(run.run, cells, " · ".join(filter(None, facts)), commands=commands)


def jobs(session: Session, request: Request) -> Page:
    """Return one page of jobs. The store is read only as far as the end of that page."""
    start = request.page * PAGE_SIZE
    matching = (row for row in _job_rows(session, request) if row.contains(request.text))
    rows = list(islice(matching, start, start + PAGE_SIZE + 1))
    columns = (
        Column("ID", shortest=12),
        Column("WIRE NAME", shortest=12, keeps_end=True, spare=4 if request.selection.names else 0),
        Column("STATE"),
        Column("WITH THIS CODE"),
        Column("QUEUE", spare=3),
        Column("CAUSE", spare=2),
        Column("WHEN", spare=1),
    )
    notes = list(map(str, gaps_in(session.store, Answer.STATUS)))
    empty = "The store shows no such job."
    return Page(columns, rows[:PAGE_SIZE], empty=empty, notes=notes, has_more=len(rows) > PAGE_SIZE)


def _job_rows(session: Session, request: Request) -> Iterator[Row]:
    """Yield a row for each selected job, the parked ones first."""
    store, checker, selection = session.store, session.checker_or_workers(), request.selection
    for states in filter(None, (selection.states & PARKED, selection.states & IN_FLIGHT)):
        selected = (
            job
            for job in select_jobs(store, replace(selection, states=states))
            if all(getattr(job, name) == value for name, value in request.exactly)
        )
        for batch in job_batches(selected):
            results = check_jobs(store, checker, batch) if checker else [None] * len(batch)
            yield from map(_job_row, batch, results)


def _job_row(job: Job, result: CheckResult | None) -> Row:
    state = output.state_of(job.state, job.stalled, job.stuck)
    cells = [
        cell(job.id),
        cell(output.name_of(job.wire_name)),
        coloured(state),
        coloured(result.verdict) if result else UNKNOWN,
        known(job.queue),
        cell(job.cause),
        known(job.failed_at or job.due_at or job.enqueued_at),
    ]
    facts = (_why(job.reason, job.masked_error), job.stuck, result.detail if result else None)
    detail = " · ".join(filter(None, facts))[:_LONGEST_ERROR]
    opens = Request(Topic.JOB, f"job {job.id}", Selection(ids=frozenset([job.id])))
    return Row(job.id, cells, detail, opens, row_commands.for_job(job))


def job(session: Session, printer: Printer, request: Request) -> Page:
    """Return what `jobctl show` prints."""
    [job_id] = request.selection.ids
    os.environ["COLUMNS"] = str(request.width)
    os.environ.pop("FORCE_COLOR", None)
    printed = io.StringIO()
    # Once the job has gone, `show` would look for another whose id starts with this one.
    if next(select_jobs(session.store, replace(request.selection, states=frozenset(State))), None):
        with redirect_stdout(printed), redirect_stderr(printed), suppress(NotFound):
            show(session, printer, job_id, payload=request.with_payload)
    text = printed.getvalue() or "The store no longer keeps this job."
    cut = f"This is cut short. `{printer.program} show` prints it whole."
    notes = [cut] if len(text) > _MOST_TEXT else []
    return Page(lines=[Cell(line) for line in text[:_MOST_TEXT].splitlines()], notes=notes)
