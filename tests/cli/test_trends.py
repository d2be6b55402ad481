"""The rate of a count, and the time until it is empty."""

import re
import time
from types import SimpleNamespace

import pytest

from jobctl.model import State
from jobctl.operations.trends import Trend, Trends, describe_backlog, format_rate
from tests.contract.shortcuts import emails
from tests.support.command import jobctl


def trend_of(*sizes, every=2):
    trend = Trend()
    for number, size in enumerate(sizes):
        trend.add(size, at=number * every)
    return trend


def test_a_falling_count_has_a_rate_and_an_end():
    assert describe_backlog(trend_of(1000, 980, 960, 940)) == (
        "940 ready or running, -10/s, empty in about 1m 34s."
    )


@pytest.mark.parametrize(
    "sizes",
    [(9,), (9, 5), (9, 9, 9), (5, 7, 9), (90, 50, 50, 50), (90, 90, 90, 9), (90, 9, 50), (9, 5, 0)],
)
def test_no_end_is_made_up_unless_it_keeps_falling(sizes):
    assert trend_of(*sizes).time_until_empty is None


def test_only_the_last_minute_counts():
    assert trend_of(*range(0, 5000, 10), *range(5000, 4900, -2)).rate == -1
    assert trend_of(30, 20, 10, every=600).time_until_empty.total_seconds() == 600


def test_a_key_that_stays_at_zero_is_forgotten():
    trends = Trends()
    for second in range(1000):
        trends.add({"steady": 1, f"brief-{second}": 1}, at=second)

    assert len(trends.by_key) < 100
    assert trends.of("steady").rate == 0


@pytest.mark.parametrize(
    ("rate", "text"), [(0, "0/s"), (-1234.4, "-1,234/s"), (2.54, "+2.5/s"), (-0.05, "-3/min")]
)
def test_a_rate_is_in_a_unit_that_suits_it(rate, text):
    assert format_rate(rate) == text


def test_a_wait_that_gets_nowhere_shows_a_rate_and_no_end(queue):
    queue.add(State.READY, "send-email", emails(3))

    shown = jobctl("drain-status", "send-email", "--wait=1s", "--quiet-for=0", "--json").json

    assert (shown["rate_per_second"], shown["seconds_until_empty"]) == (0, None)


def test_a_watch_shows_the_rate_of_each_name_and_when_it_will_be_empty(queue, monkeypatch):
    queue.add(State.READY, "send-email", emails(10))
    queue.add(queue.stranded, "resize", [{}])
    rests = iter(range(3))

    def work_instead_of_resting(_seconds):
        if next(rests, None) is None:
            raise KeyboardInterrupt
        [job] = jobctl("list", "send-email", "--limit=1", "--json").json["jobs"]
        assert jobctl("discard", "--id", job["id"], "--state=ready", "--yes").code == 0

    clock = SimpleNamespace(**vars(time) | {"sleep": work_instead_of_resting})
    monkeypatch.setattr("jobctl.cli.status.time", clock)

    *_, parked, falling, _, pace = jobctl("status", "--watch").out.splitlines()

    assert parked.split()[-3:] == ["+0", "-", "-"]
    assert re.search(r"-3 +-[\d.,]+/(s|min) +\d+[sm]", falling)
    assert re.fullmatch(r"7 ready or running, -.*, empty in about .*", pace)
