"""Formats durations and counts for messages."""

from datetime import timedelta


def format_duration(span: timedelta) -> str:
    """Return the two largest units of a span: `3d 4h`, `12m`, `0s`."""
    rest = round(abs(span).total_seconds())
    if rest >= 600:
        rest -= rest % 60
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        amount, rest = divmod(rest, size)
        if amount or parts:
            parts.append(f"{amount}{unit}" if amount else "")
    return " ".join(parts[:2]).strip() or "0s"


def pluralize(number: int, noun: str = "job") -> str:
    """Return a number with its noun: `1 job`, `1,200 jobs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(size: int) -> str:
    """Return a number of bytes as `32 MB`, `1.5 MB` or `100 kB`."""
    return f"{size / 1e6:,.1f} MB".replace(".0 ", " ") if size >= 1e6 else f"{size / 1e3:.0f} kB"
