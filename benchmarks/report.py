"""The figures, as Markdown tables."""

import sys
from collections import defaultdict
from typing import NamedTuple

_SPEED = (
    "Work | Store | Jobs | jobctl | Baseline | Its time | Ratio | Target | Result | Peak MB"
    " | Ratio of CPU time"
)
_GROWTH = "Work | Store | Jobs | Times | Growth | Peak MB | Result"
_MEMORY = "Store | Jobs | `list` | `status` | `decode` | `requeue` | Result"
_PAUSES = "Store | Jobs | What | Longest | Limit | Result"
_WORKERS = "Store | Jobs | Alone, jobs/s | During `status` | During `decode`"
_SLOW_LINK = "Work | Store | Queues | Other keys | Round trips | Time | Slowest call | Result"
_RATE = "Store | Jobs | Asked for, jobs/s | Reached | Result"
_LONG_LIST = (
    "Work | Store | Jobs | In a list of | Time | At a tenth of both | Slowest call | Result"
)
_LARGE_READS = ("status", "list", "show", "decode", "drain-status", "check", "export")
_LARGE_READS += ("requeue --dry-run",)
_LARGE = f"Store | Jobs | {' | '.join(f'`{each}`' for each in _LARGE_READS)} | Result"
_TITLES = {
    _SLOW_LINK: "A crowded Redis over a slow link",
    _RATE: "A rate over a slow link",
    _LARGE: "Large jobs: peak memory, MB",
    _LONG_LIST: "The middle of a long list",
    _SPEED: "Beside a bare script",
    _GROWTH: "Ten times the jobs",
    _MEMORY: "Peak memory, MB",
    _PAUSES: "Holding the store up",
    _WORKERS: "A live worker",
}
ROUND_TRIPS, SLOWEST_CALL = 400, 0.05
LEAST_SHARE_OF_RATE = 0.9
LARGE_MEGABYTES = 300
MOST_GROWTH = 12
# Memory is flat if it grows by less than this. Batches and caches are not yet full at 3,000 jobs.
FLAT = 1.5


class Target(NamedTuple):
    """At most `times` the baseline's time, or with `faster`, at least `times` its speed."""

    baseline: str
    times: float
    faster: bool = False
    megabytes: int | None = None


class Report:
    def __init__(self):
        self._rows = defaultdict(list)

    def speed(self, work, label, size, ours, theirs, target):
        if target.faster:
            ratio = theirs.seconds / ours.seconds
            cells, is_met = [f"{ratio:.1f} as fast", f"≥ {target.times}"], ratio >= target.times
        else:
            ratio = ours.seconds / theirs.seconds
            cells, is_met = [f"{ratio:.2f}", f"≤ {target.times}"], ratio <= target.times
        if target.megabytes:
            cells[1] += f", {target.megabytes} MB"
            is_met &= ours.megabytes < target.megabytes
        self._add(
            *(_SPEED, f"`{work}`", label, f"{size:,}" if size else "", _time(ours)),
            *(target.baseline, _time(theirs), *cells, _result(is_met), f"{ours.megabytes:.0f}"),
            f"{ours.cpu_seconds / theirs.cpu_seconds:.2f}",
        )

    def slow_link(self, work, label, sizes, round_trips, run, slowest):
        self._add(
            *(_SLOW_LINK, f"`{work}`", label, *(f"{each:,}" for each in (*sizes, round_trips))),
            *(_time(run), f"{slowest * 1000:.0f} ms"),
            _result(round_trips < ROUND_TRIPS and slowest <= SLOWEST_CALL),
        )

    def rate(self, label, size, asked, reached):
        is_met = reached >= LEAST_SHARE_OF_RATE * asked
        self._add(_RATE, label, f"{size:,}", str(asked), f"{reached:.0f}", _result(is_met))

    def large_jobs(self, label, count, size, runs):
        peaks = [runs[each].megabytes for each in _LARGE_READS]
        self._add(
            *(_LARGE, label, f"{count} of {size / 1e6:g} MB", *(f"{each:.0f}" for each in peaks)),
            _result(max(peaks) < LARGE_MEGABYTES),
        )

    def long_list(self, work, label, length, small, large, slowest):
        self._add(
            *(_LONG_LIST, f"`{work}`", label, f"{length // 10:,}", f"{length:,}", _time(large)),
            *(_time(small), f"{slowest * 1000:.0f} ms", _result(slowest <= SLOWEST_CALL)),
        )

    def growth(self, work, label, size, small, large):
        ratio = large.seconds / small.seconds
        self._add(
            *(_GROWTH, f"`{work}`", label, f"{size // 10:,} → {size:,}"),
            *(f"{_time(small)} → {_time(large)}", f"{ratio:.1f}", _memories(small, large)),
            _result(ratio <= MOST_GROWTH and _is_flat(small, large)),
        )

    def memory(self, label, sizes, small, large):
        pairs = list(zip(small, large, strict=True))
        self._add(
            *(_MEMORY, label, " → ".join(f"{size:,}" for size in sizes)),
            *(_memories(*pair) for pair in pairs),
            _result(all(_is_flat(*pair) for pair in pairs)),
        )

    def pause(self, label, size, what, seconds, limit):
        spans = (f"{each * 1000:,.0f} ms" for each in (seconds, limit))
        self._add(_PAUSES, label, f"{size:,}", what, *spans, _result(seconds <= limit))

    def worker(self, label, size, alone, *beside):
        shares = (f"{rate:,.0f} ({rate / alone:.0%})" if alone else "0" for rate in beside)
        self._add(_WORKERS, label, f"{size:,}", f"{alone:,.0f}", *shares)

    def _add(self, table, *cells):
        self._rows[table].append(row := f"| {' | '.join(cells)} |")
        print(row, file=sys.stderr, flush=True)

    def __str__(self):
        lines = []
        for table, title in _TITLES.items():
            if rows := self._rows.get(table):
                rule = "|---" * (table.count("|") + 1) + "|"
                by_work = sorted(rows, key=lambda row: row.split("|")[1])
                lines += [f"### {title}", "", f"| {table} |", rule, *by_work, ""]
        return "\n".join(lines)


def _time(run):
    return f"{run.seconds:.{3 if run.seconds < 0.2 else 2 if run.seconds < 10 else 1}f} s"


def _memories(small, large):
    return f"{small.megabytes:.0f} → {large.megabytes:.0f}"


def _is_flat(small, large):
    return large.megabytes <= FLAT * small.megabytes


def _result(is_met):
    return "met" if is_met else "**missed**"
