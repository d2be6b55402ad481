"""`jobctl status`."""

import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from jobctl.backends.counting import over_queues
from jobctl.backends.gaps import Answer
from jobctl.cli import output
from jobctl.cli.command_builder import reads_finished
from jobctl.cli.options import flag
from jobctl.cli.printer import Printer
from jobctl.common.formatting import pluralize
from jobctl.common.option_values import duration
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
from jobctl.operations.unserved_queues import (
    QueueCoverage,
    due_queues,
    nobody_reads,
    queue_coverage,
)

_BARS = "▁▂▃▄▅▆▇█"
_TREND_LENGTH = 8

Key = tuple[str | None, int | None]


@reads_finished
def status(
    session: Session,
    printer: Printer,
    selection: Selection,
    watch: Annotated[bool, flag("--watch", None, "Keep counting, and show each trend.")] = False,
    interval: Annotated[str, flag("--interval", "SPAN", "Time between counts (2s).")] = "2s",
) -> int:
    """\b
    Example: jobctl status --url redis://localhost:6379/0
    """
    if watch:
        return _watch(session, printer, selection, duration(interval, "--interval").total_seconds())
    store = session.store
    unseen = list(map(str, gaps_in(store, Answer.STATUS)))
    unreadable = UnreadablePayloads()
    by_queue = select_counts(store, selection, unreadable.add, by_queue=True)
    unseen += unreadable.doubts
    counts, due = over_queues(by_queue), due_queues(by_queue)
    served = queue_coverage(store.fleet(), due) if due else QueueCoverage([], [])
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
    if served.unserved:
        output.say(f"Jobs are due. {nobody_reads(served.unserved)}", "red")
    print_schedules(schedules)
    _print_traffic(traffic)
    if unseen:
        output.say()
    for text in unseen:
        output.note(text)
    printer.next_step(*_next_step(session, counts), filters=selection if counts else None)
    return unreadable.exit_code


def count_table(
    counts: Sequence[Count], trends: Mapping[Key, str] | None = None
) -> tuple[list[str], list[list[object]]]:
    """Return headers and rows: a row per wire name and version, and a column per state in use."""
    rows: dict[Key, Counter[State]] = {key: Counter() for key in trends or ()}
    for each in counts:
        rows.setdefault((each.wire_name, each.version), Counter())[each.state] += each.count
    states = [state for state in State if any(row[state] for row in rows.values())]
    headers = ["WIRE NAME", "V", *(state.upper() for state in states)]
    cells: list[list[object]] = [
        [output.name_of(name), str(version or "?"), *(row[state] or None for state in states)]
        for (name, version), row in rows.items()
    ]
    if trends:
        headers.append("TREND")
        cells = [[*row, trends[key]] for row, key in zip(cells, rows, strict=True)]
    elif not output.fits(headers, cells):
        # Too many states for the screen: say them in words, which can wrap.
        headers = ["WIRE NAME", "V", "JOBS"]
        for cell, row in zip(cells, rows.values(), strict=True):
            cell[2:] = [", ".join(f"{row[state]:,} {state}" for state in states if row[state])]
    return headers, cells


def unrouted_notes(counts: Sequence[Count]) -> list[str]:
    """Return a warning if retrying jobs have found no handler, or else an empty list."""
    names = sorted({output.name_of(each.wire_name) for each in counts if each.unrouted})
    if not names:
        return []
    number = pluralize(sum(each.unrouted for each in counts), "retrying job")
    which = ", ".join(names[:3]) + (", …" if len(names) > 3 else "")
    return [f"{number} found no handler ({which}). See: jobctl list --state retrying"]


def print_schedules(schedules: Sequence[Schedule]) -> None:
    if schedules:
        output.say()
        output.print_table(
            ("SCHEDULE", "WIRE NAME", "V", "RECURS", "NEXT"),
            (
                (
                    *(each.id, each.wire_name, str(each.version or "?")),
                    "has recurred; defined in code" if each.inferred else each.spec,
                    each.next_at,
                )
                for each in schedules
            ),
        )


def _print_traffic(traffic: Sequence[Traffic]) -> None:
    if traffic:
        output.say()
        output.print_table(
            ("SEEN BY THE GUARD", "V", "ENQUEUED", "LAST", "DEQUEUED", "LAST"),
            (
                (
                    *(each.wire_name, str(each.version or "?")),
                    *(each.enqueued, each.last_enqueued_at, each.dequeued, each.last_dequeued_at),
                )
                for each in traffic
            ),
        )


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
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    store = session.store
    history: dict[Key, deque[int]] = defaultdict(lambda: deque(maxlen=_TREND_LENGTH))
    on_screen = sys.stdout.isatty() and not printer.wants_json
    if not printer.wants_json:
        printer.heading()
    live = Live(console=output.console(), auto_refresh=False)
    if on_screen:
        session.enter_context(live)
    try:
        while True:
            began = time.monotonic()
            store.renew()
            unreadable = UnreadablePayloads()
            counts = select_counts(store, selection, unreadable.add)
            sizes: Counter[Key] = Counter()
            for each in counts:
                sizes[each.wire_name, each.version] += each.count
            for key in (*history, *(key for key in sizes if key not in history)):
                history[key].append(sizes[key])
            layout = count_table(counts, {key: _trend(seen) for key, seen in history.items()})
            totals = " ".join([_totals(counts, selection), *unreadable.doubts])
            footer = f"{time.strftime('%X')}  {totals} Ctrl-C ends."
            if printer.wants_json:
                document: dict[str, Any] = {"counts": list(map(count_document, counts))}
                document["unreadable"] = unreadable.count
                schedules = select_schedules(store, session.checker, selection)
                printer.json(document | {"schedules": list(map(schedule_document, schedules))})
            elif on_screen:
                live.update(Group(output.table(*layout), Text(footer, "dim")), refresh=True)
            else:
                output.print_table(*layout)
                output.say(footer)
            sys.stdout.flush()
            # Rest at least as long as the count took, to leave a struggling store half its time.
            time.sleep(max(interval, time.monotonic() - began))
    except KeyboardInterrupt:
        return 0


def _trend(sizes: Sequence[int]) -> str:
    """Return a sparkline of `sizes`, and their net change."""
    low, high = min(sizes), max(sizes)
    bars = "".join(_BARS[(size - low) * (len(_BARS) - 1) // max(1, high - low)] for size in sizes)
    return f"{bars} {sizes[-1] - sizes[0]:+,}"
