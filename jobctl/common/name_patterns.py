"""Matches wire names against patterns of `*` and `?`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def matches(pattern: str, name: str) -> bool:
    """Return whether a name matches a pattern. A pattern with no wildcard matches only itself."""
    # Brackets are common in names, and so stand for themselves.
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that match a pattern."""
    return [name for name in names if matches(pattern, name)]
