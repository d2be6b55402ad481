"""A drain's question, the terms that it is asked on, and its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from jobctl.backends.counting import latest
from jobctl.backends.gaps import Gap, Unseen
from jobctl.common.option_values import duration, known_keys
from jobctl.model import IN_FLIGHT, PARKED, UNFINISHED, Count, Schedule, State

# What --ignore takes.
SCHEDULES, UNREADABLE, UNSEEN = "schedules", "unreadable", "unseen"
IGNORABLE = (*(state for state in State if state in UNFINISHED), SCHEDULES, UNREADABLE, UNSEEN)
DEFAULT_QUIET = timedelta(minutes=5)

_WINDOW_SPANS = ("backlog", "scheduled", "retry", "dead", "rollback")


@dataclass(frozen=True)
class Terms:
    """What counts as drained."""

    ignore: frozenset[str] = frozenset()
    quiet_for: timedelta = DEFAULT_QUIET
    window: Mapping[str, timedelta] = field(default_factory=dict)

    def is_blocked_by(self, gap: Gap) -> bool:
        """Return whether a gap rules out a yes: it has a step, and is not ignored."""
        # A replica that is known to lag can vouch for nothing, whatever is ignored.
        if gap.unseen is Unseen.LATEST_WRITES:
            return True
        return bool(gap.step) and UNSEEN not in self.ignore


@dataclass(frozen=True)
class Question:
    """The wire name to ask about, and its versions. With none, every version counts."""

    name: str
    versions: frozenset[int] = frozenset()
    exact: bool = False  # the name is not mistyped, however like another it is


@dataclass
class Drain:
    """The answer to one question: yes, unless it has a reason or a doubt."""

    question: Question
    names: list[str]
    as_of: datetime
    counts: list[Count]
    schedules: list[Schedule]
    last_enqueued_at: datetime | None
    remove_after: datetime | None = None
    decided_by: str | None = None
    lookalikes: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why not
    doubts: list[str] = field(default_factory=list)  # why it cannot be told
    cannot_see: list[str] = field(default_factory=list)  # mentioned, and blocks nothing

    @property
    def drained(self) -> bool | None:
        """None means that it cannot be told."""
        if self.reasons:
            return False
        return None if self.doubts else True

    @property
    def exit_code(self) -> int:
        return {True: 0, False: 1, None: 3}[self.drained]

    @property
    def in_flight(self) -> int:
        return sum(each.count for each in self.counts if each.state in IN_FLIGHT)

    @property
    def parked(self) -> int:
        return sum(each.count for each in self.counts if each.state in PARKED)

    @property
    def last_due_at(self) -> datetime | None:
        return latest(*(each.last_due_at for each in self.counts if each.state in IN_FLIGHT))


def read_window(table: object) -> dict[str, timedelta]:
    """Parse the `[window]` settings."""
    spans = known_keys(table, _WINDOW_SPANS, "[window]")
    return {name: duration(span, f"[window] {name}") for name, span in spans.items()}
