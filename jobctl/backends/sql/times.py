"""Times as tables store them. In SQL, an instant is a timestamptz, or Unix seconds on SQLite."""

import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
_JULIAN_EPOCH = 2440587.5
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d(?::\d\d)?(?:\.(\d+))?(.*)")

# Unix seconds stay under this until the year 5138, and milliseconds passed it in 1973.
SECONDS_BELOW = 10**11


def from_unix(seconds: float | None) -> datetime | None:
    """Convert Unix seconds to a time. `infinity` becomes a date that prints in any zone."""
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds if 0 <= seconds <= _LATEST else _clamp(seconds), UTC)


def _clamp(seconds: float) -> float:
    return 0 if seconds < 0 else _LATEST


def unix_seconds(stored: object, zone: str | None = None) -> float | None:
    """Return a stored time in Unix seconds, or None if it is not a time.

    It may be ISO text (in `zone` or UTC, if it has no offset), a Julian day, or Unix time in any
    unit.
    """
    if isinstance(stored, bytes):
        stored = stored.decode(errors="replace")
    if (number := _number(stored)) is not None:
        return (number - _JULIAN_EPOCH) * 86400 if _is_julian(number) else number / _unit(number)
    try:
        moment = datetime.fromisoformat(str(stored).strip().removesuffix(" UTC"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or (ZoneInfo(zone) if zone else UTC)).timestamp()


def written_like(sample: object, now: datetime) -> object:
    """Return `now` in the same form as `sample`, since workers may compare times as text."""
    if (number := _number(sample)) is not None:
        if _is_julian(number):
            return now.timestamp() / 86400 + _JULIAN_EPOCH
        value = now.timestamp() * _unit(number)
        value = value if isinstance(sample, float) or "." in str(sample) else int(value)
        return str(value) if isinstance(sample, str) else value
    if not (form := _ISO.fullmatch(str(sample).strip())):
        return now.strftime("%Y-%m-%d %H:%M:%S")
    separator, fraction, zone = form.groups()
    now = now.astimezone(datetime.fromisoformat(form[0].removesuffix(" UTC")).tzinfo or UTC)
    digits = f".{now.microsecond:06}".ljust(20, "0")[: len(fraction) + 1] if fraction else ""
    return f"{now:%Y-%m-%d}{separator}{now:%H:%M:%S}{digits}{zone}"


def _number(stored: object) -> float | None:
    if isinstance(stored, int | float):
        return stored
    return float(str(stored)) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", str(stored)) else None


def _is_julian(number: float) -> bool:
    return _JULIAN_EPOCH < number < 2_600_000


def _unit(number: float) -> int:
    """Return how many of a Unix time's units make a second, going by its size."""
    return next((unit for unit in (1, 10**3, 10**6) if number < SECONDS_BELOW * unit), 10**9)
