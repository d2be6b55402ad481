"""`jobctl status`."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated

from jobctl.backends.counting import over_queues
from jobctl.backends.gaps import Answer
from jobctl.cli import output
from jobctl.cli.command_builder import reads_finished
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.cli.queues import print_waiting, resume_step
from jobctl.common.formatting import format_duration, pluralize
from jobctl.common.option_values import duration
from jobctl.common.program import program
from jobctl.config.session import Session
from jobctl.model import IN_FLIGHT, PARKED, Count, Schedule, Selection, State, Traffic
from jobctl.operations.filters import (
    UnreadablePayloads,
    gaps_in,
    sees_stalls,
    select_counts,
    select_schedules,
)
from jobctl.operations.json_documents import count_document, schedule_document
from jobctl.operations.queues import note_on
from jobctl.operations.trends import (
    Trend,
    Trends,
    backlog,
    describe_backlog,
    format_rate,
    pace_document,
)
from jobctl.operations.typo_suggestions import state_and_error_hints
from jobctl.operations.unserved_queues import (
    QueueCoverage,
    due_queues,
    pause_advice,
    paused_queues,
    queue_coverage,
)

Key = tuple[str | None, int | None]
Table = tuple[list[str], list[list[object]]]  # headers and rows
_VERSION = "VERSION"


@reads_finished
def status(
    session: Session,
    printer: Printer,
    selection: Selection,
    watch: Annotated[
        bool, flag("--watch", None, "Keep counting, and show the rate and time left.")
    ] = False,
    interval: Annotated[str, flag("--interval", "SPAN", "Time between counts (2s).")] = "2s",
) -> int:
    """A wire name is the name under which a job is stored, and VERSION is that of its payload.
    Parked jobs are those that will not run again by themselves. With --watch, RATE and EMPTY IN
    are those of the ready and running jobs, over the last minute.

    \b
    Example: jobctl status --url redis://localhost:6379/0
    """
    if watch:
        return _watch(session, printer, selection, duration(interval, "--interval").total_seconds())
    store = session.store
    is_about_parked = selection.states <= PARKED
    unseen = [
        str(gap) if is_about_parked else note_on(gap) for gap in gaps_in(store, Answer.STATUS)
    ]
    unreadable = UnreadablePayloads()
    by_queue = select_counts(store, selection, unreadable.add, by_queue=True)
    unseen += unreadable.doubts
    counts, due = over_queues(by_queue), due_queues(by_queue)
    paused = paused_queues(store, selection.queues)
    served = queue_coverage(store.fleet(), due, paused) if due else QueueCoverage([], [])
    stalled = sum(each.stalled for each in counts)
    schedules = select_schedules(store, session.checker, selection, unseen)
    traffic = [
        each
        for each in store.guard_records.traffic()
        if selection.admits_payload(each.wire_name, each.version)
    ]
    if printer.wants_json:
        printer.json(
            {
                "counts": list(map(count_document, counts)),
                "schedules": list(map(schedule_document, schedules)),
                "traffic": traffic,
                "stalled": stalled or (0 if sees_stalls(store) else None),
                "unrouted": sum(each.unrouted for each in counts),
                "unserved": served.shown,
                "paused": paused,
                "unreadable": unreadable.count,
                "cannot_see": unseen,
            }
        )
        return unreadable.exit_code
    printer.heading()
    output.say()
    if counts:
        output.print_table(*count_table(counts))
        output.say()
    output.say(_totals(counts, selection))
    for text in unrouted_notes(counts):
        output.say(text, "red")
    print_waiting(store.traits, paused, served)
    print_schedules(schedules)
    _print_traffic(traffic)
    if not counts:
        unseen += state_and_error_hints(store, selection)
    if unseen:
        output.say()
    for text in unseen:
        output.note(text)
    if step := resume_step(store.traits, served):
        printer.next_step(*step)
    else:
        printer.next_step(*_next_step(session, counts), filters=selection if counts else None)
    return unreadable.exit_code


def count_table(
    counts: Sequence[Count],
    more_headers: Sequence[str] = (),
    more: Mapping[Key, Sequence[object]] = {},
) -> Table:
    """Return headers and rows: a row per wire name and version, and a column per state in use.

    `more` has each row's cells under `more_headers`.
    """
    rows: dict[Key, Counter[State]] = {key: Counter() for key in more}
    for each in counts:
        rows.setdefault((each.wire_name, each.version), Counter())[each.state] += each.count
    states = [state for state in State if any(row[state] for row in rows.values())]

    def cells_of(key: Key, jobs: Iterable[object]) -> list[object]:
        name, version = key
        last = more.get(key, [None] * len(more_headers))
        return [output.name_of(name), str(version or "?"), *jobs, *last]

    headers = ["WIRE NAME", _VERSION, *(state.upper() for state in states), *more_headers]
    cells = [cells_of(key, (row[state] or None for state in states)) for key, row in rows.items()]
    if output.fits(*(table := _without_first_versions(headers, cells))):
        return table
    # Too many states for the screen: say them in words, which can wrap.
    cells = [
        cells_of(key, [", ".join(f"{row[state]:,} {state}" for state in states if row[state])])
        for key, row in rows.items()
    ]
    return _without_first_versions(["WIRE NAME", _VERSION, "JOBS", *more_headers], cells)


def _without_first_versions(headers: list[str], rows: list[list[object]]) -> Table:
    """Return a table without its column of versions if they are all 1, as lists are."""
    at = headers.index(_VERSION)
    if any(row[at] != "1" for row in rows):
        return headers, rows
    return headers[:at] + headers[at + 1 :], [row[:at] + row[at + 1 :] for row in rows]


def unrouted_notes(counts: Sequence[Count]) -> list[str]:
    """Return a warning if retrying jobs have found no handler, or else an empty list."""
    names = sorted({output.name_of(each.wire_name) for each in counts if each.unrouted})
    if not names:
        return []
    number = pluralize(sum(each.unrouted for each in counts), "retrying job")
    which = ", ".join(names[:3]) + (", …" if len(names) > 3 else "")
    return [f"{number} found no handler ({which}). See: {program()} list --state retrying"]


def print_schedules(schedules: Sequence[Schedule]) -> None:
    if schedules:
        output.say()
        headers = ["SCHEDULE", "WIRE NAME", _VERSION, "RECURS", "NEXT"]
        rows: list[list[object]] = [
            [
                *(each.id, each.wire_name, str(each.version or "?")),
                "has recurred; defined in code" if each.inferred else each.spec,
                each.next_at,
            ]
            for each in schedules
        ]
        output.print_table(*_without_first_versions(headers, rows))


def _print_traffic(traffic: Sequence[Traffic]) -> None:
    if traffic:
        output.say()
        headers = ["SEEN BY THE GUARD", _VERSION, "ENQUEUED", "LAST", "DEQUEUED", "LAST"]
        rows: list[list[object]] = [
            [
                *(each.wire_name, str(each.version or "?")),
                *(_enqueued(each), each.last_enqueued_at, each.dequeued, each.last_dequeued_at),
            ]
            for each in traffic
        ]
        output.print_table(*_without_first_versions(headers, rows))


def _enqueued(traffic: Traffic) -> int | str:
    """Return the count of enqueues. A producer with no guard shows only in a job's own time."""
    return "not counted" if traffic.last_enqueued_at and not traffic.enqueued else traffic.enqueued


