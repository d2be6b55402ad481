"""Fits text and tables to the screen. All that is drawn passes through here, and stays text."""

import textwrap
from collections.abc import Sequence
from functools import lru_cache

from rich.cells import cell_len, chop_cells
from rich.text import Text

from jobctl.cli.output import plain
from jobctl.top.pages import Cell, Column, Row

_GAP = "  "
_WIDEST = 1000  # characters of a cell that can ever be on the screen


def line(text: str, style: str = "") -> Text:
    """Return text with its control characters escaped, and no markup read."""
    return Text(plain(text), style)


def spread(left: Text, right: Text, width: int) -> Text:
    """Return one line with `right` at its end. `left` is cut if they do not both fit."""
    left.truncate(max(1, width - right.cell_len - 1), overflow="ellipsis", pad=True)
    return Text(" ").join([left, right])


def wrap(text: str, width: int) -> list[str]:
    text = plain(text)
    if cell_len(text) <= width:
        return [text]
    lines = textwrap.wrap(text, width, break_on_hyphens=False)
    return [part for each in lines for part in chop_cells(each, width)]


def paragraph(text: str, style: str, width: int, most: int, more: str = "") -> list[Text]:
    """Return at most so many lines of text. If it is longer, the last ends with … and `more`."""
    lines = [line(each, style) for each in wrap(text[: width * (most + 1)], width)]
    if len(lines) > most:
        lines[most - 1] = spread(lines[most - 1] + "…", Text(more, style), width)
    return lines[:most]


@lru_cache(maxsize=1)
def wrapped(lines: tuple[Cell, ...], width: int) -> list[Cell]:
    """Return a page's lines, wrapped. It is cached, since each key press asks again."""
    return [Cell(part, each.style) for each in lines for part in wrap(each.text, width)]


def table(columns: Sequence[Column], rows: Sequence[Row], cursor: int, width: int) -> list[Text]:
    """Return the heading and the rows. The cursor has a mark, so it shows without colour."""
    grid = [[line(column.heading) for column in columns]]
    grid += ([line(each.text[:_WIDEST], each.style) for each in row.cells] for row in rows)
    widest = [max(each.cell_len for each in cells) for cells in zip(*grid, strict=True)]
    widths = _fitted(columns, widest, width - 1)
    lines = []
    for number, cells in enumerate(grid, start=-1):
        for at, size in widths.items():
            if columns[at].keeps_end and cells[at].cell_len > size:
                cells[at].plain = "…" + chop_cells(cells[at].plain[::-1], size - 1)[0][::-1]
            cells[at].truncate(size, overflow="ellipsis")
            cells[at].align("right" if columns[at].is_number else "left", size)
        joined = Text(">" if number == cursor else " ") + Text(_GAP).join(
            cells[at] for at in widths
        )
        if number == cursor:
            joined = Text(joined.plain, "reverse")
        lines.append(joined)
    lines[0].stylize("bold")
    return lines


def _fitted(columns: Sequence[Column], widest: Sequence[int], room: int) -> dict[int, int]:
    """Return the width of each column that is shown, by its place."""
    widths = dict(enumerate(widest))

    def excess() -> int:
        return sum(widths.values()) + len(_GAP) * (len(widths) - 1) - room

    def slack(at: int) -> int:
        return max(0, widths[at] - (columns[at].shortest or widths[at]))

    for at in sorted(widths, key=lambda at: -columns[at].spare):
        # A spare column that can be cut is kept, if that makes enough room.
        if columns[at].spare and 0 < excess() <= slack(at):
            widths[at] -= excess()
        elif columns[at].spare and excess() > 0:
            del widths[at]
    while excess() > 0 and slack(at := max(widths, key=slack)):
        widths[at] -= 1
    return widths
