"""The releases of Procrastinate that jobctl works with, and what differs between them."""

import re
from importlib import metadata

from jobctl.errors import UsageError

OLDEST, OLDEST_GUARDED = (2, 15), (3, 2)


def installed() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", metadata.version("procrastinate"))[:2]))


def require_supported(oldest: tuple[int, int] = OLDEST, who: str = "jobctl") -> None:
    if installed() < oldest:
        raise UsageError(
            f"{who} works with Procrastinate {oldest[0]}.{oldest[1]} and later, "
            f"and this is Procrastinate {metadata.version('procrastinate')}."
        )