def _totals(counts: Sequence[Count], selection: Selection) -> str:
    finished = sum(each.count for each in counts if each.state is State.FINISHED)
    if selection.states == {State.FINISHED}:
        return f"The store keeps {pluralize(finished, 'finished job')}."
    in_flight = sum(each.count for each in counts if each.state in IN_FLIGHT)
    parked = sum(each.count for each in counts if each.state in PARKED)
    stalled = sum(each.stalled for each in counts)
    held = f" ({stalled:,} stalled under a silent worker)" if stalled else ""
    done = f", {finished:,} finished" if State.FINISHED in selection.states else ""
    return f"{pluralize(in_flight)} in flight{held}, {parked:,} parked{done}."


def _next_step(session: Session, counts: Sequence[Count]) -> tuple[str, ...]:
    """Return the command that looks into the most urgent of the counts."""
    states = {each.state for each in counts}
    if State.QUARANTINED in states:
        return ("quarantine", "list")
    if any(each.unrouted for each in counts):
        return ("list", "--state", State.RETRYING)
    if any(each.stalled for each in counts):
        return ("list", "--stalled")
    if State.DEAD in states:
        return ("dead", "list")
    if State.FAILED in states:
        return ("list", "--state", State.FAILED)
    if not states:
        return ("doctor",)
    flags = ("--state", State.FINISHED) if states == {State.FINISHED} else ()
    return ("decode" if session.checker else "list", *flags)


