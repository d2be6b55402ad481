"""Durations, times, words and settings tables, as people type and read them."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from jobctl.errors import UsageError

Word = TypeVar("Word", bound=str)

_LONGEST = timedelta(days=36500)


def duration(value: object, name: str) -> timedelta:
    """`90`, `90s`, `1h30m` or `2 days`. A bare number is seconds."""
    if (span := _span(value)) is None:
        raise UsageError(f"{name}: '{value}' is not a duration. Write it like 30s, 5m, 2h or 3d.")
    return span


def _span(value: object) -> timedelta | None:
    import pytimeparse2

    # 1:30 could be minutes or hours, and a time of day.
    if ":" in str(value) or isinstance(value, bool):
        return None
    seconds = pytimeparse2.parse(str(value).strip().lower())
    if seconds is None or not math.isfinite(seconds):
        return None
    return timedelta(seconds=seconds) if 0 <= seconds <= _LONGEST.total_seconds() else None


def moment(value: str, name: str) -> datetime:
    """A duration ago, a date or a timestamp. One with no offset is in local time."""
    from dateutil import parser

    text = value.strip()
    if re.fullmatch(r"[\d.]+ ?M( ago)?", text):
        raise UsageError(f"{name}: '{value}' could be minutes or months. Write it like 3m or 90d.")
    if not re.fullmatch(r"[\d.]+", text) and (span := _span(text.lower().removesuffix(" ago"))):
        return datetime.now(UTC) - span
    year_first = bool(re.match(r"\d{4}", text))
    try:
        if re.fullmatch(r"\d{1,7}|\d{9,}", text):
            raise ValueError(text)
        readings = {
            parser.parse(text, dayfirst=day_first and not year_first, tzinfos=_zone).astimezone()
            for day_first in (False, True)
        }
    except (ValueError, OverflowError):
        raise UsageError(
            f"{name}: '{value}' is not a time. Write it like 2h, 3d, 2026-01-31 or "
            "2026-01-31T09:30:00+01:00."
        ) from None
    if len(readings) > 1:
        raise UsageError(f"{name}: '{value}' could be day or month first. Write it as YYYY-MM-DD.")
    return readings.pop()


def _zone(abbreviation: str | None, offset: int | None) -> int | None:
    # CST is three different zones.
    if abbreviation and offset is None:
        raise ValueError(abbreviation)
    return offset


def known_keys(table: object, known: Collection[str], where: str) -> Mapping[str, Any]:
    """`table`, once it is known to be a settings table with no key outside `known`."""
    if not isinstance(table, Mapping):
        raise UsageError(f"{where} must be a table of settings.")
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = (
                f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(known) or 'none'}."
            )
            raise UsageError(f"Unknown key '{key}' in {where}. {hint}")
    return table


def choice(value: object, known: Collection[Word], name: str) -> Word:
    """The word of `known` that was typed, in any letter case and with `_` for `-`."""
    typed = str(value).strip().lower().replace("_", "-")
    for word in known:
        if word == typed:
            return word
    raise UsageError(f"{name}: '{value}' is not one of {', '.join(known)}.")


def choices(values: Iterable[str] | None, known: Collection[Word], name: str) -> frozenset[Word]:
    """The words of a repeatable option, which may also be joined by commas."""
    return frozenset(
        choice(word, known, name) for value in values or () for word in value.split(",")
    )


def spoken(span: timedelta) -> str:
    """The two largest units of a span: `3d 4h`, `12m`, `0s`."""
    rest = round(abs(span).total_seconds())
    rest -= rest % 60 if rest >= 600 else 0
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        amount, rest = divmod(rest, size)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0s"


def counted(number: int, noun: str = "job") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def registry_specs(setting: str) -> tuple[list[str], str]:
    """JOBCTL_REGISTRY as its sources and its exec: decoder, which is empty if it names none."""
    # A command may hold commas of its own, so it takes the rest of the line.
    others, marker, command = setting.partition("exec:")
    return [spec.strip() for spec in others.split(",")], marker + command
