"""What the view asks a reader process for, and what it gets back."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from jobctl.model import Selection

# The words of a command, after `jobctl`.
Words: TypeAlias = tuple[str, ...]


class Topic(StrEnum):
    """What a page is about."""

    NAMES = "names"
    CAUSES = "causes"
    QUEUES = "queues"
    WORKERS = "workers"
    HISTORY = "history"
    CHECK = "check"
    JOBS = "jobs"
    JOB = "job"
    KEYS = "keys"


@dataclass(frozen=True)
class Request:
    """Says which page to read."""

    topic: Topic
    title: str = ""
    selection: Selection = field(default_factory=Selection)
    # Fields of Job that must have exactly these values. A Selection cannot ask for None.
    exactly: tuple[tuple[str, object], ...] = ()
    text: str = ""  # that each job's row must contain
    page: int = 0
    with_payload: bool = False
    width: int = 80


class Cell(NamedTuple):
    """Text, and its style in rich's terms."""

    text: str
    style: str = ""


class Column(NamedTuple):
    """A column's heading, and how it is laid out."""

    heading: str
    is_number: bool = False
    spare: int = 0  # on a narrow screen, the columns with the highest number go first
    shortest: int | None = None  # it may be cut to this width
    keeps_end: bool = False  # and is then cut at its start, as suits a dotted name


@dataclass(frozen=True)
class Row:
    """One row of a table."""

    key: Hashable  # the same in every read, so that the cursor can stay on the row
    cells: Sequence[Cell]
    detail: str = ""  # shown under the table while the cursor is on the row
    opens: Request | None = None
    # For each change that the row offers: the command, or a sentence on why there is none.
    commands: Mapping[str, Words | str] = field(default_factory=dict)

    def contains(self, text: str) -> bool:
        """Return whether the row has this text, in any letter case."""
        shown = " ".join([*(cell.text for cell in self.cells), self.detail])
        return text.casefold() in shown.casefold()


@dataclass
class Page:
    """The result of one read: a table, lines of text, or both."""

    columns: Sequence[Column] = ()
    rows: Sequence[Row] = ()
    lines: Sequence[Cell] = ()
    empty: str = ""  # what to say if there are no rows
    notes: Sequence[str] = ()  # what the store does not show
    has_more: bool = False
    # Only on the page of names, whose `lines` are the whole of `check`'s report.
    store: str = ""
    level: str = ""
    summary: Sequence[str] = ()


class Failure(NamedTuple):
    """Why there is no page. The text holds no secret."""

    text: str
    exit_code: int
