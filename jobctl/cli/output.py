"""Writes for people and for programs. Text from the store is always shown as text."""

import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import orjson

from jobctl.common.batches import batched
from jobctl.common.formatting import format_duration

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from jobctl.operations.progress import Progress

COLOURS = {
    **dict.fromkeys(("ok", "requeued", "restored", "live"), "green"),
    **dict.fromkeys(("lossy", "unchecked", "failed", "note", "unknown"), "yellow"),
    **dict.fromkeys(("quarantined", "dead", "problem", "silent", "stalled"), "red"),
    **dict.fromkeys(("no-handler", "undecodable", "future-version"), "red"),
}
# What orjson leaves raw and a terminal would act on: DEL, C1 controls, and direction overrides.
_RAW_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_UNLIMITED = 10_000
_SHORT_CELL = 14

Columns = dict[str, list[object]]  # a table's cells under each header


def plain(value: object) -> str:
    """Return `value` as one line, with its control characters escaped."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=_width(stderr))


def _width(stderr: bool = False) -> int:
    """Return the width to wrap at. In a pipe or a file, lines are left whole for grep."""
    if os.environ.get("COLUMNS", "").isdecimal():
        return max(20, int(os.environ["COLUMNS"]))
    stream = sys.stderr if stderr else sys.stdout
    return os.get_terminal_size(stream.fileno()).columns or 80 if stream.isatty() else _UNLIMITED


def say(
    text: object = "", style: str = "", *, wrap: bool = True, indent: int = 0, stderr: bool = False
) -> None:
    """Print a paragraph. Its later lines start at `indent`, or else under its first word."""
    line = plain(text)
    if wrap:
        line = textwrap.fill(
            line,
            _width(stderr),
            subsequent_indent=" " * (indent or len(line) - len(line.lstrip(" -"))),
            break_long_words=False,
            break_on_hyphens=False,
        )
    stream = sys.stderr if stderr else sys.stdout
    if style and stream.isatty():
        console(stderr=stderr).print(line, style=style, soft_wrap=True)
    else:
        print(line, file=stream)


def note(text: object) -> None:
    """Print a message on standard error, apart from the data."""
    sys.stdout.flush()
    say(text, "yellow", stderr=True)


def fits(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> bool:
    """Return whether a table fits the screen without wrapping."""
    return sum(_widths(headers, rows)) + 2 * (len(headers) - 1) <= _width()


def _widths(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> list[int]:
    return [
        max(len(cell_text(each)) for each in column) for column in zip(headers, *rows, strict=True)
    ]


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Build a table with counts aligned right. Long cells wrap, but not ids, which get copied."""
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for at, (header, width) in enumerate(zip(headers, _widths(headers, rows), strict=True)):
        grid.add_column(
            header,
            justify="right" if any(type(row[at]) is int for row in rows) else "left",
            overflow="fold",
            no_wrap=width <= (_width() // 2 if header == "ID" else _SHORT_CELL),
        )
    for row in rows:
        grid.add_row(*(Text(text, COLOURS.get(text, "")) for text in map(cell_text, row)))
    return grid


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(headers, rows):
        print(line)


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return the lines of a table as it is printed, with no spaces at their ends."""
    screen = console()
    with screen.capture() as captured:
        screen.print(table(headers, rows))
    return [line.rstrip() for line in captured.get().splitlines()]


def as_rows(columns: Columns) -> tuple[list[str], list[tuple[object, ...]]]:
    """Return the headers and the rows of a table that is given by its columns."""
    return list(columns), list(zip(*columns.values(), strict=True))


def without_empty(columns: Columns) -> Columns:
    return {header: cells for header, cells in columns.items() if any(cells)}


def narrowed(columns: Columns, spare: Sequence[str]) -> Columns:
    """Return the columns, less as many of the `spare` ones, in turn, as it takes to fit."""
    kept = dict(columns)
    for header in spare:
        if not fits(*as_rows(kept)):
            kept.pop(header, None)
    return kept


def cell_text(value: object) -> str:
    if isinstance(value, datetime):
        return relative(value)
    if value is None:
        return "-"
    return f"{value:,}" if type(value) is int else plain(value)


def relative(at: datetime) -> str:
    """Return a time as "in 5m" or "5m ago"."""
    span = at - datetime.now(UTC)
    return (
        f"in {format_duration(span)}"
        if span.total_seconds() > 0.5
        else f"{format_duration(span)} ago"
    )


def when(at: datetime) -> str:
    """Return a time in ISO form, followed by how far it is from now."""
    return f"{at.isoformat(timespec='seconds')} ({relative(at)})"


def name_of(wire_name: str | None) -> str:
    return "(unreadable)" if wire_name is None else wire_name


def state_of(state: str, stalled: bool | None, stuck: str | None) -> str:
    """Return a job's state for a table, where `stalled` or `stuck` takes its place."""
    if stalled:
        return "stalled"
    return "stuck" if stuck else str(state)


def version_of(version: int | None) -> str:
    return f"v{version or '?'}"


def print_json(document: Mapping[str, Any]) -> None:
    """Print a JSON object. A value that is an iterator is streamed, one item to a line."""
    write = sys.stdout.write
    for at, (key, value) in enumerate(document.items()):
        write(f'{"," if at else "{"}\n  "{key}": ')
        if isinstance(value, Iterator):
            opening = "["
            for items in batched(value, 1000):
                write(opening + ",".join(f"\n    {json_text(item)}" for item in items))
                opening = ","
            write("[]" if opening == "[" else "\n  ]")
        else:
            write(json_text(value, orjson.OPT_INDENT_2).replace("\n", "\n  "))
    write("\n}\n")


def json_text(value: object, option: int = 0) -> str:
    return safe_json(orjson.dumps(value, option=option | orjson.OPT_NON_STR_KEYS))


def safe_json(encoded: bytes) -> str:
    """Decode JSON text, and escape the characters that a terminal would act on."""
    return _RAW_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", encoded.decode())


@contextmanager
def waiting() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a status: in place on a terminal, twice a minute in a log."""
    if sys.stderr.isatty():
        from rich.text import Text

        with console(stderr=True).status("") as spinner:
            yield lambda text: spinner.update(Text(plain(text)))
        return
    next_at = 0.0

    def log(text: str) -> None:
        nonlocal next_at
        if time.monotonic() >= next_at:
            next_at = time.monotonic() + 30
            note(text)

    yield log


@contextmanager
def progress(doing: str, total: int | None = None) -> "Iterator[Progress]":
    """Yield a function that advances a bar. It shows on a terminal, from the second batch on."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as bars

    columns = (bars.TextColumn(doing), bars.BarColumn(), bars.MofNCompleteColumn())
    bar = bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(doing, total=total)

    def advance(count: int) -> None:
        if bar.tasks[0].completed and not bar.live.is_started:
            bar.start()
        bar.advance(task, count)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
