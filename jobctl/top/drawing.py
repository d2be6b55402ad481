"""Draws the whole screen, from the latest pages and from where the user is."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from rich.text import Text

from jobctl.common.formatting import format_duration
from jobctl.top import layout
from jobctl.top.cells import LEVEL_STYLES
from jobctl.top.feed import Feed
from jobctl.top.pages import Page, Request, Row, Topic

TABS = (Topic.NAMES, Topic.CAUSES, Topic.QUEUES, Topic.WORKERS, Topic.HISTORY, Topic.CHECK)
_DETAIL_LINES = 2


@dataclass
class OpenPage:
    """A page that the user has opened, and where they are on it."""

    request: Request
    opened_from: Row | None = None
    text: str = ""  # the filter
    at: int = 0  # the cursor's row, or a text's first line on the screen
    key: tuple[Hashable] | None = None  # of the cursor's row, once there is one
    per_screen: int = 1

    def rows(self, page: Page) -> Sequence[Row]:
        """Return the rows that pass the filter, and keep the cursor on its own if that moved."""
        rows = [row for row in page.rows if row.contains(self.text)] if self.text else page.rows
        nearest = max(0, min(self.at, len(rows) - 1))
        self.at = next((at for at, row in enumerate(rows) if (row.key,) == self.key), nearest)
        if rows:
            self.key = (rows[self.at].key,)
        return rows

    def move(self, steps: int) -> None:
        self.at, self.key = max(0, self.at + steps), None


def heading(overview: Feed, profile: str | None, width: int) -> list[Text]:
    """Return the lines above the tabs: the store, and `check`'s status."""
    page = overview.page
    title = Text.assemble(("jobctl top  ", "bold"), layout.line(f"{profile}: " if profile else ""))
    title += layout.line(page.store if page else "")
    lines = [layout.spread(title, freshness(overview), width)]
    if overview.failure:
        return lines + _failure(overview, width)
    if not page:
        return [*lines, Text("Checking every job. The other tabs need not wait for that.")]
    label = f"It was {page.level}:" if overview.is_old else f"{page.level}:"
    text = f"{label} {'; '.join(page.summary)}"
    status = layout.paragraph(text, "", width, 3, "(all in 6 Check)")
    status[0].stylize(
        "bold" if overview.is_old else f"bold {LEVEL_STYLES[page.level]}", 0, len(label)
    )
    return lines + status


def _failure(feed: Feed, width: int) -> list[Text]:
    if not feed.failure:
        return []
    return layout.paragraph(f"CANNOT READ: {' '.join(feed.failure.text.split())}", "red", width, 5)


def freshness(feed: Feed) -> Text:
    """Return how old a feed's page is, or how long its first read has taken."""
    if feed.page and feed.is_old:
        return Text(f"OLD DATA, read {_since(feed.read_at)} ago", "bold reverse yellow")
    if feed.page:
        return Text(f"read {_since(feed.read_at)} ago", "dim")
    return Text(f"reading for {_since(feed.reading_since)}" if feed.reading_since else "", "dim")


def _since(moment: float) -> str:
    return format_duration(timedelta(seconds=time.time() - moment))


def tabs(trail: Sequence[OpenPage], age: Text, width: int) -> Text:
    """Return the line of tabs, or the way that led to the page if a row was opened."""
    current = trail[0].request.topic
    if len(trail) > 1:
        titles = [current.capitalize(), *(opened.request.title for opened in trail[1:])]
        return layout.spread(layout.line(" > ".join(titles), "bold cyan"), age, width)
    text = Text()
    for number, topic in enumerate(TABS, start=1):
        name = f"{number} {topic.capitalize()}"
        text += Text(f"[{name}]", "bold cyan") if topic is current else Text(f" {name} ")
    return layout.spread(text, age, width)


def body(
    opened: OpenPage, page: Page | None, feed: Feed | None, width: int, height: int
) -> list[Text]:
    """Return exactly `height` lines for the page. `feed` is the page's own, if it has one."""
    above = _failure(feed, width) if feed else []
    below: list[Text] = []
    if page is None:
        lines = [Text("Reading…")] if feed and not above else []
    else:
        is_table = bool(page.columns) and opened.request.topic is not Topic.CHECK
        if page.notes and opened.request.topic is not Topic.CHECK:
            below = layout.paragraph(" ".join(page.notes), "yellow", width, 2)
        room = height - len(above) - len(below)
        lines = (_table if is_table else _text)(opened, page, width, room)
    lines = above + lines
    lines += [Text()] * (height - len(lines) - len(below))
    return (lines + below)[: max(0, height)]


def _text(opened: OpenPage, page: Page, width: int, height: int) -> list[Text]:
    wanted = opened.text.casefold()
    lines = layout.wrapped(tuple(c for c in page.lines if wanted in c.text.casefold()), width)
    opened.per_screen = size = max(1, height - 1)
    opened.at = max(0, min(opened.at, len(lines) - size))
    shown = [layout.line(*each) for each in lines[opened.at : opened.at + size]]
    if len(lines) > size:
        shown.append(Text(f"Lines {opened.at + 1:,}-{opened.at + size:,} of {len(lines):,}", "dim"))
    return shown


def _table(opened: OpenPage, page: Page, width: int, height: int) -> list[Text]:
    """Return the screenful of rows that has the cursor, and the details of the cursor's row."""
    if not (rows := opened.rows(page)):
        return [layout.line("No row matches the filter." if opened.text else page.empty)]
    opened.per_screen = size = max(1, height - 2 - _DETAIL_LINES)
    first = opened.at - opened.at % size
    lines = layout.table(page.columns, rows[first : first + size], opened.at - first, width)
    lines += [Text()] * (size + 1 - len(lines))
    position = f" {opened.at + 1:,} of {len(rows):,}"
    if page.has_more or opened.request.page:
        position += f" on page {opened.request.page + 1}"
    if page.has_more:
        position += ", n for the next"
    lines.append(Text(f"{position} ".rjust(width, "─"), "dim"))
    return lines + layout.paragraph(rows[opened.at].detail, "", width, _DETAIL_LINES)


def key_hints(hints: Sequence[tuple[str, str]]) -> Text:
    return Text("  ").join(Text.assemble((key, "bold cyan"), f" {word}") for key, word in hints)
