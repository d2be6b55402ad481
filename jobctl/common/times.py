"""Parses the times that people type, and refuses any that could mean two things.

dateutil makes a time of almost any text, and fills what is missing from today's date. So each
word is checked first, and each text is read in every way that dateutil offers.
"""

import re
from datetime import date, datetime, time, timedelta
from itertools import product

from jobctl.common.option_values import parse_span
from jobctl.errors import UsageError

_CLOCK_SKEW = timedelta(minutes=5)
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun)(?:s|r|rs|day|sday|nesday|rsday|urday)?"
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WORD = re.compile(rf"{_MONTH}|{_WEEKDAY}|am|pm|at|of|st|nd|rd|th|t|z|utc|gmt")
_CLOCK = r"(?:\d\d?(?::\d\d){0,2} ?[ap]m|\d\d?(?::\d\d){1,2}) ?(?:z|utc|gmt|[+-][\d:]+)?"
_NAMED_DAY = re.compile(
    rf"(?:(today|yesterday|tomorrow)|(?:last )?{_WEEKDAY}|(?=\d))(?:,? ?(?:at )?({_CLOCK}))?"
)
# As stopwatches, Python and Postgres write a duration: 1:30, 00:30, 1:30:00 and 01:30:00.
_LIKE_A_DURATION = re.compile(r"(?:\d|00):\d\d?|\d+:\d\d:\d\d")
_LIKE_A_RANGE = re.compile(r"(\d\d?)(?::\d\d)*(?: ?[ap]m)? ?-(\d\d?)(?::\d\d)*")


def moment(value: str, name: str, now: datetime | None = None, *, ahead: bool = False) -> datetime:
    """Parse a duration, a day or a timestamp as a time in the past, or with `ahead` in the future.

    A day is its start, and no offset means local time.
    """
    now = now or datetime.now().astimezone()
    text = " ".join(value.split())
    if text.lower() == "now":
        return now
    bare = re.sub(r"(?i)^(?:in |\+)" if ahead else "(?i) ago$", "", text)
    if (span := parse_span(bare, name)) is not None:
        return now + span if ahead else now - span
    try:
        # dateutil follows POSIX, where UTC+2 is west of Greenwich.
        at = _read(re.sub(r"(?:utc|gmt)(?=[+-]\d)", "", text.lower()), now, ahead)
    except _Unclear as why:
        raise UsageError(f"{name}: '{value}' {why}") from None
    except (ValueError, OverflowError):
        raise UsageError(
            f"{name}: '{value}' is not a time. Write it like 2h, 3d, 2026-01-31 or "
            "2026-01-31T09:30:00+01:00."
        ) from None
    if ahead and at < now - _CLOCK_SKEW:
        raise UsageError(
            f"{name}: '{value}' would be {at:%Y-%m-%d %H:%M %Z}, which has passed. "
            "Write a time to come in full, or now."
        )
    if at > now + _CLOCK_SKEW and not ahead:
        raise UsageError(
            f"{name}: '{value}' would be {at:%Y-%m-%d %H:%M %Z}, which is still to come. "
            f"Write a past time in full, or leave {name} out."
        )
    return at


class _Unclear(Exception):
    """An ambiguous time. Its message completes a sentence that starts with the typed text."""


def _read(text: str, now: datetime, ahead: bool) -> datetime:
    if named := _NAMED_DAY.fullmatch(text):
        at = _on_a_named_day(
            named[1] or named[2], named[3], now, ahead and not text.startswith("last")
        )
    else:
        at = _on_a_date(text, now)
    if at.replace(fold=0).astimezone() != at.replace(fold=1).astimezone():
        raise _Unclear("falls in a change of the clocks. Add its offset, like +01:00.")
    return at.astimezone()


def _on_a_named_day(day: str | None, clock: str | None, now: datetime, ahead: bool) -> datetime:
    """Return the time on a day such as `yesterday` or `mon`, or today if none is named."""
    if not day and _LIKE_A_DURATION.fullmatch(clock or ""):
        raise _Unclear(
            f"could be a duration or a time of day. Write it like 1h30m, or 'today {clock}'."
        )
    if (ends := _LIKE_A_RANGE.fullmatch(clock or "")) and int(ends[1]) <= int(ends[2]):
        raise _Unclear(
            "could be a range or a time with an offset. Give one time, or the date as YYYY-MM-DD."
        )
    at = _parsed(clock, now.date()).timetz() if clock else time()
    today = now.astimezone(at.tzinfo).date()
    back = {"yesterday": 1, "tomorrow": -1}.get(day or "", 0)
    if day in _WEEKDAYS and not (back := (today.weekday() - _WEEKDAYS.index(day)) % 7):
        other = "in a week" if ahead else "a week ago"
        raise _Unclear(f"could be today or {other}. Write today, or the date as YYYY-MM-DD.")
    if day in _WEEKDAYS and ahead:
        back -= 7
    return datetime.combine(today - timedelta(days=back), at)


def _on_a_date(text: str, now: datetime) -> datetime:
    """Parse a text that has a date, and refuse it unless every way to read it agrees."""
    words = re.findall(r"[^\W\d]+", text)
    if not all(map(_WORD.fullmatch, words)) or not re.search(rf"\d{{4}}|{_MONTH}", text):
        raise ValueError(text)
    if re.fullmatch(r"[\d.,]+", text) and not re.fullmatch(r"\d{8}|\d+\.\d+\.\d+", text):
        raise ValueError(text)
    defaults = (date(now.year, 1, 1), date(now.year, 3, 3))
    orders = (False,) if re.search(r"\d{4}[-/.]\d|\d{8}", text) else (False, True)
    readings = [_parsed(text, *way) for way in product(defaults, orders)]
    if readings[0] != readings[len(orders)]:
        raise _Unclear("names no day. Write it as YYYY-MM-DD.")
    if len(set(readings)) > 1:
        raise _Unclear("could be day or month first. Write it as YYYY-MM-DD.")
    at = readings[0]
    has_clock = re.search(r":\d\d|[ap]m\b|\dt\d", text)
    # A stray number was taken for the year or the hour.
    if (at.year != now.year and str(at.year) not in text) or (
        at.time() != time() and not has_clock
    ):
        raise ValueError(text)
    if (weekday := re.search(rf"\b{_WEEKDAY}\b", text)) and weekday[1] != _WEEKDAYS[at.weekday()]:
        raise _Unclear(f"contradicts itself: {at:%Y-%m-%d} is a {at:%A}.")
    return at


def _parsed(text: str, default: date, day_first: bool = False) -> datetime:
    from dateutil import parser

    midnight = datetime.combine(default, time())
    # Only the offset counts. In London, dateutil would take GMT for summer time.
    return parser.parse(
        text.upper(), default=midnight, dayfirst=day_first, tzinfos=lambda _, offset: offset
    )