def _watch(session: Session, printer: Printer, selection: Selection, interval: float) -> int:
    """Count the jobs again and again, and show the trends, until Ctrl-C."""
    store, history = session.store, _History()
    if not printer.wants_json:
        printer.heading()
    show = _show_in_place(session) if sys.stdout.isatty() and not printer.wants_json else _show
    try:
        while True:
            began = time.monotonic()
            store.renew()
            unreadable = UnreadablePayloads()
            counts = select_counts(store, selection, unreadable.add)
            history.add(counts)
            paused = paused_queues(store, selection.queues)
            if printer.wants_json:
                schedules = select_schedules(store, session.checker, selection)
                printer.json(
                    {
                        "counts": list(map(count_document, counts)),
                        "unreadable": unreadable.count,
                        "schedules": list(map(schedule_document, schedules)),
                        "paused": paused,
                        **pace_document(history.backlog),
                    }
                )
            else:
                totals = [_totals(counts, selection), *unreadable.doubts, "Ctrl-C ends."]
                footer = [f"{time.strftime('%X')}  {' '.join(totals)}"]
                if pace := describe_backlog(history.backlog):
                    footer.append(pace)
                if paused:
                    footer.append(pause_advice(store.traits, paused))
                show(history.table(counts), footer)
            sys.stdout.flush()
            # Rest at least as long as the count took, to leave a struggling store half its time.
            time.sleep(max(interval, time.monotonic() - began))
    except KeyboardInterrupt:
        return 0


def _show(table: Table, footer: Sequence[str]) -> None:
    output.print_table(*table)
    for line in footer:
        output.say(line)


def _show_in_place(session: Session) -> Callable[[Table, Sequence[str]], None]:
    """Return a function like `_show` that draws over what it drew last."""
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    live = session.enter_context(Live(console=output.console(), auto_refresh=False))

    def show(table: Table, footer: Sequence[str]) -> None:
        lines = (Text(output.plain(line), "dim") for line in footer)
        live.update(Group(output.table(*table), *lines), refresh=True)

    return show


class _History:
    """The latest counts of a watch."""

    def __init__(self) -> None:
        self.backlog = Trend()  # of all ready and running jobs
        self._totals, self._backlogs = Trends[Key](), Trends[Key]()

    def add(self, counts: Sequence[Count]) -> None:
        totals, backlogs = Counter[Key](), Counter[Key]()
        for each in counts:
            totals[each.wire_name, each.version] += each.count
            backlogs[each.wire_name, each.version] += backlog([each])
        self._totals.add(totals)
        self._backlogs.add(backlogs)
        self.backlog.add(backlogs.total())

    def table(self, counts: Sequence[Count]) -> Table:
        """Return the table of counts, with each row's trend, rate and time until empty."""
        more: dict[Key, list[object]] = {}
        for key, total in self._totals.by_key.items():
            pace = self._backlogs.of(key)
            rate, left = pace.rate, pace.time_until_empty
            more[key] = [
                total.sparkline,
                None if rate is None else format_rate(rate),
                format_duration(left) if left else None,
            ]
        headers = ("TREND", "RATE", "EMPTY IN")
        if output.fits(*(table := count_table(counts, headers, more))):
            return table
        return count_table(counts, headers[1:], {key: cells[1:] for key, cells in more.items()})
