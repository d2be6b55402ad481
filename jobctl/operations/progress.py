"""The callback through which a long operation reports its progress."""

from collections.abc import Callable
from typing import TypeAlias

# It is called with the number of jobs that were dealt with since the last call.
Progress: TypeAlias = Callable[[int], None]


def unwatched(_: int) -> None:
    """Ignore a report of progress."""
