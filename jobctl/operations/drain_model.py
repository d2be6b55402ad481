"""A drain's question, the terms that it is asked on, and its answer."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from jobctl.backends.counting import latest
from jobctl.backends.gaps import Gap, Unseen
from jobctl.common.formatting import format_duration
from jobctl.common.option_values import duration, known_keys
from jobctl.common.program import program
from jobctl.formats import payload_paths
from jobctl.model import IN_FLIGHT, PARKED, UNFINISHED, Count, Schedule, State

# What --ignore takes.
SCHEDULES, UNREADABLE, UNSEEN = "schedules", "unreadable", "unseen"
IGNORABLE = (*(state for state in State if state in UNFINISHED), SCHEDULES, UNREADABLE, UNSEEN)
RECENT = "recent"  # a step of `preflight`, which its --ignore takes too
DEFAULT_QUIET = timedelta(minutes=5)

_WINDOW_SPANS = ("backlog", "scheduled", "retry", "dead", "rollback")


def _no_name(_name: str | None) -> bool:
    return False


@dataclass(frozen=True)
class Terms:
    """What counts as drained."""

    ignore: frozenset[str] = frozenset()
    quiet_for: timedelta = DEFAULT_QUIET
    window: Mapping[str, timedelta] = field(default_factory=dict)
    # Whether the user vouches for a name, by --exact or a setting. It is then not searched for.
    is_exact: Callable[[str | None], bool] = _no_name
    is_in_manifest: Callable[[str], bool] = _no_name

    @property
    def suggested_wait(self) -> str:
        """A value for --wait that leaves room for the quiet period."""
        return format_duration(self.quiet_for * 3).replace(" ", "")

    def is_blocked_by(self, gap: Gap) -> bool:
        """Return whether a gap rules out a yes: it has a step, and is not ignored."""
        # A replica that is known to lag can vouch for nothing, whatever is ignored.
        if gap.unseen is Unseen.LATEST_WRITES:
            return True
        return bool(gap.step) and UNSEEN not in self.ignore


@dataclass(frozen=True)
class Question:
    """Which jobs a drain is about. An empty field leaves that open."""

    name: str | None
    versions: frozenset[int] = frozenset()
    # The name comes from a manifest or a store, so it is no typo and no queue's name.
    is_known: bool = False
    queues: frozenset[str] = frozenset()
    where: tuple[tuple[payload_paths.Path, str], ...] = ()

    @property
    def flags(self) -> list[str]:
        """The flags that narrow the question, as they are typed."""
        pairs = [("--version", str(each)) for each in sorted(self.versions)]
        pairs += [("--queue", each) for each in sorted(self.queues)]
        pairs += [("--where", f"{payload_paths.spelled(at)}={value}") for at, value in self.where]
        return [word for pair in pairs for word in pair]

    @property
    def words(self) -> list[str]:
        """The arguments of `drain-status` that ask this question."""
        return [self.name, *self.flags] if self.name else self.flags

    def command(self, *more: str) -> str:
        """Return the command that asks this question, to quote in a sentence."""
        return f"`{program()} drain-status {shlex.join([*self.words, *more])}`"

    def admits_queue(self, queue: str | None) -> bool:
        """Return whether the question is about this queue. An unknown one is taken to match."""
        return not self.queues or queue is None or queue in self.queues


class Mention(NamedTuple):
    """A place that has a name, other than as a wire name."""

    where: str  # a sentence
    question: Question  # the one to ask instead


@dataclass
class Watch:
    """What a series of reads has seen of enqueues, which the store itself may since have lost.

    While the store's history reaches back to the previous read, no enqueue goes unseen.
    """

    hidden_until: datetime | None = None  # every enqueue since then has been seen
    was_outrun: bool = False  # some history was lost between two reads
    last_enqueues: dict[Question, datetime | None] = field(default_factory=dict)
    _last_began: datetime | None = None

    def add_read(self, began: datetime, ended: datetime, gaps: Sequence[Gap]) -> None:
        """Note a read of the store, and the history that it lacked."""
        lost = [gap for gap in gaps if gap.unseen is Unseen.RECENT_ENQUEUES and not gap.is_enqueue]
        until = latest(*(gap.until or ended for gap in lost))
        if self._last_began is None:
            self.hidden_until = until
        elif until and until > self._last_began:
            self.hidden_until = latest(self.hidden_until, until)
            self.was_outrun = True
        self._last_began = began

    def closes(self, gap: Gap, since: datetime) -> bool:
        """Return whether every enqueue since then has been seen, in spite of this gap."""
        if gap.until and gap.until <= since:
            return True
        is_watchable = bool(gap.until) and not gap.is_enqueue
        return is_watchable and not (self.hidden_until and self.hidden_until > since)

    def can_close(self, gap: Gap) -> bool:
        """Return whether more watching would close this gap. It cannot where no trace is left."""
        has_history = gap.until and self._last_began and gap.until < self._last_began
        return bool(has_history) and not (gap.is_enqueue or self.was_outrun)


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
    instead: Question | None = None  # what was probably meant, going by a mention of the name
    paused: list[str] = field(default_factory=list)  # the paused queues in which its jobs wait
    wait_settles: bool = False  # watching for the quiet period would settle a doubt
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
