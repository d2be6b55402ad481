"""The releases of Procrastinate that jobctl works with, and what differs between them."""

import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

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


def middleware_around(task: Any, worker_options: Mapping[str, Any]) -> list[Any]:
    """The application's own middleware for a task. There is none before 3.9."""
    found = [
        *(worker_options.get("worker_middleware") or ()),
        *(worker_options.get("task_middleware") or ()),
        *getattr(task, "task_middleware", ()),
    ]
    # Procrastinate's own only closes Django's connections.
    return [e for e in found if not getattr(e, "__module__", "").startswith("procrastinate.")]
