"""Durations, rates and times are read as a person means them, or refused by name."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from jobctl.common.option_values import duration, per_second
from jobctl.common.times import moment
from jobctl.errors import UsageError
from jobctl.model import State
from tests.support.command import jobctl

THURSDAY = datetime.fromisoformat("2026-11-05T15:00+01:00")


@pytest.fixture(autouse=True)
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "text",
    ["90", "90s", "1m30s", " 1M 30S ", "1.5 minutes", "1 min and 30 secs", "90000ms", 90, 90.0],
)
def test_durations(text):
    assert duration(text, "--wait") == timedelta(seconds=90)


@pytest.mark.parametrize(
    "text",
    [
        *("", "soon", "-5m", "1:30", "nan", "inf", "9999999d", "9" * 400, True, "1e3"),
        *(
            "1M",
            "1mo",
            "2 years",
            "1,000",
            "1,5h",
            "1h30",
            "1.30h",
            "1:30:00",
            "5m 5m",
            "1 000s",
            "5m please",
            "1.2.3s",
        ),
    ],
)
def test_bad_durations(text):
    with pytest.raises(UsageError, match="--wait"):
        duration(text, "--wait")


@pytest.mark.parametrize("text", ["10", "10/s", "600/m", "600 / min", "50/5s", "36000/H"])
def test_rates(text):
    assert per_second(text, "--rate") == 10


@pytest.mark.parametrize("text", ["0/s", "5/0s", "1,000/s", "5/mo", "50/", "50s", "-1"])
def test_bad_rates(text):
    with pytest.raises(UsageError, match="--rate"):
        per_second(text, "--rate")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("now", "2026-11-05T15:00+01"),
        ("0s", "2026-11-05T15:00+01"),
        ("1m", "2026-11-05T14:59+01"),
        ("1.5H Ago", "2026-11-05T13:30+01"),
        ("today", "2026-11-05T00:00+01"),
        ("Yesterday", "2026-11-04T00:00+01"),
        ("yesterday at 11pm", "2026-11-04T23:00+01"),
        ("monday", "2026-11-02T00:00+01"),
        ("last Fri 9:30", "2026-10-30T09:30+01"),
        ("09:30", "2026-11-05T09:30+01"),
        ("today 1:30:00", "2026-11-05T01:30+01"),
        ("1:30:00 UTC", "2026-11-05T01:30Z"),
        ("07:30-05:00", "2026-11-05T12:30Z"),
        ("1:30pm", "2026-11-05T13:30+01"),
        ("09:30 UTC", "2026-11-05T09:30Z"),
        ("Oct 3", "2026-10-03T00:00+02"),
        ("3rd of October 2025", "2025-10-03T00:00+02"),
        ("2026-01-02", "2026-01-02T00:00+01"),
        ("20260102", "2026-01-02T00:00+01"),
        ("31.01.2026", "2026-01-31T00:00+01"),
        ("2026-01-02t13:00:00.5z", "2026-01-02T13:00:00.5Z"),
        ("2026-01-02 14:00+01:00", "2026-01-02T13:00Z"),
        ("2026-01-02 15:00 UTC+2", "2026-01-02T13:00Z"),
        ("2 Jan 2026 1pm UTC", "2026-01-02T13:00Z"),
        ("2026/01/02 13:00 GMT", "2026-01-02T13:00Z"),
        ("Fri Jan  2 13:00:00 UTC 2026", "2026-01-02T13:00Z"),
        ("Fri, 02 Jan 2026 08:00:00 -0500", "2026-01-02T13:00Z"),
    ],
)
def test_times(text, meant):
    assert moment(text, "--since", THURSDAY) == datetime.fromisoformat(meant)


@pytest.mark.parametrize(
    ("message", "texts"),
    [
        ("day or month first", ["01/02/2026", "1.2.2026 10:00"]),
        ("minutes or months", ["3M", "3 M ago"]),
        ("no fixed length", ["1mo", "2 months ago", "1y"]),
        ("today or a week ago", ["thursday", "last thu"]),
        ("names no day", ["march", "Oct 2026", "2026-10", "2026 10:00"]),
        ("duration or a time of day", ["1:30", "0:05", "00:30", "1:30:00", "01:30:00", "36:00:00"]),
        ("range or a time", ["9:00-10:00", "yesterday 09:00 -11:30", "9am-11"]),
        ("hours and minutes", ["1.30h", "2.45 hours ago"]),
        ("not a time", ["1:30:00 ago", "1 day, 2:00:00", "1.02:03:04", "PT1H", "5 mon"]),
        ("still to come", ["16:00", "Dec 25", "2027-01-01", "today 11pm"]),
        ("contradicts itself", ["Mon 2026-01-02"]),
        ("change of the clocks", ["2026-10-25 02:30", "2026-03-29 02:30"]),
        ("not a time", ["", "5", "2026", "1,000", "1.5", "1767171630", "2h30", "-2h", "1,5h"]),
        ("not a time", ["next monday", "in 2h", "monday 5", "5th", "10/12", "25:00"]),
        (
            "not a time",
            ["01/02/03", "Oct 3 9", "2026-01-02 09:00 CST", "2026-01-02 2h", "marching"],
        ),
        ("not a time", ["2026-01-02 9", "2026-13-01", "2026-02-30", "2026-01-02 or so"]),
    ],
)
def test_a_time_that_would_be_a_guess_is_refused(message, texts):
    for text in texts:
        with pytest.raises(UsageError, match=f"--since: .*{message}"):
            moment(text, "--since", THURSDAY)


@pytest.mark.parametrize(
    "words",
    [["list", "--since"], ["discard", "--state=dead", "--until"], ["edit", "a", "--set-due"]],
)
def test_every_option_that_takes_a_time_refuses_one_that_looks_like_a_duration(queue, words):
    result = jobctl(*words, "0:00:01")

    assert result.code == 2
    assert "could be a duration or a time of day" in result.err


def test_a_weekday_never_reaches_the_jobs_of_today(queue):
    queue.add(State.DEAD, "send-email", [{}])
    before = queue.snapshot()

    for days in range(7):
        day = datetime.now(UTC) + timedelta(days=days)
        jobctl("discard", "--state", "dead", "--until", f"{day:%A}", "--yes")

    assert queue.snapshot() == before
    assert jobctl("discard", "--state", "dead", "--until", "now", "--yes").code == 0
    assert queue.snapshot() != before


def test_one_date_for_both_ends_is_not_an_empty_answer(queue):
    result = jobctl("list", "--since", "2026-01-02", "--until", "2026-01-02")

    assert result.code == 2
    assert "give --until the next" in result.err
