"""Parses the values of options and settings: durations, rates, paths, words and tables."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from jobctl.errors import UsageError

Word = TypeVar("Word", bound=str)

_LONGEST = timedelta(days=36500)
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_UNITS = {
    "weeks": "w|wks?|weeks?",
    "days": "d|days?",
    "hours": "h|hrs?|hours?",
    "minutes": "m|mins?|minutes?",
    "seconds": "s|secs?|seconds?",
    "milliseconds": "ms|milliseconds?",
}
_SPAN = re.compile(
    "".join(
        rf"(?:(?P<{unit}>{_NUMBER}) *(?:{words})(?:, +| +and +| *))?"
        for unit, words in _UNITS.items()
    ),
    re.IGNORECASE | re.ASCII,
)


def duration(value: object, name: str) -> timedelta:
    """Parse `90`, `90s`, `1h30m` or `2 days`. A bare number is seconds."""
    text = str(value).strip()
    if (span := parse_span(f"{text}s" if re.fullmatch(_NUMBER, text) else text, name)) is None:
        raise UsageError(f"{name}: '{value}' is not a duration. Write it like 30s, 5m, 2h or 3d.")
    return span


def parse_span(text: str, name: str) -> timedelta | None:
    """Parse numbers with units as a duration. Return None for any other text."""
    if re.search(r"\d *M\b", text) and not re.search(r"\d *[hHsS]", text):
        raise UsageError(f"{name}: '{text}' could be minutes or months. Write it like 3m or 90d.")
    if re.fullmatch(rf"{_NUMBER} *(?:mos?|months?|y|yrs?|years?)", text, re.IGNORECASE):
        raise UsageError(f"{name}: '{text}' has no fixed length. Write it in days, like 90d.")
    if re.search(r"\d\.(?:[1-4]0|15|45) *h", text, re.IGNORECASE):
        raise UsageError(
            f"{name}: '{text}' could be a fraction, or hours and minutes. Write it like 1h30m."
        )
    if not (text and (found := _SPAN.fullmatch(text))):
        return None
    with suppress(OverflowError):
        span = timedelta(**{unit: float(n) for unit, n in found.groupdict().items() if n})
        if span <= _LONGEST:
            return span
    return None


def per_second(value: str, name: str) -> float:
    """Parse `50/s`, `600/m`, `10/5s` or `50` as jobs a second."""
    found = re.fullmatch(rf"({_NUMBER})(?: */ *({_NUMBER})? *([A-Za-z]+))?", value.strip())
    span = found and parse_span(f"{found[2] or 1}{found[3] or 's'}".lower(), name)
    if not (found and span and float(found[1])):
        raise UsageError(f"{name}: '{value}' is not a rate. Write it like 50/s or 600/m.")
    return float(found[1]) / span.total_seconds()


def byte_size(value: str, name: str) -> int:
    """Parse `32MB`, `500 kB` or `1GiB` as bytes."""
    from pydantic import ByteSize, TypeAdapter  # which is slow to load

    try:
        return int(TypeAdapter(ByteSize).validate_python(value.strip()))
    except ValueError:
        raise UsageError(f"{name}: '{value}' is not a size. Write it like 32MB.") from None


def expand_path(text: str) -> Path:
    """Return a path with its `~` expanded."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise UsageError(f"No home folder is known for '{text}'. Write the path in full.") from None


def known_keys(table: object, known: Collection[str], where: str) -> Mapping[str, Any]:
    """Return `table`, or raise UsageError unless it is a table with only `known` keys."""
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


def stated_retention(table: Mapping[str, Any], system: str) -> timedelta | None:
    """Return `retention` from a system's settings table, which may have no other key."""
    given = known_keys(table, ("retention",), f"[{system}]").get("retention")
    return None if given is None else duration(given, f"retention under [{system}]")


def choice(value: object, known: Collection[Word], name: str) -> Word:
    """Return the word of `known` that was typed, in any letter case and with `_` for `-`."""
    typed = str(value).strip().lower().replace("_", "-")
    for word in known:
        if word == typed:
            return word
    raise UsageError(f"{name}: '{value}' is not one of {', '.join(known)}.")


def choices(values: Iterable[str] | None, known: Collection[Word], name: str) -> frozenset[Word]:
    """Return the words of a repeatable option, which may also be joined by commas."""
    return frozenset(
        choice(word, known, name) for value in values or () for word in value.split(",")
    )


def registry_specs(setting: str) -> tuple[list[str], str]:
    """Split JOBCTL_REGISTRY into its sources and its exec: decoder, which may be empty."""
    # A command may hold commas of its own, so it takes the rest of the line.
    others, marker, command = setting.partition("exec:")
    return [spec.strip() for spec in others.split(",")], marker + command


def new_file(name: str) -> Path:
    """Return the absolute path of a file to create, or raise UsageError if it exists."""
    path = expand_path(name).absolute()
    if path.exists():
        raise UsageError(f"{path} exists, and is never overwritten. Name a new file.")
    return path
