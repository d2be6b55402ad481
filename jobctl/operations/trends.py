"""Works out how fast a count changes, and when it will reach zero, from successive counts."""

import time
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from datetime import timedelta
from typing import Generic, NamedTuple, TypeVar

from jobctl.common.formatting import format_duration
from jobctl.model import Count, State

# The jobs that workers get through at their own pace. The rest wait for a time or for a person.
BACKLOG = frozenset({State.READY, State.RUNNING})

_WINDOW = 60.0  # seconds
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 120
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_LENGTH = 8

Key = TypeVar("Key", bound=Hashable)


class _Sample(NamedTuple):
    at: float  # seconds
    size: int


class Trend:
    """The last minute of one count, in bounded memory."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)

    def add(self, size: int, at: float | None = None) -> None:
        """Note a count. `at` is when it was read, by `time.monotonic`, and now by default."""
        at = time.monotonic() if at is None else at
        self._samples.append(_Sample(at, size))
        while len(self._samples) > _FEWEST_SAMPLES and at - self._samples[0].at > _WINDOW:
            self._samples.popleft()

    @property
    def is_empty(self) -> bool:
        """Whether every count that is kept is zero."""
        return not any(each.size for each in self._samples)

    @property
    def latest(self) -> int:
        """The last count, or zero if there is none."""
        return self._samples[-1].size if self._samples else 0

    @property
    def rate(self) -> float | None:
        """The net change per second, below zero if the count falls. None until two counts."""
        if len(self._samples) < 2:
            return None
        first, last = self._samples[0], self._samples[-1]
        return (last.size - first.size) / (last.at - first.at) if last.at > first.at else None

    @property
    def time_until_empty(self) -> timedelta | None:
        """How long the count needs to reach zero at this rate. None unless it is still falling."""
        rate, sizes = self.rate, [each.size for each in self._samples]
        if rate is None or len(sizes) < _FEWEST_SAMPLES or not sizes[-1]:
            return None
        # One drop, such as a discard, or a fall that has stopped, predicts nothing.
        if not sizes[0] > sizes[len(sizes) // 2] > sizes[-1]:
            return None
        return timedelta(seconds=max(1, round(sizes[-1] / -rate)))

    @property
    def sparkline(self) -> str:
        """The latest counts as bars, and their net change: `█▆▃▁ -120`."""
        sizes = [each.size for each in self._samples][-_SPARKLINE_LENGTH:]
        if not sizes:
            return ""
        low, spread = min(sizes), max(1, max(sizes) - min(sizes))
        bars = "".join(_BARS[(size - low) * (len(_BARS) - 1) // spread] for size in sizes)
        return f"{bars} {sizes[-1] - sizes[0]:+,}"


class Trends(Generic[Key]):
    """A Trend for each key, such as a wire name. One that has stayed at zero is forgotten."""

    def __init__(self) -> None:
        self.by_key: dict[Key, Trend] = {}

    def add(self, sizes: Mapping[Key, int], at: float | None = None) -> None:
        """Note one reading of all the counts. A key that is left out counts as zero."""
        at = time.monotonic() if at is None else at
        for key in sizes:
            self.by_key.setdefault(key, Trend())
        for key, trend in list(self.by_key.items()):
            trend.add(sizes.get(key, 0), at)
            if trend.is_empty:
                del self.by_key[key]

    def of(self, key: Key) -> Trend:
        """Return a key's trend, which is a new one if the key has had no count."""
        return self.by_key.get(key) or Trend()


def backlog(counts: Iterable[Count]) -> int:
    """Return how many of the jobs are ready or running."""
    return sum(each.count for each in counts if each.state in BACKLOG)


def format_rate(per_second: float) -> str:
    """Return a rate in a unit that suits it: `-120/s`, `+4.5/min`, `0/s`."""
    if not per_second:
        return "0/s"
    number, unit = (per_second, "s") if abs(per_second) >= 1 else (per_second * 60, "min")
    return f"{number:+,.0f}/{unit}" if abs(number) >= 10 else f"{number:+.2g}/{unit}"


def describe_backlog(trend: Trend) -> str | None:
    """Return a sentence on the pace of the ready and running jobs, or None if there is none."""
    if trend.rate is None or not trend.latest:
        return None
    left = trend.time_until_empty
    ending = f", empty in about {format_duration(left)}" if left else ""
    return f"{trend.latest:,} ready or running, {format_rate(trend.rate)}{ending}."


def pace_document(trend: Trend) -> dict[str, float | None]:
    """Return the rate and the time until empty as JSON values."""
    rate, left = trend.rate, trend.time_until_empty
    return {
        "rate_per_second": None if rate is None else round(rate, 3),
        "seconds_until_empty": None if left is None else left.total_seconds(),
    }
